"""Counterfactual search: small changes of a point that change an answer.

Changes have shape (rows, features), and their length is the L1 norm. The search needs no gradients.
"""

from collections.abc import Callable

import numpy as np

from safegym.maths.layers import Array

#: A function from rows of changes to whether each gives the other answer.
Flips = Callable[[Array], Array]
_BISECTIONS = 12
_MIN_DIVERSITY_RATIO = 0.25  # A change that multiplies the diversity by less is too like those that were chosen.
_LENGTH_PENALTY = 0.05
_STRETCHES = 0.02 * 1.6 ** np.arange(12)  # What ``robust`` tries adding to a change's largest feature.


def _shortest_first(changes: Array) -> Array:
    return changes[np.argsort(np.abs(changes).sum(axis=1))]


def _shrink(flips: Flips, changes: Array) -> Array:
    """Bisect between no change and each of these, which flip, for a shorter one that still flips."""
    failing = np.zeros_like(changes)
    for _ in range(_BISECTIONS):
        middle = (failing + changes) / 2
        flipped = flips(middle)[:, None]
        failing = np.where(flipped, failing, middle)
        changes = np.where(flipped, middle, changes)
    return changes


def find(flips: Flips, candidates: Array, most: int = 24) -> Array:
    """Return up to ``most`` short, sparse changes that flip, the shortest first.

    They are the candidates that flip, shrunk and stripped of the features that they can do without.
    """
    changes = candidates[flips(candidates)]
    if not len(changes):
        return changes
    changes = _shortest_first(_shrink(flips, changes))[:most]
    rows = np.arange(len(changes))
    for features in np.argsort(np.abs(changes), axis=1).T:  # Each row tries to drop its smallest feature first.
        if changes[rows, features].any():
            sparser = changes * 1.02  # On the very edge of the decision, no feature could go.
            sparser[rows, features] = 0
            changes = np.where(flips(sparser)[:, None], sparser, changes)
    return _shortest_first(_shrink(flips, changes))


def diversity(changes: Array) -> float:
    """Return ``det K``, where ``K_ij = 1 / (1 + distance_ij)``. It is 0 if two are alike, however far the rest are."""
    distances = np.abs(changes[:, None] - changes).sum(axis=2)
    return float(np.linalg.det(1 / (1 + distances)))


def diverse(changes: Array, count: int) -> Array:
    """Choose up to ``count`` changes: the first, and then greedily those that add most diversity for their length."""
    scaled = changes / np.abs(changes[0]).sum()
    lengths = np.abs(scaled).sum(axis=1)
    chosen = [0]
    while len(chosen) < count:
        with_each = [diversity(scaled[[*chosen, candidate]]) for candidate in range(len(scaled))]
        ratios = np.array(with_each) / diversity(scaled[chosen])
        if ratios.max() < _MIN_DIVERSITY_RATIO:
            break
        scores = np.where(ratios < _MIN_DIVERSITY_RATIO, -np.inf, ratios - _LENGTH_PENALTY * lengths)
        chosen.append(int(np.argmax(scores)))
    return changes[chosen]


def robust(flips: Flips, changes: Array, noises: Array) -> Array | None:
    """Return the shortest stretch of any of ``changes`` that flips alone and with each row of ``noises`` added."""
    largest_features = np.abs(changes).max(axis=1)[:, None]
    stretched = np.concatenate([changes + stretch * changes / largest_features for stretch in _STRETCHES])
    for change in _shortest_first(stretched):
        if not flips(change + noises[:8]).all():  # A few noises rule out most changes cheaply.
            continue
        if flips(change + noises).all() and flips(change[None])[0]:
            return change
    return None
