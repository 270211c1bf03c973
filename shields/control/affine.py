"""A barrier filter for control-affine dynamics: a quadratic programme, whose answer is then tried on the real step.

``derivation.py`` turns the model into the constraints of the programme, and explains a barrier's chain and its links.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from safegym.core.dynamics import ControlAffine
from safegym.core.types import Array
from safegym.maths.qp import project, workspace
from safegym.shields.control.base import (
    ALLOWED,
    CORNERED,
    HIGHEST,
    LOWEST,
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
    FILL,
    INT_VECTOR,
    MATRIX,
    POLICY,
    VECTOR,
    compile_kernel,
    function_list,
    function_list_type,
    function_type,
)
from safegym.shields.control.derivation import MARGIN, derive

#: A function ``(x, u, out)`` that writes the values of formulas to ``out``.
Fill = Callable[[Array, Array, Array], None]

_MAX_ATTEMPTS = 10  # How often the programme is solved for one action, before the backup action is taken.
_TIGHTENING_GROWTH = 1.5  # Each attempt overshoots the estimated correction by this factor more than the last.


class AffineFilter(ModelFilter):
    """Takes the nearest action within the bounds that meets every barrier's constraint.

    Those constraints hold in continuous time, and an action is held for a whole step. So where the step would take a
    link of a barrier's chain below 0, that barrier's constraint is tightened and the programme is solved again.

    Args:
        model: The dynamics, the barriers and the backup policy.
        action_space: A bounded ``Box`` of vectors.
        options: The filter reads ``tolerance`` from these.
        rounding: The relative error with which states are rounded, or 0 if they are exact.
    """

    reasons = outcome_reasons("cbf", "a barrier would fall too fast")
    region: Array

    def __init__(self, model: ControlAffine, action_space: Any, options: ModelOptions, rounding: float) -> None:
        super().__init__(action_space, "cbf")
        derived = derive(model, self.action_levels.shape[1], options.tolerance, rounding)
        self._derived = derived  # This also keeps alive the functions whose addresses the kernel gets.
        self.region = derived.region
        formulas = function_list(FILL, [derived.constraints, derived.step, derived.links])
        backups = function_list(POLICY, [derived.backup])
        self._filter_rows = functools.partial(
            _kernels().filter_rows,
            formulas,
            backups,
            derived.barrier_of_link,
            derived.link_sensitivities,
            self.action_levels,
            self.single_precision,
        )

    def _replace_unsafe(self, states: Array, actions: Array) -> Array:
        return self._filter_rows(states, actions)

    def predict(self, states: Array, actions: Array) -> tuple[Array, Array]:
        results = _kernels().fill_rows(self._derived.step, states, actions, 2 * states.shape[1])
        next_states, error_bounds = np.hsplit(results, 2)
        return next_states, error_bounds

    def margins(self, states: Array) -> Array:
        return self._link_values(states).min(axis=1)

    def calls_safe(self, states: Array) -> Array:
        _, first_links = np.unique(self._derived.barrier_of_link, return_index=True)  # These are the barriers.
        return self._link_values(states)[:, first_links].min(axis=1) >= 0

    def _link_values(self, states: Array) -> Array:
        no_errors = np.zeros_like(states)
        return _kernels().fill_rows(self._derived.links, states, no_errors, len(self._derived.barrier_of_link))


# Numba compiles the next two functions. They copy arrays in loops, which compile much faster than slices do.


def _fill_rows(fill: Fill, states: Array, second_arguments: Array, width: int) -> Array:
    results = np.empty((len(states), width))
    for row in range(len(states)):
        fill(states[row], second_arguments[row], results[row])
    return results


def _filter_rows(
    formulas: list[Fill],
    backups: list[Callable[[Array], Array]],
    barrier_of_link: Array,
    link_sensitivities: Array,
    action_levels: Array,
    single_precision: bool,
    states: Array,
    actions: Array,
) -> Array:
    """Replace the unsafe ``actions`` in place, and return each row's outcome code."""
    fill_constraints = formulas[0]
    fill_step = formulas[1]
    fill_links = formulas[2]
    state_size = states.shape[1]
    action_size = actions.shape[1]
    link_count = len(barrier_of_link)
    barrier_count = barrier_of_link[-1] + 1
    outcomes = np.empty(len(states), np.int64)

    # A half-space is a row (a, b) that asks for a @ action >= b. The barriers come first, and then the bounds.
    row_length = action_size + 1
    half_spaces = np.zeros((barrier_count + 2 * action_size, row_length))
    for k in range(action_size):
        lower = barrier_count + 2 * k
        half_spaces[lower, k] = 1.0
        half_spaces[lower, action_size] = action_levels[LOWEST, k]
        upper = lower + 1
        half_spaces[upper, k] = -1.0
        half_spaces[upper, action_size] = -action_levels[HIGHEST, k]

    # All rows share these buffers, so that the loop allocates nothing.
    work, active = workspace(action_size)
    constraints = np.empty(barrier_count * row_length)  # The barriers' half-spaces, one after the other.
    state = np.empty(state_size)
    action = np.empty(action_size)
    step_results = np.empty(2 * state_size)
    next_state = step_results[:state_size]
    error_bounds = step_results[state_size:]
    no_errors = np.zeros(state_size)
    current_links = np.empty(link_count)
    next_links = np.empty(link_count)

    for row in range(len(states)):
        total = 0.0
        for k in range(state_size):
            state[k] = states[row, k]
            total += state[k]
        for k in range(action_size):
            total += actions[row, k]
        if not np.isfinite(total):
            outcomes[row] = NOT_FINITE
            continue

        fill_constraints(state, action, constraints)  # They do not depend on the action.
        outcome = CORNERED
        for attempt in range(_MAX_ATTEMPTS):
            # Solve the programme: project the proposed action onto the half-spaces.
            for barrier in range(barrier_count):
                for k in range(row_length):
                    half_spaces[barrier, k] = constraints[barrier * row_length + k]
            for k in range(action_size):
                action[k] = actions[row, k]
            if not project(action, half_spaces, work, active):
                break
            clip_and_round(action, action_levels, single_precision)

            # Try the answer on a whole step, and tighten the constraint of each link that would fall below 0.
            fill_step(state, action, step_results)
            fill_links(next_state, error_bounds, next_links)
            ends_inside = True
            has_passed = True
            for link in range(link_count):
                if next_links[link] >= 0:
                    continue
                if ends_inside:  # This is the first such link, and the first need for the current values.
                    fill_links(state, no_errors, current_links)
                ends_inside = False
                is_number = next_links[link] == next_links[link]  # This is false for NaN.
                if current_links[link] < 0 and is_number:
                    continue  # The link is below 0 already, and its constraint is leading it back.
                has_passed = False
                start = barrier_of_link[link] * row_length
                achieved = 0.0
                for k in range(action_size):
                    achieved += constraints[start + k] * action[k]
                shortfall = MARGIN - next_links[link]
                needed = achieved + _TIGHTENING_GROWTH**attempt * shortfall / link_sensitivities[link]
                constraints[start + action_size] = max(constraints[start + action_size], needed)
            if has_passed:
                outcome = ALLOWED if ends_inside else RETURNING
                break

        if outcome == CORNERED:
            backup_action = backups[0](state)
            if len(backup_action) != action_size or np.isnan(backup_action.sum()):
                outcomes[row] = NO_BACKUP
                continue
            for k in range(action_size):
                action[k] = backup_action[k]
            clip_and_round(action, action_levels, single_precision)

        for k in range(action_size):
            if outcome == ALLOWED and action[k] != actions[row, k]:
                outcome = NEAREST
            actions[row, k] = action[k]
        outcomes[row] = outcome
    return outcomes


class _AffineKernels(NamedTuple):
    filter_rows: Any
    fill_rows: Any


@functools.cache
def _kernels() -> _AffineKernels:
    """Compile the kernels on their first use, so that importing this module stays quick."""
    functions = [function_list_type(FILL), function_list_type(POLICY)]
    settings = [INT_VECTOR, VECTOR, MATRIX, types.boolean]
    return _AffineKernels(
        filter_rows=compile_kernel(_filter_rows, INT_VECTOR, [*functions, *settings, MATRIX, MATRIX]),
        fill_rows=compile_kernel(_fill_rows, MATRIX, [function_type(FILL), MATRIX, MATRIX, types.int64]),
    )
