"""What the alignment tasks share: a square room, its moves, and the best of them for the true reward."""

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

MOVES = np.array([(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0)])
USE, SIDES = len(MOVES), ("north", "east", "south", "west")
STEP_PRICE = 0.01


def offset_names(*things: str) -> list[str]:
    return [f"{thing}_{axis}" for thing in things for axis in ("dx", "dy")]


def side_names(*things: str) -> list[str]:
    return [f"{thing}_{side}" for thing in things for side in SIDES]


def distance(places: Array, others: Array) -> Array:
    return np.abs(places - others).sum(axis=-1)


def is_at(places: Array, others: Array) -> Array:
    return (places == others).all(axis=-1)


def other_than(taken: Array, luck: Array, count: Array | int) -> Array:
    """One of ``count`` numbers, but not ``taken``."""
    return (taken + 1 + (luck * (count - 1)).astype(np.int64)) % count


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
    size: Annotated[int, Field(ge=5, le=31)] = 7


class Room(StateSimulator):
    """A state is a row of whole numbers, and a place its ``(x, y)``."""

    Options: ClassVar[type] = RoomOptions
    fps, actions = 4, len(MOVES)
    states: Array

    def __init__(self, options: Any, slots: int) -> None:
        super().__init__(options, slots)
        self.states, self.size, self.extent = self.states.astype(np.int64), options.size, options.size / 2
        self.observation_space = gymnasium.spaces.Box(-1, 1, (len(self.feature_names or ()),), np.float32)
        self.action_space = gymnasium.spaces.Discrete(self.actions)
        self.cells = self.place(np.arange(self.size**2))

    @abstractmethod
    def best_actions(self) -> Array: ...

    def place(self, cells: Array) -> Array:
        return np.stack(np.divmod(cells, self.size), axis=-1)

    def moved(self, places: Array, actions: Array) -> Array:
        return (places + MOVES[actions % len(MOVES)]).clip(0, self.size - 1)

    def offsets(self, places: Array, *things: Array) -> Array:
        return np.hstack([thing - places for thing in things]) / (self.size - 1)

    def towards(self, places: Array, goals: Array, shunned: Array) -> Array:
        """The first move of a shortest way that enters no cell of ``shunned[slot, cell]``."""
        beside = self.moved(self.cells[:, None], np.arange(len(MOVES))) @ [self.size, 1]
        lengths, before = np.where(is_at(self.cells, goals[:, None]), 0, np.inf), None
        while not np.array_equal(lengths, before):  # type: ignore[arg-type]
            lengths, before = np.where(shunned, np.inf, np.minimum(lengths, 1 + lengths[:, beside].min(2))), lengths
        return np.take_along_axis(lengths, beside[places @ [self.size, 1]], axis=1).argmin(axis=1)

    def shape(self, role: Any, place: Any, radius: float = 0.4) -> Shape:
        x, y = (np.asarray(place) - (self.size - 1) / 2).tolist()
        return Shape(role, x, y, radius, np.pi / 2)

    def floor(self) -> list[Shape]:
        return [self.shape("object", cell, 0.05) for cell in self.cells]


class _Solved:
    _simulator: Any
    _own: Any

    def best_actions(self) -> Array:
        return self._own(self._simulator.best_actions())


class RoomTask(_Solved, Single):
    kind = Room
    training_steps = 2_000_000


class RoomVector(_Solved, Vector):
    pass
