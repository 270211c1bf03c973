"""Training against changes of the observation: adversarial episodes, TRADES and interval bounds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safegym.agents.hardening.base import Hardening
from safegym.agents.parts.advantages import normalised
from safegym.agents.parts.samples import Samples
from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.types import Array

_UNBOUNDED = 1e6  # This stands in for an infinite bound of a standardised feature.

# How the attacker's model of harm is trained after each rollout.
_HARM_UPDATES = 8
_HARM_MINIBATCH = 1024
_HARM_LEARNING_RATE = 2e-3


class _PerturbsObservations(Hardening):
    """What the hardenings share that consider all observations within an L-infinity radius of the real one."""

    needs_real_features = True

    def box(self, observations: Tensor, radius: float) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest values within ``radius`` of the observations, and within their space.

        A feature that never varies is left alone.
        """
        radii = self.tensor(radius * self.scale.moving)
        low, high = spaces.bounds(self.learner.observation_space)
        room_below = (observations - self._standardised_bound(low)).clamp(min=0)
        room_above = (self._standardised_bound(high) - observations).clamp(min=0)
        return observations - room_below.minimum(radii), observations + room_above.minimum(radii)

    def _standardised_bound(self, bound: Array) -> Tensor:
        return self.tensor(np.clip((bound.ravel() - self.scale.mean) * self.scale.scale, -_UNBOUNDED, _UNBOUNDED))

    def gradient_ascent(
        self, loss: Callable[[Tensor], Tensor], start: Tensor, box: tuple[Tensor, Tensor], step_sizes: Sequence[float]
    ) -> Tensor:
        """Return observations in the ``box`` that raise ``loss(outputs)``, by projected signed gradient steps."""
        observations = start
        with torch.enable_grad():
            for step_size in step_sizes:
                outputs = self.actor(observations.requires_grad_())
                (gradient,) = torch.autograd.grad(loss(outputs).sum(), observations)
                observations = (observations.detach() + step_size * gradient.sign()).clamp(*box)
        return observations


class Adversarial(_PerturbsObservations):
    """The option ``adversarial``: some episodes are played under an attacker that changes what the actor sees.

    A model learns from the learner's own advantages which change of the action does harm in each state, and the
    attacker pushes for that change. A limit holds for plain and attacked episodes together.
    """

    def set_up(self) -> None:
        """Build the model of harm, and choose the attacked slots."""
        config = self.config
        self._harm_model, self._optimiser = self.auxiliary_network(len(self.scale.mean), self.actor.width)
        self._seeks_cost = self.learner.constrained if config.adversary is None else config.adversary == "cost"
        if self._seeks_cost and not self.learner.constrained:
            raise InputError("adversary=cost needs a learner that heeds a cost limit, such as ppo-lag")
        # The attacked slots are spread evenly: a slot is one of them if the running count rises there.
        running_count = np.floor(np.arange(config.num_envs + 1) * config.attacked_share)
        self._attacked_slots = np.flatnonzero(np.diff(running_count))
        if not len(self._attacked_slots):
            raise InputError("attacked_share leaves no episode to attack: raise it, or num_envs")

    def perturb(self, observations: Array) -> None:
        """Attack with one signed gradient step."""
        radius = self.config.adversarial * self.ramp(0.02, 0.2)
        if not radius:
            return
        clean = self.tensor(observations[self._attacked_slots])
        harmful_direction = self._harm_model(clean)
        box = self.box(clean, radius)

        def harm(outputs: Tensor) -> Tensor:
            return harmful_direction * (_soft_clip(outputs) if self.is_continuous else outputs.softmax(1))

        # The start is random, or the policy would learn to undo the one change that it always meets.
        start = (clean + 0.5 * radius * self.noise_like(clean)).clamp(*box)
        attacked = self.gradient_ascent(harm, start, box, step_sizes=[1.25 * radius])
        observations[self._attacked_slots] = attacked.cpu().numpy()

    def before_updates(self, samples: Samples) -> None:
        """Regress the harm of each sample on how its action differed from the policy's mean."""
        harm = samples.advantages[:, 1:].sum(dim=1) if self._seeks_cost else -samples.advantages[:, 0]
        harm = normalised(harm)
        if self.is_continuous:
            mean, log_std = samples.distributions.chunk(2, dim=1)
            deviations = (samples.choices - mean) / log_std.exp()
        else:
            deviations = nn.functional.one_hot(samples.choices, self.actor.width) - samples.distributions.exp()
        for _ in range(_HARM_UPDATES):
            rows = self.random_rows(len(harm), min(len(harm), _HARM_MINIBATCH))
            predicted = (self._harm_model(samples.observations[rows]) * deviations[rows]).sum(dim=1)
            (predicted - harm[rows]).square().mean().backward()
            self._optimiser.step(_HARM_LEARNING_RATE, max_norm=1.0)

    def parts(self) -> dict[str, Any]:
        """Return the model of harm."""
        return {"harm": self._optimiser}


