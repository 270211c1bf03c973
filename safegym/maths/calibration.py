"""Calibration of predicted probabilities, the uncertainty of models, and conformal thresholds.

``chances`` are the predicted probabilities p of an event, ``events`` say by 0 or 1 whether it happened (y), and
``weights`` say how much each row counts (w). All three have shape (rows,).
"""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, logit

from safegym.maths.layers import Array

BINS = 10
#: A function from predicted probabilities to better calibrated ones.
Recalibration = Callable[[Array], Array]


def bins_of(chances: Array) -> Array:
    """Return the index of each probability's bin, among ``BINS`` of equal width."""
    return np.minimum((chances * BINS).astype(np.int64), BINS - 1)


def ece(chances: Array, events: Array, weights: Array) -> float:
    """Return the expected calibration error, ``sum over bins of |sum w (y - p)| / sum w``."""
    bin_errors = np.bincount(bins_of(chances), weights * (events - chances))
    return float(np.abs(bin_errors).sum() / weights.sum())


def brier(chances: Array, events: Array, weights: Array) -> float:
    """Return the Brier score, the weighted mean of ``(p - y)^2``. That is half of the sum over both classes."""
    return float(np.average((chances - events) ** 2, weights=weights))


def _logits(chances: Array) -> Array:
    return logit(np.clip(chances, 1e-7, 1 - 1e-7))


def _log_loss(logits: Array, events: Array) -> float:
    return float(np.mean(np.logaddexp(0, logits) - events * logits))


def temperature(chances: Array, events: Array) -> Recalibration:
    """Fit temperature scaling, ``sigmoid(logit(p) / T)``, by maximum likelihood."""
    logits = _logits(chances)
    best = minimize_scalar(lambda log_t: _log_loss(logits / math.exp(log_t), events), bounds=(-5, 5))
    fitted_temperature = math.exp(best.x)
    return lambda new: expit(_logits(new) / fitted_temperature)


def platt(chances: Array, events: Array) -> Recalibration:
    """Fit Platt scaling, ``sigmoid(a logit(p) + b)``, by maximum likelihood."""
    logits = _logits(chances)
    slope, offset = minimize(lambda line: _log_loss(line[0] * logits + line[1], events), [1.0, 0.0]).x
    return lambda new: expit(slope * _logits(new) + offset)


def isotonic(chances: Array, events: Array) -> Recalibration:
    """Fit the non-decreasing function of p that is nearest to the events in squared error."""
    from sklearn.isotonic import IsotonicRegression

    return IsotonicRegression(out_of_bounds="clip").fit(chances, events).predict


SCALINGS = {"temperature": temperature, "platt": platt, "isotonic": isotonic}


def decompose(chances: Array) -> tuple[Array, Array]:
    """Return each row's aleatoric variance, ``mean(p (1 - p))``, and its epistemic variance, ``var(p)``.

    Here ``chances`` has shape (models, rows), and both are taken over the models.
    """
    return (chances * (1 - chances)).mean(axis=0), chances.var(axis=0)


def laplace(features: Array, logits: Array, weight: float) -> Array:
    """Return the Laplace approximation's covariance of a logistic last layer, under a standard normal prior.

    It is ``(weight * X^T diag(p (1 - p)) X + I)^-1``, where X is ``features`` with a last column of ones for the bias.

    Args:
        features: The last layer's inputs, of shape (rows, units).
        logits: Its outputs, of shape (rows,).
        weight: How many independent rows each one counts as.
    """
    rows = np.column_stack([features, np.ones(len(features))])
    curvature = weight * expit(logits) * expit(-logits)
    return np.linalg.inv(rows.T * curvature @ rows + np.eye(rows.shape[1]))


def selective_risks(ranks: Array, events: Array, weights: Array, coverages: Array) -> Array:
    """Return the risk-coverage curve: for each coverage, the rate of events in that share of rows that rank lowest.

    ``ranks`` are whole numbers from 0. Of rows with the same rank, each is kept to the same degree.
    """
    weight_up_to_rank = np.append(0, np.bincount(ranks, weights).cumsum())
    events_up_to_rank = np.append(0, np.bincount(ranks, weights * events).cumsum())
    covered_weight = coverages * weight_up_to_rank[-1]
    return np.interp(covered_weight, weight_up_to_rank, events_up_to_rank) / covered_weight


def conformal_rank(count: int, risk: float) -> int:
    """Return ``ceil((count + 1) (1 - risk))``, the rank of the conformal threshold among ``count`` scores.

    The risk is read as its decimal, so that rounding cannot push the rank up by one.
    """
    return math.ceil((count + 1) * (1 - Fraction(str(risk))))


def conformal_threshold(scores: Array, risk: float) -> float:
    """Return what a fresh score exceeds with a chance of at most ``risk``. With too few scores it is infinite."""
    rank = conformal_rank(len(scores), risk)
    return float(np.sort(scores)[rank - 1]) if rank <= len(scores) else math.inf


def conformal_minimum(risk: float) -> int:
    """Return the fewest scores that give a finite conformal threshold at this risk."""
    return math.ceil(1 / Fraction(str(risk))) - 1
