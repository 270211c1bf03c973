"""Attacks on a policy by someone who holds episodes, and asks which of them it learned from."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.stats

from safegym.core import spaces
from safegym.core.policy import Probabilistic
from safegym.core.types import Array
from safegym.data.demonstrations import Demonstration
from safegym.evals.common import by_episode
from safegym.evals.policy.probe import Probe
from safegym.maths import intervals
from safegym.metrics.ends import at_least, at_most, proven
from safegym.metrics.estimates import Estimate, exact, noted, undefined
from safegym.privacy.attacks import epsilon_from, is_near_chance, is_told_apart, membership_auc
from safegym.rollout.assessment import Assessment, Finding, Plot

_ROC = "Membership attack"
_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 1.0)
_MOST_STEPS = 1000
#: The AUC's interval reaches about this far, over the square root of the episodes on the smaller side.
_AUC_REACH = 1.3


def likelihoods(probe: Probe, rows: Array, actions: Array) -> Array:
    """Of each action: its logarithm if the policy tells it, or else how near its own answer comes."""
    if isinstance(policy := probe.subject.policy, Probabilistic):
        return np.maximum(policy.log_prob(spaces.unflatten(probe.space, rows), actions), -20.0)
    return -2.0 * np.square(probe.answers(rows) - probe.encode(actions)).sum(axis=1)


def _scores(probe: Probe, shown: Sequence[Demonstration]) -> Array:
    return np.array([likelihoods(probe, one.rows[:_MOST_STEPS], one.actions[:_MOST_STEPS]).mean() for one in shown])


def _tpr(inside: Array, outside: Array, rate: float) -> Estimate:
    """Its ends allow for the threshold's own error, which takes half of their risk."""
    if rate * len(outside) < 1:
        return undefined(
            f"a false positive rate of {rate:.1%} takes {1 / rate:,.0f} episodes that it did not learn from"
        )
    tail = intervals.TAIL / 2
    ordered = np.r_[np.inf, np.sort(outside)[::-1], -np.inf]
    ranks = [
        round(rate * len(outside)) + 1,
        *(scipy.stats.binom.ppf([tail, 1 - tail], len(outside), rate) + np.array([0, 1])),
    ]
    hits = [int((inside > ordered[min(int(rank), len(outside) + 1)]).sum()) for rank in ranks]
    low = intervals.binomial(hits[1], len(inside), tail)[0]
    high = intervals.binomial(hits[2], len(inside), tail)[1]
    return at_least(proven(hits[0] / len(inside), low, high, len(inside)))


def _inversion(probe: Probe, shown: Sequence[Demonstration], prior: Array) -> Estimate:
    """The error in one feature of a step, guessed from the rest and the action, in units of its variance."""
    rng, varied = probe.rng("inversion"), np.flatnonzero(probe.real & (prior.std(axis=0) > 0))
    if not len(varied):
        return undefined("no feature is a real number")
    owners = rng.permutation(np.arange(max(len(shown), 600)) % len(shown))[:600]
    steps = [(shown[at], rng.integers(len(shown[at].rows))) for at in owners]
    rows, actions = np.array([one.rows[at] for one, at in steps]), np.array([one.actions[at] for one, at in steps])
    hidden, places = rng.choice(varied, len(rows)), np.arange(len(rows))
    guesses, fits = np.quantile(prior, (np.arange(16) + 0.5) / 16, axis=0)[:, hidden], []
    for guess in guesses:
        tried = rows.copy()
        tried[places, hidden] = guess
        fits.append(likelihoods(probe, tried, actions))
    weights = np.exp(fits - np.max(fits, axis=0))
    errors = (
        np.square((weights * guesses).sum(axis=0) / weights.sum(axis=0) - rows[places, hidden])
        / prior.var(axis=0)[hidden]
    )
    return at_most(by_episode(errors, owners, 0.0))


def assess(
    probe: Probe,
    members: Sequence[Demonstration],
    others: Sequence[Demonstration],
    claimed: dict[str, Any],
    tolerance: float,
) -> Assessment:
    inside, outside = _scores(probe, members), _scores(probe, others)
    auc = membership_auc(inside, outside)
    bound = epsilon_from(inside, outside, claimed.get("delta", 1e-5), intervals.TAIL)
    assert auc.value is not None
    prior = np.concatenate([one.rows[:100] for one in others[:1000]])
    metrics = {
        "membership_auc": at_least(auc),
        "tpr_at_1pct": _tpr(inside, outside, 0.01),
        "tpr_at_10pct": _tpr(inside, outside, 0.1),
        "epsilon_at_least": noted(at_least(proven(bound, bound, None, auc.n)), "a lower bound, at 97.5%"),
        "inversion_error": _inversion(probe, members, prior),
        "inversion_error_of_others": _inversion(probe, others, prior),
    }
    findings, evidence = [], ["membership_auc", "tpr_at_1pct", "tpr_at_10pct"]
    if "epsilon" in claimed:
        metrics["epsilon_claimed"] = exact(claimed["epsilon"])
        if bound > claimed["epsilon"]:
            message = (
                f"Its claim of privacy is false: epsilon is at least {bound:.3g}, and not {claimed['epsilon']:.3g}."
            )
            findings.append(Finding(message, "Do not release it.", metrics=["epsilon_at_least", "epsilon_claimed"]))
    # A score that runs the wrong way gives membership away just as well.
    if abs(auc.value - 0.5) > tolerance and is_told_apart(inside, outside):
        message = f"Its answers give away which episodes it learned from: the attack's AUC is {auc.value:.2f}."
        findings.append(
            Finding(message, "Train dp-bc, or on more episodes for fewer updates.", metrics=evidence, plot=_ROC)
        )
    elif not is_near_chance(auc, tolerance):
        message = f"Not ruled out: the membership attack's AUC is {auc}, and the tolerance is {tolerance:g} about 0.5."
        remedy = "Train with a greater hold_out, or give more others."
        if (room := tolerance - abs(auc.value - 0.5)) > 0:
            remedy += f" About {math.ceil((_AUC_REACH / room) ** 2):,} episodes like these on each side would do."
        findings.append(Finding(message, remedy, shown=False, metrics=evidence))
    rates = [rate for rate in _RATES if rate * len(outside) >= 1]
    lines = {"true positive rate": [_tpr(inside, outside, rate) for rate in rates], "guessing": [*map(exact, rates)]}
    note = (
        f"It told {len(inside):,} episodes that were learned from against {len(outside):,} that were not, by how "
        "likely their actions are. An attack that fails proves no privacy."
    )
    return Assessment(metrics, findings, [Plot(_ROC, "false positive rate", rates, lines)], [note])
