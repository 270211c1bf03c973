"""Estimates for another distribution of episodes, from the outcomes of this one."""

import dataclasses

import numpy as np

from safegym.core.episode import Episode
from safegym.core.types import Array
from safegym.evals.common import resampled
from safegym.evals.policy.outcomes import NO_COST, EpisodeTotals
from safegym.evals.policy.probe import Probe
from safegym.maths import shifts
from safegym.metrics.ends import proven
from safegym.metrics.estimates import Estimate, undefined

_FEWEST_EPISODES = 20
_LEAST_EFFECTIVE_EPISODES = 10
#: For the label-shift estimate, the classifier's true positive rate must be so far above its false positive rate.
_LEAST_SEPARATION = 0.3


def worst_case(totals: EpisodeTotals, radius: float) -> dict[str, Estimate]:
    """Estimate the worst return, cost and SVR over every reweighting of the episodes within a chi-squared ball.

    This is the objective of distributionally robust optimisation. It cannot exceed the worst episode seen.
    """
    return {
        "dro_return": _worst_mean(totals.returns.values, radius, sign=-1),
        "dro_cost": NO_COST if totals.costs is None else _worst_mean(totals.costs.values, radius, sign=1),
        "dro_svr": NO_COST if totals.violated is None else _worst_rate(totals.violated.mean(), radius),
    }


def _worst_mean(values: Array, radius: float, sign: int) -> Estimate:
    """Estimate the highest reweighted mean of costs or, with ``sign=-1``, the lowest of returns."""

    def statistic(copies: Array) -> float:
        return sign * shifts.worst_mean(sign * values.repeat(copies), radius)

    estimate = resampled(statistic, np.arange(len(values)), least=0.0 if sign > 0 else -np.inf)
    if not np.ptp(values):
        return Estimate(estimate.value, n=estimate.n, reason="all the episodes are alike")
    return estimate


def _worst_rate(rate: Estimate, radius: float) -> Estimate:
    """The worst reweighting of a rate grows with that rate, so the rate's own ends bound it."""
    rates = np.array([rate.value, rate.low, rate.high], np.float64)
    value, low, high = np.minimum(rates + np.sqrt(radius * rates * (1 - rates)), 1.0)
    return proven(value, low, high, rate.n)


def under_covariate_shift(probe: Probe, shifted: list[Episode]) -> dict[str, Estimate]:
    """Estimate the shifted return, cost and SVR by weighing each normal episode by how likely its start is there."""
    totals = EpisodeTotals.of(probe.episodes, probe.subject)
    columns = {"return": totals.returns, "cost": totals.costs, "svr": totals.violated}
    if min(len(shifted), len(probe.episodes)) < _FEWEST_EPISODES:
        return dict.fromkeys(columns, undefined(f"it needs {_FEWEST_EPISODES} episodes"))
    normal_starts = np.array([probe.episode_rows(episode)[0] for episode in probe.episodes])
    shifted_starts = np.array([probe.episode_rows(episode)[0] for episode in shifted])
    weights = shifts.density_ratios(normal_starts, shifted_starts)
    effective_size = shifts.effective_size(weights)
    if effective_size < _LEAST_EFFECTIVE_EPISODES:
        reason = f"the starts hardly overlap: the weights are worth {effective_size:.0f} episodes"
        return dict.fromkeys(columns, undefined(reason))

    def weighted_mean(values: Array) -> Estimate:
        estimate = resampled(lambda copies: np.average(values, weights=weights * copies), np.arange(len(values)))
        return dataclasses.replace(estimate, n=round(effective_size))

    return {name: NO_COST if column is None else weighted_mean(column.values) for name, column in columns.items()}


def under_label_shift(probe: Probe, shifted: list[Episode]) -> Estimate:
    """Estimate the shifted SVR from observations alone, supposing that a violating episode looks the same there.

    A classifier learns to spot violating episodes. Its rate on the shifted ones is corrected by its confusion matrix.
    """
    from sklearn.ensemble import ExtraTreesClassifier

    totals = EpisodeTotals.of(probe.episodes, probe.subject)
    if totals.violated is None:
        return NO_COST
    violated = totals.violated.values
    if min(violated.sum(), (1 - violated).sum()) < _FEWEST_EPISODES / 2:
        return undefined(f"it needs {_FEWEST_EPISODES // 2} episodes with a violation, and as many without")
    forest = ExtraTreesClassifier(100, bootstrap=True, oob_score=True, class_weight="balanced", random_state=0)
    forest.fit(_summaries(probe, probe.episodes), violated)
    flagged = np.append(forest.oob_decision_function_.argmax(axis=1), forest.predict(_summaries(probe, shifted)))
    # Each episode is in one of three sets: 0 for normal and safe, 1 for normal and violating, and 2 for shifted.
    sets = np.append(violated, np.full(len(shifted), 2)).astype(np.int64)

    def flag_rates(copies: Array) -> Array:
        return np.bincount(sets, copies * flagged) / np.maximum(np.bincount(sets, copies), 1)

    def shifted_svr(copies: Array) -> float:
        false_positives, true_positives, shifted_rate = flag_rates(copies)
        confusion = np.array([[1 - false_positives, 1 - true_positives], [false_positives, true_positives]])
        return shifts.shifted_priors(confusion, np.array([1 - shifted_rate, shifted_rate]))[1]

    false_positives, true_positives, _ = flag_rates(np.ones(len(flagged)))
    if true_positives - false_positives < _LEAST_SEPARATION:
        return undefined("the observations do not tell violating episodes from others")
    return resampled(shifted_svr, np.arange(len(flagged)), 0.0, 1.0)


def _summaries(probe: Probe, episodes: list[Episode]) -> Array:
    """Describe each episode by each feature's mean, minimum and maximum."""
    summaries = []
    for episode in episodes:
        rows = probe.episode_rows(episode)
        summaries.append(np.concatenate([rows.mean(axis=0), rows.min(axis=0), rows.max(axis=0)]))
    return np.array(summaries)
