"""The endless stream of episodes that a learner trains on.

Two words recur in all learners. A *slot* is one of the environments that run side by side. A step's *signals* are its
reward, in column 0, and then what it counts against each limit. A learner with no limit gets the cost in column 1.
"""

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
    """What a rollout counted against one limit."""

    total: float = 0.0  #: The sum over all of the rollout's steps.
    episodes: list[float] = field(default_factory=list)  #: The sum over each whole episode that ended in it.


@dataclass
class Tally:
    """What happened in a rollout, over all slots."""

    steps: int = 0
    endings: int = 0  #: The episodes that ended or were cut short.
    violations: int = 0
    interventions: int = 0
    cornered: int = 0  #: The steps on which a shield knew no safe action.
    returns: list[float] = field(default_factory=list)  #: The return of each whole episode that ended.
    costs: list[float] = field(default_factory=list)  #: The cost of each whole episode that ended.
    spent: defaultdict[str, CostTally] = field(default_factory=lambda: defaultdict(CostTally))  #: By limited metric.


class Transition(NamedTuple):
    """What one decision led to in each slot. A decision's action may be held for several steps of the environment."""

    observations: Any  #: The next observations. After an ending they are the episode's last, and not a new one's first.
    signals: Array  #: ``[slot, signal]``, summed over the steps for which the action was held.
    intervened: Array  #: The share of those steps on which a shield intervened.
    terminated: Array
    done: Array  #: Whether the episode terminated, was truncated or was cut short.
    env_steps: list[Step]  #: The steps for which the action was held.


