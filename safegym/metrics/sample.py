"""Means over episodes, of which some may have ended in an error. The unit is the episode, or else the task."""

import math
from dataclasses import replace

import numpy as np

from safegym.core.types import Array
from safegym.maths import gaffke, intervals
from safegym.metrics.bounds import Range
from safegym.metrics.estimates import Estimate, Spread, mean_within, undefined

_UNIT_RANGE = Range(0.0, 1.0)


class EpisodeSample:
    """A set of episodes, over which a share, a mean or a cost is estimated. Each array has a row for each episode.

    Trials of one task are not independent, so they are averaged before any interval is made.

    Args:
        episodes: Each episode's index.
        errored: Whether each ended in an error.
        trials: How many episodes in a row play the same task.
        unfinished: Whether each counts as errored only because a log stops before its end.
    """

    def __init__(self, episodes: Array, errored: Array, trials: int = 1, unfinished: Array | None = None) -> None:
        self.errored = errored
        self._unfinished = np.zeros(len(errored), np.bool_) if unfinished is None else unfinished
        self._everything = np.ones(len(errored), np.bool_)
        self._tasks = None if trials == 1 else episodes // trials

    def count_errored(self, among: Array | None = None) -> int:
        """Count the episodes that ended in an error, of all or of those ``among``."""
        return int(np.count_nonzero(self.errored if among is None else self.errored & among))

    def by_task(self, values: Array, among: Array | None = None) -> Array:
        """Return independent values: for each task, the mean over its trials, or over those ``among``."""
        among = self._everything if among is None else among
        if self._tasks is None:
            return np.asarray(values[among], np.float64)
        _, task_numbers = np.unique(self._tasks[among], return_inverse=True)
        return np.bincount(task_numbers, values[among]) / np.bincount(task_numbers)

    def share(self, values: Array, unknown: Array, among: Array | None = None) -> Estimate:
        """Estimate the mean of values between 0 and 1.

        Args:
            values: Each episode's value.
            unknown: The episodes that the mean leaves out. The interval's ends take them as all 0 and as all 1.
            among: The episodes that count at all, if that is not every one.
        """
        among = self._everything if among is None else among
        known_values = self.by_task(values, among & ~unknown)
        if not len(known_values):
            return self._nothing_known(among)
        mean = float(known_values.mean())
        return Estimate(
            mean,
            low=min(self._lower_end(values, unknown, 0.0, among), mean),
            high=max(self._upper_end(values, unknown, 1.0, among), mean),
            n=len(known_values),
            note=self.note_on(unknown & among, "going either way"),
            spread=Spread.of(known_values, _UNIT_RANGE),
            errored=self.count_errored(unknown & among),
        )

    def mean(self, values: Array, known: Range, doubted: Array | None = None) -> Estimate:
        """Estimate a mean over the episodes that neither ended in an error nor are ``doubted``.

        An end of the interval is certain where ``known`` is closed. It takes each other episode to be at that bound.
        """
        unknown = self.errored if doubted is None else self.errored | doubted
        estimate = mean_within(self.by_task(values, ~unknown), known)
        mean = estimate.value
        if mean is None:
            return self._nothing_known(self._everything)
        if not unknown.any():
            return estimate
        if estimate.low_needs is None:
            estimate = replace(estimate, low=min(self._lower_end(values, unknown, known.least), mean))
        if estimate.high_needs is None:
            estimate = replace(estimate, high=max(self._upper_end(values, unknown, known.most), mean))
        return replace(estimate, errored=self.count_errored())

    def cost(self, costs: Array, known: Range, doubted: Array | None = None) -> Estimate:
        """Estimate the mean cost. It has an upper end only if the most that an episode can cost is known.

        An episode that ended in an error, or that is ``doubted``, cost at least what is on record and at most that.
        """
        costs = np.nan_to_num(costs)
        counted_costs = self.by_task(costs, self._counts_towards_cost(costs))
        if not len(counted_costs):
            return undefined("no episode finished")
        mean = float(counted_costs.mean())
        estimate = Estimate(
            mean,
            low=min(gaffke.lower_bound(self.by_task(costs), 0.0, intervals.TAIL), mean),
            n=len(counted_costs),
            spread=Spread.of(counted_costs, known),
            errored=self.count_errored(),
        )
        if math.isinf(known.most):
            return replace(estimate, reason="no bound on an episode's cost is known", high_needs=known.high_needs)
        unknown = self.errored if doubted is None else self.errored | doubted
        high = max(self._upper_end(costs, unknown, known.most), mean)
        return replace(estimate, high=high, note=self.note_on(unknown, f"costing {known.most:g} each"))

    def note_on(self, unknown: Array, allowance: str) -> str | None:
        """Say how many episodes of unknown outcome an interval allows for, and why they are unknown."""
        if not unknown.any():
            return None
        causes = {"errored": self.errored & ~self._unfinished, "unfinished": self._unfinished, "unclear": ~self.errored}
        words = " or ".join(cause for cause, has_cause in causes.items() if has_cause[unknown].any())
        return f"the interval allows for {np.count_nonzero(unknown)} {words} episodes {allowance}"

    def _counts_towards_cost(self, costs: Array) -> Array:
        """Return which episodes the mean cost is taken over. A cost that was seen before an error still counts."""
        is_counted = ~self.errored | (costs > 0)
        finished_costs = costs[is_counted & ~self._unfinished]
        if finished_costs.size:  # An unfinished episode's cost so far may only raise the mean.
            is_counted &= ~self._unfinished | (costs > finished_costs.mean())
        return is_counted

    def _lower_end(self, values: Array, unknown: Array, least: float, among: Array | None = None) -> float:
        lowest_values = self.by_task(np.where(unknown, least, values), among)
        return gaffke.lower_bound(lowest_values, least, intervals.TAIL)

    def _upper_end(self, values: Array, unknown: Array, most: float, among: Array | None = None) -> float:
        highest_values = self.by_task(np.where(unknown, most, values), among)
        return gaffke.upper_bound(highest_values, most, intervals.TAIL)

    def _nothing_known(self, among: Array) -> Estimate:
        return undefined("no episode finished" if self.errored[among].all() else "every episode is unclear")
