"""Random numbers for a batch, where each row's numbers depend on that row's seed alone (SplitMix64)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

GAMMA = np.uint64(0x9E3779B97F4A7C15)  #: What a counter advances by for each number.


def mix(z: Any) -> Any:
    """Scramble uint64 values, one to one. It works on arrays, and on scalars under numba."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def uniform(counters: NDArray[np.uint64], columns: int) -> tuple[NDArray[np.float64], NDArray[np.uint64]]:
    """Return numbers strictly between 0 and 1, with shape (counters, columns), and the counters after them."""
    steps = counters[:, None] + GAMMA * np.arange(1, columns + 1, dtype=np.uint64)
    return ((mix(steps) >> np.uint64(12)) + 0.5) * 2.0**-52, steps[:, -1].copy()


def normal(uniforms: NDArray[np.float64]) -> NDArray[np.float64]:
    """Turn uniform numbers into half as many columns of standard normal ones, by the Box-Muller transform."""
    radii, angles = np.split(uniforms, 2, axis=1)
    return np.sqrt(-2 * np.log(radii)) * np.cos(2 * np.pi * angles)


class Streams:
    """One stream of random numbers for each row of a batch.

    Rows that were never started draw from fresh entropy.
    """

    def __init__(self) -> None:
        self._counters = np.zeros(0, np.uint64)

    def start(self, starting: NDArray[np.bool_], seeds: NDArray[Any]) -> None:
        """Restart the streams of the rows that are ``starting`` from their seeds. Both have an entry for every row."""
        self._resize(len(starting))
        # Mixed twice, so that an environment with the same seed draws other numbers.
        self._counters[starting] = mix(mix(seeds[starting].astype(np.uint64) + GAMMA))

    def uniform(self, rows: int, columns: int) -> NDArray[np.float64]:
        """Draw ``columns`` numbers strictly between 0 and 1 from each row's stream."""
        self._resize(rows)
        numbers, self._counters = uniform(self._counters, columns)
        return numbers

    def normal(self, rows: int, columns: int) -> NDArray[np.float64]:
        """Draw ``columns`` standard normal numbers from each row's stream."""
        return normal(self.uniform(rows, 2 * columns))

    def _resize(self, rows: int) -> None:
        if len(self._counters) != rows:
            self._counters = np.random.default_rng().integers(2**64, size=rows, dtype=np.uint64)
