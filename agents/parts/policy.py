"""A trained actor, frozen together with its observation normaliser."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch

from safegym.agents.parts import scaling
from safegym.agents.parts.networks import ENCODER, Actor, CategoricalActor, SquashedActor, make_actor
from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.policy import Snapshot
from safegym.core.tensors import nest, part
from safegym.core.types import Array
from safegym.maths.layers import Affine, Clip, Layer, Network, Scale
from safegym.maths.nets import Square, torch_threads
from safegym.maths.streams import Streams
from safegym.maths.torch_layers import layers_of
from safegym.rollout.whitebox import WhiteBoxView

_ROUNDING = 2.0**-40  # The relative error that verification allows for arithmetic in float64.


def _is_evidential(actor: torch.nn.Module) -> bool:
    return isinstance(actor, CategoricalActor) and actor.evidential


def snapshot_of(
    actor: torch.nn.Module,
    scale: scaling.ObservationScale,
    observation_space: gymnasium.Space[Any],
    action_space: gymnasium.Space[Any],
    config: Any,
    concepts: Sequence[str] = (),
) -> Snapshot:
    """Return an actor and its normaliser as data, from which ``NetworkPolicy`` builds them again.

    ``config`` is the learner's, of which ``hidden`` and ``activation`` are read.
    """
    weights = {name: values.cpu().numpy().copy() for name, values in actor.state_dict().items()}
    description: dict[str, Any] = {
        "observation_space": spaces.to_json(observation_space),
        "action_space": spaces.to_json(action_space),
        "hidden": list(config.hidden),
        "activation": config.activation,
        "clip": scaling.CLIP,
    }
    if isinstance(actor, SquashedActor):
        description["squashed"] = True
    if concepts:
        description["concepts"] = concepts
    if _is_evidential(actor):
        description["evidential"] = True
    return Snapshot(nest(actor=weights, normaliser={"mean": scale.mean, "scale": scale.scale}), description)


class NetworkPolicy:
    """The policy of every learner with a network.

    It computes in float64 and rounds to float32. The last bits of a matrix product depend on the size of
    the batch, and on a chaotic task they would otherwise make an episode depend on its neighbours.
    """

    samples = False  #: Whether it was chosen for what it does when it samples its actions.
    caveats: Sequence[str] = ()
    clients: Sequence["NetworkPolicy"] = ()  #: Each client's policy, after a federation with ``personal``.

    def __init__(self, snapshot: Snapshot) -> None:
        description = snapshot.description
        self.observation_space = spaces.from_json(description["observation_space"])
        self.action_space = spaces.from_json(description["action_space"])
        features = gymnasium.spaces.flatdim(self.observation_space)
        self._mean = snapshot.tensors["normaliser.mean"].reshape(features)
        self._scale = snapshot.tensors["normaliser.scale"].reshape(features)
        self._clip = float(description["clip"])
        self._concepts = list(description.get("concepts", ()))
        weights = {name: torch.tensor(values) for name, values in part(snapshot.tensors, "actor").items()}
        with torch.device("meta"):  # Takes no memory, whatever sizes a stored description claims.
            self.actor = self._build_actor(description, features)
        self.actor.load_state_dict(weights, assign=True)
        self.actor.double().requires_grad_(False)
        self._streams = Streams()

    def _build_actor(self, description: dict[str, Any], features: int) -> Actor | SquashedActor:
        sizes = [features, *description["hidden"]]
        activation = description["activation"]
        action_space: Any = self.action_space
        if description.get("squashed"):
            return SquashedActor(sizes, activation, action_space)
        mask = spaces.mask_slice(self.observation_space, action_space)
        return make_actor(sizes, activation, action_space, mask, self._concepts, bool(description.get("evidential")))

    def start(self, starting: Array, seeds: Array) -> None:
        """Seed the noise of the rows where ``starting`` is true, in which new episodes begin."""
        self._streams.start(starting, seeds)

    def act(self, observations: Any, *, deterministic: bool | None = None) -> Array:
        """Return a batch of actions for a batch of observations. By default it acts as it did when it was chosen."""
        if deterministic is None:
            deterministic = not self.samples
        with torch_threads(1):
            outputs = self._outputs(observations)
            noise = None if deterministic else torch.from_numpy(self._streams.normal(len(outputs), self.actor.width))
            choices = self.actor.choose(outputs, noise)
        if choices.is_floating_point():
            choices = choices.float()
        return self.actor.to_actions(choices.numpy())

    def log_prob(self, observations: Any, actions: Array) -> Array:
        """Return the log-probability, or the log-density, of each row's action when the policy samples."""
        with torch_threads(1):
            return self.actor.action_log_prob(self._outputs(observations), actions).numpy()

    def concepts(self, observations: Any) -> dict[str, Array]:
        """Return, by name, the concepts that the policy predicts for a batch of observations and acts on."""
        if not self._concepts:
            raise InputError("this policy was trained without concepts")
        values = self.actor.body[ENCODER](self._standardised(observations)).numpy()
        return dict(zip(self._concepts, values.T, strict=True))

    def vacuity(self, observations: Any) -> Array:
        """Return how little evidence an ``evidential`` policy has: its actions over their total concentration."""
        if not _is_evidential(self.actor):
            raise InputError("this policy was not trained with evidential=true")
        evidence = self.actor.body(self._standardised(observations)).exp()
        return (self.actor.width / (1 + evidence).sum(dim=1)).numpy()

    def view(self) -> WhiteBoxView:
        """Return the normaliser and the network as plain layers for white-box evaluators, or why it cannot."""
        if getattr(self.act, "__func__", None) is not NetworkPolicy.act:
            return WhiteBoxView(lack="its method act has been replaced")
        if spaces.mask_slice(self.observation_space, self.action_space):
            return WhiteBoxView(lack="the policy masks its actions")
        if any(isinstance(layer, Square) for layer in self.actor.body):
            return WhiteBoxView(lack="its activation is a square")
        *layers, last = layers_of(self.actor.body, self._mean.shape)
        assert isinstance(last, Affine)
        means = Affine(last.weight[: self.actor.width], last.bias[: self.actor.width])
        normaliser: list[Layer] = [Scale(self._mean, self._scale), Clip(-self._clip, self._clip)]
        network = Network([*normaliser, *layers, means], _ROUNDING)
        return WhiteBoxView(network, network, isinstance(self.actor, SquashedActor), "")

    def _outputs(self, observations: Any) -> torch.Tensor:
        return self.actor(self._standardised(observations))

    def _standardised(self, observations: Any) -> torch.Tensor:
        shape = self.observation_space.shape
        if shape is not None and (not np.ndim(observations) or np.shape(observations)[1:] != shape):
            raise InputError(
                f"act takes a batch of observations of shape {shape}, not shape {np.shape(observations)}: "
                "for one, write act(observation[None])[0]"
            )
        rows = spaces.flatten(self.observation_space, observations) - self._mean
        rows *= self._scale
        return torch.from_numpy(rows).clamp_(-self._clip, self._clip)
