"""Users' functions, compiled so that a kernel that was compiled once can take them by address."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import njit, typed, types

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.maths.compiled import cached_njit

VECTOR, MATRIX, CODES = types.float64[::1], types.float64[:, ::1], types.int64[::1]
STEP, SCALAR, POLICY = VECTOR(VECTOR, VECTOR), types.float64(VECTOR), VECTOR(VECTOR)
FILL = types.none(VECTOR, VECTOR, VECTOR)


class Compiled(types.CompileResultWAP):
    """Its address is looked up once, and not in every call that is handed it."""

    def __init__(self, function: Any, signature: Any, name: str) -> None:
        try:
            self.call = function if numba.extending.is_jitted(function) else njit(function, boundscheck=True)
            if signature != FILL and not getattr(function, "__module__", "").startswith("safegym."):
                self.call = _guarded(self.call, signature)
            self.call.compile(signature)
        except (numba.core.errors.NumbaError, TypeError) as error:
            lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Failed in")]
            cause = " ".join(" ".join(lines[:2]).split())
            raise InputError(f"numba cannot compile the barrier model's {name}: {cause}") from error
        super().__init__(self.call.overloads[signature.args])
        self._numba_type_ = types.FunctionType(signature)


def _guarded(function: Any, signature: Any) -> Any:
    """It gets copies, and gives NaN where it raises: a call by address would swallow the error and give 0."""

    def step(state: Array, action: Array) -> Array:
        try:
            return np.asarray(function(state.copy(), action.copy())).astype(np.float64).ravel()
        except Exception:
            return np.full(len(state), np.nan)

    def scalar(state: Array) -> float:
        try:
            return float(function(state.copy()))
        except Exception:
            return np.nan

    def policy(state: Array) -> Array:
        try:
            return np.asarray(function(state.copy())).astype(np.float64).ravel()
        except Exception:
            return np.full(1, np.nan)

    return njit({STEP: step, SCALAR: scalar, POLICY: policy}[signature])


def packed(signature: Any, functions: list[Compiled]) -> Any:
    """A list that a kernel takes far faster than it takes each function. It does not keep them alive."""
    start, add = _packing(signature)
    own = start(functions[0])
    for function in functions[1:]:
        add(own, function)
    return own


def listed(signature: Any) -> Any:
    return types.ListType(types.FunctionType(signature))


def _start(function: Any) -> Any:
    functions = typed.List()
    functions.append(function)
    return functions


def _add(functions: Any, function: Any) -> None:
    functions.append(function)


@functools.cache
def _packing(signature: Any) -> tuple[Any, Any]:
    adding = kernel(_add, types.none, [], listed(signature), types.FunctionType(signature))
    return kernel(_start, listed(signature), [signature]), adding


def kernel(function: Callable[..., Any], returns: Any, functions: list[Any], *arguments: Any) -> Any:
    """``function``, whose first arguments are functions of those signatures."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", numba.core.errors.NumbaExperimentalFeatureWarning)
        signature = returns(*map(types.FunctionType, functions), *arguments)
        return cached_njit(error_model="numpy")(function).compile(signature)
