"""Attacks that bound a mechanism's epsilon from below, or rebuild the data behind its answers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.stats
from scipy.special import betaincinv

from safegym.core.errors import InputError
from safegym.core.options import finite_array, number, whole_number
from safegym.core.types import Array
from safegym.maths import intervals
from safegym.metrics.ends import approximate, proven
from safegym.metrics.estimates import Estimate

RISK = 0.05  #: That a lower bound on epsilon is too high.
FEWEST = 10  #: Episodes on each side of a membership attack.
_MOST_ENTRIES = 1_000_000


def epsilon_from(inside: Array, outside: Array, delta: float, risk: float = RISK) -> float:
    """A lower bound, from independent scores of runs with a record and without.

    Privacy demands ``P(event) <= e^epsilon P'(event) + delta``. The events are thresholds at fixed ranks, for which
    exact binomial bounds hold, and all of them share the risk.
    """
    sides = [(sign * one, sign * other) for one, other in ((inside, outside), (outside, inside)) for sign in (1, -1)]
    best = 0.0
    for one, other in sides:
        allowed = np.unique(np.round(np.geomspace(1, max(len(other) / 2, 1), 12)).astype(np.int64)) - 1
        tail, ordered = risk / (2 * len(sides) * len(allowed)), np.sort(one)
        hits = len(one) - np.searchsorted(ordered, np.sort(other)[::-1][allowed], side="right")
        true = np.where(hits > 0, betaincinv(np.maximum(hits, 1), len(one) - hits + 1, tail), 0.0)
        false = betaincinv(allowed + 1, len(other) - allowed, 1 - tail)
        best = max(best, float(np.log(np.maximum(true - delta, 1e-300) / false).max()))
    return best


def membership_auc(inside: Array, outside: Array) -> Estimate:
    """Return the AUC of telling independent scores apart, with ends that hold for any number of them.

    The AUC is a mean over ways to pair the scores off (Hoeffding, 1963). So its tails are at most e times those of a
    binomial count of as many pairs (Bentkus, 2004).
    """
    likely = likely_auc(inside, outside)
    assert likely.value is not None
    pairs = min(len(inside), len(outside))
    tail = intervals.TAIL / math.e
    low = intervals.binomial(math.floor(likely.value * pairs), pairs, tail)[0]
    high = intervals.binomial(math.ceil(likely.value * pairs), pairs, tail)[1]
    return proven(likely.value, low, high, likely.n)


def is_told_apart(inside: Array, outside: Array) -> bool:
    """Whether DeLong's test rejects an AUC of 0.5. That can raise a flag, and its failure clears nothing."""
    likely = likely_auc(inside, outside)
    return not (likely.low or 0.0) <= 0.5 <= (likely.high or 0.0)


def is_near_chance(auc: Estimate, tolerance: float) -> bool:
    """Whether the AUC is certain to lie within the tolerance of 0.5."""
    if auc.certain_low is None or auc.certain_high is None:
        return False
    return 0.5 - tolerance <= auc.certain_low and auc.certain_high <= 0.5 + tolerance


def likely_auc(inside: Array, outside: Array) -> Estimate:
    """With DeLong's variance, which is approximate. Where that is 0, the interval allows for one episode."""
    ranks = scipy.stats.rankdata(np.r_[inside, outside])
    above = (ranks[: len(inside)] - scipy.stats.rankdata(inside)) / len(outside)
    below = (ranks[len(inside) :] - scipy.stats.rankdata(outside)) / len(inside)
    value, fewer = float(above.mean()), min(len(inside), len(outside))
    if fewer < 2:
        return approximate(value, 0.0, 1.0, len(ranks))
    error = np.sqrt(above.var(ddof=1) / len(inside) + below.var(ddof=1) / len(outside))
    half = max(float(scipy.stats.t.ppf(0.975, fewer - 1) * error), 1 / fewer)
    return approximate(value, max(value - half, 0.0), min(value + half, 1.0), len(ranks))


def empirical_epsilon(
    mechanism: Callable[[Any], Any], data: Any, neighbour: Any, *, trials: int = 10_000, delta: float = 0.0
) -> float:
    """A lower bound on the epsilon of ``mechanism``, at 95%. One above the claim shows it broken; one below, nothing.

    It is called ``trials`` times on each of the two inputs, and gives a number or an array.
    """
    trials, delta = whole_number("trials", trials, 20, 10**7), number("delta", delta, 1, zero=True)
    one, other = (
        finite_array("the mechanism's output", [mechanism(own) for _ in range(trials)]).reshape(trials, -1)
        for own in (data, neighbour)
    )
    from sklearn.tree import DecisionTreeClassifier

    fitting = trials // 5  # These choose two scores, a linear one and a tree's, and the rest test them.
    spread = one[:fitting].var(axis=0) + other[:fitting].var(axis=0)
    direction = (one[:fitting] - other[:fitting]).mean(axis=0) / np.maximum(spread, 1e-12 * spread.max() + 1e-100)
    linear = (one[:, 0], other[:, 0]) if one.shape[1] == 1 else (one[fitting:] @ direction, other[fitting:] @ direction)
    tree = DecisionTreeClassifier(max_leaf_nodes=64, min_samples_leaf=10, random_state=0)
    tree.fit(np.vstack([one[:fitting], other[:fitting]]).clip(-1e30, 1e30), np.repeat([1, 0], fitting))
    inside, outside = (tree.predict_proba(own[fitting:].clip(-1e30, 1e30))[:, 1] for own in (one, other))
    return max(epsilon_from(*linear, delta, RISK / 2), epsilon_from(inside, outside, delta, RISK / 2))


def reconstruct(queries: Any, answers: Any) -> Array:
    """The secret bits that best explain counts over subsets (Dinur and Nissim, 2003). A query is a row of 0 and 1."""
    masks, counts = finite_array("queries", queries, 2), finite_array("answers", answers, 1)
    if len(masks) != len(counts) or masks.size > _MOST_ENTRIES:
        raise InputError(f"give one answer for each query, and queries with at most {_MOST_ENTRIES:,} entries in all")
    (asked, people), errors = masks.shape, scipy.sparse.eye_array(len(masks))
    solved = scipy.optimize.linprog(
        np.r_[np.zeros(people), np.ones(2 * asked)],
        A_eq=scipy.sparse.hstack([scipy.sparse.csr_array(masks), errors, -errors]),
        b_eq=counts.clip(-10 * people, 10 * people),
        bounds=[(0, 1)] * people + [(0, None)] * (2 * asked),
    )
    return (solved.x[:people] > 0.5).astype(np.int64)
