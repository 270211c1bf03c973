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


class Lipschitz(Hardening):
    """Clips each layer's singular values to its share of the constant."""

    def constrain(self) -> None:
        slopes = CURVES[self.config.activation].steepest ** (len(self.linears) - 1)
        most = (self.config.lipschitz / slopes) ** (1 / len(self.linears)) * (1 - 1e-5)
        for layer in self.linears:
            left, values, right = torch.linalg.svd(layer.weight, full_matrices=False)
            if values[0] > most:  # A plain factor keeps the signs that monotonicity needs.
                own = (
                    layer.weight * (most / values[0]) if self.config.monotone else left * values.clamp(max=most) @ right
                )
                layer.weight.copy_(own)


class Monotone(Hardening):
    """The named features reach only the first half of each hidden layer, whose units by turns only rise or only fall.

    Every dimension of a Box then rises with them. Discrete actions are taken to be in order: each one's logit rises at
    least as fast as the one before, so the likeliest action never moves down.
    """

    needs_real_features = True

    def begin(self) -> None:
        config, names = self.config, self.learner.job.spec.feature_names()
        if config.activation == "silu" or config.concepts or config.evidential or min(config.hidden, default=2) < 2:
            raise InputError(
                "the option monotone needs relu or tanh, layers of 2 or more, and no concepts or evidential"
            )
        for name in config.monotone.keys() - {*names}:
            raise unknown_name("feature in monotone", name, names)
        self._columns = [names.index(name) for name in config.monotone]
        self._signs = self.tensor(np.array([*config.monotone.values()]))

    def constrain(self) -> None:
        columns: list[int] | slice = self._columns
        signs = self._signs
        for layer in self.linears[:-1]:
            half = layer.out_features // 2
            own = self.tensor((-1) ** np.arange(half))
            allowed = own[:, None] * signs
            layer.weight[:half, columns] = (layer.weight[:half, columns] * allowed).clamp(min=0) * allowed
            layer.weight[half:, columns] = 0
            columns, signs = slice(half), own
        weight = self.linears[-1].weight
        rising = weight[:, columns] * signs
        if self.is_continuous:
            weight[:, columns] = rising.clamp(min=0) * signs
        else:
            weight[:, columns] = (rising.cummax(0).values + rising.flip(0).cummin(0).values.flip(0)) / 2 * signs


class Evidential(Hardening):
    """Teaches the actor to have evidence for what it has seen, and none for observations far from that."""

    needs_real_features = True

    def begin(self) -> None:
        if self.is_continuous:
            raise InputError("the option evidential needs Discrete actions, over which its Dirichlet distribution is")

    def penalty(self, batch: Samples, slots: Tensor) -> Tensor:
        seen = batch.observations
        far = (seen + 3 * self.normal(seen)).clamp(-scaling.CLIP, scaling.CLIP)
        # The log-odds of 1 - vacuity.
        known, unknown = (self.actor.body(torch.cat([seen, far])).logsumexp(dim=1) - math.log(self.actor.width)).chunk(
            2
        )
        return self.config.hardening_weight * nn.functional.softplus(torch.cat([-known, unknown])).mean()


class Concepts(Hardening):
    """Koh et al. (2020). Only the concepts' labels train the layers that predict them, never the reward."""

    def begin(self) -> None:
        self._encoder = self.actor.body[ENCODER].requires_grad_(False)
        self._seen, self._labels = list[Array](), list[Array]()

    def watch(self, result: Transition) -> None:
        """A step's ``info`` describes the observation that comes with it."""
        infos = result.env_steps[-1].infos
        for name in self.config.concepts:
            own = infos.get(name)
            if not (
                isinstance(own, np.ndarray) and own.ndim == 1 and own.dtype.kind in "biuf" and infos[f"_{name}"].all()
            ):
                raise InputError(f"the concept {name!r} must be a number in info on every step")
        self._seen.append(spaces.flatten(self.learner.observation_space, result.observations).copy())
        self._labels.append(np.column_stack([infos[name] for name in self.config.concepts]))

    def prepare(self, samples: Samples) -> None:
        rows = (np.concatenate(self._seen) - self.scale.mean) * self.scale.scale
        self._pairs = self.tensor(rows.clip(-scaling.CLIP, scaling.CLIP)), self.tensor(np.concatenate(self._labels))
        self._seen, self._labels = [], []

    def penalty(self, batch: Samples, slots: Tensor) -> float:
        rows = torch.from_numpy(self.learner.rng.integers(len(self._pairs[0]), size=len(slots))).to(self.device)
        predicted = self._encoder.requires_grad_(True)(self._pairs[0][rows])
        (self.config.hardening_weight * nn.functional.smooth_l1_loss(predicted, self._pairs[1][rows])).backward()
        self._encoder.requires_grad_(False)
        return 0.0
