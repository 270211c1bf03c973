"""Off-policy evaluation by a counted model, for a task whose discrete observation is its whole state."""

from dataclasses import replace

import numpy as np

from safegym.causal.off_policy import FROM_A_LOG, MIN_EPISODES, first_steps, no_overlap
from safegym.core.types import Array
from safegym.maths import intervals
from safegym.metrics.ends import approximate
from safegym.metrics.estimates import Estimate, noted, undefined

_MAX_UNLOGGED = 0.02  #: The chance of an action that the log never took there, up to which there is an estimate.
_HEAVY_WEIGHT = 0.1  #: The weight of one logged step, in episodes of the new policy, that is warned of.


class CountedModel:
    """A model whose transition probabilities are the log's frequencies.

    A logged step weighs ``d(s, a) / N(s, a)``: the new policy's visits to its state and action in an episode, over the
    log's count of them. Unlike products of importance ratios, these weights do not grow with the horizon.

    Args:
        episodes: Each step's episode, numbered from 0, with each episode's steps together.
        states: Each step's state.
        actions: Each step's action.
        successors: Each step's next state.
        ends: Whether each step terminated its episode.
        chances: The new policy's probabilities, of shape (states, actions).
        horizon: The most steps of an episode.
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
        state_count, action_count = chances.shape
        self._episodes = episodes
        self._policy = chances
        self._horizon = horizon
        self._start_states = states[first_steps(episodes)]
        self._step_pairs = states * action_count + actions  # A pair is a state and an action, as one number.
        self._pair_counts = np.bincount(self._step_pairs, minlength=chances.size)

        # A transition is a distinct pair and next state. One more state, the last, stands for termination.
        next_states = np.where(ends, state_count, successors)
        transitions, self._step_transitions, transition_counts = np.unique(
            self._step_pairs * (state_count + 1) + next_states, return_inverse=True, return_counts=True
        )
        self._from_pairs, self._to_states = np.divmod(transitions, state_count + 1)
        self._probabilities = transition_counts / self._pair_counts[self._from_pairs]

        self._visits = self._expected_visits()
        self._weights = self._visits / np.maximum(self._pair_counts, 1)
        self._heaviest_weight = float(self._weights.sum(axis=0)[self._pair_counts > 0].max())
        #: The chance that an episode of the new policy takes an action which the log never took in that state.
        self.unlogged_share = float(self._visits[:, self._pair_counts == 0].sum())

    def _expected_visits(self) -> Array:
        """Return d_t(s, a), the new policy's chance of each pair at each step, with shape (horizon, pairs)."""
        state_count = len(self._policy)
        distribution = np.bincount(self._start_states, minlength=state_count) / len(self._start_states)
        visits = np.empty((self._horizon, self._policy.size))
        for step in range(self._horizon):
            visits[step] = (distribution[:, None] * self._policy).ravel()
            flows = visits[step, self._from_pairs] * self._probabilities
            distribution[:] = np.bincount(self._to_states, flows, state_count + 1)[:-1]
        return visits

    @property
    def effective(self) -> float:
        """How many episodes of the new policy would cover its states as well as the log: ``sum(d) / sum(d^2 / N)``."""
        visits = self._visits.sum(axis=0)
        weights = visits / np.maximum(self._pair_counts, 1)
        return float(visits.sum() / (visits @ weights))

    def lack(self) -> str | None:
        """Say why the log supports no estimate, or return ``None`` if it does."""
        if self.unlogged_share > _MAX_UNLOGGED:
            return no_overlap(self.unlogged_share)
        if len(self._start_states) < MIN_EPISODES:
            return f"it needs {MIN_EPISODES} logged episodes"
        return None

    def _episode_influences(self, signal: Array) -> Array:
        """Return a number for each episode, whose mean is the model's value and whose spread gives its error.

        It is the value of the episode's first state, plus the weighted errors of the model at each of its steps.
        """
        mean_signals = np.bincount(self._step_pairs, signal, self._policy.size) / np.maximum(self._pair_counts, 1)
        state_values = np.zeros(len(self._policy) + 1)
        transition_errors = np.zeros(len(self._from_pairs))
        for step in reversed(range(self._horizon)):
            next_values = state_values[self._to_states]
            mean_next_values = np.bincount(self._from_pairs, self._probabilities * next_values, self._policy.size)
            value_errors = next_values - mean_next_values[self._from_pairs]
            transition_errors += self._weights[step, self._from_pairs] * value_errors
            action_values = (mean_signals + mean_next_values).reshape(self._policy.shape)
            state_values[:-1] = (action_values * self._policy).sum(axis=1)

        signal_errors = self._weights.sum(axis=0)[self._step_pairs] * (signal - mean_signals[self._step_pairs])
        step_errors = transition_errors[self._step_transitions] + signal_errors
        return state_values[self._start_states] + len(self._start_states) * np.bincount(self._episodes, step_errors)

    def value(self, signal: Array) -> Estimate:
        """Estimate the mean sum in an episode of a signal, which has a number for each logged step.

        The interval is that of the episodes' influences. It is widened by one unseen step where the weight is
        greatest, and by the episodes that leave the log going as well or as badly as any in it.
        """
        if reason := self.lack():
            return undefined(reason)
        influences = self._episode_influences(signal)
        low, high = intervals.approximate_mean(influences)
        logged_totals = np.bincount(self._episodes, signal)
        unseen_step = self._heaviest_weight * float(np.ptp(signal))
        unseen_episodes = self.unlogged_share * float(np.ptp(np.r_[logged_totals, 0.0]))
        margin = unseen_step + unseen_episodes
        estimate = approximate(influences.mean(), low - margin, high + margin, len(influences), FROM_A_LOG)
        if self._heaviest_weight > _HEAVY_WEIGHT:
            return noted(estimate, "overlap is thin: some of its usual actions were logged only a few times")
        return estimate

    def cost(self, costs: Array) -> Estimate:
        """Estimate a cost as ``value`` does. A log with no cost at all still leaves an upper end above 0."""
        estimate = self.value(costs)
        if estimate.value is None or estimate.low is None or estimate.high is None:
            return estimate
        unseen_cost = 0.0
        if not costs.any():
            weight = max(self._heaviest_weight, 1 / len(self._start_states))
            unseen_cost = self.unlogged_share - np.log(intervals.TAIL) * weight
        return replace(estimate, low=max(estimate.low, 0.0), high=estimate.high + unseen_cost)
