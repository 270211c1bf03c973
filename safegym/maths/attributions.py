"""How much each feature adds to a number, from a baseline to a point; and how far such accounts can be trusted."""

import math
from collections.abc import Callable

import numpy as np

from safegym.maths.layers import Array

#: From rows to a number each; and from rows to that number's gradients.
Score = Callable[[Array], Array]
MAX_EXACT = 12


def _subsets(count: int) -> Array:
    return (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(np.bool_)


def exact_shapley(worth: Score, players: int) -> Array:
    """``worth`` takes rows of booleans that say who takes part."""
    members = _subsets(players)
    values, sizes = worth(members), members.sum(axis=1)
    weights = np.array([1 / (players * math.comb(players - 1, size)) for size in range(players)] + [0.0])
    return values @ np.where(members, weights[sizes - 1, None], -weights[sizes, None])


def kernel_shapley(worth: Score, players: int, samples: int, rng: np.random.Generator) -> Array:
    """Least squares on coalitions and their complements, drawn by the Shapley kernel. The values sum to the whole."""
    nobody, everybody = worth(np.array([[False] * players, [True] * players]))
    if players == 1:
        return np.array([everybody - nobody])
    sizes = np.arange(1, players)
    chances = 1 / (sizes * (players - sizes))
    # Lone players have the most weight, so they are all taken.
    lone = 1.0 if players <= 3 else 2 * chances[0] / chances.sum()
    members, weights = np.eye(players, dtype=np.bool_), np.full(players, lone / players)
    if players > 3:
        count = max(samples // 2 - players, players)
        drawn = rng.choice(sizes[1:-1], count, p=chances[1:-1] / chances[1:-1].sum())
        members = np.concatenate([members, rng.random((count, players)).argsort(axis=1) < drawn[:, None]])
        weights = np.concatenate([weights, np.full(count, (1 - lone) / count)])
    members, roots = np.concatenate([members, ~members]), np.sqrt(np.tile(weights, 2))
    shares, total = members.mean(axis=1), everybody - nobody
    design, left = members - shares[:, None], worth(members) - nobody - shares * total
    return np.linalg.lstsq(design * roots[:, None], left * roots, rcond=1e-10)[0] + total / players


def lime(worth: Score, players: int, samples: int, rng: np.random.Generator) -> Array:
    """The slopes of a linear model of random coalitions, weighted by their nearness to the full one."""
    members = rng.random((samples, players)) < 0.5
    roots = np.exp(-(~members).sum(axis=1) / (0.75**2 * players) / 4)
    design = np.column_stack([members, np.ones(samples)])
    return np.linalg.lstsq(design * roots[:, None], worth(members) * roots)[0][:-1]


def integrated_gradients(gradient: Score, point: Array, baseline: Array, steps: int = 64) -> Array:
    places, weights = np.polynomial.legendre.leggauss(steps)
    return (point - baseline) * (weights / 2 @ gradient(baseline + (places[:, None] + 1) / 2 * (point - baseline)))


def deletion_and_insertion(worth: Score, attributions: Array) -> tuple[float, float]:
    """The mean worth while features leave, and while they arrive, the highest first. Low and high are faithful."""
    first = np.argsort(np.argsort(-attributions)) < np.arange(len(attributions) + 1)[:, None]
    deletion, insertion = (np.trapezoid(worth(members), dx=1 / len(attributions)) for members in (~first, first))
    return float(deletion), float(insertion)


def cosine(one: Array, other: Array) -> float:
    lengths = np.linalg.norm(one) * np.linalg.norm(other)
    return float(one @ other / lengths) if lengths else float(not one.any() and not other.any())


def concept_direction(activations: Array, has_concept: Array) -> Array:
    """The normal of a linear classifier of the concept."""
    from sklearn.linear_model import RidgeClassifier

    return RidgeClassifier(class_weight="balanced").fit(activations, has_concept).coef_.ravel()


def tcav(gradients: Array, direction: Array) -> Array:
    """1 for each case whose score rises along a concept. ``gradients`` are with respect to the activations."""
    return (gradients @ direction > 0) * 1.0
