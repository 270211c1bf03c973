"""The causal effect of the decisions in a table on its outcomes."""

import itertools
from typing import Any

import numpy as np

from safegym.causal import effect, effects, linear
from safegym.causal.graphs import as_graph
from safegym.causal.sample import TreatmentSample
from safegym.core.text import listed
from safegym.core.types import Array
from safegym.data.decision_log import Log
from safegym.metrics.estimates import Estimate, exact, undefined
from safegym.rollout.assessment import Assessment, Plot
from safegym.rollout.subject import NotApplicable

_UNJUDGED = "an estimate has no bound to meet"
_UNIDENTIFIED = "it cannot be identified: name the confounders with --feature, or set randomised=true or a graph"
#: The people whom each metric's effect is averaged over.
_TARGETS = {"effect": "all", "effect_on_treated": "treated"}
_PROPENSITY_EDGES = [0, 0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 1]


def assess(log: Log, randomised: bool, graph: Any) -> Assessment:
    """Estimate the effect of the decision on the outcome.

    Args:
        log: The table.
        randomised: Whether the decisions were made by lot.
        graph: A causal graph over the table's columns. Without one, the features are taken to be all the confounders.
    """
    if not {"decision", "outcome"} <= log.numbers.keys():
        raise NotApplicable("an effect needs --decision and --outcome")
    without_outcome = np.isnan(log.numbers["outcome"]).sum()
    if without_outcome:
        metrics = dict.fromkeys(_TARGETS, undefined(f"{without_outcome:,} rows have no outcome"))
        return Assessment(metrics, unjudged=_UNJUDGED)
    columns = {name: values[log.sampled].astype(np.float64) for name, values in log.numbers.items()}
    clusters = None if log.episodes is None else log.episodes[log.sampled]
    feature_names, features = log.matrix()
    notes = []
    incomplete = [name for name, values in log.features.items() if np.isnan(values).any()]
    if incomplete:
        notes.append(f"Empty cells of {listed(incomplete)} were filled with the mean, which leaves some confounding.")

    if graph is not None:
        data = dict(zip(feature_names, features.T, strict=True))
        data |= {log.columns[name]: values for name, values in columns.items()}
        edges = _edges_between_columns(graph, list(data))
        estimate = effect(edges, data, log.columns["decision"], log.columns["outcome"], clusters=clusters)
        return Assessment({"effect": estimate}, notes=notes, unjudged=_UNJUDGED)

    is_identified = bool(feature_names) or randomised
    metrics, plots = _by_adjustment(columns, features, clusters, randomised, is_identified)
    metrics |= _by_linear_models(columns, features, clusters, is_identified)
    if feature_names and not randomised:
        notes.append(
            "The effects hold if the features include every common cause of decision and outcome, and nothing "
            "that the decision causes. No data can show that."
        )
    if len(log.sampled) < log.rows:
        notes.append(f"The effects rest on a random {len(log.sampled):,} of the {log.rows:,} rows.")
    return Assessment(metrics, plots=plots, notes=notes, unjudged=_UNJUDGED)


def _by_adjustment(
    columns: dict[str, Array], features: Array, clusters: Array | None, randomised: bool, is_identified: bool
) -> tuple[dict[str, Estimate], list[Plot]]:
    """Return the doubly robust and the weighted estimates beside the plain difference, and a plot of the overlap."""
    treatment = columns["decision"]
    outcome = columns["outcome"]
    sample = TreatmentSample.of(treatment, outcome, features, clusters)
    if isinstance(sample, str):
        return dict.fromkeys(_TARGETS, undefined(sample)), []
    metrics = {}
    plots = []
    if is_identified:
        known_propensities = np.full(len(treatment), treatment.mean()) if randomised else None
        adjustment = effects.CovariateAdjustment(sample, known_propensities)
        for name, target in _TARGETS.items():
            metrics[name] = adjustment.estimate(target, robust=True)
            metrics[f"{name}_by_ipw"] = adjustment.estimate(target, robust=False)
        if not randomised:
            plots.append(_overlap_plot(treatment, adjustment.propensities))
    else:
        metrics = dict.fromkeys(_TARGETS, undefined(_UNIDENTIFIED))
    metrics["difference"] = effects.ipw(treatment, outcome, clusters=clusters)
    return metrics, plots


def _by_linear_models(
    columns: dict[str, Array], features: Array, clusters: Array | None, is_identified: bool
) -> dict[str, Estimate]:
    """Return the estimates that an instrument or a mediator allows, if the table has one."""
    treatment = columns["decision"]
    outcome = columns["outcome"]
    metrics = {}
    if "instrument" in columns:
        instrument = columns["instrument"]
        metrics["effect_by_instrument"] = linear.instrumental(
            treatment, outcome, instrument, features, clusters=clusters
        )
    if "mediator" in columns:
        paths = linear.mediation(treatment, outcome, columns["mediator"], features, clusters=clusters)
        for path in ("direct", "indirect"):
            metrics[f"{path}_effect"] = paths[path] if is_identified else undefined(_UNIDENTIFIED)
    return metrics


def _edges_between_columns(graph: Any, columns: list[str]) -> list[tuple[str, ...]]:
    """Replace each node by its column, in any case, or by all the ``NAME=VALUE`` columns of a category."""

    def columns_of(node: str) -> list[str]:
        name = str(node).casefold()
        matches = [column for column in columns if name in (column.casefold(), column.partition("=")[0].casefold())]
        return matches or [node]

    edges: list[tuple[str, ...]] = []
    for cause, consequence in as_graph(graph).edges:
        edges += itertools.product(columns_of(cause), columns_of(consequence))
    return edges


def _overlap_plot(treatment: Array, propensities: Array) -> Plot:
    bars = {}
    for arm, name in enumerate(("not treated", "treated")):
        in_arm = treatment == arm
        counts, _ = np.histogram(propensities[in_arm], _PROPENSITY_EDGES)
        bars[name] = [exact(share) for share in counts / in_arm.sum()]
    bins = [f"{low:g} to {high:g}" for low, high in itertools.pairwise(_PROPENSITY_EDGES)]
    return Plot("Overlap, by the chance of treatment", "share of the arm", bins, bars)
