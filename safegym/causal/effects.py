"""The effect of a treatment of 0 or 1, adjusted for covariates. Each row's nuisances are fitted on other rows."""

from typing import Any, Literal

import numpy as np
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import SplineTransformer, StandardScaler

from safegym.causal.sample import FEWEST, Sample
from safegym.core.errors import InputError, unknown_name
from safegym.core.types import Array
from safegym.metrics.estimates import Estimate, noted, undefined

Target = Literal["all", "treated"]
_FOLDS, _MOST_FITTED = 5, 30_000
#: A row has no counterpart if the other arm is this unlikely there, and ten times less likely than overall.
_UNLIKELY = 0.01
_MOST_ALONE = 0.02  #: The share of such rows that is let pass.


def _usual(x: Array, classify: bool) -> list[Any]:
    """An additive model, and one that finds interactions."""
    smooth = [at for at in range(x.shape[1]) if len(np.unique(x[:5000, at])) > 5]
    curves = ColumnTransformer([("curves", SplineTransformer(4, 2, extrapolation="linear"), smooth)])
    last = LogisticRegression(C=10.0, max_iter=500) if classify else Ridge(1.0)
    boosted = HistGradientBoostingClassifier if classify else HistGradientBoostingRegressor
    additive = make_pipeline(StandardScaler(), make_union("passthrough", *[curves] * bool(smooth)), last)
    return [additive, boosted(max_iter=60, max_depth=4, l2_regularization=1.0, early_stopping=False, random_state=0)]


def _cross_fitted(own: Sample, target: Array, among: Array, model: Any, classify: bool) -> Array:
    """For every row, from those ``among`` the others. Of the usual models it takes the one that predicts best."""
    x, folds = own.covariates, own.blocks(_FOLDS)
    if not x.shape[1]:
        return np.full(len(x), target[among].mean())
    best, least = np.zeros(0), np.inf
    for candidate in _usual(x, classify) if model is None else [model]:
        guesses = np.empty(len(x))
        for fold in range(_FOLDS):
            rows, held = np.flatnonzero(among & (folds != fold)), folds == fold
            rows = np.random.default_rng(fold).permutation(rows)[:_MOST_FITTED]
            if len(np.unique(target[rows])) < 2:
                guesses[held] = target[rows if len(rows) else among].mean()
                continue
            fitted = clone(candidate).fit(x[rows], target[rows])
            guesses[held] = fitted.predict_proba(x[held])[:, 1] if classify else fitted.predict(x[held])
        errors = np.abs(guesses - target)[among]
        if (loss := np.mean(-np.log(np.maximum(1 - errors, 1e-9)) if classify else errors**2)) < least:
            best, least = guesses, loss
    return best


class Adjusted:
    """One set of fitted nuisances, for several estimates."""

    def __init__(self, own: Sample, propensity: Any = None, outcome_model: Any = None) -> None:
        self._own, self._outcome_model, self._means = own, outcome_model, dict[int, Array]()
        if propensity is None or hasattr(propensity, "fit"):
            propensity = _cross_fitted(own, own.treatment, own.treatment >= 0, propensity, classify=True)
        chances = own.beside("the propensity", propensity)
        if chances.shape[1] != 1 or chances.min() < 0 or chances.max() > 1:
            raise InputError("the propensity must be one chance from 0 to 1 for each row: that of being treated")
        self.chances = chances[:, 0].clip(1e-6, 1 - 1e-6)

    def alone(self, target: str) -> Array:
        """For each row of the target, whether the other arm holds hardly any like it."""
        t, p = self._own.treatment, self.chances
        surely, hardly = 1 - p < min(_UNLIKELY, (1 - t.mean()) / 10), p < min(_UNLIKELY, t.mean() / 10)
        return surely[t == 1] if target == "treated" else surely | hardly

    def lack(self, target: str) -> str | None:
        whom, alone = "treated" if target == "treated" else "rows", self.alone(target).mean()
        said = f"there is no overlap: {alone:.0%} of the {whom} have hardly any like them in the other arm"
        return said if alone > _MOST_ALONE else None

    def _mean(self, arm: int) -> Array:
        own = self._own
        if arm not in self._means:
            self._means[arm] = _cross_fitted(
                own, own.outcome, own.treatment == arm, self._outcome_model, classify=False
            )
        return self._means[arm]

    def estimate(self, target: str, robust: bool) -> Estimate:
        if target not in ("all", "treated"):
            raise unknown_name("target", str(target), ["all", "treated"])
        t, y, p = self._own.treatment, self._own.outcome, self.chances
        whom, alone = "treated" if target == "treated" else "rows", self.alone(target).mean()
        if reason := self.lack(target):
            return undefined(reason)
        counted = t / t.mean() if target == "treated" else np.ones(len(t))
        weights = [(1 - t) * p / (1 - p), t] if target == "treated" else [(1 - t) / (1 - p), t / p]
        if (size := min(own.sum() ** 2 / (own @ own) for own in weights)) < FEWEST:
            return undefined(f"there is too little overlap: one arm's weights amount to {size:.1f} rows")
        value, influence = 0.0, np.zeros(len(t))
        for arm, sign in ((0, -1), (1, 1)):
            modelled = self._mean(arm) if robust and not (arm and target == "treated") else np.zeros(len(t))
            share = weights[arm] / weights[arm].mean()
            mean, rest = np.mean(counted * modelled), np.mean(share * (y - modelled))
            value += sign * (mean + rest)
            influence += sign * (counted * (modelled - mean) + share * (y - modelled - rest))
        estimate = self._own.by_influence(value, influence)
        return noted(estimate, f"{alone:.1%} of the {whom} have little overlap") if alone else estimate


def ipw(
    treatment: Any,
    outcome: Any,
    covariates: Any = None,
    *,
    target: Target = "all",
    propensity: Any = None,
    clusters: Any = None,
) -> Estimate:
    """By normalised inverse propensities, which are given, or fitted by a scikit-learn classifier or by ours."""
    own = Sample.of(treatment, outcome, covariates, clusters)
    return undefined(own) if isinstance(own, str) else Adjusted(own, propensity).estimate(target, robust=False)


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
    """The same on the residuals of a model of the outcome. It is right if either model is."""
    own = Sample.of(treatment, outcome, covariates, clusters)
    return (
        undefined(own)
        if isinstance(own, str)
        else Adjusted(own, propensity, outcome_model).estimate(target, robust=True)
    )
