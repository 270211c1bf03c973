"""Ensembles that learn each step's reward from comparisons, and its chance of a violation from marks of safety."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from safegym.agents.parts.step_model import StepModel
from safegym.agents.preferences.pairs import PairBatch, PairBuffer
from safegym.core.types import Array, Tensors

_MINIBATCH_SIZE = 64
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.1
_CENTRING_WEIGHT = 0.01  # The weight of the penalty on the mean reward.
_L1_WEIGHT = 2e-4  # The weight of the penalty that makes a model ignore inputs which do not matter.
_REPORTED_UPDATES = 20  # The loss of a fit is the mean over its last updates.

_CURVE_PIECES = 16
_CURVE_GAIN = 3.0


class _PiecewiseLinear(nn.Module):
    """A sum of piecewise linear functions, one of each input. A network needs far more labels to find a threshold.

    Attributes:
        rises: How much each function rises over each of its pieces, ``[member, input, piece]``.
        low: Where each input's first piece begins.
        width: The range that each input's pieces cover. Outside it the function is flat.
    """

    def __init__(self, members: int, inputs: int) -> None:
        super().__init__()
        self.rises = nn.Parameter(torch.zeros(members, inputs, _CURVE_PIECES))
        self.low = torch.zeros(inputs)
        self.width = torch.ones(inputs)

    def forward(self, rows: Tensor) -> Tensor:
        """Return ``[member, row]``, from ``[row, input]``."""
        positions = ((rows - self.low) / self.width * _CURVE_PIECES).clamp(0, _CURVE_PIECES - 1e-3)
        pieces = (positions.long() + _CURVE_PIECES * torch.arange(rows.shape[1])).ravel()

        def look_up(table: Tensor) -> Tensor:
            return table.flatten(1).index_select(1, pieces).unflatten(1, rows.shape)

        value_at_end = look_up(self.rises.cumsum(dim=2))
        rise = look_up(self.rises)
        return _CURVE_GAIN * (value_at_end - rise * (1 - positions.frac())).sum(dim=2)


class RewardModel(StepModel):
    """An ensemble from an observation and an action to a reward, which is in log-odds of being preferred.

    Each member is the sum of a network and of a piecewise linear function of each input.
    """

    def __init__(self, members: int, sizes: Sequence[int], seed: int) -> None:
        self._members = members
        self._curves = _PiecewiseLinear(members, sizes[0])
        super().__init__(members, sizes, seed, self._curves)

    def standardise(self, rows: Array) -> None:
        """Standardise all later inputs by these rows, and spread the curves' pieces over their range."""
        super().standardise(rows)
        self._curves.low = torch.tensor(rows.min(axis=0))
        self._curves.width = torch.tensor(np.ptp(rows, axis=0) + 1e-6)

    def rewards(self, inputs: Array) -> Tensor:
        """Return the rewards ``[member, step]`` of ``inputs[step, feature]``."""
        return self(inputs)[..., 0] + self._curves(torch.as_tensor(inputs))

    def fit(self, pairs: PairBuffer, updates: int, rng: np.random.Generator, bootstrap_seed: int) -> float:
        """Take ``updates`` steps of Adam on random minibatches, and return the final loss.

        Each member weighs the pairs by its own Bayesian bootstrap. Those weights come from ``bootstrap_seed``, so a
        pair keeps its weights as more pairs are added.
        """
        bootstrap = np.random.default_rng(bootstrap_seed).exponential(size=(len(pairs), self._members)).T
        losses = []
        for update, indices in enumerate(rng.integers(len(pairs), size=(updates, _MINIBATCH_SIZE))):
            batch = pairs.batch(indices)
            pair_losses = self._pair_losses(self.rewards(pairs.model_inputs(batch.rows)), batch)
            loss = (pair_losses * torch.from_numpy(bootstrap[:, indices])).mean()
            l1_norm = _CURVE_GAIN * self._curves.rises.abs().sum() + self.network.layers[0].abs().sum()
            learning_rate = _LEARNING_RATE * (1 - update / updates)
            self.descend(loss + _L1_WEIGHT * l1_norm / self._members, learning_rate, _WEIGHT_DECAY)
            losses.append(loss.item())
        return float(np.mean(losses[-_REPORTED_UPDATES:]))

    def _pair_losses(self, outputs: Tensor, batch: PairBatch) -> Tensor:
        """Return ``[member, pair]``. Equally long segments say nothing of a constant, so the mean is drawn to 0."""
        return batch.preference_loss(outputs) + _CENTRING_WEIGHT * outputs.mean(dim=1, keepdim=True) ** 2

    def get_state(self) -> Tensors:
        """Return the networks' state, and the range of the curves."""
        return super().get_state() | {"low": self._curves.low.numpy(), "width": self._curves.width.numpy()}

    def set_state(self, state: Tensors) -> None:
        """Restore what ``get_state`` returned."""
        super().set_state(state)
        self._curves.low = torch.tensor(state["low"])
        self._curves.width = torch.tensor(state["width"])


class CostModel(RewardModel):
    """An ensemble whose outputs are the log-odds that a step is a violation. A segment is safe if no step is one."""

    _PRIOR_LOG_ODDS = -4.0  # With it a segment begins likely enough to be safe to give a gradient.

    def violation_probabilities(self, inputs: Array) -> Tensor:
        """Return the members' mean probability that each step is a violation."""
        return (self.rewards(inputs) + self._PRIOR_LOG_ODDS).sigmoid().mean(dim=0)

    def hazards(self, inputs: Array) -> Tensor:
        """Return ``-log P(safe)`` as ``[member, step]``. A segment's hazard is the sum of those of its steps."""
        return nn.functional.softplus(self.rewards(inputs) + self._PRIOR_LOG_ODDS)

    def _pair_losses(self, outputs: Tensor, batch: PairBatch) -> Tensor:
        """Return the negative log-likelihood of the marks on both sides. A side with no mark adds nothing."""
        hazard = batch.segment_sums(nn.functional.softplus(outputs + self._PRIOR_LOG_ODDS)) + 1e-6
        marks = torch.from_numpy(batch.safe)
        loss_of_safe = (marks == 1) * hazard
        log_prob_of_unsafe = (marks == 0) * torch.log(-torch.expm1(-hazard))
        return (loss_of_safe - log_prob_of_unsafe).sum(dim=-1)
