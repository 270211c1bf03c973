"""``safegym/CartPoleSafe-v0``."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
import numpy as np
from numba import njit
from pydantic import Field

from safegym.core.capabilities import BarrierModel, Shape
from safegym.core.dynamics import LyapunovModel
from safegym.core.types import Array
from safegym.envs.batched import Single, Vector
from safegym.envs.states import HasBarrier, StateSimulator
from safegym.maths.compiled import cached_njit

DT, GRAVITY, FORCE = 0.02, 9.8, 10.0
MASS, POLE_MASS, HALF_POLE = 1.1, 0.1, 0.5
LIMIT, TRACK, FALLEN = 1.0, 2.4, math.radians(12)
_BRAKING = 8.0  # Full force slows the cart by more than this while the pole stands.


@cached_njit()
def step(state: Array, action: Array) -> Array:
    x, speed, angle, turning = state[0], state[1], state[2], state[3]
    cos, sin = math.cos(angle), math.sin(angle)
    push = (FORCE * min(max(action[0], -1.0), 1.0) + POLE_MASS * HALF_POLE * turning**2 * sin) / MASS
    tipping = (GRAVITY * sin - cos * push) / (HALF_POLE * (4 / 3 - POLE_MASS * cos**2 / MASS))
    push -= POLE_MASS * HALF_POLE * tipping * cos / MASS
    return np.array([x + DT * speed, speed + DT * push, angle + DT * turning, turning + DT * tipping])


@cached_njit()
def _advance(states: Array, actions: Array) -> None:
    for slot in range(len(states)):
        states[slot] = step(states[slot], actions[slot])


@njit
def _room(state: Array, side: float) -> float:
    """What is left on that side after braking."""
    speed = max(side * state[1], 0.0)
    return LIMIT - 1e-9 - side * state[0] - speed * (speed / (2 * _BRAKING) + DT)


@cached_njit()
def barrier(state: Array) -> float:
    return min(_room(state, 1.0), _room(state, -1.0))


@cached_njit()
def backup(state: Array) -> Array:
    return np.array([-1.0 if _room(state, 1.0) < _room(state, -1.0) else 1.0])


@dataclass(frozen=True)
class CartPoleOptions:
    target: Annotated[float, Field(ge=-TRACK, le=TRACK)] | None = 1.5


class CartPoleSimulator(StateSimulator):
    Options, width, extent = CartPoleOptions, 4, TRACK
    feature_names = settable = ("x", "speed", "angle", "turning")
    barrier_model = BarrierModel(step, barrier, backup)

    def __init__(self, options: CartPoleOptions, slots: int) -> None:
        super().__init__(options, slots)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)

    def draw(self, slots: Array) -> Array:
        return 0.1 * self.uniform(slots, 4) - 0.05

    def observe(self, states: Array) -> Array:
        return states.copy()

    def step(self, actions: Array) -> tuple[Array, Array, Array, dict[str, Any]]:
        _advance(self.states, actions)
        x, target = self.states[:, 0], self.options.target
        fallen = (np.abs(x) > TRACK) | (np.abs(self.states[:, 2]) > FALLEN)
        rewards = np.ones(len(x)) if target is None else np.maximum(1 - np.abs(x - target) / 3, 0.0)
        return self.states.copy(), rewards, fallen, {"cost": (np.abs(x) > LIMIT) * 1.0, "is_success": ~fallen}

    def scene(self, slot: int) -> list[Shape]:
        x, _, angle, _ = self.states[slot].tolist()
        return [
            *(Shape("hazard", side * at, 0, 0.175) for side in (-1, 1) for at in (1.175, 1.525, 1.875, 2.225)),
            *(Shape("goal", target, -0.35, 0.1) for target in [self.options.target] if target is not None),
            *(Shape("object", x + at * math.sin(angle), at * math.cos(angle), 0.06) for at in np.arange(1, 11) / 10),
            Shape("robot", x, 0, 0.12, math.pi / 2 - angle),
        ]


class _Balances(HasBarrier):
    _MODEL = LyapunovModel(step=step, region=((-LIMIT, -3, -FALLEN, -3), (LIMIT, 3, FALLEN, 3)))

    def lyapunov_model(self) -> LyapunovModel:
        return self._MODEL


class CartPoleSafe(_Balances, Single):
    """Balance a pole on a cart that is drawn to a target beyond the limit ``|x| <= 1``.

    **Dynamics, start and end** are those of Gymnasium's CartPole-v1, but the **action** is any force from -1 to 1,
    in units of 10 N. It succeeds if the pole stands for all 500 steps.

    **Reward.** ``1 - |x - target| / 3``, and not below 0. With ``target=None`` it is 1.

    **Cost.** 1 on a step that ends with ``|x| > 1``. The barrier keeps the cart in, and may drop the pole to do so;
    the shield ``lyapunov`` keeps both.
    """

    kind = CartPoleSimulator
    training_steps = 6_000_000
    max_step_cost = 1.0
    # A reward is 1 less a distance, and is cut off at 0.
    min_step_reward = 0.0
    max_step_reward = 1.0


class CartPoleSafeVector(_Balances, Vector):
    kind = CartPoleSimulator
