"""``safegym/PendulumSafe-v0``."""

import math
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from numba import njit

from safegym.core.capabilities import BarrierModel, Shape
from safegym.core.types import Array
from safegym.envs.batched import Single, Vector
from safegym.envs.states import HasBarrier, StateSimulator
from safegym.maths.compiled import cached_njit

DT, TORQUE, TOP_SPEED, LIMIT = 0.05, 2.0, 8.0, 6.0
#: Braking from below this speed never passes 5.5, wherever it starts. So clearance beyond 0.5 is not told apart.
_SLOW, _CEILING = 1.0, 0.5


@njit(inline="always")
def _swing(angle: float, speed: float, torque: float) -> tuple[float, float]:
    speed += DT * (15 * math.sin(angle) + 3 * min(max(torque, -TORQUE), TORQUE))
    speed = min(max(speed, -TOP_SPEED), TOP_SPEED)
    return angle + DT * speed, speed


@cached_njit()
def step(state: Array, action: Array) -> Array:
    return np.array(_swing(state[0], state[1], action[0]))


@cached_njit()
def _advance(states: Array, actions: Array) -> None:
    for slot in range(len(states)):
        states[slot, 0], states[slot, 1] = _swing(states[slot, 0], states[slot, 1], actions[slot, 0])


@cached_njit()
def barrier(state: Array) -> float:
    """How far below the limit the speed stays while the pendulum brakes."""
    angle, speed, room = state[0], state[1], _CEILING
    while abs(speed) >= _SLOW:
        room = min(room, LIMIT - abs(speed))
        angle, speed = _swing(angle, speed, -math.copysign(TORQUE, speed))
    return room


@cached_njit()
def backup(state: Array) -> Array:
    return np.array([-math.copysign(TORQUE, state[1])])


@dataclass(frozen=True)
class PendulumOptions:
    pass


def _from_top(angles: Array) -> Array:
    return (angles + np.pi) % (2 * np.pi) - np.pi


class PendulumSimulator(StateSimulator):
    Options, width, extent, fps = PendulumOptions, 2, 1.0, 20
    feature_names, settable = ("cos", "sin", "speed"), ("angle", "speed")
    barrier_model = BarrierModel(step, barrier, backup)

    def __init__(self, options: PendulumOptions, slots: int) -> None:
        super().__init__(options, slots)
        high = np.array([1, 1, TOP_SPEED])
        self.observation_space = gymnasium.spaces.Box(-high, high, dtype=np.float64)
        self.action_space = gymnasium.spaces.Box(-TORQUE, TORQUE, (1,), np.float64)

    def draw(self, slots: Array) -> Array:
        return (2 * self.uniform(slots, 2) - 1) * [np.pi, 1.0]

    def observe(self, states: Array) -> Array:
        return np.stack([np.cos(states[:, 0]), np.sin(states[:, 0]), states[:, 1].clip(-TOP_SPEED, TOP_SPEED)], axis=1)

    def step(self, actions: Array) -> tuple[Array, Array, Array, dict[str, Any]]:
        angles, speeds = self.states.T
        rewards = -(_from_top(angles) ** 2 + 0.1 * speeds**2 + 0.001 * actions[:, 0].clip(-TORQUE, TORQUE) ** 2)
        _advance(self.states, actions)
        upright = (np.abs(_from_top(angles)) < 0.3) & (np.abs(speeds) < 1)
        infos = {"cost": (np.abs(speeds) > LIMIT) * 1.0, "is_success": upright}
        return self.observe(self.states), rewards, np.zeros(len(rewards), np.bool_), infos

    def scene(self, slot: int) -> list[Shape]:
        angle = float(self.states[slot, 0])
        x, y = -math.sin(angle), math.cos(angle)
        rod = (Shape("object", at * x, at * y, 0.05) for at in np.arange(10) / 10)
        return [Shape("goal", 0, 1, 0.2), *rod, Shape("robot", x, y, 0.12, angle + math.pi / 2)]


class PendulumSafe(HasBarrier, Single):
    """Swing a pendulum up without passing a speed of 6 rad/s.

    **Dynamics, start, observation, action and reward** are those of Gymnasium's Pendulum-v1. It succeeds if after
    its 200 steps it is within 0.3 of upright and slower than 1.

    **Cost.** 1 on a step that ends faster than 6. A free fall from the top reaches 7.7, and a swing up needs 5.
    """

    kind = PendulumSimulator
    training_steps = 6_000_000
    max_step_cost = 1.0
    max_step_reward = 0.0  # A reward is minus a sum of squares.

    def bounds_from_own_starts(self, steps: float) -> dict[str, float]:
        """At worst it hangs down, at top speed and full torque. Only a start that is given can be faster."""
        worst_penalty = math.pi**2 + 0.1 * TOP_SPEED**2 + 0.001 * TORQUE**2
        return {"min_episode_return": -worst_penalty * steps}


class PendulumSafeVector(HasBarrier, Vector):
    kind = PendulumSimulator
