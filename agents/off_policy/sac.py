"""``sac-lag``: soft actor-critic (Haarnoja et al., 2018) under limits."""

import copy
import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import gymnasium
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from safegym.agents.off_policy.replay import ReplayBatch, ReplayBuffer
from safegym.agents.parts import needs, scaling
from safegym.agents.parts.constraints import PriceOptions
from safegym.agents.parts.device import find_device
from safegym.agents.parts.learner import EpisodeLearner, with_defaults
from safegym.agents.parts.networks import ACTOR_GAIN, SquashedActor
from safegym.agents.parts.policy import NetworkPolicy, snapshot_of
from safegym.agents.parts.state import Checkpointed
from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.options import Dependencies, added, configure
from safegym.core.policy import Snapshot
from safegym.core.types import Array
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import Activation, Ensemble, initialise, torch_threads
from safegym.rollout.learner import Job

_MAX_GRAD_NORM = 10.0
_LEAST_UPDATES_PER_DECISION = 1 / 64

_FIRST_TEMPERATURE = 0.01
_LOG_TEMPERATURE_STEP = 3e-3  # The most that one update moves it.
_LEAST_LOG_TEMPERATURE = -20.0
_MOST_LOG_TEMPERATURE = 2.0


class RunSize(NamedTuple):
    """The default size of an off-policy training."""

    num_envs: int
    steps: int
    updates: int  #: The gradient updates of the whole run, from which ``updates_per_decision`` follows.


@dataclass(frozen=True)
class SACConfig(PriceOptions):
    """The options of ``sac-lag``. Those left at ``None`` depend on the environment, as their docstrings say."""

    #: The first is for an environment that steps in compiled batches, and the second for any other.
    batched_size: ClassVar[RunSize] = RunSize(num_envs=64, steps=6_000_000, updates=30_000)
    single_size: ClassVar[RunSize] = RunSize(num_envs=8, steps=300_000, updates=75_000)

    kp: Annotated[float, Field(ge=0)] = 0.4
    """The proportional gain of the multipliers' PID controller."""
    ki: Annotated[float, Field(ge=0)] = 4.0
    """Its integral gain, per whole run."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the training, at its start, in which the multipliers are not updated."""
    num_envs: Annotated[int, Field(ge=1, le=65_536)] | None = None
    """The number of environments that run side by side. The default is in the ``RunSize`` above."""
    rollout_steps: Annotated[int, Field(ge=1, le=10_000)] = 32
    """The number of decisions in each environment between rounds of updates."""
    action_repeat: Annotated[int, Field(ge=1, le=1000)] | None = None
    """The steps for which a decision is held in training: 1, or twice the environment's trait if that is above 1."""
    updates_per_decision: Annotated[float, Field(gt=0, le=100)] | None = None
    """The gradient updates for each decision. By default it gives the ``RunSize`` its updates, within 1/64 and 1."""
    minibatch_size: Annotated[int, Field(ge=2, le=65_536)] = 256
    """The number of transitions in one update."""
    buffer_size: Annotated[int, Field(ge=100)] = 200_000
    """The number of transitions that the replay buffer keeps."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 2e-3
    """Adam's learning rate at the start. It falls linearly to a tenth."""
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    """The widths of the hidden layers, in the actor and in each critic."""
    activation: Activation = "relu"
    """The activation of the hidden layers."""
    gamma: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The discount for a step: 0.99, or 0.995 where the environment's trait ``action_repeat`` is above 1."""
    tau: Annotated[float, Field(gt=0, le=1)] = 0.02
    """The share by which the target critics move towards the critics in each update."""
    target_entropy: Annotated[float, Field(lt=math.log(2))] = -1.0
    """The entropy to keep in each dimension of an action, in units where its bounds are ±1."""
    intervention_price: Annotated[float, Field(ge=0)] = 8.0
    """What a shield's intervention takes off the reward, in units of a typical step's reward."""
    intervention_ramp: Annotated[float, Field(ge=0, le=1)] = added(0.5, earlier=0.0)
    """The share of the training over which that price rises from 0."""
    device: str = "cpu"
    """Where the networks are trained: ``cpu``, ``cuda`` or ``cuda:N``."""
    threads: Annotated[int, Field(ge=1, le=256)] = 1
    """The number of torch's threads."""

    dependencies: ClassVar[Dependencies] = (
        needs.SHIELD,
        needs.INTERVENTION_PRICE,
        needs.HIDDEN_LAYER,
    )

    def default_size(self, job: Job) -> RunSize:
        """Return the default size of a training in the job's environment."""
        return self.batched_size if job.spec.is_batched else self.single_size

    def filled(self, job: Job) -> Self:
        """Return a copy with the defaults for a job."""
        size = self.default_size(job)
        defaults: dict[str, Any] = {"num_envs": size.num_envs, "action_repeat": job.spec.action_repeat, "gamma": 0.99}
        if job.spec.action_repeat > 1:  # A critic needs actions held for longer than an actor does, to tell them apart.
            defaults |= {"action_repeat": 2 * job.spec.action_repeat, "gamma": 0.995}
        action_repeat = self.action_repeat or defaults["action_repeat"]
        update_ratio = size.updates * action_repeat / (job.steps or size.steps)
        defaults["updates_per_decision"] = min(max(update_ratio, _LEAST_UPDATES_PER_DECISION), 1.0)
        return with_defaults(self, defaults)


