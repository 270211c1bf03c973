"""Gaffke's upper confidence bound on the mean of values that have a known maximum.

One unseen value is added at that maximum. The bound is then a quantile of the values' mean under uniformly
random weights. It holds at every sample size, and for values of 0 and 1 it is Clopper and Pearson's.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtr

#: The saddlepoint formula is asked for this share of the tail, which more than covers its own error.
_TAIL_MARGIN = 0.95
_BISECTIONS = 22


def upper_bound(values: NDArray[Any], most: float, tail: float) -> float:
    """Return a number that the true mean exceeds with a chance of at most ``tail``.

    Args:
        values: Independent draws, none of which is above ``most``. They need no lower limit.
        most: The greatest value that a draw could have.
        tail: The chance of error, below 0.1.
    """
    shortfalls, counts = np.unique(np.append(np.maximum(most - values, 0.0), 0.0), return_counts=True)
    widest = float(shortfalls[-1])
    if len(shortfalls) == 1:
        return float(most)
    if len(shortfalls) == 2:  # The weight of the lower value has a beta distribution.
        return most - widest * float(betaincinv(counts[1], counts[0], tail))
    return most - widest * _lower_quantile(shortfalls / widest, counts, _TAIL_MARGIN * tail)


def lower_bound(values: NDArray[Any], least: float, tail: float) -> float:
    """Return a number that the true mean falls short of with a chance of at most ``tail``."""
    return 0.0 - upper_bound(0.0 - values, -least, tail)


def _lower_quantile(points: NDArray[Any], counts: NDArray[Any], tail: float) -> float:
    """Return a quantile of the randomly weighted mean of points that reach from 0 to 1.

    Each threshold's saddlepoint weighs a point by ``1 / (point + pole)``, so the pole can stand for the threshold.
    """
    total = float(counts.sum())
    counts = counts.astype(np.float64)

    def weights_at(exponent: float) -> NDArray[Any]:
        weights = np.reciprocal(points + math.exp(exponent))
        weights /= counts.dot(weights) / total
        return weights

    low_exponent = -80.0
    high_exponent = math.log(4 * math.sqrt(counts @ (points - np.average(points, weights=counts)) ** 2))
    for _ in range(_BISECTIONS):
        exponent = (low_exponent + high_exponent) / 2
        if _chance_below(weights_at(exponent), counts) > tail:
            high_exponent = exponent
        else:
            low_exponent = exponent
    return float(counts.dot(weights_at(low_exponent) * points) / total)


def _chance_below(weights: NDArray[Any], counts: NDArray[Any]) -> float:
    """Return the chance that the mean is below the threshold of these weights, by Lugannani and Rice's formula."""
    likelihood_root = math.sqrt(-2 * counts.dot(np.log(weights)))
    standardised = math.sqrt(counts.dot(np.square(weights - 1.0)))
    density = math.exp(-(likelihood_root**2) / 2) / math.sqrt(2 * math.pi)
    return float(ndtr(-likelihood_root)) + density * (1 / standardised - 1 / likelihood_root)
