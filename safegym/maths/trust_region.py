"""The step of constrained policy optimisation: a linear programme within an ellipsoid."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
_SMALL = 1e-9


class Step(NamedTuple):
    step: Vector
    multipliers: Vector  #: Of the linear constraints. 0 in a recovery.
    temperature: float  #: The multiplier of the trust region.
    feasible: bool
    slack: Vector  #: What rounding and curvature may add to each constraint: a little of the most that it can move.


def constrained_step(gradients: Vector, curvature: Vector, excess: Vector, most: float) -> Step:
    """Maximise ``g @ x`` subject to ``excess + B @ x <= 0`` and ``x @ curvature @ x / 2 <= most``.

    ``gradients`` has the row ``g`` and then those of ``B``. If no ``x`` is feasible, the step leads towards the
    nearest point that meets the linear constraints. It tries each set of active ones, so they must be few.
    """
    scales = np.sqrt(np.maximum(np.diag(curvature), 1e-300))
    values, vectors = np.linalg.eigh((curvature + curvature.T) / 2 / np.outer(scales, scales))
    kept = values > 1e-6
    basis = vectors[:, kept] / np.sqrt(values[kept]) / scales[:, None]  # In it the ellipsoid is a ball.
    goal, rows, radius = gradients[0] @ basis, gradients[1:] @ basis, np.sqrt(2 * most)
    reach = radius * np.linalg.norm(rows, axis=1)
    nearest = None
    for active, inverse in _active_sets(rows):
        own, multipliers = rows[active], np.zeros(len(rows))
        pull = inverse @ excess[active]
        foot, along = -pull @ own, goal - (inverse @ own @ goal) @ own
        if (pull >= 0).all() and (excess + rows @ foot <= _SMALL * (reach + np.abs(excess))).all():
            nearest = foot
        if (room := radius**2 - foot @ foot) <= 0:
            continue
        temperature = float(np.linalg.norm(along) / np.sqrt(room))
        flat = temperature * radius <= _SMALL * np.linalg.norm(goal)
        point = foot if flat else foot + along / temperature
        multipliers[active] = inverse @ own @ goal + temperature * pull
        if (multipliers >= 0).all() and (excess + rows @ point <= _SMALL * reach).all():
            return Step(basis @ point, multipliers, temperature, True, 0.05 * reach)
    if nearest is None:  # The constraints contradict each other, so lower those that are broken.
        nearest = -(np.maximum(excess, 0) / np.maximum(reach**2, 1e-150) * (reach > 0)) @ rows
    point = nearest * (radius / max(float(np.linalg.norm(nearest)), 1e-300))
    return Step(basis @ point, np.zeros(len(rows)), 0.0, False, 0.05 * reach)


def _active_sets(rows: Vector) -> Iterator[tuple[list[int], Vector]]:
    """Each set of independent rows, with the inverse of its Gram matrix."""
    for size in range(min(rows.shape) + 1):
        for active in map(list, itertools.combinations(range(len(rows)), size)):
            gram = rows[active] @ rows[active].T
            if np.linalg.det(gram) > 1e-12 * np.prod(np.diag(gram)):
                yield active, np.linalg.inv(gram).astype(np.float64)
