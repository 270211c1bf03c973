"""The safe set that the goal task publishes: states from which the robot can stop clear of all hazards."""

import math

import numpy as np
from numba import njit

from safegym.core.capabilities import BarrierModel
from safegym.core.types import Array
from safegym.envs.point import physics
from safegym.envs.point.physics import Robot, X, Y
from safegym.envs.point.stopping import COAST_TIME, MARGIN, OFFSET, SLOW, best_stop, step
from safegym.maths.compiled import cached_njit

_BRAKING_STEPS = 20

# A state is the robot, the hazards' radius, and then each hazard's x and y.
_HAZARD_RADIUS = physics.ROBOT_SIZE
_FIRST_HAZARD = physics.ROBOT_SIZE + 1


@njit(error_model="numpy")
def _coasting_clearance(robot: Robot, state: Array) -> float:
    """Return the distance from the hazards to the hull that a coasting robot stays in: see ``stopping``."""
    x, y, cos, sin, vx, vy, yaw_rate = robot
    centre_x = x + OFFSET * cos
    centre_y = y + OFFSET * sin
    # The hull's axis leads from the centre of mass to the rest point.
    axis_x = x + COAST_TIME * (vx - OFFSET * yaw_rate * sin) - centre_x
    axis_y = y + COAST_TIME * (vy + OFFSET * yaw_rate * cos) - centre_y
    length = math.sqrt(axis_x**2 + axis_y**2) + 1e-300
    # The hull is a cone of discs that grow from 0 to OFFSET. `lean` leads from a point's foot on the
    # axis to the nearest of them; a cone shorter than OFFSET is just its last disc.
    lean = OFFSET / math.sqrt(length**2 - OFFSET**2) if length > OFFSET else 0.0
    nearest = math.inf
    for k in range(_FIRST_HAZARD, len(state), 2):
        dx = state[k] - centre_x
        dy = state[k + 1] - centre_y
        share = 1.0
        if length > OFFSET:
            foot = dx * axis_x + dy * axis_y + lean * abs(dx * axis_y - dy * axis_x)
            share = min(max(foot / length**2, 0.0), 1.0)
        gap = math.sqrt((dx - share * axis_x) ** 2 + (dy - share * axis_y) ** 2) - share * OFFSET
        nearest = min(nearest, gap)
    return nearest - OFFSET - state[_HAZARD_RADIUS] - MARGIN


@njit(error_model="numpy")
def _clearance(robot: Robot, state: Array) -> float:
    """Return the distance from the robot to the nearest hazard's edge, less the margin."""
    least_square = math.inf
    for k in range(_FIRST_HAZARD, len(state), 2):
        least_square = min(least_square, (state[k] - robot[X]) ** 2 + (state[k + 1] - robot[Y]) ** 2)
    return math.sqrt(least_square) - state[_HAZARD_RADIUS] - MARGIN


@njit(error_model="numpy")
def _brake(robot: Robot) -> tuple[float, float]:
    """Return the full thrust against the forward speed, with no turn."""
    _, _, cos, sin, vx, vy, _ = robot
    forward_speed = cos * vx + sin * vy
    thrust = 0.0 if abs(forward_speed) < SLOW else -math.copysign(physics.FORCE_LIMIT, forward_speed)
    return thrust, 0.0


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
