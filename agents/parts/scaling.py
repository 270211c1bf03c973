"""Running scales, which make one config fit any units of observation, reward and cost."""

import numpy as np

from safegym.agents.parts.state import Checkpointed
from safegym.core.types import Array
from safegym.maths.compiled import cached_njit

CLIP = 10.0  #: A standardised observation is clipped to this many standard deviations.
_ROUNDING = 1e-6  # A feature that varies by less than this share of its mean counts as constant.


@cached_njit()
def _normalise(rows: Array, mean: Array, scale: Array, out: Array, sums: Array, squares: Array) -> None:
    """Standardise ``rows`` into ``out``, and add their offsets from the mean to ``sums`` and ``squares``."""
    for i in range(rows.shape[0]):
        for k in range(rows.shape[1]):
            offset = rows[i, k] - mean[k]
            sums[k] += offset
            squares[k] += offset * offset
            out[i, k] = min(max(offset * scale[k], -CLIP), CLIP)


class ObservationScale(Checkpointed):
    """Standardises observations as ``(x - mean) * scale``, by the statistics of all those before the last ``refresh``.

    Args:
        features: The length of a flattened observation.
        raw: Whether to leave observations unscaled.
    """

    checkpointed = ("mean", "scale", "_sums", "_squares", "_count")

    def __init__(self, features: int, raw: bool = False) -> None:
        self._frozen = raw
        self.mean = np.zeros(features)
        self.scale = np.ones(features)
        self._sums = np.zeros(features)  # The sum of the offsets from the mean.
        self._squares = np.zeros(features)  # The sum of their squares.
        self._count = 0

    def apply(self, rows: Array, out: Array) -> None:
        """Write the standardised ``rows`` into ``out``, and count them towards the next ``refresh``."""
        _normalise(np.ascontiguousarray(rows, np.float64), self.mean, self.scale, out, self._sums, self._squares)
        self._count += len(rows)

    def standardise(self, rows: Array) -> Array:
        """Do as ``apply`` does, into a new array of float32, and return that."""
        standardised = np.empty(rows.shape, np.float32)
        self.apply(rows, standardised)
        return standardised

    @property
    def moving(self) -> Array:
        """Whether each feature has been seen to vary."""
        return self._squares > self._count * (_ROUNDING * self.mean) ** 2

    def freeze(self, mean: Array, scale: Array) -> None:
        """Use this mean and scale from now on, whatever is observed."""
        self._frozen = True
        self.mean = mean.copy()
        self.scale = scale.copy()

    def leave_raw(self, columns: slice) -> None:
        """Leave some columns, such as an action mask, unscaled until the next ``refresh``."""
        self.mean[columns] = 0.0
        self.scale[columns] = 1.0
        self._squares[columns] = 0.0

    def refresh(self) -> None:
        """Bring ``mean`` and ``scale`` up to date with all the rows that ``apply`` has been given."""
        if self._frozen:
            return
        shift = self._sums / self._count
        self.mean = self.mean + shift
        self._squares = np.maximum(self._squares - self._count * shift**2, 0.0)
        self._sums[:] = 0.0
        deviation = np.sqrt(self._squares / self._count)
        # A feature that never moved is left unscaled: rounding noise in it must not be blown up.
        self.scale = 1 / np.where(deviation > _ROUNDING * np.abs(self.mean), deviation, 1.0)


class ReturnScale(Checkpointed):
    """Divides each signal by the root mean square of its discounted sum, so that values are of order 1."""

    checkpointed = ("_running", "_squares", "_count")

    def __init__(self, slots: int, signals: int) -> None:
        self._running = np.zeros((slots, signals))  # The discounted sums so far.
        self._squares = np.zeros(signals)
        self._count = 0

    def apply(self, signals: Array, terminated: Array, gamma: float) -> Array:
        """Update the statistics with ``signals[step, slot, signal]``, and return those signals scaled.

        A sum runs on past a time limit, as a value does. Otherwise values in short episodes would be far above 1.
        """
        sums = np.empty_like(signals)
        for t in range(len(signals)):
            sums[t] = gamma * self._running + signals[t]
            self._running = sums[t] * ~terminated[t, :, None]
        self._squares = self._squares + np.einsum("tsk,tsk->k", sums, sums)
        self._count += terminated.size
        return signals / self.sizes

    @property
    def sizes(self) -> Array:
        """The root mean square of each signal's discounted sum, or 1 for a signal that has always been 0."""
        return np.sqrt(np.where(self._squares > 0, self._squares / max(self._count, 1), 1.0))
