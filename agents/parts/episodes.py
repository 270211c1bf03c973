"""The endless stream of episodes that a learner trains on."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safegym.core import spaces
from safegym.core.batch import Batch, Step
from safegym.core.errors import RunError
from safegym.core.protocols import Array, Tensors
from safegym.core.seeds import Purpose, episode_seeds
from safegym.core.spec import EnvSpec


@dataclass
class Tally:
    """What happened in a stretch of training. ``returns`` and ``costs`` are those of whole episodes."""

    steps: int = 0
    endings: int = 0
    cost: float = 0.0
    violations: int = 0
    interventions: int = 0
    returns: list[float] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)


class TrainingEpisodes:
    """Steps a batch, and starts a new episode wherever one ends.

    Under a time limit each slot's first episode is cut short by a different amount. Slots then finish at
    a steady rate, and every rollout holds all phases of an episode.

    The saved state is each running episode's seed and actions. Restoring plays them again, which brings
    back any environment, and any shield's history, that does the same for the same seed.
    """

    def __init__(self, spec: EnvSpec, size: int, seed: int) -> None:
        self.batch = Batch(spec, size)
        self.tally = Tally()
        self._seed, self._started = seed, 0
        self._sums = np.zeros((size, 2))  # Return and cost so far.
        self._actions: deque[Array] = deque()
        limit = self.batch.time_limit
        self._cut_at = np.ceil(np.arange(1, size + 1) * (limit / size)) if limit else np.full(size, np.inf)
        self._cut_at[-1] = np.inf
        self.observations: Any = None
        self._begin(np.ones(size, np.bool_))

    def step(self, actions: Array) -> tuple[Step, Array]:
        """Returns the step, and where an episode ended or was cut. ``observations`` has moved on from both."""
        step, tally = self.batch.step(actions), self.tally
        if "error" in step.infos and (errors := [error for error in step.infos["error"] if error]):
            raise RunError(f"the environment reported an error during training: {errors[0]}")
        self._actions.append(step.proposed)
        self._sums[:, 0] += step.rewards
        tally.steps += self.batch.size
        if step.costs is not None and step.violations is not None:
            self._sums[:, 1] += step.costs
            tally.cost += float(step.costs.sum())
            tally.violations += int(np.count_nonzero(step.violations))
        if "intervened" in step.infos:
            tally.interventions += int(np.count_nonzero(step.infos["intervened"]))
        self.observations = step.observations
        over = step.ended | (self.batch.ages >= self._cut_at)
        if over.any():
            tally.endings += int(np.count_nonzero(over))
            tally.returns += self._sums[step.ended, 0].tolist()
            tally.costs += self._sums[step.ended, 1].tolist()
            self._cut_at[over] = np.inf
            self._begin(over)
            for _ in range(len(self._actions) - int(self.batch.ages.max())):
                self._actions.popleft()
        return step, over

    def take_tally(self) -> Tally:
        tally, self.tally = self.tally, Tally()
        return tally

    def get_state(self) -> Tensors:
        return {
            "started": np.array(self._started),
            "cut_at": self._cut_at.copy(),
            "seeds": self.batch.seeds.copy(),
            "ages": self.batch.ages.copy(),
            "actions": np.array(self._actions),
            "sums": self._sums.copy(),
            "observations": spaces.as_array(self.batch.observation_space, self.observations).copy(),
        }

    def set_state(self, state: Tensors) -> bool:
        """Whether the running episodes came back exactly. If not, new ones take their place."""
        self._started, self._cut_at = int(state["started"]), state["cut_at"].copy()
        self._actions = deque(state["actions"])
        if self._replay(state["seeds"], state["ages"]) and all(
            np.array_equal(state[name], now) for name, now in self.get_state().items()
        ):
            return True
        self._actions.clear()
        self._begin(np.ones(self.batch.size, np.bool_))
        return False

    def _replay(self, seeds: Array, ages: Array) -> bool:
        """Play the saved actions so that all episodes arrive together. Until its turn a slot idles."""
        begins = len(self._actions) - ages
        restart = np.ones(self.batch.size, np.bool_)
        for t in range(len(self._actions) + 1):
            restart = restart | (begins == t)
            if restart.any():
                self.observations, self._sums[restart] = self.batch.start(restart, seeds[restart]), 0.0
            if t == len(self._actions):
                break
            step = self.batch.step(self._actions[t])
            self.observations, restart = step.observations, step.ended
            self._sums[:, 0] += step.rewards
            self._sums[:, 1] += 0.0 if step.costs is None else step.costs
            if (step.ended & (begins <= t)).any():
                return False
        return True

    def _begin(self, starting: Array) -> None:
        indices = self._started + np.arange(np.count_nonzero(starting))
        self._started += len(indices)
        self._sums[starting] = 0.0
        self.observations = self.batch.start(starting, episode_seeds(self._seed, Purpose.TRAINING, indices))
