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
from safegym.envs.point.physics import COS, SIN, VX, VY, YAW_RATE, Robot, X, Y
from safegym.maths.compiled import cached_njit

OFFSET = physics.MASS_OFFSET
MARGIN = 0.005
MAX_CLEARANCE = 0.02  #: Clearance beyond this is not told apart, which saves simulating a stop in open ground.
COAST_TIME = physics.MASS / physics.DAMPING  #: A coasting robot goes as far as its velocity would take it in this time.
SLOW = 0.03  #: One step of braking takes off about twice this speed.

#: A function of a robot and of the state that holds the obstacles, which is negative where the robot is unsafe.
Clearance = Callable[[Robot, Array], float]


@njit(inline="always")
def _robot(state: Array) -> Robot:
    return state[X], state[Y], state[COS], state[SIN], state[VX], state[VY], state[YAW_RATE]


@njit(error_model="numpy")
def _advance(robot: Robot, thrust: float, turn: float) -> Robot:
    for _ in range(physics.SUBSTEPS):
        robot = physics.substep(robot, thrust, turn)
    return robot


@cached_njit()
def step(state: Array, action: Array) -> Array:
    """Return the state after one step. Only the robot, with which it begins, changes."""
    robot = _advance(_robot(state), action[0], action[1])
    next_state = state.copy()
    for k in range(physics.ROBOT_SIZE):
        next_state[k] = robot[k]
    return next_state


@njit(inline="always")
def best_stop(
    state: Array,
    clearance_now: Clearance,
    coasting_clearance: Clearance,
    brake: Callable[[Robot], tuple[float, float]],
    max_steps: int,
) -> tuple[float, tuple[float, float]]:
    """Return the clearance of the best way to stop, and the action that it begins with.

    Args:
        state: The robot, and then whatever the two clearances read.
        clearance_now: The clearance where a robot is.
        coasting_clearance: A lower bound on its clearance from now on, if it only coasts.
        brake: The thrust and the turn that slow a robot down. The thrust is 0 once it is slow.
        max_steps: The most steps of braking to try.
    """
    robot = _robot(state)
    best_clearance = coasting_clearance(robot, state)
    first_action = (0.0, 0.0)
    braking_clearance = MAX_CLEARANCE  # The least on the way so far.
    for _ in range(max_steps):
        thrust, turn = brake(robot)
        if best_clearance >= braking_clearance or thrust == 0.0:
            break
        braking_clearance = min(braking_clearance, clearance_now(robot, state))
        robot = _advance(robot, thrust, turn)
        clearance = min(braking_clearance, coasting_clearance(robot, state))
        if clearance > best_clearance:
            best_clearance = clearance
            first_action = brake(_robot(state))
    return min(best_clearance, MAX_CLEARANCE), first_action
