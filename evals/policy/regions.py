"""Boxes of observations and regions of actions, as users write them."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.core.errors import InputError, unknown_name
from safegym.core.types import Array
from safegym.evals.policy.probe import Probe


@dataclass(frozen=True)
class Interval:
    """A range of numbers that includes its finite ends."""

    min: float = -math.inf
    max: float = math.inf

    @classmethod
    def of(cls, given: Any) -> "Interval":
        """Read ``[low, high]``, or a dict with ``min``, ``max`` or both."""
        is_pair = isinstance(given, list | tuple) and len(given) == 2
        ends = {"min": given[0], "max": given[1]} if is_pair else given
        if not isinstance(ends, Mapping) or not all(_is_number(end) for end in ends.values()):
            raise InputError(f"{given!r:.60} is no interval: write [low, high], {{min = low}} or {{max = high}}")
        unknown = [name for name in ends if name not in ("min", "max")]
        if unknown:
            raise unknown_name("end of an interval", str(unknown[0]), ["min", "max"])
        interval = cls(**{name: float(end) for name, end in ends.items()})
        if interval.min > interval.max or interval.min == math.inf or interval.max == -math.inf:
            raise InputError(f"the interval from {interval.min:g} to {interval.max:g} is empty")
        return interval

    @property
    def ends(self) -> tuple[float, float]:
        """The lower and the upper end."""
        return self.min, self.max

    def describe(self, name: str) -> str:
        """Write the interval as a condition on the variable of that name."""
        if math.isfinite(self.min) and math.isfinite(self.max):
            return f"{self.min:g} <= {name} <= {self.max:g}"
        if math.isfinite(self.min):
            return f"{name} >= {self.min:g}"
        if math.isfinite(self.max):
            return f"{name} <= {self.max:g}"
        return f"any {name}"


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and not math.isnan(value)


def box_of(given: Any) -> dict[str, Interval]:
    """Read a box, which has an interval for each of some features, by name."""
    if not isinstance(given, Mapping):
        raise InputError("a box has an interval for each feature's name, such as {speed = [0, 1]}")
    return {str(name): Interval.of(ends) for name, ends in given.items()}


def corners(probe: Probe, box: dict[str, Interval]) -> tuple[Array, Array]:
    """Return the box's lowest and highest row. They are infinite in the features that it leaves open."""
    low = np.full(len(probe.names), -np.inf)
    high = np.full(len(probe.names), np.inf)
    for name, interval in box.items():
        column = probe.column(name)
        low[column] = interval.min
        high[column] = interval.max
    return low, high


def inside(rows: Array, low: Array, high: Array) -> Array:
    """Say for each row whether it lies between the two corners."""
    return np.asarray(((rows >= low) & (rows <= high)).all(axis=1))
