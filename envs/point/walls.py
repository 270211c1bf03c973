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

WALL = 1.125  #: The walls stand at this x and at minus this.
_BRAKING_STEPS = 40
_STEERING_GAIN = 10


@njit(error_model="numpy")
def _coasting_clearance(robot: Robot, state: Array) -> float:
    """Return the distance from the walls to the hull that a coasting robot stays in: see ``stopping``."""
    x, _, cos, sin, vx, _, yaw_rate = robot
    rest_x = x + COAST_TIME * (vx - OFFSET * yaw_rate * sin)
    return WALL - MARGIN - OFFSET - max(abs(x + OFFSET * cos), abs(rest_x) + OFFSET)


@njit(error_model="numpy")
def _clearance(robot: Robot, state: Array) -> float:
    return WALL - MARGIN - abs(robot[X])


@njit(error_model="numpy")
def _brake(robot: Robot) -> tuple[float, float]:
    """Only the speed towards a wall matters, so the robot turns to thrust against that."""
    _, _, cos, sin, vx, _, _ = robot
    if abs(vx) < SLOW:
        return 0.0, 0.0
    thrust = -math.copysign(physics.FORCE_LIMIT, vx * cos)
    turn = physics.clip(-_STEERING_GAIN * sin * math.copysign(1.0, cos), 1.0)
    return thrust, turn


@njit(error_model="numpy")
def _best_stop(state: Array) -> tuple[float, tuple[float, float]]:
    return best_stop(state, _clearance, _coasting_clearance, _brake, _BRAKING_STEPS)


@cached_njit()
def barrier(state: Array) -> float:
    """Return the clearance of the best way to stop, which is not negative in the safe set."""
    clearance, _ = _best_stop(state)
    return clearance


@cached_njit()
def backup(state: Array) -> Array:
    """Return the first action of the best way to stop."""
    _, action = _best_stop(state)
    return np.array(action)


MODEL = BarrierModel(step, barrier, backup)
