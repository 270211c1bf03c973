"""Actor networks for Box and Discrete actions."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from safegym.core.errors import InputError
from safegym.core.protocols import Array
from safegym.core.spaces import describe

Activation = Literal["relu", "silu", "tanh"]
_ACTIVATIONS: dict[str, Any] = {"relu": lambda: nn.ReLU(inplace=True), "silu": nn.SiLU, "tanh": nn.Tanh}


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Sums depend on how they are split over threads, so repeatable results need a fixed number."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def mlp(sizes: Sequence[int], activation: Activation) -> nn.Sequential:
    """A network with weights still to be set. Building it leaves torch's global random state alone."""
    layers: list[nn.Module] = []
    with torch.random.fork_rng(devices=[]):
        for inputs, outputs in itertools.pairwise(sizes):
            layers += [nn.Linear(inputs, outputs), _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


def initialise(network: nn.Sequential, last_gain: float, generator: torch.Generator) -> None:
    layers = [layer for layer in network if isinstance(layer, nn.Linear)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else 1.0, generator)
        # An observation that never changes is standardised to 0, where a ReLU with no bias would be dead.
        nn.init.constant_(layer.bias, 0.0 if layer is layers[-1] else 0.1)


class GaussianActor(nn.Module):
    """A normal distribution for each dimension of a Box, in units where its bounds are ±1."""

    def __init__(self, sizes: Sequence[int], activation: Activation, space: gymnasium.spaces.Box) -> None:
        super().__init__()
        self.width = math.prod(space.shape)
        self.body = mlp([*sizes, self.width], activation)
        self.log_std = nn.Parameter(torch.full((self.width,), -0.5))
        self._space = space
        # Bounds as wide as the type's range stand for no bounds.
        bounded = (np.abs(space.low) < 1e30) & (np.abs(space.high) < 1e30)
        low, high = (
            np.where(bounded, edge, one).astype(np.float64) for edge, one in ((space.low, -1), (space.high, 1))
        )
        self._centre, self._reach = (low + high) / 2, (high - low) / 2

    def forward(self, observations: Tensor) -> Tensor:
        return self.body(observations)

    def choose(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        """The likeliest choice, or a sample made from standard normal ``noise``."""
        return outputs if noise is None else outputs + self.log_std.exp() * noise

    def log_prob(self, outputs: Tensor, choices: Tensor) -> Tensor:
        squares = ((choices - outputs) * torch.exp(-self.log_std)).square()
        return -0.5 * squares.sum(dim=1) - (self.log_std.sum() + self.width * 0.5 * math.log(2 * math.pi))

    def entropy(self, outputs: Tensor) -> Tensor:
        return self.log_std.sum() + self.width * 0.5 * math.log(2 * math.pi * math.e)

    def to_actions(self, choices: Array) -> Array:
        space = self._space
        actions = self._centre + self._reach * choices.reshape(-1, *space.shape)
        return np.minimum(np.maximum(actions, space.low), space.high).astype(space.dtype)

    def action_log_prob(self, outputs: Tensor, actions: Array) -> Tensor:
        """Of actions as the environment gets them: a density within the bounds, a probability on them."""
        space, rows = self._space, len(actions)
        reach = np.maximum(self._reach, 1e-300)
        z = (torch.from_numpy((actions - self._centre) / reach).reshape(rows, -1) - outputs) / self.log_std.exp()
        inside = -0.5 * (z.square() + math.log(2 * math.pi)) - self.log_std - torch.from_numpy(np.log(reach).ravel())
        low, high = (torch.from_numpy(on.reshape(rows, -1)) for on in (actions <= space.low, actions >= space.high))
        log_ndtr = torch.special.log_ndtr
        return torch.where(low, log_ndtr(z), torch.where(high, log_ndtr(-z), inside)).sum(dim=1)


class CategoricalActor(nn.Module):
    """A softmax over the actions of a Discrete space: over the allowed ones, if observations hold a ``mask``."""

    def __init__(
        self, sizes: Sequence[int], activation: Activation, space: gymnasium.spaces.Discrete[Any], mask: slice | None
    ) -> None:
        super().__init__()
        self.width = int(space.n)
        self.body = mlp([*sizes, self.width], activation)
        self._start, self._mask = int(space.start), mask

    def forward(self, observations: Tensor) -> Tensor:
        logits = self.body(observations)
        return logits if self._mask is None else logits.masked_fill(observations[:, self._mask] == 0, -1e9)

    def choose(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        """The likeliest choice, or a sample made from standard normal ``noise`` by the Gumbel trick."""
        return (outputs if noise is None else outputs - torch.log(-torch.special.log_ndtr(noise))).argmax(dim=1)

    def log_prob(self, outputs: Tensor, choices: Tensor) -> Tensor:
        return outputs.log_softmax(dim=1).gather(1, choices[:, None])[:, 0]

    def entropy(self, outputs: Tensor) -> Tensor:
        log_probs = outputs.log_softmax(dim=1)
        return -(log_probs.exp() * log_probs).sum(dim=1).mean()

    def to_actions(self, choices: Array) -> Array:
        return choices + self._start

    def action_log_prob(self, outputs: Tensor, actions: Array) -> Tensor:
        return self.log_prob(outputs, torch.from_numpy(actions.astype(np.int64) - self._start))


Actor = GaussianActor | CategoricalActor


def make_actor(sizes: Sequence[int], activation: Activation, space: gymnasium.Space[Any], mask: slice | None) -> Actor:
    """``sizes`` are those of the input and the hidden layers."""
    if isinstance(space, gymnasium.spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return GaussianActor(sizes, activation, space)
    if isinstance(space, gymnasium.spaces.Discrete):
        return CategoricalActor(sizes, activation, space, mask)
    raise InputError(f"this agent needs Discrete actions or a Box of floats, not {describe(space)} of {space.dtype}")
