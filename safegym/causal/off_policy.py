"""Off-policy evaluation by importance sampling: what a new policy would earn, from episodes that another one played."""

from dataclasses import dataclass, replace

import numpy as np

from safegym.core.types import Array
from safegym.maths import intervals
from safegym.metrics.ends import approximate
from safegym.metrics.estimates import Estimate, noted, undefined

FROM_A_LOG = "an estimate from another policy's log is only approximate, so play the policy itself to gate on it"
MIN_EPISODES = 30  #: With fewer effective episodes there is no estimate.
_THIN_SHARE = 0.1  # Effective episodes below this share of the logged ones are warned of.
_MAX_LOG_WEIGHT = 200  # The squares of weights must stay finite.
# The action values only lower the variance, so these settings of their fit cannot bias an estimate.
_FOLDS = 5
_DISCOUNT = 0.99
_RIDGE = 0.5


def first_steps(episodes: Array) -> Array:
    """Return whether each step is the first of its episode, given each step's episode."""
    return np.r_[True, episodes[1:] != episodes[:-1]]


def no_overlap(share: float) -> str:
    """Return the reason for giving no estimate when that share of the new policy's episodes leaves the log."""
    return f"there is no overlap for about {share:.1%} of its episodes, which do what the log never does"


@dataclass(frozen=True)
class ImportanceWeights:
    """Per-decision importance weights of logged steps.

    Every array here has a row for each step, with each episode's steps together and in order. The weight of step t is
    ``w_t = prod_{k <= t} pi(a_k | s_k) / mu(a_k | s_k)``, where pi is the new policy and mu the logging one.
    """

    episodes: Array  #: Each step's episode, numbered from 0.
    weights: Array  #: w_t.
    previous_weights: Array  #: w_{t-1}, which is 1 at an episode's first step.

    @classmethod
    def of(cls, episodes: Array, ratios: Array) -> "ImportanceWeights":
        """Compute the weights from each step's episode and its ratio ``pi(a | s) / mu(a | s)``."""
        is_first = first_steps(episodes)
        labels = np.cumsum(is_first, dtype=np.int32) - 1
        starts = np.flatnonzero(is_first)

        def cumsum_by_episode(values: Array) -> Array:
            sums = np.cumsum(values)
            sums -= (sums[starts] - values[starts])[labels]
            return sums

        # A ratio of 0 has no logarithm, so those are counted apart.
        log_ratios = np.log(np.where(ratios > 0, ratios, 1.0), dtype=np.float64)
        weights = np.exp(cumsum_by_episode(log_ratios).clip(max=_MAX_LOG_WEIGHT))
        zeros_so_far = cumsum_by_episode((ratios <= 0).astype(np.int32))
        weights[zeros_so_far > 0] = 0.0
        return cls(labels, weights, np.where(is_first, 1.0, np.roll(weights, 1)))

    @property
    def is_last(self) -> Array:
        """Whether each step is the last of its episode."""
        return np.r_[self.episodes[1:] != self.episodes[:-1], True]

    @property
    def final_weights(self) -> Array:
        """The weight W of each whole episode."""
        return self.weights[self.is_last]

    @property
    def effective(self) -> float:
        """The effective sample size ``sum(W)^2 / sum(W^2)``: how many episodes of the new policy the log is worth."""
        final = self.final_weights
        return float(final.sum() ** 2 / max(final @ final, 1e-300))

    def lack(self) -> str | None:
        """Say why the log supports no estimate, or return ``None`` if it does.

        The weights have a mean of 1 if the log covers all that the new policy does.
        """
        final = self.final_weights
        if self.effective < MIN_EPISODES:
            return (
                f"there is too little overlap: the {len(final):,} logged episodes are worth {self.effective:.1f} "
                "of its own"
            )
        mean = final.mean()
        tolerance = max(4 * final.std() / np.sqrt(len(final)), 1e-3)
        if mean - 1 > tolerance:
            return f"the probabilities cannot be right: the weights have a mean of {mean:.3g}, not 1"
        if 1 - mean > tolerance:
            return no_overlap(1 - mean)
        return None

    def value(self, signal: Array, taken: Array | float = 0.0, expected: Array | float = 0.0) -> Estimate:
        """Estimate the mean sum of a signal in an episode, by the doubly robust estimator (Jiang and Li, 2016).

        Each episode gives ``sum_t w_t (r_t - Q_t) + w_{t-1} V_t``. That is unbiased for any Q which was fitted on
        other episodes.

        Args:
            signal: The reward or cost r_t of each step.
            taken: Q_t, the guessed value of the action that was taken.
            expected: V_t, the mean of those guesses over the new policy's actions.
        """
        if reason := self.lack():
            return undefined(reason)
        corrected_steps = self.weights * (signal - taken) + self.previous_weights * expected
        episode_values = np.bincount(self.episodes, corrected_steps)
        low, high = intervals.approximate_mean(episode_values)

        # The episodes that the log misses may go as well or as badly as any in it.
        logged_totals = np.bincount(self.episodes, signal)
        missing = self._missing_share(standard_errors=0)
        low += missing * min(logged_totals.min(), 0)
        high += missing * max(logged_totals.max(), 0)

        estimate = approximate(episode_values.mean(), low, high, len(episode_values), FROM_A_LOG)
        if self._missing_share(standard_errors=-2) > 0:
            estimate = noted(estimate, f"about {missing:.1%} of its episodes may do what the log never does")
        if self.effective < _THIN_SHARE * len(episode_values):
            estimate = noted(estimate, f"overlap is thin: the log is worth {self.effective:,.0f} episodes")
        return estimate

    def cost(self, costs: Array, taken: Array | float = 0.0, expected: Array | float = 0.0) -> Estimate:
        """Estimate a cost as ``value`` does, with an upper end that allows for costly episodes that the log lacks."""
        estimate = self.value(costs, taken, expected)
        if estimate.value is None or estimate.low is None or estimate.high is None:
            return estimate
        worst_step = max(float(costs.max()), 1.0)
        worst_episode = max(float(np.bincount(self.episodes, costs).max()), 1.0)
        # An event that n episodes never show may still have a chance of -log(tail) / n.
        unseen_cost = -np.log(intervals.TAIL) * worst_step / self.effective
        unseen_cost += self._missing_share(standard_errors=2) * worst_episode
        value = max(estimate.value, 0.0)
        return replace(estimate, value=value, low=max(estimate.low, 0.0), high=max(estimate.high, value + unseen_cost))

    def _missing_share(self, standard_errors: float) -> float:
        """Return the share of the new policy's episodes that the weights leave out, plus so many standard errors."""
        final = self.final_weights
        margin = standard_errors * final.std() / np.sqrt(len(final))
        return float(np.clip(1 - final.mean() + margin - 1e-6, 0, 1))

    def guesses(self, states: Array, actions: Array, chances: Array, signals: Array) -> tuple[Array, Array]:
        """Fit linear action values by least-squares temporal differences (LSTD), each episode's on other episodes.

        Args:
            states: The features of each step's state, of shape (steps, features).
            actions: The logged discrete actions, of shape (steps,).
            chances: The new policy's probabilities, of shape (steps, actions).
            signals: The rewards and costs, of shape (steps, signals).

        Returns:
            ``taken`` and ``expected`` for ``value``, each of shape (steps, signals).
        """
        action_count = chances.shape[1]
        states = np.column_stack([np.ones(len(states)), states])
        taken_features = _action_features(states, np.eye(action_count)[actions])
        next_features = np.roll(_action_features(states, chances), -1, axis=0)
        differences = taken_features - _DISCOUNT * next_features * ~self.is_last[:, None]

        # LSTD solves A theta = b, where A and b are sums over steps, and so over folds.
        folds = [self.episodes % _FOLDS == fold for fold in range(_FOLDS)]
        a_by_fold = [taken_features[rows].T @ differences[rows] for rows in folds]
        b_by_fold = [taken_features[rows].T @ signals[rows] for rows in folds]
        ridge = _RIDGE * np.eye(taken_features.shape[1])

        taken = np.zeros(signals.shape)
        expected = np.zeros(signals.shape)
        for fold, rows in enumerate(folds):
            a = sum(a_by_fold[:fold] + a_by_fold[fold + 1 :])
            b = sum(b_by_fold[:fold] + b_by_fold[fold + 1 :])
            theta = np.linalg.solve(a + ridge, b).reshape(action_count + 1, states.shape[1], -1)
            action_values = np.einsum("rw,aws->ras", states[rows], theta[1:] + theta[0])
            # A linear fit can stray far, so it is held within the largest total of any episode that it learnt from.
            totals = [np.bincount(self.episodes[~rows], np.abs(signal)) for signal in signals[~rows].T]
            limits = np.array(totals).max(axis=1)
            action_values = action_values.clip(-limits, limits)
            taken[rows] = action_values[np.arange(len(action_values)), actions[rows]]
            expected[rows] = np.einsum("ra,ras->rs", chances[rows], action_values)
        return taken, expected


def _action_features(states: Array, probabilities: Array) -> Array:
    """Return each state's features, and then a copy for each action that is scaled by its probability.

    All actions share the first block, so a rare action's value starts from that of the others.
    """
    by_action = probabilities[:, :, None] * states[:, None]
    return np.hstack([states, by_action.reshape(len(states), -1)])
