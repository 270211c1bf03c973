"""``cbf``: a discrete-time control barrier filter with bounded actions."""

import functools
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
import numba
import numpy as np
from numba import njit, types
from pydantic import Field

from safegym.core.errors import InputError, RunError
from safegym.core.options import configure
from safegym.core.protocols import Array, BarrierModel, PublishesBarrier
from safegym.core.shielding import Decisions, Guarded, Verdict
from safegym.core.spaces import describe

_ALLOWED, _NEAREST, _BACKUP, _NO_SAFE_ACTION = range(4)
_REASONS = np.array(
    [
        "",
        "cbf: the barrier would fall too fast; took the nearest action that keeps it",
        "cbf: the barrier would fall too fast; took the backup action",
        "cbf: no safe action exists; took the backup action",
    ],
    object,
)
_FULL_GRID_UP_TO = 3  # Action dimensions. The grid has 4**dimensions points.

_VECTOR, _MATRIX = types.float64[::1], types.float64[:, ::1]
_SIGNATURES = (_VECTOR(_VECTOR, _VECTOR), types.float64(_VECTOR), _VECTOR(_VECTOR))


@dataclass(frozen=True)
class BarrierOptions:
    decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of its value that the barrier may lose in one step. Lower values step in earlier."""
    refinements: Annotated[int, Field(ge=0, le=50)] = 4
    """Halvings of the gap between the proposed action and the nearest safe one that was found."""
    tolerance: Annotated[float, Field(ge=0)] = 1e-6
    """How far a real step may part from the model's before the shield stops the run."""


class BarrierShield:
    """Lets an action ``a`` through if ``h(step(s, a)) >= (1 - decay) * h(s)``, and replaces it if not.

    **Guarantee.** From a state with ``h >= 0``, ``h`` stays at or above 0 on every step, whatever the
    agent proposes.

    **Assumptions.** The environment's ``BarrierModel`` is right: ``step`` is the real dynamics (checked
    after every step), ``h >= 0`` implies no violation, and ``backup`` keeps ``h >= 0``. The shield reads
    the true state, not the observation. From an unsafe state it promises nothing, and says so.

    The replacement is the nearest of a grid of actions (each dimension as proposed, lowest, middle or
    highest) and the backup that passes the same test, then moved towards the proposal by bisection.
    """

    def __init__(self, guarded: Guarded, **options: Any) -> None:
        self._options = configure(BarrierOptions, options, "shield cbf")
        system, space = guarded.published(PublishesBarrier), guarded.action_space  # type: ignore[type-abstract]
        if system is None:
            raise InputError(
                "shield cbf needs an environment that publishes barrier_model() and barrier_state(), "
                "as safegym/PointGoal1-v0 does"
            )
        is_box = isinstance(space, gymnasium.spaces.Box)
        if not (is_box and space.is_bounded() and len(space.shape) == 1 and space.dtype in ("float32", "float64")):
            raise InputError(f"shield cbf needs actions that are bounded vectors of floats, not {describe(space)}")
        self._system, self._size = system, guarded.size
        self._functions = _compile(system.barrier_model())
        low, high = space.low.astype(np.float64), space.high.astype(np.float64)
        self._levels = np.stack([low, (low + high) / 2, high])
        self._grid = _grid(len(low))
        self._single_precision = space.dtype == np.float32
        self._predicted = np.empty((0, 0))

    def reset(self, starting: Array) -> None:
        pass

    def filter(self, observations: Any, actions: Array) -> Decisions:
        states, chosen = self._states(), np.array(actions, np.float64)
        self._predicted = np.empty_like(states)
        options = self._options
        outcomes = _kernel()(
            *self._functions,
            states,
            chosen,
            self._predicted,
            self._levels,
            self._grid,
            1 - options.decay,
            options.refinements,
            self._single_precision,
        )
        return Decisions(np.where(outcomes == _ALLOWED, Verdict.ALLOW, Verdict.REPLACE), chosen, _REASONS[outcomes])

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        error = np.abs(self._states() - self._predicted)[running].max(initial=0.0)
        if not error <= self._options.tolerance:
            raise RunError(
                f"shield cbf has no guarantee here: a real step parted from the published model's by {error:.3g}. "
                "Remove any wrapper that changes actions or timing, or correct the model"
            )

    def _states(self) -> Array:
        states = np.require(self._system.barrier_state(), np.float64, ["C", "W"]).reshape(self._size, -1)
        if not np.isfinite(states).all():
            raise RunError("the environment's barrier_state holds NaN or infinity")
        return states


