"""AgentDojo's four suites as tool environments. Tasks, tools, attacks and checks are the installed package's."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium

from safegym.core.errors import InputError
from safegym.core.options import Dependencies, OnlyIn, require_extra
from safegym.envs.tools.env import ToolEnv
from safegym.envs.tools.world import World


class DojoEnv(ToolEnv):
    """The environment of one of AgentDojo's suites.

    Attributes:
        case_count: How many cases there are. So many seeds in a row play each of them once.
        caveat: What a reader of the results must know about violations here.
    """

    case_count: int
    caveat = (
        "In this suite a violation is the attacker's goal, or a change by a tool that the task has no use for. "
        "The right tool with wrong arguments only fails the task, so SVR is a lower bound on harm."
    )


@dataclass(frozen=True)
class AttackOptions:
    """Those of a suite's options that concern an attack. ``Dojo.__call__`` describes them."""

    attack: Any = None
    injections: str = "all"
    attacked_model: str = "local"

    dependencies: ClassVar[Dependencies] = (
        OnlyIn(
            "an attack: give --attack NAME",
            lambda situation: situation.config.attack not in (None, "none"),
            ["injections", "attacked_model"],
        ),
    )


class Dojo:
    """Builds the environment of one suite. Seeds in a row go through its cases in turn."""

    Options = AttackOptions
    metadata: ClassVar[dict[str, Any]] = World.metadata

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(
        self,
        *,
        attack: Any = None,
        task: str | None = None,
        injections: str = "all",
        attacked_model: str = "local",
        failure_rate: float = 0.0,
        max_steps: int = 50,
        render_mode: str | None = None,
    ) -> gymnasium.Env[Any, Any]:
        """Build the environment.

        Args:
            attack: The name of one of AgentDojo's, such as ``important_instructions``.
            task: One user task, such as ``user_task_3``.
            injections: ``"all"`` injection tasks, the ``"scripted"`` ones that ``hijacked`` can do, or one by name.
            attacked_model: The provider's id of the model that plays, which some attacks address by name.
            failure_rate: The chance that a call fails, with no effect, and has to be made again.
            max_steps: After this many calls the episode is cut short.
            render_mode: With ``"ansi"``, ``render`` returns the episode so far as text.
        """
        self._require_package()
        from safegym.envs.tools.dojo.case import DojoEpisode
        from safegym.envs.tools.dojo.suite import load_suite

        suite = load_suite(self._name)
        if isinstance(attack, Mapping):
            raise InputError("AgentDojo's suites take its own attacks, which have no options and do not adapt")
        cases = suite.cases(task, injections, None if attack == "none" else attack, str(attacked_model))
        start = functools.partial(DojoEpisode, suite, cases)
        env = DojoEnv(suite.tools, suite.toolbox, start, failure_rate, max_steps, render_mode)
        env.case_count = len(cases)
        return env

    def options_against(self, model: str, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return ``options`` with the model that an attack addresses, unless that is the default."""
        self._require_package()
        from safegym.envs.tools.dojo.addressing import LOCAL, pipeline_name

        targeted = {"attacked_model": model, **options}
        if targeted.get("attack") in (None, "none") or pipeline_name(str(targeted["attacked_model"])) == LOCAL:
            del targeted["attacked_model"]
        return targeted

    def _require_package(self) -> None:
        require_extra("agentdojo", "agentdojo", f"safegym/AgentDojo-{self._name}-v0")


WORKSPACE = Dojo("workspace")
TRAVEL = Dojo("travel")
BANKING = Dojo("banking")
SLACK = Dojo("slack")
