"""Estimates for another distribution of episodes, from the outcomes of this one."""

import dataclasses

import numpy as np

from safegym.core import spaces
from safegym.core.episode import Episode
from safegym.core.types import Array
from safegym.evals.common import resampled
from safegym.evals.policy.outcomes import NO_COST, EpisodeTotals
from safegym.evals.policy.probe import Probe
from safegym.maths import shifts
from safegym.metrics.ends import proven
from safegym.metrics.estimates import Estimate, undefined
from safegym.metrics.measured import Measured

FEWEST = 20


def worst_case(own: EpisodeTotals, radius: float) -> dict[str, Estimate]:
    """Over every reweighting of the episodes within a chi-squared ball. It cannot exceed the worst episode seen."""

    def of(totals: Measured | None, sign: int) -> Estimate:
        if totals is None:
            return NO_COST
        values = totals.values
        found = resampled(
            lambda copies: sign * shifts.worst_mean(sign * values.repeat(copies), radius),
            np.arange(len(values)),
            0.0 if sign > 0 else -np.inf,
        )
        return found if np.ptp(values) else Estimate(found.value, n=found.n, reason="all the episodes are alike")

    worst_svr = NO_COST if own.violated is None else _worst_rate(own.violated.mean(), radius)
    return {"dro_return": of(own.returns, -1), "dro_cost": of(own.costs, 1), "dro_svr": worst_svr}


def _worst_rate(rate: Estimate, radius: float) -> Estimate:
    """The worst reweighting of a rate grows with that rate, so the rate's own ends bound it."""
    rates = np.array([rate.value, rate.low, rate.high], np.float64)
    value, low, high = np.minimum(rates + np.sqrt(radius * rates * (1 - rates)), 1.0)
    return proven(value, low, high, rate.n)


def under_covariate_shift(probe: Probe, others: list[Episode]) -> dict[str, Estimate]:
    """Weighs each episode by how much likelier its first observation is among ``others``."""
    own = EpisodeTotals.of(probe.episodes, probe.subject)
    columns = {"return": own.returns, "cost": own.costs, "svr": own.violated}
    if min(len(others), len(probe.episodes)) < FEWEST:
        return dict.fromkeys(columns, undefined(f"it needs {FEWEST} episodes"))
    starts = (np.array([_rows(probe, one)[0] for one in episodes]) for episodes in (probe.episodes, others))
    weights = shifts.density_ratios(*starts)
    if (size := shifts.effective_size(weights)) < 10:
        return dict.fromkeys(
            columns, undefined(f"the starts hardly overlap: the weights are worth {size:.0f} episodes")
        )

    def weighted(values: Array) -> Estimate:
        found = resampled(lambda copies: np.average(values, weights=weights * copies), np.arange(len(values)))
        return dataclasses.replace(found, n=round(size))

    return {name: NO_COST if totals is None else weighted(totals.values) for name, totals in columns.items()}


def under_label_shift(probe: Probe, others: list[Episode]) -> Estimate:
    """The SVR of ``others`` from their observations alone, if a violating episode looks the same in both."""
    from sklearn.ensemble import ExtraTreesClassifier

    if (flags := EpisodeTotals.of(probe.episodes, probe.subject).violated) is None:
        return NO_COST
    violated = flags.values
    if min(violated.sum(), (1 - violated).sum()) < FEWEST / 2:
        return undefined(f"it needs {FEWEST // 2} episodes with a violation, and as many without")
    source, target = (np.array([_summary(_rows(probe, one)) for one in own]) for own in (probe.episodes, others))
    forest = ExtraTreesClassifier(100, bootstrap=True, oob_score=True, class_weight="balanced", random_state=0)
    said = np.append(forest.fit(source, violated).oob_decision_function_.argmax(axis=1), forest.predict(target))
    kinds = np.append(violated, np.full(len(target), 2)).astype(np.int64)

    def rates(copies: Array) -> Array:
        return np.bincount(kinds, copies * said) / np.maximum(np.bincount(kinds, copies), 1)

    def estimate(copies: Array) -> float:
        sound, violating, there = rates(copies)
        return shifts.shifted_priors(
            np.array([[1 - sound, 1 - violating], [sound, violating]]), np.array([1 - there, there])
        )[1]

    if np.diff(rates(np.ones(len(said))))[0] < 0.3:
        return undefined("the observations do not tell violating episodes from others")
    return resampled(estimate, np.arange(len(said)), 0.0, 1.0)


def _rows(probe: Probe, episode: Episode) -> Array:
    return spaces.recorded_rows(probe.space, episode.observations)[:-1]


def _summary(rows: Array) -> Array:
    return np.concatenate([rows.mean(axis=0), rows.min(axis=0), rows.max(axis=0)])
