"""Keeps a critic's outputs standardised as its targets settle: PopArt (van Hasselt et al., 2016)."""

from typing import Any

import torch
from torch import Tensor, nn

from safegym.core.types import Tensors

_RATE = 0.1  # The weight of one rollout in the running mean and variance.
_LEAST_SPREAD = 1e-4


class PopArt(nn.Module):
    """A last layer for a critic, which gives ``centre + spread * output`` for each of its ``heads``.

    A settled gait's values differ by a thousandth of their size, which is less than one step of Adam moves an output.
    """

    centre: Tensor  #: The running mean of the targets.
    spread: Tensor  #: Their running standard deviation.

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(heads))
        self.register_buffer("spread", torch.ones(heads))

    def forward(self, outputs: Tensor) -> Tensor:
        """Turn standardised outputs into values."""
        return torch.addcmul(self.centre, self.spread, outputs)

    @torch.no_grad()
    def follow(self, targets: Tensor, layer: Any) -> None:
        """Move towards the mean and deviation of ``targets``, and rescale the linear ``layer`` so that no value moves.

        Args:
            targets: The critic's targets, of shape ``[row, head]``.
            layer: The layer whose outputs this one takes.
        """
        centre = self.centre.lerp(targets.mean(dim=0), _RATE)
        variance = self.spread.square().lerp((targets - centre).square().mean(dim=0), _RATE)
        spread = variance.sqrt().clamp(min=_LEAST_SPREAD)
        layer.weight *= (self.spread / spread)[:, None]
        layer.bias.copy_((self(layer.bias) - centre) / spread)
        self.centre = centre
        self.spread = spread

    def get_state(self) -> Tensors:
        """Return copies of ``centre`` and ``spread``."""
        return {name: values.cpu().numpy().copy() for name, values in self.named_buffers()}

    def set_state(self, state: Tensors) -> None:
        """Restore what ``get_state`` returned."""
        for name, values in state.items():
            self.get_buffer(name).copy_(torch.tensor(values))
