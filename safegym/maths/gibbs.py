"""A Gibbs distribution over candidates, and bounds on the true mean of losses from 0 to 1."""

import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import rel_entr, softmax

from safegym.maths.layers import Array

_ALMOST_ONE = 1 - 1e-12  # The divergence from a mean of 1 is infinite.


def gibbs(losses: Array, gamma: float) -> Array:
    """Return each candidate's probability, in proportion to ``exp(-gamma * loss)``."""
    return softmax(-gamma * losses)


def kl_upper(observed: float, allowance: float) -> float:
    """Return the greatest mean p with ``kl(observed || p) <= allowance``, in the divergence of two coins."""

    def excess(mean: float) -> float:
        return float(rel_entr(observed, mean) + rel_entr(1 - observed, 1 - mean) - allowance)

    if observed >= _ALMOST_ONE or excess(_ALMOST_ONE) <= 0:
        return 1.0
    return float(brentq(excess, observed, _ALMOST_ONE))


def drawn_bound(observed: float, candidates: int, count: int, risk: float) -> float:
    """Bound a candidate's true mean loss from its mean on ``count`` cases, by ``kl <= log(candidates / risk) / count``.

    The bound holds for every candidate at once, and so for whichever is drawn.
    """
    return kl_upper(observed, math.log(candidates / risk) / count)


def pac_bayes(observed: Array, chances: Array, count: int, risk: float) -> float:
    """Bound the true mean loss of a fresh draw from the posterior Q, against a uniform prior P (Maurer, 2004).

    The bound is ``kl <= (KL(Q || P) + log(2 sqrt(count) / risk)) / count``.

    Args:
        observed: Each candidate's mean loss.
        chances: Each candidate's probability under Q.
        count: The number of cases behind each mean.
        risk: The chance that the bound fails.
    """
    divergence = float(rel_entr(chances, 1 / len(chances)).sum())
    allowance = (divergence + math.log(2 * math.sqrt(count) / risk)) / count
    return kl_upper(float(chances @ observed), allowance)


def front(losses: Array) -> Array:
    """Return whether each row of losses, of shape (candidates, objectives), is on the Pareto front."""
    is_never_worse = (losses[:, None] <= losses).all(axis=2)
    is_sometimes_better = (losses[:, None] < losses).any(axis=2)
    is_dominated = np.any(is_never_worse & is_sometimes_better, axis=0)
    return ~is_dominated
