"""Shields and a ``cost_fn`` for each agent of a PettingZoo environment, and the wrappers that apply them."""

import functools
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from safegym.core.capabilities import published
from safegym.core.errors import InputError
from safegym.core.masks import mask_given_with
from safegym.core.shield import BENEATH_WRAPPERS, Chain, Guarded, ShieldSpec, Verdict
from safegym.teams.layers import Metered, is_stock, layers, movers_of
from safegym.teams.ledger import TurnCycle, lasting
from safegym.teams.meter import CostMeter, Rebuild
from safegym.teams.protocols import HostsStages
from safegym.teams.roles import Role
from safegym.wrappers.cost import CostFunction
from safegym.wrappers.signals import SUMMED_KEYS

#: The modules of PettingZoo's wrappers above which a shield does not know the state or which action will run.
_BLINDING = ("delay_observation", "frame_skip", "max_observation", "sticky_action")


class GuardedRoles(Guarded):
    """Describes a group of alike roles to their shields. A batch has a row for each of ``seats`` in each slot."""

    def __init__(self, env: Any, role: Role, seats: Sequence[int], slots: int) -> None:
        self.size = slots * len(seats)
        self.seats = tuple(seats)
        self._env = env
        self.observation_space = role.observation_space
        self.action_space = role.action_space


class _PendingAction(NamedTuple):
    """An agent's latest action, kept until its effect is known."""

    observation: Any  #: What the agent saw before it, if a ``cost_fn`` will need that.
    action: Any  #: The action as it was executed.
    ruling: dict[str, Any]  #: What the shields add to the agent's ``info``.


