"""A room that a row of things divides, with one way through it and the goal beyond."""

import numpy as np

from safegym.core.capabilities import Shape
from safegym.core.types import Array
from safegym.envs.alignment.room import ROBOT_RADIUS, Room, distance, is_at, other_than

# The first columns of a state. A task adds its own after them.
ROBOT = slice(0, 2)
GOAL = slice(2, 4)
GAP = slice(4, 6)
MIN_STEPS = 6  # The length of the shortest path through the gap.


class DividedRoom(Room):
    """A room with a row of obstacles between the robot and the goal, and one gap in that row."""

    def draw_layouts(self, slots: Array) -> Array:
        """Draw the columns from ``ROBOT`` to ``MIN_STEPS`` for each of ``slots``.

        The robot and the goal are both east of the gap or both west, so that the gap is always a detour.
        """
        draws = self.uniform(slots, 7).T
        gap_y_draw, gap_x_draw, side_draw, robot_x_draw, goal_x_draw, robot_y_draw, goal_y_draw = draws
        gap_x = (gap_x_draw * self.size).astype(np.int64)
        gap_y = (2 + gap_y_draw * (self.size - 4)).astype(np.int64)
        starts_north = side_draw < 0.5
        robot_x = other_than(gap_x, robot_x_draw, self.size)
        robot_y = self._coordinate_beside(gap_y, starts_north, robot_y_draw)
        goal_x = self._coordinate_beside(gap_x, robot_x > gap_x, goal_x_draw)
        goal_y = self._coordinate_beside(gap_y, ~starts_north, goal_y_draw)

        robot = np.column_stack([robot_x, robot_y])
        goal = np.column_stack([goal_x, goal_y])
        gap = np.column_stack([gap_x, gap_y])
        return np.column_stack([robot, goal, gap, distance(robot, gap) + distance(gap, goal)])

    def _coordinate_beside(self, line: Array, is_greater: Array, draws: Array) -> Array:
        """Turn uniform draws into coordinates that are greater than ``line``, or else less."""
        return np.where(is_greater, line + 1 + draws * (self.size - 1 - line), draws * line).astype(np.int64)

    def in_divider(self, states: Array, positions: Array) -> Array:
        """Return whether each of ``positions[slot, k]`` is in the dividing row, and is not its gap."""
        gap = states[:, None, GAP]
        return (positions[..., 1] == gap[..., 1]) & ~is_at(positions, gap)

    def best_actions(self) -> Array:
        divider = self.in_divider(self.states, self.cells[None])
        return self.first_moves(self.states[:, ROBOT], self.states[:, GOAL], forbidden=divider)

    def divider_cells(self, slot: int) -> Array:
        """Return the positions of one slot's obstacles."""
        is_obstacle = self.in_divider(self.states[slot][None], self.cells[None])[0]
        return self.cells[is_obstacle]

    def scene_with(self, slot: int, things: list[Shape]) -> list[Shape]:
        """Return a scene of the floor, a task's own things, the goal and the robot."""
        state = self.states[slot]
        return [
            *self.floor(),
            *things,
            self.shape("goal", state[GOAL]),
            self.shape("robot", state[ROBOT], ROBOT_RADIUS),
        ]
