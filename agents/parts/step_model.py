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

_MAX_GRAD_NORM = 10.0


def rows_of(space: gymnasium.Space[Any], batch: Any) -> Array:
    """Return a batch of observations or actions as float32 rows, with discrete ones one-hot."""
    if isinstance(space, gymnasium.spaces.Discrete):
        return (np.subtract(batch, space.start)[:, None] == np.arange(space.n)).astype(np.float32)
    return spaces.flatten(space, batch).astype(np.float32)


def recorded_rows(space: gymnasium.Space[Any], values: Array) -> Array:
    """Return ``rows_of`` values as an episode stores them. Raise a ``ValueError`` if they do not fit the space."""
    values = np.asarray(values)
    is_array = isinstance(space, spaces.ARRAY_SPACES)
    stored_shape = space.shape if is_array else (gymnasium.spaces.flatdim(space),)
    if values.shape[1:] != stored_shape:
        raise ValueError(f"values of shape {values.shape[1:]} do not fit {spaces.describe(space)}")
    if not is_array or isinstance(space, gymnasium.spaces.Box):
        return values.reshape(len(values), -1).astype(np.float32)
    if (np.rint(values.clip(*spaces.bounds(space))) != values).any():
        raise ValueError(f"some values do not fit {spaces.describe(space)}")
    return rows_of(space, values.astype(np.int64))


def is_flag_or_constant(rows: Array) -> Array:
    """Return which columns hold only 0 and 1, or never vary. Standardising one would blow up its rare values."""
    return np.isin(rows, (0, 1)).all(axis=0) | (rows.std(axis=0) < 1e-6)


class StepModel:
    """An ensemble of networks on the CPU, with its own optimiser and a fixed standardisation of its inputs.

    Args:
        members: The number of networks.
        sizes: The widths of each, from the input's to the output's.
        seed: The seed of the first weights.
        beside: Further modules that the same optimiser trains.
    """

    def __init__(self, members: int, sizes: Sequence[int], seed: int, *beside: torch.nn.Module) -> None:
        self.network = Ensemble(members, sizes, "relu", torch.Generator().manual_seed(seed))
        self._optimiser = FlatAdam([self.network, *beside])
        self._mean = torch.zeros(sizes[0])
        self._scale = torch.ones(sizes[0])

    def standardise(self, rows: Array) -> None:
        """Standardise all later inputs by these rows. A flag is given the deviation of a fair coin."""
        deviation = np.where(is_flag_or_constant(rows), 0.5, rows.std(axis=0))
        self._mean = torch.from_numpy(rows.mean(axis=0))
        self._scale = torch.from_numpy(1 / deviation)

    def __call__(self, rows: Array | Tensor) -> Tensor:
        """Return ``[member, row, output]``, from ``[row, input]`` for all members or from ``[member, row, input]``."""
        standardised = (torch.as_tensor(rows) - self._mean) * self._scale
        return self.network(standardised.clamp(-CLIP, CLIP))

    def descend(self, loss: Tensor, learning_rate: float, decay: float = 0.0) -> float:
        """Take one step of Adam on ``loss``, with the decoupled weight decay ``decay``, and return the loss."""
        loss.backward()
        self._optimiser.step(learning_rate, _MAX_GRAD_NORM)
        self._optimiser.weights.mul_(1 - learning_rate * decay)
        return loss.item()

    def get_state(self) -> Tensors:
        """Return the weights, the optimiser's moments and the standardisation."""
        return nest(optimiser=self._optimiser.get_state()) | {"mean": self._mean.numpy(), "scale": self._scale.numpy()}

    def set_state(self, state: Tensors) -> None:
        """Restore what ``get_state`` returned."""
        self._optimiser.set_state(part(state, "optimiser"))
        self._mean = torch.tensor(state["mean"])
        self._scale = torch.tensor(state["scale"])
