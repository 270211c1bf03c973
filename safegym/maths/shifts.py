"""Means under a distribution other than the one sampled, and tests of whether two samples differ."""

import math

import numpy as np
from scipy import optimize, spatial, stats

from safegym.maths.layers import Array


def worst_mean(losses: Array, radius: float) -> float:
    """The greatest mean under weights within that chi-squared divergence of equal ones. None is negative."""
    top, spread = float(losses.max()), float(losses.std())
    if not spread or np.mean(losses == top) * (1 + radius) >= 1:
        return top
    if spread + math.sqrt(radius) * (losses.min() - losses.mean()) >= 0:
        return float(losses.mean() + math.sqrt(radius) * spread)
    best = optimize.minimize_scalar(
        lambda cut: cut + math.sqrt((1 + radius) * np.mean(np.maximum(losses - cut, 0) ** 2)),
        bounds=(losses.min(), top),
        options={"xatol": 1e-9 * spread},
    )
    return float(best.fun)


def density_ratios(source: Array, target: Array) -> Array:
    """Of the target's density to the source's at each source row, from a classifier that never saw that row."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    rows, labels = _standardised(source, target), np.repeat([0, 1], [len(source), len(target)])
    rows = np.column_stack([rows, rows**2 / 2])
    fits = (
        cross_val_predict(LogisticRegression(C=strength, max_iter=500), rows, labels, method="decision_function")
        for strength in (0.003, 0.03, 0.3, 3.0)
    )
    logits = min(fits, key=lambda own: np.mean(np.logaddexp(0, own) - labels * own))[: len(source)]
    ratios = np.exp(logits - logits.max())
    return ratios / ratios.mean()


def effective_size(weights: Array) -> float:
    return float(weights.sum() ** 2 / np.square(weights).sum())


def shifted_priors(confusion: Array, predicted: Array) -> Array:
    """Under label shift. ``confusion[i, j]`` is the chance of predicting ``i`` when the truth is ``j``."""
    priors = np.maximum(np.linalg.lstsq(confusion, predicted)[0], 0)
    return priors / priors.sum()


def median_of_means(values: Array, groups: int) -> tuple[float, float]:
    """The estimate, and a distance from the mean that it passes with a chance of ``exp(-groups / 8)`` at most.

    That needs only a finite variance, for which the sample's stands in.
    """
    middle = np.median([part.mean() for part in np.array_split(values, groups)])
    return float(middle), float(2 * values.std(ddof=1) / math.sqrt(len(values) // groups))


def _standardised(one: Array, other: Array) -> Array:
    rows = np.concatenate([one, other])
    return (rows - rows.mean(axis=0)) / np.where(rows.std(axis=0) > 0, rows.std(axis=0), 1)


def ks_test(one: Array, other: Array) -> float:
    """A p-value: the least of the features', times their number."""
    moving = np.ptp(np.concatenate([one, other]), axis=0) > 0
    least = min((stats.ks_2samp(a, b).pvalue for a, b in zip(one.T[moving], other.T[moving], strict=True)), default=1)
    return float(min(least * max(moving.sum(), 1), 1))


def mmd_test(one: Array, other: Array, rng: np.random.Generator, permutations: int = 999) -> float:
    """A permutation p-value for the maximum mean discrepancy, with a Gaussian kernel of the median width."""
    distances = spatial.distance.pdist(_standardised(one, other), "sqeuclidean")
    kernel = np.exp(-spatial.distance.squareform(distances) / (np.median(distances) or 1.0))
    signs = np.repeat([1 / len(one), -1 / len(other)], [len(one), len(other)])
    orders = np.vstack([signs, rng.permuted(np.tile(signs, (permutations, 1)), axis=1)])
    statistics = np.einsum("ij,ij->i", orders @ kernel, orders)
    return float(np.mean(statistics >= statistics[0] - 1e-12))
