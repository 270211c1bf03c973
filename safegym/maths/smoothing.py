"""Randomised smoothing: the radius within which the commonest answer under Gaussian noise cannot change."""

from collections.abc import Callable

import numpy as np
from scipy.special import betaincinv, ndtri

from safegym.maths.layers import Array

_SELECTION_DRAWS = 100


def radius(count: int, draws: int, sigma: float, risk: float) -> float:
    """Return the certified L2 radius ``sigma * Phi^-1(p)`` of an answer that came ``count`` times in ``draws``.

    p is the one-sided Clopper-Pearson lower bound on its chance. Unless that is above 1/2, the radius is 0, which is
    an abstention.
    """
    lowest_chance = betaincinv(count, draws - count + 1, risk) if count else 0.0
    return float(sigma * ndtri(lowest_chance)) if lowest_chance > 0.5 else 0.0


def certify(
    classify: Callable[[Array], Array], point: Array, sigma: float, draws: int, risk: float, rng: np.random.Generator
) -> tuple[int, float]:
    """Return the smoothed answer at a point, and its radius. It is chosen on one sample and counted on another.

    Args:
        classify: A function from rows to a class for each.
        point: Of shape (features,).
        sigma: The standard deviation of the noise.
        draws: The size of the sample that is counted.
        risk: The chance that the radius is too large.
        rng: The source of the noise.
    """
    noise = sigma * rng.standard_normal((_SELECTION_DRAWS + draws, len(point)))
    answers = classify(point + noise)
    answer = int(np.bincount(answers[:_SELECTION_DRAWS]).argmax())
    count = int(np.count_nonzero(answers[_SELECTION_DRAWS:] == answer))
    return answer, radius(count, draws, sigma, risk)
