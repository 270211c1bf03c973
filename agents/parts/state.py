"""Checkpoints as one flat dict of arrays."""

import numpy as np

from safegym.core.types import Tensors


class Remembers:
    """Saves and restores the attributes named in ``remembered``: arrays and numbers."""

    remembered: tuple[str, ...] = ()

    def get_state(self) -> Tensors:
        return {name: np.array(getattr(self, name)) for name in self.remembered}

    def set_state(self, state: Tensors) -> None:
        for name in self.remembered:
            setattr(self, name, state[name].copy() if state[name].ndim else state[name].item())
