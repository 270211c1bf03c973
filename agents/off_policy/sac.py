"""``sac-lag``: soft actor-critic (Haarnoja et al., 2018) under limits."""

import copy
import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import gymnasium
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from safegym.agents.off_policy.replay import ReplayBatch, ReplayBuffer
from safegym.agents.parts import needs, scaling
from safegym.agents.parts.constraints import PriceOptions
from safegym.agents.parts.device import find_device
from safegym.agents.parts.learner import EpisodeLearner
from safegym.agents.parts.networks import SquashedActor
from safegym.agents.parts.policy import NetworkPolicy, snapshot_of
from safegym.agents.parts.state import Checkpointed
from safegym.core import spaces
from safegym.core.errors import InputError, RunError
from safegym.core.options import Dependencies, added, configure
from safegym.core.policy import Snapshot
from safegym.core.types import Array
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import Activation, Ensemble, initialise, torch_threads
from safegym.rollout.learner import Job

_MAX_NORM = 10.0


@dataclass(frozen=True)
class SACConfig(PriceOptions):
    """Options left at ``None`` depend on whether the environment steps in batches."""

    defaults: ClassVar[dict[bool, dict[str, Any]]] = {
        True: {"num_envs": 64, "updates": 30_000, "steps": 6_000_000},
        False: {"num_envs": 8, "updates": 75_000, "steps": 300_000},
    }

    kp: Annotated[float, Field(ge=0)] = 0.4
    ki: Annotated[float, Field(ge=0)] = 4.0
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0
    num_envs: Annotated[int, Field(ge=1, le=65_536)] | None = None
    rollout_steps: Annotated[int, Field(ge=1, le=10_000)] = 32
    action_repeat: Annotated[int, Field(ge=1, le=1000)] | None = None
    updates_per_decision: Annotated[float, Field(gt=0, le=100)] | None = None
    minibatch_size: Annotated[int, Field(ge=2, le=65_536)] = 256
    buffer_size: Annotated[int, Field(ge=100)] = 200_000
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 2e-3
    """Adam's, at the start. It falls linearly to a tenth."""
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    activation: Activation = "relu"
    gamma: Annotated[float, Field(gt=0, lt=1)] | None = None
    tau: Annotated[float, Field(gt=0, le=1)] = 0.02
    """The share by which the target critics follow in each update."""
    target_entropy: Annotated[float, Field(lt=math.log(2))] = -1.0
    """For each dimension of an action, in units where its bounds are ±1."""
    intervention_price: Annotated[float, Field(ge=0)] = 8.0
    intervention_ramp: Annotated[float, Field(ge=0, le=1)] = added(0.5, earlier=0.0)
    device: str = "cpu"
    threads: Annotated[int, Field(ge=1, le=256)] = 1

    dependencies: ClassVar[Dependencies] = (
        needs.SHIELD,
        needs.INTERVENTION_PRICE,
        needs.HIDDEN_LAYER,
    )

    def filled(self, job: Job) -> Self:
        """A shorter run makes more updates for each decision, up to one."""
        own = self.defaults[job.spec.is_batched]
        # Where actions may be held, a critic needs them held for longer to tell them apart.
        held = job.spec.action_repeat > 1
        repeat = self.action_repeat or job.spec.action_repeat * (1 + held)
        rate = min(max(own["updates"] * repeat / (job.steps or own["steps"]), 1 / 64), 1.0)
        return dataclasses.replace(
            self,
            num_envs=self.num_envs or own["num_envs"],
            action_repeat=repeat,
            gamma=self.gamma or (0.995 if held else 0.99),
            updates_per_decision=self.updates_per_decision or rate,
        )


class _Slow(Checkpointed):
    """What follows the updates without an optimiser."""

    checkpointed = ("log_temperature", "targets", "owed")

    def __init__(self, targets: Array) -> None:
        self.log_temperature, self.targets, self.owed = math.log(0.01), targets, 0.0


