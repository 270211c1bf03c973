"""What on-policy learners share: an actor, a critic, rollouts and their advantages."""

import copy
import dataclasses
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor

from safegym.agents.hardening.options import HardeningOptions, hardenings
from safegym.agents.on_policy.config import OnPolicyConfig
from safegym.agents.parts import scaling
from safegym.agents.parts.advantages import advantages
from safegym.agents.parts.device import find_device
from safegym.agents.parts.episodes import Transition
from safegym.agents.parts.horizon import Horizon
from safegym.agents.parts.learner import EpisodeLearner
from safegym.agents.parts.networks import GaussianActor, make_actor
from safegym.agents.parts.policy import NetworkPolicy, snapshot_of
from safegym.agents.parts.popart import PopArt
from safegym.agents.parts.potential import Potential
from safegym.agents.parts.samples import Samples
from safegym.agents.parts.stall import Stall
from safegym.core import spaces
from safegym.core.errors import InputError, RunError
from safegym.core.options import configure
from safegym.core.policy import Snapshot
from safegym.core.types import Array
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import initialise, mlp, torch_threads
from safegym.rollout.learner import Job

MAX_ROLLOUT_NUMBERS = 2**29  # 2 GB of observations.


class ActorStep(NamedTuple):
    """What the actor did in each slot."""

    observations: Any
    standardised: Tensor  #: Those, as the networks take them.
    outputs: Tensor
    choices: Tensor
    actions: Array


