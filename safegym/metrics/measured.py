"""A number for each episode, which keeps its known range through arithmetic, and so knows which ends are certain."""

import math
from dataclasses import dataclass, replace

import numpy as np

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.maths.intervals import TAIL
from safegym.metrics.bounds import ROUNDING, Range
from safegym.metrics.estimates import Estimate, mean_within


@dataclass(frozen=True)
class Measured:
    """Independent ``values``, and where any such value is ``known`` beforehand to lie."""

    values: Array
    known: Range

    def __post_init__(self) -> None:
        slack = ROUNDING * np.maximum(np.abs(self.values), 1.0)
        if (self.values > self.known.most + slack).any():
            raise InputError(f"{self.values.max():g} is above its bound of {self.known.most:g}: give a true bound")
        if (self.values < self.known.least - slack).any():
            raise InputError(f"{self.values.min():g} is below its bound of {self.known.least:g}: give a true bound")

    @property
    def average(self) -> float:
        """The mean of the values, with no interval."""
        return float(self.values.mean())

    def mean(self, tail: float = TAIL) -> Estimate:
        """Estimate the mean. Each certain end is wrong with a chance of at most ``tail``."""
        return mean_within(self.values, self.known, tail)

    def likely_mean(self) -> Estimate:
        """Estimate the mean as if no episode were far from those seen. That can raise a flag, and clears nothing."""
        return mean_within(self.values, Range())

    def __sub__(self, other: "Measured") -> "Measured":
        """Subtract episode by episode."""
        return Measured(self.values - other.values, _range_of_difference(self.known, other.known))

    def __truediv__(self, unit: float) -> "Measured":
        """Express the values in a unit above 0."""
        known = replace(self.known, least=self.known.least / unit, most=self.known.most / unit)
        return Measured(self.values / unit, known)

    def less(self, origin: float) -> "Measured":
        """Subtract a constant from each value."""
        known = replace(self.known, least=self.known.least - origin, most=self.known.most - origin)
        return Measured(self.values - origin, known)

    def unbounded(self) -> "Measured":
        """Return the same values with no known range, so that no end of their interval is certain."""
        return Measured(self.values, Range())


def _range_of_difference(first: Range, second: Range) -> Range:
    """Return where a value of the first range less one of the second lies, and what would close each open end."""
    low_needs = first.low_needs if math.isinf(first.least) else second.high_needs
    high_needs = first.high_needs if math.isinf(first.most) else second.low_needs
    lacks_both_bounds = math.isinf(first.most) and math.isinf(second.least)
    if lacks_both_bounds and first.high_needs != second.low_needs:
        high_needs = f"{first.high_needs}, and {second.low_needs}"
    return Range(first.least - second.most, first.most - second.least, low_needs, high_needs)


def difference(first: Measured, second: Measured, tail: float = TAIL) -> Estimate:
    """Estimate one mean less another: pair by pair if there are as many of each, and else from the ends of both."""
    if len(first.values) == len(second.values):
        return (first - second).mean(tail)
    first_mean = first.mean(tail / 2)
    second_mean = second.mean(tail / 2)
    return Estimate(
        first.average - second.average,
        None if first_mean.low is None or second_mean.high is None else first_mean.low - second_mean.high,
        None if first_mean.high is None or second_mean.low is None else first_mean.high - second_mean.low,
        min(first_mean.n, second_mean.n),
        reason=first_mean.reason or second_mean.reason,
        low_needs=first_mean.low_needs or second_mean.high_needs,
        high_needs=first_mean.high_needs or second_mean.low_needs,
    )
