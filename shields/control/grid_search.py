"""A filter for any dynamics: it tries actions on the model's own step, the nearest first."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numba import types
from pydantic import Field

from safegym.core.capabilities import BarrierModel
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.shields.control.base import (
    ALLOWED,
    BACKUP,
    CORNERED,
    NEAREST,
    NO_BACKUP,
    NOT_FINITE,
    RETURNING,
    Filter,
    ModelOptions,
    fit,
    reasons,
)
from safegym.shields.control.compiling import CODES, MATRIX, POLICY, SCALAR, STEP, VECTOR, Compiled, kernel

_FULL_GRID_UP_TO = 3  # Action dimensions. The grid has 4**dimensions points.


@dataclass(frozen=True)
class SearchOptions(ModelOptions):
    decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of its value that the barrier may lose in one step. Lower values step in earlier."""
    refinements: Annotated[int, Field(ge=0, le=50)] = 4
    """Halvings of the gap between the proposed action and the nearest safe one that was found."""


class SearchFilter(Filter):
    """Lets an action ``a`` through if ``h(step(s, a)) >= keep * h(s)``, with one ``keep`` for each sign of ``h``.

    The replacement is the nearest of a grid of actions (each dimension as proposed, lowest, middle or
    highest) and the backup that passes the same test, then moved towards the proposal by bisection.
    """

    reasons = reasons("cbf", "the barrier would fall too fast")

    def __init__(self, model: BarrierModel, space: Any, options: Any, keeps: tuple[float, float], shield: str) -> None:
        """``keeps`` are for inside the safe set, and for outside it."""
        super().__init__(space, shield)
        self.options, self._functions, self._grid = options, _compile(model), _grid(self.levels.shape[1])
        self._keeps = keeps

    def _decide(self, states: Array, actions: Array) -> Array:
        settings = *self._keeps, self.options.refinements, self.single_precision
        return _kernels()[0](*self._functions, states, actions, self.levels, self._grid, *settings)

    def predict(self, states: Array, actions: Array) -> tuple[Array, float]:
        return steps(self._functions[0], states, actions), self.options.tolerance

    def margins(self, states: Array) -> Array:
        return _kernels()[2](self._functions[1], states)

    def calls_safe(self, states: Array) -> Array:
        return self.margins(states) >= 0


def steps(step: Compiled, states: Array, actions: Array) -> Array:
    return _kernels()[1](step, states, actions)


def _grid(dimensions: int) -> Array:
    """Which of the three levels each candidate takes in each dimension; -1 keeps the proposal."""
    if dimensions <= _FULL_GRID_UP_TO:
        return np.array(list(itertools.product(range(-1, 3), repeat=dimensions))[1:])
    return np.concatenate([np.eye(dimensions, dtype=np.int64) * (level + 1) - 1 for level in range(3)])


@functools.cache
def _compile(model: BarrierModel) -> list[Compiled]:
    kinds = {"step": STEP, "barrier": SCALAR, "backup": POLICY}
    return [Compiled(getattr(model, name), signature, name) for name, signature in kinds.items()]


def _steps(step: Callable[[Array, Array], Array], states: Array, actions: Array) -> Array:
    after = np.empty_like(states)
    for row in range(len(states)):
        own = step(states[row], actions[row])
        if len(own) != states.shape[1]:
            raise InputError("the model's step must return a state as long as the one it is given")
        for k in range(len(own)):
            after[row, k] = own[k]
    return after


def _margins(barrier: Callable[[Array], float], states: Array) -> Array:
    margins = np.empty(len(states))
    for row in range(len(states)):
        margins[row] = barrier(states[row])
    return margins


def _filter(
    step: Callable[[Array, Array], Array],
    barrier: Callable[[Array], float],
    backup: Callable[[Array], Array],
    states: Array,
    actions: Array,
    levels: Array,
    grid: Array,
    keep_inside: float,
    keep_outside: float,
    refinements: int,
    single_precision: bool,
) -> Array:
    """A NaN barrier passes no test."""
    outcomes = np.full(len(states), ALLOWED)
    candidates = np.empty((len(grid) + 1, actions.shape[1]))
    distances = np.empty(len(candidates))
    for row in range(len(states)):
        state, proposed = states[row], actions[row]
        if not np.isfinite(state.sum() + proposed.sum()):
            outcomes[row] = NOT_FINITE
            continue
        fit(proposed, levels, single_precision)
        after = step(state, proposed)
        if len(after) != len(state):
            raise InputError("the model's step must return a state as long as the one it is given")
        reached, floor = barrier(after), 0.0
        if keep_inside > 0 or (keep_outside > 0 and not reached >= 0):
            now = barrier(state)
            floor = (keep_inside if now >= 0 else keep_outside) * now
        if reached >= floor:
            outcomes[row] = ALLOWED if reached >= 0 else RETURNING
            continue
        fallback = backup(state)
        if len(fallback) != len(proposed) or np.isnan(fallback.sum()):
            outcomes[row] = NO_BACKUP
            continue
        for c in range(len(candidates)):
            for k in range(len(proposed)):
                if c == len(grid):
                    candidates[c, k] = fallback[k]
                else:
                    candidates[c, k] = proposed[k] if grid[c, k] < 0 else levels[grid[c, k], k]
            fit(candidates[c], levels, single_precision)
            distances[c] = 0.0
            for k in range(len(proposed)):
                distances[c] += ((candidates[c, k] - proposed[k]) / (levels[2, k] - levels[0, k] + 1e-300)) ** 2
        safe, found = candidates[len(grid)], False
        for _ in range(len(candidates)):
            nearest = distances.argmin()
            distances[nearest] = np.inf
            if barrier(step(state, candidates[nearest])) >= floor:
                safe, found = candidates[nearest], True
                break
        unsafe = proposed.copy()
        for _ in range(refinements if found else 0):
            middle = (safe + unsafe) / 2
            fit(middle, levels, single_precision)
            if barrier(step(state, middle)) >= floor:
                safe = middle
            else:
                unsafe = middle
        if (found and floor >= 0) or barrier(step(state, safe)) >= 0:
            outcomes[row] = NEAREST if found else BACKUP
        else:
            outcomes[row] = RETURNING if found else CORNERED
        for k in range(len(proposed)):
            proposed[k] = safe[k]
    return outcomes


@functools.cache
def _kernels() -> tuple[Any, Any, Any]:
    settings = types.int64[:, ::1], types.float64, types.float64, types.int64, types.boolean
    return (
        kernel(_filter, CODES, [STEP, SCALAR, POLICY], MATRIX, MATRIX, MATRIX, *settings),
        kernel(_steps, MATRIX, [STEP], MATRIX, MATRIX),
        kernel(_margins, VECTOR, [SCALAR], MATRIX),
    )
