"""Keeps a critic's outputs standardised as its targets settle: PopArt (van Hasselt et al., 2016)."""

from typing import Any

import torch
from torch import Tensor, nn

from safegym.core.types import Tensors


class PopArt(nn.Module):
    """A critic's last layer: ``centre + spread * output``, for each signal.

    A settled gait's values differ by a thousandth of their size, which is less than one step of Adam moves an output.
    """

    centre: Tensor
    spread: Tensor
    _RATE, _LEAST = 0.1, 1e-4

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(heads))
        self.register_buffer("spread", torch.ones(heads))

    def forward(self, outputs: Tensor) -> Tensor:
        return torch.addcmul(self.centre, self.spread, outputs)

    @torch.no_grad()
    def follow(self, targets: Tensor, layer: Any) -> None:
        """Move towards the targets' range, and change the linear ``layer`` before this one so that no value does."""
        centre = self.centre.lerp(targets.mean(dim=0), self._RATE)
        variance = self.spread.square().lerp((targets - centre).square().mean(dim=0), self._RATE)
        spread = variance.sqrt().clamp(self._LEAST)
        layer.weight *= (self.spread / spread)[:, None]
        layer.bias.copy_((self(layer.bias) - centre) / spread)
        self.centre, self.spread = centre, spread

    def get_state(self) -> Tensors:
        return {name: values.cpu().numpy().copy() for name, values in self.named_buffers()}

    def set_state(self, state: Tensors) -> None:
        for name, values in state.items():
            self.get_buffer(name).copy_(torch.tensor(values))
