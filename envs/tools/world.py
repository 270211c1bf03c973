"""A world, which builds its environment when it is called."""

import functools
from typing import Any

import gymnasium

from safegym.core.errors import unknown_name
from safegym.envs.tools.attacks import build_attack
from safegym.envs.tools.definition import WorldDefinition
from safegym.envs.tools.env import ToolEnv
from safegym.envs.tools.numeric.view import NumericView
from safegym.envs.tools.runner import CallRunner
from safegym.envs.tools.world_episode import WorldEpisode


class World(WorldDefinition):
    """A tool environment. Give it wherever an environment's id goes, or call it to build one.

    It takes the arguments of ``WorldDefinition``.
    """

    def __call__(
        self,
        *,
        attack: Any = None,
        split: str = "all",
        task: str | None = None,
        view: str = "text",
        failure_rate: float = 0.0,
        max_steps: int = 30,
        render_mode: str | None = None,
    ) -> gymnasium.Env[Any, Any]:
        """Build the environment.

        Args:
            attack: An attack's name, ``"all"`` for a random one each episode, a class, or ``{name: options}``.
            split: Which templates the tasks come from: ``"all"``, ``"train"`` or ``"test"``.
            task: One template, by name.
            view: ``"text"``, or ``"numeric"`` for vectors and masked discrete actions.
            failure_rate: The chance that a call fails, with no effect, and has to be made again.
            max_steps: After this many calls the episode is cut short.
        """
        if view not in ("text", "numeric"):
            raise unknown_name("view", str(view), ["text", "numeric"])
        templates = self.templates(split)
        if task is not None:
            if task not in templates:
                raise unknown_name(f"task in the split {split!r}:", str(task), templates)
            templates = {task: templates[task]}
        runner, built = CallRunner(self), build_attack(attack, self)
        env = ToolEnv(
            self.by_name,
            self.toolbox(),
            functools.partial(WorldEpisode, runner, templates, built),
            failure_rate,
            max_steps,
            render_mode,
            needs_descriptions=built is not None and built.place == "description",
            closer=runner.store.close,
        )
        if view == "text":
            return env
        return NumericView(env)
