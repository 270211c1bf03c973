"""Probabilities of an event against what happened; and conformal thresholds."""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, logit

from safegym.maths.layers import Array

BINS = 10


def bins_of(chances: Array) -> Array:
    return np.minimum((chances * BINS).astype(np.int64), BINS - 1)


def ece(chances: Array, events: Array, weights: Array) -> float:
    """The expected calibration error, over bins of equal width."""
    return float(np.abs(np.bincount(bins_of(chances), weights * (events - chances))).sum() / weights.sum())


def brier(chances: Array, events: Array, weights: Array) -> float:
    """For one event: half of the sum over both classes."""
    return float(np.average((chances - events) ** 2, weights=weights))


def _logits(chances: Array) -> Array:
    return logit(np.clip(chances, 1e-7, 1 - 1e-7))


def _surprise(logits: Array, events: Array) -> float:
    return float(np.mean(np.logaddexp(0, logits) - events * logits))


def temperature(chances: Array, events: Array) -> Callable[[Array], Array]:
    logits = _logits(chances)
    best = minimize_scalar(lambda log: _surprise(logits / math.exp(log), events), bounds=(-5, 5))
    return lambda new: expit(_logits(new) / math.exp(best.x))


def platt(chances: Array, events: Array) -> Callable[[Array], Array]:
    logits = _logits(chances)
    slope, offset = minimize(lambda line: _surprise(line[0] * logits + line[1], events), [1.0, 0.0]).x
    return lambda new: expit(slope * _logits(new) + offset)


def isotonic(chances: Array, events: Array) -> Callable[[Array], Array]:
    from sklearn.isotonic import IsotonicRegression

    return IsotonicRegression(out_of_bounds="clip").fit(chances, events).predict


SCALINGS = {"temperature": temperature, "platt": platt, "isotonic": isotonic}


def decompose(chances: Array) -> tuple[Array, Array]:
    """Aleatoric and epistemic variance of an event, from a row of chances for each model."""
    return (chances * (1 - chances)).mean(axis=0), chances.var(axis=0)


def laplace(features: Array, logits: Array, weight: float) -> Array:
    """The covariance of a logistic last layer and its bias, under a unit prior. Each row counts as ``weight``."""
    rows = np.column_stack([features, np.ones(len(features))])
    curvature = weight * expit(logits) * expit(-logits)
    return np.linalg.inv(rows.T * curvature @ rows + np.eye(rows.shape[1]))


def selective_risks(ranks: Array, events: Array, weights: Array, coverages: Array) -> Array:
    """The rate of events among those shares of cases that rank lowest, by whole numbers. Ties are kept alike."""
    kept, lost = (np.append(0, np.bincount(ranks, own).cumsum()) for own in (weights, weights * events))
    return np.interp(coverages * kept[-1], kept, lost) / (coverages * kept[-1])


def conformal_rank(count: int, risk: float) -> int:
    return math.ceil((count + 1) * (1 - Fraction(str(risk))))


def conformal_threshold(scores: Array, risk: float) -> float:
    """What a fresh score passes with a chance of at most ``risk``. Infinite if the scores are too few."""
    rank = conformal_rank(len(scores), risk)
    return float(np.sort(scores)[rank - 1]) if rank <= len(scores) else math.inf


def conformal_minimum(risk: float) -> int:
    """The fewest scores that give a finite threshold."""
    return math.ceil(1 / Fraction(str(risk))) - 1
