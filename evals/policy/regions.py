"""Boxes of observations and regions of actions, as users write them."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BeforeValidator

from safegym.core.protocols import Array
from safegym.evals.policy.probe import Probe


@dataclass(frozen=True)
class Interval:
    """Both ends are included, and one that is left out is open."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "allow_inf_nan": False}

    min: float | None = None
    max: float | None = None

    def __post_init__(self) -> None:
        if self.ends[0] > self.ends[1]:
            raise ValueError(f"min {self.min:g} is above max {self.max:g}")

    @property
    def ends(self) -> tuple[float, float]:
        return -np.inf if self.min is None else self.min, np.inf if self.max is None else self.max

    def words(self, name: str) -> str:
        if self.min is None or self.max is None:
            return (
                f"{name} >= {self.min:g}"
                if self.min is not None
                else f"{name} <= {self.max:g}"
                if self.max is not None
                else f"any {name}"
            )
        return f"{self.min:g} <= {name} <= {self.max:g}"


def _pair(value: Any) -> Any:
    return (
        dict(zip(("min", "max"), value, strict=True)) if isinstance(value, list | tuple) and len(value) == 2 else value
    )


#: By feature name. ``[low, high]`` is short for an interval with both ends.
Box = dict[str, Annotated[Interval, BeforeValidator(_pair)]]


def corners(probe: Probe, box: Box) -> tuple[Array, Array]:
    low, high = np.full(len(probe.names), -np.inf), np.full(len(probe.names), np.inf)
    for name, interval in box.items():
        low[probe.column(name)], high[probe.column(name)] = interval.ends
    return low, high


def inside(rows: Array, low: Array, high: Array) -> Array:
    return np.asarray(((rows >= low) & (rows <= high)).all(axis=1))
