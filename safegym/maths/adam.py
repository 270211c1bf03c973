"""Adam for small networks, where the calls cost more than the arithmetic."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim.adam import adam

from safegym.maths.layers import Array

Tensors = dict[str, Array]


class FlatAdam:
    """Moves the networks' parameters into one vector, and steps that with torch's fused Adam.

    Each network's gradient is clipped by its own norm, so that one's loss cannot mute the other's.
    """

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        self._parameters = [parameter for network in networks for parameter in network.parameters()]
        self._sizes = [sum(parameter.numel() for parameter in network.parameters()) for network in networks]
        weights = nn.utils.parameters_to_vector(self._parameters).detach()
        nn.utils.vector_to_parameters(weights, self._parameters)
        self._state = {
            "weights": weights,
            "mean": torch.zeros_like(weights),
            "square": torch.zeros_like(weights),
            "count": weights.new_zeros(()),
        }

    @property
    def weights(self) -> torch.Tensor:
        """All parameters, in their networks' order. Writing to it changes them."""
        return self._state["weights"]

    @torch.no_grad()
    def step(self, learning_rate: float, max_norm: float) -> None:
        """Apply the gradients that ``backward`` left, and clear them."""
        gradient = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).ravel() for p in self._parameters])
        for parameter in self._parameters:
            parameter.grad = None
        for piece in gradient.split(self._sizes):
            piece *= (max_norm / piece.norm()).clamp(max=1.0)
        self.apply(gradient, learning_rate)

    @torch.no_grad()
    def apply(self, gradient: torch.Tensor, learning_rate: float) -> None:
        weights, mean, square, count = ([values] for values in self._state.values())
        adam(
            weights,
            [gradient],
            mean,
            square,
            [],
            count,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    def is_finite(self) -> bool:
        return bool(self._state["weights"].isfinite().all())

    def get_state(self) -> Tensors:
        return {name: values.cpu().numpy().copy() for name, values in self._state.items()}

    def set_state(self, state: Tensors) -> None:
        for name, values in self._state.items():
            values.copy_(torch.tensor(state[name]).reshape(values.shape))
