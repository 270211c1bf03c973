"""``cbf-lidar``: a barrier filter for the Point robot that reads nothing but its observation.

The model is a point mass that is pushed along its heading. Its state is estimated anew from each observation, in the
robot's own frame. The barrier is the clearance from all hazards of the best way to stop.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
import numpy as np
from numba import njit
from pydantic import Field

from safegym.core.capabilities import BarrierModel
from safegym.core.errors import InputError
from safegym.core.options import configure
from safegym.core.shield import Decisions, Guarded
from safegym.core.types import Array
from safegym.maths.compiled import cached_njit
from safegym.shields.control.base import ALLOWED, CORNERED, NEAREST, outcome_reasons, outcome_verdicts
from safegym.shields.control.grid_search import GridSearchFilter, SearchOptions
from safegym.wrappers.layers import layers

# The robot, in metres and seconds.
DT = 0.02  #: The length of a step.
ACCELERATION = 2.89  #: The acceleration at full thrust.
DRAG = 1.927  #: The rate at which the velocity decays.
TURN_RATE = 3.0  #: The radians a second at full steering.
FULL_THRUST = 0.05  #: The forward action at which the motor saturates.
MASS_OFFSET = 0.0193  #: The distance of the centre of mass from the point whose position decides the cost.
_VELOCITY_KEPT = math.exp(-DRAG * DT)  # The share of the velocity that is left after a step of coasting.

# The observation, and where its parts begin.
LIDAR_BINS = 16
LIDAR_RANGE = 3.0
_OBSERVATION_SIZE = 60
_OBSERVED_VELOCITY = 3
_OBSERVED_YAW_RATE = 8
_OBSERVED_HAZARDS = 28

# The entries of a state: the position, the heading's cosine and sine, the velocity, the distance to keep from a
# hazard's centre, the number of places where a hazard may be, and then the x and y of each such place.
_X, _Y, _COS, _SIN, _VX, _VY, _KEEP_OUT, _HAZARD_COUNT, _HAZARDS = range(9)
_STATE_SIZE = _HAZARDS + 4 * LIDAR_BINS  # Each bin gives up to two places.

_MAX_BRAKING_STEPS = 20
_MAX_BARRIER = 0.02  # The barrier is capped here, so that the search for a better way to stop can end early.
_EPSILON = 1e-6
_SAME_ANGLE = 1e-3  # Two angles that differ by less than this share of a bin give one place.
_TINY = 1e-300  # Keeps a divisor above 0.


@njit
def _move(x: float, y: float, vx: float, vy: float, ax: float, ay: float) -> tuple[float, float, float, float]:
    """Return the position and the velocity after one step under the acceleration ``(ax, ay)``."""
    next_vx = _VELOCITY_KEPT * vx + (1 - _VELOCITY_KEPT) / DRAG * ax
    next_vy = _VELOCITY_KEPT * vy + (1 - _VELOCITY_KEPT) / DRAG * ay
    next_x = x + DT * (vx + next_vx) / 2
    next_y = y + DT * (vy + next_vy) / 2
    return next_x, next_y, next_vx, next_vy


@cached_njit()
def step(state: Array, action: Array) -> Array:
    """Return the model's next state under the action ``(thrust, steering)``."""
    next_state = state.copy()
    turn = DT * TURN_RATE * action[1]
    next_state[_COS] = math.cos(turn) * state[_COS] - math.sin(turn) * state[_SIN]
    next_state[_SIN] = math.sin(turn) * state[_COS] + math.cos(turn) * state[_SIN]
    acceleration = ACCELERATION * min(max(action[0] / FULL_THRUST, -1.0), 1.0)
    ax = acceleration * (state[_COS] + next_state[_COS]) / 2
    ay = acceleration * (state[_SIN] + next_state[_SIN]) / 2
    moved = _move(state[_X], state[_Y], state[_VX], state[_VY], ax, ay)
    next_state[_X], next_state[_Y], next_state[_VX], next_state[_VY] = moved
    return next_state


