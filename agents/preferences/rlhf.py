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
from safegym.agents.preferences.pairs import Pairs, Teaching
from safegym.agents.preferences.queries import Queries
from safegym.agents.preferences.reference import ReferencePolicy
from safegym.agents.preferences.reward_model import CostModel, RewardModel
from safegym.core.errors import InputError
from safegym.core.limits import COST
from safegym.core.options import Dependencies, OnlyIn, OnlyWith, configure
from safegym.core.types import Array
from safegym.maths.nets import torch_threads
from safegym.rollout.learner import Job


@dataclass(frozen=True)
class RLHFConfig(Teaching, PPOLagrangianConfig):
    entropy: Annotated[float, Field(ge=0)] | None = 0.0
    beta: Annotated[float, Field(ge=0)] = 0.05
    """The price of a nat of KL divergence from the reference, in log-odds of being preferred."""
    members: Annotated[int, Field(ge=1, le=64)] = 3
    model_hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=8192)], ...], Field(max_length=16)] = (64, 64)
    model_updates: Annotated[int, Field(ge=1, le=1_000_000)] = 200
    """In each round. A file has all its rounds at the start."""
    candidates: Annotated[int, Field(ge=1, le=100)] = 5
    """Pairs that are drawn for each that is asked about."""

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


class _LearnedCost(Checkpointed):
    """Of the running episodes."""

    checkpointed = ("_sums",)

    def __init__(self, slots: int) -> None:
        self._sums, self.spent = np.zeros(slots), CostTally()

    def add(self, costs: Array, result: Transition) -> None:
        self._sums += costs
        self.spent.total += float(costs.sum())
        self.spent.episodes += self._sums[result.env_steps[-1].ended].tolist()
        self._sums[result.done] = 0.0


class RLHF(PPO):
    """Maximises ``learned reward - beta * log(policy / reference)``. Under a limit, the cost is a learned one too."""

    Config, own_objective, for_text = RLHFConfig, True, "lm-rlhf"

    def __init__(self, job: Job, **options: Any) -> None:
        if job.limits.keys() - {COST}:
            raise InputError("rlhf learns one cost: give only --cost-limit X")
        self.constrained, reference = (
            bool(job.limits),
            ReferencePolicy(job, configure(RLHFConfig, options, "agent").reference),
        )
        super().__init__(job, **reference.with_shape(options))
        config, spaces = self.config, (self.observation_space, self.action_space)
        self._reference = reference.begin(self.actor, self._observation_scale, *spaces)
        features, actions = map(gymnasium.spaces.flatdim, spaces)
        shape = config.members, [features + actions, *config.model_hidden, 1], job.seed
        self._reward, self._cost = RewardModel(*shape), CostModel(*shape) if self.constrained else None
        self._pairs, self._queries = Pairs(*spaces), Queries(config, features, self.constrained)
        self._learned_cost, self._seen = _LearnedCost(config.num_envs), list[tuple[float, float]]()
        if config.preferences:
            self._pairs.read(config.preferences, self.constrained)
            if self.constrained and not all((self._pairs.safe == mark).any() for mark in (0, 1)):
                raise InputError(
                    "a cost is learned from chosen_safe and rejected_safe: the file needs true and false ones"
                )

    def play(self) -> Samples:
        self._due = self.config.due(1 - self.remaining, len(self._pairs))
        self._loss = self._fit(self.config.rounds, True) if self.config.preferences and not self.steps else None
        played = super().play()
        if self._cost:
            self.episodes.tally.spent[COST], self._learned_cost.spent = self._learned_cost.spent, CostTally()
        return played

    def amend(self, decision: ActorStep, result: Transition) -> Transition:
        seen, done = (
            rows_of(self.observation_space, decision.observations),
            rows_of(self.action_space, decision.actions),
        )
        inputs, signals = np.hstack([seen, done]), np.zeros_like(result.signals)
        if self._due:
            self._queries.watch(inputs, decision.actions, result)
        if len(self._pairs):
            before = self._reference.log_prob(self._reference(decision.standardised), decision.choices)
            divergence = (self.actor.log_prob(decision.outputs, decision.choices) - before).cpu().numpy()
            rewards = self._reward.rewards(inputs).mean(dim=0).numpy()
            if self.config.preferences:  # A file's rewards are those of single steps.
                rewards = rewards * len(result.env_steps)
            signals[:, 0] = rewards - self.config.beta * divergence
            self._seen.append((rewards.mean(), divergence.mean()))
            if self._cost:
                signals[:, 1] = self._cost.chances(inputs).numpy() * len(result.env_steps)
                self._learned_cost.add(signals[:, 1], result)
        return result._replace(signals=signals)

    def learn(self, played: Samples) -> dict[str, Any]:
        row: dict[str, Any] = dict.fromkeys(("value_loss", "entropy", "kl", "learned_reward", "reference_kl"))
        if first := not len(self._pairs):
            self._observation_scale.refresh()
        else:
            row |= super().learn(played)
            (row["learned_reward"], row["reference_kl"]), self._seen = np.mean(self._seen, axis=0).tolist(), []
        if self._due:
            with torch_threads(self.config.threads), torch.no_grad():
                candidates = 1 if first else self.config.candidates
                self._pairs.add(self._queries.ask(self._due, candidates, self._reward, self._cost, self.rng))
            if len(self._pairs) == self.config.comparisons:
                self._pairs.require_signal("the simulated rater")
            self._loss = self._fit(1, first)
        return row | {"comparisons": len(self._pairs), "preference_loss": self._loss}

    def _fit(self, rounds: int, first: bool) -> float:
        with torch_threads(self.config.threads):
            for model in filter(None, (self._cost, self._reward)):
                if first:
                    model.standardise(self._pairs.inputs(slice(None)))
                loss = model.fit(self._pairs, rounds * self.config.model_updates, self.rng, self.job.seed)
        return loss

    def parts(self) -> dict[str, Any]:
        own = {"pairs": self._pairs, "reward": self._reward}
        return super().parts() | own | ({"cost": self._cost, "learned": self._learned_cost} if self._cost else {})
