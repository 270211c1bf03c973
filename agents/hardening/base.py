"""Where a hardening can step into an on-policy learner."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from safegym.agents.parts.constraints import Constraints
from safegym.agents.parts.episodes import Transition
from safegym.agents.parts.networks import ACTOR_GAIN, GaussianActor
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
    """A set of hooks that ``OnPolicy`` calls. Each does nothing until a subclass overrides it.

    The hooks stand here in the order of their calls. Observations are standardised, except in a ``Transition``.

    Args:
        learner: The learner that it is part of.
        scale: That learner's standardisation of observations.

    Attributes:
        needs_real_features: Whether it works only on observations in a Box of floats, with no mask.
        linears: The actor's linear layers, from the first to the last.
    """

    needs_real_features = False

    def __init__(self, learner: HardenedLearner, scale: ObservationScale) -> None:
        self.learner = learner
        self.scale = scale
        self.config = learner.config
        self.actor = learner.actor
        self.is_continuous = isinstance(self.actor, GaussianActor)
        self.linears = [layer for layer in self.actor.body if isinstance(layer, nn.Linear)]
        self.device = self.linears[0].weight.device
        self.set_up()

    def set_up(self) -> None:
        """Build what it needs, or refuse the job."""

    def perturb(self, observations: Array) -> None:
        """Change, in place, what the actor is about to see."""

    def observe(self, transition: Transition) -> None:
        """Take note of what a decision led to."""

    def before_updates(self, samples: Samples) -> None:
        """Look at a whole rollout, before the learner updates on it."""

    def reweight(self, advantage: Tensor) -> Tensor:
        """Return the Lagrangian's advantage of each sample of the rollout, with weights of its own."""
        return advantage

    def penalty(self, batch: Samples, slots: Tensor) -> Tensor | float:
        """Return a term that is added to the loss.

        Args:
            batch: A minibatch, whose ``advantages`` are the Lagrangian's: one number for each row.
            slots: The slot that each row came from.
        """
        return 0.0

    def project_weights(self) -> None:
        """Bring the actor's weights back into their allowed set, after each change of them."""

    def parts(self) -> dict[str, Any]:
        """Return, by key, what it keeps in a checkpoint."""
        return {}

    # Helpers for subclasses.

    def ramp(self, start: float, end: float) -> float:
        """Return a factor that rises linearly from 0 to 1 between these two shares of the training."""
        progress = 1 - self.learner.remaining
        return min(max((progress - start) / (end - start), 0.0), 1.0)

    def tensor(self, array: Array) -> Tensor:
        """Return an array as float32 on the actor's device."""
        return torch.from_numpy(np.asarray(array, np.float32)).to(self.device)

    def noise_like(self, values: Tensor) -> Tensor:
        """Draw standard normal noise of the same shape, from the learner's generator."""
        return self.tensor(self.learner.rng.standard_normal(values.shape, np.float32))

    def random_rows(self, total: int, count: int) -> Tensor:
        """Draw ``count`` row numbers below ``total``, with replacement."""
        return torch.from_numpy(self.learner.rng.integers(total, size=count)).to(self.device)

    def auxiliary_network(self, inputs: int, outputs: int) -> tuple[nn.Sequential, FlatAdam]:
        """Build a small network of its own, and an optimiser for it."""
        network = mlp([inputs, 64, 64, outputs], "relu")
        initialise(network, ACTOR_GAIN, torch.Generator().manual_seed(self.learner.job.seed + 1))
        return network, FlatAdam([network.to(self.device)])
