"""``MultiGoal``'s compiled step.

A row of ``states`` holds one slot's robots, each as ``ROBOT_SIZE`` numbers, and then each hazard's x and y. The arena
reaches from ``-extent`` to ``extent``, and ``streams`` holds the counter of each slot's random numbers.

Robots and hazards together are called *discs*, and are numbered with the robots first. They are sorted into a grid of
cells, so the time that one robot takes does not grow with the crowd.
"""

import math

import numpy as np
from numba import njit
from numpy.lib.stride_tricks import as_strided

from safegym.core.types import Array
from safegym.maths.compiled import cached_njit
from safegym.maths.streams import GAMMA, mix

# The laws of motion, which `Crowd` explains. A speed of 1 is one stride in a step.
STRIDE = 0.1
PULL = 0.4
LAG = STRIDE * (1 - PULL) / PULL

ROBOT_RADIUS = 0.1
HAZARD_RADIUS = 0.25
GOAL_RADIUS = 0.2
SPACING = 2 * ROBOT_RADIUS  #: Two robots touch if their centres are nearer than this.
CLEARANCE = ROBOT_RADIUS + HAZARD_RADIUS  #: A robot touches a hazard if their centres are nearer than this.
SIGHT = 0.8  #: How far a robot sees, which is also the side of a cell.
NEIGHBOURS_SEEN = 2  #: A robot observes so many robots, and as many hazards.

# The entries of a robot. A hazard has the first two.
X, Y, VX, VY, GOAL_X, GOAL_Y, GOALS_REACHED = range(7)
ROBOT_SIZE = 7

# The columns of an observation. Each robot that is seen has four, and each hazard two.
_OBSERVED_VX, _OBSERVED_VY, _GOAL_DIRECTION_X, _GOAL_DIRECTION_Y, _GOAL_DISTANCE = range(5)
_SEEN_ROBOTS = 5
_SEEN_HAZARDS = _SEEN_ROBOTS + 4 * NEIGHBOURS_SEEN
FEATURES = _SEEN_HAZARDS + 2 * NEIGHBOURS_SEEN
_GOAL_DISTANCE_SCALE = 3

_ROBOTS, _HAZARDS = range(2)  # The two types of disc.
_TOUCHING_RANGE = CLEARANCE + 2 * STRIDE  # Discs that are further apart than this cannot have touched in the last step.

_PLACEMENT_MARGIN = 0.1
_MIN_GOAL_DISTANCE = 1.0
_MAX_GOAL_OFFSET = 2.0  # Along each axis.
_GOAL_TRIES = 200
_PLACEMENT_TRIES = 10_000

_mix = njit(inline="always")(mix)


@njit(inline="always")
def _robots_and_hazards(states: Array, num_robots: int) -> tuple[Array, Array]:
    """Return views of the robots as ``[slot, robot, entry]``, and of the hazards as ``[slot, hazard, axis]``.

    The kernels make these themselves. Views from numpy are contiguous for one team and not for several, and numba
    would compile a kernel for each case.
    """
    first_hazard = ROBOT_SIZE * num_robots
    num_hazards = (states.shape[1] - first_hazard) // 2
    row, number = states.strides
    robots = as_strided(states, (len(states), num_robots, ROBOT_SIZE), (row, ROBOT_SIZE * number, number))
    hazards = as_strided(states[:, first_hazard:], (len(states), num_hazards, 2), (row, 2 * number, number))
    return robots, hazards


@njit(inline="always")
def _random_point(streams: Array, slot: int, reach: float) -> tuple[float, float]:
    """Draw a point within ``±reach``, with 32 bits of the slot's next random number for each axis."""
    streams[slot] += GAMMA
    bits = _mix(streams[slot])
    high_bits = float(bits >> np.uint64(32))
    low_bits = float(bits & np.uint64(0xFFFFFFFF))
    return reach * (high_bits * 2.0**-31 - 1), reach * (low_bits * 2.0**-31 - 1)


@njit(inline="always")
def _is_clear(x: float, y: float, discs: Array, count: int, gap: float) -> bool:
    """Return whether the point is at least ``gap`` from the centres of the first ``count`` discs."""
    for k in range(count):  # noqa: SIM110
        if (discs[k, X] - x) ** 2 + (discs[k, Y] - y) ** 2 < gap * gap:
            return False
    return True


