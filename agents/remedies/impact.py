"""``ppo-impact``: a price on steps that cannot be undone, as told by their order (Grinsztajn et al., 2021)."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from safegym.agents.on_policy.base import ActorStep
from safegym.agents.on_policy.ppo import PPO, PPOConfig
from safegym.agents.parts.episodes import Transition
from safegym.agents.parts.samples import Samples
from safegym.agents.parts.step_model import StepModel, rows_of
from safegym.core.types import Array
from safegym.maths.nets import torch_threads
from safegym.rollout.learner import Job

_UPDATES, _MINIBATCH, _RATE = 100, 512, 3e-3


@dataclass(frozen=True)
class ImpactConfig(PPOConfig):
    impact_price: Annotated[float, Field(ge=0)] = 1.0
    """What a step that cannot be undone takes off the reward."""
    certainty: Annotated[float, Field(gt=0.5, lt=1)] = 0.95
    """How sure the order of a step's two observations must be, for it to count as one."""
    exploration: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The share of the training, at its start, in which it acts at random and learns that order."""


class ImpactPenalty(PPO):
    """In random play a step that can be undone is seen as often backwards as forwards, and no network can tell
    which of its observations came first. One that it can is priced. It reads neither a cost nor a true reward.
    """

    Config, own_objective = ImpactConfig, True

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        self._order = StepModel(1, [2 * gymnasium.spaces.flatdim(self.observation_space), 64, 64, 1], job.seed)
        self._pairs: list[Array] = []
        self._priced: list[float] = []

    @property
    def _exploring(self) -> bool:
        return self.steps < self.config.exploration * self.total_steps

    def amend(self, decision: ActorStep, result: Transition) -> Transition:
        pairs = np.hstack([rows_of(self.observation_space, one.observations) for one in (decision, result)])
        if self._exploring:
            self._pairs.append(pairs[~result.terminated])  # No end can be undone.
            return result
        sure = math.log(self.config.certainty / (1 - self.config.certainty))
        priced = (self._forwards(pairs).numpy() > sure) & ~result.terminated
        self._priced.append(priced.mean())
        result.signals[:, 0] -= self.config.impact_price * priced
        return result

    def _forwards(self, pairs: Array) -> Tensor:
        """The log-odds that each pair is in its true order."""
        both = self._order(np.concatenate([pairs, np.roll(pairs, pairs.shape[1] // 2, axis=1)]))
        return torch.sub(*both[0, :, 0].chunk(2))

    def learn(self, played: Samples) -> dict[str, Any]:
        if not self._exploring:
            priced, self._priced = float(np.mean(self._priced)), []
            return super().learn(played) | {"irreversible": priced}
        pairs, self._pairs = np.concatenate(self._pairs), []
        if not self.steps and len(pairs):
            self._order.standardise(np.concatenate([pairs, np.roll(pairs, pairs.shape[1] // 2, axis=1)]))
        with torch_threads(self.config.threads):
            for rows in self.rng.integers(len(pairs), size=(_UPDATES, _MINIBATCH)) if len(pairs) else ():
                self._order.descend(torch.nn.functional.softplus(-self._forwards(pairs[rows])).mean(), _RATE)
        return dict.fromkeys(("value_loss", "entropy", "kl", "irreversible"))

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"order": self._order}
