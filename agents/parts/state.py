"""Checkpoints as one flat dict of arrays."""

import numpy as np

from safegym.core.types import Tensors


class Checkpointed:
    """Saves and restores the attributes named in ``checkpointed``, which are arrays and numbers.

    Their names are keys of stored checkpoints, so a renamed attribute keeps those from resuming.
    """

    checkpointed: tuple[str, ...] = ()

    def get_state(self) -> Tensors:
        """Return a copy of each attribute as an array."""
        return {name: np.array(getattr(self, name)) for name in self.checkpointed}

    def set_state(self, state: Tensors) -> None:
        """Restore what ``get_state`` returned. An array with no axes becomes a Python number again."""
        for name in self.checkpointed:
            saved = state[name]
            setattr(self, name, saved.copy() if saved.ndim else saved.item())
