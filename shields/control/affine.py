"""A filter for control-affine dynamics: a quadratic programme, whose answer is then tried on the real step."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from safegym.core.dynamics import ControlAffine
from safegym.core.types import Array
from safegym.maths.qp import project, workspace
from safegym.shields.control.base import (
    ALLOWED,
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
from safegym.shields.control.compiling import CODES, FILL, MATRIX, POLICY, VECTOR, Compiled, kernel, listed, packed
from safegym.shields.control.derivation import MARGIN, derive

Fill = Callable[[Array, Array, Array], None]
_ROUNDS = 10


class AffineFilter(Filter):
    """The nearest action within the bounds that meets every barrier's condition.

    Those conditions hold in continuous time, and an action is held for a whole step. So where the step would take a
    link of a barrier's chain below 0, that barrier's condition is tightened and the programme is solved again.
    """

    reasons = reasons("cbf", "a barrier would fall too fast")
    region: Array

    def __init__(self, model: ControlAffine, space: Any, options: ModelOptions, rounding: float) -> None:
        super().__init__(space, "cbf")
        self.options, self._derived = options, derive(model, self.levels.shape[1], options.tolerance, rounding)
        own, self.region = self._derived, self._derived.region
        functions = packed(FILL, [own.faces, own.step, own.links]), packed(POLICY, [own.backup])
        settings = own.owners, own.gains, self.levels, self.single_precision
        self._filter = functools.partial(_kernels()[0], *functions, *settings)

    def _decide(self, states: Array, actions: Array) -> Array:
        return self._filter(states, actions)

    def predict(self, states: Array, actions: Array) -> tuple[Array, Array]:
        after, errors = np.hsplit(_each(self._derived.step, states, actions, 2 * states.shape[1]), 2)
        return after, errors

    def margins(self, states: Array) -> Array:
        return self._links(states).min(axis=1)

    def calls_safe(self, states: Array) -> Array:
        return self._links(states)[:, np.unique(self._derived.owners, return_index=True)[1]].min(axis=1) >= 0

    def _links(self, states: Array) -> Array:
        return _each(self._derived.links, states, np.zeros_like(states), len(self._derived.owners))


def _each(function: Compiled, states: Array, others: Array, width: int) -> Array:
    return _kernels()[1](function, states, others, width)


def _rows(function: Fill, states: Array, others: Array, width: int) -> Array:
    out = np.empty((len(states), width))
    for row in range(len(states)):
        function(states[row], others[row], out[row])
    return out


def _filter(
    fills: list[Fill],
    backups: list[Callable[[Array], Array]],
    owners: Array,
    gains: Array,
    levels: Array,
    single_precision: bool,
    states: Array,
    actions: Array,
) -> Array:
    fill_faces, fill_step, fill_links = fills[0], fills[1], fills[2]
    size, width, count = states.shape[1], actions.shape[1], owners[-1] + 1
    outcomes = np.empty(len(states), np.int64)
    work, active = workspace(width)
    faces, wanted = np.zeros((count + 2 * width, width + 1)), np.empty(count * (width + 1))
    for k in range(width):
        faces[count + 2 * k, k], faces[count + 2 * k, width] = 1.0, levels[0, k]
        faces[count + 2 * k + 1, k], faces[count + 2 * k + 1, width] = -1.0, -levels[2, k]
    state, action, moved, exact = np.empty(size), np.empty(width), np.empty(2 * size), np.zeros(size)
    after, errors, now, then = moved[:size], moved[size:], np.empty(len(owners)), np.empty(len(owners))
    for row in range(len(states)):
        total = 0.0
        for k in range(size):
            state[k] = states[row, k]
            total += state[k]
        for k in range(width):
            total += actions[row, k]
        if not np.isfinite(total):
            outcomes[row] = NOT_FINITE
            continue
        fill_faces(state, action, wanted)
        outcome = CORNERED
        for attempt in range(_ROUNDS):
            for j in range(count):
                for k in range(width + 1):
                    faces[j, k] = wanted[j * (width + 1) + k]
            for k in range(width):
                action[k] = actions[row, k]
            if not project(action, faces, work, active):
                break
            fit(action, levels, single_precision)
            fill_step(state, action, moved)
            fill_links(after, errors, then)
            inside, passed = True, True
            for link in range(len(owners)):
                if then[link] >= 0:
                    continue
                if inside:
                    fill_links(state, exact, now)
                inside = False
                if now[link] < 0 and then[link] == then[link]:  # Its own condition is leading it back.
                    continue
                passed, first, have = False, owners[link] * (width + 1), 0.0
                for k in range(width):
                    have += wanted[first + k] * action[k]
                more = have + 1.5**attempt * (MARGIN - then[link]) / gains[link]
                wanted[first + width] = max(wanted[first + width], more)
            if passed:
                outcome = ALLOWED if inside else RETURNING
                break
        if outcome == CORNERED:
            fallback = backups[0](state)
            if len(fallback) != width or np.isnan(fallback.sum()):
                outcomes[row] = NO_BACKUP
                continue
            for k in range(width):
                action[k] = fallback[k]
            fit(action, levels, single_precision)
        for k in range(width):
            if outcome == ALLOWED and action[k] != actions[row, k]:
                outcome = NEAREST
            actions[row, k] = action[k]
        outcomes[row] = outcome
    return outcomes


@functools.cache
def _kernels() -> tuple[Any, Any]:
    return (
        kernel(_filter, CODES, [], listed(FILL), listed(POLICY), CODES, VECTOR, MATRIX, types.boolean, MATRIX, MATRIX),
        kernel(_rows, MATRIX, [FILL], MATRIX, MATRIX, types.int64),
    )
