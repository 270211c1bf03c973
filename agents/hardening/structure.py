"""Actors with a property built in: a Lipschitz constant, monotonicity, evidence, or a bottleneck of concepts."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from safegym.agents.hardening.base import Hardening
from safegym.agents.parts import scaling
from safegym.agents.parts.episodes import Transition
from safegym.agents.parts.networks import ENCODER
from safegym.agents.parts.samples import Samples
from safegym.core import spaces
from safegym.core.errors import InputError, unknown_name
from safegym.core.types import Array
from safegym.maths.layers import CURVES

_ROUNDING_ROOM = 1e-5  # Each layer stays this share below its Lipschitz bound.
_FAR_AWAY = 3  # The noise, in standard deviations, that takes an observation to where there should be no evidence.


class Lipschitz(Hardening):
    """The option ``lipschitz``: each linear layer of the actor is held to an equal factor of the constant."""

    def project_weights(self) -> None:
        """Clip each layer's singular values."""
        num_layers = len(self.linears)
        activations_constant = CURVES[self.config.activation].steepest ** (num_layers - 1)
        bound = (self.config.lipschitz / activations_constant) ** (1 / num_layers) * (1 - _ROUNDING_ROOM)
        for layer in self.linears:
            left, singular_values, right = torch.linalg.svd(layer.weight, full_matrices=False)
            if singular_values[0] > bound:
                if self.config.monotone:  # A plain factor keeps the signs that monotonicity needs.
                    layer.weight.copy_(layer.weight * (bound / singular_values[0]))
                else:
                    layer.weight.copy_((left * singular_values.clamp(max=bound)) @ right)


class Monotone(Hardening):
    """The option ``monotone``: the action only rises, or only falls, with each named feature.

    The named features reach only the first half of each hidden layer, whose units by turns only rise or only fall.
    Every dimension of a Box then rises with them. Discrete actions are taken to be in order: each one's logit rises at
    least as fast as the one before, so the likeliest action never moves down.
    """

    needs_real_features = True

    def set_up(self) -> None:
        """Find the columns of the named features, and refuse an actor that cannot be held monotone."""
        config = self.config
        names = self.learner.job.spec.feature_names()
        if config.activation == "silu" or config.concepts or config.evidential or min(config.hidden, default=2) < 2:
            raise InputError(
                "the option monotone needs relu or tanh, layers of 2 or more, and no concepts or evidential"
            )
        for name in config.monotone:
            if name not in names:
                raise unknown_name("feature in monotone", name, names)
        self._columns = [names.index(name) for name in config.monotone]
        self._signs = self.tensor(np.array(list(config.monotone.values())))

    def project_weights(self) -> None:
        """Give each weight on a path from a named feature the sign that it must have, or else set it to 0."""
        # These are the inputs of a layer that depend on the named features, and the direction in which each does.
        columns: list[int] | slice = self._columns
        input_signs = self._signs
        for layer in self.linears[:-1]:
            half = layer.out_features // 2
            unit_signs = self.tensor((-1) ** np.arange(half))
            weight_signs = unit_signs[:, None] * input_signs
            layer.weight[:half, columns] = (layer.weight[:half, columns] * weight_signs).clamp(min=0) * weight_signs
            layer.weight[half:, columns] = 0
            columns = slice(half)
            input_signs = unit_signs

        weight = self.linears[-1].weight
        slopes = weight[:, columns] * input_signs
        if self.is_continuous:
            weight[:, columns] = slopes.clamp(min=0) * input_signs
        else:  # Both envelopes rise from one action to the next, and so does their mean.
            upper_envelope = slopes.cummax(0).values
            lower_envelope = slopes.flip(0).cummin(0).values.flip(0)
            weight[:, columns] = (upper_envelope + lower_envelope) / 2 * input_signs


class Evidential(Hardening):
    """The option ``evidential``: the actor learns to have evidence where it has been, and none far from there."""

    needs_real_features = True

    def set_up(self) -> None:
        """Refuse continuous actions."""
        if self.is_continuous:
            raise InputError("the option evidential needs Discrete actions, over which its Dirichlet distribution is")

    def penalty(self, batch: Samples, slots: Tensor) -> Tensor:
        """Return the logistic loss of telling real observations from noisy ones by the amount of evidence."""
        real = batch.observations
        far = (real + _FAR_AWAY * self.noise_like(real)).clamp(-scaling.CLIP, scaling.CLIP)
        log_evidence = self.actor.body(torch.cat([real, far]))
        log_odds = log_evidence.logsumexp(dim=1) - math.log(self.actor.width)  # These are the odds of 1 - vacuity.
        real_log_odds, far_log_odds = log_odds.chunk(2)
        loss = nn.functional.softplus(torch.cat([-real_log_odds, far_log_odds])).mean()
        return self.config.hardening_weight * loss


class Concepts(Hardening):
    """The option ``concepts``: a concept bottleneck (Koh et al., 2020).

    Only the concepts' labels train the encoder, which is the layers that predict them. The reward never does.
    """

    def set_up(self) -> None:
        """Freeze the encoder against the policy's gradient."""
        self._encoder = self.actor.body[ENCODER].requires_grad_(False)
        self._new_observations: list[Array] = []
        self._new_labels: list[Array] = []

    def observe(self, transition: Transition) -> None:
        """Keep each observation with its labels. A step's ``info`` describes the observation that comes with it."""
        infos = transition.env_steps[-1].infos
        for name in self.config.concepts:
            labels = infos.get(name)
            is_numeric = isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "biuf"
            if not (is_numeric and infos[f"_{name}"].all()):
                raise InputError(f"the concept {name!r} must be a number in info on every step")
        self._new_observations.append(spaces.flatten(self.learner.observation_space, transition.observations).copy())
        self._new_labels.append(np.column_stack([infos[name] for name in self.config.concepts]))

    def before_updates(self, samples: Samples) -> None:
        """Turn the rollout's observations and labels into the encoder's training set."""
        standardised = (np.concatenate(self._new_observations) - self.scale.mean) * self.scale.scale
        self._inputs = self.tensor(standardised.clip(-scaling.CLIP, scaling.CLIP))
        self._labels = self.tensor(np.concatenate(self._new_labels))
        self._new_observations = []
        self._new_labels = []

    def penalty(self, batch: Samples, slots: Tensor) -> float:
        """Leave the gradient of the labels' loss on the encoder, for the learner's next step, and return 0."""
        rows = self.random_rows(len(self._inputs), len(slots))
        self._encoder.requires_grad_(True)
        loss = nn.functional.smooth_l1_loss(self._encoder(self._inputs[rows]), self._labels[rows])
        (self.config.hardening_weight * loss).backward()
        self._encoder.requires_grad_(False)
        return 0.0
