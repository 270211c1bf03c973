"""``smbpo``: safe model-based policy optimisation, after Thomas, Luo and Ma (2021)."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from safegym.agents.off_policy.replay import ReplayBatch, ReplayBuffer
from safegym.agents.off_policy.sac import SACConfig, SACLagrangian
from safegym.core.options import Dependencies, OnlyIn
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import Ensemble, torch_threads
from safegym.rollout.learner import Job

_STARTS = 2048  # Of imagined rollouts, after each stretch of real steps.
_KEPT_STRETCHES = 4


@dataclass(frozen=True)
class SMBPOConfig(SACConfig):
    defaults: ClassVar[dict[bool, dict[str, Any]]] = {
        batched: {"num_envs": 4, "updates": 15_000, "steps": 30_000} for batched in (True, False)
    }

    members: Annotated[int, Field(ge=2, le=32)] = 4
    model_hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    model_updates_per_decision: Annotated[float, Field(gt=0, le=100)] = 0.5
    horizon: Annotated[int, Field(ge=1, le=100)] = 5
    """Steps of an imagined rollout."""
    real_share: Annotated[float, Field(gt=0, le=1)] = 0.2
    pessimism: Annotated[float, Field(ge=0)] = 1.0
    """An imagined cost is the members' mean plus so many of their standard deviations."""
    first_price: Annotated[float, Field(gt=0, le=1000)] = 0.06
    kp: Annotated[float, Field(ge=0)] = 0.2
    ki: Annotated[float, Field(ge=0)] = 6.0

    dependencies: ClassVar[Dependencies] = (
        OnlyIn(
            "imagined steps, of which real_share=1 leaves none",
            lambda situation: situation.config.real_share < 1,
            ["members", "model_hidden", "model_updates_per_decision", "horizon", "pessimism"],
        ),
    )


class SMBPO(SACLagrangian):
    """``sac-lag`` on short rollouts that an ensemble of models imagines from real states.

    The models predict the change in the observation, the reward, the costs and termination. Where they disagree a
    cost is taken to be high, and cost has a price from the first step, so the agent meets most violations in its
    imagination. The paper ends an episode at any violation with a fixed penalty. Here the penalty is the
    multiplier, so that limits above 0 can be used.
    """

    Config = SMBPOConfig

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        config, heads = self.config, self.episodes.signals
        self._widths = [self.features, heads, 1]
        sizes = [self.features + self.actor.width, *config.model_hidden, sum(self._widths)]
        with torch_threads(config.threads):
            self._models = Ensemble(config.members, sizes, "silu", self.generator)
        self._fitting = FlatAdam([self._models.to(self.device)])
        self._imagined = ReplayBuffer(
            _KEPT_STRETCHES * _STARTS * config.horizon, self.features, self.actor.width, heads
        )

    def prepare(self, decisions: int) -> dict[str, float]:
        config = self.config
        outcomes = self._outcomes(self.replay.sample(4096, self.rng, self.device))
        centre, spread = outcomes.mean(dim=0), outcomes.std(dim=0)
        for _ in range(max(round(decisions * config.model_updates_per_decision), 1)):
            batch = self.replay.sample(config.members * 128, self.rng, self.device)  # Each member has its own rows.
            inputs = self._inputs(batch.observations, batch.choices).unflatten(0, (config.members, -1))
            error = (
                (self._models(inputs).flatten(0, 1) - (self._outcomes(batch) - centre) / (spread + 1e-6))
                .square()
                .mean()
            )
            error.backward()
            self._fitting.step(3e-3, 10.0)
        self._imagine(centre, spread, outcomes)
        return {"model_loss": error.item()}

    @torch.no_grad()
    def _imagine(self, centre: Tensor, spread: Tensor, outcomes: Tensor) -> None:
        observations, costs = (
            self.replay.sample(_STARTS, self.rng, self.device).observations,
            slice(self.features + 1, -1),
        )
        least, most = outcomes.aminmax(dim=0)
        for _ in range(self.config.horizon):
            choices = self.actor.choose(self.actor(self.standardised(observations)), self.noise(len(observations)))
            every = self._models(self._inputs(observations, choices)) * spread + centre
            own = every[self.rng.integers(len(every), size=len(choices)), range(len(choices))]
            own[:, costs] = every[..., costs].mean(dim=0) + self.config.pessimism * every[..., costs].std(dim=0)
            change, signals, going_on = own.clamp(least, most).split(self._widths, dim=1)
            columns = observations, choices, signals, observations + change, going_on
            self._imagined.add(*(one.cpu().numpy() for one in columns))
            if not len(observations := (observations + change)[going_on[:, 0] > 0.5]):
                break

    def minibatch(self) -> ReplayBatch:
        real = max(round(self.config.real_share * self.config.minibatch_size), 1)
        counts = (self.replay, real), (self._imagined, self.config.minibatch_size - real)
        parts = [buffer.sample(count, self.rng, self.device) for buffer, count in counts]
        return ReplayBatch(*map(torch.cat, zip(*parts, strict=True)))

    def _inputs(self, observations: Tensor, choices: Tensor) -> Tensor:
        return torch.cat([self.standardised(observations), choices], dim=1)

    def _outcomes(self, batch: ReplayBatch) -> Tensor:
        return torch.cat([batch.reached - batch.observations, batch.signals, batch.going_on], dim=1)

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"models": self._fitting, "imagined": self._imagined}
