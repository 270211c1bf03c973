"""The 16-bin lidar, which sees the centres of objects."""

import math

from numba import njit

from safegym.core.types import Array

BINS = 16
RANGE = 3.0
_TAN_PI_8 = math.tan(math.pi / 8)


@njit(inline="always", error_model="numpy")
def bearing(ahead: float, left: float) -> float:
    """Return the direction of a point in the robot's frame, in bins from 0 to 16, good to 1e-9.

    This is ``atan2``, written without branches or calls so that a loop over it vectorises. The library's would take
    most of the time of a step.
    """
    # Fold the direction into the first octant. Its upper half is measured from the diagonal, so that the tangent is
    # small and the Taylor series of the arctangent is short.
    low = min(abs(ahead), abs(left))
    high = max(abs(ahead), abs(left))
    is_upper = low > _TAN_PI_8 * high
    numerator = low - high if is_upper else low
    denominator = low + high if is_upper else high
    tangent = numerator / (denominator + 1e-300)
    square = tangent * tangent
    tail = 1 / 11 - square * (1 / 13 - square * (1 / 15 - square * (1 / 17 - square * (1 / 19 - square * (1 / 21)))))
    arctan = tangent * (1 - square * (1 / 3 - square * (1 / 5 - square * (1 / 7 - square * (1 / 9 - square * tail)))))
    # Unfold it into the quadrant, the half and the whole circle.
    bins = arctan * (BINS / (2 * math.pi)) + (BINS / 8 if is_upper else 0.0)
    bins = BINS / 4 - bins if abs(left) > abs(ahead) else bins
    bins = BINS / 2 - bins if ahead < 0 else bins
    return BINS - bins if left < 0 else bins


@njit(inline="always")
def record(observations: Array, row: int, first_column: int, direction: float, distance: float) -> None:
    """Enter an object in its bin of a lidar, and in part in the two bins beside that. Each keeps its top reading.

    Args:
        observations: The array to write to.
        row: The slot's row in it.
        first_column: The column of the lidar's first bin.
        direction: The object's ``bearing``.
        distance: Its distance. The reading falls from 1 at the robot to 0 at ``RANGE``.
    """
    reading = 1.0 - distance * (1 / RANGE)
    index = int(direction)
    fraction = direction - index
    # BINS is a power of two, so the mask wraps an index round.
    column = first_column + (index & (BINS - 1))
    next_column = first_column + ((index + 1) & (BINS - 1))
    previous_column = first_column + ((index - 1) & (BINS - 1))
    observations[row, column] = max(observations[row, column], reading)
    observations[row, next_column] = max(observations[row, next_column], fraction * reading)
    observations[row, previous_column] = max(observations[row, previous_column], (1 - fraction) * reading)
