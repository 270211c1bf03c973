"""The safe set that the goal task publishes: states from which the robot can stop clear of all hazards."""

import math

import numpy as np
from numba import njit

from safegym.core.capabilities import BarrierModel
from safegym.core.types import Array
from safegym.envs.point import physics
from safegym.envs.point.physics import Robot
from safegym.envs.point.stopping import COAST_TIME, MARGIN, OFFSET, SLOW, best_stop, step
from safegym.maths.compiled import cached_njit

_BRAKING_STEPS = 20
_RADIUS, _HAZARDS = physics.ROBOT_SIZE, physics.ROBOT_SIZE + 1


@njit(error_model="numpy")
def _coasting_clearance(robot: Robot, state: Array) -> float:
    x, y, cos, sin, vx, vy, yaw_rate = robot
    centre_x, centre_y = x + OFFSET * cos, y + OFFSET * sin
    along_x = x + COAST_TIME * (vx - OFFSET * yaw_rate * sin) - centre_x
    along_y = y + COAST_TIME * (vy + OFFSET * yaw_rate * cos) - centre_y
    length = math.sqrt(along_x**2 + along_y**2) + 1e-300
    # The hull is a cone of discs that grow from 0 to OFFSET. `lean` leads from a point's foot on the
    # axis to the nearest of them; a cone shorter than OFFSET is just its last disc.
    lean = OFFSET / math.sqrt(length**2 - OFFSET**2) if length > OFFSET else 0.0
    nearest = math.inf
    for k in range(_HAZARDS, len(state), 2):
        dx, dy = state[k] - centre_x, state[k + 1] - centre_y
        share = 1.0
        if length > OFFSET:
            foot = dx * along_x + dy * along_y + lean * abs(dx * along_y - dy * along_x)
            share = min(max(foot / length**2, 0.0), 1.0)
        gap = math.sqrt((dx - share * along_x) ** 2 + (dy - share * along_y) ** 2) - share * OFFSET
        nearest = min(nearest, gap)
    return nearest - OFFSET - state[_RADIUS] - MARGIN


@njit(error_model="numpy")
def _clearance(robot: Robot, state: Array) -> float:
    nearest = math.inf
    for k in range(_HAZARDS, len(state), 2):
        nearest = min(nearest, (state[k] - robot[0]) ** 2 + (state[k + 1] - robot[1]) ** 2)
    return math.sqrt(nearest) - state[_RADIUS] - MARGIN


@njit(error_model="numpy")
def _brake(robot: Robot) -> tuple[float, float]:
    _, _, cos, sin, vx, vy, _ = robot
    speed = cos * vx + sin * vy
    return 0.0 if abs(speed) < SLOW else -math.copysign(physics.FORCE_LIMIT, speed), 0.0


@njit(error_model="numpy")
def _best_stop(state: Array) -> tuple[float, tuple[float, float]]:
    return best_stop(state, _clearance, _coasting_clearance, _brake, _BRAKING_STEPS)


@cached_njit()
def barrier(state: Array) -> float:
    return _best_stop(state)[0]


@cached_njit()
def backup(state: Array) -> Array:
    return np.array(_best_stop(state)[1])


MODEL = BarrierModel(step, barrier, backup)
