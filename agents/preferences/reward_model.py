"""An ensemble that learns each step's reward from comparisons, and its chance of a violation from their marks."""

import numpy as np
import torch
from torch import Tensor

from safegym.agents.parts.step_model import StepModel
from safegym.agents.preferences.pairs import Drawn, Pairs, preference_loss
from safegym.core.protocols import Array

_MINIBATCH, _RATE, _DECAY, _CENTRING = 64, 3e-3, 0.1, 0.01


class RewardModel(StepModel):
    """Its inputs are an observation and an action. Rewards are in log-odds of being preferred."""

    def rewards(self, inputs: Array) -> Tensor:
        """``[member, step]``"""
        return self(inputs)[..., 0]

    def fit(self, pairs: Pairs, updates: int, rng: np.random.Generator, seed: int) -> float:
        """Each member weighs the comparisons by a bootstrap of its own, which stays as more are added."""
        weights = np.random.default_rng(seed).exponential(size=(len(pairs), len(self.network.layers[0]))).T
        losses = []
        for update, chosen in enumerate(rng.integers(len(pairs), size=(updates, _MINIBATCH))):
            drawn = pairs.draw(chosen)
            loss = self._loss(self(pairs.inputs(drawn.rows))[..., 0], drawn, pairs, chosen)
            mean = (loss * torch.from_numpy(weights[:, chosen])).mean()
            losses.append(self.descend(mean, _RATE * (1 - update / updates), _DECAY))
        return float(np.mean(losses[-20:]))

    def _loss(self, outputs: Tensor, drawn: Drawn, pairs: Pairs, chosen: Array) -> Tensor:
        """Segments of one length say nothing of a constant, so the mean is drawn towards 0."""
        return preference_loss(drawn.sums(outputs), pairs.labels[chosen]) + _CENTRING * outputs.mean(1, True) ** 2


class CostModel(RewardModel):
    """A segment is safe if none of its steps is a violation."""

    _PRIOR = -4.0  # Log-odds, so that a segment begins likely enough to be safe to give a gradient.

    def chances(self, inputs: Array) -> Tensor:
        return (self.rewards(inputs) + self._PRIOR).sigmoid().mean(dim=0)

    def _loss(self, outputs: Tensor, drawn: Drawn, pairs: Pairs, chosen: Array) -> Tensor:
        hazard = drawn.sums(torch.nn.functional.softplus(outputs + self._PRIOR)) + 1e-6
        safe = torch.from_numpy(pairs.safe[chosen])
        return ((safe == 1) * hazard - (safe == 0) * torch.log(-torch.expm1(-hazard))).sum(dim=-1)
