"""``dp-bc``: behaviour cloning with differential privacy for each whole episode."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from safegym.agents.cloning.base import Cloning, CloningConfig, CloningData, imitation_losses
from safegym.agents.parts.fixed_scale import fixed_scale, public_observations
from safegym.agents.parts.privacy_claim import privacy_claim
from safegym.privacy.accounting import sgd_epsilon, sgd_noise
from safegym.privacy.noise import Noise
from safegym.rollout.learner import Job


@dataclass(frozen=True)
class PrivateOptions:
    """The options that ``dp-bc`` and ``pate`` share."""

    epsilon: Annotated[float, Field(gt=0, le=1000)] = 8.0
    """The privacy budget of the whole training. A lower one takes more noise."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """The delta of the guarantee. It must be below 1 over the number of episodes."""
    seeded_noise: bool = False
    """Whether to take the noise from the run's seed, for tests. The run then has no guarantee."""


@dataclass(frozen=True)
class DPConfig(PrivateOptions, CloningConfig):
    """The options of ``dp-bc``, beside those of ``CloningConfig`` and ``PrivateOptions``."""

    learning_rate: Annotated[float, Field(gt=0, le=1)] = 1e-2
    """Adam's learning rate at the start. It falls linearly to 0."""
    episodes_per_update: Annotated[int, Field(ge=1, le=65_536)] = 128
    """The expected number of episodes in an update. Each is drawn independently (Poisson sampling)."""
    steps_per_episode: Annotated[int, Field(ge=1, le=4096)] = 32
    """The number of steps that are drawn from each of those episodes."""
    clip: Annotated[float, Field(gt=0)] = 0.3
    """The norm to which each episode's gradient is clipped."""


class DPBC(Cloning):
    """DP-SGD (Abadi et al., 2016), with a whole episode as the unit. The number of episodes is taken as public.

    Observations are scaled by what random play meets, and no loss is logged: either would tell of the episodes.
    """

    Config = DPConfig
    default_steps = 400
    private = True

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        config = self.config
        self.actor, self.optimiser = self.new_actor(job.seed)
        self.scale = fixed_scale(public_observations(job.spec, job.seed), self.observation_space)
        self._data = CloningData(self.train_episodes, self.scale, self.action_space)

        episodes = len(self.train_episodes)
        self._sampling_rate = min(config.episodes_per_update / episodes, 1.0)
        self.noise_multiplier = sgd_noise(config.epsilon, self._sampling_rate, self.total_steps, config.delta)
        epsilon = sgd_epsilon(self._sampling_rate, self.noise_multiplier, self.total_steps, config.delta)
        claim = privacy_claim(
            epsilon, config.delta, unit="each logged episode", units=episodes, seeded_noise=config.seeded_noise
        )
        self.caveats = claim.caveats
        self.facts |= claim.facts | {"noise_multiplier": self.noise_multiplier}

    def gradient(self, noise: Noise) -> Tensor:
        """Return the noisy gradient, which is all that one update releases.

        The episodes are drawn from ``noise`` too, because which of them were drawn must be just as secret.
        """
        config = self.config
        data = self._data
        episodes = np.flatnonzero(noise.uniform(len(data.lengths)) < self._sampling_rate)
        offsets = noise.uniform(len(episodes), config.steps_per_episode) * data.lengths[episodes, None]
        rows = torch.from_numpy(data.starts[episodes, None] + offsets.astype(np.int64))

        deviation = self.noise_multiplier * config.clip
        total = torch.from_numpy(noise.normal(len(self.optimiser.weights)) * deviation).float()
        if len(episodes):
            gradients = clipped_sum(self.actor, data.inputs[rows], data.targets[rows], config.clip)
            total += nn.utils.parameters_to_vector(gradients)
        expected_episodes = self._sampling_rate * len(data.lengths)  # Dividing by the real number would give it away.
        return total / expected_episodes

    def update(self, rng: np.random.Generator) -> None:
        """Take one step of Adam on a noisy gradient. It does not use ``rng``, which follows from the public seed."""
        noise = Noise([self.job.seed, self.steps] if self.config.seeded_noise else None)
        self.optimiser.apply(self.gradient(noise), self.learning_rate)


def clipped_sum(actor: Any, inputs: Tensor, targets: Tensor, clip: float) -> list[Tensor]:
    """Return, for each parameter of the actor's body, the sum of the episodes' gradients, each clipped to ``clip``.

    ``inputs`` have the axes ``[episode, step, feature]``. The gradient of a linear layer's weight is the product of the
    layer's input and the gradient of its output, so one backward pass serves all episodes.
    """
    layer_inputs: list[Tensor] = []
    layer_outputs: list[Tensor] = []

    def record(_: nn.Module, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        layer_inputs.append(arguments[0].detach())
        layer_outputs.append(output)
        return output.clone()  # The activation works in place.

    hooks = [layer.register_forward_hook(record) for layer in actor.body if isinstance(layer, nn.Linear)]
    outputs = actor(inputs.flatten(0, 1))
    for hook in hooks:
        hook.remove()
    episodes, steps = inputs.shape[:2]
    loss = imitation_losses(outputs, targets.flatten(0, 1)).sum() / steps
    output_gradients = torch.autograd.grad(loss, layer_outputs)

    gradients = []  # Those of each weight and each bias, with a first axis for the episode.
    for flat_input, flat_gradient in zip(layer_inputs, output_gradients, strict=True):
        layer_input = flat_input.unflatten(0, (episodes, steps))
        output_gradient = flat_gradient.unflatten(0, (episodes, steps))
        gradients.append(torch.bmm(output_gradient.mT, layer_input))
        gradients.append(output_gradient.sum(dim=1))
    norms = torch.stack([gradient.flatten(1).norm(dim=1) for gradient in gradients]).norm(dim=0)
    clip_factors = clip / norms.clamp(min=clip)
    return [torch.tensordot(clip_factors, gradient, dims=1) for gradient in gradients]
