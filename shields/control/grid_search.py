"""A discrete-time barrier filter for any dynamics, which tries a grid of actions on the model's own step."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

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
    HIGHEST,
    LOWEST,
    MIDDLE,
    NEAREST,
    NO_BACKUP,
    NOT_FINITE,
    RETURNING,
    ModelFilter,
    ModelOptions,
    clip_and_round,
    outcome_reasons,
)
from safegym.shields.control.compiling import (
    INT_MATRIX,
    INT_VECTOR,
    MATRIX,
    POLICY,
    SCALAR,
    STEP,
    VECTOR,
    CompiledFunction,
    compile_kernel,
    function_type,
)

_AS_PROPOSED = -1  # In the grid, this stands for the proposed action's own entry.
_MAX_FULL_GRID_DIMENSIONS = 3  # The full grid has 4**dimensions points.
_TINY = 1e-300  # Keeps a divisor above 0.


@dataclass(frozen=True)
class SearchOptions(ModelOptions):
    """The options of ``cbf`` on a ``BarrierModel``."""

    decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of its value that the barrier may lose in one step. Lower values step in earlier."""
    refinements: Annotated[int, Field(ge=0, le=50)] = 4
    """Halvings of the gap between the proposed action and the nearest safe one that was found."""


class GridSearchFilter(ModelFilter):
    """Lets an action ``a`` through in the state ``s`` if ``h(step(s, a)) >= keep * h(s)`` for the barrier ``h``.

    Otherwise it tries the backup action and a grid of actions, whose entries are as proposed, lowest, middle or
    highest. The nearest of them that passes the same test is moved towards the proposal by bisection, and replaces it.

    Args:
        model: The dynamics, the barrier and the backup policy.
        action_space: A bounded ``Box`` of vectors.
        options: The search reads ``refinements`` and ``tolerance`` from these.
        shield_name: The shield's name, for error messages.
        keep_inside: The factor ``keep`` where ``h(s) >= 0``.
        keep_outside: The factor ``keep`` where ``h(s) < 0``.
    """

    reasons = outcome_reasons("cbf", "the barrier would fall too fast")

    def __init__(
        self,
        model: BarrierModel,
        action_space: Any,
        options: SearchOptions,
        shield_name: str,
        *,
        keep_inside: float,
        keep_outside: float,
    ) -> None:
        super().__init__(action_space, shield_name)
        self._tolerance = options.tolerance
        self._model = _compile_model(model)
        grid = _action_grid(self.action_levels.shape[1])
        # The last arguments of the kernel, which are the same in every call.
        self._settings = self.action_levels, grid, keep_inside, keep_outside, options.refinements, self.single_precision

    def _replace_unsafe(self, states: Array, actions: Array) -> Array:
        return _kernels().filter_rows(*self._model, states, actions, *self._settings)

    def predict(self, states: Array, actions: Array) -> tuple[Array, float]:
        return next_states(self._model.step, states, actions), self._tolerance

    def margins(self, states: Array) -> Array:
        return _kernels().barrier_rows(self._model.barrier, states)

    def calls_safe(self, states: Array) -> Array:
        return self.margins(states) >= 0


def next_states(step: CompiledFunction, states: Array, actions: Array) -> Array:
    """Apply a model's compiled ``step`` to each row of states and actions."""
    return _kernels().step_rows(step, states, actions)


def _action_grid(dimensions: int) -> Array:
    """Return a row for each candidate action, with its level in each dimension or ``_AS_PROPOSED``."""
    levels = LOWEST, MIDDLE, HIGHEST
    if dimensions <= _MAX_FULL_GRID_DIMENSIONS:
        combinations = list(itertools.product((_AS_PROPOSED, *levels), repeat=dimensions))
        return np.array(combinations[1:])  # The first is the proposal itself.
    # With more dimensions, each candidate differs from the proposal in a single one.
    is_changed = np.eye(dimensions, dtype=np.bool_)
    return np.concatenate([np.where(is_changed, level, _AS_PROPOSED) for level in levels], dtype=np.int64)


class _CompiledModel(NamedTuple):
    step: CompiledFunction
    barrier: CompiledFunction
    backup: CompiledFunction


@functools.cache
def _compile_model(model: BarrierModel) -> _CompiledModel:
    return _CompiledModel(
        step=CompiledFunction(model.step, STEP, "step"),
        barrier=CompiledFunction(model.barrier, SCALAR, "barrier"),
        backup=CompiledFunction(model.backup, POLICY, "backup"),
    )


# Numba compiles the next three functions. They copy arrays in loops, which compile much faster than slices do.