class OnPolicy(EpisodeLearner):
    """The base of ``ppo``, ``cpo`` and their kin. A subclass writes ``improve``.

    Attributes:
        Config: The dataclass of its options.
        constrained: Whether it works under the job's limits. It then has ``constraints``.
        actor: From observations to ``outputs``. It has ``log_prob(outputs, choices)``, ``entropy(outputs)``
            and ``kl(outputs, distributions)``.
        critic: From observations to the value of each of a sample's ``signals``.
        rng: The only source of randomness that a resume repeats.
    """

    Config: type[OnPolicyConfig] = OnPolicyConfig
    load = staticmethod(NetworkPolicy)

    def __init__(self, job: Job, **options: Any) -> None:
        given = configure(self.Config, options, "agent")
        config: Any = given.filled(job.spec, masked=False)
        self._device = find_device(config.device)
        hardening = given if isinstance(given, HardeningOptions) else HardeningOptions()
        mixed = dataclasses.replace(job.spec, mixture=tuple(hardening.variants))
        self.open(dataclasses.replace(job, spec=mixed), config.num_envs, config.action_repeat)
        self.job = job
        mask = spaces.mask_slice(self.observation_space, self.action_space)
        config = given.filled(job.spec, masked=mask is not None)
        self.begin(config, given.default_steps(job.spec, masked=mask is not None))
        features, self._heads = gymnasium.spaces.flatdim(self.observation_space), self.episodes.signals
        if config.num_envs * config.rollout_steps * features > MAX_ROLLOUT_NUMBERS:
            raise InputError("one rollout's observations would pass 2 GB: lower num_envs or rollout_steps")
        self._observations = np.empty((config.rollout_steps + 1, config.num_envs, features), np.float32)
        one_hot = isinstance(self.observation_space, gymnasium.spaces.Discrete)  # A scale would blow up rare states.
        self._observation_scale = scaling.ObservationScale(features, raw=mask is not None or one_hot)
        self._return_scale = scaling.ReturnScale(config.num_envs, self._heads)
        self._potential = None if config.potential is None else Potential(config.potential, self.observation_space)
        self._horizon, self._stall = Horizon(config.horizon_shrink), Stall(config.patience)
        self._concepts = hardening.concepts
        self.actor = make_actor(
            [features, *config.hidden], config.activation, self.action_space, mask, self._concepts, hardening.evidential
        )
        self.critic = mlp([features, *config.hidden, self._heads], config.activation)
        with torch_threads(config.threads):
            generator = torch.Generator().manual_seed(job.seed)
            initialise(self.actor.body, 0.01, generator)
            initialise(self.critic, 0.1, generator)
        self._set_noise()
        self._range = PopArt(self._heads)
        if config.rescale_values:
            self.critic.append(self._range)
        self._optimiser = FlatAdam([self.actor.to(self._device), self.critic.to(self._device)])
        with torch_threads(config.threads):
            self._hardenings = hardenings(self, self._observation_scale)
        self.keeps_last = bool(self._hardenings or mixed.mixture)  # Plain held-out episodes do not show what it gains.
        self._slots = torch.zeros(0)  # Of the rows of the latest minibatch.
        self._constrain()

    def _constrain(self) -> None:
        with torch.no_grad():
            for hardening in self._hardenings.values():
                hardening.constrain()

    def _set_noise(self) -> None:
        if isinstance(self.actor, GaussianActor):
            self.actor.log_std.detach().fill_(math.log(self.config.first_noise))

    def _start_afresh(self) -> None:
        fresh = copy.deepcopy(self.actor.body).cpu()
        initialise(fresh, 0.01, torch.Generator().manual_seed(int(self.rng.integers(2**53))))
        self.actor.body.load_state_dict(fresh.state_dict())
        self._constrain()
        self._set_noise()

    @abstractmethod
    def improve(self, samples: Samples) -> dict[str, float]:
        """Update the actor and the critic. Returns further columns of ``progress.csv``."""

    def amend(self, decision: ActorStep, result: Transition) -> Transition:
        """What is to be learned from, in place of what happened. The run's own figures stay the real ones."""
        return result

    def _shape(self, decision: ActorStep, result: Transition) -> Transition:
        if self._potential:
            gamma = self._horizon.shorten(self.config.gamma**self.config.action_repeat)
            result.signals[:, 0] += self._potential.shaping(decision.observations, result, gamma)
        return result

    def gains(self, samples: Samples) -> Tensor:
        """The Lagrangian's advantage, ``A_reward - prices @ A_costs``, standardised."""
        gains = samples.advantages[:, 0]
        for at, price in enumerate(self.constraints.prices.tolist() if self.constrained else (), start=1):
            gains = gains - price * samples.advantages[:, at]
        for hardening in self._hardenings.values():
            gains = hardening.weigh(gains)
        return (gains - gains.mean()) / (gains.std(correction=0) + 1e-8)

    def minibatches(self, samples: Samples) -> Iterator[Samples]:
        """``epochs`` passes, each in a new order."""
        count = len(samples.choices)
        for _ in range(self.config.epochs):
            order = self._tensor(self.rng.permutation(count))
            for rows in order.tensor_split(max(1, round(count / self.config.minibatch_size))):
                self._slots = rows % self.config.num_envs
                yield samples.take(rows)

    def descend(self, batch: Samples, loss: Tensor | float = 0.0) -> float:
        """One step of Adam on the critic's error, which it returns, and on the actor's ``loss``."""
        heads = self._heads if self.constrained else 1
        values, targets = self.critic(batch.observations), batch.targets
        if self.config.rescale_values:
            values, targets = values / self._range.spread, targets / self._range.spread
        error = torch.nn.functional.mse_loss(values[:, :heads], targets[:, :heads])
        (error + loss + sum(one.penalty(batch, self._slots) for one in self._hardenings.values())).backward()
        self._optimiser.step(self.config.learning_rate * self.remaining, self.config.max_grad_norm)
        self._constrain()
        return error.item()

    def learn(self, played: Samples) -> dict[str, float]:
        with torch_threads(self.config.threads):
            if self.config.rescale_values:
                self._range.follow(played.targets, self.critic[-2])
            for hardening in self._hardenings.values():
                hardening.prepare(played)
            row = self.improve(played)
            idle = self.constrained and bool((self.constraints.means < self.constraints.aims / 10).all())
            if self._stall.update(1 - self.remaining, self._returns, idle):
                self._start_afresh()
        if isinstance(self.actor, GaussianActor) and self.remaining < 0.5:
            share = len(played.choices) * self.config.action_repeat / self.total_steps
            self.actor.log_std.detach().sub_(2 * share * math.log(self.config.noise_shrink))
        self._observation_scale.refresh()
        if not self._optimiser.is_finite():
            raise RunError(f"training diverged to NaN weights after step {self.steps:,}: lower learning_rate")
        return row

    def play(self) -> Samples:
        with torch_threads(self.config.threads), torch.no_grad():
            return self._collect()

    def _collect(self) -> Samples:
        config, actor, episodes, space = self.config, self.actor, self.episodes, self.observation_space
        slots = config.num_envs
        noise = self._tensor(self.rng.standard_normal((config.rollout_steps, slots, actor.width), np.float32))
        observations = self._observations
        outputs, choices, results, last_observations = [], [], [], []
        for t in range(config.rollout_steps + 1):
            self._observation_scale.apply(spaces.flatten(space, episodes.observations), observations[t])
            if t == config.rollout_steps or not (steps_left := self.steps_left):
                break
            for hardening in self._hardenings.values():
                hardening.disturb(observations[t])
            outputs.append(actor(seen := self._tensor(observations[t])))
            choices.append(actor.choose(outputs[t], noise[t]))
            actions = actor.to_actions(choices[t].cpu().numpy())
            decision = ActorStep(episodes.observations, seen, outputs[t], choices[t], actions)
            happened = episodes.step(actions, steps_left)
            for hardening in self._hardenings.values():
                hardening.watch(happened)
            reached, *result, ended, _ = self._shape(decision, self.amend(decision, happened))
            results.append((*result, ended))
            if ended.any():
                last_observations.append(spaces.flatten(space, reached)[ended])
        signals, intervened, terminated, over = map(np.array, zip(*results, strict=True))
        length, observations, self._returns = t, observations[: t + 1], episodes.tally.returns

        seen = self._tensor(observations).flatten(0, 1)
        values = self._values(seen).reshape(length + 1, slots, self._heads)
        next_values = values[1:].copy()
        if last_observations:  # A time limit is not the end of the world: value what would have come.
            last = np.concatenate(last_observations)
            scaled = np.empty(last.shape, np.float32)
            self._observation_scale.apply(last, scaled)
            next_values[over] = self._values(self._tensor(scaled))
            next_values[terminated] = 0.0
        gamma = config.gamma**config.action_repeat
        signals = self._return_scale.apply(signals, terminated, gamma)
        signals[:, :, 0] -= self.intervention_price * (1 - gamma) * intervened
        self._horizon.update(episodes.tally.steps / self.total_steps, bool(terminated.any()))
        shorter, blend = map(self._horizon.shorten, (gamma, config.gae_lambda))
        signals *= (1 - shorter) / (1 - gamma)  # So that values keep their size.
        gains = advantages(signals, values[:-1], next_values, over, shorter, blend)
        chosen, output = torch.cat(choices), torch.cat(outputs)
        by_signal = (
            self._tensor(one).flatten(0, 1) for one in (signals.astype(np.float32), gains, gains + values[:-1])
        )
        return Samples(
            seen[: length * slots], chosen, actor.log_prob(output, chosen), actor.distribution(output), *by_signal
        )

    def _values(self, observations: Tensor) -> Array:
        return torch.cat([self.critic(rows) for rows in observations.split(2048)]).cpu().numpy()

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def snapshot(self) -> Snapshot:
        return snapshot_of(
            self.actor, self._observation_scale, self.observation_space, self.action_space, self.config, self._concepts
        )

    def parts(self) -> dict[str, Any]:
        own = {"optimiser": self._optimiser, "observations": self._observation_scale, "returns": self._return_scale}
        own |= {
            f"{name}_{piece}": state for name, one in self._hardenings.items() for piece, state in one.parts().items()
        }
        return super().parts() | own | {"horizon": self._horizon, "range": self._range, "stall": self._stall}
