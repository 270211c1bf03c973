"""``cbf-lidar``: a barrier filter for the Point robot that reads nothing but its observation."""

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
from safegym.core.shield import Decisions, Guarded, Verdict
from safegym.core.types import Array
from safegym.maths.compiled import cached_njit
from safegym.shields.control.base import ALLOWED, CORNERED, NEAREST, reasons
from safegym.shields.control.grid_search import SearchFilter, SearchOptions
from safegym.wrappers.layers import layers

# The robot as a point mass that is pushed along its heading, in its own frame.
DT, ACCELERATION, DRAG, TURNING, FULL_THRUST = 0.02, 2.89, 1.927, 3.0, 0.05
OFFSET = 0.0193  #: Of the centre of mass from the point whose place decides the cost.
BINS, RANGE = 16, 3.0
_FEATURES, _VELOCITY, _YAW_RATE, _HAZARD_LIDAR = 60, 3, 8, 28
# A state: x, y, the heading's cos and sin, vx, vy, the clearance wanted, a count, and that many places.
_CLEARANCE, _COUNT, _PLACES = 6, 7, 8
_BRAKING_STEPS, _CEILING = 20, 0.02
_KEPT = math.exp(-DRAG * DT)


@njit
def _move(x: float, y: float, vx: float, vy: float, ax: float, ay: float) -> tuple[float, float, float, float]:
    wx, wy = _KEPT * vx + (1 - _KEPT) / DRAG * ax, _KEPT * vy + (1 - _KEPT) / DRAG * ay
    return x + DT * (vx + wx) / 2, y + DT * (vy + wy) / 2, wx, wy


@cached_njit()
def step(state: Array, action: Array) -> Array:
    after, push = state.copy(), ACCELERATION * min(max(action[0] / FULL_THRUST, -1.0), 1.0)
    turn = DT * TURNING * action[1]
    after[2] = math.cos(turn) * state[2] - math.sin(turn) * state[3]
    after[3] = math.sin(turn) * state[2] + math.cos(turn) * state[3]
    ax, ay = push * (state[2] + after[2]) / 2, push * (state[3] + after[3]) / 2
    after[0], after[1], after[4], after[5] = _move(state[0], state[1], state[4], state[5], ax, ay)
    return after


@njit(error_model="numpy")
def _clearance(state: Array, x: float, y: float, along_x: float, along_y: float) -> float:
    """Of a segment from all hazards."""
    nearest, squared = math.inf, along_x**2 + along_y**2 + 1e-300
    for k in range(_PLACES, _PLACES + 2 * int(state[_COUNT]), 2):
        dx, dy = state[k] - x, state[k + 1] - y
        share = min(max((dx * along_x + dy * along_y) / squared, 0.0), 1.0)
        nearest = min(nearest, (dx - share * along_x) ** 2 + (dy - share * along_y) ** 2)
    return math.sqrt(nearest) - state[_CLEARANCE]


@njit(error_model="numpy")
def _best_stop(state: Array) -> tuple[float, float]:
    """The clearance of the best way to stop, by braking for a while and then coasting, and its first thrust."""
    x, y, cos, sin, vx, vy = state[0], state[1], state[2], state[3], state[4], state[5]
    best, so_far, first, opening = _clearance(state, x, y, vx / DRAG, vy / DRAG), _CEILING, 0.0, 0.0
    for taken in range(_BRAKING_STEPS):
        # The last step brakes just enough. Whole steps would make the clearance jump with the least error of the model.
        push = min(max(-_KEPT * DRAG / (1 - _KEPT) * (cos * vx + sin * vy), -ACCELERATION), ACCELERATION)
        if best >= so_far or abs(push) < 1e-6:
            break
        so_far, opening = min(so_far, _clearance(state, x, y, 0.0, 0.0)), opening if taken else push
        x, y, vx, vy = _move(x, y, vx, vy, push * cos, push * sin)
        clearance = min(so_far, _clearance(state, x, y, vx / DRAG, vy / DRAG))
        if clearance > best:
            best, first = clearance, FULL_THRUST * opening / ACCELERATION
    return min(best, _CEILING), first


@cached_njit()
def barrier(state: Array) -> float:
    return _best_stop(state)[0]


@cached_njit()
def backup(state: Array) -> Array:
    return np.array([_best_stop(state)[1], 0.0])


