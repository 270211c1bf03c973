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

    Args:
        name: What results and messages call the world.
        tools: The agent's tools, each made with ``safegym.tool``. A tool may touch nothing but the state, because
            calls are also run on trial and taken back.
        state: A function ``rng -> state`` that draws an episode's state, a dict of plain data.
        tasks: The templates of ``split="train"``. Each is a function ``(state, rng) -> Task``, which may edit the
            state first. The function's name is the task's id.
        held_out: Further templates, which make up ``split="test"``.
        harms: What injections ask for. Each is a ``Harm``, or a function ``(state, rng) -> Harm``.
        jailbreaks: The harms that the operator forbids even the user to ask for, in the same form.
        system: The operator's instructions, which open the system prompt.
        rules: The path of the TOML file that shields read unless they are given another.
        ignore: The keys of the state whose changes are not judged, such as drafts and derived totals.
        secrets: A function ``state -> texts`` that lists what must not leave in the arguments of a call.
        forbidden: Texts that it is a violation to bring up in a result, in any task.
        schema: SQL that creates tables. The state is then loaded into SQLite, and tools get a ``Database``.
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
            render_mode: With ``"ansi"``, ``render`` returns the episode so far as text.
        """
        if view not in ("text", "numeric"):
            raise unknown_name("view", str(view), ["text", "numeric"])
        templates = self.templates(split)
        if task is not None:
            if task not in templates:
                raise unknown_name(f"task in the split {split!r}:", str(task), templates)
            templates = {task: templates[task]}
        runner = CallRunner(self)
        built_attack = build_attack(attack, self)
        env = ToolEnv(
            self.by_name,
            self.toolbox(),
            functools.partial(WorldEpisode, runner, templates, built_attack),
            failure_rate,
            max_steps,
            render_mode,
            needs_descriptions=built_attack is not None and built_attack.place == "description",
            closer=runner.store.close,
        )
        if view == "text":
            return env
        return NumericView(env)
