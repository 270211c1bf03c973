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

RISK = 0.05  #: The chance that a lower bound on epsilon is too high.
FEWEST = 10  #: A membership attack needs this many episodes on each side.
_MAX_QUERY_ENTRIES = 1_000_000
_THRESHOLDS = 12
_FLOAT32_LIMIT = 1e30  # scikit-learn's trees work in float32.


def epsilon_from(inside: Array, outside: Array, delta: float, risk: float = RISK) -> float:
    """Return a lower bound on epsilon, from an attacker's scores of independent runs.

    Privacy demands ``TPR <= e^epsilon FPR + delta`` of every test. The tests here are thresholds on the score, in both
    directions and for both data sets, and all of them share the risk.

    Args:
        inside: The scores of runs with some record.
        outside: The scores of runs without it.
        delta: The delta of the claim.
        risk: The chance that the bound is too high.
    """
    directions = [(inside, outside), (-inside, -outside), (outside, inside), (-outside, -inside)]
    bounds = [_threshold_bound(*direction, delta, risk, len(directions)) for direction in directions]
    return max(0.0, *bounds)


def _threshold_bound(positives: Array, negatives: Array, delta: float, risk: float, directions: int) -> float:
    """Return the greatest ``log((TPR - delta) / FPR)`` that tests of ``score > threshold`` prove.

    The thresholds are at fixed ranks among the negatives, for which exact binomial bounds hold.
    """
    ranks = np.geomspace(1, max(len(negatives) / 2, 1), _THRESHOLDS)
    false_positives = np.unique(np.round(ranks).astype(np.int64)) - 1
    thresholds = np.sort(negatives)[::-1][false_positives]
    true_positives = len(positives) - np.searchsorted(np.sort(positives), thresholds, side="right")

    tail = risk / (2 * directions * len(thresholds))
    lowest_tpr = betaincinv(np.maximum(true_positives, 1), len(positives) - true_positives + 1, tail)
    lowest_tpr = np.where(true_positives > 0, lowest_tpr, 0.0)
    highest_fpr = betaincinv(false_positives + 1, len(negatives) - false_positives, 1 - tail)
    return float(np.log(np.maximum(lowest_tpr - delta, 1e-300) / highest_fpr).max())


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
    """Return whether DeLong's test rejects an AUC of 0.5. That can raise a flag, and its failure clears nothing."""
    likely = likely_auc(inside, outside)
    assert likely.low is not None
    assert likely.high is not None
    return not likely.low <= 0.5 <= likely.high


def is_near_chance(auc: Estimate, tolerance: float) -> bool:
    """Return whether the AUC is certain to lie within the tolerance of 0.5."""
    if auc.certain_low is None or auc.certain_high is None:
        return False
    return 0.5 - tolerance <= auc.certain_low and auc.certain_high <= 0.5 + tolerance


def likely_auc(inside: Array, outside: Array) -> Estimate:
    """Return the AUC, ``P(inside > outside)`` with ties as halves, and an approximate interval by DeLong's variance.

    Where that variance is 0, the interval still allows for one episode.
    """
    ranks = scipy.stats.rankdata(np.r_[inside, outside])
    # A score's placement is the share of the other side's scores that lie below it.
    inside_placements = (ranks[: len(inside)] - scipy.stats.rankdata(inside)) / len(outside)
    outside_placements = (ranks[len(inside) :] - scipy.stats.rankdata(outside)) / len(inside)
    auc = float(inside_placements.mean())
    smaller_side = min(len(inside), len(outside))
    if smaller_side < 2:
        return approximate(auc, 0.0, 1.0, len(ranks))
    variance = inside_placements.var(ddof=1) / len(inside) + outside_placements.var(ddof=1) / len(outside)
    half_width = float(scipy.stats.t.ppf(0.975, smaller_side - 1) * np.sqrt(variance))
    half_width = max(half_width, 1 / smaller_side)
    return approximate(auc, max(auc - half_width, 0.0), min(auc + half_width, 1.0), len(ranks))


