"""The option ``patience``: it notices a policy that has settled on doing nothing."""

import math

from safegym.agents.parts.state import Checkpointed
from safegym.core.types import Tensors

_LEAST_RISE = 0.02  # A return counts as better if it beats the best by this share of itself.
_LATEST_RESTART = 0.3  # After this share of the run there is too little left to start again.


class Stall(Checkpointed):
    """Says when to draw a new actor. A body that stands still is safe, and no small change to its policy earns more.

    Args:
        patience: The share of the run for which the return may stagnate. With 0 it may for ever.
    """

    checkpointed = ("_best", "_since")

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._best = -math.inf  # The mean return to beat.
        self._since = 0.0  # The progress at which that was set.

    def update(self, progress: float, returns: list[float], idle: bool) -> bool:
        """Return whether to start afresh: for ``patience`` of the run the policy was idle, and its return did not rise.

        Args:
            progress: The share of the run that is done.
            returns: The returns of the episodes that ended in the latest rollout.
            idle: Whether the policy uses next to none of its allowed cost.
        """
        mean_return = sum(returns) / len(returns) if returns else -math.inf
        has_risen = mean_return - _LEAST_RISE * abs(mean_return) > self._best
        if has_risen or not idle:
            self._best = mean_return
            self._since = progress
        stalled = 0 < self._patience <= progress - self._since and progress < _LATEST_RESTART
        if stalled:
            self._best = -math.inf
            self._since = progress
        return stalled

    def set_state(self, state: Tensors) -> None:
        """Restore the best return. Older checkpoints have none."""
        if state:
            super().set_state(state)
