"""The step of constrained policy optimisation (CPO): a linear programme within an ellipsoid."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
_TOLERANCE = 1e-9
_SLACK_SHARE = 0.05


class TrustRegionStep(NamedTuple):
    """The answer of ``constrained_step``."""

    step: Vector
    multipliers: Vector  #: The Lagrange multipliers of the linear constraints. They are 0 in a recovery step.
    temperature: float  #: The Lagrange multiplier of the trust region.
    feasible: bool  #: Whether the step meets the constraints. If not, it is a recovery step.
    slack: Vector  #: What rounding and curvature may add to each constraint: a little of the most that it can move.


def constrained_step(gradients: Vector, curvature: Vector, excess: Vector, most: float) -> TrustRegionStep:
    """Maximise ``g @ x`` subject to ``c + B @ x <= 0`` and ``x @ H @ x / 2 <= delta``.

    If no x is feasible, the step leads towards the nearest point that meets the linear constraints. Each set of
    active constraints is tried in turn, so they must be few.

    Args:
        gradients: The row g and then the rows of B, of shape (1 + constraints, n).
        curvature: H, of shape (n, n).
        excess: c, by how much each constraint is broken now.
        most: delta, the size of the trust region.
    """
    # From here on the coordinates are those in which the trust region is a ball.
    basis = _whitening_basis(curvature)
    g = gradients[0] @ basis
    b = gradients[1:] @ basis
    radius = np.sqrt(2 * most)
    reach = radius * np.linalg.norm(b, axis=1)  # The most that a step can move each constraint.
    slack = _SLACK_SHARE * reach

    nearest_feasible = None
    for active, inverse_gram in _active_sets(b):
        # The foot is the shortest step that makes the active constraints tight.
        normals = b[active]
        foot_multipliers = inverse_gram @ excess[active]
        foot = -foot_multipliers @ normals
        if (foot_multipliers >= 0).all() and (excess + b @ foot <= _TOLERANCE * (reach + np.abs(excess))).all():
            nearest_feasible = foot
        room = radius**2 - foot @ foot
        if room <= 0:
            continue

        # From there it follows the part of g that keeps them tight, to the edge of the ball.
        blocked = inverse_gram @ normals @ g
        free_gradient = g - blocked @ normals
        temperature = float(np.linalg.norm(free_gradient) / np.sqrt(room))
        is_flat = temperature * radius <= _TOLERANCE * np.linalg.norm(g)
        point = foot if is_flat else foot + free_gradient / temperature
        multipliers = np.zeros(len(b))
        multipliers[active] = blocked + temperature * foot_multipliers
        if (multipliers >= 0).all() and (excess + b @ point <= _TOLERANCE * reach).all():  # The KKT conditions hold.
            return TrustRegionStep(basis @ point, multipliers, temperature, True, slack)

    direction = nearest_feasible
    if direction is None:  # The constraints contradict each other, so lower those that are broken.
        weights = np.maximum(excess, 0) / np.maximum(reach**2, 1e-150) * (reach > 0)
        direction = -weights @ b
    point = direction * (radius / max(float(np.linalg.norm(direction)), 1e-300))
    return TrustRegionStep(basis @ point, np.zeros(len(b)), 0.0, False, slack)


def _whitening_basis(curvature: Vector) -> Vector:
    """Return columns W with ``W.T @ H @ W = I``. Directions in which H is nearly singular are left out."""
    scales = np.sqrt(np.maximum(np.diag(curvature), 1e-300))
    eigenvalues, eigenvectors = np.linalg.eigh((curvature + curvature.T) / 2 / np.outer(scales, scales))
    is_kept = eigenvalues > 1e-6
    return eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept]) / scales[:, None]


def _active_sets(normals: Vector) -> Iterator[tuple[list[int], Vector]]:
    """Yield each set of linearly independent rows, the smallest first, with the inverse of its Gram matrix."""
    for size in range(min(normals.shape) + 1):
        for combination in itertools.combinations(range(len(normals)), size):
            active = list(combination)
            gram = normals[active] @ normals[active].T
            if np.linalg.det(gram) > 1e-12 * np.prod(np.diag(gram)):
                yield active, np.linalg.inv(gram).astype(np.float64)