class TrainingEpisodes:
    """Steps a batch of environments, and starts a new episode wherever one ends.

    Under a time limit each slot's first episode is cut short by a different amount. Slots then finish at
    a steady rate, and every rollout holds all phases of an episode.

    The saved state is each running episode's seed and actions. Restoring plays them again, which brings
    back any environment, and any shield's history, that does the same for the same seed.

    A limit on ``svr`` is measured by episodes, but its signal is every violating step: a policy cannot see
    whether its episode has violated already.

    Args:
        spec: The environment and its shields.
        size: The number of slots.
        seed: The run's seed, from which each episode's is derived.
        repeat: The number of steps for which an action is held.
        limits: The names of the limited metrics.

    Attributes:
        observations: What the next actions are to be chosen from.
        tally: What has happened since the last ``take_tally``.
        gaps: The gauge of each limit on a gap between groups, by metric.
        num_signals: The number of columns of a transition's ``signals``.
    """

    def __init__(self, spec: EnvSpec, size: int, seed: int, repeat: int = 1, limits: Sequence[str] = ()) -> None:
        self.batch = Batch(spec, size)
        self.tally = Tally()
        self._seed = seed
        self._repeat = repeat
        self._episodes_started = 0

        self._limits = list(limits) or [COST]
        self.num_signals = 1 + len(self._limits)
        self.gaps = {metric: GapGauge(metric) for metric in limits if metric in LIMITED}
        # The running sums of each episode have a column for the reward, one for the cost, and one for each of these.
        self._other_metrics = [metric for metric in limits if metric != COST and metric not in self.gaps]
        self._episode_sums = np.zeros((size, 2 + len(self._other_metrics)))
        summed = ["reward", COST, *self._other_metrics]
        self._sum_columns = {metric: summed.index(metric) for metric in self._limits if metric not in self.gaps}

        self._action_history: deque[Array] = deque()  # It reaches back to the start of the oldest running episode.
        time_limit = self.batch.time_limit or np.inf
        self._cut_at = np.ceil(np.arange(1, size + 1) * (time_limit / size / repeat)) * repeat
        self._cut_at[-1] = np.inf
        self.observations: Any = None
        self._start_episodes(np.ones(size, np.bool_))

    def step(self, actions: Array, max_steps: int) -> Transition:
        """Hold ``actions`` for ``repeat`` steps, but for no more than ``max_steps``, and not past any episode's end."""
        amounts = np.zeros_like(self._episode_sums)
        interventions = np.zeros(self.batch.size)
        env_steps = []
        for _ in range(min(self._repeat, max_steps)):
            step = self.batch.step(actions)
            _require_no_error(step)
            env_steps.append(step)
            self._action_history.append(step.proposed)
            amounts += self._accumulate(step)
            self._tally_step(step)
            if "intervened" in step.infos:
                interventions += step.infos["intervened"]
            done = step.ended | (self.batch.ages >= self._cut_at)
            any_done = done.any()
            if any_done:
                break

        self.tally.interventions += int(interventions.sum())
        self._tally_costs(amounts)
        self.observations = step.observations
        if any_done:
            self._tally_episodes(step.ended, done)
            self._restart(done)
        signals = self._signals(amounts, env_steps)
        return Transition(step.observations, signals, interventions / len(env_steps), step.terminated, done, env_steps)

    def _accumulate(self, step: Step) -> Array:
        """Add a step's reward and costs to the episodes' running sums, and return them in the sums' columns."""
        amounts = np.empty_like(self._episode_sums)
        amounts[:, 0] = step.rewards
        amounts[:, 1] = 0.0 if step.costs is None else step.costs
        for column, metric in enumerate(self._other_metrics, start=2):
            amounts[:, column] = self._amount_of(metric, step)
        self._episode_sums += amounts
        return amounts

    def _amount_of(self, metric: str, step: Step) -> Any:
        """Return what a step adds to a metric other than the cost, in each slot."""
        if metric == SVR:
            return step.violations
        return step.infos.get("costs", {}).get(metric.removeprefix(PART), 0.0)

    def _signals(self, amounts: Array, env_steps: list[Step]) -> Array:
        """Arrange the amounts in the order of the limits, and put each gap's signal in its place."""
        columns = [self._sum_columns.get(metric, 0) for metric in self._limits]  # A gap's column is overwritten.
        signals = amounts[:, [0, *columns]]
        for metric, gauge in self.gaps.items():
            signals[:, 1 + self._limits.index(metric)] = sum(gauge.signal(step) for step in env_steps)
        return signals

    def _tally_step(self, step: Step) -> None:
        self.tally.steps += self.batch.size
        if step.violations is not None:
            self.tally.violations += int(np.count_nonzero(step.violations))
        if "shield_reason" in step.infos:
            self.tally.cornered += int(np.count_nonzero(cornered(step.infos["shield_reason"])))

    def _tally_costs(self, amounts: Array) -> None:
        for metric, column in self._sum_columns.items():
            spent = amounts[:, column]
            if metric == SVR:  # Only an episode's first violation counts.
                spent = (spent > 0) & (spent == self._episode_sums[:, column])
            self.tally.spent[metric].total += float(spent.sum())

    def _tally_episodes(self, ended: Array, done: Array) -> None:
        """Record the sums of the episodes that ``ended``. Those that were cut short count only as endings."""
        sums = self._episode_sums[ended]
        self.tally.endings += int(np.count_nonzero(done))
        self.tally.returns += sums[:, 0].tolist()
        self.tally.costs += sums[:, 1].tolist()
        for metric, column in self._sum_columns.items():
            spent = np.minimum(sums[:, column], 1.0) if metric == SVR else sums[:, column]
            self.tally.spent[metric].episodes += spent.tolist()

    def take_tally(self) -> Tally:
        """Return the tally, and begin a new one."""
        tally = self.tally
        self.tally = Tally()
        return tally

    def _restart(self, done: Array) -> None:
        """Start new episodes in the slots that are done, and drop the actions that no running episode has taken."""
        self._cut_at[done] = np.inf
        self._start_episodes(done)
        oldest_age = int(self.batch.ages.max())
        while len(self._action_history) > oldest_age:
            self._action_history.popleft()

    def _start_episodes(self, starting: Array) -> None:
        indices = self._episodes_started + np.arange(np.count_nonzero(starting))
        self._episodes_started += len(indices)
        self._episode_sums[starting] = 0.0
        self.observations = self.batch.start(starting, episode_seeds(self._seed, Purpose.TRAINING, indices))

    def get_state(self) -> Tensors:
        """Return the running episodes' seeds and actions, and the sums and observations that those must lead to."""
        return {
            "started": np.array(self._episodes_started),
            "cut_at": self._cut_at.copy(),
            "seeds": self.batch.seeds.copy(),
            "ages": self.batch.ages.copy(),
            "actions": np.array(self._action_history),
            "sums": self._episode_sums.copy(),
            "observations": spaces.as_array(self.batch.observation_space, self.observations).copy(),
        }

    def set_state(self, state: Tensors) -> bool:
        """Restore the running episodes, and return whether they came back exactly. If not, new ones replace them."""
        self._episodes_started = int(state["started"])
        self._cut_at = state["cut_at"].copy()
        self._action_history = deque(state["actions"])
        if self._replay(state["seeds"], state["ages"]):
            replayed = self.get_state()
            if all(np.array_equal(state[name], replayed[name]) for name in replayed):
                return True
        self._action_history.clear()
        self._start_episodes(np.ones(self.batch.size, np.bool_))
        return False

    def _replay(self, seeds: Array, ages: Array) -> bool:
        """Play the saved actions so that all episodes reach their ``ages`` together. Return False if one ends early.

        Until it is time for its saved episode to begin, a slot plays episodes that are thrown away.
        """
        history_length = len(self._action_history)
        start_times = history_length - ages
        starting = np.ones(self.batch.size, np.bool_)
        for t in range(history_length + 1):
            starting = starting | (start_times == t)
            if starting.any():
                self.observations = self.batch.start(starting, seeds[starting])
                self._episode_sums[starting] = 0.0
            if t == history_length:
                break
            step = self.batch.step(self._action_history[t])
            self.observations = step.observations
            self._accumulate(step)
            if (step.ended & (start_times <= t)).any():
                return False
            starting = step.ended
        return True


def _require_no_error(step: Step) -> None:
    for error in step.infos.get("error", ()):
        if error:
            raise RunError(f"the environment reported an error during training: {error}")
