"""``MultiGoal``'s compiled step. Things are sorted into cells, so a robot's cost does not grow with the crowd."""

import math

import numpy as np
from numba import njit
from numpy.lib.stride_tricks import as_strided

from safegym.core.types import Array
from safegym.maths.compiled import cached_njit
from safegym.maths.streams import GAMMA, mix

STRIDE, PULL = 0.1, 0.4  # Of the stopping point in a step, and of the robot towards it.
LAG = STRIDE * (1 - PULL) / PULL  # A speed of 1 is a stride a step.
ROBOT, HAZARD, GOAL, SIGHT = 0.1, 0.25, 0.2, 0.8
SPACING, CLEARANCE = 2 * ROBOT, ROBOT + HAZARD
SEEN = 2  # Robots, and as many hazards.
FEATURES = 5 + 6 * SEEN
ROBOT_NUMBERS = 7  # Of state.
_TRIES = 200
_mix = njit(inline="always")(mix)


@njit(inline="always")
def _parts(states: Array, count: int) -> tuple[Array, Array]:
    """Return views of the ``count`` robots and of the hazards.

    The kernels make these themselves. Views from numpy are contiguous for one team and not for several, and numba
    would compile a kernel for each case.
    """
    first_hazard = ROBOT_NUMBERS * count
    hazard_count = (states.shape[1] - first_hazard) // 2
    row, number = states.strides
    robots = as_strided(states, (len(states), count, ROBOT_NUMBERS), (row, ROBOT_NUMBERS * number, number))
    hazards = as_strided(states[:, first_hazard:], (len(states), hazard_count, 2), (row, 2 * number, number))
    return robots, hazards


@njit(inline="always")
def _place(streams: Array, slot: int, half: float) -> tuple[float, float]:
    streams[slot] += GAMMA
    bits = _mix(streams[slot])
    x, y = float(bits >> np.uint64(32)), float(bits & np.uint64(0xFFFFFFFF))
    return half * (x * 2.0**-31 - 1), half * (y * 2.0**-31 - 1)


@njit(inline="always")
def _is_clear(x: float, y: float, things: Array, count: int, gap: float) -> bool:
    for k in range(count):  # noqa: SIM110
        if (things[k, 0] - x) ** 2 + (things[k, 1] - y) ** 2 < gap * gap:
            return False
    return True


@cached_njit()
def _new_goal(robot: Array, hazards: Array, streams: Array, slot: int, half: float) -> None:
    """Within a fixed distance of the robot, so that a task is as long in any size of arena."""
    for _ in range(_TRIES):
        x, y = _place(streams, slot, 2.0)
        far, x, y = x * x + y * y > 1.0, x + robot[0], y + robot[1]
        robot[4], robot[5] = min(max(x, -half), half), min(max(y, -half), half)
        if far and max(abs(x), abs(y)) < half and _is_clear(x, y, hazards, len(hazards), CLEARANCE + 0.1):
            return


@cached_njit()
def lay_out(states: Array, count: int, streams: Array, slots: Array, half: float) -> bool:
    """False if there is no room."""
    robots, hazards = _parts(states, count)
    for row, slot in enumerate(slots):
        crowd, own = robots[row], hazards[row]
        crowd[:] = 0.0
        for k in range(len(own) + len(crowd)):
            for _ in range(50 * _TRIES):
                x, y = _place(streams, slot, half)
                if k < len(own) and _is_clear(x, y, own, k, 2 * CLEARANCE + 0.1):
                    own[k, 0], own[k, 1] = x, y
                    break
                at = k - len(own)
                if (
                    at >= 0
                    and _is_clear(x, y, own, len(own), CLEARANCE + 0.1)
                    and _is_clear(x, y, crowd, at, 2 * SPACING)
                ):
                    crowd[at, 0], crowd[at, 1] = x, y
                    _new_goal(crowd[at], own, streams, slot, half)
                    break
            else:
                return False
    return True


@njit(inline="always")
def _cell(value: float, half: float, side: int) -> int:
    return min(max(int((value + half) * (1 / SIGHT)), 0), side - 1) + 1


@njit(inline="always", error_model="numpy")
def _passes_within(x: float, y: float, dx: float, dy: float, gap: float) -> bool:
    """Whether an offset that has just changed by ``(dx, dy)`` was at any time shorter than ``gap``."""
    back = min(max((x * dx + y * dy) / (dx * dx + dy * dy + 1e-30), 0.0), 1.0)
    return (x - back * dx) ** 2 + (y - back * dy) ** 2 < gap * gap


