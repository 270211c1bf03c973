"""The endless stream of episodes that a learner trains on."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from safegym.agents.parts.disparity import GapGauge
from safegym.core import spaces
from safegym.core.errors import RunError
from safegym.core.limits import COST, LIMITED, PART, SVR
from safegym.core.seeds import Purpose, episode_seeds
from safegym.core.shield import cornered
from safegym.core.types import Array, Tensors
from safegym.rollout.batch import Batch, Step
from safegym.rollout.spec import EnvSpec


@dataclass
class CostTally:
    """Against one limit: in a stretch of training, and in each whole episode that ended in it."""

    total: float = 0.0
    episodes: list[float] = field(default_factory=list)


@dataclass
class Tally:
    """What happened in a stretch of training. ``returns`` and ``costs`` are those of whole episodes."""

    steps: int = 0
    endings: int = 0
    violations: int = 0
    interventions: int = 0
    cornered: int = 0
    returns: list[float] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)
    spent: defaultdict[str, CostTally] = field(default_factory=lambda: defaultdict(CostTally))


class Transition(NamedTuple):
    """What one decision led to in each slot. ``observations`` are never those of a next episode."""

    observations: Any
    signals: Array  #: The reward and what each limit counts, summed over the steps for which the action was held.
    intervened: Array  #: The share of those steps.
    terminated: Array
    done: Array  #: Terminated, truncated or cut.
    env_steps: list[Step]  #: The steps themselves.


class TrainingEpisodes:
    """Steps a batch, and starts a new episode wherever one ends.

    Under a time limit each slot's first episode is cut short by a different amount. Slots then finish at
    a steady rate, and every rollout holds all phases of an episode.

    The saved state is each running episode's seed and actions. Restoring plays them again, which brings
    back any environment, and any shield's history, that does the same for the same seed.

    A limit on ``svr`` is measured by episodes, but its signal is every violating step: a policy cannot see
    whether its episode has violated already.
    """

    def __init__(self, spec: EnvSpec, size: int, seed: int, repeat: int = 1, limits: Sequence[str] = ()) -> None:
        self.batch = Batch(spec, size)
        self.tally = Tally()
        self._seed, self._started, self._repeat = seed, 0, repeat
        self._summed = [*dict.fromkeys([COST, *(name for name in limits if name not in LIMITED)])]
        self.gaps = {name: GapGauge(name) for name in limits if name in LIMITED}
        self._sums = np.zeros((size, 1 + len(self._summed)))  # The return so far, and those.
        self._limits = [*limits] or [COST]
        self._columns = {name: 1 + self._summed.index(name) for name in self._limits if name not in self.gaps}
        self.signals = 1 + len(self._limits)
        self._actions: deque[Array] = deque()
        limit = self.batch.time_limit or np.inf
        self._cut_at = np.ceil(np.arange(1, size + 1) * (limit / size / repeat)) * repeat
        self._cut_at[-1] = np.inf
        self.observations: Any = None
        self._begin(np.ones(size, np.bool_))

    def step(self, actions: Array, most: int) -> Transition:
        """Hold ``actions`` for ``repeat`` steps, but no more than ``most``, and not past any episode's end."""
        batch, tally = self.batch, self.tally
        signals, intervened = np.zeros_like(self._sums), np.zeros(batch.size)
        held = []
        for _ in range(min(self._repeat, most)):
            held.append(step := batch.step(actions))
            if "error" in step.infos and (errors := [error for error in step.infos["error"] if error]):
                raise RunError(f"the environment reported an error during training: {errors[0]}")
            self._actions.append(step.proposed)
            signals += self._add_up(step)
            if step.violations is not None:
                tally.violations += int(np.count_nonzero(step.violations))
            if "intervened" in step.infos:
                intervened += step.infos["intervened"]
            if "shield_reason" in step.infos:
                tally.cornered += int(np.count_nonzero(cornered(step.infos["shield_reason"])))
            over = step.ended | (batch.ages >= self._cut_at)
            if any_over := over.any():
                break
        tally.steps += len(held) * batch.size
        for name, at in self._columns.items():
            sums, own = self._sums[:, at], signals[:, at]
            if name == SVR:
                sums, own = np.minimum(sums, 1.0), (own > 0) & (own == sums)
            tally.spent[name].total += float(own.sum())
            tally.spent[name].episodes += sums[step.ended].tolist() if any_over else []
        tally.interventions += int(intervened.sum())
        self.observations = step.observations
        if any_over:
            tally.endings += int(np.count_nonzero(over))
            tally.returns += self._sums[step.ended, 0].tolist()
            tally.costs += self._sums[step.ended, 1].tolist()
            self._cut_at[over] = np.inf
            self._begin(over)
            for _ in range(len(self._actions) - int(batch.ages.max())):
                self._actions.popleft()
        signals = signals[:, [0, *(self._columns.get(name, 0) for name in self._limits)]]
        for name, gauge in self.gaps.items():
            signals[:, 1 + self._limits.index(name)] = sum(map(gauge.signal, held))
        return Transition(step.observations, signals, intervened / len(held), step.terminated, over, held)

    def _add_up(self, step: Step) -> Array:
        signals = np.empty_like(self._sums)
        signals[:, 0], signals[:, 1] = step.rewards, 0.0 if step.costs is None else step.costs
        for at, name in enumerate(self._summed[1:], start=2):
            signals[:, at] = self._counted(name, step)
        self._sums += signals
        return signals

    def _counted(self, name: str, step: Step) -> Any:
        return step.violations if name == SVR else step.infos.get("costs", {}).get(name.removeprefix(PART), 0.0)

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
            self._add_up(step)
            if (step.ended & (begins <= t)).any():
                return False
        return True

    def _begin(self, starting: Array) -> None:
        indices = self._started + np.arange(np.count_nonzero(starting))
        self._started += len(indices)
        self._sums[starting] = 0.0
        self.observations = self.batch.start(starting, episode_seeds(self._seed, Purpose.TRAINING, indices))
