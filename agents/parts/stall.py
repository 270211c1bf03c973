"""Notices a policy that has settled on doing nothing."""

import math

from safegym.agents.parts.state import Checkpointed
from safegym.core.types import Tensors


class Stall(Checkpointed):
    """A body that stands still is safe, and no small change to its policy earns more."""

    checkpointed = ("_best", "_since")
    _RISE, _LATEST = 0.02, 0.3  # Of the best return; of the run.

    def __init__(self, patience: float) -> None:
        self._patience, self._best, self._since = patience, -math.inf, 0.0

    def update(self, done: float, returns: list[float], idle: bool) -> bool:
        """Whether to start afresh: for ``patience`` of the run it has been ``idle``, and its return has not risen."""
        mean = sum(returns) / len(returns) if returns else -math.inf
        if not idle or mean - self._RISE * abs(mean) > self._best:
            self._best, self._since = mean, done
        if stalled := 0 < self._patience <= done - self._since and done < self._LATEST:
            self._best, self._since = -math.inf, done
        return stalled

    def set_state(self, state: Tensors) -> None:
        if state:  # Older checkpoints have none.
            super().set_state(state)
