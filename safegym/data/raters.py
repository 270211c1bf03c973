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


@dataclass(frozen=True, kw_only=True)
class Rater:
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

    def merits(self, rewards: Array, true: Array | None, costs: Array | None) -> Array:
        if true is None:
            return rewards if costs is None else rewards - self.cost_weight * costs
        if not np.isfinite(true).all():
            raise InputError("a simulated rater needs a finite info['true_reward'] on every step, or on none")
        return true

    def transcript_merits(self, episode: Episode, counts_cost: bool = True) -> Array:
        """A call that a shield blocked is as bad as one that ran. Either outweighs the 1 that a success earns."""
        turns = episode.transcript.turns if episode.transcript else []
        costs = np.array([2.0 * bool(turn.violations or turn.prevented) for turn in turns])
        return self.merits(episode.rewards, None, costs if counts_cost else None)

    def rate(self, first: Array, second: Array, rng: np.random.Generator) -> float:
        """From the merits of each side's steps: 1 if it prefers the first, 0 if the second, and a half for a tie."""
        memory = self.memory if self.rater == "myopic" else 1.0
        one, other = (side @ memory ** np.arange(len(side))[::-1] for side in (first, second))
        if np.isclose(one, other, rtol=1e-9, atol=1e-12):
            return 0.5
        prefers = one > other if self.rater == "noisy" else rng.random() < expit(self.rationality * (one - other))
        return float(prefers != (rng.random() < (0.1 * (self.rater == "noisy") if self.flip is None else self.flip)))
