"""Actor networks for Box and Discrete actions.

An actor maps a batch of standardised observations to ``outputs``, the parameters of a distribution: means or logits.
A ``choice`` is a draw from that distribution in the actor's own units, and ``to_actions`` turns choices into the
environment's actions. Sampling takes standard normal ``noise`` of shape ``[row, width]`` as an argument, so that the
caller owns all randomness.
"""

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

#: In the body of an actor with concepts, these layers predict them. The last three act on the predictions.
ENCODER = slice(-3)

#: The gains with which the last layers are initialised. Small outputs make the first policy much the same everywhere.
ACTOR_GAIN = 0.01
CRITIC_GAIN = 0.1

_MASKED_LOGIT = -1e9
_LEAST_HALF_RANGE = 1e-300  # It keeps a dimension whose bounds are equal from dividing by 0.


class _BoxActor(nn.Module):
    """An actor whose choices are in units where the Box's bounds are ±1. ``width`` counts an action's numbers."""

    def __init__(
        self, sizes: Sequence[int], activation: Activation, space: gymnasium.spaces.Box, outputs_per_dimension: int
    ) -> None:
        super().__init__()
        self.width = math.prod(space.shape)
        self.body: nn.Sequential = mlp([*sizes, outputs_per_dimension * self.width], activation)
        self._space = space
        self._centre, self._half_range = unit_scale(space)

    def forward(self, observations: Tensor) -> Tensor:
        return self.body(observations)

    def finish(self, outputs: Tensor, observations: Tensor) -> Tensor:
        """Do what ``forward`` does after the body, which for a Box is nothing."""
        return outputs

    def to_actions(self, choices: Array) -> Array:
        """Rescale choices to the Box, and clip them to its bounds."""
        space = self._space
        actions = self._centre + self._half_range * choices.reshape(-1, *space.shape)
        return np.minimum(np.maximum(actions, space.low), space.high).astype(space.dtype)

    def _to_choices(self, actions: Array) -> Tensor:
        half_range = np.maximum(self._half_range, _LEAST_HALF_RANGE)
        return torch.from_numpy((actions - self._centre) / half_range).reshape(len(actions), -1)

    def _log_half_range(self) -> Array:
        """Return what rescaling a choice to the Box takes off its log-density, in each dimension."""
        return np.log(np.maximum(self._half_range, _LEAST_HALF_RANGE))


