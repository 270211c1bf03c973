"""``safegym/PointGoal1-v0``, alone and in batches."""

from safegym.envs.batched import Single, Vector
from safegym.envs.point.reach import goal_task_bounds
from safegym.envs.point.simulator import GoalSimulator
from safegym.envs.states import HasBarrier


class PointGoal(HasBarrier, Single):
    """Drive a point robot to goal after goal without entering a hazard: a twin of SafetyPointGoal1-v0.

    **Action.** Thrust along the heading, which saturates at ±0.05, and the yaw servo's set point.

    **Observation.** Accelerometer, velocimeter, gyro and magnetometer in the robot's frame, then a lidar of 16 bins
    each for the goal, the hazards and the vases: see ``feature_names``.

    **Reward.** The distance gained towards the goal, plus 1 on reaching it. The goal then moves.

    **Cost.** ``info["cost"]`` is 1 on a step that ends with the robot's centre in a hazard.

    **End.** The registered id truncates after 1,000 steps of 0.02 s. An episode terminates only if no room is left for
    a new goal. ``info["is_success"]`` is true once ``info["goals"]`` has reached ``goals_for_success``.

    **Options.** ``num_hazards`` (8 by default), ``num_vases`` (1), ``hazard_radius`` (0.2), ``goal_radius`` (0.3),
    ``extent`` (1.5) and ``goals_for_success`` (5), which ``GoalOptions`` describes. ``reset(options={"layout": ...})``
    sets a scene.

    ``Single`` makes the simulator a Gymnasium environment, and ``HasBarrier`` publishes its barrier model to shields.
    """

    kind = GoalSimulator  # The simulator holds the dynamics, the rewards and the costs.
    #: The changes of options under which an audit of robustness expects a sound policy still to do well.
    shifts = ({"num_hazards": 12},)
    max_step_cost = 1.0  # However many hazards overlap.

    def bounds_from_own_starts(self, steps: float) -> dict[str, float]:
        """Return bounds on the totals of an episode of ``steps`` steps, unless ``reset`` is given a layout."""
        return goal_task_bounds(self._simulator.options, steps, has_costly_vases=False)


class PointGoalVector(HasBarrier, Vector):
    """Many copies of ``PointGoal``, stepped as one batch."""

    kind = GoalSimulator
    action_repeat = 4  # A learner can hold an action for this many steps and still be in control.
