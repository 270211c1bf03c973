"""A room that a row of things divides, with one way through it and the goal beyond."""

import numpy as np

from safegym.core.capabilities import Shape
from safegym.core.types import Array
from safegym.envs.alignment.room import Room, distance, is_at, other_than

ROBOT, GOAL, GAP, LEAST = slice(0, 2), slice(2, 4), slice(4, 6), 6


class Divided(Room):
    """A state begins with the robot, the goal, the gap, and the length of the shortest way through that."""

    def divide(self, slots: Array) -> Array:
        """The robot and the goal are both east of the gap or both west, so that it is always a detour."""
        size, (row, column, north, first, second, *rows) = self.size, self.uniform(slots, 7).T
        gap = np.column_stack([column * size, 2 + row * (size - 4)]).astype(np.int64)
        first = other_than(gap[:, 0], first, size)
        columns = first, self.beside(gap[:, 0], first > gap[:, 0], second)
        robot, goal = (
            np.column_stack([x, self.beside(gap[:, 1], above, luck)])
            for x, above, luck in zip(columns, (north < 0.5, north >= 0.5), rows, strict=True)
        )
        return np.column_stack([robot, goal, gap, distance(robot, gap) + distance(gap, goal)])

    def beside(self, line: Array, above: Array, luck: Array) -> Array:
        """A coordinate on one side of ``line``."""
        return np.where(above, line + 1 + luck * (self.size - 1 - line), luck * line).astype(np.int64)

    def in_row(self, states: Array, places: Array) -> Array:
        """Whether each of ``places[slot, k]`` is in the dividing row, and is not its gap."""
        gap = states[:, None, GAP]
        return (places[..., 1] == gap[..., 1]) & ~is_at(places, gap)

    def best_actions(self) -> Array:
        states = self.states
        return self.towards(states[:, ROBOT], states[:, GOAL], self.in_row(states, self.cells[None]))

    def row(self, slot: int) -> Array:
        return self.cells[self.in_row(self.states[slot][None], self.cells[None])[0]]

    def around(self, slot: int, things: list[Shape]) -> list[Shape]:
        state = self.states[slot]
        return [*self.floor(), *things, self.shape("goal", state[GOAL]), self.shape("robot", state[ROBOT], 0.25)]