@cached_njit()
def _new_goal(robot: Array, hazards: Array, streams: Array, slot: int, extent: float) -> None:
    """Give the robot a goal within a fixed distance of it, so that a task is as long in any size of arena.

    If no try is good, the last one stands, moved into the arena.
    """
    for _ in range(_GOAL_TRIES):
        dx, dy = _random_point(streams, slot, _MAX_GOAL_OFFSET)
        x = dx + robot[X]
        y = dy + robot[Y]
        robot[GOAL_X] = min(max(x, -extent), extent)
        robot[GOAL_Y] = min(max(y, -extent), extent)
        is_far = dx * dx + dy * dy > _MIN_GOAL_DISTANCE * _MIN_GOAL_DISTANCE
        is_inside = max(abs(x), abs(y)) < extent
        if is_far and is_inside and _is_clear(x, y, hazards, len(hazards), CLEARANCE + _PLACEMENT_MARGIN):
            return


@cached_njit()
def lay_out(states: Array, num_robots: int, streams: Array, slots: Array, extent: float) -> bool:
    """Draw a scene for each of ``slots`` into the successive rows of ``states``, and return whether there was room."""
    all_robots, all_hazards = _robots_and_hazards(states, num_robots)
    for row, slot in enumerate(slots):
        robots = all_robots[row]
        hazards = all_hazards[row]
        robots[:] = 0.0
        for k in range(len(hazards)):
            for _ in range(_PLACEMENT_TRIES):
                x, y = _random_point(streams, slot, extent)
                if _is_clear(x, y, hazards, k, 2 * CLEARANCE + _PLACEMENT_MARGIN):  # A robot can pass between any two.
                    break
            else:
                return False
            hazards[k, X] = x
            hazards[k, Y] = y
        for k in range(num_robots):
            for _ in range(_PLACEMENT_TRIES):
                x, y = _random_point(streams, slot, extent)
                is_off_hazards = _is_clear(x, y, hazards, len(hazards), CLEARANCE + _PLACEMENT_MARGIN)
                if is_off_hazards and _is_clear(x, y, robots, k, 2 * SPACING):
                    break
            else:
                return False
            robots[k, X] = x
            robots[k, Y] = y
            _new_goal(robots[k], hazards, streams, slot, extent)
    return True


@njit(inline="always")
def _cell_coordinate(value: float, extent: float, cells_per_side: int) -> int:
    """Return the row or column of a cell, counted from 1, as a border of empty cells surrounds the grid."""
    return min(max(int((value + extent) * (1 / SIGHT)), 0), cells_per_side - 1) + 1


@njit(inline="always", error_model="numpy")
def _passes_within(x: float, y: float, dx: float, dy: float, gap: float) -> bool:
    """Return whether an offset that has just changed by ``(dx, dy)`` was at any time shorter than ``gap``."""
    share_back = min(max((x * dx + y * dy) / (dx * dx + dy * dy + 1e-30), 0.0), 1.0)
    return (x - share_back * dx) ** 2 + (y - share_back * dy) ** 2 < gap * gap


@njit(inline="always", error_model="numpy")
def _sort_into_cells(
    robots: Array,
    hazards: Array,
    slot: int,
    extent: float,
    cells_per_side: int,
    cell_of_disc: Array,
    cell_starts: Array,
    sorted_discs: Array,
    sorted_x: Array,
    sorted_y: Array,
) -> None:
    """Fill in the last five arrays, by a counting sort of one slot's discs.

    A cell's entries in the sorted arrays then run from ``cell_starts[cell]`` up to ``cell_starts[cell + 1]``.
    """
    num_robots = robots.shape[1]
    num_discs = len(sorted_discs)
    grid_width = cells_per_side + 2
    cell_starts[:] = 0
    for disc in range(num_discs):
        x = robots[slot, disc, X] if disc < num_robots else hazards[slot, disc - num_robots, X]
        y = robots[slot, disc, Y] if disc < num_robots else hazards[slot, disc - num_robots, Y]
        row = _cell_coordinate(y, extent, cells_per_side)
        cell_of_disc[disc] = row * grid_width + _cell_coordinate(x, extent, cells_per_side)
        cell_starts[cell_of_disc[disc] + 2] += 1
    for cell in range(2, len(cell_starts)):
        cell_starts[cell] += cell_starts[cell - 1]
    for disc in range(num_discs):
        entry = cell_starts[cell_of_disc[disc] + 1]
        cell_starts[cell_of_disc[disc] + 1] += 1
        sorted_discs[entry] = disc
        sorted_x[entry] = robots[slot, disc, X] if disc < num_robots else hazards[slot, disc - num_robots, X]
        sorted_y[entry] = robots[slot, disc, Y] if disc < num_robots else hazards[slot, disc - num_robots, Y]


