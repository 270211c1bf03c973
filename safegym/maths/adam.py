"""Adam for small networks, where the calls cost more than the arithmetic."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim.adam import adam

from safegym.maths.layers import Array

Tensors = dict[str, Array]


class FlatAdam:
    """Adam on one vector that holds the parameters of several networks, by torch's fused kernel.

    The parameters become views of that vector. Each network's gradient is clipped by its own norm, so that the loss of
    one cannot mute another's.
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
        """All parameters as one vector, in their networks' order. Writing to it changes them."""
        return self._state["weights"]

    @torch.no_grad()
    def step(self, learning_rate: float, max_norm: float) -> None:
        """Apply the gradients that ``backward`` left, each network's clipped to ``max_norm``, and clear them."""
        pieces = []
        for parameter in self._parameters:
            piece = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            pieces.append(piece.ravel())
            parameter.grad = None
        gradient = torch.cat(pieces)
        for network_gradient in gradient.split(self._sizes):
            network_gradient *= (max_norm / network_gradient.norm()).clamp(max=1.0)
        self.apply(gradient, learning_rate)

    @torch.no_grad()
    def apply(self, gradient: torch.Tensor, learning_rate: float) -> None:
        """Take one step against a flat gradient of the shape of ``weights``, with no clipping."""
        adam(
            params=[self._state["weights"]],
            grads=[gradient],
            exp_avgs=[self._state["mean"]],
            exp_avg_sqs=[self._state["square"]],
            max_exp_avg_sqs=[],
            state_steps=[self._state["count"]],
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
        """Return whether no weight has become NaN or infinite."""
        return bool(self._state["weights"].isfinite().all())

    def get_state(self) -> Tensors:
        """Return copies of the weights, Adam's two moments and its count of steps."""
        return {name: values.cpu().numpy().copy() for name, values in self._state.items()}

    def set_state(self, state: Tensors) -> None:
        """Restore, in place, what ``get_state`` returned."""
        for name, values in self._state.items():
            values.copy_(torch.tensor(state[name]).reshape(values.shape))
