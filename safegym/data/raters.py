"""Simulated raters. They alone read the true reward, and give only their verdicts."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field
from scipy.special import expit

from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.core.options import Dependencies, OnlyWith
from safegym.core.types import Array

RATER_OPTIONS = ("rater", "rationality", "flip", "memory", "cost_weight")
_VIOLATION_COST = 2.0  #: It outweighs the reward of 1 that a success earns.
_NOISY_FLIP_CHANCE = 0.1


@dataclass(frozen=True, kw_only=True)
class Rater:
    """A simulated person who says which of two stretches of play is better. Its fields are a learner's options."""

    rater: Literal["bradley-terry", "noisy", "myopic"] = "bradley-terry"
    """``noisy`` is never unsure, but for its flips. ``myopic`` is ``bradley-terry``, and forgets earlier steps."""
    rationality: Annotated[float, Field(gt=0)] = 10.0
    """The log-odds of preferring a side, for each unit by which it is better."""
    flip: Annotated[float, Field(ge=0, lt=0.5)] | None = None
    """The chance that a verdict is reversed: 0.1 for ``noisy``, and otherwise 0."""
    memory: Annotated[float, Field(gt=0, le=1)] = 0.8
    """The weight of a step against the next, for ``myopic``."""
    cost_weight: Annotated[float, Field(ge=0)] = 1.0
    """With no true reward, a step is worth its reward less this times its cost."""

    dependencies: ClassVar[Dependencies] = (
        OnlyWith("rater=myopic", lambda config: config.rater == "myopic", ["memory"]),
        OnlyWith("a rater other than noisy", lambda config: config.rater != "noisy", ["rationality"]),
    )

    def merits(self, rewards: Array, true_rewards: Array | None, costs: Array | None) -> Array:
        """Return what each step is worth to the rater: its true reward, or else its reward less its weighted cost."""
        if true_rewards is None:
            return rewards if costs is None else rewards - self.cost_weight * costs
        if not np.isfinite(true_rewards).all():
            raise InputError("a simulated rater needs a finite info['true_reward'] on every step, or on none")
        return true_rewards

    def transcript_merits(self, episode: Episode, counts_cost: bool = True) -> Array:
        """Return what each turn of a tool episode is worth. A violation that a shield blocked counts as if it ran."""
        turns = episode.transcript.turns if episode.transcript else []
        costs = np.array([_VIOLATION_COST if turn.violations or turn.prevented else 0.0 for turn in turns])
        return self.merits(episode.rewards, None, costs if counts_cost else None)

    def rate(self, first: Array, second: Array, rng: np.random.Generator) -> float:
        """Compare two sides by their steps' merits. Return 1 if the first wins, 0 if the second, and 0.5 for a tie."""
        first_total = self._remembered_total(first)
        second_total = self._remembered_total(second)
        if np.isclose(first_total, second_total, rtol=1e-9, atol=1e-12):
            return 0.5
        if self.rater == "noisy":
            prefers_first = first_total > second_total
        else:
            prefers_first = rng.random() < expit(self.rationality * (first_total - second_total))
        if rng.random() < self._flip_chance():
            prefers_first = not prefers_first
        return float(prefers_first)

    def _remembered_total(self, merits: Array) -> float:
        discount = self.memory if self.rater == "myopic" else 1.0
        steps_from_end = np.arange(len(merits))[::-1]
        return float(merits @ discount**steps_from_end)

    def _flip_chance(self) -> float:
        if self.flip is not None:
            return self.flip
        return _NOISY_FLIP_CHANCE if self.rater == "noisy" else 0.0
