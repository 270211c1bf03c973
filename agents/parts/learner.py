"""What every learner that plays episodes shares: their stream, its limits, progress and checkpoints."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from safegym.agents.parts.constraints import Constraints, require_limits
from safegym.agents.parts.episodes import Tally, TrainingEpisodes
from safegym.core import spaces
from safegym.core.errors import InputError, RunError
from safegym.core.limits import COST
from safegym.core.tensors import nest, part
from safegym.core.types import Tensors
from safegym.maths.adam import FlatAdam
from safegym.rollout.learner import Job

_MAX_ROLLOUT_NUMBERS = 2**29  # In float32 they take 2 GB.

ConfigT = TypeVar("ConfigT")


class EpisodeLearner(ABC):
    """The base of the learners that alternate between playing a rollout and learning from it.

    A subclass calls ``open_episodes`` and then ``plan_training`` in its constructor, and writes ``play`` and ``learn``.

    Attributes:
        constrained: Whether it works under the job's limits. It then has ``constraints``.
        steps: The environment's steps in all finished iterations.
        total_steps: The steps of the whole training.
        rng: The only source of randomness that a resume repeats.
    """

    constrained = False
    needs_limit = True
    config: Any

    def open_episodes(self, job: Job, num_envs: int, action_repeat: int = 1) -> None:
        """Build the environments, and with them ``episodes``, ``observation_space`` and ``action_space``."""
        if self.constrained:
            require_limits(job)
        self.job = job
        self.steps = 0
        limits = list(job.limits) if self.constrained else []
        self.episodes = TrainingEpisodes(job.spec, num_envs, job.seed, action_repeat, limits)
        self.observation_space = self.episodes.batch.observation_space
        self.action_space = self.episodes.batch.action_space
        if spaces.is_text(self.observation_space) or spaces.is_text(self.action_space):
            raise InputError(spaces.NO_TEXT)

    def plan_training(self, config: Any, default_steps: int) -> None:
        """Set ``config``, ``total_steps`` and ``constraints``. ``default_steps`` holds if the job names no steps."""
        self.config = config
        num_envs = self.episodes.batch.size
        self.total_steps = math.ceil((self.job.steps or default_steps) / num_envs) * num_envs
        if self.constrained:
            self.constraints = Constraints(self.job, config, self.total_steps, self.episodes.gaps)

    @property
    def steps_left(self) -> int:
        """The steps that each slot has still to take. It falls during a rollout."""
        return (self.total_steps - self.steps - self.episodes.tally.steps) // self.episodes.batch.size

    @property
    def remaining(self) -> float:
        """The share of the training that is still to come."""
        return 1 - self.steps / self.total_steps

    @property
    def intervention_price(self) -> float:
        """The present penalty for a shield's intervention, in typical step rewards.

        It rises from 0, since an agent that pays in full before it has found any reward learns to stay where it is.
        """
        progress = 1 - self.remaining
        ramp = self.config.intervention_ramp
        share_due = progress / ramp if progress < ramp else 1.0
        return float(self.config.intervention_price * share_due)

    def iterate(self) -> dict[str, float | None]:
        """Play one rollout, update the multipliers, learn from the rollout, and return a row of ``progress.csv``."""
        # Each iteration's randomness comes from the seed and the step count, so a checkpoint needs none.
        self.rng = np.random.default_rng([self.job.seed, self.steps])
        rollout = self.play()
        tally = self.episodes.take_tally()
        if self.constrained:
            self.constraints.update(tally, self.steps)
        row = self._progress_row(tally)
        row |= self.constraints.row() if self.constrained else {"multiplier": None}
        row |= self.learn(rollout)
        self.steps += tally.steps
        return row

    @abstractmethod
    def play(self) -> Any:
        """Take some steps in ``episodes``, and return what ``learn`` needs of them."""

    @abstractmethod
    def learn(self, played: Any) -> dict[str, float]:
        """Learn from what ``play`` returned, and return further columns of ``progress.csv``."""

    def _progress_row(self, tally: Tally) -> dict[str, float | None]:
        has_cost = self.episodes.batch.reports_cost
        row: dict[str, float | None] = {
            "episodes": len(tally.returns),
            "return": _mean(tally.returns),
            "cost": _mean(tally.costs) if has_cost else None,
            "worst_cost": max(tally.costs, default=None) if has_cost else None,
            "violations": tally.violations if has_cost else None,
            "interventions": tally.interventions,
            "no_safe_action": tally.cornered,
        }
        for metric, spent in tally.spent.items():
            if metric != COST:
                row[metric] = _mean(spent.episodes)
        for metric, gauge in self.episodes.gaps.items():
            row[metric] = gauge.gap
        return row

    def _require_finite(self, *optimisers: FlatAdam) -> None:
        if not all(optimiser.is_finite() for optimiser in optimisers):
            raise RunError(f"training diverged to NaN weights after step {self.steps:,}: lower learning_rate")

    def parts(self) -> dict[str, Any]:
        """Return, by key, what a checkpoint holds beside the episodes. Each has ``get_state`` and ``set_state``."""
        return self.constraints.parts() if self.constrained else {}

    def get_state(self) -> Tensors:
        """Return a checkpoint, as one flat dict of arrays."""
        states = {name: piece.get_state() for name, piece in self.parts().items()}
        return {"steps": np.array(self.steps), **nest(episodes=self.episodes.get_state(), **states)}

    def set_state(self, state: Tensors) -> bool:
        """Restore a checkpoint, and return whether the run will be exactly the uninterrupted one."""
        self.steps = int(state["steps"])
        for name, piece in self.parts().items():
            piece.set_state(part(state, name))
        return self.episodes.set_state(part(state, "episodes"))

    def close(self) -> None:
        """Close the environments."""
        self.episodes.batch.close()


def with_defaults(config: ConfigT, defaults: Mapping[str, Any]) -> ConfigT:
    """Return a copy of a config dataclass in which each option that is ``None`` has its entry of ``defaults``."""
    original: Any = config
    unset = [option.name for option in dataclasses.fields(original) if getattr(original, option.name) is None]
    return dataclasses.replace(original, **{name: defaults[name] for name in unset if name in defaults})


def require_rollout_fits(numbers: int) -> None:
    """Refuse a rollout whose observations, of so many numbers in all, would take too much memory."""
    if numbers > _MAX_ROLLOUT_NUMBERS:
        raise InputError("one rollout's observations would pass 2 GB: lower num_envs or rollout_steps")


def _mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None
