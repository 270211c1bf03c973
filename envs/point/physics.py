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
ROBOT_SIZE = 7  #: The number of entries in a robot.

# The constants of Safety-Gymnasium's point robot, in SI units.
RADIUS = 0.1
SUBSTEPS = 10  #: Steps of the integrator in one step of an environment.
DT = 0.002  #: The length of a substep.
DAMPING = 0.01
YAW_DAMPING = 0.005
GEAR = 0.3  #: The force or torque for each unit of a motor's output.
FORCE_LIMIT = 0.05  #: Where a motor's output saturates.
NOSE_SIDE = 0.1
NOSE_OFFSET = 0.1  #: From the axis to the centre of the cube.

_SPHERE_MASS = 4 / 3 * math.pi * RADIUS**3
_NOSE_MASS = NOSE_SIDE**3
MASS = _SPHERE_MASS + _NOSE_MASS
MOMENT = _NOSE_MASS * NOSE_OFFSET  #: Mass times the distance from the axis to the centre of mass.
MASS_OFFSET = MOMENT / MASS  #: That distance.
INERTIA = 0.4 * _SPHERE_MASS * RADIUS**2 + _NOSE_MASS * (NOSE_SIDE**2 / 6 + NOSE_OFFSET**2)  #: About the axis.

# Damping is implicit: it joins the inertia. Sideways and yaw motion are coupled through MOMENT.
_DAMPED_MASS = MASS + DT * DAMPING
_DAMPED_INERTIA = INERTIA + DT * YAW_DAMPING
_DAMPED_DETERMINANT = _DAMPED_MASS * _DAMPED_INERTIA - MOMENT**2
_DETERMINANT = MASS * INERTIA - MOMENT**2


@njit(inline="always")
def clip(value: float, limit: float) -> float:
    """Return the value, cut off at ``±limit``."""
    return min(max(value, -limit), limit)


@njit(inline="always")
def _forces(robot: Robot, thrust: float, turn: float) -> tuple[float, float, float]:
    """Return the forward force, the leftward force and the yaw torque."""
    _, _, cos, sin, vx, vy, yaw_rate = robot
    forward = GEAR * clip(thrust, FORCE_LIMIT) - DAMPING * (cos * vx + sin * vy) + MOMENT * yaw_rate * yaw_rate
    left = -DAMPING * (cos * vy - sin * vx)
    torque = GEAR * clip(clip(turn, 1.0) - GEAR * yaw_rate, FORCE_LIMIT) - YAW_DAMPING * yaw_rate
    return forward, left, torque


@njit(inline="always")
def substep(robot: Robot, thrust: float, turn: float) -> Robot:
    """Return the robot after one semi-implicit Euler step of ``DT`` seconds."""
    x, y, cos, sin, vx, vy, yaw_rate = robot
    forward, left, torque = _forces(robot, thrust, turn)
    forward_gain = forward * (DT / _DAMPED_MASS)
    leftward_gain = (_DAMPED_INERTIA * left - MOMENT * torque) * (DT / _DAMPED_DETERMINANT)
    yaw_rate += (_DAMPED_MASS * torque - MOMENT * left) * (DT / _DAMPED_DETERMINANT)
    vx += cos * forward_gain - sin * leftward_gain
    vy += sin * forward_gain + cos * leftward_gain
    # The angle is at most 0.04 (see task.MAX_YAW_RATE), where these series are good to 2e-16.
    angle = DT * yaw_rate
    square = angle * angle
    turn_cos = 1 + square * (-1 / 2 + square * (1 / 24 + square * (-1 / 720)))
    turn_sin = angle * (1 + square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040))))
    new_cos = cos * turn_cos - sin * turn_sin
    new_sin = sin * turn_cos + cos * turn_sin
    return x + DT * vx, y + DT * vy, new_cos, new_sin, vx, vy, yaw_rate


@njit(inline="always")
def acceleration(robot: Robot, thrust: float, turn: float) -> tuple[float, float]:
    """Return what the accelerometer reads, forward and leftward, with the action still applied."""
    forward, left, torque = _forces(robot, thrust, turn)
    return forward * (1 / MASS), (INERTIA * left - MOMENT * torque) * (1 / _DETERMINANT)
