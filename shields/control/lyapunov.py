"""A filter that keeps a Lyapunov function, given or learned, at or below a level."""

import functools
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from scipy.optimize import least_squares

from safegym.core.capabilities import BarrierModel
from safegym.core.dynamics import LyapunovModel
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.maths import ellipsoid
from safegym.shields.control.base import (
    ALLOWED,
    NEAREST,
    RETURNING,
    action_bounds,
    finite_field,
    outcome_reasons,
    read_region,
)
from safegym.shields.control.compiling import SCALAR, STEP, CompiledFunction
from safegym.shields.control.grid_search import GridSearchFilter, SearchOptions, next_states

MAX_LEARNED_STATES = 32
_MAX_EQUILIBRIUM_DRIFT = 1e-7  # How far the equilibrium may move in a step, as a share of its distance to the bounds.


@dataclass(frozen=True)
class LyapunovOptions(SearchOptions):
    """The options of the shield ``lyapunov``."""

    decay: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The share of its excess over the level that the function must lose in each step."""


class LyapunovFilter(GridSearchFilter):
    """Keeps a Lyapunov function ``V`` at or below its level, by a grid search on the barrier ``level - V``.

    Below the level, ``V`` may move freely. Above it, the excess must shrink by the share ``decay`` in each step.
    """

    reasons = outcome_reasons("lyapunov", "the function would pass its level")

    def __init__(self, model: LyapunovModel, action_space: Any, options: LyapunovOptions) -> None:
        low, high = action_bounds(action_space, "lyapunov")
        self.region = read_region(model.region)
        is_learned = model.function is None
        if is_learned != (model.backup is None) or (is_learned and model.level):
            raise InputError("a Lyapunov model needs both function and backup, or neither and no level, to learn them")
        barrier_model = _learn_barrier(model, tuple(low), tuple(high)) if is_learned else _given_barrier(model)
        super().__init__(
            barrier_model, action_space, options, "lyapunov", keep_inside=0.0, keep_outside=1 - options.decay
        )
        # At the level 0 there is no safe set to stay in. The promise is then that V falls, in every state.
        self._must_always_fall = not is_learned and model.level == 0
        if self._must_always_fall:
            self.reasons = outcome_reasons("lyapunov", "the function would not fall fast enough")

    def _replace_unsafe(self, states: Array, actions: Array) -> Array:
        if not self._must_always_fall:
            return super()._replace_unsafe(states, actions)
        proposed = actions.copy()
        outcomes = super()._replace_unsafe(states, actions)
        is_falling = outcomes == RETURNING  # Here that keeps the promise.
        was_replaced = (actions != proposed).any(axis=1)
        outcomes[is_falling] = np.where(was_replaced, NEAREST, ALLOWED)[is_falling]
        return outcomes

    def promises(self, states: Array) -> Array:
        return super().promises(states) | self._must_always_fall


@functools.lru_cache(32)
def _given_barrier(model: LyapunovModel) -> BarrierModel:
    """Return the barrier model of a Lyapunov function that the user has given."""
    function = CompiledFunction(model.function, SCALAR, "function").call
    level = float(finite_field(model.level, "level", ()))
    assert model.backup is not None
    return BarrierModel(model.step, lambda state: level - function(state), model.backup)


@functools.lru_cache(32)
def _learn_barrier(model: LyapunovModel, action_low: tuple[float, ...], action_high: tuple[float, ...]) -> BarrierModel:
    """Learn a quadratic Lyapunov function and a linear backup controller. The bounds are tuples for the cache's key."""
    step = CompiledFunction(model.step, STEP, "step")
    equilibrium, state_scale = _equilibrium_and_scale(model)

    def movement_from_equilibrium(action: Array) -> Array:
        return step.call(equilibrium, action) - equilibrium

    middle_action = np.add(action_low, action_high) / 2
    resting_action = least_squares(movement_from_equilibrium, middle_action, gtol=1e-14).x
    action_scale = np.minimum(action_high - resting_action, resting_action - action_low)
    relative_drift = np.abs(movement_from_equilibrium(resting_action) / state_scale).max()
    if not ((action_scale > 0).all() and relative_drift < _MAX_EQUILIBRIUM_DRIFT):
        raise InputError(f"no action within the bounds holds the state at {equilibrium.tolist()}: give the equilibrium")

    def scaled_step(scaled_states: Array, scaled_actions: Array) -> Array:
        """Step in coordinates that are 0 at the equilibrium, and ±1 at the nearer bound."""
        states = equilibrium + state_scale * scaled_states
        actions = resting_action + action_scale * scaled_actions
        return (next_states(step, states, actions) - equilibrium) / state_scale

    certificate = ellipsoid.learn(scaled_step, len(equilibrium), len(resting_action))
    if certificate is None:
        raise InputError("no quadratic function was found that keeps the state in its region: give function and backup")
    quadratic_form = certificate.shape / np.outer(state_scale, state_scale)
    feedback_gain = action_scale[:, None] * certificate.gain / state_scale
    return _quadratic_barrier(step, equilibrium, quadratic_form, resting_action, feedback_gain)


def _equilibrium_and_scale(model: LyapunovModel) -> tuple[Array, Array]:
    """Return the model's equilibrium, and each entry's distance from the nearer bound of the region."""
    low, high = read_region(model.region)
    if model.equilibrium is None:
        equilibrium = (low + high) / 2
    else:
        equilibrium = finite_field(model.equilibrium, "equilibrium", low.shape)
    if len(equilibrium) > MAX_LEARNED_STATES:
        raise InputError(f"a function is learned for at most {MAX_LEARNED_STATES} state variables")
    scale = np.minimum(high - equilibrium, equilibrium - low)
    if (scale <= 0).any():
        raise InputError("the equilibrium must lie inside the region")
    return equilibrium, scale


def _quadratic_barrier(
    step: CompiledFunction, equilibrium: Array, quadratic_form: Array, resting_action: Array, feedback_gain: Array
) -> BarrierModel:
    """Return the model with the barrier ``1 - e @ quadratic_form @ e``, for the offset ``e`` from the equilibrium.

    Its backup action is ``resting_action + feedback_gain @ e``. Numba compiles both functions.
    """

    def barrier(state: Array) -> float:
        value = 0.0
        for i in range(len(equilibrium)):
            for j in range(len(equilibrium)):
                value += (state[i] - equilibrium[i]) * quadratic_form[i, j] * (state[j] - equilibrium[j])
        return 1 - value

    def backup(state: Array) -> Array:
        action = resting_action.copy()
        for i in range(len(resting_action)):
            for j in range(len(equilibrium)):
                action[i] += feedback_gain[i, j] * (state[j] - equilibrium[j])
        return action

    return BarrierModel(step.call, barrier, backup)