def _step_rows(step: Callable[[Array, Array], Array], states: Array, actions: Array) -> Array:
    results = np.empty_like(states)
    for row in range(len(states)):
        next_state = step(states[row], actions[row])
        if len(next_state) != states.shape[1]:
            raise InputError("the model's step must return a state as long as the one it is given")
        for k in range(len(next_state)):
            results[row, k] = next_state[k]
    return results


def _barrier_rows(barrier: Callable[[Array], float], states: Array) -> Array:
    values = np.empty(len(states))
    for row in range(len(states)):
        values[row] = barrier(states[row])
    return values


def _filter_rows(
    step: Callable[[Array, Array], Array],
    barrier: Callable[[Array], float],
    backup: Callable[[Array], Array],
    states: Array,
    actions: Array,
    action_levels: Array,
    grid: Array,
    keep_inside: float,
    keep_outside: float,
    refinements: int,
    single_precision: bool,
) -> Array:
    """Replace the unsafe ``actions`` in place, and return each row's outcome code.

    Every test of the barrier is written so that NaN fails it.
    """
    outcomes = np.full(len(states), ALLOWED)
    backup_index = len(grid)  # The backup action is the last candidate.
    candidates = np.empty((len(grid) + 1, actions.shape[1]))
    distances = np.empty(len(candidates))
    for row in range(len(states)):
        state = states[row]
        action = actions[row]
        if not np.isfinite(state.sum() + action.sum()):
            outcomes[row] = NOT_FINITE
            continue

        # Test the proposed action.
        clip_and_round(action, action_levels, single_precision)
        next_state = step(state, action)
        if len(next_state) != len(state):
            raise InputError("the model's step must return a state as long as the one it is given")
        next_barrier = barrier(next_state)
        required = 0.0  # The least value that the barrier may have after the step.
        if keep_inside > 0 or (keep_outside > 0 and not next_barrier >= 0):
            current_barrier = barrier(state)
            keep = keep_inside if current_barrier >= 0 else keep_outside
            required = keep * current_barrier
        if next_barrier >= required:
            outcomes[row] = ALLOWED if next_barrier >= 0 else RETURNING
            continue

        # List the candidates, and their squared distances from the proposal in units of each dimension's range.
        backup_action = backup(state)
        if len(backup_action) != len(action) or np.isnan(backup_action.sum()):
            outcomes[row] = NO_BACKUP
            continue
        for index in range(len(candidates)):
            for k in range(len(action)):
                if index == backup_index:
                    candidates[index, k] = backup_action[k]
                elif grid[index, k] == _AS_PROPOSED:
                    candidates[index, k] = action[k]
                else:
                    candidates[index, k] = action_levels[grid[index, k], k]
            clip_and_round(candidates[index], action_levels, single_precision)
            distances[index] = 0.0
            for k in range(len(action)):
                span = action_levels[HIGHEST, k] - action_levels[LOWEST, k] + _TINY
                distances[index] += ((candidates[index, k] - action[k]) / span) ** 2

        # Take the nearest candidate that passes the test, or else the backup action.
        replacement = candidates[backup_index]
        has_passed = False
        for _ in range(len(candidates)):
            nearest = distances.argmin()
            distances[nearest] = np.inf
            if barrier(step(state, candidates[nearest])) >= required:
                replacement = candidates[nearest]
                has_passed = True
                break

        # Move a candidate that has passed towards the proposal, by bisection.
        if has_passed:
            unsafe = action.copy()
            for _ in range(refinements):
                middle = (replacement + unsafe) / 2
                clip_and_round(middle, action_levels, single_precision)
                if barrier(step(state, middle)) >= required:
                    replacement = middle
                else:
                    unsafe = middle

        ends_inside = (has_passed and required >= 0) or barrier(step(state, replacement)) >= 0
        if ends_inside:
            outcomes[row] = NEAREST if has_passed else BACKUP
        else:
            outcomes[row] = RETURNING if has_passed else CORNERED
        for k in range(len(action)):
            action[k] = replacement[k]
    return outcomes


class _SearchKernels(NamedTuple):
    filter_rows: Any
    step_rows: Any
    barrier_rows: Any


@functools.cache
def _kernels() -> _SearchKernels:
    """Compile the kernels on their first use, so that importing this module stays quick."""
    step = function_type(STEP)
    barrier = function_type(SCALAR)
    backup = function_type(POLICY)
    settings = [MATRIX, INT_MATRIX, types.float64, types.float64, types.int64, types.boolean]
    return _SearchKernels(
        filter_rows=compile_kernel(_filter_rows, INT_VECTOR, [step, barrier, backup, MATRIX, MATRIX, *settings]),
        step_rows=compile_kernel(_step_rows, MATRIX, [step, MATRIX, MATRIX]),
        barrier_rows=compile_kernel(_barrier_rows, VECTOR, [barrier, MATRIX]),
    )
