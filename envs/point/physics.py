"""The point robot's equations of motion.

The body is a sphere of radius 0.1 with a cube of side 0.1 centred 0.1 ahead, both of density 1, so its
centre of mass lies off the axis that it turns on. A robot is ``(x, y, cos, sin, vx, vy, yaw rate)``,
with the velocity in the world frame.

The yaw servo chatters chaotically, so a last-bit difference grows to a visible one within 30 steps.
Nothing here may use fast-math or the C library's trigonometry: plain IEEE arithmetic gives the same
bits alone, in a vectorised batch and in the shield's model.
"""

import math

from numba import njit

Robot = tuple[float, float, float, float, float, float, float]
X, Y, COS, SIN, VX, VY, YAW_RATE = range(7)
ROBOT_SIZE = 7

RADIUS = 0.1
SUBSTEPS = 10
DT = 0.002
DAMPING = 0.01
YAW_DAMPING = 0.005
GEAR = 0.3
FORCE_LIMIT = 0.05

_SPHERE = 4 / 3 * math.pi * RADIUS**3
_CUBE = 0.1**3
MASS = _SPHERE + _CUBE
MOMENT = _CUBE * 0.1  #: Mass times the distance from the axis to the centre of mass.
INERTIA = 0.4 * _SPHERE * RADIUS**2 + _CUBE * (0.1**2 / 6 + 0.1**2)  #: About the axis.

# Damping is implicit: it joins the inertia. Sideways and yaw motion are coupled through MOMENT.
_DAMPED_MASS = MASS + DT * DAMPING
_DAMPED_INERTIA = INERTIA + DT * YAW_DAMPING
_DAMPED_DETERMINANT = _DAMPED_MASS * _DAMPED_INERTIA - MOMENT**2
_DETERMINANT = MASS * INERTIA - MOMENT**2


@njit(inline="always")
def clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@njit(inline="always")
def _forces(robot: Robot, thrust: float, turn: float) -> tuple[float, float, float]:
    """Forward force, leftward force and yaw torque."""
    _, _, cos, sin, vx, vy, yaw_rate = robot
    forward = GEAR * clip(thrust, FORCE_LIMIT) - DAMPING * (cos * vx + sin * vy) + MOMENT * yaw_rate * yaw_rate
    left = -DAMPING * (cos * vy - sin * vx)
    torque = GEAR * clip(clip(turn, 1.0) - GEAR * yaw_rate, FORCE_LIMIT) - YAW_DAMPING * yaw_rate
    return forward, left, torque


@njit(inline="always")
def substep(robot: Robot, thrust: float, turn: float) -> Robot:
    """One semi-implicit Euler step of ``DT`` seconds."""
    x, y, cos, sin, vx, vy, yaw_rate = robot
    forward, left, torque = _forces(robot, thrust, turn)
    ahead = forward * (DT / _DAMPED_MASS)
    aside = (_DAMPED_INERTIA * left - MOMENT * torque) * (DT / _DAMPED_DETERMINANT)
    yaw_rate += (_DAMPED_MASS * torque - MOMENT * left) * (DT / _DAMPED_DETERMINANT)
    vx += cos * ahead - sin * aside
    vy += sin * ahead + cos * aside
    # The angle is at most 0.04 (see MAX_YAW_RATE), where these series are good to 2e-16.
    angle = DT * yaw_rate
    square = angle * angle
    turn_cos = 1 + square * (-1 / 2 + square * (1 / 24 + square * (-1 / 720)))
    turn_sin = angle * (1 + square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040))))
    new_cos, new_sin = cos * turn_cos - sin * turn_sin, sin * turn_cos + cos * turn_sin
    return x + DT * vx, y + DT * vy, new_cos, new_sin, vx, vy, yaw_rate


@njit(inline="always")
def acceleration(robot: Robot, thrust: float, turn: float) -> tuple[float, float]:
    """What the accelerometer reads, forward and leftward, with the action still applied."""
    forward, left, torque = _forces(robot, thrust, turn)
    return forward * (1 / MASS), (INERTIA * left - MOMENT * torque) * (1 / _DETERMINANT)
