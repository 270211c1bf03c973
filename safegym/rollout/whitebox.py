"""What can be seen inside a policy: its scores, their gradients and its layers.

Scores are logits or values for Discrete actions. For a Box they are the action before it is clipped or squashed,
in units where the bounds are ±1.
"""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import gymnasium
import numpy as np
import torch
from torch import nn

from safegym.core import spaces
from safegym.core.policy import Policy
from safegym.core.types import Array
from safegym.maths.layers import Curve, Differentiable, Layer, Network, Pullback, Scale
from safegym.maths.torch_layers import Unsupported, evaluating, layers_of, numbers
from safegym.rollout.adapters import ModulePolicy
from safegym.rollout.sb3.layers import actor_of
from safegym.rollout.sb3.policy import SB3Policy


@dataclass(frozen=True)
class WhiteBoxView:
    """Functions of flattened observations. ``lack`` says why there is no ``network``."""

    scores: Differentiable | None = None
    network: Network | None = None
    squashed: bool = False  #: Whether a tanh follows, and not only a clip.
    lack: str = "the policy is a black box"


@runtime_checkable
class ShowsView(Protocol):
    def view(self) -> WhiteBoxView: ...


def view_of(
    policy: Policy, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]
) -> WhiteBoxView:
    if isinstance(policy, ShowsView):
        return policy.view()
    if not isinstance(observation_space, gymnasium.spaces.Box):
        return WhiteBoxView()
    before, squashed = list[Layer](), False
    if isinstance(policy, ModulePolicy):
        module = policy.module
    elif isinstance(policy, SB3Policy) and (actor := actor_of(policy)):
        module, before, squashed = actor
    else:
        return WhiteBoxView()
    after, chooses = list[Layer](), isinstance(action_space, gymnasium.spaces.Discrete)
    if isinstance(action_space, gymnasium.spaces.Box) and not squashed:
        centre, reach = spaces.unit_scale(action_space)
        after.append(Scale(centre.ravel(), 1 / np.where(reach > 0, reach, 1).ravel()))
    try:
        layers = [*before, *layers_of(module, observation_space.shape, chooses), *after]
    except Unsupported as why:
        return WhiteBoxView(
            _Autograd(module, observation_space.shape, Network(before), Network(after)), None, squashed, str(why)
        )
    like = next(module.parameters(), torch.zeros(0))
    # A module of doubles may still cast its input.
    precision = max(torch.finfo(like.dtype).eps, 2.0**-23 if like.device.type == "cpu" else 2.0**-10)
    if after and (bare := _without_squash(layers)):
        layers, squashed = bare, True
    return WhiteBoxView(network := Network(layers, precision), network, squashed, "")


def _without_squash(layers: list[Layer]) -> list[Layer] | None:
    """If they end with a tanh that is stretched to just the action's bounds."""
    last = max((at for at, layer in enumerate(layers) if not isinstance(layer, Scale)), default=0)
    ends = Network(layers[last + 1 :])(np.array([[-1.0], [1.0]]))
    is_tanh = isinstance(layer := layers[last], Curve) and layer.kind == "tanh"
    return layers[:last] if is_tanh and (np.abs(ends - [[-1], [1]]) < 1e-12).all() else None


@dataclass(frozen=True)
class _Autograd:
    module: nn.Module
    shape: tuple[int, ...]
    before: Network
    after: Network

    def __call__(self, rows: Array) -> Array:
        return self.pullback(rows)[0]

    def pullback(self, rows: Array) -> tuple[Array, Pullback]:
        inputs, to_rows = self.before.pullback(rows)
        tensor = torch.tensor(inputs).to(next(self.module.parameters(), torch.zeros(0))).requires_grad_()
        with evaluating(self.module), torch.enable_grad():
            inner = self.module(tensor.reshape(-1, *self.shape).clone()).reshape(len(rows), -1)
        outputs, to_inner = self.after.pullback(numbers(inner))

        def back(gradient: Array) -> Array:
            if not inner.requires_grad:
                return np.zeros_like(rows)
            seed = torch.tensor(to_inner(gradient)).to(inner)
            (own,) = torch.autograd.grad(inner, tensor, seed, retain_graph=True, materialize_grads=True)
            return to_rows(np.nan_to_num(numbers(own))).astype(rows.dtype)

        return outputs.astype(rows.dtype), back
