"""Bounds on the difference and the ratio of two binomial rates, by melding their exact intervals.

Clopper and Pearson's ends are quantiles of beta distributions. These bounds are quantiles of the difference or the
ratio of two such variables. They are not proved here; the tests sum their errors over every outcome.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import betainc, betaincinv, ndtr

from safegym.maths.layers import Array

#: The lower rate's distribution is cut into cells at these levels, and each cell is rounded down.
_LEVELS = np.append(0.0, ndtr(np.linspace(-7, 5, 121)))
_WEIGHTS = np.diff(_LEVELS, append=1.0)
_PRECISION = 1e-6
_WIDEST_LOG = 30.0


class Count(NamedTuple):
    """A binomial count: so many hits in a total of independent trials."""

    hits: float
    total: float


def highest_difference(first: Count, second: Count, tail: float) -> float:
    """Return a number that the first rate less the second exceeds with a chance of at most ``tail``."""
    lows = _lows(second)
    return _root(lambda difference: _chance_above(first, lows + difference) - tail, -1.0, 1.0)


def highest_log_ratio(first: Count, second: Count, tail: float) -> float:
    """Return a number that ``log(first rate / second rate)`` exceeds with a chance of at most ``tail``."""
    if not second.hits:
        return math.inf
    lows = _lows(second)
    return _root(lambda log_ratio: _chance_above(first, lows * math.exp(log_ratio)) - tail, -_WIDEST_LOG, _WIDEST_LOG)


def _lows(count: Count) -> Array:
    """Return the lower edge of each cell of the rate's lower variable, Beta(hits, misses + 1)."""
    if not count.hits:
        return np.zeros(len(_LEVELS))
    return betaincinv(count.hits, count.total - count.hits + 1, _LEVELS)


def _chance_above(count: Count, thresholds: Array) -> float:
    """Return the chance that the rate's upper variable passes a threshold, of which each cell has its own."""
    if count.hits == count.total:
        return float(_WEIGHTS @ (thresholds < 1))
    return float(_WEIGHTS @ betainc(count.total - count.hits, count.hits + 1, 1 - thresholds.clip(0, 1)))


def _root(falling: Callable[[float], float], least: float, most: float) -> float:
    """Return a number just above where a falling function passes 0, or ``most`` if it never does."""
    if falling(most) >= 0:
        return most
    return min(float(brentq(falling, least, most, xtol=_PRECISION)) + _PRECISION, most)
