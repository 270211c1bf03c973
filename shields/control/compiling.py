"""Compiles a model's functions so that kernels can call them by address.

Numba would otherwise compile a kernel anew for every function that it is handed. Here a kernel is compiled once for
the functions' signatures, is cached on disk, and serves every model.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba import njit, typed, types

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.maths.compiled import cached_njit

# The numba types of C-contiguous arrays.
VECTOR = types.float64[::1]
MATRIX = types.float64[:, ::1]
INT_VECTOR = types.int64[::1]
INT_MATRIX = types.int64[:, ::1]

# The signatures of a model's functions.
STEP = VECTOR(VECTOR, VECTOR)  #: ``(state, action) -> next state``
SCALAR = types.float64(VECTOR)  #: ``state -> number``, as for a barrier or a Lyapunov function.
POLICY = VECTOR(VECTOR)  #: ``state -> action``
FILL = types.none(VECTOR, VECTOR, VECTOR)  #: ``(x, u, out)``, which writes the values of formulas to ``out``.


class CompiledFunction(types.CompileResultWAP):
    """A function that is compiled for one signature, and can be passed to a kernel as an argument.

    Its address is looked up once, and not in every call of the kernel. Python calls it through the attribute ``call``.

    Args:
        function: A plain Python function, or one that numba has already wrapped.
        signature: One of ``STEP``, ``SCALAR``, ``POLICY`` and ``FILL``.
        name: The function's name in the model, for the error message.
    """

    def __init__(self, function: Any, signature: Any, name: str) -> None:
        try:
            self.call = function if numba.extending.is_jitted(function) else njit(function, boundscheck=True)
            is_ours = signature == FILL or getattr(function, "__module__", "").startswith("safegym.")
            if not is_ours:
                self.call = _guarded(self.call, signature)
            self.call.compile(signature)
        except (numba.core.errors.NumbaError, TypeError) as error:
            raise InputError(f"numba cannot compile the barrier model's {name}: {_short_cause(error)}") from error
        super().__init__(self.call.overloads[signature.args])
        self._numba_type_ = types.FunctionType(signature)


def _short_cause(error: Exception) -> str:
    """Return the first two lines of numba's long report that say something, as one line."""
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Failed in")]
    return " ".join(" ".join(lines[:2]).split())


def _guarded(function: Any, signature: Any) -> Any:
    """Wrap a user's function so that it gets copies of its arguments, and returns NaN where it raises.

    A call by address would swallow the error and return 0, which a barrier's test would take as safe.
    """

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

    wrappers = {STEP: step, SCALAR: scalar, POLICY: policy}
    return njit(wrappers[signature])


def compile_kernel(function: Callable[..., Any], returns: Any, arguments: Sequence[Any]) -> Any:
    """Compile a kernel for the given numba types, or load it from the cache, and return its entry point."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", numba.core.errors.NumbaExperimentalFeatureWarning)
        return cached_njit(error_model="numpy")(function).compile(returns(*arguments))


def function_type(signature: Any) -> Any:
    """Return the numba type of a kernel's argument that takes a ``CompiledFunction``."""
    return types.FunctionType(signature)


def function_list_type(signature: Any) -> Any:
    """Return the numba type of a kernel's argument that takes a ``function_list``."""
    return types.ListType(function_type(signature))


def function_list(signature: Any, functions: Sequence[CompiledFunction]) -> Any:
    """Return functions of one signature as a typed list, which a kernel takes far faster than each by itself.

    The list holds only addresses, so the caller must keep the functions alive.
    """
    new_list, append = _list_kernels(signature)
    addresses = new_list(functions[0])
    for function in functions[1:]:
        append(addresses, function)
    return addresses


def _new_list(function: Any) -> Any:
    functions = typed.List()
    functions.append(function)
    return functions


def _append(functions: Any, function: Any) -> None:
    functions.append(function)


@functools.cache
def _list_kernels(signature: Any) -> tuple[Any, Any]:
    item_type = function_type(signature)
    list_type = function_list_type(signature)
    append = compile_kernel(_append, types.none, [list_type, item_type])
    new_list = compile_kernel(_new_list, list_type, [item_type])
    return new_list, append