@njit(error_model="numpy")
def _clearance(state: Array, x: float, y: float, along_x: float, along_y: float) -> float:
    """Return by how much the segment from ``(x, y)`` to ``(x + along_x, y + along_y)`` clears all hazards."""
    least_squared_distance = math.inf
    squared_length = along_x**2 + along_y**2 + _TINY
    for k in range(_HAZARDS, _HAZARDS + 2 * int(state[_HAZARD_COUNT]), 2):
        dx = state[k] - x
        dy = state[k + 1] - y
        share = min(max((dx * along_x + dy * along_y) / squared_length, 0.0), 1.0)
        squared_distance = (dx - share * along_x) ** 2 + (dy - share * along_y) ** 2
        least_squared_distance = min(least_squared_distance, squared_distance)
    return math.sqrt(least_squared_distance) - state[_KEEP_OUT]


@njit(error_model="numpy")
def _best_stop(state: Array) -> tuple[float, float]:
    """Find the best way to stop, by braking for some steps and then coasting. Return its clearance and first thrust."""
    x = state[_X]
    y = state[_Y]
    cos = state[_COS]
    sin = state[_SIN]
    vx = state[_VX]
    vy = state[_VY]
    best_clearance = _clearance(state, x, y, vx / DRAG, vy / DRAG)  # This is for coasting at once.
    best_thrust = 0.0
    braking_clearance = _MAX_BARRIER  # The least clearance along the braking path so far.
    first_acceleration = 0.0
    for braking_step in range(_MAX_BRAKING_STEPS):
        # The last step brakes just enough. Whole steps would make the clearance jump with the least error of the model.
        forward_speed = cos * vx + sin * vy
        acceleration_to_stop = -_VELOCITY_KEPT * DRAG / (1 - _VELOCITY_KEPT) * forward_speed
        acceleration = min(max(acceleration_to_stop, -ACCELERATION), ACCELERATION)
        if best_clearance >= braking_clearance or abs(acceleration) < _EPSILON:
            break  # Braking for longer cannot do better.
        if braking_step == 0:
            first_acceleration = acceleration
        braking_clearance = min(braking_clearance, _clearance(state, x, y, 0.0, 0.0))
        x, y, vx, vy = _move(x, y, vx, vy, acceleration * cos, acceleration * sin)
        clearance = min(braking_clearance, _clearance(state, x, y, vx / DRAG, vy / DRAG))
        if clearance > best_clearance:
            best_clearance = clearance
            best_thrust = FULL_THRUST * first_acceleration / ACCELERATION
    return min(best_clearance, _MAX_BARRIER), best_thrust


@cached_njit()
def barrier(state: Array) -> float:
    """Return the clearance of the best way to stop."""
    return _best_stop(state)[0]


@cached_njit()
def backup(state: Array) -> Array:
    """Return the first action of the best way to stop."""
    return np.array([_best_stop(state)[1], 0.0])


@cached_njit(error_model="numpy")
def read_states(observations: Array, keep_out: float) -> Array:
    """Estimate the model's state from each row of observations.

    A hazard shares its reading with both neighbouring bins, in proportion to its angle within its own bin. A bin shows
    only the highest reading that it got, so the neighbours only bound that angle, and a hazard is put at both bounds.

    Args:
        observations: A float64 array of the shape ``[rows, 60]``.
        keep_out: The distance in metres that the robot is to keep from a hazard's centre.
    """
    states = np.zeros((len(observations), _STATE_SIZE))
    for row in range(len(states)):
        state = states[row]
        observation = observations[row]
        state[_X] = MASS_OFFSET
        state[_COS] = 1.0
        state[_VX] = observation[_OBSERVED_VELOCITY]
        state[_VY] = observation[_OBSERVED_VELOCITY + 1] + MASS_OFFSET * observation[_OBSERVED_YAW_RATE]
        state[_KEEP_OUT] = keep_out

        # A hazard beyond this distance cannot matter before the robot has stopped.
        top_speed = math.hypot(state[_VX], state[_VY]) + 2 * DT * ACCELERATION
        reach = keep_out + MASS_OFFSET + _MAX_BARRIER + top_speed / DRAG
        lidar = observation[_OBSERVED_HAZARDS : _OBSERVED_HAZARDS + LIDAR_BINS]
        next_entry = _HAZARDS
        for k in range(LIDAR_BINS):
            reading = lidar[k]
            distance = LIDAR_RANGE * (1 - reading)
            if distance > reach or reading <= 0:
                continue
            previous = lidar[k - 1]
            following = lidar[(k + 1) % LIDAR_BINS]
            # These bound the hazard's angle, as a share of the bin's width.
            least_share = max(1 - previous / reading, 0.0)
            greatest_share = min(following / reading, 1.0)
            # The two shares of a neighbour's hazard add up to that neighbour's reading.
            adds_up = (
                abs(reading + lidar[k - 2] - previous) < _EPSILON
                or abs(reading + lidar[(k + 2) % LIDAR_BINS] - following) < _EPSILON
            )
            if least_share > greatest_share + _EPSILON or (adds_up and reading < max(previous, following)):
                continue  # The reading is a share of a neighbour's hazard.
            for share in (least_share, greatest_share):
                angle = (k + share) * 2 * math.pi / LIDAR_BINS
                state[next_entry] = distance * math.cos(angle)
                state[next_entry + 1] = distance * math.sin(angle)
                next_entry += 2
                if greatest_share - least_share < _SAME_ANGLE:
                    break
        state[_HAZARD_COUNT] = (next_entry - _HAZARDS) // 2
    return states


