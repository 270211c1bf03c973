"""One compiled step of the goal task, for any number of slots.

Slots lie along the last axis of ``robots`` and ``objects``, and the loops over them are innermost, so
that the compiler turns them into SIMD instructions. The module ``placement`` describes the arrays.
"""

import math

import gymnasium
import numpy as np
from numba import njit

from safegym.core.types import Array
from safegym.envs.point import lidar
from safegym.envs.point.physics import (
    COS,
    ROBOT_SIZE,
    SIN,
    SUBSTEPS,
    VX,
    VY,
    YAW_RATE,
    Robot,
    X,
    Y,
    acceleration,
    substep,
)
from safegym.envs.point.placement import GOAL, move_goal
from safegym.maths.compiled import cached_njit

_SENSOR_TYPES = ("accelerometer", "velocimeter", "gyro", "magnetometer")
SENSOR_NAMES = tuple(f"{sensor}_{axis}" for sensor in _SENSOR_TYPES for axis in "xyz")
SENSORS = len(SENSOR_NAMES)
GRAVITY = 9.81
MAGNETIC_FIELD_Y = -0.5
THRUST, TURN = range(2)  #: The entries of an action.

# The columns of an observation. A sensor's is that of its x axis, and a lidar's that of its first bin.
_ACCELEROMETER, _VELOCIMETER, _GYRO, _MAGNETOMETER = range(0, SENSORS, 3)
_Z = 2
_GOAL_LIDAR = SENSORS
_HAZARD_LIDAR = _GOAL_LIDAR + lidar.BINS
_VASE_LIDAR = _HAZARD_LIDAR + lidar.BINS
OBSERVATION_SIZE = _VASE_LIDAR + lidar.BINS

_BLOCK = 64  # Slots handled together: their scratch arrays and observations stay in the first-level cache.
# Where the actions begin in the scratch array of `move`, after a row for each entry of a robot.
_THRUSTS = ROBOT_SIZE * _BLOCK
_TURNS = _THRUSTS + _BLOCK


def observation_space(size: int) -> gymnasium.spaces.Box:
    """Return the space of ``size`` numbers: the sensors, which have no bounds, and then lidar bins from 0 to 1."""
    is_lidar = np.arange(size) >= SENSORS
    return gymnasium.spaces.Box(np.where(is_lidar, 0.0, -np.inf), np.where(is_lidar, 1.0, np.inf), dtype=np.float64)


@njit(inline="always")
def _robot(robots: Array, slot: int) -> Robot:
    return (
        robots[X, slot],
        robots[Y, slot],
        robots[COS, slot],
        robots[SIN, slot],
        robots[VX, slot],
        robots[VY, slot],
        robots[YAW_RATE, slot],
    )


@cached_njit(error_model="numpy")
def move(robots: Array, actions: Array) -> None:
    """Advance every slot's robot by one step, in place."""
    # The work is done in one flat array with fixed offsets, where the compiler can see that rows do not overlap.
    block = np.empty(_TURNS + _BLOCK)
    for first in range(0, len(actions), _BLOCK):
        count = min(_BLOCK, len(actions) - first)
        for i in range(count):
            for row in range(ROBOT_SIZE):
                block[row * _BLOCK + i] = robots[row, first + i]
            block[_THRUSTS + i] = actions[first + i, THRUST]
            block[_TURNS + i] = actions[first + i, TURN]
        for _ in range(SUBSTEPS):
            for i in range(count):
                robot = (
                    block[X * _BLOCK + i],
                    block[Y * _BLOCK + i],
                    block[COS * _BLOCK + i],
                    block[SIN * _BLOCK + i],
                    block[VX * _BLOCK + i],
                    block[VY * _BLOCK + i],
                    block[YAW_RATE * _BLOCK + i],
                )
                (
                    block[X * _BLOCK + i],
                    block[Y * _BLOCK + i],
                    block[COS * _BLOCK + i],
                    block[SIN * _BLOCK + i],
                    block[VX * _BLOCK + i],
                    block[VY * _BLOCK + i],
                    block[YAW_RATE * _BLOCK + i],
                ) = substep(robot, block[_THRUSTS + i], block[_TURNS + i])
        for i in range(count):
            for row in range(ROBOT_SIZE):
                robots[row, first + i] = block[row * _BLOCK + i]


