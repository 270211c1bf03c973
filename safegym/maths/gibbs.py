"""A Gibbs distribution over candidates, and bounds on the true mean of losses from 0 to 1."""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import rel_entr, softmax

from safegym.maths.layers import Array


def gibbs(losses: Array, gamma: float) -> Array:
    return softmax(-gamma * losses)


def kl_upper(seen: float, allowance: float) -> float:
    """The greatest mean from which the one that was seen diverges by no more than ``allowance``."""

    def excess(mean: float) -> float:
        return float(rel_entr(seen, mean) + rel_entr(1 - seen, 1 - mean) - allowance)

    return 1.0 if seen >= 1 - 1e-12 or excess(1 - 1e-12) <= 0 else float(brentq(excess, seen, 1 - 1e-12))


def drawn_bound(seen: float, candidates: int, count: int, risk: float) -> float:
    """It holds for every candidate at once, and so for whichever is drawn."""
    return kl_upper(seen, math.log(candidates / risk) / count)


def pac_bayes(seen: Array, chances: Array, count: int, risk: float) -> float:
    """For the mean loss of a fresh draw (Maurer, 2004), against a uniform prior."""
    moved = float(rel_entr(chances, 1 / len(chances)).sum())
    return kl_upper(float(chances @ seen), (moved + math.log(2 * math.sqrt(count) / risk)) / count)


def front(losses: Array) -> Array:
    """Which rows no other row dominates."""
    no_worse, better = (losses[:, None] <= losses).all(axis=2), (losses[:, None] < losses).any(axis=2)
    return ~np.any(no_worse & better, axis=0)
