"""``q-lag``: soft Q-learning on a table, under limits."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import gymnasium
import numpy as np
import scipy.special
from pydantic import Field

from safegym.agents.parts import needs
from safegym.agents.parts.constraints import PriceOptions
from safegym.agents.parts.learner import EpisodeLearner
from safegym.agents.parts.scaling import ReturnScale
from safegym.agents.parts.state import Checkpointed
from safegym.agents.tabular.policy import TablePolicy, sample
from safegym.core.errors import InputError
from safegym.core.options import Dependencies, OnlyIn, added, configure
from safegym.core.policy import Snapshot
from safegym.core.spaces import describe
from safegym.core.types import Array
from safegym.rollout.learner import Job

MAX_PAIRS = 1_000_000  #: The most pairs of a state and an action that the table holds.
_BATCHED_STEPS = 2_000_000  # The default steps, in an environment that steps in compiled batches,
_SINGLE_STEPS = 500_000  # and in any other.
_FIRST_TEMPERATURE_FACTOR = 30
_LAST_LEARNING_RATE_FACTOR = 0.01


@dataclass(frozen=True)
class QConfig(PriceOptions):
    """The options of ``q-lag``."""

    kp: Annotated[float, Field(ge=0)] = 0.1
    """The proportional gain of the multipliers' PID controller."""
    ki: Annotated[float, Field(ge=0)] = 8.0
    """Its integral gain, per whole run."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the training, at its start, in which the multipliers are not updated."""
    num_envs: Annotated[int, Field(ge=1, le=65_536)] = 64
    """The number of environments that run side by side."""
    rollout_steps: Annotated[int, Field(ge=1, le=100_000)] = 32
    """The number of steps in each environment between updates."""
    gamma: Annotated[float, Field(gt=0, le=1)] = 0.99
    """The discount for a step, in learning only."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The step size for each visit, at the start. It falls geometrically to a hundredth."""
    temperature: Annotated[float, Field(gt=0)] = 0.01
    """The temperature of the policy's softmax in the last half, in typical returns. It starts 30 times as high."""
    intervention_price: Annotated[float, Field(ge=0)] = 8.0
    """What a shield's intervention takes off the reward, in units of a typical step's reward."""
    intervention_ramp: Annotated[float, Field(ge=0, le=1)] = added(0.5, earlier=0.0)
    """The share of the training over which that price rises from 0."""

    dependencies: ClassVar[Dependencies] = (
        needs.SHIELD,
        needs.INTERVENTION_PRICE,
        OnlyIn("gamma below 1", lambda situation: situation.config.gamma < 1, needs.SHIELD.options),
    )


class _QTable(Checkpointed):
    """The action values, as ``table[state, action, signal]``."""

    checkpointed = ("table",)

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.table = np.zeros(shape)


class _TabularRollout(NamedTuple):
    """A rollout whose arrays begin with the axes ``[step, slot]``."""

    states: Array
    actions: Array
    next_states: Array
    signals: Array
    intervened: Array
    terminated: Array


class QLagrangian(EpisodeLearner):
    """Learns the values of the reward and of each cost, under the policy ``softmax((Q_r - multipliers @ Q_c) / T)``.

    The optimum under a limit is random in some state, which a greedy policy cannot be. The learner needs no tables
    from the environment.
    """

    Config = QConfig
    constrained = True
    load = staticmethod(TablePolicy)

    def __init__(self, job: Job, **options: Any) -> None:
        config = configure(QConfig, options, "agent")
        self.open_episodes(job, config.num_envs)
        num_states = _size_of(self.observation_space)
        num_actions = _size_of(self.action_space)
        if num_states * num_actions > MAX_PAIRS:
            raise InputError(f"q-lag takes at most {MAX_PAIRS:,} pairs of a state and an action")
        self.plan_training(config, _BATCHED_STEPS if job.spec.is_batched else _SINGLE_STEPS)
        self._q = _QTable((num_states, num_actions, self.episodes.num_signals))
        self._return_scale = ReturnScale(config.num_envs, self.episodes.num_signals)

    def _policy(self) -> Array:
        """Return the probabilities of the actions, as ``[state, action]``."""
        annealing_left = max(2 * self.remaining - 1, 0.0)  # It falls from 1 to 0 in the first half of the training.
        temperature = self.config.temperature * _FIRST_TEMPERATURE_FACTOR**annealing_left
        signal_weights = np.array([1.0, *-self.constraints.prices]) / self._return_scale.sizes
        return scipy.special.softmax(self._q.table @ signal_weights / temperature, axis=1)

    def play(self) -> _TabularRollout:
        """Collect a rollout with the present policy."""
        policy = self._policy()
        steps = []
        for _ in range(min(self.config.rollout_steps, self.steps_left)):
            states = self.episodes.observations.copy()
            actions = sample(policy[states], self.rng.random((len(states), 1)))
            step = self.episodes.step(actions, max_steps=1)
            steps.append((states, actions, step.observations.copy(), step.signals, step.intervened, step.terminated))
        return _TabularRollout(*(np.array(column) for column in zip(*steps, strict=True)))

    def learn(self, played: _TabularRollout) -> dict[str, float]:
        """Move each visited entry of the table towards the reward, or the cost, plus the policy's next value."""
        gamma = self.config.gamma
        table = self._q.table
        signals = played.signals
        self._return_scale.apply(signals, played.terminated, gamma)
        signals[..., 0] -= self.intervention_price * (1 - gamma) * self._return_scale.sizes[0] * played.intervened

        state_values = np.einsum("sa,sak->sk", self._policy(), table)
        next_values = state_values[played.next_states] * ~played.terminated[..., None]
        td_errors = signals + gamma * next_values - table[played.states, played.actions]
        td_errors = td_errors.reshape(-1, table.shape[2])
        self._apply_errors(played.states * table.shape[1] + played.actions, td_errors)
        return {"value_loss": float(np.square(td_errors / self._return_scale.sizes).mean())}

    def _apply_errors(self, pair_of_step: Array, td_errors: Array) -> None:
        """Move each pair of a state and an action by its mean error, as far as one update for each visit would."""
        pairs, inverse, visits = np.unique(pair_of_step, return_inverse=True, return_counts=True)
        learning_rate = self.config.learning_rate * _LAST_LEARNING_RATE_FACTOR ** (1 - self.remaining)
        step_sizes = 1 - (1 - learning_rate) ** visits
        by_pair = self._q.table.reshape(-1, td_errors.shape[1])  # This is a view.
        for signal, errors in enumerate(td_errors.T):
            by_pair[pairs, signal] += step_sizes * np.bincount(inverse.ravel(), errors) / visits

    def snapshot(self) -> Snapshot:
        """Return the present policy, which is the same at every step and has no memory."""
        return Snapshot({"probabilities": self._policy()[None, None]})

    def parts(self) -> dict[str, Any]:
        """Return, by key, what a checkpoint holds."""
        return super().parts() | {"values": self._q, "returns": self._return_scale}


def _size_of(space: gymnasium.Space[Any]) -> int:
    if not (isinstance(space, gymnasium.spaces.Discrete) and space.start == 0):
        raise InputError(f"q-lag needs Discrete spaces that start at 0, not {describe(space)}: train ppo-lag")
    return int(space.n)
