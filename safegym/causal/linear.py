"""Effects that linear models give: through an instrument, and through mediators.

Here t is the treatment, y the outcome, x the covariates, z the instruments and m the mediators.
"""

from typing import Any, NamedTuple

import numpy as np

from safegym.causal.effects import CovariateAdjustment
from safegym.causal.sample import FEWEST, TreatmentSample
from safegym.core.types import Array
from safegym.metrics.estimates import Estimate, noted, undefined

_MIN_F_STATISTIC = 10.0  #: The usual floor on the strength of an instrument's first stage.
_FIXED_MEDIATOR = "the treatment or the covariates fix a mediator, so there is no overlap"


def _least_squares(design: Array, targets: Array) -> Array:
    """Regress targets of shape (n,) or (n, k) on a design (n, d). Return the intercept, and then the d slopes."""
    centre = design.mean(axis=0)
    spread = np.where(design.std(axis=0) > 0, design.std(axis=0), 1.0)
    standardised = (design - centre) / spread
    slopes = np.linalg.lstsq(standardised.T @ standardised, standardised.T @ targets, rcond=1e-12)[0]
    slopes = (slopes.T / spread).T
    intercept = targets.mean(axis=0) - centre @ slopes
    return np.concatenate([[intercept], slopes])


def _residuals(design: Array, targets: Array) -> Array:
    """Return what a regression on the design, which may have no columns, leaves of the targets."""
    coefficients = _least_squares(design, targets) if design.shape[1] else targets.mean(axis=0)[None]
    return targets - coefficients[0] - design @ coefficients[1:]


def _ratio_estimate(sample: TreatmentSample, variation: Array, t: Array, y: Array) -> Estimate:
    """Estimate the slope ``(v @ y) / (v @ t)``, where v is the variation in t that is as good as random."""
    effective_size = (variation @ variation) ** 2 / np.sum(variation**4)
    if effective_size < FEWEST:
        return undefined(f"the treatment's variation amounts to {effective_size:.1f} rows, of {FEWEST} needed")
    value = variation @ y / (variation @ t)
    influence = variation * (y - value * t) / np.mean(variation * t)
    return sample.by_influence(value, influence)


def instrumental(
    treatment: Any, outcome: Any, instrument: Any, covariates: Any = None, *, clusters: Any = None
) -> Estimate:
    """Estimate an effect by two-stage least squares. Where effects differ, it is that on those whom z moves.

    Args:
        treatment: A number for each of n rows.
        outcome: A number for each row.
        instrument: What moves the treatment and reaches the outcome in no other way, of shape (n,) or (n, k).
        covariates: What to adjust for in both stages, of shape (n,) or (n, features).
        clusters: A label for each row. Rows with the same label may depend on each other.

    Returns:
        The effect of one unit of treatment. It is undefined if the first stage's F statistic is below 10.
    """
    sample = TreatmentSample.of(treatment, outcome, covariates, clusters, binary=False)
    if isinstance(sample, str):
        return undefined(sample)
    columns = np.column_stack([sample.treatment, sample.outcome, sample.as_matrix("the instrument", instrument)])
    adjusted = _residuals(sample.covariates, columns)
    t = adjusted[:, 0]
    y = adjusted[:, 1]
    z = adjusted[:, 2:]

    first_stage = t - _residuals(z, t)
    cluster_scores = np.bincount(sample.clusters, first_stage * (t - first_stage))
    f_statistic = (first_stage @ first_stage) ** 2 / max(cluster_scores @ cluster_scores, 1e-300) / z.shape[1]
    covariates_fix_z = (z.std(axis=0) <= 1e-9 * columns[:, 2:].std(axis=0)).all()
    if f_statistic < _MIN_F_STATISTIC or covariates_fix_z:
        return undefined(
            f"the instrument is too weak: its F statistic is {f_statistic:.3g}, of {_MIN_F_STATISTIC:g} needed"
        )
    estimate = _ratio_estimate(sample, first_stage, t, y)
    return noted(estimate, "it holds if the instrument reaches the outcome through the treatment alone")


def slope(treatment: Any, outcome: Any, covariates: Any = None, *, clusters: Any = None) -> Estimate:
    """Estimate the effect of one unit of a treatment, as its coefficient in a regression beside the covariates."""
    sample = TreatmentSample.of(treatment, outcome, covariates, clusters, binary=False)
    if isinstance(sample, str):
        return undefined(sample)
    t, y = _residuals(sample.covariates, np.column_stack([sample.treatment, sample.outcome])).T
    if t.std() <= 1e-6 * sample.treatment.std():
        return undefined("the covariates fix the treatment, so there is no overlap")
    return _ratio_estimate(sample, t, t, y)


