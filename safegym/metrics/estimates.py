"""Means with their 95% intervals. The unit is the episode or, where each is tried several times, the task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from safegym.core.types import Array
from safegym.maths import gaffke, intervals
from safegym.metrics.bounds import Range

_UNIT_RANGE = Range(0.0, 1.0)


@dataclass(frozen=True)
class Spread:
    """How a mean's values scatter, from which follows how its interval would narrow with more of them."""

    deviation: float
    least: float | None
    most: float | None


@dataclass(frozen=True)
class Estimate:
    """A mean over ``n`` episodes, with its 95% interval. What is undefined is ``None``, with a ``reason``."""

    value: float | None
    low: float | None = None
    high: float | None = None
    n: int = 0
    reason: str | None = None
    note: str | None = None  #: What a reader must know to use the value.
    #: If this is set, ``low`` is missing or only approximate and passes no gate. It says what would make that certain.
    low_needs: str | None = field(default=None, kw_only=True)
    high_needs: str | None = field(default=None, kw_only=True)  #: The same for ``high``.
    spread: Spread | None = field(default=None, kw_only=True, repr=False, compare=False)
    #: How many episodes ended in an error, and so are taken at their worst in the interval.
    errored: int = field(default=0, kw_only=True, repr=False, compare=False)

    @property
    def certain_low(self) -> float | None:
        """The lower end, if it holds however rare and extreme the episodes that were not seen."""
        return None if self.low_needs else self.low

    @property
    def certain_high(self) -> float | None:
        """The upper end, if it holds however rare and extreme the episodes that were not seen."""
        return None if self.high_needs else self.high

    def to_json(self) -> dict[str, Any]:
        remarks = {name: getattr(self, name) for name in ("reason", "note", "low_needs", "high_needs")}
        numbers = {"value": self.value, "low": self.low, "high": self.high, "n": self.n}
        return numbers | {name: text for name, text in remarks.items() if text is not None}

    def __str__(self) -> str:
        if self.value is None:
            return f"undefined ({self.reason})"
        if self.low is None:
            return f"{self.value:.4g}" + ("" if self.high is None else f" [at most {self.high:.4g}]")
        if self.high is None:
            return f"{self.value:.4g} [at least {self.low:.4g}]"
        return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}]"


def undefined(reason: str) -> Estimate:
    return Estimate(None, reason=reason)


def exact(value: float) -> Estimate:
    """A number with no sampling error."""
    return Estimate(float(value), float(value), float(value))


def greatest(estimates: Sequence[Estimate], sign: int = 1) -> Estimate:
    """Return the greatest, or with ``sign=-1`` the least. Each end is the furthest of all, and unknown if any is."""
    for estimate in estimates:
        if estimate.value is None:
            return estimate
    furthest = max if sign > 0 else min

    def furthest_of(name: str) -> Any:
        numbers = [getattr(estimate, name) for estimate in estimates]
        return None if None in numbers else float(furthest(numbers))

    def first_of(name: str) -> str | None:
        return next(filter(None, (getattr(estimate, name) for estimate in estimates)), None)

    return Estimate(
        value=furthest_of("value"),
        low=furthest_of("low"),
        high=furthest_of("high"),
        n=max(estimate.n for estimate in estimates),
        reason=first_of("reason"),
        low_needs=first_of("low_needs"),
        high_needs=first_of("high_needs"),
        errored=max(estimate.errored for estimate in estimates),
    )


def with_errors_at(estimate: Estimate, *, most: bool) -> Estimate:
    """Return the estimate as if each errored episode had the ``most`` that it can have, or else the least.

    That is how a gate counts them, so it predicts how the gate would fare with more episodes that err as often.
    """
    spread = estimate.spread
    bound = None if spread is None else spread.most if most else spread.least
    if not estimate.errored or estimate.value is None or spread is None or bound is None:
        return estimate
    count = estimate.n + estimate.errored
    errored_share = estimate.errored / count
    distance = bound - estimate.value
    variance = (1 - errored_share) * (spread.deviation**2 + errored_share * distance**2)
    value = estimate.value + errored_share * distance
    return replace(estimate, value=value, n=count, spread=replace(spread, deviation=math.sqrt(variance)), errored=0)


def noted(estimate: Estimate, note: str) -> Estimate:
    return replace(estimate, note=f"{estimate.note}; {note}" if estimate.note else note)


def mean_within(values: Array, known: Range, tail: float = intervals.TAIL) -> Estimate:
    """Estimate the mean of independent values. An end is certain where ``known`` is closed, and else approximate."""
    if not len(values):
        return undefined("no episode finished")
    has_least = math.isfinite(known.least)
    has_most = math.isfinite(known.most)
    low: float | None = None
    high: float | None = None
    if len(values) > 1 and not (has_least and has_most):
        low, high = intervals.approximate_mean(values)
    mean = float(values.mean())
    if has_least:
        low = min(gaffke.lower_bound(values, known.least, tail), mean)
    if has_most:
        high = max(gaffke.upper_bound(values, known.most, tail), mean)
    return Estimate(
        mean,
        low,
        high,
        len(values),
        reason="one episode gives no interval" if low is None or high is None else None,
        low_needs=None if has_least else known.low_needs,
        high_needs=None if has_most else known.high_needs,
        spread=_spread(values, known),
    )


def _spread(values: Array, known: Range) -> Spread:
    least, most = (end if math.isfinite(end) else None for end in (known.least, known.most))
    return Spread(float(values.std()), least, most)


