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

from safegym.agents.hardening.options import HardeningOptions, build_hardenings
from safegym.agents.on_policy.config import OnPolicyConfig
from safegym.agents.parts import scaling
from safegym.agents.parts.advantages import advantages, normalised
from safegym.agents.parts.device import find_device
from safegym.agents.parts.episodes import Transition
from safegym.agents.parts.horizon import Horizon
from safegym.agents.parts.learner import EpisodeLearner, require_rollout_fits
from safegym.agents.parts.networks import ACTOR_GAIN, CRITIC_GAIN, GaussianActor, make_actor
from safegym.agents.parts.policy import NetworkPolicy, snapshot_of
from safegym.agents.parts.popart import PopArt
from safegym.agents.parts.potential import Potential
from safegym.agents.parts.samples import Samples, minibatch_rows
from safegym.agents.parts.stall import Stall
from safegym.core import spaces
from safegym.core.options import configure
from safegym.core.policy import Snapshot
from safegym.core.types import Array
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import initialise, mlp, torch_threads
from safegym.rollout.learner import Job

_VALUE_CHUNK = 2048  # The critic values a rollout in chunks of this many rows.


class ActorStep(NamedTuple):
    """What the actor saw and did at one decision, with a row for each slot."""

    observations: Any  #: The observations as the environment gave them.
    standardised: Tensor  #: The observations as the networks take them.
    outputs: Tensor  #: The means or the logits.
    choices: Tensor  #: The sampled actions in the actor's own units.
    actions: Array  #: The sampled actions as the environment takes them.


class _Trajectories(NamedTuple):
    """A rollout before its advantages are known. The arrays begin with the axes ``[step, slot]``."""

    observations: Array  #: The standardised observations, with one step more than the others.
    outputs: Tensor  #: This and ``choices`` have steps and slots on one axis.
    choices: Tensor
    signals: Array
    intervened: Array
    terminated: Array
    done: Array
    final_observations: list[Array]  #: For each step on which episodes ended, their last observations, unscaled.


