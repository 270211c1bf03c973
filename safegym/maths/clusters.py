"""Certain bounds on rates and calibration errors, where the rows of a cluster may depend on each other in any way.

Only whole clusters are independent. One that was not seen may hold as many rows as any can, and all of the worst
kind, so each bound needs that number.
"""

import functools
import itertools
import math

import numpy as np
import scipy.optimize
import scipy.sparse

from safegym.maths import gaffke
from safegym.maths.layers import Array

_PRECISION = 5e-5
#: With more clusters than this, Bernstein's bound is nearly as tight as Gaffke's, and needs only their moments.
_MOST_FOR_GAFFKE = 1000


def highest_rate(hits: Array, totals: Array, largest: float, tail: float) -> float:
    """Return a number that the share of hits among all rows exceeds with a chance of at most ``tail``.

    The rate is below r exactly if the mean of ``hits - r * totals`` is below 0, which Gaffke's bound can show.

    Args:
        hits: Each cluster's number of hits.
        totals: Each cluster's number of rows. Clusters with none may be left out.
        largest: The most rows that a cluster can have.
        tail: The chance of error.
    """
    hits = hits.astype(np.float64)
    totals = totals.astype(np.float64)

    @functools.cache
    def highest_excess(rate: float) -> float:
        return gaffke.upper_bound(hits - rate * totals, (1 - rate) * largest, tail)

    if not totals.any():
        return 1.0
    observed_rate = float(hits.sum() / totals.sum())
    if highest_excess(1 - _PRECISION) >= 0:
        return 1.0
    root = scipy.optimize.brentq(highest_excess, observed_rate, 1 - _PRECISION, xtol=_PRECISION)
    return min(float(root) + _PRECISION, 1.0)


def lowest_rate(hits: Array, totals: Array, largest: float, tail: float) -> float:
    """Return a number that the rate falls short of with a chance of at most ``tail``."""
    return 1.0 - highest_rate(totals - hits, totals, largest, tail)


def calibration_error(
    residuals: scipy.sparse.csr_array, totals: Array, largest: float, tail: float
) -> tuple[float, float, float]:
    """Return the expected calibration error over all rows, and its two ends.

    That error is the mean residual, once each bin's is given its true sign. The signs are unknown, so the upper end
    is the highest for any choice of them, and the lower end shares its risk among all choices.

    Args:
        residuals: By cluster and bin, the sum of the events less their predicted chances.
        totals: Each cluster's number of rows.
        largest: The most rows that a cluster can have.
        tail: The chance of error of each end.
    """
    sums = residuals.sum(axis=0)
    value = float(np.abs(sums).sum() / totals.sum())
    fewest_rows = most_rows = 1.0
    if largest > 1:  # The mean size of a cluster is itself an estimate, and takes half of the risk.
        tail /= 2
        fewest_rows = gaffke.lower_bound(totals, 0.0, tail)
        most_rows = gaffke.upper_bound(totals, largest, tail)
    least_sum = -_highest_mean(residuals, -np.sign(sums)[None], largest, tail / 2 ** len(sums))
    is_used = abs(residuals).sum(axis=0) > 0
    signs_by_bin = [(-1.0, 1.0) if used else (1.0,) for used in is_used]
    signs = np.array(list(itertools.product(*signs_by_bin)))
    greatest_sum = _highest_mean(residuals, signs, largest, tail)
    high = min(greatest_sum / fewest_rows, 1.0) if fewest_rows > 0 else 1.0
    low = max(least_sum / most_rows, 0.0)
    return value, min(low, value), max(high, value)


def _highest_mean(residuals: scipy.sparse.csr_array, signs: Array, largest: float, tail: float) -> float:
    """Return the highest upper bound on a cluster's mean signed sum, of those for each row of ``signs``."""
    count = residuals.shape[0]
    if count <= _MOST_FOR_GAFFKE:
        return max(gaffke.upper_bound(signed, largest, tail) for signed in signs @ residuals.toarray().T)
    # The empirical Bernstein bound of Maurer and Pontil (2009), for values from -largest to largest.
    means = signs @ residuals.sum(axis=0) / count
    squares = ((signs @ (residuals.T @ residuals).toarray()) * signs).sum(axis=1)
    variances = np.maximum(squares - count * means**2, 0.0) / (count - 1)
    log_term = math.log(2 / tail)
    margins = np.sqrt(2 * variances * log_term / count) + 14 * largest * log_term / (3 * (count - 1))
    return float((means + margins).max())
