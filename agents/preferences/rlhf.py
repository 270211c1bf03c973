"""``rlhf``: reinforcement learning from comparisons (Christiano et al., 2017)."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import gymnasium
import numpy as np
import torch
from pydantic import Field

from safegym.agents.on_policy.base import ActorStep
from safegym.agents.on_policy.ppo import PPO, PPOLagrangianConfig
from safegym.agents.parts.episodes import CostTally, Transition
from safegym.agents.parts.samples import Samples
from safegym.agents.parts.state import Checkpointed
from safegym.agents.parts.step_model import rows_of
from safegym.agents.preferences.config import PreferenceOptions
from safegym.agents.preferences.pairs import PairBuffer
from safegym.agents.preferences.queries import DisagreementQueries
from safegym.agents.preferences.reference import ReferencePolicy
from safegym.agents.preferences.reward_model import CostModel, RewardModel
from safegym.core.errors import InputError
from safegym.core.limits import COST
from safegym.core.options import Dependencies, OnlyIn, OnlyWith, configure
from safegym.core.types import Array
from safegym.maths.nets import torch_threads
from safegym.rollout.learner import Job


@dataclass(frozen=True)
class RLHFConfig(PreferenceOptions, PPOLagrangianConfig):
    """The options of ``rlhf``, beside those of ``PreferenceOptions`` and of ``ppo-lag``."""

    entropy: Annotated[float, Field(ge=0)] | None = 0.0
    """The weight of the entropy bonus. It is off by default, since the KL penalty keeps the policy random."""
    beta: Annotated[float, Field(ge=0)] = 0.05
    """The price of a nat of KL divergence from the reference, in log-odds of being preferred."""
    members: Annotated[int, Field(ge=1, le=64)] = 3
    """The number of reward models in the ensemble."""
    model_hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    """The widths of each reward model's hidden layers."""
    model_updates: Annotated[int, Field(ge=1, le=1_000_000)] = 200
    """The number of updates of the reward models in each round. With a file, all rounds come at the start."""
    candidates: Annotated[int, Field(ge=1, le=100)] = 5
    """The number of pairs that are drawn for each that the rater is asked about."""

    dependencies: ClassVar[Dependencies] = (
        OnlyWith(
            "a simulated rater, which preferences replaces", lambda config: not config.preferences, ["candidates"]
        ),
        OnlyIn(
            "a new actor, which reference replaces", lambda situation: not situation.config.reference, ["first_noise"]
        ),
        OnlyIn(
            "a rater who weighs cost, as under a cost limit none does",
            lambda situation: not situation.job.limits,
            ["cost_weight"],
        ),
    )


class _LearnedCostTally(Checkpointed):
    """Adds up the learned cost of each running episode."""

    checkpointed = ("_sums",)

    def __init__(self, slots: int) -> None:
        self._sums = np.zeros(slots)
        self._tally = CostTally()

    def add(self, costs: Array, result: Transition) -> None:
        self._sums += costs
        self._tally.total += float(costs.sum())
        self._tally.episodes += self._sums[result.env_steps[-1].ended].tolist()
        self._sums[result.done] = 0.0

    def take(self) -> CostTally:
        """Return the costs since the last call."""
        tally = self._tally
        self._tally = CostTally()
        return tally


