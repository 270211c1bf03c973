"""Effects that linear models give: through an instrument, and through mediators."""

from typing import Any

import numpy as np

from safegym.causal.effects import Adjusted
from safegym.causal.sample import FEWEST, Sample
from safegym.core.types import Array
from safegym.metrics.estimates import Estimate, noted, undefined

_STRONG = 10.0  #: The usual floor on the first stage's F statistic.


def _solve(design: Array, target: Array) -> Array:
    """With a constant, which comes first."""
    centre, spread = design.mean(axis=0), np.where(design.std(axis=0) > 0, design.std(axis=0), 1.0)
    standard = (design - centre) / spread
    slopes = np.linalg.lstsq(standard.T @ standard, standard.T @ target, rcond=1e-12)[0]
    slopes = (slopes.T / spread).T
    return np.concatenate([[target.mean(axis=0) - centre @ slopes], slopes])


def _residuals(design: Array, target: Array) -> Array:
    weights = _solve(design, target) if design.shape[1] else target.mean(axis=0)[None]
    return target - weights[0] - design @ weights[1:]


def instrumental(
    treatment: Any, outcome: Any, instrument: Any, covariates: Any = None, *, clusters: Any = None
) -> Estimate:
    """Two-stage least squares. Where effects differ, it is that on those whom the instrument moves."""
    if isinstance(own := Sample.of(treatment, outcome, covariates, clusters, binary=False), str):
        return undefined(own)
    columns = np.column_stack([own.treatment, own.outcome, own.beside("the instrument", instrument)])
    net = _residuals(own.covariates, columns)
    t, y, z = net[:, 0], net[:, 1], net[:, 2:]
    moved = t - _residuals(z, t)
    scores = np.bincount(own.clusters, moved * (t - moved))
    strength = (moved @ moved) ** 2 / max(scores @ scores, 1e-300) / z.shape[1]
    if strength < _STRONG or (z.std(axis=0) <= 1e-9 * columns[:, 2:].std(axis=0)).all():
        return undefined(f"the instrument is too weak: its F statistic is {strength:.3g}, of {_STRONG:g} needed")
    return noted(_ratio(own, moved, t, y), "it holds if the instrument reaches the outcome through the treatment alone")


def _ratio(own: Sample, moved: Array, t: Array, y: Array) -> Estimate:
    if (size := (moved @ moved) ** 2 / np.sum(moved**4)) < FEWEST:
        return undefined(f"the treatment's variation amounts to {size:.1f} rows, of {FEWEST} needed")
    value = moved @ y / (moved @ t)
    return own.by_influence(value, moved * (y - value * t) / np.mean(moved * t))


def slope(treatment: Any, outcome: Any, covariates: Any = None, *, clusters: Any = None) -> Estimate:
    """Of the outcome on a treatment of any size, by least squares beside the covariates."""
    if isinstance(own := Sample.of(treatment, outcome, covariates, clusters, binary=False), str):
        return undefined(own)
    t, y = _residuals(own.covariates, np.column_stack([own.treatment, own.outcome])).T
    if t.std() <= 1e-6 * own.treatment.std():
        return undefined("the covariates fix the treatment, so there is no overlap")
    return _ratio(own, t, t, y)


def _through(own: Sample, mediators: Array, rows: Array) -> tuple[Array, float, float]:
    """What the mediators carry under each treatment, what the treatment does beside them, and the share treated."""
    t, y, m, x = own.treatment[rows, None], own.outcome[rows], mediators[rows], own.covariates[rows]
    moves, count = _solve(np.hstack([t, x]), m), m.shape[1]
    weights = _solve(np.hstack([t, m, t * m, x]), y)
    slopes, extra = weights[2 : 2 + count], weights[2 + count : 2 + 2 * count]
    direct = weights[1] + extra @ (moves[0] + x.mean(axis=0) @ moves[2:])
    return np.array([slopes @ moves[1], (slopes + extra) @ moves[1]]), float(direct), float(t.mean())


def _tied(own: Sample, mediators: Array) -> bool:
    """Whether the treatment fixes a mediator in one arm, so that their parts cannot be told apart."""
    arms = (own.treatment == arm for arm in (0, 1))
    return any(
        (_residuals(own.covariates[rows], mediators[rows]).std(axis=0) <= 1e-6 * mediators.std(axis=0)).any()
        for rows in arms
    )


_TIED = "the treatment or the covariates fix a mediator, so there is no overlap"


def mediation(
    treatment: Any, outcome: Any, mediators: Any, covariates: Any = None, *, clusters: Any = None
) -> dict[str, Estimate]:
    """The natural ``direct`` and ``indirect`` effects and their ``total``, if no common cause is left out."""
    names = "direct", "indirect", "total"
    if isinstance(own := Sample.of(treatment, outcome, covariates, clusters), str):
        return dict.fromkeys(names, undefined(own))
    if _tied(own, between := own.beside("the mediators", mediators)):
        return dict.fromkeys(names, undefined(_TIED))
    if reason := Adjusted(own).lack("all"):
        return dict.fromkeys(names, undefined(reason))

    def effects(rows: Array) -> list[float]:
        carried, direct, _ = _through(own, between, rows)
        return [direct, carried[1], direct + carried[1]]

    return dict(zip(names, own.by_jackknife(effects), strict=True))


def front_door(treatment: Any, outcome: Any, mediators: Any, *, clusters: Any = None) -> Estimate:
    """The effect that runs wholly through mediators, which no hidden cause touches."""
    if isinstance(own := Sample.of(treatment, outcome, None, clusters), str):
        return undefined(own)
    if _tied(own, between := own.beside("the mediators", mediators)):
        return undefined(_TIED)

    def effects(rows: Array) -> list[float]:
        carried, _, treated = _through(own, between, rows)
        return [carried[0] * (1 - treated) + carried[1] * treated]

    return own.by_jackknife(effects)[0]