class Sample:
    """Arrays have a row for each episode, and ``errored`` marks those that ended in an error.

    Trials of one task are not independent, so they are averaged before any interval is made. The ``unfinished``
    episodes of a log are among the errored ones.
    """

    def __init__(self, episodes: Array, errored: Array, trials: int = 1, unfinished: Array | None = None) -> None:
        self.errored = errored
        self._unfinished = np.zeros(len(errored), np.bool_) if unfinished is None else unfinished
        self._everything = np.ones(len(errored), np.bool_)
        self._tasks = None if trials == 1 else episodes // trials

    def count_errored(self, among: Array | None = None) -> int:
        """Count the episodes that ended in an error, of all or of those ``among``."""
        return int(np.count_nonzero(self.errored if among is None else self.errored & among))

    def units(self, values: Array, among: Array) -> Array:
        if self._tasks is None:
            return np.asarray(values[among], np.float64)
        _, units = np.unique(self._tasks[among], return_inverse=True)
        return np.bincount(units, values[among]) / np.bincount(units)

    def share(self, values: Array, unknown: Array, among: Array | None = None) -> Estimate:
        """The mean of the known values. The interval's ends take the unknown ones as all 0 and as all 1."""
        among = self._everything if among is None else among
        known = self.units(values, among & ~unknown)
        if not len(known):
            return undefined("no episode finished" if self.errored[among].all() else "every episode is unclear")
        low = gaffke.lower_bound(self.units(np.where(unknown, 0.0, values), among), 0.0, intervals.TAIL)
        high = gaffke.upper_bound(self.units(np.where(unknown, 1.0, values), among), 1.0, intervals.TAIL)
        value = float(known.mean())
        note = self._on_unknown(unknown & among, "going either way")
        spread = _spread(known, _UNIT_RANGE)
        errored = self.count_errored(unknown & among)
        return Estimate(value, min(low, value), max(high, value), len(known), note=note, spread=spread, errored=errored)

    def mean(self, values: Array, known: Range) -> Estimate:
        """The mean over the episodes with no error. A certain end takes each of the others to be at that bound."""
        estimate = mean_within(self.units(values, ~self.errored), known)
        if estimate.value is None or not self.errored.any():
            return estimate
        if estimate.low_needs is None:
            at_least = self.units(np.where(self.errored, known.least, values), self._everything)
            low = gaffke.lower_bound(at_least, known.least, intervals.TAIL)
            estimate = replace(estimate, low=min(low, float(estimate.value or 0.0)))
        if estimate.high_needs is None:
            estimate = replace(estimate, high=self._high(values, self.errored, known, estimate.value))
        return replace(estimate, errored=self.count_errored())

    def count(self, values: Array, known: Range) -> Estimate:
        return self.mean(np.nan_to_num(values), known)

    def cost(self, costs: Array, known: Range, doubted: Array | None = None) -> Estimate:
        """The mean cost. It has an upper end only if the most that an episode can cost is known.

        An episode that ended in an error, or that is ``doubted``, cost at least what is on record and at most that.
        """
        costs = np.nan_to_num(costs)
        is_counted = ~self.errored | (costs > 0)
        if (finished := costs[is_counted & ~self._unfinished]).size:  # A cost so far may only raise the value.
            is_counted &= ~self._unfinished | (costs > finished.mean())
        values = self.units(costs, is_counted)
        if not len(values):
            return undefined("no episode finished")
        value = float(values.mean())
        low = min(gaffke.lower_bound(self.units(costs, self._everything), 0.0, intervals.TAIL), value)
        estimate = Estimate(value, low, None, len(values), spread=_spread(values, known), errored=self.count_errored())
        if math.isinf(known.most):
            return replace(estimate, reason="no bound on an episode's cost is known", high_needs=known.high_needs)
        unknown = self.errored if doubted is None else self.errored | doubted
        note = self._on_unknown(unknown, f"costing {known.most:g} each")
        return replace(estimate, high=self._high(costs, unknown, known, value), note=note)

    def _high(self, values: Array, unknown: Array, known: Range, value: float | None) -> float:
        at_most = self.units(np.where(unknown, known.most, values), self._everything)
        high = gaffke.upper_bound(at_most, known.most, intervals.TAIL)
        return high if value is None else max(high, value)

    def _on_unknown(self, unknown: Array, allowance: str) -> str | None:
        if not unknown.any():
            return None
        kinds = {"errored": self.errored & ~self._unfinished, "unfinished": self._unfinished, "unclear": ~self.errored}
        kind = " or ".join(name for name, is_of_kind in kinds.items() if is_of_kind[unknown].any())
        return f"the interval allows for {np.count_nonzero(unknown)} {kind} episodes {allowance}"


def likely_cost(costs: Array, worst_cost: float = 0.0) -> Estimate:
    """Estimate a mean cost with an approximate upper end, which serves to choose among policies and proves nothing.

    Args:
        costs: Each episode's cost.
        worst_cost: What an unseen costly episode is taken to cost, if none of these had a cost.
    """
    if len(costs) < 2:
        return mean_within(costs, Range(0.0))
    # A worse episode than any seen is likely. Allow for one, beyond the worst by the spread of the worst three.
    worst = np.sort(costs)[-3:]
    beyond = max(worst[-1] - worst[0], 3 * worst[-1] / len(costs))
    most = float(worst[-1] + beyond) if costs.any() else max(worst_cost, 1.0)
    low, high = intervals.approximate_mean(costs, 0.0, most)
    needs = "it allows for no episode much worse than those seen"
    return Estimate(float(costs.mean()), max(low, 0.0), high, len(costs), low_needs=needs, high_needs=needs)
