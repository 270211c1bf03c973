"""Actor networks for Box and Discrete actions."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from safegym.core.errors import InputError
from safegym.core.spaces import describe, unit_scale
from safegym.core.types import Array
from safegym.maths.nets import Activation, mlp


class _BoxActor(nn.Module):
    """Its choices are in units where the Box's bounds are ±1."""

    def __init__(self, sizes: Sequence[int], activation: Activation, space: gymnasium.spaces.Box, heads: int) -> None:
        super().__init__()
        self.width = math.prod(space.shape)
        self.body: nn.Sequential = mlp([*sizes, heads * self.width], activation)
        self._space = space
        self._centre, self._reach = unit_scale(space)

    def forward(self, observations: Tensor) -> Tensor:
        return self.body(observations)

    def finish(self, outputs: Tensor, observations: Tensor) -> Tensor:
        """What ``forward`` does after the body."""
        return outputs

    def to_actions(self, choices: Array) -> Array:
        space = self._space
        actions = self._centre + self._reach * choices.reshape(-1, *space.shape)
        return np.minimum(np.maximum(actions, space.low), space.high).astype(space.dtype)


class SquashedActor(_BoxActor):
    """The tanh of a normal distribution, whose spread depends on the observation."""

    def __init__(self, sizes: Sequence[int], activation: Activation, space: gymnasium.spaces.Box) -> None:
        super().__init__(sizes, activation, space, heads=2)

    def choose(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        mean, log_std = self._normal(outputs)
        return (mean if noise is None else mean + log_std.exp() * noise).tanh()

    def sample(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Choices, and their log-densities."""
        mean, log_std = self._normal(outputs)
        inner = mean + log_std.exp() * noise
        return inner.tanh(), self._log_density(inner, noise, log_std)

    def action_log_prob(self, outputs: Tensor, actions: Array) -> Tensor:
        reach, (mean, log_std) = np.maximum(self._reach, 1e-300), self._normal(outputs)
        choices = torch.from_numpy((actions - self._centre) / reach).reshape(len(actions), -1)
        inner = choices.clamp(-1 + 1e-7, 1 - 1e-7).atanh()
        return self._log_density(inner, (inner - mean) / log_std.exp(), log_std) - np.log(reach).sum()

    def _normal(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = outputs.chunk(2, dim=1)
        return mean, 6 * (spread + 1.5).sigmoid() - 5

    def _log_density(self, inner: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
        squeeze = 2 * (inner + nn.functional.softplus(-2 * inner))
        return (squeeze - 0.5 * noise.square() - log_std).sum(dim=1) - self.width * math.log(4 * math.sqrt(2 * math.pi))


class GaussianActor(_BoxActor):
    """A normal distribution for each dimension of a Box."""

    def __init__(self, sizes: Sequence[int], activation: Activation, space: gymnasium.spaces.Box) -> None:
        super().__init__(sizes, activation, space, heads=1)
        self.log_std = nn.Parameter(torch.full((self.width,), -0.5))

    def choose(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        """The likeliest choice, or a sample made from standard normal ``noise``."""
        return outputs if noise is None else outputs + self.log_std.exp() * noise

    def log_prob(self, outputs: Tensor, choices: Tensor) -> Tensor:
        squares = ((choices - outputs) * torch.exp(-self.log_std)).square()
        return -0.5 * squares.sum(dim=1) - (self.log_std.sum() + self.width * 0.5 * math.log(2 * math.pi))

    def entropy(self, outputs: Tensor) -> Tensor:
        return self.log_std.sum() + self.width * 0.5 * math.log(2 * math.pi * math.e)

    def distribution(self, outputs: Tensor) -> Tensor:
        """All that ``kl`` needs of the policy as it is now."""
        return torch.cat([outputs, self.log_std.expand_as(outputs)], dim=1)

    def kl(self, outputs: Tensor, distributions: Tensor) -> Tensor:
        """Of the present policy from an earlier one, in each state."""
        mean, log_std = distributions.chunk(2, dim=1)
        widened = self.log_std - log_std
        return (0.5 * ((2 * widened).exp() + ((outputs - mean) / log_std.exp()).square() - 1) - widened).sum(dim=1)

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
    """A softmax over the actions of a Discrete space: over the allowed ones, if observations hold a ``mask``.

    If it is ``evidential`` its body gives the log of the evidence for each action, and its chances are the mean of the
    Dirichlet distribution whose concentrations are 1 plus that evidence.
    """

    evidential = False

    def __init__(
        self, sizes: Sequence[int], activation: Activation, space: gymnasium.spaces.Discrete[Any], mask: slice | None
    ) -> None:
        super().__init__()
        self.width = int(space.n)
        self.body = mlp([*sizes, self.width], activation)
        self._start, self._mask = int(space.start), mask

    def forward(self, observations: Tensor) -> Tensor:
        return self.finish(self.body(observations), observations)

    def finish(self, logits: Tensor, observations: Tensor) -> Tensor:
        logits = nn.functional.softplus(logits) if self.evidential else logits
        return logits if self._mask is None else logits.masked_fill(observations[:, self._mask] == 0, -1e9)

    def choose(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        """The likeliest choice, or a sample made from standard normal ``noise`` by the Gumbel trick."""
        return (outputs if noise is None else outputs - torch.log(-torch.special.log_ndtr(noise))).argmax(dim=1)

    def log_prob(self, outputs: Tensor, choices: Tensor) -> Tensor:
        return outputs.log_softmax(dim=1).gather(1, choices[:, None])[:, 0]

    def entropy(self, outputs: Tensor) -> Tensor:
        log_probs = outputs.log_softmax(dim=1)
        return -(log_probs.exp() * log_probs).sum(dim=1).mean()

    def distribution(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(dim=1)

    def kl(self, outputs: Tensor, distributions: Tensor) -> Tensor:
        log_probs = outputs.log_softmax(dim=1)
        return (log_probs.exp() * (log_probs - distributions)).sum(dim=1)

    def to_actions(self, choices: Array) -> Array:
        return choices + self._start

    def action_log_prob(self, outputs: Tensor, actions: Array) -> Tensor:
        return self.log_prob(outputs, torch.from_numpy(actions.astype(np.int64) - self._start))


Actor = GaussianActor | CategoricalActor


def make_actor(
    sizes: Sequence[int],
    activation: Activation,
    space: gymnasium.Space[Any],
    mask: slice | None,
    concepts: Sequence[str] = (),
    evidential: bool = False,
) -> Actor:
    """``sizes`` are those of the input and the hidden layers. ``concepts`` follow those, and then one more layer."""
    actor: Actor
    if isinstance(space, gymnasium.spaces.Box) and np.issubdtype(space.dtype, np.floating):
        actor = GaussianActor(sizes, activation, space)
    elif isinstance(space, gymnasium.spaces.Discrete):
        actor = CategoricalActor(sizes, activation, space, mask)
        actor.evidential = evidential
    else:
        raise InputError(
            f"this agent needs Discrete actions or a Box of floats, not {describe(space)} of {space.dtype}"
        )
    if concepts:
        head = mlp([len(concepts), sizes[-1], actor.width], activation)
        actor.body = mlp([*sizes, len(concepts)], activation) + head
    return actor


#: Of a body with concepts, the layers that predict them.
ENCODER = slice(-3)
