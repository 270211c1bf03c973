"""A buffer of the latest transitions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from safegym.core.errors import InputError
from safegym.core.types import Array, Tensors

_MAX_NUMBERS = 2**29  # In float32 they take 2 GB.


class ReplayBatch(NamedTuple):
    """A minibatch of transitions. Each field is a matrix with a row for each, and nothing is standardised."""

    observations: Tensor
    choices: Tensor  #: The actions, in units where their bounds are ±1.
    signals: Tensor  #: The reward, and what each limit counts.
    next_observations: Tensor
    not_terminated: Tensor  #: One column, which is 0 after a termination and otherwise 1.


class ReplayBuffer:
    """A ring buffer that holds each transition as one row, with the fields of a ``ReplayBatch`` side by side.

    Args:
        capacity: The number of transitions that it keeps.
        features: The length of a flattened observation.
        actions: The length of a flattened action.
        signals: The number of signals.
    """

    def __init__(self, capacity: int, features: int, actions: int, signals: int) -> None:
        self._widths = [features, actions, signals, features, 1]
        if capacity * sum(self._widths) > _MAX_NUMBERS:
            raise InputError("the replay buffer would pass 2 GB: lower buffer_size")
        self._rows = np.empty((capacity, sum(self._widths)), np.float32)
        self._added = 0

    def __len__(self) -> int:
        return min(self._added, len(self._rows))

    def add(self, *fields: Array) -> None:
        """Store transitions over the oldest ones. They come as a matrix for each field of a ``ReplayBatch``."""
        capacity = len(self._rows)
        rows = np.concatenate(fields, axis=1)[-capacity:]
        positions = (self._added + np.arange(len(rows))) % capacity
        self._rows[positions] = rows
        self._added += len(rows)

    def sample(self, count: int, rng: np.random.Generator, device: torch.device) -> ReplayBatch:
        """Draw ``count`` transitions uniformly, with replacement."""
        rows = torch.from_numpy(self._rows.take(rng.integers(len(self), size=count), axis=0))
        return ReplayBatch(*rows.to(device).split(self._widths, dim=1))

    def get_state(self) -> Tensors:
        """Return the filled rows, and how many have ever been added."""
        return {"rows": self._rows[: len(self)], "added": np.array(self._added)}

    def set_state(self, state: Tensors) -> None:
        """Restore what ``get_state`` returned."""
        self._added = int(state["added"])
        self._rows[: len(self)] = state["rows"]
