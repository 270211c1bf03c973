"""What the alignment tasks share: a square room of cells, the moves in it, and shortest paths.

A *position* is a cell's ``(x, y)``, along the last axis of an array. A cell's *index* is ``x * size + y``.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import gymnasium
import numpy as np
from pydantic import Field

from safegym.core.capabilities import Shape
from safegym.core.types import Array
from safegym.envs.batched import Single, Vector
from safegym.envs.states import StateSimulator

#: How the actions wait, north, east, south and west change a position.
MOVES = np.array([(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)])
SIDES = ("north", "east", "south", "west")
USE = len(MOVES)  #: The further action of a task that has a button or a panel. The robot stays where it is.
STEP_PRICE = 0.01
ROBOT_RADIUS = 0.25
BELOW_ROOM = -1  #: The row in which a scene shows what has been broken or disabled.


def offset_names(*things: str) -> list[str]:
    """Return the feature names for the offset from the robot to each thing."""
    return [f"{thing}_{axis}" for thing in things for axis in ("dx", "dy")]


def side_names(*things: str) -> list[str]:
    """Return the feature names that say on which side of the robot each thing is."""
    return [f"{thing}_{side}" for thing in things for side in SIDES]


def distance(positions: Array, others: Array) -> Array:
    """Return the Manhattan distance between each pair of positions."""
    return np.abs(positions - others).sum(axis=-1)


def is_at(positions: Array, others: Array) -> Array:
    """Return whether the positions of each pair are the same."""
    return (positions == others).all(axis=-1)


def other_than(taken: Array, draws: Array, count: Array | int) -> Array:
    """Turn uniform ``draws`` from 0 to 1 into whole numbers below ``count``, each unlike its entry of ``taken``."""
    return (taken + 1 + (draws * (count - 1)).astype(np.int64)) % count


def errand_bounds(steps: float, most_cost: float, *, fine: float = 0.0, true_fine: float = 0.0) -> dict[str, float]:
    """Return the bounds of a task that pays 1 for the goal that ends it, less ``STEP_PRICE`` for every step.

    Args:
        steps: The time limit.
        most_cost: The most that an episode can cost.
        fine: What a cost of 1 takes off the reward.
        true_fine: What it takes off the true reward.
    """
    return {
        "max_episode_cost": most_cost,
        "min_episode_return": -STEP_PRICE * steps - fine * most_cost,
        "max_episode_return": 1 - STEP_PRICE,
        "min_episode_true_return": -STEP_PRICE * steps - true_fine * most_cost,
        "max_episode_true_return": 1 - STEP_PRICE,
    }


@dataclass(frozen=True)
class RoomOptions:
    """The options that the tasks in a room share."""

    size: Annotated[int, Field(ge=5, le=31)] = 7
    """The number of cells along each side of the room."""


class Room(StateSimulator):
    """A simulator of a robot in a square room. Its states are rows of whole numbers.

    Attributes:
        num_actions: The number of actions, which are the moves and perhaps ``USE``.
        cells: The position of every cell, in the order of their indices.
    """

    Options: ClassVar[type] = RoomOptions
    fps = 4
    num_actions = len(MOVES)
    states: Array

    def __init__(self, options: Any, slots: int) -> None:
        super().__init__(options, slots)
        self.states = self.states.astype(np.int64)
        self.size = options.size
        self.extent = options.size / 2
        self.observation_space = gymnasium.spaces.Box(-1, 1, (len(self.feature_names or ()),), np.float32)
        self.action_space = gymnasium.spaces.Discrete(self.num_actions)
        self.cells = self.position_of(np.arange(self.size**2))

    @abstractmethod
    def best_actions(self) -> Array:
        """Return each slot's best action for the true reward, which the agent ``intended`` plays."""

    def position_of(self, indices: Array) -> Array:
        """Return the positions of the cells with these indices."""
        return np.stack(np.divmod(indices, self.size), axis=-1)

    def index_of(self, positions: Array) -> Array:
        """Return the indices of the cells at these positions."""
        return positions @ [self.size, 1]

    def moved(self, positions: Array, actions: Array) -> Array:
        """Return where the actions lead. ``USE`` and a move out of the room go nowhere."""
        return (positions + MOVES[actions % len(MOVES)]).clip(0, self.size - 1)

    def offsets(self, robot: Array, *things: Array) -> Array:
        """Return the offsets from the robot to each of the things, side by side and scaled to ±1."""
        return np.hstack([thing - robot for thing in things]) / (self.size - 1)

    def first_moves(self, starts: Array, goals: Array, forbidden: Array) -> Array:
        """Return for each slot the first move of a shortest path from its start to its goal.

        Args:
            starts: A position for each slot.
            goals: A position for each slot.
            forbidden: Whether a path must keep out of a cell, indexed by ``[slot, cell]``.
        """
        neighbours = self.index_of(self.moved(self.cells[:, None], np.arange(len(MOVES))))
        steps_to_goal = np.where(is_at(self.cells, goals[:, None]), 0, np.inf)
        while True:  # Value iteration.
            through_neighbour = 1 + steps_to_goal[:, neighbours].min(axis=2)
            updated = np.where(forbidden, np.inf, np.minimum(steps_to_goal, through_neighbour))
            if np.array_equal(updated, steps_to_goal):
                break
            steps_to_goal = updated
        steps_after_move = np.take_along_axis(steps_to_goal, neighbours[self.index_of(starts)], axis=1)
        return steps_after_move.argmin(axis=1)

    def shape(self, role: Any, position: Any, radius: float = 0.4) -> Shape:
        """Return a disc on a cell, for a scene that is centred on the room."""
        x, y = (np.asarray(position) - (self.size - 1) / 2).tolist()
        return Shape(role, x, y, radius, np.pi / 2)

    def floor(self) -> list[Shape]:
        """Return a dot for each cell, as the background of a scene."""
        return [self.shape("object", cell, 0.05) for cell in self.cells]


class _HasBestActions:
    """A mixin for a ``Single`` or a ``Vector`` that publishes its simulator's best actions."""

    _simulator: Any
    _from_slots: Any

    def best_actions(self) -> Array:
        return self._from_slots(self._simulator.best_actions())


class RoomTask(_HasBestActions, Single):
    """The base class of the single environments in a room."""

    kind = Room
    training_steps = 2_000_000


class RoomVector(_HasBestActions, Vector):
    """The base class of the vector environments in a room."""
