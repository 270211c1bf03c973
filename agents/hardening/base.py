"""Where a hardening can step into an on-policy learner."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from safegym.agents.parts.constraints import Constraints
from safegym.agents.parts.episodes import Transition
from safegym.agents.parts.networks import GaussianActor
from safegym.agents.parts.samples import Samples
from safegym.agents.parts.scaling import ObservationScale
from safegym.core.types import Array
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import initialise, mlp
from safegym.rollout.learner import Job


class HardenedLearner(Protocol):
    """What a hardening reads of the on-policy learner that it is part of."""

    job: Job
    config: Any
    actor: Any
    observation_space: Any
    constrained: bool
    constraints: Constraints
    rng: np.random.Generator
    total_steps: int

    @property
    def remaining(self) -> float:
        """The share of the training that is still to come."""


class Hardening:
    """Each method does nothing until it is overridden. Observations are standardised."""

    needs_real_features = False

    def __init__(self, learner: HardenedLearner, scale: ObservationScale) -> None:
        self.learner, self.scale, self.config, self.actor = learner, scale, learner.config, learner.actor
        self.is_continuous = isinstance(self.actor, GaussianActor)
        self.linears = [layer for layer in self.actor.body if isinstance(layer, nn.Linear)]
        self.device = self.linears[0].weight.device
        self.begin()

    def begin(self) -> None:
        """Build what it needs, or refuse the job."""

    def disturb(self, observations: Array) -> None:
        """Change, in place, what the actor is about to see."""

    def watch(self, result: Transition) -> None:
        """What a decision led to."""

    def prepare(self, samples: Samples) -> None:
        """Before the updates on a rollout."""

    def weigh(self, gains: Tensor) -> Tensor:
        return gains

    def penalty(self, batch: Samples, slots: Tensor) -> Tensor | float:
        """Added to the loss. The batch's ``advantages`` are the gains."""
        return 0.0

    def constrain(self) -> None:
        """After each change of the weights."""

    def parts(self) -> dict[str, Any]:
        return {}

    def ramp(self, start: float, end: float) -> float:
        """From 0 to 1 between those shares of the training."""
        return min(max((1 - self.learner.remaining - start) / (end - start), 0.0), 1.0)

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.asarray(array, np.float32)).to(self.device)

    def normal(self, like: Tensor) -> Tensor:
        return self.tensor(self.learner.rng.standard_normal(like.shape, np.float32))

    def helper(self, inputs: int, outputs: int) -> tuple[nn.Sequential, FlatAdam]:
        """A network of its own."""
        network = mlp([inputs, 64, 64, outputs], "relu")
        initialise(network, 0.01, torch.Generator().manual_seed(self.learner.job.seed + 1))
        return network, FlatAdam([network.to(self.device)])
