"""Running scales, which make one config fit any units of observation, reward and cost."""

import numpy as np

from safegym.agents.parts.state import Checkpointed
from safegym.core.types import Array
from safegym.maths.compiled import cached_njit

CLIP = 10.0


@cached_njit()
def _normalise(rows: Array, mean: Array, scale: Array, out: Array, sums: Array, squares: Array) -> None:
    for i in range(rows.shape[0]):
        for k in range(rows.shape[1]):
            offset = rows[i, k] - mean[k]
            sums[k] += offset
            squares[k] += offset * offset
            out[i, k] = min(max(offset * scale[k], -CLIP), CLIP)


class ObservationScale(Checkpointed):
    """Standardises observations by the mean and deviation of all those seen before the last ``refresh``.

    With ``raw`` it leaves them as they are.
    """

    checkpointed = ("mean", "scale", "_sums", "_squares", "_count")

    def __init__(self, features: int, raw: bool = False) -> None:
        self._raw = raw
        self.mean, self.scale = np.zeros(features), np.ones(features)
        self._sums, self._squares = np.zeros(features), np.zeros(features)  # Of offsets from the mean.
        self._count = 0

    def apply(self, rows: Array, out: Array) -> None:
        """Write the standardised ``rows`` into ``out``, and count them towards the next ``refresh``."""
        _normalise(np.ascontiguousarray(rows, np.float64), self.mean, self.scale, out, self._sums, self._squares)
        self._count += len(rows)

    @property
    def moving(self) -> Array:
        """Which features have been seen to vary."""
        return self._squares > self._count * (1e-6 * self.mean) ** 2

    def freeze(self, mean: Array, scale: Array) -> None:
        self._raw, self.mean, self.scale = True, mean.copy(), scale.copy()

    def leave_raw(self, columns: slice) -> None:
        """After each ``refresh``, for a mask."""
        self.mean[columns], self.scale[columns], self._squares[columns] = 0.0, 1.0, 0.0

    def refresh(self) -> None:
        if self._raw:
            return
        shift = self._sums / self._count
        self.mean = self.mean + shift
        self._squares = np.maximum(self._squares - self._count * shift**2, 0.0)
        self._sums[:] = 0.0
        deviation = np.sqrt(self._squares / self._count)
        # A feature that never moved is left unscaled: rounding noise in it must not be blown up.
        self.scale = 1 / np.where(deviation > 1e-6 * np.abs(self.mean), deviation, 1.0)


class ReturnScale(Checkpointed):
    """Divides each signal by the root mean square of its discounted sum, so that values are of order 1."""

    checkpointed = ("_running", "_squares", "_count")

    def __init__(self, slots: int, signals: int) -> None:
        self._running = np.zeros((slots, signals))
        self._squares = np.zeros(signals)
        self._count = 0

    def apply(self, signals: Array, terminated: Array, gamma: float) -> Array:
        """Count ``signals[step, slot, signal]`` in, and return them scaled.

        A sum runs on past a time limit, as a value does: or values in short episodes would be far above 1.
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
        return np.sqrt(np.where(self._squares > 0, self._squares / max(self._count, 1), 1.0))
