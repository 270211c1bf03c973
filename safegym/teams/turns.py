"""Steps either of PettingZoo's two interfaces in the same way: as rounds, in each of which some agents act."""

from dataclasses import dataclass, field
from typing import Any

from safegym.core.errors import InputError
from safegym.teams.layers import movers_of
from safegym.teams.supervision import Supervisor
from safegym.wrappers.signals import read_signals, sum_signals


@dataclass
class Round:
    """The result of a step or a reset, by agent. An ``info`` holds a cost only if that is new."""

    observations: dict[Any, Any]
    infos: dict[Any, dict[str, Any]]
    acting: list[Any]  #: The agents that are to act next. It is empty once the episode has ended.
    rewards: dict[Any, Any] = field(default_factory=dict)
    terminated: set[Any] = field(default_factory=set)
    truncated: set[Any] = field(default_factory=set)


def _flagged(flags: dict[Any, Any]) -> set[Any]:
    return {agent for agent, flag in flags.items() if flag}


class ParallelTurns:
    """Steps a Parallel environment, in which all live agents act in each round."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._env = supervisor.env
        self._supervisor = supervisor
        self._observations: dict[Any, Any] = {}
        self._infos: dict[Any, Any] = {}

    def reset(self, seed: int | None, options: Any) -> Round:
        result = self._supervisor.reset(seed, options)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("the environment's reset must return (observations, infos)")
        self._observations, self._infos = result
        return Round(self._observations, self._infos, movers_of(self._env))

    def step(self, actions: dict[Any, Any]) -> Round:
        supervisor = self._supervisor
        actions = {
            agent: supervisor.before(agent, self._observations[agent], self._infos.get(agent), action)
            for agent, action in actions.items()
        }
        observations, rewards, terminations, truncations, env_infos = self._env.step(actions)
        self._observations = self._observations | observations
        self._infos = self._infos | env_infos
        terminated = _flagged(terminations)
        truncated = _flagged(truncations)
        done = terminated | truncated
        infos = supervisor.counted(env_infos)
        for agent in actions:
            computed_cost = supervisor.after(
                agent, self._observations[agent], env_infos.get(agent, {}), agent not in done
            )
            infos[agent] = infos.get(agent, {}) | supervisor.ruling(agent) | computed_cost
        supervisor.follow_resets()
        acting = [agent for agent in movers_of(self._env) if agent not in done]
        return Round(observations, infos, acting, rewards, terminated, truncated)


class AECTurns:
    """Steps an AEC environment, in which one agent acts in each round."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._env = supervisor.env
        self._supervisor = supervisor

    def reset(self, seed: int | None, options: Any) -> Round:
        self._supervisor.reset(seed, options)
        return self._advance(Round(observations={}, infos=dict(self._env.infos), acting=[]))

    def step(self, actions: dict[Any, Any]) -> Round:
        env = self._env
        [(agent, action)] = actions.items()
        infos = self._supervisor.turn(agent, action)
        result = Round(
            observations={},
            infos=infos,
            acting=[],
            rewards=dict(env.rewards),
            terminated=_flagged(env.terminations),
            truncated=_flagged(env.truncations),
        )
        return self._advance(result)

    def _advance(self, result: Round) -> Round:
        """Step past the agents that are done, and complete ``result`` with the next agent that has a choice."""
        env = self._env
        while env.agents:
            agent = env.agent_selection
            observation = env.observe(agent)
            if observation is not None:
                result.observations[agent] = observation
            if not (env.terminations[agent] or env.truncations[agent]):
                result.acting = [agent]
                break
            env.step(None)
            has_restarted = self._supervisor.follow_resets()
            if agent in env.agents and not has_restarted:
                raise InputError(f"{agent} is done and stays in agents: call _was_dead_step(action) first in step")
            for other, later in self._supervisor.counted(env.infos if has_restarted else {}).items():
                earlier = result.infos.get(other, {})
                result.infos[other] = earlier | later | sum_signals([read_signals(earlier), read_signals(later)])
        return result
