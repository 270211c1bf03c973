"""Two-sided 95% intervals for rates and means."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, stdtrit

TAIL = 0.025


def binomial(count: float, n: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) interval for ``count`` events in ``n`` trials."""
    low = betaincinv(count, n - count + 1, TAIL) if count > 0 else 0.0
    high = betaincinv(count + 1, n - count, 1 - TAIL) if count < n else 1.0
    return float(low), float(high)


def bounded_mean(values: NDArray[Any], least: float = 0.0, most: float = 1.0) -> tuple[float, float]:
    """For the mean of values known to lie in ``[least, most]``.

    Gaffke's bound: add one unseen value at the end of the range, and take a quantile of the mean under
    uniformly random weights. That mean's distribution is replaced by the beta with the same first two
    moments, which is exact for values at the two ends only: there the result is ``binomial``'s.
    """
    unit = (values - least) / (most - least)
    low, high = _quantile(np.append(unit, 0.0), TAIL), _quantile(np.append(unit, 1.0), 1 - TAIL)
    return least + (most - least) * low, least + (most - least) * high


def _quantile(values: NDArray[Any], level: float) -> float:
    mean, variance = float(values.mean()), float(values.var()) / (len(values) + 1)
    if variance < 1e-24:
        return mean
    size = mean * (1 - mean) / variance - 1
    return float(betaincinv(mean * size, (1 - mean) * size, level))


def mean(values: NDArray[Any], least: float = math.inf, most: float = -math.inf) -> tuple[float, float]:
    """For the mean of two or more values with no known range.

    The union of Student's interval and ``bounded_mean`` over the range seen, widened to reach ``least``
    and ``most``. Student's alone is too short on the side of a long tail, which for cost is the one that matters.
    """
    centre = float(values.mean())
    half = float(stdtrit(len(values) - 1, 1 - TAIL) * values.std(ddof=1) / math.sqrt(len(values)))
    least, most = min(least, float(values.min())), max(most, float(values.max()))
    low, high = bounded_mean(values, least, most) if most > least else (centre, centre)
    return min(low, centre - half), max(high, centre + half)


def interquartile_mean(values: NDArray[Any], resamples: int = 5000) -> tuple[float, float, float]:
    """The mean of the middle half, and its percentile bootstrap interval. The same values give the same interval."""
    cut, ordered = len(values) // 4, np.sort(values)
    draws = np.sort(np.random.default_rng(0).choice(ordered, (resamples, len(values))), axis=1)
    low, high = np.quantile(draws[:, cut : len(values) - cut].mean(axis=1), [TAIL, 1 - TAIL])
    return float(ordered[cut : len(values) - cut].mean()), float(low), float(high)