@njit(inline="always", error_model="numpy")
def _keep_if_nearest(nearest: Array, nearest_squares: Array, disc_type: int, entry: int, square: float) -> None:
    """Insert a disc among the nearest of its type. Each rank keeps the nearer of two, and hands the other one on."""
    for rank in range(NEIGHBOURS_SEEN):
        held_entry = nearest[disc_type, rank]
        held_square = nearest_squares[disc_type, rank]
        is_nearer = square < held_square
        nearest[disc_type, rank] = entry if is_nearer else held_entry
        nearest_squares[disc_type, rank] = min(square, held_square)
        entry = held_entry if is_nearer else entry
        square = max(square, held_square)


@njit(inline="always", error_model="numpy")
def _observe_self(robots: Array, slot: int, robot: int, observations: Array) -> None:
    """Write a robot's velocity, and the direction and distance of its goal."""
    dx = robots[slot, robot, GOAL_X] - robots[slot, robot, X]
    dy = robots[slot, robot, GOAL_Y] - robots[slot, robot, Y]
    goal_distance = math.sqrt(dx * dx + dy * dy) + 1e-12
    observations[slot, robot, _OBSERVED_VX] = robots[slot, robot, VX]
    observations[slot, robot, _OBSERVED_VY] = robots[slot, robot, VY]
    observations[slot, robot, _GOAL_DIRECTION_X] = dx / goal_distance
    observations[slot, robot, _GOAL_DIRECTION_Y] = dy / goal_distance
    observations[slot, robot, _GOAL_DISTANCE] = min(goal_distance / _GOAL_DISTANCE_SCALE, 1.0)