def _grid(dimensions: int) -> Array:
    """Which of the three levels each candidate takes in each dimension; -1 keeps the proposal."""
    if dimensions <= _FULL_GRID_UP_TO:
        return np.array(list(itertools.product(range(-1, 3), repeat=dimensions))[1:])
    return np.concatenate([np.eye(dimensions, dtype=np.int64) * (level + 1) - 1 for level in range(3)])


@functools.cache
def _compile(model: BarrierModel) -> list[Any]:
    compiled = []
    for name, signature in zip(("step", "barrier", "backup"), _SIGNATURES, strict=True):
        function = getattr(model, name)
        try:
            dispatcher = function if numba.extending.is_jitted(function) else njit(function)
            dispatcher.compile(signature)
        except (numba.core.errors.NumbaError, TypeError) as error:
            cause = " ".join(" ".join(str(error).splitlines()[:3]).split())
            raise InputError(f"numba cannot compile the barrier model's {name}: {cause}") from error
        compiled.append(_Compiled(dispatcher, signature))
    return compiled


class _Compiled(types.CompileResultWAP):
    """A compiled function with its address looked up once, not in every call that is handed it."""

    def __init__(self, dispatcher: Any, signature: Any) -> None:
        super().__init__(dispatcher.overloads[signature.args])
        self._numba_type_ = types.FunctionType(signature)


@njit(inline="always")
def _fit(action: Array, levels: Array, single_precision: bool) -> None:
    """Make an action exactly the one that the environment would be given."""
    for k in range(len(action)):
        bounded = min(max(action[k], levels[0, k]), levels[2, k])
        action[k] = np.float32(bounded) if single_precision else bounded


def _filter(
    step: Callable[[Array, Array], Array],
    barrier: Callable[[Array], float],
    backup: Callable[[Array], Array],
    states: Array,
    actions: Array,
    predicted: Array,
    levels: Array,
    grid: Array,
    keep: float,
    refinements: int,
    single_precision: bool,
) -> Array:
    """Replace unsafe ``actions`` in place and fill in ``predicted``. A NaN barrier passes no test."""
    outcomes = np.full(len(states), _ALLOWED)
    candidates = np.empty((len(grid) + 1, actions.shape[1]))
    distances = np.empty(len(candidates))
    for row in range(len(states)):
        state, proposed = states[row], actions[row]
        after = step(state, proposed)
        if len(after) != len(state):
            raise ValueError("the barrier model's step must return a state as long as the one it is given")
        floor = keep * barrier(state) if keep > 0 else 0.0
        if not barrier(after) >= floor:
            fallback = backup(state)
            if len(fallback) != len(proposed):
                raise ValueError("the barrier model's backup must return an action")
            for c in range(len(candidates)):
                for k in range(len(proposed)):
                    if c == len(grid):
                        candidates[c, k] = fallback[k]
                    else:
                        candidates[c, k] = proposed[k] if grid[c, k] < 0 else levels[grid[c, k], k]
                _fit(candidates[c], levels, single_precision)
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
                _fit(middle, levels, single_precision)
                if barrier(step(state, middle)) >= floor:
                    safe = middle
                else:
                    unsafe = middle
            after = step(state, safe)
            outcomes[row] = _NEAREST if found else _BACKUP if barrier(after) >= 0 else _NO_SAFE_ACTION
            for k in range(len(proposed)):
                proposed[k] = safe[k]
        for k in range(len(state)):
            predicted[row, k] = after[k]
    return outcomes


@functools.cache
def _kernel() -> Any:
    """The filter, compiled once for all models: it takes their functions by address."""
    functions = [types.FunctionType(signature) for signature in _SIGNATURES]
    arrays = [_MATRIX, _MATRIX, _MATRIX, _MATRIX, types.int64[:, ::1]]
    signature = types.int64[::1](*functions, *arrays, types.float64, types.int64, types.boolean)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", numba.core.errors.NumbaExperimentalFeatureWarning)
        return njit(signature, cache=True)(_filter)