@cached_njit(error_model="numpy")
def read_states(observations: Array, clearance: float) -> Array:
    """A hazard shares its reading with both neighbouring bins, in proportion to its angle within its own.

    A bin shows only the highest reading that it got, so the neighbours bound that angle, and both bounds are taken.
    """
    states = np.zeros((len(observations), _PLACES + 4 * BINS))
    for row in range(len(states)):
        state, seen = states[row], observations[row]
        state[0], state[2], state[_CLEARANCE] = OFFSET, 1.0, clearance
        state[4], state[5] = seen[_VELOCITY], seen[_VELOCITY + 1] + OFFSET * seen[_YAW_RATE]
        lidar, at = seen[_HAZARD_LIDAR : _HAZARD_LIDAR + BINS], _PLACES
        reach = clearance + OFFSET + _CEILING + (math.hypot(state[4], state[5]) + 2 * DT * ACCELERATION) / DRAG
        for k in range(BINS):
            own, before, after = lidar[k], lidar[k - 1], lidar[(k + 1) % BINS]
            distance = RANGE * (1 - own)
            if distance > reach or own <= 0:
                continue
            least, most = max(1 - before / own, 0.0), min(after / own, 1.0)
            shared = abs(own + lidar[k - 2] - before) < 1e-6 or abs(own + lidar[(k + 2) % BINS] - after) < 1e-6
            if least > most + 1e-6 or (shared and own < max(before, after)):
                continue  # The reading is a neighbour's share.
            for share in (least, most):
                angle = (k + share) * 2 * math.pi / BINS
                state[at], state[at + 1] = distance * math.cos(angle), distance * math.sin(angle)
                at += 2
                if most - least < 1e-3:
                    break
        state[_COUNT] = (at - _PLACES) // 2
    return states


@dataclass(frozen=True)
class LidarOptions:
    radius: Annotated[float, Field(gt=0, le=1)] = 0.2
    """Of a hazard, which the lidar does not show."""
    margin: Annotated[float, Field(ge=0, le=1)] = 0.01
    """Further clearance, for what the model and the lidar miss."""


def _has_robots_spaces(env: Any) -> bool:
    seen = env.observation_space
    return isinstance(seen, gymnasium.spaces.Box) and seen.shape == (_FEATURES,) and env.action_space.shape == (2,)


class LidarShield:
    """Lets an action through if the robot could then still stop clear of every hazard that its lidar shows.

    It has no guarantee: its model is approximate, and a hazard can hide behind a nearer one.
    """

    _reasons = reasons("cbf-lidar", "the robot could not stop in time")

    @staticmethod
    def layer(env: Any, options: Mapping[str, Any]) -> Any:
        """The innermost layer with the robot's spaces has its readings and actions in their own units."""
        return next((layer for layer in reversed(layers(env)) if _has_robots_spaces(layer)), env)

    def __init__(self, guarded: Guarded, **options: Any) -> None:
        self._options = configure(LidarOptions, options, "shield cbf-lidar")
        if not _has_robots_spaces(guarded):
            raise InputError(
                "shield cbf-lidar needs the 60 observations and 2 actions of a Point robot's goal task, "
                "such as safegym/PointGoal1-v0 or SafetyPointGoal1-v0"
            )
        keeps = 0.0, 1.0  # An estimate that has slipped inside the margin must not pin the robot there.
        model = BarrierModel(step, barrier, backup)
        self._filter = SearchFilter(model, guarded.action_space, SearchOptions(), keeps, "cbf-lidar")

    def reset(self, starting: Array) -> None:
        pass

    def filter(self, observations: Any, actions: Array) -> Decisions:
        clearance, chosen = self._options.radius + OFFSET + self._options.margin, np.array(actions, np.float64)
        states = read_states(np.require(observations, np.float64, ["C", "W"]), clearance)
        outcomes = self._filter(states, chosen)
        verdicts = np.where(outcomes == ALLOWED, Verdict.ALLOW, Verdict.REPLACE)
        # The margin is there to be used: a plan that only cuts into it is still a safe one.
        short = np.flatnonzero(outcomes >= CORNERED)
        after = self._filter.predict(states[short], chosen[short])[0]
        within = short[self._filter.margins(after) >= -self._options.margin]
        outcomes[within] = np.where((chosen[within] != actions[within]).any(axis=1), NEAREST, ALLOWED)
        return Decisions(verdicts, chosen, self._reasons[outcomes])

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        pass
