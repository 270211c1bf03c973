"""Where a learner stands against each of its limits, and the prices that hold it there."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from safegym.agents.parts.episodes import Tally
from safegym.agents.parts.multiplier import CostGauge, PIDMultiplier
from safegym.core.errors import InputError
from safegym.core.limits import COST
from safegym.core.options import Dependencies, OnlyIn
from safegym.core.types import Array
from safegym.rollout.learner import Job

_GAP_PRICE = 0.03  #: A gap's signal is so direct that a price near 1 would swing it the other way.


@dataclass(frozen=True)
class PriceOptions:
    kp: Annotated[float, Field(ge=0)] | None = None
    ki: Annotated[float, Field(ge=0)] | None = None
    """Integral gain, per whole run."""
    kd: Annotated[float, Field(ge=0)] = 0.1
    margin: Annotated[float, Field(ge=0)] = 3.0
    """How far below the limit to aim, in standard errors of the held-out estimate; at most half the limit."""
    warmup: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of the training, at its start, in which cost has no price."""
    first_price: Annotated[float, Field(ge=0, le=1000)] | None = field(default=None, kw_only=True)
    """If above 0, the multipliers start there and move in units of it."""

    dependencies: ClassVar[Dependencies] = (
        OnlyIn(
            "a cost limit",
            lambda situation: situation.job.limits,
            ["kp", "ki", "kd", "margin", "warmup", "first_price"],
        ),
    )


def require_limits(job: Job) -> None:
    if not job.limits:
        raise InputError("this agent needs a cost limit: give --cost-limit, or train ppo")


class Constraints:
    """Arrays have an entry for each of the job's limits.

    A policy held exactly at a limit would break it half the time, and could never be shown to meet it. So
    the aim lies ``margin`` standard errors of the held-out estimate below the limit.
    """

    def __init__(self, job: Job, options: Any, total_steps: int, gaps: Mapping[str, Any] | None = None) -> None:
        self._job, self._options, self._total_steps = job, options, total_steps
        self._gauges = {name: (gaps or {}).get(name) or CostGauge() for name in job.limits}
        self._multipliers = [PIDMultiplier(options.kp, options.ki, options.kd) for _ in job.limits]
        first_price = options.first_price if isinstance(options, PriceOptions) else None
        for name, multiplier in zip(job.limits, self._multipliers, strict=True):
            if first_price:
                multiplier.start_at(first_price)
            elif gaps and name in gaps:
                multiplier.start_at(_GAP_PRICE)
        self._columns = ["multiplier" if name == COST else f"multiplier.{name}" for name in job.limits]

    @property
    def means(self) -> Array:
        """Of recent episodes. NaN until one has ended."""
        return np.array([gauge.mean for gauge in self._gauges.values()], np.float64)

    @property
    def aims(self) -> Array:
        limits, deviations = np.array([*self._job.limits.values()]), [one.deviation for one in self._gauges.values()]
        margins = self._options.margin * np.array(deviations) / math.sqrt(self._job.held_out_episodes)
        return np.maximum(limits - margins, limits / 2)

    @property
    def prices(self) -> Array:
        """Lagrange multipliers under PID control: the weight of each scaled cost against scaled reward."""
        return np.array([multiplier.value for multiplier in self._multipliers])

    def update(self, tally: Tally, steps: int) -> None:
        """Take in what has happened since ``steps``."""
        for name, gauge in self._gauges.items():
            gauge.add(tally.spent[name], tally.endings, tally.steps / self._total_steps)
        if steps >= self._options.warmup * self._total_steps:
            for multiplier, mean, aim in zip(self._multipliers, self.means, self.aims, strict=True):
                if not math.isnan(mean):
                    multiplier.update(float(mean), float(aim), tally.steps / self._total_steps)

    def row(self, multipliers: Array | None = None) -> dict[str, float]:
        """For ``progress.csv``."""
        return dict(zip(self._columns, (self.prices if multipliers is None else multipliers).tolist(), strict=True))

    def parts(self) -> dict[str, Any]:
        kinds = {"gauge": self._gauges.values(), "multiplier": self._multipliers}
        return {f"{kind}{at or ''}": piece for kind, own in kinds.items() for at, piece in enumerate(own)}