class _Collected(NamedTuple):
    """One decision in every slot or, once stacked, a whole rollout of them."""

    observations: Array
    choices: Array
    signals: Array
    next_observations: Array
    terminated: Array
    intervened: Array


class _UpdateState(Checkpointed):
    """What the updates change beside the optimisers' weights."""

    checkpointed = ("log_temperature", "targets", "owed")

    def __init__(self, target_weights: Array) -> None:
        self.log_temperature = math.log(_FIRST_TEMPERATURE)
        self.targets = target_weights  # The weights of the target critics.
        self.owed = 0.0  # The fraction of an update that is carried over to the next rollout.


class SACLagrangian(EpisodeLearner):
    """Soft actor-critic whose actor maximises ``Q_reward - multipliers @ Q_costs + temperature * entropy``.

    The multipliers are under PID control, and the temperature holds the entropy at its target. Each of two critics has
    a head for the reward and one for each limit. For the reward the lower of the two counts. For a cost their mean
    does, since the controller, and not a bias, keeps the limits.
    """

    Config: type[SACConfig] = SACConfig
    constrained = True
    load = staticmethod(NetworkPolicy)

    def __init__(self, job: Job, **options: Any) -> None:
        config: Any = configure(self.Config, options, "agent").filled(job)
        self.device = find_device(config.device)
        self.open_episodes(job, config.num_envs, config.action_repeat)
        space = self.action_space
        if not (isinstance(space, gymnasium.spaces.Box) and space.is_bounded() and space.dtype.kind == "f"):
            raise InputError(f"this agent needs a bounded Box of floats, not {spaces.describe(space)}: train ppo-lag")
        self.plan_training(config, config.default_size(job).steps)
        self.features = gymnasium.spaces.flatdim(self.observation_space)
        num_signals = self.episodes.num_signals

        self.generator = torch.Generator().manual_seed(job.seed)
        with torch_threads(config.threads):
            self.actor = SquashedActor([self.features, *config.hidden], config.activation, space)
            initialise(self.actor.body, ACTOR_GAIN, self.generator)
            critic_sizes = [self.features + self.actor.width, *config.hidden, num_signals]
            self._critics = Ensemble(2, critic_sizes, config.activation, self.generator)
        self._actor_optimiser = FlatAdam([self.actor.to(self.device)])
        self._critic_optimiser = FlatAdam([self._critics.to(self.device)])

        # The target critics' parameters become views of one vector, so that one operation updates them all.
        self._target_critics = copy.deepcopy(self._critics).requires_grad_(False)
        self._target_weights = self._critic_optimiser.weights.clone()
        torch.nn.utils.vector_to_parameters(self._target_weights, self._target_critics.parameters())
        self._state = _UpdateState(self._target_weights.cpu().numpy())

        self.replay = ReplayBuffer(config.buffer_size, self.features, self.actor.width, num_signals)
        self.observation_scale = scaling.ObservationScale(self.features)
        self.return_scale = scaling.ReturnScale(config.num_envs, num_signals)
        self._gamma = config.gamma**config.action_repeat

    def play(self) -> int:
        """Add a rollout to the replay buffer, and return the number of its decisions."""
        steps: list[_Collected] = []
        with torch_threads(self.config.threads), torch.no_grad():
            while len(steps) < self.config.rollout_steps and self.steps_left:
                steps.append(self._take_step())
        rollout = _Collected(*(np.array(column) for column in zip(*steps, strict=True)))

        # The buffer holds raw values, which each update scales by the statistics of its own time.
        signals = rollout.signals
        self.return_scale.apply(signals, rollout.terminated, self._gamma)
        signals[..., 0] -= self.intervention_price * (1 - self._gamma) * self.return_scale.sizes[0] * rollout.intervened
        decisions = rollout.terminated.size
        fields = (rollout.observations, rollout.choices, signals, rollout.next_observations, ~rollout.terminated)
        self.replay.add(*(field.reshape(decisions, -1) for field in fields))
        self.observation_scale.refresh()
        return decisions

    def _take_step(self) -> _Collected:
        observations = spaces.flatten(self.observation_space, self.episodes.observations).copy()
        outputs = self.actor(self.tensor(self.observation_scale.standardise(observations)))
        choices = self.actor.choose(outputs, self.noise(len(observations))).cpu().numpy()
        step = self.episodes.step(self.actor.to_actions(choices), self.steps_left)
        next_observations = spaces.flatten(self.observation_space, step.observations).copy()
        return _Collected(observations, choices, step.signals, next_observations, step.terminated, step.intervened)

    def learn(self, played: int) -> dict[str, float]:
        """Make the updates that ``played`` new decisions are due. The figures returned are the last update's."""
        state = self._state
        updates, state.owed = divmod(state.owed + played * self.config.updates_per_decision, 1)
        self._observation_mean = self.tensor(self.observation_scale.mean)
        self._observation_factor = self.tensor(self.observation_scale.scale)
        self._signal_sizes = self.tensor(self.return_scale.sizes)
        self._multipliers = self.tensor(self.constraints.prices)
        self._target_weights.copy_(torch.from_numpy(state.targets))  # They differ only after a resume.

        value_loss = math.nan
        entropy = math.nan
        with torch_threads(self.config.threads):
            row = self.before_updates(played)
            for _ in range(int(updates)):
                value_loss, entropy = self._update(self.minibatch())
        state.targets = self._target_weights.cpu().numpy()
        self._require_finite(self._actor_optimiser, self._critic_optimiser)
        return {"value_loss": value_loss, "entropy": entropy, "temperature": math.exp(state.log_temperature), **row}

    def before_updates(self, decisions: int) -> dict[str, float]:
        """Do a subclass's work after so many new decisions, and return further columns of ``progress.csv``."""
        return {}

    def minibatch(self) -> ReplayBatch:
        """Draw the transitions of one update."""
        return self.replay.sample(self.config.minibatch_size, self.rng, self.device)

    def _update(self, batch: ReplayBatch) -> tuple[float, float]:
        """Update the critics, the actor, the targets and the temperature. Return the value loss and the entropy."""
        learning_rate = self.config.learning_rate * (0.1 + 0.9 * self.remaining)
        temperature = math.exp(self._state.log_temperature)
        observations = self.standardised(batch.observations)
        next_observations = self.standardised(batch.next_observations)
        # One pass of the actor at the next states serves both the critics' targets and its own loss.
        next_choices, log_probs = self.actor.sample(self.actor(next_observations), self.noise(len(observations)))
        next_inputs = torch.cat([next_observations, next_choices], dim=1)

        with torch.no_grad():
            next_values = _combine_critics(self._target_critics(next_inputs))
            next_values[:, 0] -= temperature * log_probs
            targets = batch.signals / self._signal_sizes + self._gamma * batch.not_terminated * next_values
            targets[:, 1:].clamp_(min=0.0)  # No cost is negative.
        values = self._critics(torch.cat([observations, batch.choices], dim=1))
        value_loss = (values - targets).square().mean()
        value_loss.backward()
        self._critic_optimiser.step(learning_rate, _MAX_GRAD_NORM)

        q_values = _combine_critics(self._critics(next_inputs))
        lagrangian = (q_values[:, 0] - q_values[:, 1:] @ self._multipliers) / (1 + self._multipliers.sum())
        actor_loss = (temperature * log_probs - lagrangian).mean()
        actor_loss.backward(inputs=list(self.actor.parameters()))
        self._actor_optimiser.step(learning_rate, _MAX_GRAD_NORM)

        self._target_weights.lerp_(self._critic_optimiser.weights, self.config.tau)
        entropy = -log_probs.mean().item() / self.actor.width
        self._update_temperature(entropy)
        return value_loss.item(), entropy

    def _update_temperature(self, entropy: float) -> None:
        shortfall = min(max(self.config.target_entropy - entropy, -1.0), 1.0)
        log_temperature = self._state.log_temperature + _LOG_TEMPERATURE_STEP * shortfall
        self._state.log_temperature = min(max(log_temperature, _LEAST_LOG_TEMPERATURE), _MOST_LOG_TEMPERATURE)

    def standardised(self, observations: Tensor) -> Tensor:
        """Return observations from the buffer as the networks take them."""
        return ((observations - self._observation_mean) * self._observation_factor).clamp_(-scaling.CLIP, scaling.CLIP)

    def noise(self, rows: int) -> Tensor:
        """Draw the standard normal noise for so many actions."""
        return self.tensor(self.rng.standard_normal((rows, self.actor.width), np.float32))

    def tensor(self, array: Array) -> Tensor:
        """Return an array as float32 on the networks' device."""
        return torch.from_numpy(array).to(self.device, torch.float32)

    def snapshot(self) -> Snapshot:
        """Return the present policy as data."""
        return snapshot_of(self.actor, self.observation_scale, self.observation_space, self.action_space, self.config)

    def parts(self) -> dict[str, Any]:
        """Return, by key, what a checkpoint holds."""
        return super().parts() | {
            "actor": self._actor_optimiser,
            "critics": self._critic_optimiser,
            "slow": self._state,
            "replay": self.replay,
            "observations": self.observation_scale,
            "returns": self.return_scale,
        }


def _combine_critics(values: Tensor) -> Tensor:
    """Reduce ``[critic, row, signal]`` to ``[row, signal]``: the lower value of the reward, and the mean of a cost."""
    reward_values = torch.minimum(values[0, :, :1], values[1, :, :1])
    cost_values = values[:, :, 1:].mean(dim=0)
    return torch.cat([reward_values, cost_values], dim=1)
