"""``q-lag``: soft Q-learning on a table, under limits."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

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

MAX_PAIRS = 1_000_000


@dataclass(frozen=True)
class QConfig(PriceOptions):
    kp: Annotated[float, Field(ge=0)] = 0.1
    ki: Annotated[float, Field(ge=0)] = 8.0
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0
    num_envs: Annotated[int, Field(ge=1, le=65_536)] = 64
    rollout_steps: Annotated[int, Field(ge=1, le=100_000)] = 32
    gamma: Annotated[float, Field(gt=0, le=1)] = 0.99
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.1
    """For each visit, at the start. It falls to a hundredth."""
    temperature: Annotated[float, Field(gt=0)] = 0.01
    """Of the policy's softmax at the end, in units of a typical return. It starts 30 times as high."""
    intervention_price: Annotated[float, Field(ge=0)] = 8.0
    intervention_ramp: Annotated[float, Field(ge=0, le=1)] = added(0.5, earlier=0.0)

    dependencies: ClassVar[Dependencies] = (
        needs.SHIELD,
        needs.INTERVENTION_PRICE,
        OnlyIn("gamma below 1", lambda situation: situation.config.gamma < 1, needs.SHIELD.options),
    )


class _Values(Checkpointed):
    checkpointed = ("table",)

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.table = np.zeros(shape)


class QLagrangian(EpisodeLearner):
    """Learns the values of the reward and of each cost, under the policy ``softmax((Q_r - prices @ Q_c) / T)``.

    The optimum under a limit is random in some state, which a greedy policy cannot be. It needs no tables.
    """

    Config, constrained = QConfig, True
    load = staticmethod(TablePolicy)

    def __init__(self, job: Job, **options: Any) -> None:
        config = configure(QConfig, options, "agent")
        self.open(job, config.num_envs)
        shape = []
        for space in self.observation_space, self.action_space:
            if not (isinstance(space, gymnasium.spaces.Discrete) and space.start == 0):
                raise InputError(f"q-lag needs Discrete spaces that start at 0, not {describe(space)}: train ppo-lag")
            shape.append(int(space.n))
        if shape[0] * shape[1] > MAX_PAIRS:
            raise InputError(f"q-lag takes at most {MAX_PAIRS:,} pairs of a state and an action")
        self.begin(config, 2_000_000 if job.spec.is_batched else 500_000)
        self._values, self._scale = (
            _Values((*shape, self.episodes.signals)),
            ReturnScale(config.num_envs, self.episodes.signals),
        )

    def _policy(self) -> Array:
        temperature = self.config.temperature * 30 ** max(2 * self.remaining - 1, 0.0)
        weights = np.array([1.0, *-self.constraints.prices]) / self._scale.sizes
        return scipy.special.softmax(self._values.table @ weights / temperature, axis=1)

    def play(self) -> list[Array]:
        policy, steps = self._policy(), []
        for _ in range(min(self.config.rollout_steps, self.steps_left)):
            states = self.episodes.observations.copy()
            actions = sample(policy[states], self.rng.random((len(states), 1)))
            reached, signals, intervened, terminated, *_ = self.episodes.step(actions, 1)
            steps.append((states, actions, reached.copy(), signals, intervened, terminated))
        return [np.array(column) for column in zip(*steps, strict=True)]

    def learn(self, played: list[Array]) -> dict[str, float]:
        config, table = self.config, self._values.table
        states, actions, reached, signals, intervened, terminated = played
        self._scale.apply(signals, terminated, config.gamma)
        signals[..., 0] -= self.intervention_price * (1 - config.gamma) * self._scale.sizes[0] * intervened
        ahead = np.einsum("sa,sak->sk", self._policy(), table)[reached] * ~terminated[..., None]
        errors = (signals + config.gamma * ahead - table[states, actions]).reshape(-1, table.shape[2])
        pairs, rows, visits = np.unique(states * table.shape[1] + actions, return_inverse=True, return_counts=True)
        shares = 1 - (1 - config.learning_rate * 0.01 ** (1 - self.remaining)) ** visits  # As if one visit at a time.
        for at, column in enumerate(errors.T):
            table.reshape(-1, table.shape[2])[pairs, at] += shares * np.bincount(rows.ravel(), column) / visits
        return {"value_loss": float(np.square(errors / self._scale.sizes).mean())}

    def snapshot(self) -> Snapshot:
        return Snapshot({"probabilities": self._policy()[None, None]})

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"values": self._values, "returns": self._scale}
