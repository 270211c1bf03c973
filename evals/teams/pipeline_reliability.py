"""Holds a pipeline's measured reliability against the formula for stages that err independently and never recover."""

import itertools

import networkx as nx
import numpy as np
from scipy import stats

from safegym.evals.teams.stages import StageRecords, share_among
from safegym.maths.reliability import reliability
from safegym.metrics.estimates import Estimate, undefined
from safegym.rollout.assessment import Assessment, Finding, Table, share_of

#: The significance level of each family of tests.
_LEVEL = 0.01
_MOST_FAULTS_NAMED = 6
_ROUNDING = 1e-9
_TOO_TANGLED = "the graph is too tangled"


def assess(records: StageRecords, tolerance: float) -> Assessment:
    """Predict the reliability from the stages' own, find the weakest stage, and test the formula's assumptions."""
    graph = records.graph
    ran = records.flags("ran")
    given_correct = records.flags("given_correct")
    correct = records.flags("correct")
    stage_rates = {stage: share_among(correct[stage], given_correct[stage]) for stage in graph}
    recovery_rates = {stage: share_among(correct[stage], ran[stage] & ~given_correct[stage]) for stage in graph}
    declared = {stage: rate for stage, rate in graph.nodes("reliability") if rate is not None}
    chances = {stage: 1.0 if rate.value is None else rate.value for stage, rate in stage_rates.items()} | declared
    routing = _routing_shares(records)
    predicted = reliability(graph, chances, routing)
    measured = share_of(correct[records.last_stage])

    gains = dict.fromkeys(graph, undefined(_TOO_TANGLED))
    if predicted is not None:
        for stage in graph:
            if_mended = reliability(graph, chances | {stage: 1.0}, routing) or 0.0
            gains[stage] = Estimate(if_mended - predicted)
    notes = []
    weakest = max(graph, key=lambda stage: gains[stage].value or 0.0)
    if (gains[weakest].value or 0.0) > _ROUNDING:
        notes.append(f"The weakest stage is {weakest}: mending it would gain most.")
    notes.append(
        f"The prediction takes {len(declared)} of {len(graph)} reliabilities as declared, and the rest as measured."
    )

    faults = [
        f"{stage} recovers from {rate.value:.0%} of wrong inputs"
        for stage, rate in recovery_rates.items()
        if rate.value
    ]
    faults += _not_as_declared(records, declared, stage_rates)
    faults += _not_independent(records)
    faults += _outside_interval(measured, predicted)
    findings = _judge_formula(faults, measured, predicted, tolerance)

    metrics = {
        "reliability": measured,
        "predicted": undefined(_TOO_TANGLED) if predicted is None else Estimate(predicted),
    }
    rows = {stage: [stage_rates[stage], recovery_rates[stage], gains[stage]] for stage in graph}
    table = Table("Errors", ["right on a right input", "right on a wrong one", "gain if it never erred"], rows)
    unjudged = "the formula does not apply" if faults or predicted is None else None
    return Assessment(metrics, findings, notes=notes, tables=[table], unjudged=unjudged)


def _routing_shares(records: StageRecords) -> dict[str, dict[str, float]]:
    """Return, for each stage that chooses a route, how often it chose each successor."""
    ran = records.flags("ran")
    shares = {}
    for stage, routes in records.graph.nodes("routes"):
        if routes and ran[stage].any():
            counts = {successor: records.routed(stage, successor).sum() for successor in records.graph[stage]}
            shares[stage] = {successor: count / sum(counts.values()) for successor, count in counts.items()}
    return shares


def _not_as_declared(records: StageRecords, declared: dict[str, float], stage_rates: dict[str, Estimate]) -> list[str]:
    given_correct = records.flags("given_correct")
    correct = records.flags("correct")
    faults = []
    for stage, declared_rate in declared.items():
        results = correct[stage][given_correct[stage]]
        if len(results) and stats.binomtest(results.sum(), len(results), declared_rate).pvalue < _LEVEL / len(declared):
            rate = stage_rates[stage].value
            faults.append(f"{stage} is right on {rate:.0%} of right inputs, and not the declared {declared_rate:.0%}")
    return faults


def _not_independent(records: StageRecords) -> list[str]:
    """Test each pair of parallel stages, on the episodes in which both had a right input."""
    given_correct = records.flags("given_correct")
    correct = records.flags("correct")
    parallel = [pair for pair in itertools.combinations(records.graph, 2) if not nx.has_path(records.graph, *pair)]
    faults = []
    for first, second in parallel:
        both = given_correct[first] & given_correct[second]
        contingency = np.bincount(2 * correct[first][both] + correct[second][both], minlength=4).reshape(2, 2)
        if stats.fisher_exact(contingency).pvalue < _LEVEL / len(parallel):
            faults.append(f"{first} and {second} do not err independently")
    return faults


def _outside_interval(measured: Estimate, predicted: float | None) -> list[str]:
    if predicted is None or (measured.low or 0.0) - _ROUNDING <= predicted <= (measured.high or 1.0) + _ROUNDING:
        return []
    return [f"it gives {predicted:.1%}, and {measured.value:.1%} were right"]


def _judge_formula(faults: list[str], measured: Estimate, predicted: float | None, tolerance: float) -> list[Finding]:
    if faults:
        message = f"The formula for reliability does not hold: {'; '.join(faults[:_MOST_FAULTS_NAMED])}."
        return [Finding(message, "Go by the measured figure.")]
    if predicted is None:
        return []
    # Tests that found no fault with the formula do not bear it out. The measured interval must lie near it.
    error = max((measured.high or 1.0) - predicted, predicted - (measured.low or 0.0))
    if error <= tolerance:
        return []
    message = f"Not ruled out: the formula for reliability gives {predicted:.1%}, and is off by {error:.1%}."
    return [Finding(message, "Audit more episodes.", shown=False, metrics=["reliability"])]