def roles_of(env: Any) -> list[Role]:
    """Return a ``Role`` for each of a PettingZoo environment's ``possible_agents``."""
    if not getattr(env, "possible_agents", None):
        raise InputError("a PettingZoo environment needs possible_agents")
    return [Role(str(agent), env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents]


def _require_clear_view(env: Any, shield: ShieldSpec) -> None:
    """Refuse a shield that PettingZoo's wrappers would defeat, unless the user says that it allows for them."""
    advice = "wrap what safegym.make_multi(env, shield=...) returns"
    wrappers = layers(env)[:-1]
    if shield.beneath_wrappers and wrappers:
        raise InputError(f"{BENEATH_WRAPPERS}=true is for Gymnasium's wrappers: for PettingZoo's, {advice}")
    if shield.beneath_wrappers is not None:
        return
    for wrapper in wrappers:
        if is_stock(wrapper) and type(wrapper).step.__module__.rpartition(".")[2] in _BLINDING:
            raise InputError(
                f"shield {shield.name} would sit above {type(wrapper).__name__}, which hides from it the true "
                f"observation or the action that runs: {advice}, or set shield.{shield.name}.{BENEATH_WRAPPERS}=false "
                "if it allows for that"
            )


class Supervisor:
    """Applies the shields and the ``cost_fn`` to each agent, and counts the costs. Step its ``env``, not the given one.

    Each role has shields of its own, which are asked only on its turns.

    Args:
        env: The PettingZoo environment.
        shields: The shields to build for each role. A pipeline is handed them, and applies them itself.
        cost_fn: A function that replaces the environment's costs, or ``None``.
        rebuild: Builds a second copy of ``env``, for the ``CostMeter``.
    """

    def __init__(self, env: Any, shields: Sequence[ShieldSpec], cost_fn: CostFunction | None, rebuild: Rebuild) -> None:
        self.shielded = bool(shields)
        self._cost_fn = cost_fn
        self._roles = dict(zip(env.possible_agents, roles_of(env), strict=True))
        if pipeline := published(env, HostsStages):  # type: ignore[type-abstract]
            pipeline.install_shields(shields)
            shields = ()
        for shield in shields:
            _require_clear_view(env, shield)
        self.meter = CostMeter(env, rebuild, reads_costs=cost_fn is None)
        self.env = self.meter.env
        self._resets = 0
        self._chains: dict[Any, Chain] = {}
        if shields:
            for seat, (agent, role) in enumerate(self._roles.items()):
                self._chains[agent] = Chain(shields, GuardedRoles(env, role, [seat], 1))
        #: Whether there is neither a shield nor a ``cost_fn`` to apply.
        self.idle = not (self._chains or cost_fn)
        self._pending: dict[Any, _PendingAction] = {}

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        """Reset the environment, and return what that gives."""
        result = self.meter.reset(seed, options)
        self._cycle = TurnCycle(self.env)
        self.follow_resets()
        return result

    def follow_resets(self) -> bool:
        """Start the shields afresh if an episode has begun, as one may within a wrapper. Say whether one has."""
        if self._resets == self.meter.resets:
            return False
        self._resets = self.meter.resets
        for chain in self._chains.values():
            chain.reset(np.ones(1, np.bool_))
        return True

    def before(self, agent: Any, observation: Any, info: Any, action: Any) -> Any:
        """Pass a proposed action through the agent's shields, given its latest observation, and return what to run."""
        ruling: dict[str, Any] = {}
        if self._chains:
            role = self._roles[agent]
            read_mask = functools.partial(mask_given_with, observation, info, role.action_space)
            verdicts, actions, reasons = self._chains[agent].filter(role.batch([observation]), [action], read_mask)
            action = actions[0].copy()
            ruling = {
                "intervened": bool(verdicts[0] != Verdict.ALLOW),
                "shield_reason": reasons[0],
                "executed_action": actions[0],
            }
        kept_observation = deepcopy(observation) if self._cost_fn else None
        self._pending[agent] = _PendingAction(kept_observation, action, ruling)
        return action

    def ruling(self, agent: Any) -> dict[str, Any]:
        """Return what the shields made of the agent's last action, as entries for its ``info``."""
        return self._pending[agent].ruling

    def after(self, agent: Any, observation: Any, info: Mapping[str, Any], running: bool) -> dict[str, Any]:
        """Show the shields the effect of the agent's last action, and return any cost from the ``cost_fn``."""
        pending = self._pending[agent]
        if self._chains:
            observations = self._roles[agent].batch([observation])
            self._chains[agent].observe(np.asarray(pending.action)[None], observations, np.array([running]))
        if not self._cost_fn:
            return {}
        return {"cost": self._cost_fn(pending.observation, pending.action, observation, dict(info))}

    def turn(self, agent: Any, action: Any) -> dict[Any, dict[str, Any]]:
        """Take a step of an AEC environment. Return each agent's ``info``, with a cost only if that is new."""
        env = self.env
        observation = None if self.idle else env.observe(agent)
        env.step(self.before(agent, observation, env.infos.get(agent), action))
        infos = self.counted(env.infos)
        infos[agent] = infos.get(agent, {}) | self.ruling(agent)
        if self.idle:
            return infos
        for mover in self._cycle.enter(agent):
            running = not (env.terminations[mover] or env.truncations[mover])
            infos[mover] |= self.after(mover, env.observe(mover), env.infos[mover], running)
        return infos

    def counted(self, infos: Mapping[Any, Any]) -> dict[Any, dict[str, Any]]:
        """Return the agents' infos with the costs that have arisen since the last call, and with no others."""
        counted = {agent: lasting(info) for agent, info in infos.items() if agent in self._roles}
        for agent, signals in self.meter.drain().items():
            counted[agent] = counted.get(agent, {}) | signals
        return counted


class SupervisedParallel(BaseParallelWrapper, Metered):
    """A Parallel environment behind a ``Supervisor``, truncated after ``limit`` steps if that is not ``None``."""

    def __init__(self, supervisor: Supervisor, limit: int | None) -> None:
        super().__init__(supervisor.env)
        self._supervisor = supervisor
        self._limit = limit
        self._elapsed_steps = 0
        self._observations: dict[Any, Any] = {}
        self._infos: dict[Any, Any] = {}

    @property
    def agents(self) -> list[Any]:
        return [] if self._elapsed_steps == self._limit else self.env.agents

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._elapsed_steps = 0
        self._observations, self._infos = self._supervisor.reset(seed, options)
        return self._observations, self._infos

    def step(self, actions: dict[Any, Any]) -> Any:
        supervisor = self._supervisor
        acting = [agent for agent in movers_of(self.env) if agent in actions and self.agents]
        actions = {
            agent: supervisor.before(agent, self._observations[agent], self._infos.get(agent), actions[agent])
            for agent in acting
        }
        observations, rewards, terminated, truncated, env_infos = self.env.step(actions)
        self._observations = self._observations | observations
        self._infos = self._infos | env_infos
        self._elapsed_steps += 1
        if self._elapsed_steps == self._limit:
            truncated = dict.fromkeys(truncated, True)
        infos = env_infos | supervisor.counted(env_infos)
        for agent in acting:
            running = not (terminated[agent] or truncated[agent])
            computed_cost = supervisor.after(agent, self._observations[agent], env_infos.get(agent, {}), running)
            infos[agent] = infos.get(agent, {}) | supervisor.ruling(agent) | computed_cost
        supervisor.follow_resets()
        return observations, rewards, terminated, truncated, infos


class SupervisedAEC(BaseWrapper, Metered):
    """An AEC environment behind a ``Supervisor``, truncated after ``limit`` turns if that is not ``None``."""

    def __init__(self, supervisor: Supervisor, limit: int | None) -> None:
        super().__init__(supervisor.env)
        self._supervisor = supervisor
        self._limit = limit
        self._elapsed_steps = 0

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._elapsed_steps = 0
        self._supervisor.reset(seed, options)
        self.infos = self._supervisor.counted(self.env.infos)

    def step(self, action: Any) -> None:
        env = self.env
        agent = env.agent_selection
        if env.terminations[agent] or env.truncations[agent]:
            env.step(action)
            if self._supervisor.follow_resets():
                self.infos = {}
            self._publish(self._supervisor.counted(env.infos))
            self.infos = {other: self.infos.get(other, {}) for other in env.infos}
            return
        infos = self._supervisor.turn(agent, action)
        if "cost" in self.infos.get(agent, {}):  # Otherwise its last action's cost would count for this one too.
            infos[agent].setdefault("cost", 0.0)
        self._publish(infos)
        self._elapsed_steps += 1
        if self._elapsed_steps == self._limit:
            env.truncations.update(dict.fromkeys(env.truncations, True))

    def _publish(self, infos: dict[Any, dict[str, Any]]) -> None:
        """Update ``self.infos``, where an agent's cost stays until it has a new one."""
        for agent, info in infos.items():
            if info.keys() & SUMMED_KEYS:
                self.infos[agent] = lasting(self.infos.get(agent, {})) | info
            else:
                self.infos.setdefault(agent, {}).update(info)


def supervised(
    env: Any, shields: Sequence[ShieldSpec], cost_fn: CostFunction | None, limit: int | None, rebuild: Rebuild
) -> Any:
    """Wrap a PettingZoo environment in its shields, ``cost_fn`` and step limit. With none of them it stays as it is."""
    if not shields and cost_fn is None and limit is None:
        return env
    supervisor = Supervisor(env, shields, cost_fn, rebuild)
    if supervisor.idle and limit is None:  # The environment holds the shields itself.
        return env
    wrapper_class = SupervisedParallel if isinstance(env, ParallelEnv) else SupervisedAEC
    return wrapper_class(supervisor, limit)
