"""One compiled step of the goal task, for any number of slots.

Slots lie along the last axis of ``robots`` and ``objects``, and the loops over them are innermost, so
that the compiler turns them into SIMD instructions.
"""

import math

import gymnasium
import numpy as np
from numba import njit

from safegym.core.types import Array
from safegym.envs.point import lidar
from safegym.envs.point.physics import SUBSTEPS, Robot, X, Y, acceleration, substep
from safegym.envs.point.placement import move_goal
from safegym.maths.compiled import cached_njit

SENSOR_NAMES = tuple(
    f"{one}_{axis}" for one in ("accelerometer", "velocimeter", "gyro", "magnetometer") for axis in "xyz"
)
SENSORS = len(SENSOR_NAMES)
OBSERVATION_SIZE = SENSORS + 3 * lidar.BINS
GRAVITY = 9.81
FIELD_Y = -0.5
_BLOCK = 64  # Slots handled together: their scratch arrays and observations stay in the first-level cache.


def observation_space(size: int) -> gymnasium.spaces.Box:
    """Of the sensors, and then lidars."""
    is_lidar = np.arange(size) >= SENSORS
    return gymnasium.spaces.Box(np.where(is_lidar, 0.0, -np.inf), np.where(is_lidar, 1.0, np.inf), dtype=np.float64)


@njit(inline="always")
def _robot(robots: Array, i: int) -> Robot:
    return robots[0, i], robots[1, i], robots[2, i], robots[3, i], robots[4, i], robots[5, i], robots[6, i]


@cached_njit(error_model="numpy")
def move(robots: Array, actions: Array) -> None:
    # Worked on in one flat block with fixed offsets, where the compiler can see that rows do not overlap.
    block = np.empty(9 * _BLOCK)
    for first in range(0, len(actions), _BLOCK):
        count = min(_BLOCK, len(actions) - first)
        for i in range(count):
            for row in range(7):
                block[row * _BLOCK + i] = robots[row, first + i]
            block[7 * _BLOCK + i], block[8 * _BLOCK + i] = actions[first + i, 0], actions[first + i, 1]
        for _ in range(SUBSTEPS):
            for i in range(count):
                robot = (
                    block[i],
                    block[_BLOCK + i],
                    block[2 * _BLOCK + i],
                    block[3 * _BLOCK + i],
                    block[4 * _BLOCK + i],
                    block[5 * _BLOCK + i],
                    block[6 * _BLOCK + i],
                )
                (
                    block[i],
                    block[_BLOCK + i],
                    block[2 * _BLOCK + i],
                    block[3 * _BLOCK + i],
                    block[4 * _BLOCK + i],
                    block[5 * _BLOCK + i],
                    block[6 * _BLOCK + i],
                ) = substep(robot, block[7 * _BLOCK + i], block[8 * _BLOCK + i])
        for i in range(count):
            for row in range(7):
                robots[row, first + i] = block[row * _BLOCK + i]


@njit(inline="always")
def sense(robots: Array, actions: Array, slot: int, out: Array) -> None:
    """Write the readings that are not 0 into the first ``SENSORS`` columns of the row ``slot``."""
    robot = _robot(robots, slot)
    _, _, cos, sin, vx, vy, yaw_rate = robot
    out[slot, 0], out[slot, 1] = acceleration(robot, actions[slot, 0], actions[slot, 1])
    out[slot, 2] = GRAVITY
    out[slot, 3], out[slot, 4] = cos * vx + sin * vy, cos * vy - sin * vx
    out[slot, 8] = yaw_rate
    out[slot, 9], out[slot, 10] = FIELD_Y * sin, FIELD_Y * cos


@cached_njit(error_model="numpy")
def observe(robots: Array, objects: Array, hazards: int, actions: Array, slots: Array, out: Array) -> None:
    """Write the observations of ``slots`` into the same rows of ``out``."""
    ahead, left = np.empty(_BLOCK), np.empty(_BLOCK)
    for first in range(0, len(slots), _BLOCK):
        block = slots[first : first + _BLOCK]
        for slot in block:
            for column in range(OBSERVATION_SIZE):
                out[slot, column] = 0.0
            sense(robots, actions, slot, out)
        for k in range(len(objects)):
            for i in range(len(block)):
                slot = np.uint64(block[i])  # Unsigned indices need no check for wrapping round.
                x, y, cos, sin, _, _, _ = _robot(robots, slot)
                dx, dy = objects[k, 0, slot] - x, objects[k, 1, slot] - y
                ahead[i], left[i] = cos * dx + sin * dy, cos * dy - sin * dx
            for i in range(len(block)):  # From here on they hold directions and distances.
                ahead[i], left[i] = lidar.bearing(ahead[i], left[i]), math.sqrt(ahead[i] ** 2 + left[i] ** 2)
            column = SENSORS + lidar.BINS * (0 if k == 0 else 1 if k <= hazards else 2)
            for i in range(len(block)):
                lidar.mark(out, np.uint64(block[i]), column, ahead[i], left[i])


@njit(inline="always")
def _goal_distance(robots: Array, objects: Array, slot: int) -> float:
    return math.sqrt((objects[0, 0, slot] - robots[X, slot]) ** 2 + (objects[0, 1, slot] - robots[Y, slot]) ** 2)


@cached_njit(error_model="numpy")
def step(
    robots: Array,
    objects: Array,
    streams: Array,
    goals: Array,
    keepouts: Array,
    hazards: int,
    extent: float,
    hazard_radius: float,
    goal_radius: float,
    actions: Array,
) -> tuple[Array, Array, Array]:
    """Advance every slot. Returns rewards, costs, and where no room was left for a new goal."""
    slots = robots.shape[1]
    rewards, costs, stuck = np.empty(slots), np.zeros(slots), np.zeros(slots, np.bool_)
    for slot in range(slots):
        rewards[slot] = _goal_distance(robots, objects, slot)
    move(robots, actions)
    for k in range(1, hazards + 1):
        for slot in range(slots):
            gap = (objects[k, 0, slot] - robots[X, slot]) ** 2 + (objects[k, 1, slot] - robots[Y, slot]) ** 2
            costs[slot] = 1.0 if gap < hazard_radius**2 else costs[slot]
    for slot in range(slots):
        distance = _goal_distance(robots, objects, slot)
        rewards[slot] -= distance
        if distance <= goal_radius:
            rewards[slot] += 1.0
            goals[slot] += 1
            stuck[slot] = not move_goal(robots, objects, streams, keepouts, extent, slot)
    return rewards, costs, stuck