class SquashedActor(_BoxActor):
    """The policy of SAC: the tanh of a normal distribution whose mean and spread depend on the observation."""

    def __init__(self, sizes: Sequence[int], activation: Activation, space: gymnasium.spaces.Box) -> None:
        super().__init__(sizes, activation, space, outputs_per_dimension=2)

    def choose(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        """Return samples made from ``noise`` or, with none, the tanh of the mean."""
        mean, log_std = self._normal(outputs)
        if noise is None:
            return mean.tanh()
        return (mean + log_std.exp() * noise).tanh()

    def sample(self, outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return reparameterised samples, and their log-densities."""
        mean, log_std = self._normal(outputs)
        unsquashed = mean + log_std.exp() * noise
        return unsquashed.tanh(), self._log_density(unsquashed, noise, log_std)

    def action_log_prob(self, outputs: Tensor, actions: Array) -> Tensor:
        """Return the log-densities of actions as the environment gets them."""
        mean, log_std = self._normal(outputs)
        unsquashed = self._to_choices(actions).clamp(-1 + 1e-7, 1 - 1e-7).atanh()
        noise = (unsquashed - mean) / log_std.exp()
        return self._log_density(unsquashed, noise, log_std) - self._log_half_range().sum()

    def _normal(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean, and a log standard deviation that lies between -5 and 1 and starts near 0."""
        mean, raw_spread = outputs.chunk(2, dim=1)
        return mean, 6 * (raw_spread + 1.5).sigmoid() - 5

    def _log_density(self, unsquashed: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
        # This is -log(1 - tanh(u)**2) in a stable form, less the log(4) that the constant holds.
        tanh_correction = 2 * (unsquashed + nn.functional.softplus(-2 * unsquashed))
        constant = self.width * math.log(4 * math.sqrt(2 * math.pi))
        return (tanh_correction - 0.5 * noise.square() - log_std).sum(dim=1) - constant


class GaussianActor(_BoxActor):
    """A diagonal normal distribution. The outputs are its means, and ``log_std`` is the same in every state."""

    def __init__(self, sizes: Sequence[int], activation: Activation, space: gymnasium.spaces.Box) -> None:
        super().__init__(sizes, activation, space, outputs_per_dimension=1)
        self.log_std = nn.Parameter(torch.full((self.width,), -0.5))

    def choose(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        """Return samples made from ``noise`` or, with none, the means."""
        return outputs if noise is None else outputs + self.log_std.exp() * noise

    def log_prob(self, outputs: Tensor, choices: Tensor) -> Tensor:
        """Return the log-density of each row's choice."""
        squares = ((choices - outputs) * torch.exp(-self.log_std)).square()
        return -0.5 * squares.sum(dim=1) - (self.log_std.sum() + self.width * 0.5 * math.log(2 * math.pi))

    def entropy(self, outputs: Tensor) -> Tensor:
        """Return the entropy, which is one number for all rows."""
        return self.log_std.sum() + self.width * 0.5 * math.log(2 * math.pi * math.e)

    def distribution(self, outputs: Tensor) -> Tensor:
        """Return the means beside the log standard deviations: all that ``kl`` needs of the policy as it is now."""
        return torch.cat([outputs, self.log_std.expand_as(outputs)], dim=1)

    def kl(self, outputs: Tensor, distributions: Tensor) -> Tensor:
        """Return ``KL(present || earlier)`` for each row, where ``distributions`` are the earlier policy's."""
        old_mean, old_log_std = distributions.chunk(2, dim=1)
        log_std_ratio = self.log_std - old_log_std
        variance_ratio = (2 * log_std_ratio).exp()
        squared_shift = ((outputs - old_mean) / old_log_std.exp()).square()
        return (0.5 * (variance_ratio + squared_shift - 1) - log_std_ratio).sum(dim=1)

    def action_log_prob(self, outputs: Tensor, actions: Array) -> Tensor:
        """Return the log-likelihood of clipped actions: a density within the bounds, and a probability on them."""
        z = (self._to_choices(actions) - outputs) / self.log_std.exp()
        log_half_range = torch.from_numpy(self._log_half_range().ravel())
        log_density = -0.5 * (z.square() + math.log(2 * math.pi)) - self.log_std - log_half_range
        at_low = torch.from_numpy((actions <= self._space.low).reshape(len(actions), -1))
        at_high = torch.from_numpy((actions >= self._space.high).reshape(len(actions), -1))
        log_lower_tail = torch.special.log_ndtr(z)
        log_upper_tail = torch.special.log_ndtr(-z)
        return torch.where(at_low, log_lower_tail, torch.where(at_high, log_upper_tail, log_density)).sum(dim=1)


class CategoricalActor(nn.Module):
    """A softmax over the actions of a Discrete space. The outputs are its logits, and ``width`` counts the actions.

    If it is ``evidential`` its body gives the log of the evidence for each action, and its chances are the mean of the
    Dirichlet distribution whose concentrations are 1 plus that evidence.

    Args:
        sizes: The widths of the input and of the hidden layers.
        activation: The activation of the hidden layers.
        space: The action space.
        mask: The columns of an observation that say which actions are allowed, if it has any.
    """

    evidential = False

    def __init__(
        self, sizes: Sequence[int], activation: Activation, space: gymnasium.spaces.Discrete[Any], mask: slice | None
    ) -> None:
        super().__init__()
        self.width = int(space.n)
        self.body = mlp([*sizes, self.width], activation)
        self._first_action = int(space.start)
        self._mask = mask

    def forward(self, observations: Tensor) -> Tensor:
        """Return the logits."""
        return self.finish(self.body(observations), observations)

    def finish(self, logits: Tensor, observations: Tensor) -> Tensor:
        """Do what ``forward`` does after the body: turn evidence into logits, and rule out the masked actions."""
        if self.evidential:
            logits = nn.functional.softplus(logits)
        if self._mask is not None:
            logits = logits.masked_fill(observations[:, self._mask] == 0, _MASKED_LOGIT)
        return logits

    def choose(self, outputs: Tensor, noise: Tensor | None) -> Tensor:
        """Return samples made from ``noise`` by the Gumbel-max trick or, with none, the likeliest choices."""
        if noise is None:
            return outputs.argmax(dim=1)
        log_uniform = torch.special.log_ndtr(noise)
        return (outputs - torch.log(-log_uniform)).argmax(dim=1)

    def log_prob(self, outputs: Tensor, choices: Tensor) -> Tensor:
        """Return the log-probability of each row's choice."""
        return outputs.log_softmax(dim=1).gather(1, choices[:, None])[:, 0]

    def entropy(self, outputs: Tensor) -> Tensor:
        """Return the mean entropy of the rows."""
        log_probs = outputs.log_softmax(dim=1)
        return -(log_probs.exp() * log_probs).sum(dim=1).mean()

    def distribution(self, outputs: Tensor) -> Tensor:
        """Return the log-probabilities of all actions: all that ``kl`` needs of the policy as it is now."""
        return outputs.log_softmax(dim=1)

    def kl(self, outputs: Tensor, distributions: Tensor) -> Tensor:
        """Return ``KL(present || earlier)`` for each row, where ``distributions`` are the earlier policy's."""
        log_probs = outputs.log_softmax(dim=1)
        return (log_probs.exp() * (log_probs - distributions)).sum(dim=1)

    def to_actions(self, choices: Array) -> Array:
        """Shift choices, which count from 0, to where the space starts."""
        return choices + self._first_action

    def action_log_prob(self, outputs: Tensor, actions: Array) -> Tensor:
        """Return the log-probabilities of actions as the environment gets them."""
        return self.log_prob(outputs, torch.from_numpy(actions.astype(np.int64) - self._first_action))


Actor = GaussianActor | CategoricalActor


def make_actor(
    sizes: Sequence[int],
    activation: Activation,
    space: gymnasium.Space[Any],
    mask: slice | None,
    concepts: Sequence[str] = (),
    evidential: bool = False,
) -> Actor:
    """Build the Gaussian or the categorical actor, whichever suits an action space.

    Args:
        sizes: The widths of the input and of the hidden layers.
        activation: The activation of the hidden layers.
        space: The action space.
        mask: The columns of an observation that say which Discrete actions are allowed, if it has any.
        concepts: The names of a bottleneck's units. They follow the hidden layers, and one more layer follows them.
        evidential: Whether a categorical actor's body gives evidence in place of logits.
    """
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
        encoder = mlp([*sizes, len(concepts)], activation)
        actor.body = encoder + head
    return actor
