"""Checkpoints as one flat dict of arrays."""

import numpy as np

from safegym.core.types import Tensors


class Checkpointed:
    """Saves and restores the attributes named in ``checkpointed``: arrays and numbers."""

    checkpointed: tuple[str, ...] = ()

    def get_state(self) -> Tensors:
        return {name: np.array(getattr(self, name)) for name in self.checkpointed}

    def set_state(self, state: Tensors) -> None:
        for name in self.checkpointed:
            setattr(self, name, state[name].copy() if state[name].ndim else state[name].item())
