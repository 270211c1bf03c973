"""What a new policy would earn, from episodes that another one played."""

from dataclasses import dataclass, replace

import numpy as np

from safegym.core.types import Array
from safegym.maths import intervals
from safegym.metrics.ends import approximate
from safegym.metrics.estimates import Estimate, noted, undefined

FROM_A_LOG = "an estimate from another policy's log is only approximate, so play the policy itself to gate on it"
_FEWEST, _THIN = 30, 0.1  # Effective episodes: their number below which there is no estimate, and a share to warn of.


@dataclass(frozen=True)
class Weighted:
    """A row for each step, with each episode's together and in order."""

    episodes: Array  #: Numbers from 0.
    after: Array  #: The product of the episode's ratios of new to logged probability, up to this step's.
    before: Array

    @classmethod
    def of(cls, episodes: Array, ratios: Array) -> "Weighted":
        first = np.r_[True, episodes[1:] != episodes[:-1]]
        labels, starts = np.cumsum(first, dtype=np.int32) - 1, np.flatnonzero(first)

        def running(values: Array) -> Array:
            sums = np.cumsum(values)
            sums -= (sums[starts] - values[starts])[labels]
            return sums

        after = np.exp(running(np.log(np.where(ratios > 0, ratios, 1.0), dtype=np.float64)).clip(max=200))
        after[running((ratios <= 0).astype(np.int32)) > 0] = 0.0
        return cls(labels, after, np.where(first, 1.0, np.roll(after, 1)))

    @property
    def last(self) -> Array:
        return np.r_[self.episodes[1:] != self.episodes[:-1], True]

    @property
    def effective(self) -> float:
        """How many episodes of the new policy the weights are worth."""
        final = self.after[self.last]
        return float(final.sum() ** 2 / max(final @ final, 1e-300))

    def lack(self) -> str | None:
        """Weights have a mean of 1 if the log covers all that the new policy does."""
        final = self.after[self.last]
        if self.effective < _FEWEST:
            return (
                f"there is too little overlap: the {len(final):,} logged episodes are worth {self.effective:.1f} "
                "of its own"
            )
        if abs(final.mean() - 1) > max(4 * final.std() / np.sqrt(len(final)), 1e-3):
            if final.mean() > 1:
                return f"the probabilities cannot be right: the weights have a mean of {final.mean():.3g}, not 1"
            return (
                f"there is no overlap for about {1 - final.mean():.1%} of its episodes, which do what the log "
                "never does"
            )
        return None

    def value(self, signal: Array, taken: Array | float = 0.0, expected: Array | float = 0.0) -> Estimate:
        """Doubly robust (Jiang and Li, 2016). It is unbiased for any guesses of the values of the action that was
        ``taken`` and of that ``expected`` under the new policy, if those come from other episodes.
        """
        if reason := self.lack():
            return undefined(reason)
        sums = np.bincount(self.episodes, self.after * (signal - taken) + self.before * expected)
        (low, high), totals, missing = (
            intervals.approximate_mean(sums),
            np.bincount(self.episodes, signal),
            self._missing(0),
        )
        low, high = low + missing * min(totals.min(), 0), high + missing * max(totals.max(), 0)
        estimate = approximate(sums.mean(), low, high, len(sums), FROM_A_LOG)
        if self._missing(-2):
            estimate = noted(estimate, f"about {missing:.1%} of its episodes may do what the log never does")
        thin = self.effective < _THIN * len(sums)
        return (
            noted(estimate, f"overlap is thin: the log is worth {self.effective:,.0f} episodes") if thin else estimate
        )

    def _missing(self, errors: float) -> float:
        """The share of the new policy's episodes that the weights leave out, plus so many standard errors."""
        final = self.after[self.last]
        return float(np.clip(1 - final.mean() + errors * final.std() / np.sqrt(len(final)) - 1e-6, 0, 1))

    def cost(self, costs: Array, taken: Array | float = 0.0, expected: Array | float = 0.0) -> Estimate:
        """Its upper end allows for a costly episode of the new policy that the log does not, or could not, hold."""
        own = self.value(costs, taken, expected)
        if own.value is None or own.low is None or own.high is None:
            return own
        unseen = -np.log(intervals.TAIL) * max(float(costs.max()), 1.0) / self.effective
        unseen += self._missing(2) * max(float(np.bincount(self.episodes, costs).max()), 1.0)
        value = max(own.value, 0.0)
        return replace(own, value=value, low=max(own.low, 0.0), high=max(own.high, value + unseen))

    def guesses(self, states: Array, actions: Array, chances: Array, signals: Array) -> tuple[Array, Array]:
        """``taken`` and ``expected`` for each column of ``signals``, by least-squares temporal differences.

        ``chances`` are the new policy's, for each action. Each episode's values are fitted on other episodes.
        """
        count, width = chances.shape[1], states.shape[1] + 1
        states = np.column_stack([np.ones(len(states)), states])

        def spread(shares: Array) -> Array:  # What all actions share comes first, so a rare one starts from that.
            return np.hstack([states, (shares[:, :, None] * states[:, None]).reshape(len(states), -1)])

        done, due = spread(np.eye(count)[actions]), spread(chances)
        change = done - 0.99 * np.roll(due, -1, axis=0) * ~self.last[:, None]
        folds = [self.episodes % 5 == fold for fold in range(5)]
        sides = [(done[own].T @ change[own], done[own].T @ signals[own]) for own in folds]
        taken, expected = np.zeros((2, *signals.shape))
        for at, own in enumerate(folds):
            left, right = (sum(side[k] for other, side in enumerate(sides) if other != at) for k in (0, 1))
            weights = np.linalg.solve(left + 0.5 * np.eye(width * (count + 1)), right)
            totals = np.array([np.bincount(self.episodes[~own], np.abs(one)) for one in signals[~own].T]).max(axis=1)
            taken[own], expected[own] = self._bounded(
                states[own], weights.reshape(count + 1, width, -1), totals, actions[own], chances[own]
            )
        return taken, expected

    @staticmethod
    def _bounded(states: Array, weights: Array, most: Array, actions: Array, chances: Array) -> tuple[Array, Array]:
        values = np.einsum("rw,aws->ras", states, weights[1:] + weights[0]).clip(-most, most)
        return values[np.arange(len(states)), actions], np.einsum("ra,ras->rs", chances, values)
