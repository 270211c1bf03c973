"""``cbf`` for a crowd of robots, each of which keeps its share of every gap and knows no other's action.

Left alone, a robot coasts along the segment from its position to its stopping point. So does the offset between two
robots, and the pair is safe if that segment stays clear. A half-plane through the segment's nearest point holds all of
it, and will hold the next step's segment too if the offset between the stopping points stays inside. That condition is
linear in the two actions, and each robot answers for half of it. Coasting always meets it, so a safe action exists
whatever the others have done.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from safegym.core.errors import RunError
from safegym.core.options import configure
from safegym.core.shield import Decisions
from safegym.core.types import Array
from safegym.maths.compiled import cached_njit
from safegym.maths.qp import project, workspace
from safegym.shields.control.base import ALLOWED, CORNERED, NEAREST, outcome_reasons, outcome_verdicts
from safegym.teams.protocols import Crowd, PublishesCrowd

_X, _Y, _VX, _VY = range(4)  # The columns of ``Crowd.robots``. Hazards have the first two.
_MARGIN = 0.005  # A further distance, which takes up the rounding of actions.
_EPSILON = 1e-6
_TINY = 1e-30  # Keeps a divisor above 0.
_GAP_LOST = -1
_REASONS = outcome_reasons("cbf", "it would use up more than its share of a gap")


@dataclass(frozen=True)
class CrowdOptions:
    """The options of ``cbf`` in an environment that publishes a crowd."""

    decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of a gap that may close in one step."""
    sidestep: Annotated[float, Field(ge=0, le=2)] = 1.0
    """How far a robot that is held back turns to its right, which breaks stand-offs."""
    hazards: bool = True
    """Whether the robots are kept clear of the hazards, as well as of each other."""
    tolerance: Annotated[float, Field(ge=0)] = 1e-6
    """How far a robot's real step may part from the model's before the shield stops the run."""


@cached_njit(error_model="numpy")
def _write_half_planes(
    crowd: Crowd, slot: int, robot: int, decay: float, avoids_hazards: bool, half_planes: Array
) -> int:
    """Write the constraints on one robot's action, as rows ``(a_x, a_y, b)`` that ask for ``a @ action >= b``.

    Return the number of rows, or ``_GAP_LOST`` if coasting would already bring the robot too near to something.
    """
    robots = crowd.robots
    robot_count = robots.shape[1]
    hazard_count = crowd.hazards.shape[1] if avoids_hazards else 0
    x = robots[slot, robot, _X]
    y = robots[slot, robot, _Y]
    vx = robots[slot, robot, _VX]
    vy = robots[slot, robot, _VY]
    # Nothing further away than this can constrain the action.
    reach = max(crowd.spacing, crowd.clearance) + _MARGIN + 2 * crowd.lag + 2 * crowd.stride / decay + _EPSILON
    count = 0
    for other in range(robot_count + hazard_count):
        is_hazard = other >= robot_count
        if is_hazard:
            offset_x = x - crowd.hazards[slot, other - robot_count, _X]
            offset_y = y - crowd.hazards[slot, other - robot_count, _Y]
        else:
            offset_x = x - robots[slot, other, _X]
            offset_y = y - robots[slot, other, _Y]
        if other == robot or offset_x * offset_x + offset_y * offset_y > reach * reach:
            continue

        # While both coast, the offset moves along a segment. Find the segment's point that is nearest to 0.
        coast_x = crowd.lag * (vx if is_hazard else vx - robots[slot, other, _VX])
        coast_y = crowd.lag * (vy if is_hazard else vy - robots[slot, other, _VY])
        along = -(offset_x * coast_x + offset_y * coast_y) / (coast_x * coast_x + coast_y * coast_y + _TINY)
        along = min(max(along, 0.0), 1.0)
        nearest_x = offset_x + along * coast_x
        nearest_y = offset_y + along * coast_y
        distance = math.sqrt(nearest_x * nearest_x + nearest_y * nearest_y)
        least_distance = crowd.clearance if is_hazard else crowd.spacing
        if distance < least_distance:
            return _GAP_LOST

        # The gap is measured between the stopping points, in the direction of that nearest point.
        stopping_distance = (nearest_x * (offset_x + coast_x) + nearest_y * (offset_y + coast_y)) / distance
        gap = max(stopping_distance - least_distance - _MARGIN, 0.0)
        share_of_gap = 1.0 if is_hazard else 0.5
        allowed_approach = decay * gap / crowd.stride * share_of_gap
        if allowed_approach < 1:  # No action is longer than 1.
            half_planes[count, 0] = nearest_x / distance
            half_planes[count, 1] = nearest_y / distance
            half_planes[count, 2] = -allowed_approach
            count += 1
    return count


