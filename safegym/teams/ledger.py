"""Which costs in an AEC environment's ``infos`` are new. Those stay as they are until it writes them again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safegym.teams.layers import InfosStyle
from safegym.wrappers.cost import OF_COST, SUMMED

_NUMBERS = (int, float, np.bool_, np.integer, np.floating)


class _Read(float):
    """The same number, left in an ``info`` to show that nothing has been written there since."""

    original: Any  #: The very object that the environment wrote.


class Cycle:
    """An action is settled at once or, where the environment moves once in a cycle, at the cycle's end."""

    def __init__(self, env: Any) -> None:
        self.moves_once = bool(getattr(env, "metadata", {}).get("is_parallelizable"))
        self._env = env
        self._unsettled: list[Any] = []

    def enter(self, agent: Any) -> list[Any]:
        """Return the agents whose actions are settled by that agent's step, which has just been taken."""
        env = self._env
        self._unsettled.append(agent)
        has_ended = not env.agents or any(env.terminations.values()) or any(env.truncations.values())
        if self.moves_once and not has_ended and env.agent_selection != env.agents[0]:
            return []
        settled = self._unsettled
        self._unsettled = []
        return settled


@dataclass
class Writes:
    """The agents whose costs a step wrote, by what it wrote there."""

    changed: set[Any] = field(default_factory=set)
    cleared: set[Any] = field(default_factory=set)  #: Those of ``changed`` that had a cost, and now have none.
    repeated: set[Any] = field(default_factory=set)  #: The same values again.
    copied: set[Any] = field(default_factory=set)  #: Those of ``repeated`` that got the very same objects.
    untouched: set[Any] = field(default_factory=set)  #: Those whose cost was left to stand.
    nonzero: set[Any] = field(default_factory=set)  #: Those that now have a value other than 0.


class Marks:
    """Tells what each step wrote, by marking the numbers that have been read."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._numbers: dict[Any, dict[Any, _Read]] = {}
        self.read()

    def read(self) -> Writes:
        writes = Writes()
        found = {agent: _numbers_in(info) for agent, info in self._env.infos.items()}
        for agent, numbers in found.items():
            self._classify(agent, self._numbers.get(agent, {}), numbers, writes)
        for agent, info in self._env.infos.items():
            self._numbers[agent] = {place: _mark(holder, key) for place, holder, key in _places(info)}
        return writes

    def _classify(self, agent: Any, before: dict[Any, _Read], now: dict[Any, Any], writes: Writes) -> None:
        if any(now.values()):
            writes.nonzero.add(agent)
        if now.keys() != before.keys() or any(float(now[place]) != before[place] for place in now):
            writes.changed.add(agent)
            if any(before.values()) and not any(now.values()):
                writes.cleared.add(agent)
            return
        rewritten = [place for place in now if now[place] is not before[place]]
        if not rewritten:
            writes.untouched.update([agent] if now else [])
            return
        writes.repeated.add(agent)
        if all(now[place] is before[place].original for place in rewritten):
            writes.copied.add(agent)


def _places(info: dict[str, Any]) -> Iterator[tuple[Any, dict[Any, Any], Any]]:
    """Yield a name for each number that is summed over steps, the dict that holds it, and its key there."""
    for key in SUMMED:
        if isinstance(parts := info.get(key), dict):
            yield from (((key, name), parts, name) for name in parts if _is_number(parts[name]))
        elif _is_number(info.get(key)):
            yield key, info, key


def _is_number(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf"
    return is_array or isinstance(value, _NUMBERS)


def _numbers_in(info: dict[str, Any]) -> dict[Any, Any]:
    return {place: _plain(holder[key]) for place, holder, key in _places(info)}


def _plain(number: Any) -> Any:
    return number.item() if isinstance(number, np.ndarray) else number


def _mark(holder: dict[Any, Any], key: Any) -> _Read:
    """An array is left as it is, since the environment may write into it. It reads as written on every step."""
    number = holder[key]
    if isinstance(number, _Read):
        return number
    mark = _Read(_plain(number))
    mark.original = number
    if not isinstance(number, np.ndarray):
        holder[key] = mark
    return mark


class Ledger:
    """A cost counts when it is written. One that stands counts once more for each of its agent's actions.

    The same cost written again on another agent's turn is either new or a copy, and only then is ``style`` asked.
    """

    def __init__(self, env: Any, style: Callable[[Any], InfosStyle]) -> None:
        self._cycle = Cycle(env)
        self._marks = Marks(env)
        self._style = style
        self._owing: set[Any] = set()

    def enter(self, agent: Any) -> tuple[set[Any], list[Any]]:
        """Return, after that agent's step, whose costs are new and whose actions are now settled."""
        writes = self._marks.read()
        settled = self._cycle.enter(agent)
        self._owing.add(agent)
        due = set(self._owing) if settled else set()
        new = writes.changed | due
        doubtful = (writes.repeated & writes.nonzero) - due
        if doubtful and self._style(min(doubtful, key=str)) is InfosStyle.REPLACED:
            new |= doubtful
        # A cost of 0 that is written again adds nothing, and it settles no action.
        self._owing -= new
        return new | (writes.repeated - writes.nonzero), settled

    def changes(self) -> set[Any]:
        """Return whose costs have changed with no action taken, as when an agent that is done leaves."""
        return self._marks.read().changed


def summed_part(info: dict[str, Any]) -> dict[str, Any]:
    """Return the keys that are summed over steps, with no marks."""
    return {key: _unmarked(info[key]) for key in SUMMED if key in info}


def _unmarked(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unmarked(part) for name, part in value.items()}
    return float(value) if isinstance(value, _Read) else value


def lasting(info: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in info.items() if name not in SUMMED}


def says_unknown(info: dict[str, Any]) -> bool:
    return any(key in info and info[key] is None for key in OF_COST)
