"""The safe set that the goal task publishes: states from which the robot can stop clear of all hazards.

**Coasting.** Without thrust, momentum is lost only to damping, so the rest point
``q = position + (centre of mass's velocity) * mass / damping`` stays where it is, however the robot
turns. The centre of mass always moves towards a point within ``OFFSET`` of ``q``. So it never leaves
the convex hull of itself and that disc, the hull only shrinks, and the robot's position stays within
``OFFSET`` of it. The hull's distance from the nearest hazard is a barrier that coasting cannot lower.

**Braking.** Coasting from top speed takes 0.78, braking 0.24. So the barrier is the best, over
braking for 0 to ``_BRAKING_STEPS`` steps and then coasting, of the least clearance on the way. The
backup action is the first step of that plan, and what remains of the plan is one of the next state's.

The integrator moves the rest point a little, which ``MARGIN`` covers. The environment judges costs
with code of its own.
"""

import math

import numpy as np
from numba import njit

from safegym.core.protocols import Array, BarrierModel
from safegym.envs.point import physics
from safegym.envs.point.physics import Robot

OFFSET = physics.MOMENT / physics.MASS
MARGIN = 0.005
CEILING = 0.02  #: Clearance beyond this is not told apart, which saves simulating a stop in open ground.
COAST_TIME = physics.MASS / physics.DAMPING
_BRAKING_STEPS = 20
_SLOW = 0.03  # One step of braking takes off about twice this speed.
_RADIUS, _HAZARDS = physics.ROBOT_SIZE, physics.ROBOT_SIZE + 1


@njit(inline="always")
def _robot(state: Array) -> Robot:
    return state[0], state[1], state[2], state[3], state[4], state[5], state[6]


@njit(error_model="numpy")
def _advance(robot: Robot, thrust: float, turn: float) -> Robot:
    for _ in range(physics.SUBSTEPS):
        robot = physics.substep(robot, thrust, turn)
    return robot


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


@njit(inline="always")
def _brake(robot: Robot) -> float:
    _, _, cos, sin, vx, vy, _ = robot
    speed = cos * vx + sin * vy
    return 0.0 if abs(speed) < _SLOW else -math.copysign(physics.FORCE_LIMIT, speed)


@njit(error_model="numpy")
def _best_stop(state: Array) -> tuple[float, float]:
    """The clearance of the best way to stop, and the thrust that it begins with."""
    robot = _robot(state)
    best, first_thrust = _coasting_clearance(robot, state), 0.0
    so_far = CEILING
    for _ in range(_BRAKING_STEPS):
        if best >= so_far or _brake(robot) == 0.0:
            break
        so_far = min(so_far, _clearance(robot, state))
        robot = _advance(robot, _brake(robot), 0.0)
        clearance = min(so_far, _coasting_clearance(robot, state))
        if clearance > best:
            best, first_thrust = clearance, _brake(_robot(state))
    return min(best, CEILING), first_thrust


@njit(cache=True)
def step(state: Array, action: Array) -> Array:
    robot, after = _advance(_robot(state), action[0], action[1]), state.copy()
    for k in range(physics.ROBOT_SIZE):
        after[k] = robot[k]
    return after


@njit(cache=True)
def barrier(state: Array) -> float:
    return _best_stop(state)[0]


@njit(cache=True)
def backup(state: Array) -> Array:
    return np.array([_best_stop(state)[1], 0.0])


MODEL = BarrierModel(step, barrier, backup)
