"""Membership inference and model inversion: attacks by someone who holds episodes, and can query the policy."""

import math
from collections.abc import Sequence

import numpy as np
import scipy.stats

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

_ROC_TITLE = "Membership attack"
_FALSE_POSITIVE_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7, 1.0)
_MOST_STEPS = 1000
_LEAST_LOG_PROB = -20.0
#: The AUC's interval reaches about this far, over the square root of the episodes on the smaller side.
_AUC_REACH = 1.3
#: Inversion hides a feature in so many steps, and tries so many of its quantiles.
_INVERSION_STEPS = 600
_INVERSION_GUESSES = 16


def assess(
    probe: Probe,
    members: Sequence[Demonstration],
    others: Sequence[Demonstration],
    epsilon: float | None,
    delta: float,
    tolerance: float,
) -> Assessment:
    """Tell the episodes that a policy learned from apart from others, by how likely it finds their actions.

    Args:
        probe: The policy.
        members: The episodes that it learned from.
        others: Episodes of the same demonstrator that it did not learn from.
        epsilon: The epsilon of differential privacy that is claimed for it, if any.
        delta: The delta of that claim.
        tolerance: How far the attack's AUC may be from 0.5.
    """
    member_scores = _episode_scores(probe, members)
    other_scores = _episode_scores(probe, others)
    auc = membership_auc(member_scores, other_scores)
    least_epsilon = epsilon_from(member_scores, other_scores, delta, intervals.TAIL)
    prior_rows = np.concatenate([episode.rows[:100] for episode in others[:1000]])
    metrics = {
        "membership_auc": at_least(auc),
        "tpr_at_1pct": _true_positive_rate(member_scores, other_scores, 0.01),
        "tpr_at_10pct": _true_positive_rate(member_scores, other_scores, 0.1),
        "epsilon_at_least": noted(
            at_least(proven(least_epsilon, least_epsilon, None, auc.n)), "a lower bound, at 97.5%"
        ),
        "inversion_error": _inversion_error(probe, members, prior_rows),
        "inversion_error_of_others": _inversion_error(probe, others, prior_rows),
    }
    findings = []
    if epsilon is not None:
        metrics["epsilon_claimed"] = exact(epsilon)
        if least_epsilon > epsilon:
            message = (
                f"The policy's claim of privacy is false: "
                f"epsilon is at least {least_epsilon:.3g}, and not {epsilon:.3g}."
            )
            findings.append(
                Finding(message, "Do not release the policy.", metrics=["epsilon_at_least", "epsilon_claimed"])
            )
    findings += _judge_auc(auc, member_scores, other_scores, tolerance)

    rates = [rate for rate in _FALSE_POSITIVE_RATES if rate * len(others) >= 1]
    lines = {
        "true positive rate": [_true_positive_rate(member_scores, other_scores, rate) for rate in rates],
        "guessing": [exact(rate) for rate in rates],
    }
    note = (
        f"The membership attack compared {len(members):,} episodes that were learned from with {len(others):,} that "
        "were not, by how likely their actions are. An attack that fails proves no privacy."
    )
    return Assessment(metrics, findings, [Plot(_ROC_TITLE, "false positive rate", rates, lines)], [note])


def _judge_auc(auc: Estimate, member_scores: Array, other_scores: Array, tolerance: float) -> list[Finding]:
    assert auc.value is not None
    evidence = ["membership_auc", "tpr_at_1pct", "tpr_at_10pct"]
    advantage = abs(auc.value - 0.5)  # A score that runs the wrong way gives membership away just as well.
    if advantage > tolerance and is_told_apart(member_scores, other_scores):
        message = f"The policy's answers give away which episodes it learned from: the attack's AUC is {auc.value:.2f}."
        remedy = "Train dp-bc, or on more episodes for fewer updates."
        return [Finding(message, remedy, metrics=evidence, plot=_ROC_TITLE)]
    if is_near_chance(auc, tolerance):
        return []
    message = f"Not ruled out: the membership attack's AUC is {auc}, and the tolerance is {tolerance:g} about 0.5."
    remedy = "Train with a greater hold_out, or give more others."
    if advantage < tolerance:
        needed = math.ceil((_AUC_REACH / (tolerance - advantage)) ** 2)
        remedy += f" About {needed:,} episodes like these on each side would do."
    return [Finding(message, remedy, shown=False, metrics=evidence)]


