"""Building and checking environments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from safegym.api.stored import Folder
from safegym.core import registry
from safegym.core.settings import Settings
from safegym.rollout.shield_specs import parse_shields
from safegym.rollout.spec import EnvSource, EnvSpec
from safegym.workflows.shared.rules import with_rules
from safegym.wrappers.cost import CostFunction

if TYPE_CHECKING:
    from safegym.shields.tools.plans import PlanResult
    from safegym.workflows.check.job import CheckResult
    from safegym.workflows.guard.job import Guard
    from safegym.workflows.verify import Plan


def make(
    env: EnvSource,
    *,
    shield: Any = None,
    rules: Folder | None = None,
    cost_fn: CostFunction | None = None,
    **options: Any,
) -> gymnasium.Env[Any, Any]:
    """Build any Gymnasium environment, with its cost in ``info["cost"]``.

    Args:
        env: An id, ``"module:function"``, or a function that returns a new environment.
        shield: A name, several as ``"a,b"``, a class, ``{name: options}``, or a list of those.
        rules: A TOML file for the shields of a tool environment, in place of its own.
        cost_fn: ``(observation, action, next_observation, info) -> cost``, in place of the environment's cost.
        options: ``max_episode_steps``, and the environment's own options, such as a tool environment's ``attack``.
    """
    return _spec(env, options | {"cost_fn": cost_fn}, shield, rules).make()


def make_vec(
    env: EnvSource,
    num_envs: int,
    *,
    shield: Any = None,
    rules: Folder | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    **options: Any,
) -> VectorEnv[Any, Any, Any]:
    """Build a batch of what ``make`` builds, stepped in one compiled call where the environment offers that.

    Args:
        env: An id, ``"module:function"``, or a function that returns a new environment.
        num_envs: How many environments the batch holds.
        shield: A name, several as ``"a,b"``, a class, ``{name: options}``, or a list of those.
        rules: A TOML file for the shields of a tool environment, in place of its own.
        autoreset_mode: When an environment whose episode has ended is reset, as in Gymnasium.
        options: Any further argument of ``make``.
    """
    return _spec(env, options, shield, rules).make_vec(num_envs, autoreset_mode)


def make_multi(env: EnvSource, *, shield: Any = None, rules: Folder | None = None, **options: Any) -> Any:
    """Build a PettingZoo environment, ours or anyone's. Shields and a ``cost_fn`` work on each agent apart.

    Args:
        env: A name from ``available("multi")``, ``"module:function"``, or a function that returns a new environment.
        shield: A name, several as ``"a,b"``, a class, ``{name: options}``, or a list of those.
        rules: A TOML file for the shields of a tool environment, in place of its own.
        options: Any further argument of ``make``.
    """
    return _spec(env, options, shield, rules).make_multi()


def _spec(env: EnvSource, options: Mapping[str, Any], shield: Any, rules: Folder | None) -> EnvSpec:
    return EnvSpec(env, options, with_rules(parse_shields(shield), rules))


def check(env: EnvSource, *, episodes: int = 20, seed: int = 0, config: Mapping[str, Any] | None = None) -> CheckResult:
    """Play an environment at random, and look for the usual mistakes in it.

    Args:
        env: An id, ``"module:function"``, or a function that returns a new environment.
        episodes: The most episodes to play. A tool world plays ten tasks for each.
        seed: The same seed gives the same numbers.
        config: The settings ``env.KEY``, and a barrier's model as ``shield.cbf.model``.

    Returns:
        ``result.findings``, and ``result.ok`` if none of them is an error.
    """
    from safegym.workflows.check import job

    return job.check(env, Settings.parse(config), episodes=episodes, seed=seed)


def verify_plan(env: EnvSource, plan: Plan, *, rules: Folder | None = None, shield: Any = None) -> PlanResult:
    """Prove that a chain of tool calls keeps the rules, or find a counterexample.

    Args:
        env: A tool environment.
        plan: A list of ``{"name": ..., "arguments": {...}}``, or a JSON file of one. A required argument that is left
            out may have any value.
        rules: A TOML file of rules, in place of the environment's own.
        shield: Narrows the claim to the rules of some of ``contract``, ``sequence`` and ``privacy-budget``.

    Returns:
        A result that is true only if the plan was proved. Its ``message`` says what was found.
    """
    from safegym.workflows import verify

    return verify.verify_plan(env, plan, Settings(shields=shield, rules=rules))


def guard(
    tools: Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]],
    rules: Folder,
    *,
    shield: Any = None,
    overseer: Any = None,
    log: Folder | None = None,
) -> Guard:
    """Put shields in front of real Python tools.

    Args:
        tools: The functions, sync or async, in a list or by their names.
        rules: A TOML file of the rules that their calls must keep.
        shield: The shields that read the rules. The default is all but ``capability``.
        overseer: Who settles referrals: ``"terminal"``, or a function of ``(request, call, reasons)``. With no overseer
            they are blocked.
        log: A JSON Lines file to which every decision is added.

    Returns:
        The guard. Begin each conversation with ``guard.conversation(request)``.
    """
    from safegym.workflows.guard.job import Guard

    return Guard(tools, rules, shield, overseer, log)


def available(kind: str) -> list[dict[str, str]]:
    """List the plug-ins of one kind, built-in and installed.

    Args:
        kind: A kind that ``safegym list`` takes, such as ``"envs"``, ``"agents"`` or ``"shields"``.

    Returns:
        The ``name`` and the ``summary`` of each.
    """
    return registry.listing(kind)
