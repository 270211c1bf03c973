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

_FLOAT32_EPSILON = 2.0**-23
_TENSORFLOAT32_EPSILON = 2.0**-10  # A GPU may multiply matrices at this precision.


@dataclass(frozen=True)
class WhiteBoxView:
    """As much of a policy's inside as can be had, as functions of a batch of flattened observations."""

    #: The scores with their gradients, or ``None`` for a black box.
    scores: Differentiable | None = None
    #: The same function as layers, which bounds and proofs need.
    network: Network | None = None
    #: Whether a tanh turns the scores into the action, and not only a clip.
    squashed: bool = False
    #: Why there is no ``network``.
    lack: str = "the policy is a black box"


@runtime_checkable
class ShowsView(Protocol):
    """A policy that describes its own inside."""

    def view(self) -> WhiteBoxView:
        """Return the policy's scores and layers, or the reason why they cannot be had."""


def view_of(
    policy: Policy, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]
) -> WhiteBoxView:
    """Look inside one of our policies, a torch module or a Stable-Baselines3 model. Any other is a black box."""
    if isinstance(policy, ShowsView):
        return policy.view()
    if not isinstance(observation_space, gymnasium.spaces.Box):
        return WhiteBoxView()
    if isinstance(policy, ModulePolicy):
        return _view_of_module(policy.module, [], False, observation_space.shape, action_space)
    if isinstance(policy, SB3Policy) and (actor := actor_of(policy)):
        module, preprocessing, squashed = actor
        return _view_of_module(module, preprocessing, squashed, observation_space.shape, action_space)
    return WhiteBoxView()


def _view_of_module(
    module: nn.Module,
    preprocessing: list[Layer],
    squashed: bool,
    shape: tuple[int, ...],
    action_space: gymnasium.Space[Any],
) -> WhiteBoxView:
    """Read a module's layers or, failing that, leave its gradients to torch."""
    to_unit_range: list[Layer] = []
    if isinstance(action_space, gymnasium.spaces.Box) and not squashed:
        centre, half_range = spaces.unit_scale(action_space)
        to_unit_range.append(Scale(centre.ravel(), 1 / np.where(half_range > 0, half_range, 1).ravel()))
    is_discrete = isinstance(action_space, gymnasium.spaces.Discrete)
    try:
        layers = [*preprocessing, *layers_of(module, shape, is_discrete), *to_unit_range]
    except Unsupported as reason:
        scores = _AutogradScores(module, shape, Network(preprocessing), Network(to_unit_range))
        return WhiteBoxView(scores, None, squashed, str(reason))

    parameter = next(module.parameters(), torch.zeros(0))
    # A module of doubles may still cast its input.
    device_epsilon = _FLOAT32_EPSILON if parameter.device.type == "cpu" else _TENSORFLOAT32_EPSILON
    precision = max(torch.finfo(parameter.dtype).eps, device_epsilon)
    if to_unit_range and (unsquashed := _without_squash(layers)):
        layers = unsquashed
        squashed = True
    network = Network(layers, precision)
    return WhiteBoxView(network, network, squashed, "")


def _without_squash(layers: list[Layer]) -> list[Layer] | None:
    """Return the layers before a last tanh that is stretched to just the action's bounds, if there is such a tanh."""
    last = max((index for index, layer in enumerate(layers) if not isinstance(layer, Scale)), default=0)
    unit_ends = np.array([[-1.0], [1.0]])
    stretched_ends = Network(layers[last + 1 :])(unit_ends)
    last_layer = layers[last]
    is_tanh = isinstance(last_layer, Curve) and last_layer.kind == "tanh"
    return layers[:last] if is_tanh and (np.abs(stretched_ends - unit_ends) < 1e-12).all() else None


@dataclass(frozen=True)
class _AutogradScores:
    """The scores of a module whose layers cannot be read, between layers that can."""

    module: nn.Module
    shape: tuple[int, ...]
    before: Network
    after: Network

    def __call__(self, rows: Array) -> Array:
        return self.pullback(rows)[0]

    def pullback(self, rows: Array) -> tuple[Array, Pullback]:
        """Return the scores, and the function that takes a gradient in the scores to a gradient in the rows."""
        inputs, back_to_rows = self.before.pullback(rows)
        parameter = next(self.module.parameters(), torch.zeros(0))
        module_inputs = torch.tensor(inputs).to(parameter).requires_grad_()
        with evaluating(self.module), torch.enable_grad():
            module_outputs = self.module(module_inputs.reshape(-1, *self.shape).clone()).reshape(len(rows), -1)
        scores, back_to_module = self.after.pullback(numbers(module_outputs))

        def backward(gradient: Array) -> Array:
            if not module_outputs.requires_grad:
                return np.zeros_like(rows)
            output_gradient = torch.tensor(back_to_module(gradient)).to(module_outputs)
            (input_gradient,) = torch.autograd.grad(
                module_outputs, module_inputs, output_gradient, retain_graph=True, materialize_grads=True
            )
            return back_to_rows(np.nan_to_num(numbers(input_gradient))).astype(rows.dtype)

        return scores.astype(rows.dtype), backward
