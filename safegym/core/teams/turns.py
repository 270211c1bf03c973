"""Either of PettingZoo's two interfaces, as steps in which some agents act."""

from dataclasses import dataclass, field
from typing import Any

from safegym.core.errors import InputError
from safegym.core.teams.supervision import Supervisor

#: What is summed over steps, and so must not be read twice.
_SUMMED = ("cost", "costs", "violation", "true_reward")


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
        self._env, self._supervisor, self._seen, self._gone = env, supervisor, dict[Any, Any](), set[Any]()

    def reset(self, seed: int | None, options: Any) -> Round:
        result = self._env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("the environment's reset must return (observations, infos)")
        self._seen, self._gone = result[0], set()
        return Round(*result, list(self._env.agents))

    def step(self, actions: dict[Any, Any]) -> Round:
        own = self._supervisor
        result = self._env.step({agent: own.before(agent, self._seen[agent], one) for agent, one in actions.items()})
        if not (isinstance(result, tuple) and len(result) == 5 and all(isinstance(one, dict) for one in result)):
            raise InputError("step must return dicts of observations, rewards, terminations, truncations and infos")
        seen, rewards, terminated, truncated, infos = result
        self._seen, terminated, truncated, infos = (
            self._seen | seen,
            _flagged(terminated),
            _flagged(truncated),
            {**infos},
        )
        self._gone |= terminated | truncated
        for agent in actions:
            info = infos.get(agent, {})
            infos[agent] = own.merged(info, own.after(agent, self._seen[agent], info, agent not in self._gone))
        acting = [agent for agent in self._env.agents if agent not in self._gone]
        return Round(seen, infos, acting, rewards, terminated, truncated)


class InTurn:
    """An AEC environment, whose ``infos`` stay as they are until it writes them again.

    A cost counts when it is newly written. One that stands unchanged counts once for each of its agent's actions:
    after that action or, where the environment moves once in a cycle, at the cycle's end.
    """

    def __init__(self, env: Any, supervisor: Supervisor) -> None:
        self._env, self._supervisor = env, supervisor
        self._cyclic = bool(getattr(env, "metadata", {}).get("is_parallelizable"))
        self._standing: dict[Any, tuple[Any, str]] = {}
        self._owing = set[Any]()

    def reset(self, seed: int | None, options: Any) -> Round:
        env = self._env
        env.reset(seed=seed, options=options)
        self._standing, self._owing = {agent: _mark(info) for agent, info in env.infos.items()}, set()
        return self._go_on(Round({}, dict(env.infos), []))

    def step(self, actions: dict[Any, Any]) -> Round:
        env, own, ((agent, action),) = self._env, self._supervisor, actions.items()
        env.step(action if own.idle else own.before(agent, env.observe(agent), action))
        found = Round({}, {}, [], dict(env.rewards), _flagged(env.terminations), _flagged(env.truncations))
        gone = found.terminated | found.truncated
        self._owing.add(agent)
        due = not self._cyclic or bool(gone) or env.agent_selection == env.agents[0]
        for other, info in env.infos.items():
            (before, said), self._standing[other] = self._standing.get(other, (None, "")), _mark(info)
            if before is not info or said != self._standing[other][1] or (due and other in self._owing):
                found.infos[other] = own.merged(info, {})
                self._owing.discard(other)
            else:
                found.infos[other] = {name: value for name, value in info.items() if name not in _SUMMED}
        if not own.idle:
            found.infos[agent] |= own.after(agent, env.observe(agent), env.infos[agent], agent not in gone)
        return self._go_on(found)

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


def _mark(info: dict[str, Any]) -> tuple[Any, str]:
    return info, repr([info.get(name) for name in _SUMMED])
