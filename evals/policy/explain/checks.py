"""Whether each method's account of this policy can be trusted; and concepts in its hidden layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats

from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.evals.common import by_episode, function_of
from safegym.evals.policy import regions
from safegym.evals.policy.explain.case import ExplainedStep
from safegym.evals.policy.probe import Probe
from safegym.maths import attributions
from safegym.metrics.estimates import Estimate, undefined
from safegym.rollout.assessment import Assessment, Table

COLUMNS = ["faithfulness", "stability", "randomised"]


def trust(probe: Probe, cases: list[ExplainedStep], owners: Array, found: dict[str, Array]) -> Assessment:
    rng, network, rows = probe.rng("checks"), probe.view.network, dict[str, list[Estimate]]()
    nudged = [
        case.elsewhere(probe.within(case.row + 0.05 * probe.scale * rng.standard_normal(len(case.row))))
        for case in cases
    ]
    blind = [case.elsewhere(network=network.shuffled(rng)) for case in cases] if network else []
    for method, values in found.items():
        faithful, stable, alike = [], [], []
        for at, (case, own) in enumerate(zip(cases, values, strict=True)):
            deletion, insertion = attributions.deletion_and_insertion(case.worth, own)
            faithful.append((insertion - deletion) / max(np.abs(case.shapley).sum(), 1e-9))
            stable.append(attributions.cosine(own, nudged[at].attribute(method)))
            if blind:
                ranks = (stats.rankdata(np.abs(one)) - (len(own) + 1) / 2 for one in (own, blind[at].attribute(method)))
                alike.append(attributions.cosine(*ranks))
        randomised = by_episode(np.array(alike), owners, -1.0, 1.0) if blind else undefined(probe.view.lack)
        rows[method] = [
            by_episode(np.array(faithful), owners),
            by_episode(np.array(stable), owners, -1.0, 1.0),
            randomised,
        ]
    note = (
        "Faithfulness is 0 for a random order of the features, and stability 1 at best. 'randomised' is the rank "
        "correlation with the account of a network with shuffled weights: near 1, it is not about this policy."
    )
    return Assessment(
        dict(zip(COLUMNS, rows["shapley"], strict=True)), notes=[note], tables=[Table("Method", COLUMNS, rows)]
    )


def concepts(
    probe: Probe, cases: list[ExplainedStep], owners: Array, given: dict[str, Any], built_in: dict[str, Array]
) -> Assessment:
    """TCAV, in the first hidden layer: the share of the cases whose action a move towards the concept supports."""
    network = probe.view.network
    if network is None or len(network.affines) < 2:
        return Assessment({}, notes=[f"TCAV needs a hidden layer, and {probe.view.lack or 'the network has none'}."])
    body, head = network.split(1)
    places = probe.rng("concepts").permutation(len(probe.rows))[:5000]
    rows, results = probe.rows[places], dict[str, list[Estimate]]()
    gradients = head.pullback(body(np.array([case.row for case in cases])))[1](
        np.array([case.weights for case in cases])
    )
    marks = {name: own[places] for name, own in built_in.items()} | {
        name: _marker(probe, name, own)(rows) for name, own in given.items()
    }
    for name, marked in marks.items():
        if min(marked.sum(), (~marked).sum()) < 10:
            results[name] = [undefined("it needs 10 steps with the concept, and 10 without")]
        else:
            direction = attributions.concept_direction(body(rows), marked)
            results[name] = [by_episode(attributions.tcav(gradients, direction), owners, 0.0, 1.0)]
    return Assessment(
        {}, tables=[Table("Concept", ["share of cases that it supports (TCAV)"], results)] * bool(results)
    )


def _marker(probe: Probe, name: str, concept: Any) -> Callable[[Array], Array]:
    if isinstance(concept, dict):
        return lambda rows: regions.inside(rows, *regions.corners(probe, regions.box_of(concept)))

    def marked(rows: Array) -> Array:
        own = np.asarray(function_of(concept, f"concept {name}")(spaces.unflatten(probe.space, rows)))
        if own.shape != (len(rows),) or own.dtype != np.bool_:
            raise InputError(f"the concept {name} must give true or false for each of a batch of observations")
        return own

    return marked
