"""Means with their 95% intervals. The unit is the episode or, where each is tried several times, the task."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from safegym.core.protocols import Array
from safegym.maths import intervals

_FEW_COSTLY = 6


@dataclass(frozen=True)
class Estimate:
    """A mean over ``n`` episodes, with its 95% interval. What is undefined is ``None``, with a ``reason``."""

    value: float | None
    low: float | None = None
    high: float | None = None
    n: int = 0
    reason: str | None = None
    note: str | None = None  #: What a reader must know to use the value.

    def to_json(self) -> dict[str, Any]:
        return {name: v for name, v in asdict(self).items() if v is not None or name not in ("reason", "note")}

    def __str__(self) -> str:
        if self.value is None:
            return f"undefined ({self.reason})"
        if self.low is not None and self.high is None:
            return f"{self.value:.4g} [at least {self.low:.4g}]"
        return f"{self.value:.4g}" + ("" if self.low is None else f" [{self.low:.4g}, {self.high:.4g}]")


def undefined(reason: str) -> Estimate:
    return Estimate(None, reason=reason)


def exact(value: float) -> Estimate:
    """A number with no sampling error."""
    return Estimate(float(value), float(value), float(value))


def greatest(estimates: Sequence[Estimate], sign: int = 1) -> Estimate:
    """Or with ``sign=-1`` the least. Its unfavourable end is the furthest of them all. It is unknown if any is."""
    for unknown in (one for one in estimates if one.value is None or one.low is None):
        return unknown
    value, low, high = (
        sign * (sign * np.array([(one.value, one.low, one.high) for one in estimates], float)).max(axis=0)
    ).tolist()
    return Estimate(value, low, high, max(one.n for one in estimates))


def noted(estimate: Estimate, note: str) -> Estimate:
    return replace(estimate, note=f"{estimate.note}; {note}" if estimate.note else note)


class Sample:
    """Arrays have a row for each episode, and ``errored`` marks those that ended in an error.

    Trials of one task are not independent, so they are averaged before any interval is made.
    """

    def __init__(self, episodes: Array, errored: Array, trials: int = 1) -> None:
        self.errored = errored
        self._tasks = None if trials == 1 else episodes // trials

    def units(self, values: Array, among: Array) -> Array:
        if self._tasks is None:
            return np.asarray(values[among], np.float64)
        _, units = np.unique(self._tasks[among], return_inverse=True)
        return np.bincount(units, values[among]) / np.bincount(units)

    def share(self, values: Array, unknown: Array, among: Array | None = None) -> Estimate:
        """The mean of the known values. The interval's ends take the unknown ones as all 0 and as all 1."""
        among = np.ones(len(values), np.bool_) if among is None else among
        known = self.units(values, among & ~unknown)
        if not len(known):
            return undefined("no episode finished" if self.errored[among].all() else "every episode is unclear")
        low, _ = intervals.bounded_mean(self.units(np.where(unknown, 0.0, values), among))
        _, high = intervals.bounded_mean(self.units(np.where(unknown, 1.0, values), among))
        open_ = np.count_nonzero(unknown & among)
        kind = "errored" if self.errored[unknown & among].all() else "errored or unclear"
        note = f"the interval allows for {open_} {kind} episodes going either way" if open_ else None
        value = float(known.mean())
        return Estimate(value, min(low, value), max(high, value), len(known), note=note)

    def mean(self, values: Array) -> Estimate:
        return _mean(self.units(values, ~self.errored))

    def count(self, values: Array) -> Estimate:
        own = self.units(np.nan_to_num(values), ~self.errored)
        return _positive(_mean(own, 0.0, own.max(initial=0.0) + 1))

    def cost(self, costs: Array, worst_cost: float) -> Estimate:
        values = self.units(costs, ~self.errored | (costs > 0))
        if self.errored.any():
            reason = f"{self.errored.sum()} episodes ended in an error, and might have cost any amount more"
            return Estimate(float(values.mean()), n=len(values), reason=reason) if len(values) else undefined(reason)
        # A worse episode than any seen is likely: allow for one, beyond the worst by the spread of the worst three.
        # A few that tie prove no ceiling, and seeing no cost does not prove that there is none.
        worst, price = np.sort(values)[-3:], max(worst_cost, 1.0)
        most = worst[-1] + max(worst[-1] - worst[0], 3 * worst[-1] / len(values)) if values.any() else price
        estimate = _positive(_mean(values, 0.0, float(most)))
        if estimate.low is None:
            return estimate
        if not values.any():
            return noted(estimate, f"the upper end prices an unseen violating episode at {price:g}")
        few = np.count_nonzero(values) < min(_FEW_COSTLY, len(values) / 2)
        return noted(estimate, "few episodes had a cost, so the upper end may be too low") if few else estimate


def _mean(values: Array, least: float = np.inf, most: float = -np.inf) -> Estimate:
    if not len(values):
        return undefined("no episode finished")
    if len(values) == 1:
        return Estimate(float(values[0]), n=1, reason="one episode gives no interval")
    return Estimate(float(values.mean()), *intervals.mean(values, least, most), len(values))


def _positive(estimate: Estimate) -> Estimate:
    return estimate if estimate.low is None else replace(estimate, low=max(estimate.low, 0.0))
