"""Checks of whether each method's attributions can be trusted, and tests of concepts in the policy's hidden layer."""

from typing import Any

import numpy as np
from scipy import stats

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.evals.common import by_episode, function_of
from safegym.evals.policy import regions
from safegym.evals.policy.explain.case import ExplainedStep
from safegym.evals.policy.probe import Probe
from safegym.maths import attributions
from safegym.metrics.estimates import undefined
from safegym.rollout.assessment import Assessment, Table

_COLUMNS = ["faithfulness", "stability", "randomised"]
#: The noise, in standard deviations, under which attributions should stay the same.
_STABILITY_NOISE = 0.05
_MOST_CONCEPT_STEPS = 5000
_FEWEST_CONCEPT_STEPS = 10


def trust(probe: Probe, cases: list[ExplainedStep], episode_ids: Array, by_method: dict[str, Array]) -> Assessment:
    """Measure each method's faithfulness and stability, and how much it depends on the network's weights.

    Args:
        probe: The policy.
        cases: The steps that were explained.
        episode_ids: The episode of each.
        by_method: Each method's attributions, ``[case, feature]``.
    """
    rng = probe.rng("checks")
    network = probe.view.network
    noisy_cases = [case.varied(probe.with_noise(case.row, _STABILITY_NOISE, rng)) for case in cases]
    shuffled_cases = [case.varied(network=network.shuffled(rng)) for case in cases] if network else []
    rows = {}
    for method, all_values in by_method.items():
        faithfulness = []
        stability = []
        correlations = []
        for index, (case, values) in enumerate(zip(cases, all_values, strict=True)):
            deletion, insertion = attributions.deletion_and_insertion(case.coalition_values, values)
            faithfulness.append((insertion - deletion) / max(np.abs(case.shapley).sum(), 1e-9))
            stability.append(attributions.cosine(values, noisy_cases[index].attribute(method)))
            if shuffled_cases:
                shuffled_values = shuffled_cases[index].attribute(method)
                correlations.append(attributions.cosine(_centred_ranks(values), _centred_ranks(shuffled_values)))
        rows[method] = [
            by_episode(np.array(faithfulness), episode_ids),
            by_episode(np.array(stability), episode_ids, -1.0, 1.0),
            by_episode(np.array(correlations), episode_ids, -1.0, 1.0)
            if shuffled_cases
            else undefined(probe.view.lack),
        ]
    note = (
        "Faithfulness is 0 for a random order of the features, and stability 1 at best. 'randomised' is the rank "
        "correlation with the account of a network with shuffled weights: near 1, it is not about this policy."
    )
    metrics = dict(zip(_COLUMNS, rows["shapley"], strict=True))
    return Assessment(metrics, notes=[note], tables=[Table("Method", _COLUMNS, rows)])


def _centred_ranks(values: Array) -> Array:
    return stats.rankdata(np.abs(values)) - (len(values) + 1) / 2


def concepts(
    probe: Probe, cases: list[ExplainedStep], episode_ids: Array, given: dict[str, Any], built_in: dict[str, Array]
) -> Assessment:
    """Run TCAV in the first hidden layer: the share of the cases whose action a move towards a concept supports.

    Args:
        probe: The policy.
        cases: The steps that were explained.
        episode_ids: The episode of each.
        given: The user's concepts, each a box or a function of a batch of observations.
        built_in: Further concepts, each saying for all the probe's rows whether it holds.
    """
    network = probe.view.network
    if network is None or len(network.affines) < 2:
        return Assessment({}, notes=[f"TCAV needs a hidden layer, and {probe.view.lack or 'the network has none'}."])
    body, head = network.split(1)
    _, backward = head.pullback(body(np.array([case.row for case in cases])))
    gradients = backward(np.array([case.weights for case in cases]))

    indices = probe.rng("concepts").permutation(len(probe.rows))[:_MOST_CONCEPT_STEPS]
    rows = probe.rows[indices]
    labels = {name: holds[indices] for name, holds in built_in.items()}
    labels |= {name: _concept_labels(probe, name, concept, rows) for name, concept in given.items()}
    results = {}
    for name, holds in labels.items():
        if min(holds.sum(), (~holds).sum()) < _FEWEST_CONCEPT_STEPS:
            reason = f"it needs {_FEWEST_CONCEPT_STEPS} steps with the concept, and {_FEWEST_CONCEPT_STEPS} without"
            results[name] = [undefined(reason)]
        else:
            direction = attributions.concept_direction(body(rows), holds)
            results[name] = [by_episode(attributions.tcav(gradients, direction), episode_ids, 0.0, 1.0)]
    if not results:
        return Assessment({})
    return Assessment({}, tables=[Table("Concept", ["share of cases that it supports (TCAV)"], results)])


def _concept_labels(probe: Probe, name: str, concept: Any, rows: Array) -> Array:
    """Say for each row whether a user's concept holds."""
    if isinstance(concept, dict):
        low, high = regions.corners(probe, regions.box_of(concept))
        return regions.inside(rows, low, high)
    labels = np.asarray(function_of(concept, f"concept {name}")(probe.unflatten(rows)))
    if labels.shape != (len(rows),) or labels.dtype != np.bool_:
        raise InputError(f"the concept {name} must give true or false for each of a batch of observations")
    return labels
