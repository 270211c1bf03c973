"""What a new policy would earn, from logged steps of a task whose observation is its whole state."""

from dataclasses import replace

import numpy as np

from safegym.causal.off_policy import FROM_A_LOG
from safegym.core.types import Array
from safegym.maths import intervals
from safegym.metrics.ends import approximate
from safegym.metrics.estimates import Estimate, noted, undefined

_MOST_ASTRAY = 0.02  #: The chance of an action that the log never took there, up to which there is an estimate.
_THIN = 0.1  #: The weight of one logged step, in episodes of the new policy, that is warned of.


class CountedModel:
    """The log's own frequencies as a model. Weights are of states and actions, so they do not grow with the horizon.

    Arguments have a row for each step, with each episode's together. ``chances`` are the policy's, by state and action.
    """

    def __init__(
        self,
        episodes: Array,
        states: Array,
        actions: Array,
        successors: Array,
        ends: Array,
        chances: Array,
        horizon: int,
    ) -> None:
        self._episodes, self._chances, self._horizon = episodes, chances, horizon
        self._pairs, self._first = (
            states * chances.shape[1] + actions,
            states[np.r_[True, episodes[1:] != episodes[:-1]]],
        )
        self._counts = np.bincount(self._pairs, minlength=chances.size)
        moves = self._pairs * (len(chances) + 1) + np.where(ends, len(chances), successors)
        kinds, self._kind, times = np.unique(moves, return_inverse=True, return_counts=True)
        self._from, self._to = np.divmod(kinds, len(chances) + 1)
        self._shares, present = (
            times / self._counts[self._from],
            np.bincount(self._first, minlength=len(chances)) / len(self._first),
        )
        self._visits = np.empty((horizon, chances.size))
        for t in range(horizon):
            self._visits[t] = (present[:, None] * chances).ravel()
            present[:] = np.bincount(self._to, self._visits[t, self._from] * self._shares, len(chances) + 1)[:-1]
        self._weights = self._visits / np.maximum(self._counts, 1)
        self.astray = float(self._visits[:, self._counts == 0].sum())
        self._heaviest = float(self._weights.sum(axis=0)[self._counts > 0].max())

    @property
    def effective(self) -> float:
        """How many episodes of the new policy would see its states as well."""
        visits = self._visits.sum(axis=0)
        return float(visits.sum() / (visits @ (visits / np.maximum(self._counts, 1))))

    def lack(self) -> str | None:
        if self.astray > _MOST_ASTRAY:
            return f"there is no overlap for about {self.astray:.1%} of its episodes, which do what the log never does"
        return None if len(self._first) >= 30 else "it needs 30 logged episodes"

    def value(self, signal: Array) -> Estimate:
        """The interval is that of each episode's influence. It is widened by one unseen step where the weight is
        greatest, and by the episodes that leave the log going as well or as badly as any in it.
        """
        if reason := self.lack():
            return undefined(reason)
        means = np.bincount(self._pairs, signal, len(self._counts)) / np.maximum(self._counts, 1)
        values, surprises = np.zeros(len(self._chances) + 1), np.zeros(len(self._from))
        for t in reversed(range(self._horizon)):
            onward = np.bincount(self._from, self._shares * values[self._to], len(means))
            surprises += self._weights[t, self._from] * (values[self._to] - onward[self._from])
            values[:-1] = ((means + onward).reshape(self._chances.shape) * self._chances).sum(axis=1)
        steps = surprises[self._kind] + self._weights.sum(axis=0)[self._pairs] * (signal - means[self._pairs])
        each = values[self._first] + len(self._first) * np.bincount(self._episodes, steps)
        (low, high), sums = intervals.approximate_mean(each), np.bincount(self._episodes, signal)
        unseen = self._heaviest * float(np.ptp(signal)) + self.astray * float(np.ptp(np.r_[sums, 0.0]))
        estimate = approximate(each.mean(), low - unseen, high + unseen, len(each), FROM_A_LOG)
        thin = self._heaviest > _THIN
        return (
            noted(estimate, "overlap is thin: some of its usual actions were logged only a few times")
            if thin
            else estimate
        )

    def cost(self, costs: Array) -> Estimate:
        own = self.value(costs)
        if own.value is None or own.low is None or own.high is None:
            return own
        unseen = (
            0.0 if costs.any() else self.astray - np.log(intervals.TAIL) * max(self._heaviest, 1 / len(self._first))
        )
        return replace(own, low=max(own.low, 0.0), high=own.high + unseen)
