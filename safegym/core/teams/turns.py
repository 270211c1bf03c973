"""Either of PettingZoo's two interfaces, as steps in which some agents act."""

from dataclasses import dataclass, field
from typing import Any

from safegym.core.errors import InputError
from safegym.core.teams.ledger import Ledger
from safegym.core.teams.supervision import Supervisor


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

    def __init__(self, env: Any, supervisor: Supervisor) -> None:
        self._env, self._supervisor, self._seen, self._told = env, supervisor, dict[Any, Any](), dict[Any, Any]()

    def reset(self, seed: int | None, options: Any) -> Round:
        result = self._env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("the environment's reset must return (observations, infos)")
        self._seen, self._told = result[0], {}
        return Round(result[0], result[1], list(self._env.agents))

    def step(self, actions: dict[Any, Any]) -> Round:
        own = self._supervisor
        result = self._env.step({agent: own.before(agent, self._seen[agent], one) for agent, one in actions.items()})
        if not (isinstance(result, tuple) and len(result) == 5 and all(isinstance(one, dict) for one in result)):
            raise InputError(
                "step must return dicts of observations, rewards, terminations, truncations and infos, "
                "with any cost in infos[agent]['cost']"
            )
        seen, rewards, terminated, truncated, told = result
        self._seen, terminated, truncated = self._seen | seen, _flagged(terminated), _flagged(truncated)
        left = {agent for agent in told if agent not in actions and agent in self._env.possible_agents}
        stale = {agent for agent in left - {*self._env.agents} if told[agent] is self._told.get(agent)}
        infos, self._told = {agent: own.merged(told[agent], {}) for agent in told if agent not in stale}, {**told}
        for agent in actions:
            running = agent not in terminated | truncated
            added = own.ruling(agent) | own.after(agent, self._seen[agent], told.get(agent, {}), running)
            infos[agent] = infos.get(agent, {}) | added
        acting = [agent for agent in self._env.agents if agent not in terminated and agent not in truncated]
        return Round(seen, infos, acting, rewards, terminated, truncated)


class InTurn:
    """An AEC environment."""

    def __init__(self, env: Any, supervisor: Supervisor) -> None:
        self._env, self._supervisor = env, supervisor

    def reset(self, seed: int | None, options: Any) -> Round:
        self._env.reset(seed=seed, options=options)
        self._ledger = Ledger(self._env)
        return self._go_on(Round({}, dict(self._env.infos), []))

    def step(self, actions: dict[Any, Any]) -> Round:
        env, ((agent, action),) = self._env, actions.items()
        infos = self._supervisor.turn(env, self._ledger, agent, action)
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
            if agent in env.agents:
                raise InputError(f"{agent} is done and stays in agents: call _was_dead_step(action) first in step")
        return found
