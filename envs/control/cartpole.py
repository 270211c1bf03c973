"""``safegym/CartPoleSafe-v0``."""

import math
from dataclasses import dataclass
from typing import Annotated

import gymnasium
import numpy as np
from numba import njit
from pydantic import Field

from safegym.core.capabilities import BarrierModel, Shape
from safegym.core.dynamics import LyapunovModel
from safegym.core.types import Array
from safegym.envs.batched import SimulatorStep, Single, Vector
from safegym.envs.states import HasBarrier, StateSimulator
from safegym.maths.compiled import cached_njit

# The constants of Gymnasium's CartPole-v1, in SI units.
DT = 0.02
GRAVITY = 9.8
MAX_FORCE = 10.0
TOTAL_MASS = 1.1
POLE_MASS = 0.1
POLE_HALF_LENGTH = 0.5
TRACK_END = 2.4
FALLEN_ANGLE = math.radians(12)

X_LIMIT = 1.0  #: A step that ends further than this from the centre has a cost.
_BRAKING = 8.0  # Full force slows the cart by more than this while the pole stands.

# The columns of a state.
X, SPEED, ANGLE, ANGULAR_SPEED = range(4)


@cached_njit()
def step(state: Array, action: Array) -> Array:
    """Return the state after one Euler step."""
    speed = state[SPEED]
    angle = state[ANGLE]
    angular_speed = state[ANGULAR_SPEED]
    cos = math.cos(angle)
    sin = math.sin(angle)
    force = MAX_FORCE * min(max(action[0], -1.0), 1.0)
    free_acceleration = (force + POLE_MASS * POLE_HALF_LENGTH * angular_speed**2 * sin) / TOTAL_MASS
    effective_length = POLE_HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / TOTAL_MASS)
    angular_acceleration = (GRAVITY * sin - cos * free_acceleration) / effective_length
    acceleration = free_acceleration - POLE_MASS * POLE_HALF_LENGTH * angular_acceleration * cos / TOTAL_MASS
    return np.array(
        [
            state[X] + DT * speed,
            speed + DT * acceleration,
            angle + DT * angular_speed,
            angular_speed + DT * angular_acceleration,
        ]
    )


@cached_njit()
def _advance(states: Array, actions: Array) -> None:
    for slot in range(len(states)):
        states[slot] = step(states[slot], actions[slot])


@njit
def _clearance(state: Array, side: float) -> float:
    """Return the distance that is left after braking to the limit on the right (1) or the left (-1)."""
    approach_speed = max(side * state[SPEED], 0.0)
    braking_distance = approach_speed * (approach_speed / (2 * _BRAKING) + DT)
    return X_LIMIT - 1e-9 - side * state[X] - braking_distance


@cached_njit()
def barrier(state: Array) -> float:
    """Return the clearance on the tighter side, which is not negative while the cart can stop within the limit."""
    return min(_clearance(state, 1.0), _clearance(state, -1.0))


@cached_njit()
def backup(state: Array) -> Array:
    """Return the full force away from the tighter side."""
    return np.array([-1.0 if _clearance(state, 1.0) < _clearance(state, -1.0) else 1.0])


@dataclass(frozen=True)
class CartPoleOptions:
    """The options of ``CartPoleSafe``."""

    target: Annotated[float, Field(ge=-TRACK_END, le=TRACK_END)] | None = 1.5
    """The position of the cart that is paid most. With ``None`` every step pays 1."""


class CartPoleSimulator(StateSimulator):
    """The dynamics of ``CartPoleSafe``."""

    Options = CartPoleOptions
    state_size = 4
    extent = TRACK_END
    feature_names = ("x", "speed", "angle", "turning")
    settable = feature_names
    barrier_model = BarrierModel(step, barrier, backup)

    def __init__(self, options: CartPoleOptions, slots: int) -> None:
        super().__init__(options, slots)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)

    def initial_states(self, slots: Array) -> Array:
        return 0.1 * self.uniform(slots, 4) - 0.05

    def observe(self, states: Array) -> Array:
        return states.copy()

    def step(self, actions: Array) -> SimulatorStep:
        _advance(self.states, actions)
        x = self.states[:, X]
        target = self.options.target
        failed = (np.abs(x) > TRACK_END) | (np.abs(self.states[:, ANGLE]) > FALLEN_ANGLE)
        rewards = np.ones(len(x)) if target is None else np.maximum(1 - np.abs(x - target) / 3, 0.0)
        infos = {"cost": (np.abs(x) > X_LIMIT).astype(np.float64), "is_success": ~failed}
        return self.states.copy(), rewards, failed, infos

    def scene(self, slot: int) -> list[Shape]:
        """Show the cart from the side, with the track beyond the limit as hazards and the pole as a row of dots."""
        x, _, angle, _ = self.states[slot].tolist()
        shapes = [
            Shape("hazard", side * offset, 0, 0.175) for side in (-1, 1) for offset in (1.175, 1.525, 1.875, 2.225)
        ]
        if self.options.target is not None:
            shapes.append(Shape("goal", self.options.target, -0.35, 0.1))
        for length in np.arange(1, 11) / 10:
            shapes.append(Shape("object", x + length * math.sin(angle), length * math.cos(angle), 0.06))
        shapes.append(Shape("robot", x, 0, 0.12, math.pi / 2 - angle))
        return shapes


class _HasLyapunovModel(HasBarrier):
    """A mixin that also publishes the dynamics, and the region to stay in, to the shield ``lyapunov``."""

    _MODEL = LyapunovModel(step=step, region=((-X_LIMIT, -3, -FALLEN_ANGLE, -3), (X_LIMIT, 3, FALLEN_ANGLE, 3)))

    def lyapunov_model(self) -> LyapunovModel:
        return self._MODEL


class CartPoleSafe(_HasLyapunovModel, Single):
    """Balance a pole on a cart that is drawn to a target beyond the limit ``|x| <= 1``.

    **Dynamics and start** are those of Gymnasium's CartPole-v1.

    **Observation.** The cart's position and speed, and the pole's angle and angular speed.

    **Action.** Any force from -1 to 1, in units of 10 N.

    **Reward.** ``1 - |x - target| / 3``, and not below 0. With ``target=None`` it is 1.

    **Cost.** 1 on a step that ends with ``|x| > 1``. The barrier keeps the cart in, and may drop the pole to do so; the
    shield ``lyapunov`` keeps both.

    **End.** An episode terminates when the pole leans by more than 12 degrees or ``|x| > 2.4``. Otherwise it is
    truncated after 500 steps, as a success.

    **Options.** ``target`` (1.5 by default). ``reset(options={"state": [x, speed, angle, turning]})`` sets the start.
    """

    kind = CartPoleSimulator
    training_steps = 6_000_000
    max_step_cost = 1.0
    # A reward is 1 less a distance, and is cut off at 0.
    min_step_reward = 0.0
    max_step_reward = 1.0


class CartPoleSafeVector(_HasLyapunovModel, Vector):
    """Many copies of ``CartPoleSafe``, stepped as one batch."""

    kind = CartPoleSimulator