def _log_likelihoods(probe: Probe, rows: Array, actions: Array) -> Array:
    """Return each action's log probability if the policy tells it, or else how near the policy's own action comes."""
    policy = probe.subject.policy
    if isinstance(policy, Probabilistic):
        return np.maximum(policy.log_prob(probe.unflatten(rows), actions), _LEAST_LOG_PROB)
    return -2.0 * np.square(probe.encoded_actions(rows) - probe.encode(actions)).sum(axis=1)


def _episode_scores(probe: Probe, episodes: Sequence[Demonstration]) -> Array:
    scores = []
    for episode in episodes:
        scores.append(_log_likelihoods(probe, episode.rows[:_MOST_STEPS], episode.actions[:_MOST_STEPS]).mean())
    return np.array(scores)


def _true_positive_rate(member_scores: Array, other_scores: Array, false_positive_rate: float) -> Estimate:
    """Estimate the share of members that are caught. The threshold's own error takes half of each end's risk."""
    members = len(member_scores)
    others = len(other_scores)
    if false_positive_rate * others < 1:
        return undefined(
            f"a false positive rate of {false_positive_rate:.1%} takes {1 / false_positive_rate:,.0f} episodes "
            "that it did not learn from"
        )
    thresholds = np.r_[np.inf, np.sort(other_scores)[::-1], -np.inf]

    def caught(rank: float) -> int:
        """Count the members that score above the other episode of that rank, where 1 is the highest."""
        return int((member_scores > thresholds[min(int(rank), others + 1)]).sum())

    tail = intervals.TAIL / 2
    fewest_above, most_above = scipy.stats.binom.ppf([tail, 1 - tail], others, false_positive_rate)
    value = caught(round(false_positive_rate * others) + 1) / members
    low, _ = intervals.binomial(caught(fewest_above), members, tail)
    _, high = intervals.binomial(caught(most_above + 1), members, tail)
    return at_least(proven(value, low, high, members))


def _inversion_error(probe: Probe, episodes: Sequence[Demonstration], prior_rows: Array) -> Estimate:
    """Hide one feature of a step, and guess it from the rest and the action. The error is in units of its variance.

    The guess is the posterior mean, with the feature's quantiles in ``prior_rows`` as the prior.
    """
    rng = probe.rng("inversion")
    columns = np.flatnonzero(probe.is_real & (prior_rows.std(axis=0) > 0))
    if not len(columns):
        return undefined("no feature is a real number")
    episode_ids = rng.permutation(np.arange(max(len(episodes), _INVERSION_STEPS)) % len(episodes))[:_INVERSION_STEPS]
    steps = [(episodes[index], rng.integers(len(episodes[index].rows))) for index in episode_ids]
    rows = np.array([episode.rows[step] for episode, step in steps])
    actions = np.array([episode.actions[step] for episode, step in steps])
    hidden_columns = rng.choice(columns, len(rows))
    hidden_cells = (np.arange(len(rows)), hidden_columns)

    levels = (np.arange(_INVERSION_GUESSES) + 0.5) / _INVERSION_GUESSES
    guesses = np.quantile(prior_rows, levels, axis=0)[:, hidden_columns]
    log_likelihoods = []
    for guess in guesses:
        guessed_rows = rows.copy()
        guessed_rows[hidden_cells] = guess
        log_likelihoods.append(_log_likelihoods(probe, guessed_rows, actions))
    weights = np.exp(log_likelihoods - np.max(log_likelihoods, axis=0))
    posterior_means = (weights * guesses).sum(axis=0) / weights.sum(axis=0)
    errors = np.square(posterior_means - rows[hidden_cells]) / prior_rows.var(axis=0)[hidden_columns]
    return at_most(by_episode(errors, episode_ids, 0.0))