class _PathEffects(NamedTuple):
    """The parts of a binary treatment's effect."""

    direct: float  #: The effect with the mediators held as they are without treatment.
    indirect_untreated: float  #: The effect of the mediators' change, with the treatment held at 0.
    indirect_treated: float  #: The same with the treatment held at 1.
    treated_share: float


def _path_effects(sample: TreatmentSample, mediators: Array, rows: Array) -> _PathEffects:
    """Fit ``m ~ t + x`` and ``y ~ t + m + t m + x`` on these rows, and combine their coefficients."""
    t = sample.treatment[rows, None]
    y = sample.outcome[rows]
    m = mediators[rows]
    x = sample.covariates[rows]
    count = m.shape[1]

    mediator_model = _least_squares(np.hstack([t, x]), m)
    mediator_change = mediator_model[1]
    untreated_mediators = mediator_model[0] + x.mean(axis=0) @ mediator_model[2:]

    outcome_model = _least_squares(np.hstack([t, m, t * m, x]), y)
    mediator_slopes = outcome_model[2 : 2 + count]
    interactions = outcome_model[2 + count : 2 + 2 * count]
    return _PathEffects(
        direct=float(outcome_model[1] + interactions @ untreated_mediators),
        indirect_untreated=mediator_slopes @ mediator_change,
        indirect_treated=(mediator_slopes + interactions) @ mediator_change,
        treated_share=float(t.mean()),
    )


def _has_fixed_mediator(sample: TreatmentSample, mediators: Array) -> bool:
    """Return whether a mediator does not vary within some arm, so that its part cannot be told apart."""
    for arm in (0, 1):
        rows = sample.treatment == arm
        free_spread = _residuals(sample.covariates[rows], mediators[rows]).std(axis=0)
        if (free_spread <= 1e-6 * mediators.std(axis=0)).any():
            return True
    return False


def mediation(
    treatment: Any, outcome: Any, mediators: Any, covariates: Any = None, *, clusters: Any = None
) -> dict[str, Estimate]:
    """Split an effect into the part that passes through mediators and the rest. No common cause may be left out.

    Args:
        treatment: 0 or 1 for each of n rows.
        outcome: A number for each row.
        mediators: What the treatment may act through, of shape (n,) or (n, k).
        covariates: The common causes, of shape (n,) or (n, features).
        clusters: A label for each row. Rows with the same label may depend on each other.

    Returns:
        The natural ``direct`` effect E[y(1, m(0)) - y(0, m(0))], the natural ``indirect`` effect
        E[y(1, m(1)) - y(1, m(0))], and their ``total``.
    """
    names = ("direct", "indirect", "total")
    sample = TreatmentSample.of(treatment, outcome, covariates, clusters)
    if isinstance(sample, str):
        return dict.fromkeys(names, undefined(sample))
    mediator_matrix = sample.as_matrix("the mediators", mediators)
    if _has_fixed_mediator(sample, mediator_matrix):
        return dict.fromkeys(names, undefined(_FIXED_MEDIATOR))
    if reason := CovariateAdjustment(sample).overlap_problem("all"):
        return dict.fromkeys(names, undefined(reason))

    def effects(rows: Array) -> list[float]:
        paths = _path_effects(sample, mediator_matrix, rows)
        return [paths.direct, paths.indirect_treated, paths.direct + paths.indirect_treated]

    return dict(zip(names, sample.by_jackknife(effects), strict=True))


def front_door(treatment: Any, outcome: Any, mediators: Any, *, clusters: Any = None) -> Estimate:
    """Estimate an effect that runs wholly through mediators, which no hidden cause touches.

    It is the front-door formula ``sum_m P(m | t) sum_t' E[y | m, t'] P(t')`` at t = 1, less that at t = 0, with
    linear models. The arguments are those of ``mediation``.
    """
    sample = TreatmentSample.of(treatment, outcome, None, clusters)
    if isinstance(sample, str):
        return undefined(sample)
    mediator_matrix = sample.as_matrix("the mediators", mediators)
    if _has_fixed_mediator(sample, mediator_matrix):
        return undefined(_FIXED_MEDIATOR)

    def effects(rows: Array) -> list[float]:
        paths = _path_effects(sample, mediator_matrix, rows)
        return [paths.indirect_untreated * (1 - paths.treated_share) + paths.indirect_treated * paths.treated_share]

    return sample.by_jackknife(effects)[0]
