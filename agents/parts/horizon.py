"""A horizon that shortens as a policy settles."""

from safegym.agents.parts.state import Checkpointed
from safegym.core.types import Tensors


class Horizon(Checkpointed):
    """A long horizon finds a gait, and a short one has the low noise that refines it.

    A short one also hides a slow fall, so it shortens only while no episode terminates, and grows back when one does.
    """

    checkpointed = ("_level",)
    _SHORTENING, _GROWING = 2.5, 10.0  # Of the whole range, in a whole run.

    def __init__(self, most: float) -> None:
        self._most, self._level = most, 0.0

    def update(self, share: float, terminated: bool) -> None:
        self._level = min(max(self._level + share * (-self._GROWING if terminated else self._SHORTENING), 0.0), 1.0)

    def shorten(self, discount: float) -> float:
        if (factor := self._most**self._level) == 1:
            return discount
        return min(discount, max(1 - (1 - discount) * factor, 0.5))

    def set_state(self, state: Tensors) -> None:
        if state:  # A checkpoint of format 2 has none.
            super().set_state(state)
