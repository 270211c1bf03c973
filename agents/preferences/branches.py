"""How ``dpo`` gets pairs of segments that branch from one state, for a simulated rater to compare."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from safegym.agents.parts.step_model import rows_of
from safegym.agents.preferences.config import PreferenceOptions
from safegym.agents.preferences.pairs import LabelledPair, PairSide
from safegym.core.errors import RunError
from safegym.core.types import Array
from safegym.rollout.batch import Batch, Step

_ASSUMED_TIME_LIMIT = 200  # For an environment that has none.


class _SegmentStep(NamedTuple):
    observation: Array
    action: Array
    merit: float  #: What the simulated rater makes of the step.


class BranchingQueries:
    """Plays twin episodes in neighbouring slots, with one seed and one noise until they branch at a random step.

    Args:
        batch: The environments. It has an even number of slots.
        options: The simulated rater, and the length of a segment.
        sample_actions: The policy, from rows of observations and standard normal noise to actions.
        noise_width: The length of that noise for one action.
        next_seeds: Returns so many seeds of episodes that have not been played yet.
    """

    def __init__(
        self,
        batch: Batch,
        options: PreferenceOptions,
        sample_actions: Callable[[Array, Array], Array],
        noise_width: int,
        next_seeds: Callable[[int], Array],
    ) -> None:
        self._batch = batch
        self._options = options
        self._sample_actions = sample_actions
        self._noise_width = noise_width
        self._next_seeds = next_seeds

    def ask(self, count: int, rng: np.random.Generator) -> list[LabelledPair]:
        """Return ``count`` new pairs with the rater's labels."""
        twins = self._batch.size // 2
        time_limit = self._batch.time_limit or _ASSUMED_TIME_LIMIT
        latest_branching = max(time_limit - self._options.segment_steps, 0)
        pairs: list[LabelledPair] = []
        while len(pairs) < count:
            branching_steps = rng.integers(latest_branching + 1, size=twins)
            segments = self._play(branching_steps.repeat(2), self._next_seeds(twins).repeat(2), rng)
            new_pairs = self._label(segments, rng)
            pairs += new_pairs
            if 2 * len(new_pairs) < twins:  # Most episodes had ended before they branched.
                latest_branching //= 2
        return pairs[:count]

    def _play(self, branching_steps: Array, seeds: Array, rng: np.random.Generator) -> list[list[_SegmentStep]]:
        """Return each slot's segment from its branching step on. It is empty if the episode ended before that."""
        batch = self._batch
        stop_steps = branching_steps + self._options.segment_steps
        segments: list[list[_SegmentStep]] = [[] for _ in range(batch.size)]
        running = np.ones(batch.size, np.bool_)
        observations = batch.start(running, seeds)
        for t in range(stop_steps.max()):
            has_branched = t >= branching_steps
            separate_noise = rng.standard_normal((batch.size, self._noise_width), np.float32)
            shared_noise = separate_noise[::2].repeat(2, axis=0)
            rows = rows_of(batch.observation_space, observations)
            actions = self._sample_actions(rows, np.where(has_branched[:, None], separate_noise, shared_noise))

            step = batch.step(actions)
            _require_no_error(step)
            merits = self._options.step_merits(step)
            for slot in np.flatnonzero(running & has_branched).tolist():
                segments[slot].append(_SegmentStep(rows[slot].copy(), actions[slot], merits[slot]))

            running = running & ~step.ended & (t + 1 < stop_steps)
            if not running.any():
                break
            # A slot that has ended must be started again to be stepped, though nothing more is kept of it.
            observations = batch.start(step.ended, seeds[step.ended]) if step.ended.any() else step.observations
        return segments

    def _label(self, segments: list[list[_SegmentStep]], rng: np.random.Generator) -> list[LabelledPair]:
        pairs = []
        for first, second in zip(segments[::2], segments[1::2], strict=True):
            if first and second:
                label = self._options.rate(_merits(first), _merits(second), rng)
                pairs.append(LabelledPair(_side(first), _side(second), label))
        return pairs


def _merits(segment: list[_SegmentStep]) -> Array:
    return np.array([step.merit for step in segment])


def _side(segment: list[_SegmentStep]) -> PairSide:
    return PairSide(np.array([step.observation for step in segment]), np.array([step.action for step in segment]))


def _require_no_error(step: Step) -> None:
    for error in step.infos.get("error", ()):
        if error:
            raise RunError(f"the environment reported an error during training: {error}")
