"""The facts for an audit's model card and data sheet."""

import numpy as np

from safegym.core import spaces
from safegym.evals.policy.probe import Probe
from safegym.maths.layers import Affine, Clip, Curve, Layer
from safegym.rollout.subject import Subject
from safegym.runs.manifest import Card, Feature


def card_of(subject: Subject) -> Card:
    """It has the network and the features only if an evaluator has looked at those."""
    observations, actions = map(spaces.describe, (subject.observation_space, subject.action_space))
    card = Card(observations=observations, actions=actions, origin=subject.origin)
    if (probe := subject.shared.get(Probe)) is None:
        return card
    rows, view = probe.rows, vars(probe).get("view")  # Not worked out here, where a failure would lose the audit.
    columns = np.array([rows.min(axis=0), rows.max(axis=0), rows.mean(axis=0), rows.std(axis=0)]).T.tolist()
    card.steps, card.network = len(rows), f"unknown, as {view.lack}" if view else card.network
    card.features = [
        Feature(name=name, least=own[0], most=own[1], mean=own[2], deviation=own[3])
        for name, own in zip(probe.names, columns, strict=True)
    ]
    if view and view.network:
        card.network = ", ".join([*map(_words, view.network.layers), *["tanh"] * view.squashed])
        card.parameters = sum(one.weight.size + one.bias.size for one in view.network.layers if isinstance(one, Affine))
    return card


def _words(layer: Layer) -> str:
    if isinstance(layer, Affine):
        return f"linear {layer.weight.shape[1]} to {layer.weight.shape[0]}"
    return layer.kind if isinstance(layer, Curve) else "clip" if isinstance(layer, Clip) else "scale"