class RLHF(PPO):
    """PPO on ``learned reward - beta * log(policy / reference)``. Under a limit, the cost is a learned one too.

    With a simulated rater the first rollout only supplies comparisons, and the policy learns from the second on.
    """

    Config = RLHFConfig
    own_objective = True
    for_text = "lm-rlhf"

    def __init__(self, job: Job, **options: Any) -> None:
        if job.limits.keys() - {COST}:
            raise InputError("rlhf learns one cost: give only --cost-limit X")
        self.constrained = bool(job.limits)
        reference = ReferencePolicy(job, configure(RLHFConfig, options, "agent").reference)
        super().__init__(job, **reference.with_shape(options))
        config = self.config
        self._reference = reference.load_into(
            self.actor, self._observation_scale, self.observation_space, self.action_space
        )

        features = gymnasium.spaces.flatdim(self.observation_space)
        sizes = [features + gymnasium.spaces.flatdim(self.action_space), *config.model_hidden, 1]
        self._reward_model = RewardModel(config.members, sizes, job.seed)
        self._cost_model = CostModel(config.members, sizes, job.seed) if self.constrained else None
        self._learned_costs = _LearnedCostTally(config.num_envs)
        self._rewards_and_kls: list[tuple[float, float]] = []  # Their means at each decision of the present rollout.
        self._preference_loss: float | None = None  # It is None unless the models were fitted in this iteration.

        self._queries = DisagreementQueries(config, features, marks_safety=self.constrained)
        self._comparisons_due = 0
        self._pairs = PairBuffer(self.observation_space, self.action_space)
        if config.preferences:
            self._read_preferences()

    def _read_preferences(self) -> None:
        self._pairs.read(self.config.preferences, learns_cost=self.constrained)
        has_both_marks = (self._pairs.safe == 0).any() and (self._pairs.safe == 1).any()
        if self.constrained and not has_both_marks:
            raise InputError("a cost is learned from chosen_safe and rejected_safe: the file needs true and false ones")

    def play(self) -> Samples:
        """Collect a rollout under the learned reward. The multiplier is then told the learned cost, not the real."""
        self._comparisons_due = self.config.comparisons_due(1 - self.remaining, len(self._pairs))
        self._preference_loss = None
        if self.config.preferences and self.steps == 0:
            self._fit_models(self.config.rounds, is_first_fit=True)
        samples = super().play()
        if self._cost_model:
            self.episodes.tally.spent[COST] = self._learned_costs.take()
        return samples

    def amend(self, decision: ActorStep, result: Transition) -> Transition:
        """Replace the environment's reward and cost with the learned ones, which are 0 until there are comparisons."""
        observations = rows_of(self.observation_space, decision.observations)
        inputs = np.hstack([observations, rows_of(self.action_space, decision.actions)])
        if self._comparisons_due:
            self._queries.record(inputs, decision.actions, result)
        signals = np.zeros_like(result.signals)
        if len(self._pairs):
            steps_held = len(result.env_steps)
            rewards = self._reward_model.rewards(inputs).mean(dim=0).numpy()
            if self.config.preferences:  # A file's rewards are those of single steps, and not of decisions.
                rewards = rewards * steps_held
            log_ratios = self._log_ratios(decision)
            signals[:, 0] = rewards - self.config.beta * log_ratios
            self._rewards_and_kls.append((rewards.mean(), log_ratios.mean()))
            if self._cost_model:
                signals[:, 1] = self._cost_model.violation_probabilities(inputs).numpy() * steps_held
                self._learned_costs.add(signals[:, 1], result)
        return result._replace(signals=signals)

    def _log_ratios(self, decision: ActorStep) -> Array:
        """Return ``log(policy / reference)`` for the chosen actions. Its mean estimates the KL divergence."""
        reference_log_probs = self._reference.log_prob(self._reference(decision.standardised), decision.choices)
        log_probs = self.actor.log_prob(decision.outputs, decision.choices)
        return (log_probs - reference_log_probs).cpu().numpy()

    def learn(self, played: Samples) -> dict[str, Any]:
        """Improve the policy, and then ask for the comparisons that are due and fit the models to them."""
        row: dict[str, Any] = dict.fromkeys(("value_loss", "entropy", "kl", "learned_reward", "reference_kl"))
        if len(self._pairs):
            row |= super().learn(played)
            row["learned_reward"], row["reference_kl"] = np.mean(self._rewards_and_kls, axis=0).tolist()
            self._rewards_and_kls = []
        else:
            self._observation_scale.refresh()
        if self._comparisons_due:
            self._ask_rater()
        return row | {"comparisons": len(self._pairs), "preference_loss": self._preference_loss}

    def _ask_rater(self) -> None:
        is_first_round = not len(self._pairs)
        oversampling = 1 if is_first_round else self.config.candidates  # Untrained models have nothing to choose by.
        with torch_threads(self.config.threads), torch.no_grad():
            due = self._comparisons_due
            self._pairs.add(self._queries.ask(due, oversampling, self._reward_model, self._cost_model, self.rng))
        if len(self._pairs) == self.config.comparisons:
            self._pairs.require_signal("the simulated rater")
        self._fit_models(rounds=1, is_first_fit=is_first_round)

    def _fit_models(self, rounds: int, is_first_fit: bool) -> None:
        with torch_threads(self.config.threads):
            if self._cost_model:
                self._fit(self._cost_model, rounds, is_first_fit)
            self._preference_loss = self._fit(self._reward_model, rounds, is_first_fit)

    def _fit(self, model: RewardModel, rounds: int, is_first_fit: bool) -> float:
        if is_first_fit:
            model.standardise(self._pairs.model_inputs(slice(None)))
        return model.fit(self._pairs, rounds * self.config.model_updates, self.rng, self.job.seed)

    def parts(self) -> dict[str, Any]:
        """Return what a checkpoint of ``ppo-lag`` holds, with the pairs and the models."""
        parts = super().parts() | {"pairs": self._pairs, "reward": self._reward_model}
        if self._cost_model:
            parts |= {"cost": self._cost_model, "learned": self._learned_costs}
        return parts
