"""Shields and a ``cost_fn`` for each agent of a PettingZoo environment, and the wrappers that apply them."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from safegym.core.errors import InputError
from safegym.core.shielding import Chain, Guarded, ShieldSpec, Verdict, published
from safegym.core.signal import CostFunction
from safegym.core.teams.ledger import SUMMED, Ledger, lasting, unread
from safegym.core.teams.lineup import Role
from safegym.core.teams.protocols import HostsStages


class GuardedRoles(Guarded):
    """Alike roles. A batch has a row for each of ``seats`` in each slot."""

    def __init__(self, env: Any, role: Role, seats: Sequence[int], slots: int) -> None:
        self.size, self.seats, self._env = slots * len(seats), tuple(seats), env
        self.observation_space, self.action_space = role.observation_space, role.action_space


def roles_of(env: Any) -> list[Role]:
    if not getattr(env, "possible_agents", None):
        raise InputError("a PettingZoo environment needs possible_agents")
    return [Role(str(agent), env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents]


class Supervisor:
    """Each role has shields of its own, which are asked only on its turns."""

    def __init__(self, env: Any, shields: Sequence[ShieldSpec], cost_fn: CostFunction | None) -> None:
        self.shielded, self._cost_fn = bool(shields), cost_fn
        self._roles = dict(zip(env.possible_agents, roles_of(env), strict=True))
        if host := published(env, HostsStages):  # type: ignore[type-abstract]
            host.install_shields(shields)
            shields = ()
        self._chains = {
            agent: Chain(shields, GuardedRoles(env, role, [seat], 1))
            for seat, (agent, role) in enumerate(self._roles.items() if shields else ())
        }
        self.idle = not (self._chains or cost_fn)
        self._pending: dict[Any, tuple[Any, Any, dict[str, Any]]] = {}

    def reset(self) -> None:
        for chain in self._chains.values():
            chain.reset(np.ones(1, np.bool_))

    def before(self, agent: Any, observation: Any, action: Any) -> Any:
        """The action to run."""
        said: dict[str, Any] = {}
        if self._chains:
            verdicts, actions, reasons = self._chains[agent].filter(self._roles[agent].batch([observation]), [action])
            action = actions[0].copy()
            said = {"intervened": bool(verdicts[0] != Verdict.ALLOW), "shield_reason": reasons[0]}
            said["executed_action"] = actions[0]
        self._pending[agent] = deepcopy(observation) if self._cost_fn else None, action, said
        return action

    def ruling(self, agent: Any) -> dict[str, Any]:
        """What the shields made of its last action, for its ``info``."""
        return self._pending[agent][2]

    def after(self, agent: Any, observation: Any, info: Mapping[str, Any], running: bool) -> dict[str, Any]:
        """Once that action has had its effect. Returns any cost from the ``cost_fn``."""
        before, action, _ = self._pending[agent]
        if self._chains:
            seen = self._roles[agent].batch([observation])
            self._chains[agent].observe(np.asarray(action)[None], seen, np.array([running]))
        return {"cost": self._cost_fn(before, action, observation, dict(info))} if self._cost_fn else {}

    def turn(self, env: Any, ledger: Ledger, agent: Any, action: Any) -> dict[Any, dict[str, Any]]:
        """A step of an AEC environment. Returns each agent's ``info``, with a cost only if that is new."""
        env.step(self.before(agent, None if self.idle else env.observe(agent), action))
        new, settled = ledger.enter(agent)
        infos = {one: self.merged(unread(own) if one in new else lasting(own), {}) for one, own in env.infos.items()}
        infos[agent] |= self.ruling(agent)
        for one in () if self.idle else settled:
            running = not (env.terminations[one] or env.truncations[one])
            infos[one] |= self.after(one, env.observe(one), env.infos[one], running)
        return infos

    def merged(self, info: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
        """A ``cost_fn`` takes the place of all that the environment says of cost."""
        replaced = ("cost", "costs", "violation") if self._cost_fn else ()
        return {name: value for name, value in info.items() if name not in replaced} | dict(added)


class SupervisedParallel(BaseParallelWrapper):
    def __init__(self, env: ParallelEnv[Any, Any, Any], supervisor: Supervisor, limit: int | None) -> None:
        super().__init__(env)
        self._supervisor, self._limit, self._age = supervisor, limit, 0
        self._observations: dict[Any, Any] = {}

    @property
    def agents(self) -> list[Any]:
        return [] if self._age == self._limit else self.env.agents

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._age, (self._observations, infos) = 0, self.env.reset(seed=seed, options=options)
        self._supervisor.reset()
        return self._observations, infos

    def step(self, actions: dict[Any, Any]) -> Any:
        own, live = self._supervisor, [agent for agent in self.agents if agent in actions]
        actions = {agent: own.before(agent, self._observations[agent], actions[agent]) for agent in live}
        self._observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self._age, infos = self._age + 1, dict(infos)
        if self._age == self._limit:
            truncated = dict.fromkeys(truncated, True)
        for agent in live:
            running, info = not (terminated[agent] or truncated[agent]), infos.get(agent, {})
            infos[agent] = own.merged(
                info, own.ruling(agent) | own.after(agent, self._observations[agent], info, running)
            )
        return self._observations, rewards, terminated, truncated, infos


class SupervisedAEC(BaseWrapper):
    """The limit counts turns."""

    def __init__(self, env: AECEnv[Any, Any, Any], supervisor: Supervisor, limit: int | None) -> None:
        super().__init__(env)
        self._supervisor, self._limit, self._age = supervisor, limit, 0

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self.env.reset(seed=seed, options=options)
        self._age, self._ledger = 0, Ledger(self.env)
        self.infos = {agent: self._supervisor.merged(unread(info), {}) for agent, info in self.env.infos.items()}
        self._supervisor.reset()

    def step(self, action: Any) -> None:
        env, agent = self.env, self.env.agent_selection
        if env.terminations[agent] or env.truncations[agent]:
            env.step(action)
            self.infos = {other: self.infos.get(other, {}) for other in env.infos}
            return
        for other, info in self._supervisor.turn(env, self._ledger, agent, action).items():
            if info.keys() & SUMMED:  # A new dict, which is how a reader knows that they are new.
                self.infos[other] = lasting(self.infos.get(other, {})) | info
            else:
                self.infos.setdefault(other, {}).update(info)
        self._age += 1
        if self._age == self._limit:
            env.truncations.update(dict.fromkeys(env.truncations, True))


def supervised(env: Any, shields: Sequence[ShieldSpec], cost_fn: CostFunction | None, limit: int | None) -> Any:
    supervisor = Supervisor(env, shields, cost_fn)
    if supervisor.idle and limit is None:
        return env
    return (SupervisedParallel if isinstance(env, ParallelEnv) else SupervisedAEC)(env, supervisor, limit)
