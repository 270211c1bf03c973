"""The option ``horizon_shrink``: a discount that falls as a policy settles."""

from safegym.agents.parts.state import Checkpointed
from safegym.core.types import Tensors

# How fast the level moves, in whole ranges per run.
_SHORTENING_RATE = 2.5
_GROWING_RATE = 10.0
_LEAST_DISCOUNT = 0.5


class Horizon(Checkpointed):
    """Shortens the horizon of ``gamma`` and ``gae_lambda`` while no episode terminates, and lets it grow when one does.

    A long horizon finds a gait, and a short one has the low noise that refines it. But a short one hides a slow fall.

    Args:
        max_factor: The greatest factor by which ``1 - discount`` grows. With 1 the horizon never changes.
    """

    checkpointed = ("_level",)

    def __init__(self, max_factor: float) -> None:
        self._max_factor = max_factor
        self._level = 0.0  # It runs from 0, for the full horizon, to 1, for the shortest.

    def update(self, share_of_run: float, terminated: bool) -> None:
        """Take in a rollout, given its share of the run's steps and whether any episode terminated in it."""
        rate = -_GROWING_RATE if terminated else _SHORTENING_RATE
        self._level = min(max(self._level + share_of_run * rate, 0.0), 1.0)

    def shorten(self, discount: float) -> float:
        """Return what stands in for ``discount`` at present. It is never greater."""
        factor = self._max_factor**self._level
        if factor == 1:
            return discount
        return min(discount, max(1 - (1 - discount) * factor, _LEAST_DISCOUNT))

    def set_state(self, state: Tensors) -> None:
        """Restore the level. A checkpoint of format 2 has none."""
        if state:
            super().set_state(state)