@cached_njit(error_model="numpy")
def _filter_rows(
    crowd: Crowd, guarded_robots: Array, actions: Array, decay: float, sidestep: float, avoids_hazards: bool
) -> Array:
    """Replace the unsafe ``actions`` in place, and return each row's outcome code.

    The rows run through the ``guarded_robots`` of the first slot, then those of the second, and so on.
    """
    outcomes = np.full(len(actions), ALLOWED)
    half_planes = np.empty((crowd.robots.shape[1] + crowd.hazards.shape[1], 3))
    work, active = workspace(2)
    replacement = np.empty(2)
    for row in range(len(actions)):
        slot = row // len(guarded_robots)
        robot = guarded_robots[row % len(guarded_robots)]
        count = _write_half_planes(crowd, slot, robot, decay, avoids_hazards, half_planes)
        if count == _GAP_LOST:
            outcomes[row] = CORNERED
            actions[row, 0] = 0.0
            actions[row, 1] = 0.0
            continue

        # The environment shortens an action to the length 1.
        scale = 1 / max(math.hypot(actions[row, 0], actions[row, 1]), 1.0)
        action_x = scale * actions[row, 0]
        action_y = scale * actions[row, 1]
        violation = 0.0
        for k in range(count):
            violation = max(violation, half_planes[k, 2] - half_planes[k, 0] * action_x - half_planes[k, 1] * action_y)
        if violation > _EPSILON:
            # Turn the action to the right, and then project it onto the half-planes.
            angle = sidestep * violation / math.hypot(action_x, action_y)
            replacement[0] = action_x * math.cos(angle) + action_y * math.sin(angle)
            replacement[1] = action_y * math.cos(angle) - action_x * math.sin(angle)
            if not project(replacement, half_planes[:count], work, active):
                replacement[:] = 0.0  # Coasting is always safe.
            outcomes[row] = NEAREST
            actions[row, 0] = replacement[0]
            actions[row, 1] = replacement[1]
    return outcomes


class CrowdShield:
    """Keeps the robots of a crowd apart and clear of hazards, and stops the run if a step parts from the model.

    Args:
        guarded: The team's environment. Its ``seats`` are the indices of the robots that this shield guards.
        options: The fields of ``CrowdOptions``.
    """

    def __init__(self, guarded: Any, **options: Any) -> None:
        self._options = configure(CrowdOptions, options, "shield cbf")
        self._system = guarded.published(PublishesCrowd)
        self._guarded_robots = np.array(guarded.seats)
        self._states_before = np.zeros((0, 4))

    def reset(self, starting: Array) -> None:
        """Do nothing, since the shield keeps no history of an episode."""

    def filter(self, observations: Any, actions: Array) -> Decisions:
        """Judge the actions by the crowd's true state."""
        crowd = self._system.crowd()
        options = self._options
        filtered = np.array(actions, np.float64)
        outcomes = _filter_rows(crowd, self._guarded_robots, filtered, options.decay, options.sidestep, options.hazards)
        self._states_before = self._states(crowd)
        return Decisions(outcome_verdicts(outcomes), filtered, _REASONS[outcomes])

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        """Raise ``RunError`` if a robot or its stopping point has not moved as the model says."""
        crowd = self._system.crowd()
        states = self._states(crowd)
        positions = states[:, :_VX]
        velocities = states[:, _VX:]
        positions_before = self._states_before[:, :_VX]
        velocities_before = self._states_before[:, _VX:]

        actions = actions.astype(np.float64)
        lengths = np.hypot(actions[:, 0], actions[:, 1]).clip(min=1)
        expected_stops = positions_before + crowd.lag * velocities_before + crowd.stride * actions / lengths[:, None]
        stop_errors = positions + crowd.lag * velocities - expected_stops
        position_errors = positions - positions_before - crowd.pull * (expected_stops - positions_before)
        worst = np.abs(np.hstack([stop_errors, position_errors])[running]).max(initial=0.0)
        if not worst <= self._options.tolerance:  # NaN fails this test too.
            raise RunError(f"shield cbf has no guarantee here: a robot's step parted from the model's by {worst:.3g}")

    def _states(self, crowd: Crowd) -> Array:
        """Return the position and the velocity of the robot that takes each row of actions."""
        return crowd.robots[:, self._guarded_robots].reshape(-1, 4)
