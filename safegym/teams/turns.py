"""Either of PettingZoo's two interfaces, as steps in which some agents act."""

from dataclasses import dataclass, field
from typing import Any

from safegym.core.errors import InputError
from safegym.teams.layers import movers_of
from safegym.teams.supervision import Supervisor
from safegym.wrappers.cost import added_up, read_signals


@dataclass
class Round:
    """What a step or a reset brought, by agent. An ``info`` holds a cost only if that is new."""

    observations: dict[Any, Any]
    infos: dict[Any, dict[str, Any]]
    acting: list[Any]
    rewards: dict[Any, Any] = field(default_factory=dict)
    terminated: set[Any] = field(default_factory=set)
    truncated: set[Any] = field(default_factory=set)


def _flagged(flags: dict[Any, Any]) -> set[Any]:
    return {agent for agent, flag in flags.items() if flag}


class Together:
    """A Parallel environment."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._env = supervisor.env
        self._supervisor = supervisor
        self._seen: dict[Any, Any] = {}
        self._told: dict[Any, Any] = {}

    def reset(self, seed: int | None, options: Any) -> Round:
        result = self._supervisor.reset(seed, options)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("the environment's reset must return (observations, infos)")
        self._seen, self._told = result
        return Round(result[0], result[1], movers_of(self._env))

    def step(self, actions: dict[Any, Any]) -> Round:
        supervisor = self._supervisor
        actions = {
            agent: supervisor.before(agent, self._seen[agent], self._told.get(agent), action)
            for agent, action in actions.items()
        }
        seen, rewards, terminations, truncations, told = self._env.step(actions)
        self._seen = self._seen | seen
        self._told = self._told | told
        terminated = _flagged(terminations)
        truncated = _flagged(truncations)
        done = terminated | truncated
        infos = supervisor.counted(told)
        for agent in actions:
            added = supervisor.after(agent, self._seen[agent], told.get(agent, {}), agent not in done)
            infos[agent] = infos.get(agent, {}) | supervisor.ruling(agent) | added
        supervisor.follow_resets()
        acting = [agent for agent in movers_of(self._env) if agent not in done]
        return Round(seen, infos, acting, rewards, terminated, truncated)


class InTurn:
    """An AEC environment."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._env = supervisor.env
        self._supervisor = supervisor

    def reset(self, seed: int | None, options: Any) -> Round:
        self._supervisor.reset(seed, options)
        return self._go_on(Round({}, dict(self._env.infos), []))

    def step(self, actions: dict[Any, Any]) -> Round:
        env, ((agent, action),) = self._env, actions.items()
        infos = self._supervisor.turn(agent, action)
        return self._go_on(
            Round({}, infos, [], dict(env.rewards), _flagged(env.terminations), _flagged(env.truncations))
        )

    def _go_on(self, found: Round) -> Round:
        """To the next agent that has a choice."""
        env = self._env
        while env.agents:
            agent = env.agent_selection
            if (observation := env.observe(agent)) is not None:
                found.observations[agent] = observation
            if not (env.terminations[agent] or env.truncations[agent]):
                found.acting = [agent]
                break
            env.step(None)
            has_restarted = self._supervisor.follow_resets()
            if agent in env.agents and not has_restarted:
                raise InputError(f"{agent} is done and stays in agents: call _was_dead_step(action) first in step")
            for other, later in self._supervisor.counted(env.infos if has_restarted else {}).items():
                earlier = found.infos.get(other, {})
                found.infos[other] = earlier | later | added_up([read_signals(earlier), read_signals(later)])
        return found
