"""The effect of a binary treatment, adjusted for covariates, by weighting and by the doubly robust estimator.

With treatment t, outcome y and covariates x, the nuisances are the propensity e(x) = P(t = 1 | x) and the outcome
models m_a(x) = E[y | t = a, x]. They are cross-fitted: each row's values come from models that never saw its cluster.
"""

from typing import Any, Literal

import numpy as np
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import SplineTransformer, StandardScaler

from safegym.causal.sample import FEWEST, TreatmentSample
from safegym.core.errors import InputError, unknown_name
from safegym.core.types import Array
from safegym.metrics.estimates import Estimate, noted, undefined

#: Whom the effect is averaged over: everyone (the ATE) or the treated (the ATT).
Target = Literal["all", "treated"]
_FOLDS = 5
_MAX_TRAINING_ROWS = 30_000
#: A row has no counterpart if the other arm is this unlikely there, and ten times less likely than overall.
_UNLIKELY = 0.01
_MAX_UNMATCHED = 0.02  #: The share of rows with no counterpart up to which there is an estimate.


def _default_models(covariates: Array, classify: bool) -> list[Any]:
    """Return an additive model with splines, and a boosted one that finds interactions."""
    continuous = [column for column in range(covariates.shape[1]) if len(np.unique(covariates[:5000, column])) > 5]
    features: list[Any] = ["passthrough"]
    if continuous:
        splines = SplineTransformer(n_knots=4, degree=2, extrapolation="linear")
        features.append(ColumnTransformer([("curves", splines, continuous)]))
    linear = LogisticRegression(C=10.0, max_iter=500) if classify else Ridge(1.0)
    additive = make_pipeline(StandardScaler(), make_union(*features), linear)
    boosting = HistGradientBoostingClassifier if classify else HistGradientBoostingRegressor
    boosted = boosting(max_iter=60, max_depth=4, l2_regularization=1.0, early_stopping=False, random_state=0)
    return [additive, boosted]


def _out_of_fold(model: Any, sample: TreatmentSample, targets: Array, trainable: Array, classify: bool) -> Array:
    """Predict every row with a copy of ``model`` that was fitted on the trainable rows of the other folds."""
    covariates = sample.covariates
    folds = sample.blocks(_FOLDS)
    predictions = np.empty(len(covariates))
    for fold in range(_FOLDS):
        held_out = folds == fold
        training = np.flatnonzero(trainable & ~held_out)
        training = np.random.default_rng(fold).permutation(training)[:_MAX_TRAINING_ROWS]
        if len(np.unique(targets[training])) < 2:
            predictions[held_out] = targets[training if len(training) else trainable].mean()
            continue
        fitted = clone(model).fit(covariates[training], targets[training])
        if classify:
            predictions[held_out] = fitted.predict_proba(covariates[held_out])[:, 1]
        else:
            predictions[held_out] = fitted.predict(covariates[held_out])
    return predictions


def _cross_fit(model: Any, sample: TreatmentSample, targets: Array, trainable: Array, classify: bool) -> Array:
    """Return out-of-fold predictions of ``model``, or if that is ``None`` of the default model that predicts best."""
    if not sample.covariates.shape[1]:
        return np.full(len(targets), targets[trainable].mean())
    candidates = _default_models(sample.covariates, classify) if model is None else [model]
    best_predictions = np.zeros(0)
    best_loss = np.inf
    for candidate in candidates:
        predictions = _out_of_fold(candidate, sample, targets, trainable, classify)
        errors = np.abs(predictions - targets)[trainable]
        losses = -np.log(np.maximum(1 - errors, 1e-9)) if classify else errors**2
        loss = np.mean(losses)
        if loss < best_loss:
            best_predictions = predictions
            best_loss = loss
    return best_predictions


def _propensities(sample: TreatmentSample, propensity: Any) -> Array:
    """Return e(x) for each row, from given numbers, a scikit-learn classifier, or ``None`` for the default models."""
    if propensity is None or hasattr(propensity, "fit"):
        every_row = np.ones(len(sample.treatment), np.bool_)
        propensity = _cross_fit(propensity, sample, sample.treatment, every_row, classify=True)
    values = sample.as_matrix("the propensity", propensity)
    if values.shape[1] != 1 or values.min() < 0 or values.max() > 1:
        raise InputError("the propensity must be one chance from 0 to 1 for each row: that of being treated")
    return values[:, 0].clip(1e-6, 1 - 1e-6)


def _population(target: str) -> str:
    """Return what a message calls the rows of a target."""
    return "treated" if target == "treated" else "rows"


