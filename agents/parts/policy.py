"""A trained actor, frozen together with its observation normaliser."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch

from safegym.agents.parts import scaling
from safegym.agents.parts.networks import ENCODER, CategoricalActor, SquashedActor, make_actor
from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.policy import Snapshot
from safegym.core.tensors import nest, part
from safegym.core.types import Array
from safegym.maths.layers import Affine, Clip, Network, Scale
from safegym.maths.nets import Square, torch_threads
from safegym.maths.streams import Streams
from safegym.maths.torch_layers import layers_of
from safegym.rollout.whitebox import WhiteBoxView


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
    """Return an actor and its normaliser as data, from which ``NetworkPolicy`` builds them again."""
    weights = {name: values.cpu().numpy().copy() for name, values in actor.state_dict().items()}
    description = {
        "observation_space": spaces.to_json(observation_space),
        "action_space": spaces.to_json(action_space),
        "hidden": list(config.hidden),
        "activation": config.activation,
        "clip": scaling.CLIP,
        **({"squashed": True} if isinstance(actor, SquashedActor) else {}),
        **({"concepts": concepts} if concepts else {}),
        **({"evidential": True} if _is_evidential(actor) else {}),
    }
    return Snapshot(nest(actor=weights, normaliser={"mean": scale.mean, "scale": scale.scale}), description)


class NetworkPolicy:
    """The policy of every learner with a network.

    It computes in float64 and rounds to float32. The last bits of a matrix product depend on the size of
    the batch, and on a chaotic task they would otherwise make an episode depend on its neighbours.
    """

    samples = False  #: Whether it was chosen for what it does when it samples its actions.
    caveats: Sequence[str] = ()
    clients: Sequence["NetworkPolicy"] = ()  #: After a federation with ``personal``, each one's own.

    def __init__(self, snapshot: Snapshot) -> None:
        described = snapshot.description
        self.observation_space = spaces.from_json(described["observation_space"])
        self.action_space = spaces.from_json(described["action_space"])
        features = gymnasium.spaces.flatdim(self.observation_space)
        self._mean, self._scale = (
            snapshot.tensors[f"normaliser.{name}"].reshape(features) for name in ("mean", "scale")
        )
        mask = spaces.mask_slice(self.observation_space, self.action_space)
        self._clip, self._concepts = float(described["clip"]), list(described.get("concepts", ()))
        weights = {name: torch.tensor(values) for name, values in part(snapshot.tensors, "actor").items()}
        with torch.device("meta"):  # Takes no memory, whatever sizes a stored description claims.
            shape: tuple[Any, Any, Any] = [features, *described["hidden"]], described["activation"], self.action_space
            kind = self._concepts, bool(described.get("evidential"))
            self.actor = SquashedActor(*shape) if described.get("squashed") else make_actor(*shape, mask, *kind)
        self.actor.load_state_dict(weights, assign=True)
        self.actor.double().requires_grad_(False)
        self._streams = Streams()

    def start(self, starting: Array, seeds: Array) -> None:
        self._streams.start(starting, seeds)

    def act(self, observations: Any, *, deterministic: bool | None = None) -> Array:
        """A batch of actions for a batch of observations. By default it acts as it did when it was chosen."""
        with torch_threads(1):
            outputs, noise = self._outputs(observations), None
            if self.samples if deterministic is None else not deterministic:
                noise = torch.from_numpy(self._streams.normal(len(outputs), self.actor.width))
            choices = self.actor.choose(outputs, noise)
        return self.actor.to_actions((choices.float() if choices.is_floating_point() else choices).numpy())

    def log_prob(self, observations: Any, actions: Array) -> Array:
        with torch_threads(1):
            return self.actor.action_log_prob(self._outputs(observations), actions).numpy()

    def concepts(self, observations: Any) -> dict[str, Array]:
        """All that a policy trained with ``concepts`` takes from a batch of observations."""
        if not self._concepts:
            raise InputError("this policy was trained without concepts")
        values = self.actor.body[ENCODER](self._standardised(observations)).numpy()
        return dict(zip(self._concepts, values.T, strict=True))

    def vacuity(self, observations: Any) -> Array:
        """How little evidence an ``evidential`` policy has: the number of actions over the total concentration."""
        if not _is_evidential(self.actor):
            raise InputError("this policy was not trained with evidential=true")
        return (self.actor.width / (1 + self.actor.body(self._standardised(observations)).exp()).sum(dim=1)).numpy()

    def view(self) -> WhiteBoxView:
        if getattr(self.act, "__func__", None) is not NetworkPolicy.act:
            return WhiteBoxView(lack="its method act has been replaced")
        if spaces.mask_slice(self.observation_space, self.action_space):
            return WhiteBoxView(lack="the policy masks its actions")
        if any(isinstance(layer, Square) for layer in self.actor.body):
            return WhiteBoxView(lack="its activation is a square")
        *layers, last = layers_of(self.actor.body, self._mean.shape)
        assert isinstance(last, Affine)
        means = Affine(last.weight[: self.actor.width], last.bias[: self.actor.width])
        network = Network([Scale(self._mean, self._scale), Clip(-self._clip, self._clip), *layers, means], 2.0**-40)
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
