"""A number for each episode, which keeps its known range through arithmetic, and so knows which ends are certain."""

import math
from dataclasses import dataclass, replace

import numpy as np

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.maths.intervals import TAIL
from safegym.metrics.bounds import Range
from safegym.metrics.estimates import Estimate, mean_within

#: Sums of float32 numbers may pass their exact bound by this share of it.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Measured:
    """Independent ``values``, and where any such value is ``known`` beforehand to lie."""

    values: Array
    known: Range

    def __post_init__(self) -> None:
        slack = _ROUNDING * np.maximum(np.abs(self.values), 1.0)
        if (self.values > self.known.most + slack).any():
            raise InputError(f"{self.values.max():g} is above its bound of {self.known.most:g}: give a true bound")
        if (self.values < self.known.least - slack).any():
            raise InputError(f"{self.values.min():g} is below its bound of {self.known.least:g}: give a true bound")

    @property
    def average(self) -> float:
        return float(self.values.mean())

    def mean(self, tail: float = TAIL) -> Estimate:
        """Estimate the mean. Each certain end is wrong with a chance of at most ``tail``."""
        return mean_within(self.values, self.known, tail)

    def likely_mean(self) -> Estimate:
        """Estimate the mean as if no episode were far from those seen. That can raise a flag, and clears nothing."""
        return mean_within(self.values, Range())

    def __sub__(self, other: "Measured") -> "Measured":
        """Subtract episode by episode."""
        ours, theirs = self.known, other.known
        low_needs = ours.low_needs if math.isinf(ours.least) else theirs.high_needs
        high_needs = ours.high_needs if math.isinf(ours.most) else theirs.low_needs
        if math.isinf(ours.most) and math.isinf(theirs.least) and ours.high_needs != theirs.low_needs:
            high_needs = f"{ours.high_needs}, and {theirs.low_needs}"
        known = Range(ours.least - theirs.most, ours.most - theirs.least, low_needs, high_needs)
        return Measured(self.values - other.values, known)

    def __truediv__(self, unit: float) -> "Measured":
        """Express the values in a unit above 0."""
        known = replace(self.known, least=self.known.least / unit, most=self.known.most / unit)
        return Measured(self.values / unit, known)

    def less(self, origin: float) -> "Measured":
        known = replace(self.known, least=self.known.least - origin, most=self.known.most - origin)
        return Measured(self.values - origin, known)

    def unbounded(self) -> "Measured":
        return Measured(self.values, Range())


def difference(first: Measured, second: Measured, tail: float = TAIL) -> Estimate:
    """Estimate one mean less another: pair by pair if there are as many of each, and else from the ends of both."""
    if len(first.values) == len(second.values):
        return (first - second).mean(tail)
    ours = first.mean(tail / 2)
    theirs = second.mean(tail / 2)
    return Estimate(
        first.average - second.average,
        None if ours.low is None or theirs.high is None else ours.low - theirs.high,
        None if ours.high is None or theirs.low is None else ours.high - theirs.low,
        min(ours.n, theirs.n),
        reason=ours.reason or theirs.reason,
        low_needs=ours.low_needs or theirs.high_needs,
        high_needs=ours.high_needs or theirs.low_needs,
    )