class CovariateAdjustment:
    """The fitted nuisances of one sample, from which several estimates can be made.

    Args:
        sample: The checked data.
        propensity: e(x) for each row, or a scikit-learn classifier to fit. By default the better of two is taken.
        outcome_model: A scikit-learn regressor for m_a(x), with a default of the same kind. It is fitted on first use.
    """

    def __init__(self, sample: TreatmentSample, propensity: Any = None, outcome_model: Any = None) -> None:
        self._sample = sample
        self._outcome_model = outcome_model
        self._outcomes_by_arm: dict[int, Array] = {}
        self.propensities = _propensities(sample, propensity)

    def unmatched_share(self, target: str) -> float:
        """Return the share of the target's rows for which the other arm holds hardly any like them."""
        treatment = self._sample.treatment
        always_treated = 1 - self.propensities < min(_UNLIKELY, (1 - treatment.mean()) / 10)
        if target == "treated":
            return float(always_treated[treatment == 1].mean())
        never_treated = self.propensities < min(_UNLIKELY, treatment.mean() / 10)
        return float((always_treated | never_treated).mean())

    def overlap_problem(self, target: str) -> str | None:
        """Say why the arms overlap too little for an estimate, or return ``None`` if they overlap enough."""
        share = self.unmatched_share(target)
        if share <= _MAX_UNMATCHED:
            return None
        whom = _population(target)
        return f"there is no overlap: {share:.0%} of the {whom} have hardly any like them in the other arm"

    def _modelled_outcomes(self, arm: int) -> Array:
        """Return m_arm(x) for every row."""
        if arm not in self._outcomes_by_arm:
            sample = self._sample
            in_arm = sample.treatment == arm
            self._outcomes_by_arm[arm] = _cross_fit(self._outcome_model, sample, sample.outcome, in_arm, classify=False)
        return self._outcomes_by_arm[arm]

    def estimate(self, target: str, robust: bool) -> Estimate:
        """Estimate the mean outcome under treatment less that under control.

        Each arm's mean is ``mean(v * m_a) + mean(w_a * (y - m_a))``. The weights v pick the target's rows, and w_a
        make the arm's rows stand for those. Both have a mean of 1.

        Args:
            target: ``"all"`` or ``"treated"``.
            robust: Whether to use the outcome models. Without them m_a is 0, which leaves plain weighting.
        """
        if target not in ("all", "treated"):
            raise unknown_name("target", str(target), ["all", "treated"])
        if reason := self.overlap_problem(target):
            return undefined(reason)

        t = self._sample.treatment
        y = self._sample.outcome
        e = self.propensities
        if target == "treated":
            target_weights = t / t.mean()
            arm_weights = [(1 - t) * e / (1 - e), t]
        else:
            target_weights = np.ones(len(t))
            arm_weights = [(1 - t) / (1 - e), t / e]
        effective_size = min(weights.sum() ** 2 / (weights @ weights) for weights in arm_weights)
        if effective_size < FEWEST:
            return undefined(f"there is too little overlap: one arm's weights amount to {effective_size:.1f} rows")

        value = 0.0
        influence = np.zeros(len(t))
        for arm, sign in ((0, -1), (1, 1)):
            is_observed = arm == 1 and target == "treated"  # The treated need no model of their treated outcomes.
            modelled = self._modelled_outcomes(arm) if robust and not is_observed else np.zeros(len(t))
            weights = arm_weights[arm] / arm_weights[arm].mean()
            residuals = y - modelled
            model_mean = np.mean(target_weights * modelled)
            correction = np.mean(weights * residuals)
            value += sign * (model_mean + correction)
            influence += sign * (target_weights * (modelled - model_mean) + weights * (residuals - correction))

        estimate = self._sample.by_influence(value, influence)
        unmatched = self.unmatched_share(target)
        if unmatched:
            return noted(estimate, f"{unmatched:.1%} of the {_population(target)} have little overlap")
        return estimate


def ipw(
    treatment: Any,
    outcome: Any,
    covariates: Any = None,
    *,
    target: Target = "all",
    propensity: Any = None,
    clusters: Any = None,
) -> Estimate:
    """Estimate an average treatment effect by normalised inverse propensity weighting.

    For everyone it is ``sum(t y / e) / sum(t / e) - sum((1 - t) y / (1 - e)) / sum((1 - t) / (1 - e))``.

    Args:
        treatment: 0 or 1 for each of n rows.
        outcome: A number for each row.
        covariates: What to adjust for, of shape (n,) or (n, features).
        target: ``"all"`` for the effect on everyone, or ``"treated"`` for that on the treated.
        propensity: Each row's chance e of being treated, or a scikit-learn classifier to fit. By default the better
            of an additive and a boosted model is taken.
        clusters: A label for each row. Rows with the same label may depend on each other.
    """
    sample = TreatmentSample.of(treatment, outcome, covariates, clusters)
    if isinstance(sample, str):
        return undefined(sample)
    return CovariateAdjustment(sample, propensity).estimate(target, robust=False)


def doubly_robust(
    treatment: Any,
    outcome: Any,
    covariates: Any = None,
    *,
    target: Target = "all",
    propensity: Any = None,
    outcome_model: Any = None,
    clusters: Any = None,
) -> Estimate:
    """Estimate an average treatment effect by a model of the outcome, corrected by its weighted residuals (AIPW).

    The estimate is consistent if either the propensity or the outcome model is right. The arguments are those of
    ``ipw``, and ``outcome_model`` is a scikit-learn regressor to fit in each arm in place of the default models.
    """
    sample = TreatmentSample.of(treatment, outcome, covariates, clusters)
    if isinstance(sample, str):
        return undefined(sample)
    return CovariateAdjustment(sample, propensity, outcome_model).estimate(target, robust=True)
