"""The nearest point of a polyhedron, by the dual active-set method of Goldfarb and Idnani (1983)."""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from safegym.maths.compiled import cached_njit

Floats = NDArray[np.float64]
_TOLERANCE = 1e-10  # Of a point's distance outside a face, and of a normal's distance from the span of others.


@cached_njit()
def workspace(dimensions: int) -> tuple[Floats, NDArray[np.int64]]:
    return np.empty((2 * dimensions + 4, dimensions + 1)), np.empty(dimensions + 1, np.int64)


@cached_njit(error_model="numpy")
def project(point: Floats, faces: Floats, work: Floats, active: NDArray[np.int64]) -> bool:
    """Move ``point`` to the nearest ``x`` with ``faces[:, :-1] @ x >= faces[:, -1]``. False if there is none.

    ``faces`` is rescaled, and NaN in it leaves no point. ``work`` and ``active`` come from ``workspace``.
    """
    size = len(point)
    for row in range(len(faces)):
        length = 0.0
        for k in range(size):
            length += faces[row, k] ** 2
        if not (length < math.inf and faces[row, size] < math.inf) or (length == 0 and faces[row, size] > 0):
            return False
        if length > 0 and length != 1:
            length = 1 / math.sqrt(length)
            for k in range(size + 1):
                faces[row, k] *= length
    # The first rows of `work` are an orthonormal basis of the active normals, and the next their coordinates in it.
    shares, prices = 2 * size + 2, 2 * size + 3
    held = 0
    for _ in range(10 * (len(faces) + size)):
        worst, gap = -1, 0.0
        for row in range(len(faces)):
            own = faces[row, size]
            for k in range(size):
                own -= faces[row, k] * point[k]
            if own > gap and own > _TOLERANCE * max(1.0, abs(faces[row, size])):
                worst, gap = row, own
        if worst < 0:
            return True
        price = 0.0
        while True:
            active[held] = worst
            free = _orthogonalise(faces, active, held, work, size)
            leaving, partial = -1, math.inf
            for j in range(held - 1, -1, -1):
                share = work[size + 1 + held, j]
                for later in range(j + 1, held):
                    share -= work[size + 1 + later, j] * work[shares, later]
                share = work[shares, j] = share / work[size + 1 + j, j]
                if share > 0 and work[prices, j] / share < partial:
                    leaving, partial = j, work[prices, j] / share
            full = gap / free**2 if free > 0 else math.inf
            stride = min(full, partial)
            if not stride < math.inf:
                return False
            for k in range(size):
                point[k] += stride * free * work[held, k]
            for j in range(held):
                work[prices, j] -= stride * work[shares, j]
            price, gap = price + stride, gap - stride * free**2
            if full <= partial:
                work[prices, held] = price
                held += 1
                break
            held -= 1
            for j in range(leaving, held):
                active[j], work[prices, j] = active[j + 1], work[prices, j + 1]
                _orthogonalise(faces, active, j, work, size)
    return False


@njit(inline="always", error_model="numpy")
def _orthogonalise(faces: Floats, active: NDArray[np.int64], at: int, work: Floats, size: int) -> float:
    """Enter the normal ``active[at]`` in the basis. Returns its distance from the span of those before it."""
    for k in range(size):
        work[at, k] = faces[active[at], k]
    for j in range(at):
        along = 0.0
        for k in range(size):
            along += work[j, k] * work[at, k]
        work[size + 1 + at, j] = along
        for k in range(size):
            work[at, k] -= along * work[j, k]
    free = 0.0
    for k in range(size):
        free += work[at, k] ** 2
    free = math.sqrt(free) if free > _TOLERANCE**2 and at < size else 0.0
    for k in range(size):
        work[at, k] = work[at, k] / free if free > 0 else 0.0
    work[size + 1 + at, at] = free
    return free
