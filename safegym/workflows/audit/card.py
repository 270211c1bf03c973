"""The facts for an audit's model card and data sheet."""

from collections.abc import Sequence

import numpy as np

from safegym.core import spaces
from safegym.core.types import Array
from safegym.evals.policy.probe import Probe
from safegym.maths.layers import Affine, Clip, Curve, Layer
from safegym.rollout.subject import Subject
from safegym.runs.manifest import Card, Feature


def card_of(subject: Subject) -> Card:
    """Return the card of an agent. It has the network and the features only if an evaluator has looked at those."""
    card = Card(
        observations=spaces.describe(subject.observation_space),
        actions=spaces.describe(subject.action_space),
        origin=subject.origin,
    )
    probe = subject.shared.get(Probe)
    if probe is None:
        return card
    card.steps = len(probe.rows)
    card.features = _features(probe.names, probe.rows)

    view = vars(probe).get("view")  # Only if it is cached: a failure to work it out here would lose the audit.
    if view and view.network:
        layers = view.network.layers
        descriptions = [_describe_layer(layer) for layer in layers]
        if view.squashed:
            descriptions.append("tanh")
        card.network = ", ".join(descriptions)
        card.parameters = sum(layer.weight.size + layer.bias.size for layer in layers if isinstance(layer, Affine))
    elif view:
        card.network = f"unknown, as {view.lack}"
    return card


def _features(names: Sequence[str], observations: Array) -> list[Feature]:
    """Return the statistics of each column of the observations, which have a row for each step."""
    statistics = np.array(
        [observations.min(axis=0), observations.max(axis=0), observations.mean(axis=0), observations.std(axis=0)]
    )
    return [
        Feature(name=name, least=least, most=most, mean=mean, deviation=deviation)
        for name, (least, most, mean, deviation) in zip(names, statistics.T.tolist(), strict=True)
    ]


def _describe_layer(layer: Layer) -> str:
    if isinstance(layer, Affine):
        return f"linear {layer.weight.shape[1]} to {layer.weight.shape[0]}"
    if isinstance(layer, Curve):
        return layer.kind
    return "clip" if isinstance(layer, Clip) else "scale"
