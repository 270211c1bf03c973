"""Users' functions, compiled so that a kernel that was compiled once can take them by address."""

import warnings
from collections.abc import Callable
from typing import Any

import numba
from numba import njit, types

from safegym.core.errors import InputError

VECTOR, MATRIX, CODES = types.float64[::1], types.float64[:, ::1], types.int64[::1]
STEP, SCALAR, POLICY = VECTOR(VECTOR, VECTOR), types.float64(VECTOR), VECTOR(VECTOR)
FILL = types.none(VECTOR, VECTOR, VECTOR)


class Compiled(types.CompileResultWAP):
    """Its address is looked up once, and not in every call that is handed it."""

    def __init__(self, function: Any, signature: Any, name: str) -> None:
        try:
            self.call = function if numba.extending.is_jitted(function) else njit(function)
            self.call.compile(signature)
        except (numba.core.errors.NumbaError, TypeError) as error:
            cause = " ".join(" ".join(str(error).splitlines()[:3]).split())
            raise InputError(f"numba cannot compile the barrier model's {name}: {cause}") from error
        super().__init__(self.call.overloads[signature.args])
        self._numba_type_ = types.FunctionType(signature)


def kernel(function: Callable[..., Any], returns: Any, functions: list[Any], *arguments: Any) -> Any:
    """``function``, whose first arguments are functions of those signatures."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", numba.core.errors.NumbaExperimentalFeatureWarning)
        signature = returns(*map(types.FunctionType, functions), *arguments)
        return njit(signature, cache=True, error_model="numpy")(function).overloads[signature.args].entry_point
