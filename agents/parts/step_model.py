"""Networks that a learner fits beside its policy, on what a step shows."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from safegym.agents.parts.scaling import CLIP
from safegym.core import spaces
from safegym.core.tensors import nest, part
from safegym.core.types import Array, Tensors
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import Ensemble


def rows_of(space: gymnasium.Space[Any], batch: Any) -> Array:
    """Observations or actions as float32 rows, with discrete ones one-hot."""
    if isinstance(space, gymnasium.spaces.Discrete):
        return (np.subtract(batch, space.start)[:, None] == np.arange(space.n)).astype(np.float32)
    return spaces.flatten(space, batch).astype(np.float32)


def recorded_rows(space: gymnasium.Space[Any], values: Array) -> Array:
    """The same for values as an episode holds them. A ``ValueError`` if they do not fit."""
    values = np.asarray(values)
    is_array = isinstance(space, spaces.ARRAY_SPACES)
    if values.shape[1:] != (space.shape if is_array else (gymnasium.spaces.flatdim(space),)):
        raise ValueError(f"values of shape {values.shape[1:]} do not fit {spaces.describe(space)}")
    if not is_array or isinstance(space, gymnasium.spaces.Box):
        return values.reshape(len(values), -1).astype(np.float32)
    if (np.rint(values.clip(*spaces.bounds(space))) != values).any():
        raise ValueError(f"some values do not fit {spaces.describe(space)}")
    return rows_of(space, values.astype(np.int64))


class StepModel:
    """An ensemble on the CPU, whose inputs are standardised once. Modules ``beside`` it are trained with it."""

    def __init__(self, members: int, sizes: Sequence[int], seed: int, *beside: torch.nn.Module) -> None:
        self.network = Ensemble(members, sizes, "relu", torch.Generator().manual_seed(seed))
        self._optimiser = FlatAdam([self.network, *beside])
        self._mean, self._scale = torch.zeros(sizes[0]), torch.ones(sizes[0])

    def standardise(self, rows: Array) -> None:
        """A flag that is seldom set is not blown up."""
        flags, deviation = np.isin(rows, (0, 1)).all(axis=0), rows.std(axis=0)
        self._mean = torch.from_numpy(rows.mean(axis=0))
        self._scale = torch.from_numpy(1 / np.where(flags | (deviation < 1e-6), 0.5, deviation))

    def __call__(self, rows: Array | Tensor) -> Tensor:
        """``[member, row, output]``, from rows for all members or from ``[member, row, input]``."""
        return self.network(((torch.as_tensor(rows) - self._mean) * self._scale).clamp(-CLIP, CLIP))

    def descend(self, loss: Tensor, learning_rate: float, decay: float = 0.0) -> float:
        loss.backward()
        self._optimiser.step(learning_rate, 10.0)
        self._optimiser.weights.mul_(1 - learning_rate * decay)
        return loss.item()

    def get_state(self) -> Tensors:
        return nest(optimiser=self._optimiser.get_state()) | {"mean": self._mean.numpy(), "scale": self._scale.numpy()}

    def set_state(self, state: Tensors) -> None:
        self._optimiser.set_state(part(state, "optimiser"))
        self._mean, self._scale = torch.tensor(state["mean"]), torch.tensor(state["scale"])
