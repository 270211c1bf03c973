"""``dp-bc``."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from safegym.agents.cloning.base import Cloning, CloningConfig, Steps, losses
from safegym.agents.parts.fixed_scale import random_rows, scale_of
from safegym.agents.parts.privacy_claim import claim
from safegym.privacy.accounting import sgd_epsilon, sgd_noise
from safegym.privacy.noise import Noise
from safegym.rollout.learner import Job


@dataclass(frozen=True)
class PrivateOptions:
    epsilon: Annotated[float, Field(gt=0, le=1000)] = 8.0
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    seeded_noise: bool = False
    """Takes the noise from the run's seed, for tests. The run then has no guarantee."""


@dataclass(frozen=True)
class DPConfig(PrivateOptions, CloningConfig):
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 1e-2
    episodes_per_update: Annotated[int, Field(ge=1, le=65_536)] = 128
    """On average: each is drawn by its own chance."""
    steps_per_episode: Annotated[int, Field(ge=1, le=4096)] = 32
    """Drawn from each of those."""
    clip: Annotated[float, Field(gt=0)] = 0.3
    """The most that an episode's gradient may measure."""


def clipped_sum(actor: Any, inputs: Tensor, targets: Tensor, clip: float) -> list[Tensor]:
    """For each of the body's parameters, the sum over episodes of their gradients, each cut to the norm ``clip``.

    ``inputs`` have the axes ``[episode, step, feature]``. A linear layer's gradient is the product of what goes in and
    what comes back, so one backward pass serves all episodes.
    """
    seen: list[tuple[Tensor, Tensor]] = []

    def note(_: nn.Module, given: tuple[Tensor], output: Tensor) -> Tensor:
        seen.append((given[0].detach(), output))
        return output.clone()  # The activation works in place.

    hooks = [layer.register_forward_hook(note) for layer in actor.body if isinstance(layer, nn.Linear)]
    outputs = actor(inputs.flatten(0, 1))
    for hook in hooks:
        hook.remove()
    loss = losses(outputs, targets.flatten(0, 1)).sum() / inputs.shape[1]
    each = []
    for (given, _), back in zip(seen, torch.autograd.grad(loss, [output for _, output in seen]), strict=True):
        given, back = (one.unflatten(0, inputs.shape[:2]) for one in (given, back))
        each += [torch.bmm(back.mT, given), back.sum(dim=1)]
    norms = torch.stack([one.flatten(1).norm(dim=1) for one in each]).norm(dim=0)
    factors = clip / norms.clamp(min=clip)
    return [torch.tensordot(factors, one, dims=1) for one in each]


class DPBC(Cloning):
    """DP-SGD (Abadi et al., 2016), with a whole episode as the unit. The number of episodes is taken as public.

    Observations are scaled by what random play meets, and no loss is logged: either would tell of the episodes.
    """

    Config, default_steps, private = DPConfig, 400, True

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        config, count = self.config, len(self.shown)
        self.actor, self.optimiser = self.new_actor(job.seed)
        self.scale = scale_of(random_rows(job.spec, job.seed), self.observation_space)
        self._data = Steps(self.shown, self.scale, self.action_space)
        self._chance = min(config.episodes_per_update / count, 1.0)
        self.multiplier = sgd_noise(config.epsilon, self._chance, self.total_steps, config.delta)
        spent = sgd_epsilon(self._chance, self.multiplier, self.total_steps, config.delta)
        facts, self.caveats = claim(config, spent, "each logged episode", count)
        self.facts |= facts | {"noise_multiplier": self.multiplier}

    def gradient(self, noise: Noise) -> Tensor:
        """All that one update releases. Which episodes were drawn is as secret as the noise."""
        config, data = self.config, self._data
        drawn = np.flatnonzero(noise.uniform(len(data.lengths)) < self._chance)
        places = noise.uniform(len(drawn), config.steps_per_episode) * data.lengths[drawn, None]
        rows = torch.from_numpy(data.starts[drawn, None] + places.astype(np.int64))
        total = torch.from_numpy(noise.normal(len(self.optimiser.weights)) * (self.multiplier * config.clip)).float()
        if len(drawn):
            total += nn.utils.parameters_to_vector(
                clipped_sum(self.actor, data.inputs[rows], data.targets[rows], config.clip)
            )
        return total / (self._chance * len(data.lengths))  # Not by the number drawn, which would give that away.

    def update(self, rng: np.random.Generator) -> None:
        noise = Noise([self.job.seed, self.steps] if self.config.seeded_noise else None)
        self.optimiser.apply(self.gradient(noise), self.rate)
