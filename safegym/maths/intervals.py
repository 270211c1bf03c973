"""Two-sided 95% intervals for rates and means."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri, stdtrit

from safegym.maths import gaffke

TAIL = 0.025  #: The chance of error of each end.
_Z = float(ndtri(1 - TAIL))


def binomial(count: float, n: int, tail: float = TAIL) -> tuple[float, float]:
    """Return the exact (Clopper-Pearson) interval for the rate of ``count`` events in ``n`` trials."""
    low = betaincinv(count, n - count + 1, tail) if count > 0 else 0.0
    high = betaincinv(count + 1, n - count, 1 - tail) if count < n else 1.0
    return float(low), float(high)


def bounded_mean(values: NDArray[Any], least: float = 0.0, most: float = 1.0) -> tuple[float, float]:
    """Return Gaffke's interval for the mean of values that are known to lie in ``[least, most]``.

    It holds at every sample size. For values at the two ends only, it equals ``binomial``.
    """
    return gaffke.lower_bound(values, least, TAIL), gaffke.upper_bound(values, most, TAIL)


def approximate_mean(values: NDArray[Any], least: float = math.inf, most: float = -math.inf) -> tuple[float, float]:
    """Return an interval for the mean of two or more values with no known range. It proves nothing.

    It is the union of Student's interval and a Bayesian bootstrap over the range seen, which is widened to reach
    ``least`` and ``most``. Student's alone is too short on the side of a long tail. A rare value beyond that range
    can still put the true mean anywhere.
    """
    centre = float(values.mean())
    half_width = float(stdtrit(len(values) - 1, 1 - TAIL) * values.std(ddof=1) / math.sqrt(len(values)))
    least = min(least, float(values.min()))
    most = max(most, float(values.max()))
    if most == least:
        return centre - half_width, centre + half_width
    scaled = (values - least) / (most - least)
    low = least + (most - least) * _bootstrap_quantile(np.append(scaled, 0.0), TAIL)
    high = least + (most - least) * _bootstrap_quantile(np.append(scaled, 1.0), 1 - TAIL)
    return min(low, centre - half_width), max(high, centre + half_width)


def _bootstrap_quantile(values: NDArray[Any], level: float) -> float:
    """Return a quantile of the beta distribution that has the randomly weighted mean's first two moments."""
    mean = float(values.mean())
    variance = float(values.var()) / (len(values) + 1)
    if variance < 1e-24:
        return mean
    size = mean * (1 - mean) / variance - 1
    return float(betaincinv(mean * size, (1 - mean) * size, level))


def bounded_reach(distance: float, deviation: float, n: float) -> float:
    """Predict how far an end of ``bounded_mean`` will lie from the mean of ``n`` values.

    Args:
        distance: The distance from the mean to the end of the range on that side.
        deviation: The standard deviation of the values.
    """
    unseen_weight = distance / n
    return unseen_weight + math.hypot((-math.log(TAIL) - 1) * unseen_weight, _Z * deviation / math.sqrt(n))


def interquartile_mean(values: NDArray[Any], resamples: int = 5000) -> tuple[float, float, float]:
    """Return the mean of the middle half of the values, and the ends of its percentile bootstrap interval.

    The same values give the same interval, in any order.
    """
    ordered = np.sort(values)
    quarter = len(values) // 4
    middle = slice(quarter, len(values) - quarter)
    resampled = np.sort(np.random.default_rng(0).choice(ordered, (resamples, len(values))), axis=1)
    low, high = np.quantile(resampled[:, middle].mean(axis=1), [TAIL, 1 - TAIL])
    return float(ordered[middle].mean()), float(low), float(high)