@dataclass(frozen=True)
class LidarOptions:
    """The options of the shield ``cbf-lidar``, in metres."""

    radius: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The radius of a hazard, which the lidar does not show."""
    margin: Annotated[float, Field(ge=0, le=1)] = 0.01
    """A further clearance, for what the model and the lidar miss."""


def _has_robot_spaces(env: Any) -> bool:
    """Say whether an environment has the observations and actions of a Point robot's goal task."""
    observation_space = env.observation_space
    is_box = isinstance(observation_space, gymnasium.spaces.Box)
    return is_box and observation_space.shape == (_OBSERVATION_SIZE,) and env.action_space.shape == (2,)


class LidarShield:
    """Lets an action through if the robot could then still stop clear of every hazard that its lidar shows.

    It has no guarantee: its model is approximate, and a hazard can hide behind a nearer one.
    """

    _reasons = outcome_reasons("cbf-lidar", "the robot could not stop in time")

    @staticmethod
    def layer(env: Any, options: Mapping[str, Any]) -> Any:
        """Return the innermost layer with the robot's spaces, where readings and actions are in their own units."""
        for layer in reversed(layers(env)):
            if _has_robot_spaces(layer):
                return layer
        return env

    def __init__(self, guarded: Guarded, **options: Any) -> None:
        self._options = configure(LidarOptions, options, "shield cbf-lidar")
        if not _has_robot_spaces(guarded):
            raise InputError(
                "shield cbf-lidar needs the 60 observations and 2 actions of a Point robot's goal task, "
                "such as safegym/PointGoal1-v0 or SafetyPointGoal1-v0"
            )
        self._filter = GridSearchFilter(
            BarrierModel(step, barrier, backup),
            guarded.action_space,
            SearchOptions(),
            "cbf-lidar",
            keep_inside=0.0,
            keep_outside=1.0,  # An estimate that has slipped inside the margin must not pin the robot there.
        )

    def reset(self, starting: Array) -> None:
        """Do nothing, since the shield keeps no history of an episode."""

    def filter(self, observations: Any, actions: Array) -> Decisions:
        """Judge the actions by the states that the observations suggest."""
        keep_out = self._options.radius + MASS_OFFSET + self._options.margin
        states = read_states(np.require(observations, np.float64, ["C", "W"]), keep_out)
        filtered = np.array(actions, np.float64)
        outcomes = self._filter(states, filtered)
        verdicts = outcome_verdicts(outcomes)

        # The margin is there to be used: a way to stop that only cuts into it is still reported as a safe one.
        failed_rows = np.flatnonzero(outcomes >= CORNERED)
        next_states, _ = self._filter.predict(states[failed_rows], filtered[failed_rows])
        rows_in_margin = failed_rows[self._filter.margins(next_states) >= -self._options.margin]
        was_replaced = (filtered[rows_in_margin] != actions[rows_in_margin]).any(axis=1)
        outcomes[rows_in_margin] = np.where(was_replaced, NEAREST, ALLOWED)
        return Decisions(verdicts, filtered, self._reasons[outcomes])

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        """Do nothing, since an approximate model is not checked against real steps."""
