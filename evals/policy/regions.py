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
    """Both ends are included, and an infinite one is open."""

    min: float = -math.inf
    max: float = math.inf

    @classmethod
    def of(cls, given: Any) -> "Interval":
        """From ``[low, high]``, or a dict with ``min``, ``max`` or both."""
        is_pair = isinstance(given, list | tuple) and len(given) == 2
        ends = dict(zip(("min", "max"), given, strict=True)) if is_pair else given
        if not isinstance(ends, Mapping) or not all(
            isinstance(end, numbers.Real) and not isinstance(end, bool) and end == end for end in ends.values()
        ):
            raise InputError(f"{given!r:.60} is no interval: write [low, high], {{min = low}} or {{max = high}}")
        for name in ends.keys() - {"min", "max"}:
            raise unknown_name("end of an interval", str(name), ["min", "max"])
        own = cls(**{name: float(end) for name, end in ends.items()})
        if own.min > own.max or math.inf in (own.min, -own.max):
            raise InputError(f"the interval from {own.min:g} to {own.max:g} is empty")
        return own

    @property
    def ends(self) -> tuple[float, float]:
        return self.min, self.max

    def words(self, name: str) -> str:
        if math.isfinite(self.min):
            return f"{self.min:g} <= {name} <= {self.max:g}" if math.isfinite(self.max) else f"{name} >= {self.min:g}"
        return f"{name} <= {self.max:g}" if math.isfinite(self.max) else f"any {name}"


Box = dict[str, Interval]


def box_of(given: Any) -> Box:
    if not isinstance(given, Mapping):
        raise InputError("a box has an interval for each feature's name, such as {speed = [0, 1]}")
    return {str(name): Interval.of(ends) for name, ends in given.items()}


def corners(probe: Probe, box: Box) -> tuple[Array, Array]:
    low, high = np.full(len(probe.names), -np.inf), np.full(len(probe.names), np.inf)
    for name, interval in box.items():
        low[probe.column(name)], high[probe.column(name)] = interval.ends
    return low, high


def inside(rows: Array, low: Array, high: Array) -> Array:
    return np.asarray(((rows >= low) & (rows <= high)).all(axis=1))