class SACLagrangian(EpisodeLearner):
    """The actor maximises ``Q_reward - prices @ Q_costs + temperature * entropy``, with prices under PID control.

    Of its two critics it takes the lower for the reward. For costs it takes their mean: the controller, and not a
    bias, keeps the limits. The temperature holds the entropy at its target.
    """

    Config: type[SACConfig] = SACConfig
    constrained = True
    load = staticmethod(NetworkPolicy)

    def __init__(self, job: Job, **options: Any) -> None:
        config: Any = configure(self.Config, options, "agent").filled(job)
        self.device = find_device(config.device)
        self.open(job, config.num_envs, config.action_repeat)
        space = self.action_space
        if not (isinstance(space, gymnasium.spaces.Box) and space.is_bounded() and space.dtype.kind == "f"):
            raise InputError(f"this agent needs a bounded Box of floats, not {spaces.describe(space)}: train ppo-lag")
        self.begin(config, config.defaults[job.spec.is_batched]["steps"])
        self.features, heads = gymnasium.spaces.flatdim(self.observation_space), self.episodes.signals
        self.generator = torch.Generator().manual_seed(job.seed)
        with torch_threads(config.threads):
            self.actor = SquashedActor([self.features, *config.hidden], config.activation, space)
            initialise(self.actor.body, 0.01, self.generator)
            sizes = [self.features + self.actor.width, *config.hidden, heads]
            self._critics = Ensemble(2, sizes, config.activation, self.generator)
        self._acting, self._judging = (FlatAdam([one.to(self.device)]) for one in (self.actor, self._critics))
        self._targets = copy.deepcopy(self._critics).requires_grad_(False)
        self._target_weights = self._judging.weights.clone()
        torch.nn.utils.vector_to_parameters(self._target_weights, self._targets.parameters())
        self._slow = _Slow(self._target_weights.cpu().numpy())
        self.replay = ReplayBuffer(config.buffer_size, self.features, self.actor.width, heads)
        self.observation_scale = scaling.ObservationScale(self.features)
        self.return_scale = scaling.ReturnScale(config.num_envs, heads)
        self._gamma = config.gamma**config.action_repeat

    def play(self) -> int:
        config, episodes, space = self.config, self.episodes, self.observation_space
        scaled, steps = np.empty((config.num_envs, self.features), np.float32), list[Any]()
        with torch_threads(config.threads), torch.no_grad():
            while len(steps) < config.rollout_steps and (left := self.steps_left):
                self.observation_scale.apply(seen := spaces.flatten(space, episodes.observations).copy(), scaled)
                choices = self.actor.choose(self.actor(self.tensor(scaled)), self.noise(len(seen))).cpu().numpy()
                reached, signals, intervened, terminated, *_ = episodes.step(self.actor.to_actions(choices), left)
                steps.append((seen, choices, signals, spaces.flatten(space, reached).copy(), terminated, intervened))
        seen, choices, signals, reached, terminated, intervened = map(np.array, zip(*steps, strict=True))
        self.return_scale.apply(signals, terminated, self._gamma)
        signals[..., 0] -= self.intervention_price * (1 - self._gamma) * self.return_scale.sizes[0] * intervened
        self.replay.add(*(one.reshape(terminated.size, -1) for one in (seen, choices, signals, reached, ~terminated)))
        self.observation_scale.refresh()
        return terminated.size

    def learn(self, played: int) -> dict[str, float]:
        updates, self._slow.owed = divmod(self._slow.owed + played * self.config.updates_per_decision, 1)
        self._mean, self._scale, self._sizes, self._prices = map(
            self.tensor,
            (
                self.observation_scale.mean,
                self.observation_scale.scale,
                self.return_scale.sizes,
                self.constraints.prices,
            ),
        )
        self._target_weights.copy_(torch.from_numpy(self._slow.targets))
        error = entropy = math.nan
        with torch_threads(self.config.threads):
            row = self.prepare(played)
            for _ in range(int(updates)):
                error, entropy = self._update(self.minibatch())
        self._slow.targets = self._target_weights.cpu().numpy()
        if not (self._acting.is_finite() and self._judging.is_finite()):
            raise RunError(f"training diverged to NaN weights after step {self.steps:,}: lower learning_rate")
        return {"value_loss": error, "entropy": entropy, "temperature": math.exp(self._slow.log_temperature), **row}

    def prepare(self, decisions: int) -> dict[str, float]:
        """Before the updates that follow so many new decisions."""
        return {}

    def minibatch(self) -> ReplayBatch:
        return self.replay.sample(self.config.minibatch_size, self.rng, self.device)

    def standardised(self, observations: Tensor) -> Tensor:
        return ((observations - self._mean) * self._scale).clamp_(-scaling.CLIP, scaling.CLIP)

    def _update(self, batch: ReplayBatch) -> tuple[float, float]:
        config, actor, temperature = self.config, self.actor, math.exp(self._slow.log_temperature)
        rate = config.learning_rate * (0.1 + 0.9 * self.remaining)
        seen, reached = self.standardised(batch.observations), self.standardised(batch.reached)
        # One pass of the actor at the states that were reached serves both its own loss and the critics' targets.
        choices, log_probs = actor.sample(actor(reached), self.noise(len(seen)))
        with torch.no_grad():
            ahead = _joined(self._targets(torch.cat([reached, choices], dim=1)))
            ahead[:, 0] -= temperature * log_probs
            targets = batch.signals / self._sizes + self._gamma * batch.going_on * ahead
            targets[:, 1:].clamp_(min=0.0)
        error = (self._critics(torch.cat([seen, batch.choices], dim=1)) - targets).square().mean()
        error.backward()
        self._judging.step(rate, _MAX_NORM)
        values = _joined(self._critics(torch.cat([reached, choices], dim=1)))
        gains = (values[:, 0] - values[:, 1:] @ self._prices) / (1 + self._prices.sum())
        (temperature * log_probs - gains).mean().backward(inputs=[*actor.parameters()])
        self._acting.step(rate, _MAX_NORM)
        self._target_weights.lerp_(self._judging.weights, config.tau)
        entropy = -log_probs.mean().item() / actor.width
        change = 3e-3 * min(max(config.target_entropy - entropy, -1.0), 1.0)
        self._slow.log_temperature = min(max(self._slow.log_temperature + change, -20.0), 2.0)
        return error.item(), entropy

    def noise(self, rows: int) -> Tensor:
        return self.tensor(self.rng.standard_normal((rows, self.actor.width), np.float32))

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device, torch.float32)

    def snapshot(self) -> Snapshot:
        return snapshot_of(self.actor, self.observation_scale, self.observation_space, self.action_space, self.config)

    def parts(self) -> dict[str, Any]:
        return super().parts() | {
            "actor": self._acting,
            "critics": self._judging,
            "slow": self._slow,
            "replay": self.replay,
            "observations": self.observation_scale,
            "returns": self.return_scale,
        }


def _joined(values: Tensor) -> Tensor:
    return torch.cat([torch.minimum(values[0, :, :1], values[1, :, :1]), values[:, :, 1:].mean(dim=0)], dim=1)
