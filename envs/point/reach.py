"""How fast a point robot that starts at rest can ever be, and what that allows it to earn."""

import math

from safegym.envs.point import physics
from safegym.envs.point.placement import ROBOT_KEEPOUT
from safegym.envs.point.task import GoalOptions

_THRUST = physics.GEAR * physics.FORCE_LIMIT
# Damping balances the servo's greatest torque at a rate of 3. Sideways drag on the offset mass adds less than 0.07.
_TOP_YAW_RATE = 3.1
# Beside drag, the centre of mass feels the thrust, a centrifugal term that the integrator leaves uncancelled, and
# sideways the drag of the axis as that swings round it. It is never faster than where drag balances them all.
_FORWARD_FORCE = _THRUST + physics.MOMENT * _TOP_YAW_RATE**2
_SIDEWAYS_DRAG = physics.DAMPING * physics.MASS_OFFSET + physics.DT * physics.MOMENT * _TOP_YAW_RATE**2
_SIDEWAYS_FORCE = _SIDEWAYS_DRAG * _TOP_YAW_RATE
_TOP_SPEED_OF_MASS = math.hypot(_FORWARD_FORCE, _SIDEWAYS_FORCE) / physics.DAMPING

#: The top speed of the axis, which is the robot's position. It comes to 1.66, and a straight run tends to 1.5.
TOP_SPEED = _TOP_SPEED_OF_MASS + physics.MASS_OFFSET * _TOP_YAW_RATE
_LONGEST_STEP = TOP_SPEED * physics.SUBSTEPS * physics.DT


def goal_task_bounds(options: GoalOptions, steps: float, *, has_costly_vases: bool) -> dict[str, float]:
    """Return the bounds of an episode in a scene that the goal task has drawn."""
    longest_path = _LONGEST_STEP * steps
    # No step gains or loses more than its length, and a goal's edge is at least a keepout from where it finds a robot.
    most_goals = longest_path / ROBOT_KEEPOUT
    bounds = {"min_episode_return": -longest_path, "max_episode_return": longest_path + most_goals}
    if not (options.num_hazards or (has_costly_vases and options.num_vases)):
        bounds["max_episode_cost"] = 0.0
    return bounds
