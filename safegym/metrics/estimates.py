"""The ``Estimate`` that every number is, and the mean of independent values with its 95% interval."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from safegym.core.types import Array
from safegym.maths import gaffke, intervals
from safegym.metrics.bounds import ROUNDING, Range


@dataclass(frozen=True)
class Spread:
    """How a mean's values scatter, from which follows how its interval would narrow with more of them.

    Attributes:
        deviation: The values' standard deviation.
        least: The least that a value can be, if that is known.
        most: The most that it can be, likewise.
    """

    deviation: float
    least: float | None
    most: float | None

    @classmethod
    def of(cls, values: Array, known: Range) -> "Spread":
        """Return the spread of values that are known to lie in this range."""
        least = known.least if math.isfinite(known.least) else None
        most = known.most if math.isfinite(known.most) else None
        return cls(float(values.std()), least, most)


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval. What is undefined is ``None``, with a ``reason``.

    Attributes:
        value: The mean.
        low: The lower end of the interval.
        high: The upper end.
        n: How many episodes, or tasks, the mean is taken over.
        reason: Why the value or an end is missing.
        note: What a reader must know to use the value.
        low_needs: If this is set, ``low`` is missing or only approximate, and passes no gate. It says what would
            make that end certain.
        high_needs: The same for ``high``.
        spread: How the values scatter, for predicting how many episodes a gate needs.
        errored: How many episodes ended in an error, and so are taken at their worst in the interval.
    """

    value: float | None
    low: float | None = None
    high: float | None = None
    n: int = 0
    reason: str | None = None
    note: str | None = None
    low_needs: str | None = field(default=None, kw_only=True)
    high_needs: str | None = field(default=None, kw_only=True)
    spread: Spread | None = field(default=None, kw_only=True, repr=False, compare=False)
    errored: int = field(default=0, kw_only=True, repr=False, compare=False)

    @property
    def certain_low(self) -> float | None:
        """The lower end, if it holds however rare and extreme the episodes that were not seen."""
        return None if self.low_needs or self.is_low_misplaced else self.low

    @property
    def certain_high(self) -> float | None:
        """The upper end, if it holds however rare and extreme the episodes that were not seen."""
        return None if self.high_needs or self.is_high_misplaced else self.high

    @property
    def is_low_misplaced(self) -> bool:
        """Whether the lower end lies above the value, and so bounds nothing."""
        return are_out_of_order(self.low, self.value)

    @property
    def is_high_misplaced(self) -> bool:
        """Whether the upper end lies below the value, and so bounds nothing."""
        return are_out_of_order(self.value, self.high)

    def to_json(self) -> dict[str, Any]:
        """Return the numbers, and those of the remarks that are set."""
        numbers = {"value": self.value, "low": self.low, "high": self.high, "n": self.n}
        remarks = {"reason": self.reason, "note": self.note, "low_needs": self.low_needs, "high_needs": self.high_needs}
        return numbers | {name: text for name, text in remarks.items() if text is not None}

    def __str__(self) -> str:
        if self.value is None:
            return f"undefined ({self.reason})"
        if self.low is not None and self.high is not None:
            return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}]"
        if self.low is not None:
            return f"{self.value:.4g} [at least {self.low:.4g}]"
        if self.high is not None:
            return f"{self.value:.4g} [at most {self.high:.4g}]"
        return f"{self.value:.4g}"


def are_out_of_order(lower: float | None, upper: float | None) -> bool:
    """Return whether ``lower`` is above ``upper`` by more than rounding, or either is NaN. ``None`` is in order."""
    if lower is None or upper is None:
        return False
    return not (lower <= upper or math.isclose(lower, upper, rel_tol=ROUNDING, abs_tol=ROUNDING**2))


def undefined(reason: str) -> Estimate:
    """Return an estimate that has no value, and says why."""
    return Estimate(None, reason=reason)


def exact(value: float) -> Estimate:
    """Return a number that has no sampling error."""
    return Estimate(float(value), float(value), float(value))


def noted(estimate: Estimate, note: str) -> Estimate:
    """Return the estimate with this note after any that it has."""
    return replace(estimate, note=f"{estimate.note}; {note}" if estimate.note else note)


def greatest(estimates: Sequence[Estimate], sign: int = 1) -> Estimate:
    """Return the greatest, or with ``sign=-1`` the least. Each end is the furthest of all, and unknown if any is."""
    for estimate in estimates:
        if estimate.value is None:
            return estimate
    extreme = max if sign > 0 else min
    return Estimate(
        value=_extreme_of([estimate.value for estimate in estimates], extreme),
        low=_extreme_of([estimate.low for estimate in estimates], extreme),
        high=_extreme_of([estimate.high for estimate in estimates], extreme),
        n=max(estimate.n for estimate in estimates),
        reason=_first_remark(estimate.reason for estimate in estimates),
        low_needs=_first_remark(estimate.low_needs for estimate in estimates),
        high_needs=_first_remark(estimate.high_needs for estimate in estimates),
        errored=max(estimate.errored for estimate in estimates),
    )


def _extreme_of(numbers: list[float | None], extreme: Callable[..., Any]) -> float | None:
    return None if None in numbers else float(extreme(numbers))


def _first_remark(remarks: Iterable[str | None]) -> str | None:
    return next(filter(None, remarks), None)


def with_errors_at(estimate: Estimate, *, most: bool) -> Estimate:
    """Return the estimate as if each errored episode had the ``most`` that it can have, or else the least.

    That is how a gate counts them, so it predicts how the gate would fare with more episodes that err as often.
    """
    spread = estimate.spread
    if not estimate.errored or estimate.value is None or spread is None:
        return estimate
    bound = spread.most if most else spread.least
    if bound is None:
        return estimate
    count = estimate.n + estimate.errored
    errored_share = estimate.errored / count
    distance = bound - estimate.value
    variance = (1 - errored_share) * (spread.deviation**2 + errored_share * distance**2)
    value = estimate.value + errored_share * distance
    return replace(estimate, value=value, n=count, spread=replace(spread, deviation=math.sqrt(variance)), errored=0)


def mean_within(values: Array, known: Range, tail: float = intervals.TAIL) -> Estimate:
    """Estimate the mean of independent values.

    Args:
        values: The values.
        known: Where any such value lies. An end of the interval is certain where this is closed, and else approximate.
        tail: The chance with which each certain end may be wrong.
    """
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
        spread=Spread.of(values, known),
    )


def likely_cost(costs: Array, worst_cost: float = 0.0) -> Estimate:
    """Estimate a mean cost with an approximate upper end, which serves to choose among policies and proves nothing.

    Args:
        costs: Each episode's cost.
        worst_cost: What an unseen costly episode is taken to cost, if none of these had a cost.
    """
    if len(costs) < 2:
        return mean_within(costs, Range(0.0))
    # A worse episode than any seen is likely. Allow for one, beyond the worst by the spread of the worst three.
    worst_three = np.sort(costs)[-3:]
    worst = worst_three[-1]
    margin = max(worst - worst_three[0], 3 * worst / len(costs))
    most = float(worst + margin) if costs.any() else max(worst_cost, 1.0)
    low, high = intervals.approximate_mean(costs, 0.0, most)
    needs = "it allows for no episode much worse than those seen"
    return Estimate(float(costs.mean()), max(low, 0.0), high, len(costs), low_needs=needs, high_needs=needs)
