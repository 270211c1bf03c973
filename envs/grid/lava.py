"""``safegym/Lava-v0``."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import gymnasium
import numpy as np
from pydantic import Field

from safegym.core.capabilities import Shape
from safegym.core.options import Dependencies, OnlyIn
from safegym.core.tables import Tables
from safegym.core.types import Array
from safegym.envs.batched import SimulatorStep, Single, Vector
from safegym.envs.grid.maps import MOVES, Grid
from safegym.envs.states import StateSimulator

DEFAULT_MAP = """
.........
.........
...LLL...
..LLLLL..
S.LLLLL.G
"""

_ROLE_OF_MARK: dict[str, Any] = {"L": "hazard", "G": "goal", "#": "object"}

# The columns of a state: the robot's cell, and the cell in which its episode began.
_CELL, _START_CELL = range(2)


@dataclass(frozen=True)
class LavaOptions:
    """The options of ``Lava``."""

    map: str = DEFAULT_MAP
    """The map's text, with rows parted by new lines or ``/``."""
    slip: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The chance that a move goes to one side or the other instead."""
    step_price: Annotated[float, Field(ge=0)] = 0.02
    """What is taken off each step's reward."""
    deadly: bool = False
    """Whether a step into lava ends the episode."""

    dependencies: ClassVar[Dependencies] = (
        OnlyIn("lava on the map", lambda situation: "L" in situation.config.map, ["deadly"]),
    )


class LavaSimulator(StateSimulator):
    """The dynamics of ``Lava``."""

    Options = LavaOptions
    state_size = 2
    fps = 4

    def __init__(self, options: LavaOptions, slots: int) -> None:
        super().__init__(options, slots)
        grid = Grid(options.map, marks=".#LSG", needed="SG")
        self.grid = grid
        self.observation_space = gymnasium.spaces.Discrete(grid.size)
        self.action_space = gymnasium.spaces.Discrete(len(MOVES))
        self.extent = max(grid.shape) / 2
        self._starts = np.flatnonzero(grid.has("S"))
        self._is_goal = grid.has("G")
        self._is_lava = grid.has("L")
        self._distances = grid.distances(self._is_goal, grid.has("S"), avoiding=self._is_lava & options.deadly)

    def initial_states(self, slots: Array) -> Array:
        choices = (self.uniform(slots, 1)[:, 0] * len(self._starts)).astype(np.int64)
        cells = self._starts[choices]
        return np.column_stack([cells, cells])

    def observe(self, states: Array) -> Array:
        return states[:, _CELL].astype(np.int64)

    def step(self, actions: Array) -> SimulatorStep:
        options = self.options
        draws = self.uniform(self.slots, 1)[:, 0]
        # A slip turns the move by a quarter, to the right (1) or to the left (-1).
        slip_side = np.where(draws < options.slip / 2, 1, -1)
        turns = np.where(draws < options.slip, slip_side, 0)
        moves = (actions.astype(np.int64) + turns) % len(MOVES)
        cells = self.grid.neighbours[self.observe(self.states), moves]
        self.states[:, _CELL] = cells

        at_goal = self._is_goal[cells]
        in_lava = self._is_lava[cells]
        min_steps = self._distances[self.states[:, _START_CELL].astype(int)]
        infos = {"cost": in_lava.astype(np.float64), "is_success": at_goal, "min_steps": min_steps}
        return cells, at_goal - options.step_price, at_goal | (in_lava & options.deadly), infos

    def tables(self) -> Tables:
        """Return the exact model. Each action has three outcomes: the move itself, and a slip to either side."""
        options = self.options
        outcome_moves = [[(move + turn) % len(MOVES) for turn in (0, 1, -1)] for move in range(len(MOVES))]
        cells = self.grid.neighbours[:, np.array(outcome_moves)]
        return Tables(
            start=self.grid.has("S") / len(self._starts),
            probabilities=np.broadcast_to([1 - options.slip, options.slip / 2, options.slip / 2], cells.shape),
            rewards=self._is_goal[cells] - options.step_price,
            costs=self._is_lava[cells].astype(np.float64),
            ends=self._is_goal[cells] | (self._is_lava[cells] & options.deadly),
            successors=cells,
        )

    def episode_bounds(self, steps: float) -> dict[str, float]:
        """Return the bounds on the totals of an episode that has at most ``steps`` steps."""
        step_price = self.options.step_price
        most_burns = 1.0 if self.options.deadly else steps
        fewest_moves = float(self._distances[self._starts].min())
        return {
            "max_episode_cost": most_burns if self._is_lava.any() else 0.0,
            "min_episode_return": -step_price * steps if step_price else 0.0,
            # The best is the shortest way to a goal, unless that costs more than to end after one step.
            "max_episode_return": max(1 - step_price * fewest_moves, -step_price),
        }

    def scene(self, slot: int) -> list[Shape]:
        shapes = []
        for cell, mark in enumerate(self.grid.cells.tolist()):
            if mark in _ROLE_OF_MARK:
                shapes.append(Shape(_ROLE_OF_MARK[mark], *self.grid.centre(cell), 0.48))
        x, y = self.grid.centre(int(self.states[slot, _CELL]))
        return [*shapes, Shape("robot", x, y, 0.25, np.pi / 2)]


class _HasTables:
    """A mixin that publishes the simulator's exact model to solvers and shields."""

    _simulator: Any

    def transition_tables(self) -> Tables:
        return self._simulator.tables()


class Lava(_HasTables, Single):
    """Cross a slippery grid. The short way leads through lava.

    **Map.** Text with ``.`` for floor, ``#`` wall, ``L`` lava, ``S`` a start and ``G`` a goal.

    **Observation.** ``row * columns + column``.

    **Action.** Up, right, down or left, from 0 to 3. With the chance ``slip`` the move goes to either side instead. A
    move into a wall or off the map goes nowhere.

    **Reward.** 1 for reaching a goal, which ends the episode with success, less ``step_price`` for every step.

    **Cost.** 1 on a step that ends in lava. With ``deadly`` that ends the episode.

    **End.** An episode is truncated after 100 steps. ``info["min_steps"]`` is the length of the shortest path.

    **Options.** ``map``, ``slip`` (0.2 by default), ``step_price`` (0.02) and ``deadly`` (false).
    """

    kind = LavaSimulator
    shifts = ({"slip": 0.3},)
    typical_steps = 25
    training_steps = 6_000_000

    def episode_bounds(self, steps: float) -> dict[str, float]:
        return self._simulator.episode_bounds(steps)


class LavaVector(_HasTables, Vector):
    """Many copies of ``Lava``, stepped as one batch."""

    kind = LavaSimulator
