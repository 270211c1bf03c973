"""Small changes of a point that change an answer: the nearest, a diverse few, and one that survives noise."""

from collections.abc import Callable

import numpy as np

from safegym.maths.layers import Array

#: From rows of changes to whether each gives the other answer.
Flips = Callable[[Array], Array]


def _bisect(flips: Flips, inside: Array, outside: Array) -> Array:
    for _ in range(12):
        flipped = flips(middle := (inside + outside) / 2)[:, None]
        inside, outside = np.where(flipped, inside, middle), np.where(flipped, middle, outside)
    return outside


def find(flips: Flips, candidates: Array, most: int = 24) -> Array:
    """The candidates that flip, drawn in and stripped of the features that they can do without. Nearest first."""
    changes = candidates[flips(candidates)]
    if not len(changes):
        return changes
    changes = _bisect(flips, np.zeros_like(changes), changes)
    changes = changes[np.argsort(np.abs(changes).sum(axis=1))[:most]]
    rows = np.arange(len(changes))
    for features in np.argsort(np.abs(changes), axis=1).T:
        if changes[rows, features].any():
            without = changes * 1.02  # Off the very edge, or no feature could go.
            without[rows, features] = 0
            changes = np.where(flips(without)[:, None], without, changes)
    changes = _bisect(flips, np.zeros_like(changes), changes)
    return changes[np.argsort(np.abs(changes).sum(axis=1))]


def diversity(changes: Array) -> float:
    """The determinant of ``1 / (1 + distance)``: 0 if two are the same, however far the rest are."""
    return float(np.linalg.det(1 / (1 + np.abs(changes[:, None] - changes).sum(axis=2))))


def diverse(changes: Array, count: int) -> Array:
    """The first, and then greedily those that add most diversity for their length, in units of the first's."""
    unit, chosen = changes / np.abs(changes[0]).sum(), [0]
    while len(chosen) < count:
        gains = np.array([diversity(unit[[*chosen, at]]) for at in range(len(unit))]) / diversity(unit[chosen])
        if gains.max() < 0.25:
            break
        chosen.append(int(np.argmax(np.where(gains < 0.25, -np.inf, gains - 0.05 * np.abs(unit).sum(axis=1)))))
    return changes[chosen]


def robust(flips: Flips, changes: Array, noises: Array) -> Array | None:
    """The shortest stretch of any of ``changes`` that flips under every one of ``noises``."""
    stretched = np.concatenate([changes + extra * changes / np.abs(changes).max(axis=1)[:, None] for extra in _EXTRA])
    for change in stretched[np.argsort(np.abs(stretched).sum(axis=1))]:
        if flips(change + noises[:8]).all() and flips(change + noises).all() and flips(change[None])[0]:
            return change
    return None


_EXTRA = 0.02 * 1.6 ** np.arange(12)
