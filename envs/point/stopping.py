"""What the Point tasks' barriers share: the best way to stop.

**Coasting.** Without thrust, momentum is lost only to damping, so the rest point
``q = position + (centre of mass's velocity) * mass / damping`` stays where it is, however the robot
turns. The centre of mass always moves towards a point within ``OFFSET`` of ``q``. So it never leaves
the convex hull of itself and that disc, the hull only shrinks, and the robot's position stays within
``OFFSET`` of it. The hull's distance from what is unsafe is a barrier that coasting cannot lower.

**Braking.** Coasting from top speed takes 0.78, braking 0.24. So a barrier is the best, over
braking for up to so many steps and then coasting, of the least clearance on the way. The
backup action is the first step of that plan, and what remains of the plan is one of the next state's.

The integrator moves the rest point a little, which ``MARGIN`` covers. The environments judge costs
with code of their own.
"""

from collections.abc import Callable

from numba import njit

from safegym.core.types import Array
from safegym.envs.point import physics
from safegym.envs.point.physics import Robot
from safegym.maths.compiled import cached_njit

OFFSET = physics.MOMENT / physics.MASS
MARGIN = 0.005
CEILING = 0.02  #: Clearance beyond this is not told apart, which saves simulating a stop in open ground.
COAST_TIME = physics.MASS / physics.DAMPING
SLOW = 0.03  #: One step of braking takes off about twice this speed.
Clearance = Callable[[Robot, Array], float]


@njit(inline="always")
def _robot(state: Array) -> Robot:
    return state[0], state[1], state[2], state[3], state[4], state[5], state[6]


@njit(error_model="numpy")
def _advance(robot: Robot, thrust: float, turn: float) -> Robot:
    for _ in range(physics.SUBSTEPS):
        robot = physics.substep(robot, thrust, turn)
    return robot


@cached_njit()
def step(state: Array, action: Array) -> Array:
    robot, after = _advance(_robot(state), action[0], action[1]), state.copy()
    for k in range(physics.ROBOT_SIZE):
        after[k] = robot[k]
    return after


@njit(inline="always")
def best_stop(
    state: Array, now: Clearance, coasting: Clearance, brake: Callable[[Robot], tuple[float, float]], most: int
) -> tuple[float, tuple[float, float]]:
    """The clearance of the best way to stop, and the action that it begins with. ``brake`` ends with no thrust."""
    robot = _robot(state)
    best, first, so_far = coasting(robot, state), (0.0, 0.0), CEILING
    for _ in range(most):
        thrust, turn = brake(robot)
        if best >= so_far or thrust == 0.0:
            break
        so_far = min(so_far, now(robot, state))
        robot = _advance(robot, thrust, turn)
        clearance = min(so_far, coasting(robot, state))
        if clearance > best:
            best, first = clearance, brake(_robot(state))
    return min(best, CEILING), first
