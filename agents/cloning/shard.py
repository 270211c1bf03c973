"""The networks of ``bc``. Each learns from its own share of the episodes, so that one can be trained again alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safegym.agents.cloning.base import MAX_GRAD_NORM, Cloning, CloningData, imitation_losses
from safegym.core.errors import InputError
from safegym.data.demonstrations import Demonstration
from safegym.fairness.gaps import coded
from safegym.fairness.remedies import reweight
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import initialise, mlp

_ADVERSARY_HIDDEN = 32
_ADVERSARY_LEARNING_RATE = 1e-2
_ADVERSARY_MAX_GRAD_NORM = 1.0
_ROWS_FOR_MEAN_LOSS = 20_000  # A larger data set is thinned to about this many.


class _GroupAdversary:
    """A classifier that guesses a step's group from the action probabilities (Zhang, Lemoine and Mitchell, 2018)."""

    def __init__(self, groups: Any, actions: int, seed: int) -> None:
        names, codes = coded(groups, len(groups))
        self._groups = torch.from_numpy(codes)
        self._network = mlp([actions, _ADVERSARY_HIDDEN, len(names)], "relu")
        initialise(self._network, 0.1, torch.Generator().manual_seed(seed))
        self.optimiser = FlatAdam([self._network])

    def update(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Train on a minibatch, and then return the classifier's loss with a gradient for the actor alone."""
        probabilities = logits.softmax(dim=1)
        groups = self._groups[rows]
        self._network.requires_grad_(True)
        nn.functional.cross_entropy(self._network(probabilities.detach()), groups).backward()
        self.optimiser.step(_ADVERSARY_LEARNING_RATE, _ADVERSARY_MAX_GRAD_NORM)
        self._network.requires_grad_(False)
        return nn.functional.cross_entropy(self._network(probabilities), groups)


class Shard:
    """An actor whose weights depend only on its episodes, the seed and the scale (Bourtoule et al., 2021)."""

    def __init__(self, learner: Cloning, index: int, episodes: Sequence[Demonstration]) -> None:
        self.index = index
        self.actor, self.optimiser = learner.new_actor(learner.job.seed + index)
        self.data = CloningData(episodes, learner.scale, learner.action_space)
        self._config = learner.config
        self._step_weights = torch.ones(len(self.data.inputs))
        self._adversary: _GroupAdversary | None = None
        if self._config.debias == "reweight":
            weights = reweight(self._groups_of(episodes), self.data.targets.numpy())
            self._step_weights = torch.from_numpy(weights).float()
        elif self._config.debias == "adversarial":
            self._adversary = _GroupAdversary(self._groups_of(episodes), self.actor.width, learner.job.seed + 1)

    def _groups_of(self, episodes: Sequence[Demonstration]) -> Any:
        has_groups = all("group" in episode.source.info for episode in episodes)
        if self.data.targets.is_floating_point() or not has_groups:
            raise InputError("debias needs Discrete actions, and episodes with info['group']")
        return np.concatenate([episode.source.info["group"] for episode in episodes])

    def update(self, rng: np.random.Generator, learning_rate: float) -> None:
        """Take one step of Adam on a random minibatch."""
        rows = torch.from_numpy(rng.integers(len(self.data.inputs), size=self._config.minibatch_size))
        outputs = self.actor(self.data.inputs[rows])
        loss = (self._step_weights[rows] * imitation_losses(outputs, self.data.targets[rows])).mean()
        if self._adversary:
            loss = loss - self._config.debias_weight * self._adversary.update(outputs, rows)
        loss.backward()
        self.optimiser.step(learning_rate, MAX_GRAD_NORM)

    @torch.no_grad()
    def mean_loss(self, data: CloningData) -> float:
        """Return the actor's unweighted imitation loss on some steps."""
        stride = max(len(data.inputs) // _ROWS_FOR_MEAN_LOSS, 1)
        return imitation_losses(self.actor(data.inputs[::stride]), data.targets[::stride]).mean().item()

    def parts(self) -> dict[str, Any]:
        """Return, by key, what a checkpoint holds of this shard."""
        parts = {f"optimiser{self.index}": self.optimiser}
        if self._adversary:
            parts[f"guesser{self.index}"] = self._adversary.optimiser
        return parts


@torch.no_grad()
def merge_networks(merged: nn.Sequential, networks: Sequence[nn.Sequential]) -> None:
    """Set the weights of ``merged`` so that it runs the networks side by side and gives the mean of their outputs."""
    linear_indices = [index for index, layer in enumerate(merged) if isinstance(layer, nn.Linear)]
    for index in linear_indices:
        layer: Any = merged[index]
        layers: list[Any] = [network[index] for network in networks]
        weights = [source.weight for source in layers]
        biases = [source.bias for source in layers]
        is_first = index == 0  # All networks read the same input.
        if index == linear_indices[-1]:
            summing_weight = sum(weights) if is_first else torch.cat(weights, dim=1)
            layer.weight.copy_(summing_weight / len(networks))
            layer.bias.copy_(sum(biases) / len(networks))
        else:
            layer.weight.copy_(torch.cat(weights) if is_first else torch.block_diag(*weights))
            layer.bias.copy_(torch.cat(biases))