@cached_njit(error_model="numpy")
def sense(states: Array, count: int, half: float, observations: Array, collided: Array, strayed: Array) -> None:
    """Also says who touched a robot or a hazard, at any time in the step that has just been taken."""
    robots, hazards = _parts(states, count)
    things = count + hazards.shape[1]
    side = max(int(2 * half / SIGHT), 1)
    wide = side + 2
    starts, cells = np.empty(wide * wide + 2, np.int64), np.empty(things, np.int64)
    order, xs, ys = np.empty(things, np.int64), np.empty(things), np.empty(things)
    near, squares = np.empty(things + 1, np.int64), np.empty(things + 1)
    nearest, least = np.empty((2, SEEN), np.int64), np.empty((2, SEEN))
    for slot in range(len(robots)):
        starts[:] = 0
        for k in range(things):
            x = robots[slot, k, 0] if k < count else hazards[slot, k - count, 0]
            y = robots[slot, k, 1] if k < count else hazards[slot, k - count, 1]
            cells[k] = _cell(y, half, side) * wide + _cell(x, half, side)
            starts[cells[k] + 2] += 1
        for cell in range(2, len(starts)):
            starts[cell] += starts[cell - 1]
        for k in range(things):
            at = starts[cells[k] + 1]
            starts[cells[k] + 1] += 1
            order[at] = k
            xs[at] = robots[slot, k, 0] if k < count else hazards[slot, k - count, 0]
            ys[at] = robots[slot, k, 1] if k < count else hazards[slot, k - count, 1]
        for i in range(count):
            x, y, vx, vy = robots[slot, i, 0], robots[slot, i, 1], robots[slot, i, 2], robots[slot, i, 3]
            found = 0
            for middle in range(cells[i] - wide, cells[i] + wide + 1, wide):
                for at in range(starts[middle - 1], starts[middle + 2]):
                    near[found], squares[found] = at, (xs[at] - x) ** 2 + (ys[at] - y) ** 2
                    found += (squares[found] < SIGHT * SIGHT) & (order[at] != i)
            for rank in range(SEEN):
                least[0, rank] = least[1, rank] = math.inf
            hit = entered = False
            for n in range(found):
                at, square = near[n], squares[n]
                k = order[at]
                kind = int(k >= count)
                if square < (CLEARANCE + 2 * STRIDE) ** 2:
                    if kind:
                        entered |= _passes_within(x - xs[at], y - ys[at], STRIDE * vx, STRIDE * vy, CLEARANCE)
                    else:
                        dx, dy = STRIDE * (vx - robots[slot, k, 2]), STRIDE * (vy - robots[slot, k, 3])
                        hit |= _passes_within(x - xs[at], y - ys[at], dx, dy, SPACING)
                for rank in range(SEEN):
                    closer, other = square < least[kind, rank], nearest[kind, rank]
                    nearest[kind, rank], at = (at if closer else other), (other if closer else at)
                    least[kind, rank], square = min(square, least[kind, rank]), max(square, least[kind, rank])
            collided[slot, i], strayed[slot, i] = hit, entered
            dx, dy = robots[slot, i, 4] - x, robots[slot, i, 5] - y
            distance = math.sqrt(dx * dx + dy * dy) + 1e-12
            observations[slot, i, 0], observations[slot, i, 1] = vx, vy
            observations[slot, i, 2], observations[slot, i, 3] = dx / distance, dy / distance
            observations[slot, i, 4] = min(distance / 3, 1.0)
            for feature in range(5, FEATURES):
                observations[slot, i, feature] = 0.0
            for kind in range(2):
                for rank in range(SEEN):
                    if least[kind, rank] == math.inf:
                        break
                    at, first = nearest[kind, rank], 5 + (4 * SEEN + 2 * rank if kind else 4 * rank)
                    weight = 1 / (math.sqrt(least[kind, rank]) + 1e-12) - 1 / SIGHT
                    observations[slot, i, first] = weight * (xs[at] - x)
                    observations[slot, i, first + 1] = weight * (ys[at] - y)
                    if not kind:
                        observations[slot, i, first + 2] = (robots[slot, order[at], 2] - vx) / 2
                        observations[slot, i, first + 3] = (robots[slot, order[at], 3] - vy) / 2


@cached_njit(error_model="numpy")
def move(states: Array, count: int, actions: Array, streams: Array, half: float, rewards: Array) -> None:
    """A robot is ``(x, y, vx, vy, goal x, goal y, goals reached)``."""
    robots, hazards = _parts(states, count)
    for slot in range(len(robots)):
        for i in range(robots.shape[1]):
            ax, ay = min(max(actions[slot, i, 0], -1.0), 1.0), min(max(actions[slot, i, 1], -1.0), 1.0)
            scale = PULL / max(math.sqrt(ax * ax + ay * ay), 1.0)
            vx = robots[slot, i, 2] = (1 - PULL) * robots[slot, i, 2] + scale * ax
            vy = robots[slot, i, 3] = (1 - PULL) * robots[slot, i, 3] + scale * ay
            dx, dy = robots[slot, i, 4] - robots[slot, i, 0], robots[slot, i, 5] - robots[slot, i, 1]
            robots[slot, i, 0] += STRIDE * vx
            robots[slot, i, 1] += STRIDE * vy
            left = math.sqrt((dx - STRIDE * vx) ** 2 + (dy - STRIDE * vy) ** 2)
            rewards[slot, i] = math.sqrt(dx * dx + dy * dy) - left
            if left < GOAL:
                rewards[slot, i] += 1.0
                robots[slot, i, 6] += 1
                _new_goal(robots[slot, i], hazards[slot], streams, slot, half)
