"""The nearest point of a polyhedron, by the dual active-set method of Goldfarb and Idnani (1983).

Shields call this at every step, so it is compiled and allocates nothing. In d dimensions its rows of ``work`` hold:

- from 0, an orthonormal basis of the active faces' normals;
- from d + 1, each of those normals' coordinates in that basis, which form a triangle;
- at 2 d + 2, the entering normal as a combination of the active ones;
- at 2 d + 3, the active faces' Lagrange multipliers.
"""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from safegym.maths.compiled import cached_njit

Floats = NDArray[np.float64]
#: A point this near to a face is inside it, and a normal this near to the span of others lies in it.
_TOLERANCE = 1e-10


@cached_njit()
def workspace(dimensions: int) -> tuple[Floats, NDArray[np.int64]]:
    """Allocate ``work`` and ``active`` for ``project``. They can be used again and again."""
    return np.empty((2 * dimensions + 4, dimensions + 1)), np.empty(dimensions + 1, np.int64)


@cached_njit(error_model="numpy")
def project(point: Floats, faces: Floats, work: Floats, active: NDArray[np.int64]) -> bool:
    """Move ``point``, in place, to the nearest x with ``faces[:, :-1] @ x >= faces[:, -1]``.

    Args:
        point: Of shape (d,).
        faces: A normal and a bound in each row, of shape (faces, d + 1). The rows are rescaled in place.
        work: Scratch space from ``workspace``.
        active: More of it, for the indices of the faces that the point is held on.

    Returns:
        Whether there is such an x. There is none if a face holds NaN.
    """
    size = len(point)
    for row in range(len(faces)):
        squared_length = 0.0
        for k in range(size):
            squared_length += faces[row, k] ** 2
        if not (squared_length < math.inf and faces[row, size] < math.inf):  # NaN fails these too.
            return False
        if squared_length == 0 and faces[row, size] > 0:
            return False
        if squared_length > 0 and squared_length != 1:
            factor = 1 / math.sqrt(squared_length)
            for k in range(size + 1):
                faces[row, k] *= factor

    triangle = size + 1
    combination = 2 * size + 2
    multipliers = 2 * size + 3
    active_count = 0
    for _ in range(10 * (len(faces) + size)):
        # The face that is violated most enters the active set.
        entering = -1
        violation = 0.0
        for row in range(len(faces)):
            shortfall = faces[row, size]
            for k in range(size):
                shortfall -= faces[row, k] * point[k]
            if shortfall > violation and shortfall > _TOLERANCE * max(1.0, abs(faces[row, size])):
                entering = row
                violation = shortfall
        if entering < 0:
            return True

        entering_multiplier = 0.0
        while True:
            active[active_count] = entering
            free_length = _orthogonalise(faces, active, active_count, work, size)

            # A partial step ends where an active face's multiplier falls to 0. Back-substitution gives their rates.
            leaving = -1
            partial_step = math.inf
            for j in range(active_count - 1, -1, -1):
                rate = work[triangle + active_count, j]
                for later in range(j + 1, active_count):
                    rate -= work[triangle + later, j] * work[combination, later]
                rate /= work[triangle + j, j]
                work[combination, j] = rate
                if rate > 0 and work[multipliers, j] / rate < partial_step:
                    leaving = j
                    partial_step = work[multipliers, j] / rate

            # A full step slides along the active faces until it meets the entering one.
            full_step = violation / free_length**2 if free_length > 0 else math.inf
            step = min(full_step, partial_step)
            if not step < math.inf:
                return False
            for k in range(size):
                point[k] += step * free_length * work[active_count, k]
            for j in range(active_count):
                work[multipliers, j] -= step * work[combination, j]
            entering_multiplier += step
            violation -= step * free_length**2
            if full_step <= partial_step:
                work[multipliers, active_count] = entering_multiplier
                active_count += 1
                break

            # The leaving face is dropped, and the basis is rebuilt from its place on.
            active_count -= 1
            for j in range(leaving, active_count):
                active[j] = active[j + 1]
                work[multipliers, j] = work[multipliers, j + 1]
                _orthogonalise(faces, active, j, work, size)
    return False


@njit(inline="always", error_model="numpy")
def _orthogonalise(faces: Floats, active: NDArray[np.int64], slot: int, work: Floats, size: int) -> float:
    """Enter the normal of ``active[slot]`` in the basis by Gram-Schmidt. Return its distance from those before it."""
    triangle = size + 1
    for k in range(size):
        work[slot, k] = faces[active[slot], k]
    for j in range(slot):
        coordinate = 0.0
        for k in range(size):
            coordinate += work[j, k] * work[slot, k]
        work[triangle + slot, j] = coordinate
        for k in range(size):
            work[slot, k] -= coordinate * work[j, k]
    squared_length = 0.0
    for k in range(size):
        squared_length += work[slot, k] ** 2
    length = math.sqrt(squared_length) if squared_length > _TOLERANCE**2 and slot < size else 0.0
    for k in range(size):
        work[slot, k] = work[slot, k] / length if length > 0 else 0.0
    work[triangle + slot, slot] = length
    return length
