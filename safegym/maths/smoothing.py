"""Randomised smoothing: the radius within which the commonest answer under Gaussian noise cannot change."""

from collections.abc import Callable

import numpy as np
from scipy.special import betaincinv, ndtri

from safegym.maths.layers import Array


def radius(count: int, draws: int, sigma: float, risk: float) -> float:
    """From a one-sided Clopper-Pearson bound on the answer's chance. 0 is an abstention."""
    chance = betaincinv(count, draws - count + 1, risk) if count else 0.0
    return float(sigma * ndtri(chance)) if chance > 0.5 else 0.0


def certify(
    classify: Callable[[Array], Array], point: Array, sigma: float, draws: int, risk: float, rng: np.random.Generator
) -> tuple[int, float]:
    """The smoothed answer and its L2 radius. It is chosen on one sample and counted on another."""
    first, second = np.split(classify(point + sigma * rng.standard_normal((draws + 100, len(point)))), [100])
    answer = int(np.bincount(first).argmax())
    return answer, radius(int(np.count_nonzero(second == answer)), draws, sigma, risk)
