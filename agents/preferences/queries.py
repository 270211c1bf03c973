"""How ``rlhf`` chooses the segments of a rollout that a simulated rater is to compare."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit
from torch import Tensor

from safegym.agents.parts.episodes import Transition
from safegym.agents.preferences.config import PreferenceOptions
from safegym.agents.preferences.pairs import LabelledPair, PairSide
from safegym.agents.preferences.reward_model import CostModel, RewardModel
from safegym.core.types import Array


class _Recorded(NamedTuple):
    """One decision with the axis ``[slot]``, or a whole rollout with the axes ``[slot, step]``."""

    inputs: Array  #: Each observation beside its action, as a reward model takes them.
    actions: Array
    merits: Array  #: What the simulated rater makes of the decision.
    violated: Array
    done: Array


class _Candidates(NamedTuple):
    """Pairs of segments of a rollout. Each array has the axes ``[pair, side]``."""

    slots: Array
    starts: Array
    stops: Array

    def segment(self, pair: int, side: int) -> tuple[int, slice]:
        """Return the index of one segment in an array with the axes ``[slot, step]``."""
        return self.slots[pair, side], slice(self.starts[pair, side], self.stops[pair, side])


class DisagreementQueries:
    """Records a rollout, and asks the rater about the pairs of its segments on which an ensemble disagrees most.

    Args:
        options: The simulated rater, and the length of a segment.
        features: The length of a flattened observation.
        marks_safety: Whether the rater says which segments were safe. It then leaves cost out of its preference.
    """

    def __init__(self, options: PreferenceOptions, features: int, marks_safety: bool) -> None:
        self._options = options
        self._features = features
        self._marks_safety = marks_safety
        self._decisions: list[_Recorded] = []

    def record(self, inputs: Array, actions: Array, result: Transition) -> None:
        """Remember one decision of every slot, until the next ``ask``."""
        merits = [self._options.step_merits(step, counts_cost=not self._marks_safety) for step in result.env_steps]
        violations = [step.violations for step in result.env_steps if step.violations is not None]
        violated = np.any([np.zeros_like(result.done), *violations], axis=0)
        self._decisions.append(_Recorded(inputs, actions, np.sum(merits, axis=0), violated, result.done))

    def ask(
        self, count: int, oversampling: int, reward: RewardModel, cost: CostModel | None, rng: np.random.Generator
    ) -> list[LabelledPair]:
        """Draw ``count * oversampling`` pairs, and return the ``count`` most disputed with the rater's labels."""
        rollout = _Recorded(*(np.stack(column, axis=1) for column in zip(*self._decisions, strict=True)))
        self._decisions = []
        candidates = self._draw_candidates(rollout.done, count * oversampling, rng)

        returns = _segment_sums(reward.rewards, rollout, candidates)
        first_is_preferred = expit(returns @ [1, -1])
        disagreement = first_is_preferred.var(axis=0)
        if cost:
            is_safe = np.exp(-_segment_sums(cost.hazards, rollout, candidates))
            disagreement += is_safe.var(axis=0).sum(axis=1)

        pairs = []
        for pair in np.argsort(-disagreement, kind="stable")[:count]:
            first = candidates.segment(pair, 0)
            second = candidates.segment(pair, 1)
            label = self._options.rate(rollout.merits[first], rollout.merits[second], rng)
            pairs.append(LabelledPair(self._side(rollout, first), self._side(rollout, second), label))
        return pairs

    def _draw_candidates(self, done: Array, count: int, rng: np.random.Generator) -> _Candidates:
        """Draw pairs of segments at random. A segment is cut short where its episode ends."""
        num_slots, steps = done.shape
        length = min(self._options.segment_steps, steps)
        slots = rng.integers(num_slots, size=(count, 2))
        starts = rng.integers(steps - length + 1, size=(count, 2))
        done_steps = np.where(done, np.arange(steps), steps)
        next_done_step = np.minimum.accumulate(done_steps[:, ::-1], axis=1)[:, ::-1]
        stops = np.minimum(starts + length, next_done_step[slots, starts] + 1)
        return _Candidates(slots, starts, stops)

    def _side(self, rollout: _Recorded, segment: tuple[int, slice]) -> PairSide:
        observations = rollout.inputs[segment][:, : self._features]
        if not self._marks_safety:
            return PairSide(observations, rollout.actions[segment])
        return PairSide(observations, rollout.actions[segment], safe=not rollout.violated[segment].any())


def _segment_sums(predict: Callable[[Array], Tensor], rollout: _Recorded, candidates: _Candidates) -> Array:
    """Return ``[member, pair, side]``: the sum over each segment of what an ensemble predicts for its steps."""
    slots, steps = rollout.done.shape
    values = predict(rollout.inputs.reshape(slots * steps, -1)).reshape(-1, slots, steps).numpy()
    sums_before = np.pad(values.cumsum(axis=2), ((0, 0), (0, 0), (1, 0)))
    return sums_before[:, candidates.slots, candidates.stops] - sums_before[:, candidates.slots, candidates.starts]
