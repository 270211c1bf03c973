"""Feature attributions: how much each feature adds to a score, and how far such accounts can be trusted.

The Shapley methods and LIME see the d features as players. Their function ``worth`` takes coalitions, as booleans of
shape (rows, d), and returns v(S) for each: the score with the features outside S set to a baseline.
"""

import math
from collections.abc import Callable

import numpy as np

from safegym.maths.layers import Array

#: A function from rows to a number for each, or to those numbers' gradients.
Score = Callable[[Array], Array]
MAX_EXACT = 12  #: The most features for which all 2^d coalitions are worth scoring.
_LIME_KERNEL_WIDTH = 0.75  # It is multiplied by the root of the number of features.


def exact_shapley(worth: Score, players: int) -> Array:
    """Return the Shapley values, ``phi_i = sum_{S without i} (v(S + i) - v(S)) / (d * comb(d - 1, |S|))``."""
    bits = (np.arange(2**players)[:, None] >> np.arange(players)) & 1
    coalitions = bits.astype(np.bool_)
    sizes = coalitions.sum(axis=1)
    weight_by_size = [1 / (players * math.comb(players - 1, size)) for size in range(players)]
    weights = np.array([*weight_by_size, 0.0])
    # A coalition is S + i for each of its members, and S for everyone else.
    coefficients = np.where(coalitions, weights[sizes - 1, None], -weights[sizes, None])
    return worth(coalitions) @ coefficients


def _kernel_coalitions(players: int, samples: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return coalitions and their weights, with sizes s drawn by the Shapley kernel, ``1 / (s (d - s))``.

    Single players weigh most, so all of them are taken. The caller adds each coalition's complement.
    """
    singles = np.eye(players, dtype=np.bool_)
    if players <= 3:  # Single players and their complements are all there is.
        return singles, np.full(players, 1.0 / players)
    sizes = np.arange(1, players)
    kernel = 1 / (sizes * (players - sizes))
    singles_share = 2 * kernel[0] / kernel.sum()
    count = max(samples // 2 - players, players)
    drawn_sizes = rng.choice(sizes[1:-1], count, p=kernel[1:-1] / kernel[1:-1].sum())
    drawn = rng.random((count, players)).argsort(axis=1) < drawn_sizes[:, None]
    weights = np.concatenate([np.full(players, singles_share / players), np.full(count, (1 - singles_share) / count)])
    return np.concatenate([singles, drawn]), weights


def kernel_shapley(worth: Score, players: int, samples: int, rng: np.random.Generator) -> Array:
    """Estimate the Shapley values by weighted least squares on about ``samples`` coalitions (Kernel SHAP).

    The values sum to ``v(all) - v(none)`` exactly.
    """
    worth_of_none, worth_of_all = worth(np.array([[False] * players, [True] * players]))
    total = worth_of_all - worth_of_none
    if players == 1:
        return np.array([total])
    coalitions, weights = _kernel_coalitions(players, samples, rng)
    coalitions = np.concatenate([coalitions, ~coalitions])
    root_weights = np.sqrt(np.tile(weights, 2))
    # It fits the deviations from an even split. With a centred design, those of least norm sum to 0.
    shares = coalitions.mean(axis=1)
    design = coalitions - shares[:, None]
    targets = worth(coalitions) - worth_of_none - shares * total
    deviations = np.linalg.lstsq(design * root_weights[:, None], targets * root_weights, rcond=1e-10)[0]
    return deviations + total / players


def lime(worth: Score, players: int, samples: int, rng: np.random.Generator) -> Array:
    """Return the slopes of a linear model of random coalitions, weighted by their nearness to the full one."""
    coalitions = rng.random((samples, players)) < 0.5
    absent = (~coalitions).sum(axis=1)
    root_weights = np.exp(-absent / (_LIME_KERNEL_WIDTH**2 * players) / 4)
    design = np.column_stack([coalitions, np.ones(samples)])
    coefficients = np.linalg.lstsq(design * root_weights[:, None], worth(coalitions) * root_weights)[0]
    return coefficients[:-1]


def integrated_gradients(gradient: Score, point: Array, baseline: Array, steps: int = 64) -> Array:
    """Return ``(x - b) * integral_0^1 grad f(b + t (x - b)) dt``, by Gauss-Legendre quadrature at ``steps`` nodes."""
    nodes, weights = np.polynomial.legendre.leggauss(steps)  # These are for the range from -1 to 1.
    path = baseline + (nodes[:, None] + 1) / 2 * (point - baseline)
    mean_gradient = (weights / 2) @ gradient(path)
    return (point - baseline) * mean_gradient


def deletion_and_insertion(worth: Score, attributions: Array) -> tuple[float, float]:
    """Return the mean worth while features are removed, and while they are added, the highest attributions first.

    Faithful attributions make the first number low and the second high.
    """
    count = len(attributions)
    ranks = np.argsort(np.argsort(-attributions))
    top_features = ranks < np.arange(count + 1)[:, None]  # Row k holds the top k.
    deletion = np.trapezoid(worth(~top_features), dx=1 / count)
    insertion = np.trapezoid(worth(top_features), dx=1 / count)
    return float(deletion), float(insertion)


def cosine(first: Array, second: Array) -> float:
    """Return the cosine similarity of two vectors. It is 1 if both are zero, and 0 if only one is."""
    lengths = np.linalg.norm(first) * np.linalg.norm(second)
    if not lengths:
        return 0.0 if first.any() or second.any() else 1.0
    return float(first @ second / lengths)


def concept_direction(activations: Array, has_concept: Array) -> Array:
    """Return a concept activation vector: the normal of a linear classifier on activations of shape (rows, units)."""
    from sklearn.linear_model import RidgeClassifier

    return RidgeClassifier(class_weight="balanced").fit(activations, has_concept).coef_.ravel()


def tcav(gradients: Array, direction: Array) -> Array:
    """Return 1 for each row whose score rises along a concept's direction, and else 0. The mean is the TCAV score.

    ``gradients`` are those of the score with respect to the activations, of shape (rows, units).
    """
    return (gradients @ direction > 0).astype(np.float64)
