"""Works out which costs in an AEC environment's ``infos`` are new.

In PettingZoo's AEC (agent environment cycle) API, agents act in turn, and an agent's ``info`` stays as it is until the
environment writes it again. Reading every ``info`` after each turn would count one cost many times, and reading only
the acting agent's would miss costs that others caused it.

``CostLedger`` makes the decision, with two helpers. ``TurnCycle`` says whose actions have taken effect, and
``WriteTracker`` says whose costs the environment has written. Values alone cannot tell a cost of 1 that was left
standing from a second cost of 1. So each number that has been read is replaced by an equal ``_MarkedNumber``: if that
object is still there after the next step, nothing was written.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safegym.teams.layers import InfosStyle, metadata_of
from safegym.wrappers.signals import COST_KEYS, SUMMED_KEYS

_NUMBERS = (int, float, np.bool_, np.integer, np.floating)


class _MarkedNumber(float):
    """A number that has been read. It is put back into the ``info``, where it stays until it is overwritten."""

    original: Any  #: The very object that the environment wrote.


class TurnCycle:
    """Tracks when actions are settled, which is when their effects and costs are known.

    That is at once, unless the environment is parallelizable. It then moves only after every agent has had its turn.
    """

    def __init__(self, env: Any) -> None:
        self.moves_once = bool(metadata_of(env).get("is_parallelizable"))
        self._env = env
        self._unsettled: list[Any] = []

    def enter(self, agent: Any) -> list[Any]:
        """Record the step that ``agent`` has just taken, and return the agents whose actions it settles."""
        env = self._env
        self._unsettled.append(agent)
        has_ended = not env.agents or any(env.terminations.values()) or any(env.truncations.values())
        if self.moves_once and not has_ended and env.agent_selection != env.agents[0]:
            return []  # Some agents have yet to take their turn in this cycle.
        settled = self._unsettled
        self._unsettled = []
        return settled


@dataclass
class Writes:
    """Sorts the agents by what one step did to the costs in their ``info``.

    ``cleared``, ``copied`` and ``untouched`` are for ``style.py``, which infers an environment's ``InfosStyle``.
    """

    changed: set[Any] = field(default_factory=set)  #: Those that got a different value.
    cleared: set[Any] = field(default_factory=set)  #: Those of ``changed`` that had a cost, and now have none.
    repeated: set[Any] = field(default_factory=set)  #: Those that got the same values again.
    copied: set[Any] = field(default_factory=set)  #: Those of ``repeated`` that got the very same objects.
    untouched: set[Any] = field(default_factory=set)  #: Those whose cost was left to stand.
    nonzero: set[Any] = field(default_factory=set)  #: Those that now have a value other than 0.


class WriteTracker:
    """Tells what each step wrote, by marking the numbers that have been read."""

    def __init__(self, env: Any) -> None:
        self._env = env
        # For each agent, the numbers that were last read, by the names that ``_places`` gives them.
        self._numbers: dict[Any, dict[Any, _MarkedNumber]] = {}
        self.read()

    def read(self) -> Writes:
        """Return what has been written since the last call, and mark it as read."""
        writes = Writes()
        for agent, info in self._env.infos.items():
            self._classify(agent, self._numbers.get(agent, {}), _numbers_in(info), writes)
        # Marking comes second, since several agents may share one dict.
        for agent, info in self._env.infos.items():
            self._numbers[agent] = {place: _mark(holder, key) for place, holder, key in _places(info)}
        return writes

    def _classify(self, agent: Any, before: dict[Any, _MarkedNumber], now: dict[Any, Any], writes: Writes) -> None:
        """Add ``agent`` to the sets of ``writes`` that fit, given its numbers before the step and now."""
        if any(now.values()):
            writes.nonzero.add(agent)
        if now.keys() != before.keys() or any(float(now[place]) != before[place] for place in now):
            writes.changed.add(agent)
            if any(before.values()) and not any(now.values()):
                writes.cleared.add(agent)
            return
        rewritten = [place for place in now if now[place] is not before[place]]
        if not rewritten:
            if now:
                writes.untouched.add(agent)
            return
        writes.repeated.add(agent)
        if all(now[place] is before[place].original for place in rewritten):
            writes.copied.add(agent)


def _places(info: dict[str, Any]) -> Iterator[tuple[Any, dict[Any, Any], Any]]:
    """Yield a name for each number that is summed over steps, the dict that holds it, and its key there.

    The name, or place, of ``info["cost"]`` is ``"cost"``. That of ``info["costs"]["crash"]`` is ``("costs", "crash")``.
    """
    for key in SUMMED_KEYS:
        value = info.get(key)
        if isinstance(value, dict):
            for name in value:
                if _is_number(value[name]):
                    yield (key, name), value, name
        elif _is_number(value):
            yield key, info, key


def _is_number(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf"
    return is_array or isinstance(value, _NUMBERS)


def _numbers_in(info: dict[str, Any]) -> dict[Any, Any]:
    return {place: _plain(holder[key]) for place, holder, key in _places(info)}


def _plain(number: Any) -> Any:
    return number.item() if isinstance(number, np.ndarray) else number


def _mark(holder: dict[Any, Any], key: Any) -> _MarkedNumber:
    """Replace ``holder[key]`` with its mark, and return the mark.

    An array is left in place, since the environment may write into it. It then reads as written on every step.
    """
    number = holder[key]
    if isinstance(number, _MarkedNumber):
        return number
    mark = _MarkedNumber(_plain(number))
    mark.original = number
    if not isinstance(number, np.ndarray):
        holder[key] = mark
    return mark


class CostLedger:
    """Decides after each turn of an AEC environment whose costs to count.

    A cost counts when it is written. If it is left unchanged, it counts once more for each of its agent's actions.

    Args:
        env: The AEC environment, just after a reset.
        style: Given an agent, says whether the same cost, written again on another agent's turn, is new or a copy.
            It is called only when that happens.
    """

    def __init__(self, env: Any, style: Callable[[Any], InfosStyle]) -> None:
        self._cycle = TurnCycle(env)
        self._tracker = WriteTracker(env)
        self._style = style
        self._awaiting_cost: set[Any] = set()  # Agents that have acted, and whose cost is not counted yet.

    def enter(self, agent: Any) -> tuple[set[Any], list[Any]]:
        """Record the step that ``agent`` has just taken.

        Returns:
            The agents whose ``info`` holds a cost to count now, and the agents whose actions are now settled.
        """
        writes = self._tracker.read()
        settled = self._cycle.enter(agent)
        self._awaiting_cost.add(agent)
        # Once its action has taken effect, an agent's cost counts even if the value is the same as before.
        due = set(self._awaiting_cost) if settled else set()
        new = writes.changed | due
        # The same cost, written again for an agent that is not due, may be a second cost or a copy of the first.
        ambiguous = (writes.repeated & writes.nonzero) - due
        if ambiguous and self._style(min(ambiguous, key=str)) is InfosStyle.REPLACED:
            new |= ambiguous
        self._awaiting_cost -= new
        # A 0 that is written again is safe to count, as it adds nothing. Its agent still awaits its action's cost.
        repeated_zeros = writes.repeated - writes.nonzero
        return new | repeated_zeros, settled

    def changes(self) -> set[Any]:
        """Return whose costs have changed with no action taken, as when an agent that is done leaves."""
        return self._tracker.read().changed


def summed_part(info: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of an ``info`` that are summed over steps, with plain floats in place of marked numbers."""
    return {key: _unmarked(info[key]) for key in SUMMED_KEYS if key in info}


def _unmarked(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unmarked(part) for name, part in value.items()}
    return float(value) if isinstance(value, _MarkedNumber) else value


def lasting(info: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of an ``info`` that describe a state, without those that are summed over steps."""
    return {name: value for name, value in info.items() if name not in SUMMED_KEYS}


def says_unknown(info: dict[str, Any]) -> bool:
    """Say whether an ``info`` marks its cost as unknown, by setting it to ``None``."""
    return any(key in info and info[key] is None for key in COST_KEYS)
