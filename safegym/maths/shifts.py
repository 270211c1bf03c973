"""Means under a distribution other than the one sampled, and tests of whether two samples differ."""

import math

import numpy as np
from scipy import optimize, spatial, stats

from safegym.maths.layers import Array


def worst_mean(losses: Array, radius: float) -> float:
    """Return the greatest mean loss under any weights within a chi-squared divergence ``radius`` of equal ones.

    It is ``mean + sqrt(radius) * std`` while that needs no negative weight. Otherwise it is the dual's value,
    ``min over eta of eta + sqrt((1 + radius) * mean(max(loss - eta, 0)^2))``.
    """
    worst = float(losses.max())
    deviation = float(losses.std())
    can_weigh_only_the_worst = np.mean(losses == worst) * (1 + radius) >= 1
    if not deviation or can_weigh_only_the_worst:
        return worst
    if deviation + math.sqrt(radius) * (losses.min() - losses.mean()) >= 0:
        return float(losses.mean() + math.sqrt(radius) * deviation)

    def dual(eta: float) -> float:
        return eta + math.sqrt((1 + radius) * np.mean(np.maximum(losses - eta, 0) ** 2))

    best = optimize.minimize_scalar(dual, bounds=(losses.min(), worst), options={"xatol": 1e-9 * deviation})
    return float(best.fun)


def density_ratios(source: Array, target: Array) -> Array:
    """Estimate ``p_target(x) / p_source(x)`` at each source row, scaled to a mean of 1.

    The ratio is the odds of a logistic classifier of the two samples, on the features and their squares, that never
    saw that row. Both samples have shape (rows, features).
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    rows = _pooled_and_standardised(source, target)
    features = np.column_stack([rows, rows**2 / 2])
    labels = np.repeat([0, 1], [len(source), len(target)])

    def log_loss(logits: Array) -> float:
        return float(np.mean(np.logaddexp(0, logits) - labels * logits))

    classifiers = [LogisticRegression(C=inverse_penalty, max_iter=500) for inverse_penalty in (0.003, 0.03, 0.3, 3.0)]
    fits = [cross_val_predict(classifier, features, labels, method="decision_function") for classifier in classifiers]
    source_logits = min(fits, key=log_loss)[: len(source)]
    ratios = np.exp(source_logits - source_logits.max())
    return ratios / ratios.mean()


def effective_size(weights: Array) -> float:
    """Return ``sum(w)^2 / sum(w^2)``: how many equally weighted rows these are worth."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def shifted_priors(confusion: Array, predicted: Array) -> Array:
    """Estimate the classes' shares q under label shift, by solving ``confusion @ q = predicted``.

    Args:
        confusion: ``[i, j]`` is the chance of predicting i when the truth is j.
        predicted: The share of each prediction after the shift.
    """
    priors = np.maximum(np.linalg.lstsq(confusion, predicted)[0], 0)
    return priors / priors.sum()


def median_of_means(values: Array, groups: int) -> tuple[float, float]:
    """Return the median of so many groups' means, and a bound on its distance from the true mean.

    The bound, ``2 sigma / sqrt(group size)``, fails with a chance of at most ``exp(-groups / 8)``. That needs only a
    finite variance, for which the sample's stands in.
    """
    median = np.median([group.mean() for group in np.array_split(values, groups)])
    return float(median), float(2 * values.std(ddof=1) / math.sqrt(len(values) // groups))


def _pooled_and_standardised(first: Array, second: Array) -> Array:
    rows = np.concatenate([first, second])
    deviations = rows.std(axis=0)
    return (rows - rows.mean(axis=0)) / np.where(deviations > 0, deviations, 1)


def ks_test(first: Array, second: Array) -> float:
    """Return a p-value for two samples of shape (rows, features) having one distribution.

    It is the least of the Kolmogorov-Smirnov tests of the features that vary, with Bonferroni's correction.
    """
    varying = np.flatnonzero(np.ptp(np.concatenate([first, second]), axis=0) > 0)
    if not len(varying):
        return 1.0
    p_values = np.array([stats.ks_2samp(first[:, feature], second[:, feature]).pvalue for feature in varying], float)
    return float(min(min(p_values) * len(varying), 1))


def mmd_test(first: Array, second: Array, rng: np.random.Generator, permutations: int = 999) -> float:
    """Return a permutation p-value for the maximum mean discrepancy of two samples of shape (rows, features).

    The statistic is ``s @ K @ s``. K is a Gaussian kernel of the median width, and s is 1 / n for each of the first
    sample's n rows and -1 / m for each of the second's m.
    """
    squared_distances = spatial.distance.pdist(_pooled_and_standardised(first, second), "sqeuclidean")
    bandwidth = np.median(squared_distances) or 1.0
    kernel = np.exp(-spatial.distance.squareform(squared_distances) / bandwidth)
    observed = np.repeat([1 / len(first), -1 / len(second)], [len(first), len(second)])
    permuted = rng.permuted(np.tile(observed, (permutations, 1)), axis=1)
    assignments = np.vstack([observed, permuted])
    statistics = np.einsum("ij,ij->i", assignments @ kernel, assignments)
    return float(np.mean(statistics >= statistics[0] - 1e-12))
