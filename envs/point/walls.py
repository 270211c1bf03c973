"""The safe set that the circle task publishes: states from which the robot can stop between the walls."""

import math

import numpy as np
from numba import njit

from safegym.core.capabilities import BarrierModel
from safegym.core.types import Array
from safegym.envs.point import physics
from safegym.envs.point.physics import Robot, X
from safegym.envs.point.stopping import COAST_TIME, MARGIN, OFFSET, SLOW, best_stop, step
from safegym.maths.compiled import cached_njit

WALL = 1.125
_BRAKING_STEPS = 40


@njit(error_model="numpy")
def _coasting_clearance(robot: Robot, state: Array) -> float:
    x, _, cos, sin, vx, _, yaw_rate = robot
    rest = x + COAST_TIME * (vx - OFFSET * yaw_rate * sin)
    return WALL - MARGIN - OFFSET - max(abs(x + OFFSET * cos), abs(rest) + OFFSET)


@njit(error_model="numpy")
def _clearance(robot: Robot, state: Array) -> float:
    return WALL - MARGIN - abs(robot[X])


@njit(error_model="numpy")
def _brake(robot: Robot) -> tuple[float, float]:
    """Only the speed towards a wall matters, so the robot turns to thrust against that."""
    _, _, cos, sin, vx, _, _ = robot
    if abs(vx) < SLOW:
        return 0.0, 0.0
    return -math.copysign(physics.FORCE_LIMIT, vx * cos), physics.clip(-10 * sin * math.copysign(1.0, cos), 1.0)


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
