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
from safegym.shields.control.base import ALLOWED, NEAREST, RETURNING, bounds, numbers, read_region, reasons
from safegym.shields.control.compiling import SCALAR, STEP, Compiled
from safegym.shields.control.grid_search import SearchFilter, SearchOptions, steps

MAX_LEARNED_STATES = 32


@dataclass(frozen=True)
class LyapunovOptions(SearchOptions):
    decay: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The share of its excess over the level that the function must lose in each step."""


class LyapunovFilter(SearchFilter):
    reasons = reasons("lyapunov", "the function would pass its level")

    def __init__(self, model: LyapunovModel, space: Any, options: LyapunovOptions) -> None:
        low, high = bounds(space, "lyapunov")
        self.region = read_region(model.region)
        if (model.function is None) != (model.backup is None) or (model.function is None and model.level):
            raise InputError("a Lyapunov model needs both function and backup, or neither and no level, to learn them")
        barrier = _learned(model, tuple(low), tuple(high)) if model.function is None else _given(model)
        super().__init__(barrier, space, options, (0.0, 1 - options.decay), "lyapunov")
        self._only_falls = model.function is not None and model.level == 0
        if self._only_falls:
            self.reasons = reasons("lyapunov", "the function would not fall fast enough")

    def _decide(self, states: Array, actions: Array) -> Array:
        if not self._only_falls:
            return super()._decide(states, actions)
        proposed, outcomes = actions.copy(), super()._decide(states, actions)
        falling = outcomes == RETURNING  # There is no set to be outside of.
        outcomes[falling] = np.where((actions != proposed).any(axis=1), NEAREST, ALLOWED)[falling]
        return outcomes

    def promises(self, states: Array) -> Array:
        return super().promises(states) | self._only_falls


@functools.lru_cache(32)
def _given(model: LyapunovModel) -> BarrierModel:
    function, level = Compiled(model.function, SCALAR, "function").call, float(numbers(model.level, "level", ()))
    assert model.backup is not None
    return BarrierModel(model.step, lambda state: level - function(state), model.backup)


@functools.lru_cache(32)
def _learned(model: LyapunovModel, least: tuple[float, ...], most: tuple[float, ...]) -> BarrierModel:
    step, (low, high) = Compiled(model.step, STEP, "step"), read_region(model.region)
    centre = (low + high) / 2 if model.equilibrium is None else numbers(model.equilibrium, "equilibrium", low.shape)
    reach = np.minimum(high - centre, centre - low)
    if len(centre) > MAX_LEARNED_STATES:
        raise InputError(f"a function is learned for at most {MAX_LEARNED_STATES} state variables")
    if (reach <= 0).any():
        raise InputError("the equilibrium must lie inside the region")
    rest = least_squares(lambda action: step.call(centre, action) - centre, np.add(least, most) / 2, gtol=1e-14).x
    room = np.minimum(most - rest, rest - least)

    def scaled(states: Array, actions: Array) -> Array:
        return (steps(step, centre + reach * states, rest + room * actions) - centre) / reach

    if not ((room > 0).all() and np.abs((step.call(centre, rest) - centre) / reach).max() < 1e-7):
        raise InputError(f"no action within the bounds holds the state at {centre.tolist()}: give the equilibrium")
    if (found := ellipsoid.learn(scaled, len(centre), len(rest))) is None:
        raise InputError("no quadratic function was found that keeps the state in its region: give function and backup")
    shape, gain = found.shape / np.outer(reach, reach), room[:, None] * found.gain / reach

    def barrier(state: Array) -> float:
        value = 0.0
        for i in range(len(centre)):
            for j in range(len(centre)):
                value += (state[i] - centre[i]) * shape[i, j] * (state[j] - centre[j])
        return 1 - value

    def backup(state: Array) -> Array:
        action = rest.copy()
        for i in range(len(rest)):
            for j in range(len(centre)):
                action[i] += gain[i, j] * (state[j] - centre[j])
        return action

    return BarrierModel(step.call, barrier, backup)
