"""Compiling with numba, also where its cache cannot be written."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator like ``numba.njit(**options)`` that keeps the compiled code on disk if there is a place.

    numba's own option for that refuses to define a function when neither the install nor the home is writable.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        if numba.extending.is_jitted(dispatcher):  # It is not under NUMBA_DISABLE_JIT.
            with suppress(RuntimeError):
                dispatcher.enable_caching()
        return dispatcher

    return decorate
