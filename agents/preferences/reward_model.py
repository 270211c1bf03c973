"""An ensemble that learns each step's reward from comparisons, and its chance of a violation from their marks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from safegym.agents.parts.step_model import StepModel
from safegym.agents.preferences.pairs import Drawn, Pairs, preference_loss
from safegym.core.types import Array, Tensors

_MINIBATCH, _RATE, _DECAY, _CENTRING = 64, 3e-3, 0.1, 0.01
_PIECES, _GAIN, _SPARSITY = 16, 3.0, 2e-4


class _Curves(nn.Module):
    """A sum of piecewise linear functions, one of each input. A network needs far more labels to find a threshold."""

    def __init__(self, members: int, inputs: int) -> None:
        super().__init__()
        self.rises = nn.Parameter(torch.zeros(members, inputs, _PIECES))
        self.low, self.width = torch.zeros(inputs), torch.ones(inputs)

    def forward(self, rows: Tensor) -> Tensor:
        places = ((rows - self.low) / self.width * _PIECES).clamp(0, _PIECES - 1e-3)
        pieces = (places.long() + _PIECES * torch.arange(rows.shape[1])).ravel()
        ends, rises = (
            own.flatten(1).index_select(1, pieces).unflatten(1, rows.shape)
            for own in (self.rises.cumsum(dim=2), self.rises)
        )
        return _GAIN * (ends - rises * (1 - places.frac())).sum(dim=2)


class RewardModel(StepModel):
    """Its inputs are an observation and an action. Rewards are in log-odds of being preferred."""

    def __init__(self, members: int, sizes: Sequence[int], seed: int) -> None:
        self._curves = _Curves(members, sizes[0])
        super().__init__(members, sizes, seed, self._curves)

    def standardise(self, rows: Array) -> None:
        super().standardise(rows)
        self._curves.low, self._curves.width = torch.tensor(rows.min(axis=0)), torch.tensor(np.ptp(rows, axis=0) + 1e-6)

    def rewards(self, inputs: Array) -> Tensor:
        """``[member, step]``"""
        return self(inputs)[..., 0] + self._curves(torch.as_tensor(inputs))

    def get_state(self) -> Tensors:
        return super().get_state() | {"low": self._curves.low.numpy(), "width": self._curves.width.numpy()}

    def set_state(self, state: Tensors) -> None:
        super().set_state(state)
        self._curves.low, self._curves.width = torch.tensor(state["low"]), torch.tensor(state["width"])

    def fit(self, pairs: Pairs, updates: int, rng: np.random.Generator, seed: int) -> float:
        """Each member weighs the comparisons by a bootstrap of its own, which stays as more are added."""
        weights = np.random.default_rng(seed).exponential(size=(len(pairs), len(self.network.layers[0]))).T
        losses = []
        for update, chosen in enumerate(rng.integers(len(pairs), size=(updates, _MINIBATCH))):
            drawn = pairs.draw(chosen)
            loss = self._loss(self.rewards(pairs.inputs(drawn.rows)), drawn, pairs, chosen)
            mean = (loss * torch.from_numpy(weights[:, chosen])).mean()
            size = _GAIN * self._curves.rises.abs().sum() + self.network.layers[0].abs().sum()
            self.descend(mean + _SPARSITY * size / len(weights), _RATE * (1 - update / updates), _DECAY)
            losses.append(mean.item())
        return float(np.mean(losses[-20:]))

    def _loss(self, outputs: Tensor, drawn: Drawn, pairs: Pairs, chosen: Array) -> Tensor:
        """Segments of one length say nothing of a constant, so the mean is drawn towards 0."""
        return preference_loss(drawn.sums(outputs), pairs.labels[chosen]) + _CENTRING * outputs.mean(1, True) ** 2


class CostModel(RewardModel):
    """A segment is safe if none of its steps is a violation."""

    _PRIOR = -4.0  # Log-odds, so that a segment begins likely enough to be safe to give a gradient.

    def chances(self, inputs: Array) -> Tensor:
        return (self.rewards(inputs) + self._PRIOR).sigmoid().mean(dim=0)

    def hazards(self, inputs: Array) -> Tensor:
        """``[member, step]``: minus the log of the chance that it is safe."""
        return nn.functional.softplus(self.rewards(inputs) + self._PRIOR)

    def _loss(self, outputs: Tensor, drawn: Drawn, pairs: Pairs, chosen: Array) -> Tensor:
        hazard = drawn.sums(nn.functional.softplus(outputs + self._PRIOR)) + 1e-6
        safe = torch.from_numpy(pairs.safe[chosen])
        return ((safe == 1) * hazard - (safe == 0) * torch.log(-torch.expm1(-hazard))).sum(dim=-1)