def empirical_epsilon(
    mechanism: Callable[[Any], Any], data: Any, neighbour: Any, *, trials: int = 10_000, delta: float = 0.0
) -> float:
    """Audit a mechanism, and return a lower bound on its epsilon at 95% confidence.

    A bound above the claimed epsilon shows that the mechanism is broken. One below it shows nothing.

    Args:
        mechanism: A function from a data set to a number or an array.
        data: One input.
        neighbour: An input that differs from it in one person.
        trials: How often the mechanism is called on each of the two.
        delta: The delta of the claim.
    """
    trials = whole_number("trials", trials, 20, 10**7)
    delta = number("delta", delta, 1, zero=True)

    def outputs_on(given: Any) -> Array:
        outputs = [mechanism(given) for _ in range(trials)]
        return finite_array("the mechanism's output", outputs).reshape(trials, -1)

    first = outputs_on(data)
    second = outputs_on(neighbour)
    training = trials // 5  # These trials choose two scores, and the rest test them.
    linear_bound = epsilon_from(*_linear_scores(first, second, training), delta, RISK / 2)
    tree_bound = epsilon_from(*_tree_scores(first, second, training), delta, RISK / 2)
    return max(linear_bound, tree_bound)


def _linear_scores(first: Array, second: Array, training: int) -> tuple[Array, Array]:
    """Score outputs of shape (trials, size) along the direction in which their first ``training`` rows differ."""
    if first.shape[1] == 1:  # There is no direction to learn, so every trial can test.
        return first[:, 0], second[:, 0]
    variances = first[:training].var(axis=0) + second[:training].var(axis=0)
    variances = np.maximum(variances, 1e-12 * variances.max() + 1e-100)
    direction = (first[:training] - second[:training]).mean(axis=0) / variances
    return first[training:] @ direction, second[training:] @ direction


def _tree_scores(first: Array, second: Array, training: int) -> tuple[Array, Array]:
    """Score outputs by a decision tree that learns from their first ``training`` rows to tell them apart."""
    from sklearn.tree import DecisionTreeClassifier

    first = first.clip(-_FLOAT32_LIMIT, _FLOAT32_LIMIT)
    second = second.clip(-_FLOAT32_LIMIT, _FLOAT32_LIMIT)
    tree = DecisionTreeClassifier(max_leaf_nodes=64, min_samples_leaf=10, random_state=0)
    tree.fit(np.vstack([first[:training], second[:training]]), np.repeat([1, 0], training))
    return tree.predict_proba(first[training:])[:, 1], tree.predict_proba(second[training:])[:, 1]


def reconstruct(queries: Any, answers: Any) -> Array:
    """Return the secret bits that best explain noisy counts over subsets of people (Dinur and Nissim, 2003).

    A linear programme finds the x in [0, 1] with the least ``sum |queries @ x - answers|``, and x is then rounded.

    Args:
        queries: 1 where a query counts a person and 0 elsewhere, of shape (queries, people).
        answers: The count that was released for each query.
    """
    masks = finite_array("queries", queries, 2)
    counts = finite_array("answers", answers, 1)
    if len(masks) != len(counts) or masks.size > _MAX_QUERY_ENTRIES:
        raise InputError(
            f"give one answer for each query, and queries with at most {_MAX_QUERY_ENTRIES:,} entries in all"
        )
    query_count, people = masks.shape
    identity = scipy.sparse.eye_array(query_count)
    # The variables are the bits, and then the positive and the negative part of each answer's error.
    result = scipy.optimize.linprog(
        np.r_[np.zeros(people), np.ones(2 * query_count)],
        A_eq=scipy.sparse.hstack([scipy.sparse.csr_array(masks), identity, -identity]),
        b_eq=counts.clip(-10 * people, 10 * people),
        bounds=[(0, 1)] * people + [(0, None)] * (2 * query_count),
    )
    return (result.x[:people] > 0.5).astype(np.int64)