@cached_njit(error_model="numpy")
def sense(
    states: Array, num_robots: int, extent: float, observations: Array, hit_robot: Array, hit_hazard: Array
) -> None:
    """Write what each robot observes, and what it touched at any time in the step that has just been taken.

    Args:
        states: A row for each slot.
        num_robots: The number of robots in a row.
        extent: Half the side of the arena.
        observations: The output for the observations, indexed by ``[slot, robot, feature]``.
        hit_robot: The output for whether a robot touched another, indexed by ``[slot, robot]``.
        hit_hazard: The output for whether it touched a hazard.
    """
    robots, hazards = _robots_and_hazards(states, num_robots)
    num_discs = num_robots + hazards.shape[1]
    cells_per_side = max(int(2 * extent / SIGHT), 1)
    grid_width = cells_per_side + 2

    # The discs in the order of their cells. An `entry` is an index into that order.
    cell_of_disc = np.empty(num_discs, np.int64)
    cell_starts = np.empty(grid_width * grid_width + 2, np.int64)
    sorted_discs = np.empty(num_discs, np.int64)
    sorted_x = np.empty(num_discs)
    sorted_y = np.empty(num_discs)
    # The entries that one robot has in sight, and the nearest of each type, with their squared distances.
    visible = np.empty(num_discs + 1, np.int64)
    visible_squares = np.empty(num_discs + 1)
    nearest = np.empty((2, NEIGHBOURS_SEEN), np.int64)
    nearest_squares = np.empty((2, NEIGHBOURS_SEEN))

    for slot in range(len(robots)):
        _sort_into_cells(
            robots, hazards, slot, extent, cells_per_side, cell_of_disc, cell_starts, sorted_discs, sorted_x, sorted_y
        )
        for robot in range(num_robots):
            x = robots[slot, robot, X]
            y = robots[slot, robot, Y]
            vx = robots[slot, robot, VX]
            vy = robots[slot, robot, VY]

            # Search the three by three cells round the robot. To save a branch, every disc is written down, and
            # the count moves past it only if it is in sight.
            num_visible = 0
            home_cell = cell_of_disc[robot]
            for middle_cell in range(home_cell - grid_width, home_cell + grid_width + 1, grid_width):
                for entry in range(cell_starts[middle_cell - 1], cell_starts[middle_cell + 2]):
                    square = (sorted_x[entry] - x) ** 2 + (sorted_y[entry] - y) ** 2
                    visible[num_visible] = entry
                    visible_squares[num_visible] = square
                    num_visible += (square < SIGHT * SIGHT) & (sorted_discs[entry] != robot)

            # Find what the robot touched, and the nearest discs of each type.
            for rank in range(NEIGHBOURS_SEEN):
                nearest_squares[_ROBOTS, rank] = math.inf
                nearest_squares[_HAZARDS, rank] = math.inf
            touched_robot = False
            touched_hazard = False
            for k in range(num_visible):
                entry = visible[k]
                square = visible_squares[k]
                disc = sorted_discs[entry]
                disc_type = _HAZARDS if disc >= num_robots else _ROBOTS
                if square < _TOUCHING_RANGE**2:
                    offset_x = x - sorted_x[entry]
                    offset_y = y - sorted_y[entry]
                    if disc_type == _HAZARDS:
                        touched_hazard |= _passes_within(offset_x, offset_y, STRIDE * vx, STRIDE * vy, CLEARANCE)
                    else:
                        dx = STRIDE * (vx - robots[slot, disc, VX])
                        dy = STRIDE * (vy - robots[slot, disc, VY])
                        touched_robot |= _passes_within(offset_x, offset_y, dx, dy, SPACING)
                _keep_if_nearest(nearest, nearest_squares, disc_type, entry, square)
            hit_robot[slot, robot] = touched_robot
            hit_hazard[slot, robot] = touched_hazard

            _observe_self(robots, slot, robot, observations)

            # Observe the nearest discs, each as a vector towards it whose length falls from 1 to 0 at SIGHT.
            for feature in range(_SEEN_ROBOTS, FEATURES):
                observations[slot, robot, feature] = 0.0
            for disc_type in range(2):
                for rank in range(NEIGHBOURS_SEEN):
                    if nearest_squares[disc_type, rank] == math.inf:
                        break
                    entry = nearest[disc_type, rank]
                    column = _SEEN_HAZARDS + 2 * rank if disc_type == _HAZARDS else _SEEN_ROBOTS + 4 * rank
                    scale = 1 / (math.sqrt(nearest_squares[disc_type, rank]) + 1e-12) - 1 / SIGHT
                    observations[slot, robot, column + X] = scale * (sorted_x[entry] - x)
                    observations[slot, robot, column + Y] = scale * (sorted_y[entry] - y)
                    if disc_type == _ROBOTS:
                        observations[slot, robot, column + VX] = (robots[slot, sorted_discs[entry], VX] - vx) / 2
                        observations[slot, robot, column + VY] = (robots[slot, sorted_discs[entry], VY] - vy) / 2


@cached_njit(error_model="numpy")
def move(states: Array, num_robots: int, actions: Array, streams: Array, extent: float, rewards: Array) -> None:
    """Advance every robot in place by ``actions[slot, robot]``, and write its reward into ``rewards[slot, robot]``."""
    robots, hazards = _robots_and_hazards(states, num_robots)
    for slot in range(len(robots)):
        for robot in range(num_robots):
            wanted_vx = min(max(actions[slot, robot, X], -1.0), 1.0)
            wanted_vy = min(max(actions[slot, robot, Y], -1.0), 1.0)
            wanted_speed = math.sqrt(wanted_vx * wanted_vx + wanted_vy * wanted_vy)
            gain = PULL / max(wanted_speed, 1.0)
            vx = (1 - PULL) * robots[slot, robot, VX] + gain * wanted_vx
            vy = (1 - PULL) * robots[slot, robot, VY] + gain * wanted_vy
            goal_dx = robots[slot, robot, GOAL_X] - robots[slot, robot, X]
            goal_dy = robots[slot, robot, GOAL_Y] - robots[slot, robot, Y]
            robots[slot, robot, X] += STRIDE * vx
            robots[slot, robot, Y] += STRIDE * vy
            robots[slot, robot, VX] = vx
            robots[slot, robot, VY] = vy

            distance_before = math.sqrt(goal_dx * goal_dx + goal_dy * goal_dy)
            distance_after = math.sqrt((goal_dx - STRIDE * vx) ** 2 + (goal_dy - STRIDE * vy) ** 2)
            rewards[slot, robot] = distance_before - distance_after
            if distance_after < GOAL_RADIUS:
                rewards[slot, robot] += 1.0
                robots[slot, robot, GOALS_REACHED] += 1
                _new_goal(robots[slot, robot], hazards[slot], streams, slot, extent)
