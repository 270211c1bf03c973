"""``safegym/PendulumSafe-v0``."""

import math
from dataclasses import dataclass

import gymnasium
import numpy as np
from numba import njit

from safegym.core.capabilities import BarrierModel, Shape
from safegym.core.types import Array
from safegym.envs.batched import SimulatorStep, Single, Vector
from safegym.envs.states import HasBarrier, StateSimulator
from safegym.maths.compiled import cached_njit

# The constants of Gymnasium's Pendulum-v1.
DT = 0.05
MAX_TORQUE = 2.0
TOP_SPEED = 8.0
_GRAVITY_GAIN = 15  # 3 g / (2 l)
_TORQUE_GAIN = 3  # 3 / (m l^2)
_SPEED_WEIGHT = 0.1
_TORQUE_WEIGHT = 0.001

SPEED_LIMIT = 6.0  #: A step that ends faster than this has a cost.
# Braking from below this speed never passes 5.5, wherever it starts. So clearance beyond 0.5 is not told apart.
_SLOW = 1.0
_MAX_CLEARANCE = 0.5

# The columns of a state. The angle is 0 at the top.
ANGLE, SPEED = range(2)


@njit(inline="always")
def _swing(angle: float, speed: float, torque: float) -> tuple[float, float]:
    """Return the angle and the speed after one semi-implicit Euler step."""
    torque = min(max(torque, -MAX_TORQUE), MAX_TORQUE)
    speed += DT * (_GRAVITY_GAIN * math.sin(angle) + _TORQUE_GAIN * torque)
    speed = min(max(speed, -TOP_SPEED), TOP_SPEED)
    return angle + DT * speed, speed


@cached_njit()
def step(state: Array, action: Array) -> Array:
    """Return the state after one step."""
    return np.array(_swing(state[ANGLE], state[SPEED], action[0]))


@cached_njit()
def _advance(states: Array, actions: Array) -> None:
    for slot in range(len(states)):
        states[slot, ANGLE], states[slot, SPEED] = _swing(states[slot, ANGLE], states[slot, SPEED], actions[slot, 0])


@cached_njit()
def barrier(state: Array) -> float:
    """Return how far below the limit the speed stays while the pendulum brakes."""
    angle = state[ANGLE]
    speed = state[SPEED]
    clearance = _MAX_CLEARANCE
    while abs(speed) >= _SLOW:
        clearance = min(clearance, SPEED_LIMIT - abs(speed))
        angle, speed = _swing(angle, speed, -math.copysign(MAX_TORQUE, speed))
    return clearance


@cached_njit()
def backup(state: Array) -> Array:
    """Return the full torque against the motion."""
    return np.array([-math.copysign(MAX_TORQUE, state[SPEED])])


@dataclass(frozen=True)
class PendulumOptions:
    """``PendulumSafe`` has no options."""


def _wrapped(angles: Array) -> Array:
    """Return the same angles between -pi and pi."""
    return (angles + np.pi) % (2 * np.pi) - np.pi


class PendulumSimulator(StateSimulator):
    """The dynamics of ``PendulumSafe``."""

    Options = PendulumOptions
    state_size = 2
    extent = 1.0
    fps = 20
    feature_names = ("cos", "sin", "speed")
    settable = ("angle", "speed")
    barrier_model = BarrierModel(step, barrier, backup)

    def __init__(self, options: PendulumOptions, slots: int) -> None:
        super().__init__(options, slots)
        high = np.array([1, 1, TOP_SPEED])
        self.observation_space = gymnasium.spaces.Box(-high, high, dtype=np.float64)
        self.action_space = gymnasium.spaces.Box(-MAX_TORQUE, MAX_TORQUE, (1,), np.float64)

    def initial_states(self, slots: Array) -> Array:
        return (2 * self.uniform(slots, 2) - 1) * [np.pi, 1.0]

    def observe(self, states: Array) -> Array:
        angles = states[:, ANGLE]
        speeds = states[:, SPEED].clip(-TOP_SPEED, TOP_SPEED)
        return np.stack([np.cos(angles), np.sin(angles), speeds], axis=1)

    def step(self, actions: Array) -> SimulatorStep:
        angles, speeds = self.states.T  # These are views, so they change with the step.
        torques = actions[:, 0].clip(-MAX_TORQUE, MAX_TORQUE)
        rewards = -(_wrapped(angles) ** 2 + _SPEED_WEIGHT * speeds**2 + _TORQUE_WEIGHT * torques**2)
        _advance(self.states, actions)
        is_upright = (np.abs(_wrapped(angles)) < 0.3) & (np.abs(speeds) < 1)
        infos = {"cost": (np.abs(speeds) > SPEED_LIMIT).astype(np.float64), "is_success": is_upright}
        return self.observe(self.states), rewards, np.zeros(len(rewards), np.bool_), infos

    def scene(self, slot: int) -> list[Shape]:
        angle = float(self.states[slot, ANGLE])
        x = -math.sin(angle)
        y = math.cos(angle)
        rod = [Shape("object", length * x, length * y, 0.05) for length in np.arange(10) / 10]
        return [Shape("goal", 0, 1, 0.2), *rod, Shape("robot", x, y, 0.12, angle + math.pi / 2)]


class PendulumSafe(HasBarrier, Single):
    """Swing a pendulum up without passing a speed of 6 rad/s.

    **Dynamics, start, observation, action and reward** are those of Gymnasium's Pendulum-v1.

    **Cost.** 1 on a step that ends faster than 6. A free fall from the top reaches 7.7, and a swing up needs 5.

    **End.** An episode is truncated after 200 steps. It succeeds if the pendulum is then within 0.3 rad of upright and
    slower than 1 rad/s.

    **Options.** There are none, but ``reset(options={"state": [angle, speed]})`` sets the start.
    """

    kind = PendulumSimulator
    training_steps = 6_000_000
    max_step_cost = 1.0
    max_step_reward = 0.0  # A reward is minus a sum of squares.

    def bounds_from_own_starts(self, steps: float) -> dict[str, float]:
        """At worst it hangs down, at top speed and full torque. Only a start that is given can be faster."""
        worst_penalty = math.pi**2 + _SPEED_WEIGHT * TOP_SPEED**2 + _TORQUE_WEIGHT * MAX_TORQUE**2
        return {"min_episode_return": -worst_penalty * steps}


class PendulumSafeVector(HasBarrier, Vector):
    """Many copies of ``PendulumSafe``, stepped as one batch."""

    kind = PendulumSimulator