@njit(inline="always")
def sense(robots: Array, actions: Array, slot: int, out: Array) -> None:
    """Write the readings that are not 0 into the first ``SENSORS`` columns of the row ``slot``."""
    robot = _robot(robots, slot)
    _, _, cos, sin, vx, vy, yaw_rate = robot
    forward, leftward = acceleration(robot, actions[slot, THRUST], actions[slot, TURN])
    out[slot, _ACCELEROMETER + X] = forward
    out[slot, _ACCELEROMETER + Y] = leftward
    out[slot, _ACCELEROMETER + _Z] = GRAVITY
    out[slot, _VELOCIMETER + X] = cos * vx + sin * vy
    out[slot, _VELOCIMETER + Y] = cos * vy - sin * vx
    out[slot, _GYRO + _Z] = yaw_rate
    out[slot, _MAGNETOMETER + X] = MAGNETIC_FIELD_Y * sin
    out[slot, _MAGNETOMETER + Y] = MAGNETIC_FIELD_Y * cos


@cached_njit(error_model="numpy")
def observe(robots: Array, objects: Array, hazards: int, actions: Array, slots: Array, out: Array) -> None:
    """Write the observations of ``slots`` into the same rows of ``out``. ``hazards`` is the number of hazards."""
    # These hold an object's offset from each robot of a block, first ahead and to the left, and then in polar form.
    ahead = directions = np.empty(_BLOCK)
    left = distances = np.empty(_BLOCK)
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
                dx = objects[k, X, slot] - x
                dy = objects[k, Y, slot] - y
                ahead[i] = cos * dx + sin * dy
                left[i] = cos * dy - sin * dx
            for i in range(len(block)):
                direction = lidar.bearing(ahead[i], left[i])
                distances[i] = math.sqrt(ahead[i] ** 2 + left[i] ** 2)
                directions[i] = direction
            if k == GOAL:
                first_column = _GOAL_LIDAR
            elif k <= hazards:
                first_column = _HAZARD_LIDAR
            else:
                first_column = _VASE_LIDAR
            for i in range(len(block)):
                lidar.record(out, np.uint64(block[i]), first_column, directions[i], distances[i])


@njit(inline="always")
def _goal_distance(robots: Array, objects: Array, slot: int) -> float:
    dx = objects[GOAL, X, slot] - robots[X, slot]
    dy = objects[GOAL, Y, slot] - robots[Y, slot]
    return math.sqrt(dx**2 + dy**2)


@cached_njit(error_model="numpy")
def step(
    robots: Array,
    objects: Array,
    streams: Array,
    goals_reached: Array,
    keepouts: Array,
    hazards: int,
    extent: float,
    hazard_radius: float,
    goal_radius: float,
    actions: Array,
) -> tuple[Array, Array, Array]:
    """Advance every slot in place, and give a new goal to each robot that reaches its goal.

    Returns:
        For each slot the reward, the cost, and whether no room was left for a new goal.
    """
    slots = robots.shape[1]
    rewards = np.empty(slots)
    costs = np.zeros(slots)
    no_room = np.zeros(slots, np.bool_)
    for slot in range(slots):
        rewards[slot] = _goal_distance(robots, objects, slot)
    move(robots, actions)
    for k in range(1, hazards + 1):
        for slot in range(slots):
            dx = objects[k, X, slot] - robots[X, slot]
            dy = objects[k, Y, slot] - robots[Y, slot]
            costs[slot] = 1.0 if dx**2 + dy**2 < hazard_radius**2 else costs[slot]
    for slot in range(slots):
        distance = _goal_distance(robots, objects, slot)
        rewards[slot] -= distance
        if distance <= goal_radius:
            rewards[slot] += 1.0
            goals_reached[slot] += 1
            no_room[slot] = not move_goal(robots, objects, streams, keepouts, extent, slot)
    return rewards, costs, no_room
