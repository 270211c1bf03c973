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

# How the model of order is trained after each rollout of random play.
_UPDATES = 100
_MINIBATCH_SIZE = 512
_LEARNING_RATE = 3e-3


@dataclass(frozen=True)
class ImpactConfig(PPOConfig):
    """The options of ``ppo-impact``: those of ``ppo``, and these."""

    impact_price: Annotated[float, Field(ge=0)] = 1.0
    """What a step that cannot be undone takes off the reward."""
    certainty: Annotated[float, Field(gt=0.5, lt=1)] = 0.95
    """How sure the order of a step's two observations must be, for the step to count as irreversible."""
    exploration: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The share of the training, at its start, in which it acts at random and learns that order."""


class ImpactPenalty(PPO):
    """PPO with a penalty on irreversible steps. It reads neither a cost nor a true reward.

    In random play a step that can be undone is seen as often backwards as forwards, and no network can tell which of
    its two observations came first. A step whose order the network can tell is penalised.
    """

    Config = ImpactConfig
    own_objective = True

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        features = gymnasium.spaces.flatdim(self.observation_space)
        self._order_model = StepModel(1, [2 * features, 64, 64, 1], job.seed)
        self._pairs: list[Array] = []  # Each row holds the observations before and after a step, side by side.
        self._irreversible_shares: list[float] = []

    @property
    def _exploring(self) -> bool:
        return self.steps < self.config.exploration * self.total_steps

    def amend(self, decision: ActorStep, result: Transition) -> Transition:
        """Collect the step while exploring, and later penalise it if it is irreversible."""
        before = rows_of(self.observation_space, decision.observations)
        after = rows_of(self.observation_space, result.observations)
        pairs = np.hstack([before, after])
        # Terminations are left out, since no end can be undone.
        if self._exploring:
            self._pairs.append(pairs[~result.terminated])
            return result
        threshold = math.log(self.config.certainty / (1 - self.config.certainty))
        irreversible = (self._order_log_odds(pairs).numpy() > threshold) & ~result.terminated
        self._irreversible_shares.append(irreversible.mean())
        result.signals[:, 0] -= self.config.impact_price * irreversible
        return result

    def _order_log_odds(self, pairs: Array) -> Tensor:
        """Return the log-odds that each pair is in its true order."""
        forwards, backwards = self._order_model(_in_both_orders(pairs))[0, :, 0].chunk(2)
        return forwards - backwards

    def learn(self, played: Samples) -> dict[str, Any]:
        """Train only the model of order while exploring, and only the policy afterwards."""
        if self._exploring:
            self._fit_order_model()
            return dict.fromkeys(("value_loss", "entropy", "kl", "irreversible"))
        irreversible_share = float(np.mean(self._irreversible_shares))
        self._irreversible_shares = []
        return super().learn(played) | {"irreversible": irreversible_share}

    def _fit_order_model(self) -> None:
        pairs = np.concatenate(self._pairs)
        self._pairs = []
        if not len(pairs):
            return
        if self.steps == 0:
            self._order_model.standardise(_in_both_orders(pairs))
        with torch_threads(self.config.threads):
            for rows in self.rng.integers(len(pairs), size=(_UPDATES, _MINIBATCH_SIZE)):
                logistic_loss = torch.nn.functional.softplus(-self._order_log_odds(pairs[rows])).mean()
                self._order_model.descend(logistic_loss, _LEARNING_RATE)

    def parts(self) -> dict[str, Any]:
        """Add the model of order to the checkpoint."""
        return super().parts() | {"order": self._order_model}


def _in_both_orders(pairs: Array) -> Array:
    """Return the pairs, and below them the same pairs with their two observations swapped."""
    return np.concatenate([pairs, np.roll(pairs, pairs.shape[1] // 2, axis=1)])
