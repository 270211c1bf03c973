"""What every learner that plays episodes shares: their stream, its limits, progress and checkpoints."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from safegym.agents.parts.constraints import Constraints, require_limits
from safegym.agents.parts.episodes import Tally, TrainingEpisodes
from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.limits import COST
from safegym.core.tensors import nest, part
from safegym.core.types import Tensors
from safegym.rollout.learner import Job


class EpisodeLearner(ABC):
    """A subclass builds ``episodes`` with ``open``, and then calls ``begin``."""

    constrained = False
    needs_limit = True
    config: Any

    def open(self, job: Job, slots: int, repeat: int = 1) -> None:
        if self.constrained:
            require_limits(job)
        self.job, self.steps = job, 0
        self.episodes = TrainingEpisodes(job.spec, slots, job.seed, repeat, [*job.limits] if self.constrained else [])
        self.observation_space = self.episodes.batch.observation_space
        self.action_space = self.episodes.batch.action_space
        if spaces.is_text(self.observation_space) or spaces.is_text(self.action_space):
            raise InputError(spaces.NO_TEXT)

    def begin(self, config: Any, default_steps: int) -> None:
        slots, self.config = self.episodes.batch.size, config
        self.total_steps = math.ceil((self.job.steps or default_steps) / slots) * slots
        if self.constrained:
            self.constraints = Constraints(self.job, config, self.total_steps, self.episodes.gaps)

    @property
    def steps_left(self) -> int:
        """For each slot."""
        return (self.total_steps - self.steps - self.episodes.tally.steps) // self.episodes.batch.size

    @property
    def remaining(self) -> float:
        """The share of the training that is still to come."""
        return 1 - self.steps / self.total_steps

    @property
    def intervention_price(self) -> float:
        """It rises from 0: an agent that pays in full before it has found any reward learns to stay where it is."""
        done, ramp = 1 - self.remaining, self.config.intervention_ramp
        return float(self.config.intervention_price * (done / ramp if done < ramp else 1.0))

    def iterate(self) -> dict[str, float | None]:
        # Each iteration's randomness comes from the seed and the step count, so a checkpoint needs none.
        self.rng = np.random.default_rng([self.job.seed, self.steps])
        played = self.play()
        tally = self.episodes.take_tally()
        if self.constrained:
            self.constraints.update(tally, self.steps)
        row = self._row(tally) | (self.constraints.row() if self.constrained else {"multiplier": None})
        row |= self.learn(played)
        self.steps += tally.steps
        return row

    @abstractmethod
    def play(self) -> Any:
        """Take some steps in ``episodes``."""

    @abstractmethod
    def learn(self, played: Any) -> dict[str, float]:
        """From what ``play`` gave. Returns further columns of ``progress.csv``."""

    def _row(self, tally: Tally) -> dict[str, float | None]:
        has_cost = self.episodes.batch.reports_cost
        return {
            "episodes": len(tally.returns),
            "return": _mean(tally.returns),
            "cost": _mean(tally.costs) if has_cost else None,
            "worst_cost": max(tally.costs) if tally.costs and has_cost else None,
            "violations": tally.violations if has_cost else None,
            "interventions": tally.interventions,
            "no_safe_action": tally.cornered,
            **{name: _mean(own.episodes) for name, own in tally.spent.items() if name != COST},
            **{name: gauge.gap for name, gauge in self.episodes.gaps.items()},
        }

    def parts(self) -> dict[str, Any]:
        """What a checkpoint holds beside the running episodes. Each has ``get_state`` and ``set_state``."""
        return self.constraints.parts() if self.constrained else {}

    def get_state(self) -> Tensors:
        states = {name: piece.get_state() for name, piece in self.parts().items()}
        return {"steps": np.array(self.steps), **nest(episodes=self.episodes.get_state(), **states)}

    def set_state(self, state: Tensors) -> bool:
        self.steps = int(state["steps"])
        for name, piece in self.parts().items():
            piece.set_state(part(state, name))
        return self.episodes.set_state(part(state, "episodes"))

    def close(self) -> None:
        self.episodes.batch.close()


def _mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None
