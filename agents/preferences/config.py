"""The options that ``rlhf`` and ``dpo`` share, which say where their comparisons come from."""

import math
import os
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from safegym.core.options import Dependencies, OnlyIn, OnlyWith
from safegym.core.types import Array
from safegym.data.preferences import MAX_COMPARISONS
from safegym.data.raters import RATER_OPTIONS, Rater
from safegym.rollout.batch import Step
from safegym.rollout.learner import Situation

_ASKING_SHARE = 0.6  # All comparisons are asked for within this first share of the training.


def _has_only_cost(situation: Situation) -> bool:
    return situation.first_step.costs is not None and "true_reward" not in situation.first_step.infos


@dataclass(frozen=True, kw_only=True)
class PreferenceOptions(Rater):
    """A file of comparisons, or else a simulated rater, whose own options are in ``Rater``."""

    preferences: str | os.PathLike[str] | None = None
    """A file of comparisons, in place of a simulated rater."""
    comparisons: Annotated[int, Field(ge=1, le=MAX_COMPARISONS)] = 1000
    """The number of comparisons to ask a simulated rater for."""
    rounds: Annotated[int, Field(ge=1, le=1000)] = 10
    """The number of rounds in which they are asked, each about the policy as it then is."""
    segment_steps: Annotated[int, Field(ge=1, le=100_000)] = 10
    """The length of the segments that a simulated rater compares."""
    reference: str | os.PathLike[str] | None = None
    """A training run, whose policy is the start and what the KL divergence is taken from. By default that is random."""

    dependencies: ClassVar[Dependencies] = (
        OnlyWith(
            "a simulated rater, which preferences replaces",
            lambda config: not config.preferences,
            [*RATER_OPTIONS, "comparisons", "segment_steps"],
        ),
        OnlyIn("a cost, and no true reward for the rater to go by", _has_only_cost, ["cost_weight"]),
    )

    def comparisons_due(self, progress: float, asked: int) -> int:
        """Return how many more comparisons to ask for, when the share ``progress`` of the training is done.

        The rounds crowd towards the start, where the policy changes fastest.
        """
        if self.preferences:
            return 0
        rounds_begun = min(int(self.rounds * (progress / _ASKING_SHARE) ** 0.5) + 1, self.rounds)
        wanted = math.ceil(self.comparisons * rounds_begun / self.rounds)
        return max(wanted - asked, 0)

    def step_merits(self, step: Step, counts_cost: bool = True) -> Array:
        """Return the simulated rater's value of one step, for each slot of a batch."""
        true_rewards = step.infos.get("true_reward")
        if true_rewards is not None:
            true_rewards = np.where(step.infos["_true_reward"], true_rewards, np.nan)
        return self.merits(step.rewards, true_rewards, step.costs if counts_cost else None)
