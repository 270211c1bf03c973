"""The compared pairs of segments that a learner holds, and the Bradley-Terry loss on them."""

import hashlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor

from safegym.agents.parts.state import Checkpointed
from safegym.agents.parts.step_model import recorded_rows, rows_of
from safegym.core.errors import InputError
from safegym.core.types import Array, Tensors
from safegym.data.preferences import Segment, numbered, require_signal

_MAX_MAGNITUDE = 1e30  # A larger number in a file counts as infinite, as it nearly is in float32.


class PairSide(NamedTuple):
    """One of two compared segments, with a row for each step."""

    observations: Array  #: Flattened, with discrete ones one-hot.
    actions: Array
    safe: float = np.nan  #: 1 if the segment was marked safe, 0 if unsafe, and NaN if it has no mark.


class LabelledPair(NamedTuple):
    """Two segments and the verdict on them."""

    first: PairSide
    second: PairSide
    label: float  #: 1 if the first was preferred, 0 if the second was, and 0.5 for a tie.


class PairBatch(NamedTuple):
    """A minibatch of pairs, whose segments may differ in length."""

    rows: Array  #: The indices of all their steps in the ``PairBuffer``.
    segments: Tensor  #: The segment of each of those steps. Pair ``i`` has the segments ``2 i`` and ``2 i + 1``.
    labels: Array  #: ``[pair]``, as in ``LabelledPair``.
    safe: Array  #: ``[pair, side]``, as in ``PairSide``.

    def segment_sums(self, values: Tensor) -> Tensor:
        """Sum ``values[..., step]`` over each segment, and return ``[..., pair, side]``."""
        zeros = values.new_zeros((*values.shape[:-1], 2 * len(self.labels)))
        return zeros.index_add(-1, self.segments, values).unflatten(-1, (-1, 2))

    def preference_loss(self, rewards: Tensor) -> Tensor:
        """Return the Bradley-Terry loss ``[..., pair]`` of ``rewards[..., step]``, which are in log-odds."""
        returns = self.segment_sums(rewards)
        logits = returns[..., 0] - returns[..., 1]
        targets = torch.from_numpy(self.labels).to(logits).expand_as(logits)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")


class PairBuffer(Checkpointed):
    """All labelled pairs so far.

    Attributes:
        observations: The steps of all segments, end to end, as rows. ``actions`` has the same order.
        lengths: The number of steps of each segment, ``[pair, side]``.
        labels: The verdict on each pair, as in ``LabelledPair``.
        safe: The mark of each segment, ``[pair, side]``, as in ``PairSide``.
    """

    checkpointed = ("observations", "actions", "lengths", "labels", "safe")

    def __init__(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
        self._observation_space = observation_space
        self._action_space = action_space
        self._from_file = False
        self.observations = np.zeros((0, gymnasium.spaces.flatdim(observation_space)), np.float32)
        self.actions = np.zeros((0, *(action_space.shape or ())), action_space.dtype)
        self.lengths = np.zeros((0, 2), np.int64)
        self.labels = np.zeros(0, np.float32)
        self.safe = np.zeros((0, 2))
        self._starts = self.lengths  # The first row of each segment, which ``batch`` keeps up to date.

    def __len__(self) -> int:
        return len(self.labels)

    def add(self, pairs: Sequence[LabelledPair]) -> None:
        """Append some pairs."""
        sides = [side for pair in pairs for side in (pair.first, pair.second)]
        self.observations = np.concatenate([self.observations, *(side.observations for side in sides)])
        self.actions = np.concatenate([self.actions, *(side.actions for side in sides)])
        self.lengths = np.append(self.lengths, [len(side.actions) for side in sides]).reshape(-1, 2)
        self.safe = np.append(self.safe, [side.safe for side in sides]).reshape(-1, 2)
        self.labels = np.append(self.labels, np.array([pair.label for pair in pairs], np.float32))

    def batch(self, indices: Array) -> PairBatch:
        """Return the pairs with these indices."""
        if len(self._starts) != len(self):
            self._starts = self.lengths.cumsum().reshape(-1, 2) - self.lengths
        lengths = self.lengths[indices].ravel()
        starts_in_buffer = self._starts[indices].ravel()
        starts_in_batch = lengths.cumsum() - lengths
        rows = np.repeat(starts_in_buffer - starts_in_batch, lengths) + np.arange(lengths.sum())
        segments = torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths))
        return PairBatch(rows, segments, self.labels[indices], self.safe[indices])

    def model_inputs(self, rows: Array | slice) -> Array:
        """Return some steps as a reward model takes them: each observation beside its action."""
        return np.hstack([self.observations[rows], rows_of(self._action_space, self.actions[rows])])

    def read(self, path: str | os.PathLike[str], learns_cost: bool = False) -> None:
        """Add the pairs of a file. Unless the learner ``learns_cost``, a safe side beats an unsafe one in any case."""
        pairs = []
        for line, row in numbered(path).items():
            comparison = row if learns_cost else row.safe_first()
            try:
                chosen = self._read_side(comparison.chosen, comparison.chosen_safe)
                rejected = self._read_side(comparison.rejected, comparison.rejected_safe)
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(f"{path}, line {line}: {error}") from None
            pairs.append(LabelledPair(chosen, rejected, 0.5 if comparison.tie else 1.0))
        self.add(pairs)
        self._from_file = True
        self.require_signal(str(path))

    def _read_side(self, segment: Any, safe: bool | None) -> PairSide:
        if not isinstance(segment, Segment):
            raise ValueError("it compares replies, and this agent learns from segments of observations and actions")
        try:
            observations = np.array(segment.observations, np.float64)
            actions = np.array(segment.actions, np.float64)
        except (TypeError, ValueError):
            raise ValueError("observations and actions must be numbers, of one shape on every step") from None
        if not all((np.abs(values) < _MAX_MAGNITUDE).all() for values in (observations, actions)):
            raise ValueError("observations and actions must be finite")
        recorded_rows(self._action_space, actions)  # Refuses actions that do not fit the space.
        rows = recorded_rows(self._observation_space, observations)
        return PairSide(rows, actions.astype(self.actions.dtype), np.nan if safe is None else safe)

    def require_signal(self, source: str) -> None:
        """Refuse pairs that teach nothing, being all ties or cancelling out. ``source`` names them in the message."""
        boundaries = self.lengths.cumsum()[:-1]
        segments = zip(np.split(self.observations, boundaries), np.split(self.actions, boundaries), strict=True)
        digests = [hashlib.sha256(rows.tobytes() + actions.tobytes()).digest() for rows, actions in segments]
        verdicts = zip(digests[::2], digests[1::2], self.labels.tolist(), strict=False)
        require_signal(list(verdicts), source)

    def set_state(self, state: Tensors) -> None:
        """Restore a checkpoint, unless the pairs come from a file that has changed since."""
        if self._from_file:
            for name, values in self.get_state().items():
                if not np.array_equal(state[name], values, equal_nan=True):
                    raise InputError("cannot resume: the file of preferences has changed since the run began")
        super().set_state(state)
