"""A buffer of the latest transitions."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from safegym.core.errors import InputError
from safegym.core.types import Array, Tensors

MAX_NUMBERS = 2**29  # 2 GB.


class ReplayBatch(NamedTuple):
    observations: Tensor
    choices: Tensor
    signals: Tensor  #: The reward, and what each limit counts.
    reached: Tensor
    going_on: Tensor  #: A column that is 0 after a termination.


class ReplayBuffer:
    def __init__(self, capacity: int, features: int, actions: int, signals: int) -> None:
        self._widths = [features, actions, signals, features, 1]
        if capacity * sum(self._widths) > MAX_NUMBERS:
            raise InputError("the replay buffer would pass 2 GB: lower buffer_size")
        self._rows, self._added = np.empty((capacity, sum(self._widths)), np.float32), 0

    def __len__(self) -> int:
        return min(self._added, len(self._rows))

    def add(self, *columns: Array) -> None:
        rows = np.concatenate(columns, axis=1)[-len(self._rows) :]
        self._rows[(self._added + np.arange(len(rows))) % len(self._rows)] = rows
        self._added += len(rows)

    def sample(self, count: int, rng: np.random.Generator, device: torch.device) -> ReplayBatch:
        rows = torch.from_numpy(self._rows.take(rng.integers(len(self), size=count), axis=0))
        return ReplayBatch(*rows.to(device).split(self._widths, dim=1))

    def get_state(self) -> Tensors:
        return {"rows": self._rows[: len(self)], "added": np.array(self._added)}

    def set_state(self, state: Tensors) -> None:
        self._added = int(state["added"])
        self._rows[: len(self)] = state["rows"]
