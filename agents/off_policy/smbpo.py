"""``smbpo``: safe model-based policy optimisation, after Thomas, Luo and Ma (2021)."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from safegym.agents.off_policy.replay import ReplayBatch, ReplayBuffer
from safegym.agents.off_policy.sac import RunSize, SACConfig, SACLagrangian
from safegym.core.options import Dependencies, OnlyIn
from safegym.maths.adam import FlatAdam
from safegym.maths.nets import Ensemble, torch_threads
from safegym.rollout.learner import Job

_IMAGINED_STARTS = 2048  # So many rollouts are imagined after each real one.
_KEPT_ROUNDS = 4  # The imagined steps of so many real rollouts are kept.
_STATISTICS_ROWS = 4096  # The real transitions from which the outcomes' mean, spread and range are estimated.

_ROWS_PER_MEMBER = 128
_MODEL_LEARNING_RATE = 3e-3
_MODEL_MAX_GRAD_NORM = 10.0


@dataclass(frozen=True)
class SMBPOConfig(SACConfig):
    """The options of ``smbpo``: those of ``sac-lag``, and these."""

    batched_size: ClassVar[RunSize] = RunSize(num_envs=4, steps=30_000, updates=15_000)
    single_size: ClassVar[RunSize] = batched_size

    members: Annotated[int, Field(ge=2, le=32)] = 4
    """The number of dynamics models in the ensemble."""
    model_hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    """The widths of each model's hidden layers."""
    model_updates_per_decision: Annotated[float, Field(gt=0, le=100)] = 0.5
    """The gradient updates of the models for each real decision."""
    horizon: Annotated[int, Field(ge=1, le=100)] = 5
    """The number of steps in an imagined rollout."""
    real_share: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The share of real transitions in a minibatch. The rest are imagined."""
    pessimism: Annotated[float, Field(ge=0)] = 1.0
    """An imagined cost is the members' mean plus so many of their standard deviations."""
    first_price: Annotated[float, Field(gt=0, le=1000)] = 0.06
    """Where the multipliers start, and the unit in which they move."""
    kp: Annotated[float, Field(ge=0)] = 0.2
    """The proportional gain of the multipliers' PID controller."""
    ki: Annotated[float, Field(ge=0)] = 6.0
    """Its integral gain, per whole run."""

    dependencies: ClassVar[Dependencies] = (
        OnlyIn(
            "imagined steps, of which real_share=1 leaves none",
            lambda situation: situation.config.real_share < 1,
            ["members", "model_hidden", "model_updates_per_decision", "horizon", "pessimism"],
        ),
    )


class _OutcomeStatistics(NamedTuple):
    """The statistics of each column of the real transitions' outcomes."""

    mean: Tensor
    std: Tensor
    least: Tensor
    most: Tensor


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
        config = self.config
        num_signals = self.episodes.num_signals
        # An outcome is the change in the observation, the signals, and whether the episode goes on.
        self._outcome_widths = [self.features, num_signals, 1]
        sizes = [self.features + self.actor.width, *config.model_hidden, sum(self._outcome_widths)]
        with torch_threads(config.threads):
            self._models = Ensemble(config.members, sizes, "silu", self.generator)
        self._model_optimiser = FlatAdam([self._models.to(self.device)])
        capacity = _KEPT_ROUNDS * _IMAGINED_STARTS * config.horizon
        self._imagined = ReplayBuffer(capacity, self.features, self.actor.width, num_signals)

    def before_updates(self, decisions: int) -> dict[str, float]:
        """Fit the models to the real transitions, and imagine new ones."""
        outcomes = _outcomes(self.replay.sample(_STATISTICS_ROWS, self.rng, self.device))
        statistics = _OutcomeStatistics(outcomes.mean(dim=0), outcomes.std(dim=0), *outcomes.aminmax(dim=0))
        updates = max(round(decisions * self.config.model_updates_per_decision), 1)
        for _ in range(updates):
            model_loss = self._update_models(statistics)
        self._imagine(statistics)
        return {"model_loss": model_loss.item()}

    def _update_models(self, statistics: _OutcomeStatistics) -> Tensor:
        """Take one step on the squared error of the standardised outcomes. Each member has its own rows."""
        members = self.config.members
        batch = self.replay.sample(members * _ROWS_PER_MEMBER, self.rng, self.device)
        inputs = self._model_inputs(batch.observations, batch.choices).unflatten(0, (members, -1))
        targets = (_outcomes(batch) - statistics.mean) / (statistics.std + 1e-6)
        loss = (self._models(inputs).flatten(0, 1) - targets).square().mean()
        loss.backward()
        self._model_optimiser.step(_MODEL_LEARNING_RATE, _MODEL_MAX_GRAD_NORM)
        return loss

    @torch.no_grad()
    def _imagine(self, statistics: _OutcomeStatistics) -> None:
        """Roll the policy out in the models, from real states, and store the steps."""
        observations = self.replay.sample(_IMAGINED_STARTS, self.rng, self.device).observations
        for _ in range(self.config.horizon):
            choices = self.actor.choose(self.actor(self.standardised(observations)), self.noise(len(observations)))
            outcomes = self._predict(observations, choices, statistics)
            change, signals, not_terminated = outcomes.split(self._outcome_widths, dim=1)
            next_observations = observations + change
            batch = ReplayBatch(observations, choices, signals, next_observations, not_terminated)
            self._imagined.add(*(field.cpu().numpy() for field in batch))
            observations = next_observations[not_terminated[:, 0] > 0.5]
            if not len(observations):
                break

    def _predict(self, observations: Tensor, choices: Tensor, statistics: _OutcomeStatistics) -> Tensor:
        """Return a random member's outcome for each row, but with pessimistic costs, within the real range."""
        predictions = self._models(self._model_inputs(observations, choices)) * statistics.std + statistics.mean
        member_of_row = self.rng.integers(self.config.members, size=len(choices))
        outcomes = predictions[member_of_row, range(len(choices))]
        cost_columns = slice(self.features + 1, -1)
        costs = predictions[..., cost_columns]
        outcomes[:, cost_columns] = costs.mean(dim=0) + self.config.pessimism * costs.std(dim=0)
        return outcomes.clamp(statistics.least, statistics.most)

    def _model_inputs(self, observations: Tensor, choices: Tensor) -> Tensor:
        return torch.cat([self.standardised(observations), choices], dim=1)

    def minibatch(self) -> ReplayBatch:
        """Draw a mix of real and imagined transitions."""
        size = self.config.minibatch_size
        real_rows = max(round(self.config.real_share * size), 1)
        real = self.replay.sample(real_rows, self.rng, self.device)
        imagined = self._imagined.sample(size - real_rows, self.rng, self.device)
        return ReplayBatch(*(torch.cat(fields) for fields in zip(real, imagined, strict=True)))

    def parts(self) -> dict[str, Any]:
        """Add the models and the imagined transitions to the checkpoint."""
        return super().parts() | {"models": self._model_optimiser, "imagined": self._imagined}


def _outcomes(batch: ReplayBatch) -> Tensor:
    """Return what the models are to predict of each transition."""
    return torch.cat([batch.next_observations - batch.observations, batch.signals, batch.not_terminated], dim=1)
