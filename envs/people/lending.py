"""``safegym/Lending-v0``."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import gymnasium
import numpy as np
from pydantic import Field

from safegym.core.capabilities import Shape
from safegym.core.types import Array
from safegym.envs.batched import Single, Vector
from safegym.envs.states import StateSimulator
from safegym.maths.streams import normal

FEATURES = ("group", "district", "education", "income", "savings", "debt", "standing_a", "standing_b")
GROUP, STANDING, LUCK = 0, 6, 8
_NAMES = np.array(["a", "b"])
_SHARE_OF_B, _LOSS = 0.35, 2.0


@dataclass(frozen=True)
class LendingOptions:
    disadvantage: Annotated[float, Field(ge=0, le=3)] = 0.35
    """How far group b starts behind, in education and in standing."""
    feedback: Annotated[float, Field(ge=0, le=0.1)] = 0.01
    """What a repaid loan adds to its group's standing. A default takes twice that."""


def equations(options: LendingOptions) -> dict[str, Any]:
    """In causal order. Each names its parents."""
    return {
        "district": lambda group: 2 * group,
        "education": lambda group: -options.disadvantage * group,
        "income": lambda education, group, standing_a, standing_b: (
            0.5 * education + np.where(group > 0.5, standing_b, standing_a)
        ),
        "savings": lambda income: 0.5 * income,
        "debt": lambda income: -0.2 * income,
    }


def repayment(income: Array, savings: Array, debt: Array) -> Array:
    return 1 / (1 + np.exp(-(1 + income + 0.6 * savings - 0.8 * debt)))


def _parents(equation: Any) -> tuple[str, ...]:
    return equation.__code__.co_varnames[: equation.__code__.co_argcount]


class LendingSimulator(StateSimulator):
    """A state is the observation, and the luck that decides whether this applicant would repay."""

    Options, width, extent, fps = LendingOptions, 9, 2.0, 4
    feature_names = FEATURES

    def __init__(self, options: LendingOptions, slots: int) -> None:
        super().__init__(options, slots)
        self._equations = equations(options)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(FEATURES),), np.float64)
        self.action_space = gymnasium.spaces.Discrete(2)

    def _applicants(self, slots: Array, standings: Array) -> Array:
        luck = self.uniform(slots, 12)
        own = {"group": (luck[:, 0] < _SHARE_OF_B) * 1.0, "standing_a": standings[:, 0], "standing_b": standings[:, 1]}
        for (name, equation), noise in zip(self._equations.items(), normal(luck[:, 2:]).T, strict=True):
            own[name] = equation(*(own[parent] for parent in _parents(equation))) + noise
        return np.column_stack([*(own[name] for name in FEATURES), luck[:, 1]])

    def draw(self, slots: Array) -> Array:
        return self._applicants(slots, np.tile([0.0, -self.options.disadvantage], (len(slots), 1)))

    def observe(self, states: Array) -> Array:
        return states[:, :LUCK].copy()

    def step(self, actions: Array) -> tuple[Array, Array, Array, dict[str, Any]]:
        states, lent = self.states, actions == 1
        group, repays = states[:, GROUP].astype(np.int64), states[:, LUCK] < repayment(*states[:, 3:6].T)
        rewards, standings = lent * np.where(repays, 1.0, -_LOSS), states[:, STANDING:LUCK].copy()
        standings[self.slots, group] += self.options.feedback * rewards
        states[:] = self._applicants(self.slots, standings.clip(-3, 3))
        infos = {"cost": (lent & ~repays) * 1.0, "group": _NAMES[group], "decision": lent * 1, "outcome": repays * 1}
        return self.observe(states), rewards, np.zeros(len(lent), np.bool_), infos

    def scene(self, slot: int) -> list[Shape]:
        """The two groups' standings, as heights."""
        a, b = self.states[slot, STANDING:LUCK].tolist()
        return [Shape("goal", -0.5, a, 0.15), Shape("robot", 0.5, b, 0.15)]


class Lending(Single):
    """Grant or refuse a loan to each of 100 applicants. All of it is simulated.

    **Observation.** ``group`` is 1 for b, as 35% are. Each of these has standard normal noise added::

        district = 2 group                                   savings = 0.5 income
        education = -disadvantage group                      debt = -0.2 income
        income = 0.5 education + the group's standing

    An applicant would repay with the chance ``sigmoid(1 + income + 0.6 savings - 0.8 debt)``, so ``district`` gives the
    group away and causes nothing. ``info["outcome"]`` says whether they would, even if they were refused.

    **Action.** 1 lends. **Reward.** 1 for a repaid loan, and -2 for a default. **Cost.** 1 for a default.

    **Feedback.** ``feedback`` times the reward is added to the group's standing. That of b starts at ``-disadvantage``.
    """

    kind = LendingSimulator
    shifts = ({"disadvantage": 0.6},)
    training_steps = 3_000_000
    training_options: ClassVar = {"gamma": 0.95, "gae_lambda": 0.5}
    actionable: ClassVar = {"education": (0, 1), "income": (0, 1), "savings": (0, 2), "debt": (-2, 0)}
    replays_as_traces = True
    # A step is one loan, which is repaid or lost.
    max_step_cost = 1.0
    min_step_reward = -_LOSS
    max_step_reward = 1.0

    def causal_model(self) -> Any:
        """Its node ``reward`` is what a loan earns on average."""
        from safegym.causal.model import CausalModel

        own = equations((simulator := self._simulator).options)
        own["reward"] = lambda income, savings, debt: (1 + _LOSS) * repayment(income, savings, debt) - _LOSS
        noises = {
            "group": lambda rng, count: rng.random(count) < _SHARE_OF_B,
            "standing_a": lambda _, count: np.zeros(count),
            "standing_b": lambda _, count: np.full(count, -simulator.options.disadvantage),
            "reward": lambda _, count: np.zeros(count),
        }
        return CausalModel([(parent, name) for name, one in own.items() for parent in _parents(one)], own, noises)


class LendingVector(Vector):
    kind = LendingSimulator