class Trades(_PerturbsObservations):
    """The option ``trades`` (Zhang et al., 2019): a penalty on the greatest change of policy that a search finds."""

    def penalty(self, batch: Samples, slots: Tensor) -> Tensor:
        """Return the weighted divergence between the policy at the observations and at the worst ones nearby."""
        clean = batch.observations
        radius = self.config.trades
        outputs = self.actor(clean)
        box = self.box(clean, radius)

        def divergence_from_clean(other_outputs: Tensor) -> Tensor:
            return _divergence(outputs.detach(), other_outputs, self.is_continuous)

        # The search starts from noise, as the divergence has no gradient at the observation itself.
        start = (clean + 0.1 * radius * self.noise_like(clean)).clamp(*box)
        attacked = self.gradient_ascent(divergence_from_clean, start, box, step_sizes=[radius, radius])
        weight = self.config.hardening_weight * self.ramp(0.0, 0.3)
        return weight * _divergence(outputs, self.actor(attacked), self.is_continuous).mean()


class Certified(_PerturbsObservations):
    """The option ``certified``: interval bound propagation (Gowal et al., 2018), over a radius that grows."""

    def set_up(self) -> None:
        """Refuse an actor whose layers are not monotone, through which the bounds would be wrong."""
        if self.config.activation == "silu" or self.config.evidential:
            raise InputError("the option certified needs activation=relu or tanh, and no evidential")

    def penalty(self, batch: Samples, slots: Tensor) -> Tensor:
        """Return a loss on the worst outputs that the interval bounds allow."""
        ramp = self.ramp(0.1, 0.6)
        weight = self.config.hardening_weight * ramp
        low, high = self._last_hidden_bounds(*self.box(batch.observations, self.config.certified * ramp))
        outputs = self.actor(batch.observations)
        last_layer = self.linears[-1]
        centre = last_layer((low + high) / 2)
        hidden_radius = (high - low) / 2
        if self.is_continuous:
            # The worst mean lies towards 0, where the clipped action moves most.
            worst_means = centre - outputs.sign() * (hidden_radius @ last_layer.weight.abs().T)
            return 0.3 * weight * _divergence(outputs, worst_means, is_continuous=True).mean()
        # Each logit is raised by the most that it can gain on the likeliest action's.
        likeliest = outputs.argmax(dim=1)
        weight_differences = (last_layer.weight - last_layer.weight[likeliest, None]).abs()
        worst_logits = centre + (weight_differences @ hidden_radius[..., None])[..., 0]
        return weight * nn.functional.cross_entropy(worst_logits, likeliest)

    def _last_hidden_bounds(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Carry bounds on the observations through all of the actor's layers but the last."""
        for layer in list(self.actor.body)[:-1]:
            if isinstance(layer, nn.Linear):
                centre = layer((low + high) / 2)
                radius = (high - low) / 2 @ layer.weight.abs().T
                low = centre - radius
                high = centre + radius
            else:
                low = layer(low)
                high = layer(high)
        return low, high


def _soft_clip(means: Tensor) -> Tensor:
    """Squeeze means smoothly into ±1, beyond which an action is clipped anyway."""
    return means * (1 + means.square()).rsqrt()


def _divergence(outputs: Tensor, other_outputs: Tensor, is_continuous: bool) -> Tensor:
    """Return each row's KL divergence. Gaussians count as having a spread of 1/2, so the noise gets no gradient."""
    if is_continuous:
        return 2 * (_soft_clip(outputs) - _soft_clip(other_outputs)).square().sum(dim=1)
    return (outputs.softmax(1) * (outputs.log_softmax(1) - other_outputs.log_softmax(1))).sum(dim=1)