class OnPolicy(EpisodeLearner):
    """The base of ``ppo``, ``cpo`` and their kin. A subclass writes ``improve``.

    One iteration calls ``play``, which collects a rollout and estimates its advantages, and then ``learn``, which hands
    those samples to ``improve``. The options in ``hardening/`` step in through the hooks of ``Hardening``.

    Attributes:
        Config: The dataclass of its options.
        constrained: Whether it works under the job's limits. It then has ``constraints``.
        actor: The network from observations to ``outputs``. It has ``log_prob(outputs, choices)``,
            ``entropy(outputs)`` and ``kl(outputs, distributions)``.
        critic: The network from observations to the value of each of a sample's ``signals``.
        rng: The only source of randomness that a resume repeats.
    """

    Config: type[OnPolicyConfig] = OnPolicyConfig
    load = staticmethod(NetworkPolicy)

    def __init__(self, job: Job, **options: Any) -> None:
        given = configure(self.Config, options, "agent")
        hardening = given if isinstance(given, HardeningOptions) else HardeningOptions()

        # Whether actions are masked is known only once the environments exist. Their number does not depend on it.
        config: Any = given.filled(job.spec, masked=False)
        self._device = find_device(config.device)
        spec_with_variants = dataclasses.replace(job.spec, mixture=tuple(hardening.variants))
        self.open_episodes(dataclasses.replace(job, spec=spec_with_variants), config.num_envs, config.action_repeat)
        self.job = job
        mask = spaces.mask_slice(self.observation_space, self.action_space)
        masked = mask is not None
        config = given.filled(job.spec, masked)
        self.plan_training(config, given.default_steps(job.spec, masked))

        features = gymnasium.spaces.flatdim(self.observation_space)
        require_rollout_fits(config.num_envs * config.rollout_steps * features)
        self._observation_buffer = np.empty((config.rollout_steps + 1, config.num_envs, features), np.float32)
        one_hot = isinstance(self.observation_space, gymnasium.spaces.Discrete)  # A scale would blow up rare states.
        self._observation_scale = scaling.ObservationScale(features, raw=masked or one_hot)
        self._return_scale = scaling.ReturnScale(config.num_envs, self.episodes.num_signals)
        self._potential = None if config.potential is None else Potential(config.potential, self.observation_space)
        self._horizon = Horizon(config.horizon_shrink)
        self._stall = Stall(config.patience)
        self._concepts = hardening.concepts
        self._minibatch_slots = torch.zeros(0)  # The slot that each row of the latest minibatch came from.

        with torch_threads(config.threads):
            self._build_networks(features, mask, hardening.evidential)
            self._hardenings = build_hardenings(self, self._observation_scale)
        self._project_weights()
        # Plain held-out episodes do not show what a hardening gains, so they do not choose the policy.
        self.keeps_last = bool(self._hardenings or hardening.variants)

    def _build_networks(self, features: int, mask: slice | None, evidential: bool) -> None:
        config = self.config
        sizes = [features, *config.hidden]
        self.actor = make_actor(sizes, config.activation, self.action_space, mask, self._concepts, evidential)
        self.critic = mlp([*sizes, self.episodes.num_signals], config.activation)
        generator = torch.Generator().manual_seed(self.job.seed)
        initialise(self.actor.body, ACTOR_GAIN, generator)
        initialise(self.critic, CRITIC_GAIN, generator)
        self._reset_noise()
        self._popart = PopArt(self.episodes.num_signals)
        if config.rescale_values:
            self.critic.append(self._popart)
        self._optimiser = FlatAdam([self.actor.to(self._device), self.critic.to(self._device)])

    # What a subclass writes, and what it calls.

    @abstractmethod
    def improve(self, samples: Samples) -> dict[str, float]:
        """Update the actor and the critic on a rollout, and return further columns of ``progress.csv``."""

    def amend(self, decision: ActorStep, result: Transition) -> Transition:
        """Return the transition to learn from, in place of the real ``result``. The run reports the real one."""
        return result

    def gains(self, samples: Samples) -> Tensor:
        """Return the Lagrangian's advantage, ``A_reward - prices @ A_costs``, standardised over the samples."""
        advantage = samples.advantages[:, 0]
        if self.constrained:
            for column, multiplier in enumerate(self.constraints.prices.tolist(), start=1):
                advantage = advantage - multiplier * samples.advantages[:, column]
        for hardening in self._hardenings.values():
            advantage = hardening.reweight(advantage)
        return normalised(advantage)

    def minibatches(self, samples: Samples) -> Iterator[Samples]:
        """Yield the minibatches of ``epochs`` passes over the samples, each pass in a new order."""
        config = self.config
        for rows in minibatch_rows(len(samples.choices), config.minibatch_size, config.epochs, self.rng, self._device):
            self._minibatch_slots = rows % config.num_envs
            yield samples.take(rows)

    def descend(self, batch: Samples, loss: Tensor | float = 0.0) -> float:
        """Take one step of Adam on the actor's ``loss`` and on the critic's value loss, and return the value loss."""
        values = self.critic(batch.observations)
        targets = batch.targets
        if self.config.rescale_values:
            values = values / self._popart.spread
            targets = targets / self._popart.spread
        heads = self.episodes.num_signals if self.constrained else 1  # With no limit, the cost's value is not learned.
        value_loss = torch.nn.functional.mse_loss(values[:, :heads], targets[:, :heads])
        total_loss = value_loss + loss
        penalties = sum(hardening.penalty(batch, self._minibatch_slots) for hardening in self._hardenings.values())
        (total_loss + penalties).backward()
        self._optimiser.step(self.config.learning_rate * self.remaining, self.config.max_grad_norm)
        self._project_weights()
        return value_loss.item()

    # Collecting a rollout.

    def play(self) -> Samples:
        """Collect a rollout with the present policy, and estimate its advantages."""
        with torch_threads(self.config.threads), torch.no_grad():
            trajectories = self._collect_trajectories()
            self._latest_returns = self.episodes.tally.returns
            return self._to_samples(trajectories)

    def _collect_trajectories(self) -> _Trajectories:
        config = self.config
        noise_shape = (config.rollout_steps, config.num_envs, self.actor.width)
        noise = self._tensor(self.rng.standard_normal(noise_shape, np.float32))
        outputs = []
        choices = []
        transitions: list[Transition] = []
        final_observations = []
        self._observe(0)
        for t in range(config.rollout_steps):
            steps_left = self.steps_left
            if not steps_left:
                break
            decision = self._decide(self._observation_buffer[t], noise[t])
            transition = self._take_step(decision, steps_left)
            if transition.done.any():
                next_observations = spaces.flatten(self.observation_space, transition.observations)
                final_observations.append(next_observations[transition.done])
            outputs.append(decision.outputs)
            choices.append(decision.choices)
            transitions.append(transition._replace(observations=None, env_steps=[]))  # Those can be large.
            self._observe(t + 1)
        return _Trajectories(
            observations=self._observation_buffer[: len(transitions) + 1],
            outputs=torch.cat(outputs),
            choices=torch.cat(choices),
            signals=np.array([transition.signals for transition in transitions]),
            intervened=np.array([transition.intervened for transition in transitions]),
            terminated=np.array([transition.terminated for transition in transitions]),
            done=np.array([transition.done for transition in transitions]),
            final_observations=final_observations,
        )

    def _observe(self, t: int) -> None:
        """Write the present observations, standardised, into the buffer as step ``t``."""
        rows = spaces.flatten(self.observation_space, self.episodes.observations)
        self._observation_scale.apply(rows, self._observation_buffer[t])

    def _decide(self, observations: Array, noise: Tensor) -> ActorStep:
        for hardening in self._hardenings.values():
            hardening.perturb(observations)
        standardised = self._tensor(observations)
        outputs = self.actor(standardised)
        choices = self.actor.choose(outputs, noise)
        actions = self.actor.to_actions(choices.cpu().numpy())
        return ActorStep(self.episodes.observations, standardised, outputs, choices, actions)

    def _take_step(self, decision: ActorStep, steps_left: int) -> Transition:
        """Step the environments, and return the transition as it is to be learned from."""
        transition = self.episodes.step(decision.actions, steps_left)
        for hardening in self._hardenings.values():
            hardening.observe(transition)
        transition = self.amend(decision, transition)
        if self._potential:
            gamma = self._horizon.shorten(self.config.gamma**self.config.action_repeat)
            transition.signals[:, 0] += self._potential.shaping(decision.observations, transition, gamma)
        return transition

    def _to_samples(self, rollout: _Trajectories) -> Samples:
        config = self.config
        observations = self._tensor(rollout.observations).flatten(0, 1)
        all_values = self._values(observations).reshape(len(rollout.observations), config.num_envs, -1)
        values = all_values[:-1]
        next_values = self._next_values(rollout, all_values)

        gamma = config.gamma**config.action_repeat
        signals = self._return_scale.apply(rollout.signals, rollout.terminated, gamma)
        # Scaled returns are of size 1, so a typical step's reward is 1 - gamma.
        signals[:, :, 0] -= self.intervention_price * (1 - gamma) * rollout.intervened

        self._horizon.update(self.episodes.tally.steps / self.total_steps, bool(rollout.terminated.any()))
        short_gamma = self._horizon.shorten(gamma)
        gae_lambda = self._horizon.shorten(config.gae_lambda)
        signals *= (1 - short_gamma) / (1 - gamma)  # Values keep their size as the horizon changes.
        estimates = advantages(signals, values, next_values, rollout.done, short_gamma, gae_lambda)
        return Samples(
            observations=observations[: len(rollout.choices)],
            choices=rollout.choices,
            log_probs=self.actor.log_prob(rollout.outputs, rollout.choices),
            distributions=self.actor.distribution(rollout.outputs),
            signals=self._tensor(signals.astype(np.float32)).flatten(0, 1),
            advantages=self._tensor(estimates).flatten(0, 1),
            targets=self._tensor(estimates + values).flatten(0, 1),
        )

    def _next_values(self, rollout: _Trajectories, all_values: Array) -> Array:
        """Return the values after each step. They are 0 after a termination, and bootstrapped after a time limit."""
        next_values = all_values[1:].copy()
        if rollout.final_observations:
            final_observations = self._observation_scale.standardise(np.concatenate(rollout.final_observations))
            next_values[rollout.done] = self._values(self._tensor(final_observations))
            next_values[rollout.terminated] = 0.0
        return next_values

    def _values(self, observations: Tensor) -> Array:
        return torch.cat([self.critic(chunk) for chunk in observations.split(_VALUE_CHUNK)]).cpu().numpy()

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    # Learning from it.

    def learn(self, played: Samples) -> dict[str, float]:
        """Call ``improve``, and keep the scales and the schedules around it up to date."""
        with torch_threads(self.config.threads):
            if self.config.rescale_values:
                self._popart.follow(played.targets, self.critic[-2])
            for hardening in self._hardenings.values():
                hardening.before_updates(played)
            row = self.improve(played)
            if self._stall.update(1 - self.remaining, self._latest_returns, self._is_idle()):
                self._redraw_actor()
        self._shrink_noise(len(played.choices))
        self._observation_scale.refresh()
        self._require_finite(self._optimiser)
        return row

    def _is_idle(self) -> bool:
        """Return whether the policy uses less than a tenth of every allowed cost."""
        return self.constrained and bool((self.constraints.means < self.constraints.aims / 10).all())

    def _redraw_actor(self) -> None:
        body = copy.deepcopy(self.actor.body).cpu()
        initialise(body, ACTOR_GAIN, torch.Generator().manual_seed(int(self.rng.integers(2**53))))
        self.actor.body.load_state_dict(body.state_dict())
        self._project_weights()
        self._reset_noise()

    def _reset_noise(self) -> None:
        if isinstance(self.actor, GaussianActor):
            self.actor.log_std.detach().fill_(math.log(self.config.first_noise))

    def _shrink_noise(self, decisions: int) -> None:
        """Lower the noise by one rollout's part of ``noise_shrink``, which is spread over the last half of the run."""
        if isinstance(self.actor, GaussianActor) and self.remaining < 0.5:
            share_of_run = decisions * self.config.action_repeat / self.total_steps
            self.actor.log_std.detach().sub_(2 * share_of_run * math.log(self.config.noise_shrink))

    def _project_weights(self) -> None:
        with torch.no_grad():
            for hardening in self._hardenings.values():
                hardening.project_weights()

    # Saving.

    def snapshot(self) -> Snapshot:
        """Return the present policy as data."""
        return snapshot_of(
            self.actor, self._observation_scale, self.observation_space, self.action_space, self.config, self._concepts
        )

    def parts(self) -> dict[str, Any]:
        """Return, by key, what a checkpoint holds. A subclass adds objects with ``get_state`` and ``set_state``."""
        parts = super().parts()
        parts |= {"optimiser": self._optimiser, "observations": self._observation_scale, "returns": self._return_scale}
        for option, hardening in self._hardenings.items():
            for key, piece in hardening.parts().items():
                parts[f"{option}_{key}"] = piece
        return parts | {"horizon": self._horizon, "range": self._popart, "stall": self._stall}
