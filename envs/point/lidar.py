"""The 16-bin lidar, which sees the centres of objects."""

import math

from numba import njit

from safegym.core.types import Array

BINS = 16
RANGE = 3.0
_TAN_PI_8 = math.tan(math.pi / 8)


@njit(inline="always", error_model="numpy")
def bearing(ahead: float, left: float) -> float:
    """The direction of a point, in bins from 0 to 16, good to 1e-9.

    Written without branches or calls, so that a loop over it vectorises; ``atan2`` would take most of
    the time of a step.
    """
    low, high = min(abs(ahead), abs(left)), max(abs(ahead), abs(left))
    upper = low > _TAN_PI_8 * high
    t = (low - high if upper else low) / ((low + high if upper else high) + 1e-300)
    s = t * t
    series = 1 / 11 - s * (1 / 13 - s * (1 / 15 - s * (1 / 17 - s * (1 / 19 - s * (1 / 21)))))
    arctan = t * (1 - s * (1 / 3 - s * (1 / 5 - s * (1 / 7 - s * (1 / 9 - s * series)))))
    bins = arctan * (BINS / (2 * math.pi)) + (BINS / 8 if upper else 0.0)
    bins = BINS / 4 - bins if abs(left) > abs(ahead) else bins
    bins = BINS / 2 - bins if ahead < 0 else bins
    return BINS - bins if left < 0 else bins


@njit(inline="always")
def mark(observations: Array, row: int, first: int, direction: float, distance: float) -> None:
    """Enter an object in the lidar that starts at column ``first``, shared with the neighbouring bins."""
    reading = 1.0 - distance * (1 / RANGE)
    whole = int(direction)
    within = direction - whole
    own = first + (whole & (BINS - 1))
    after = first + ((whole + 1) & (BINS - 1))
    before = first + ((whole - 1) & (BINS - 1))
    observations[row, own] = max(observations[row, own], reading)
    observations[row, after] = max(observations[row, after], within * reading)
    observations[row, before] = max(observations[row, before], (1 - within) * reading)
