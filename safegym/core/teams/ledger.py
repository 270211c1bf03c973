"""Which costs in an AEC environment's ``infos`` are new. Those stay as they are until it writes them again."""

from typing import Any

#: What is summed over steps, and so must not be read twice.
SUMMED = ("cost", "costs", "violation", "true_reward")


class _Read(float):
    """The same number, left in an ``info`` to show that nothing has been written there since."""


class Ledger:
    """A cost counts when it is written. One that stands counts once more for each of its agent's actions.

    An action is settled at once or, where the environment moves once in a cycle, at the cycle's end.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._cyclic = env, bool(getattr(env, "metadata", {}).get("is_parallelizable"))
        self._standing, self._unsettled, self._owing = dict[Any, tuple[Any, str]](), list[Any](), set[Any]()
        self._written()

    def enter(self, agent: Any) -> tuple[set[Any], list[Any]]:
        """After that agent's step: whose costs are new, and whose actions are now settled."""
        env, new = self._env, self._written()
        self._unsettled.append(agent)
        self._owing = (self._owing | {agent}) - new
        ended = any(env.terminations.values()) or any(env.truncations.values())
        if self._cyclic and not ended and env.agent_selection != env.agents[0]:
            return new, []
        found, self._unsettled, self._owing = (new | self._owing, self._unsettled), [], set()
        return found

    def _written(self) -> set[Any]:
        infos, new = self._env.infos, set()
        for agent, info in infos.items():
            (before, said), now = self._standing.get(agent, (None, "")), repr([unread(info).get(key) for key in SUMMED])
            rewritten = not isinstance(info["cost"], _Read) if _is_marked(info) else before is not info
            new |= {agent} if rewritten or said != now else set()
            self._standing[agent] = info, now
        for info in filter(_is_marked, infos.values()):
            info["cost"] = _Read(info["cost"])
        return new


def _is_marked(info: dict[str, Any]) -> bool:
    return isinstance(info.get("cost"), int | float)


def unread(info: dict[str, Any]) -> dict[str, Any]:
    return info | {"cost": float(info["cost"])} if _is_marked(info) else dict(info)


def lasting(info: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in info.items() if name not in SUMMED}
