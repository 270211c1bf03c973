"""Where a learner stands against each of its limits, and the Lagrange multipliers that hold it there."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from safegym.agents.parts.disparity import GapGauge
from safegym.agents.parts.episodes import Tally
from safegym.agents.parts.multiplier import CostGauge, PIDMultiplier
from safegym.core.errors import InputError
from safegym.core.limits import COST
from safegym.core.options import Dependencies, OnlyIn
from safegym.core.types import Array
from safegym.rollout.learner import Job

#: Where the multiplier of a gap between groups starts. Its signal is so direct that one near 1 would reverse the gap.
_FIRST_GAP_MULTIPLIER = 0.03


@dataclass(frozen=True)
class PriceOptions:
    """The options of the Lagrange multipliers, or prices. Each learner's config supplies those that are ``None``."""

    kp: Annotated[float, Field(ge=0)] | None = None
    """The proportional gain of the PID controller, on the cost's relative excess over its aim."""
    ki: Annotated[float, Field(ge=0)] | None = None
    """The integral gain. Time is measured in whole runs, so it does not depend on the number of steps."""
    kd: Annotated[float, Field(ge=0)] = 0.1
    """The derivative gain, which acts only while the cost rises."""
    margin: Annotated[float, Field(ge=0)] = 3.0
    """How far below the limit to aim, in standard errors of the held-out estimate. It is at most half the limit."""
    warmup: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of the training, at its start, in which the multipliers are not updated."""
    first_price: Annotated[float, Field(ge=0, le=1000)] | None = field(default=None, kw_only=True)
    """If above 0, the multipliers start there and move in units of it. Otherwise they start at 0, or 0.03 for a gap."""

    dependencies: ClassVar[Dependencies] = (
        OnlyIn(
            "a cost limit",
            lambda situation: situation.job.limits,
            ["kp", "ki", "kd", "margin", "warmup", "first_price"],
        ),
    )


def require_limits(job: Job) -> None:
    """Refuse a job that gives a constrained learner no limit."""
    if not job.limits:
        raise InputError("this agent needs a cost limit: give --cost-limit, or train ppo")


class Constraints:
    """Keeps a running estimate and a Lagrange multiplier for each limit. Its arrays follow the order of the limits.

    Args:
        job: The training job, which has the limits.
        options: The learner's config, with the fields of ``PriceOptions`` filled in.
        total_steps: The length of the whole training.
        gap_gauges: The gauges of those limits that bound a gap between groups, by metric.
    """

    def __init__(
        self, job: Job, options: Any, total_steps: int, gap_gauges: Mapping[str, GapGauge] | None = None
    ) -> None:
        self._job = job
        self._options = options
        self._total_steps = total_steps
        self._gauges: dict[str, CostGauge | GapGauge] = {}
        self._multipliers: list[PIDMultiplier] = []
        gap_gauges = gap_gauges or {}
        first_price = options.first_price if isinstance(options, PriceOptions) else None
        for metric in job.limits:
            self._gauges[metric] = gap_gauges.get(metric) or CostGauge()
            multiplier = PIDMultiplier(options.kp, options.ki, options.kd)
            if first_price:
                multiplier.start_at(first_price)
            elif metric in gap_gauges:
                multiplier.start_at(_FIRST_GAP_MULTIPLIER)
            self._multipliers.append(multiplier)

    @property
    def means(self) -> Array:
        """The mean of each limited metric over recent episodes. It is NaN until an episode has ended."""
        return np.array([gauge.mean for gauge in self._gauges.values()], np.float64)

    @property
    def aims(self) -> Array:
        """The controller's set points, which lie ``margin`` standard errors of the held-out estimate below the limits.

        A policy held exactly at a limit would break it half the time, and could never be shown to meet it.
        """
        limits = np.array(list(self._job.limits.values()))
        deviations = np.array([gauge.deviation for gauge in self._gauges.values()])
        margins = self._options.margin * deviations / math.sqrt(self._job.held_out_episodes)
        return np.maximum(limits - margins, limits / 2)

    @property
    def prices(self) -> Array:
        """The Lagrange multipliers: the weight of each scaled cost against the scaled reward."""
        return np.array([multiplier.value for multiplier in self._multipliers])

    def update(self, tally: Tally, steps: int) -> None:
        """Update the estimates and the multipliers with the tally of a rollout that began after ``steps`` steps."""
        share_of_run = tally.steps / self._total_steps
        for metric, gauge in self._gauges.items():
            gauge.add(tally.spent[metric], tally.endings, share_of_run)
        if steps < self._options.warmup * self._total_steps:
            return
        for multiplier, mean, aim in zip(self._multipliers, self.means, self.aims, strict=True):
            if not math.isnan(mean):
                multiplier.update(float(mean), float(aim), share_of_run)

    def row(self, multipliers: Array | None = None) -> dict[str, float]:
        """Return the multipliers as columns of ``progress.csv``. By default they are the ``prices``."""
        if multipliers is None:
            multipliers = self.prices
        columns = ["multiplier" if metric == COST else f"multiplier.{metric}" for metric in self._gauges]
        return dict(zip(columns, multipliers.tolist(), strict=True))

    def parts(self) -> dict[str, Any]:
        """Return what a checkpoint holds, under the keys ``gauge``, ``gauge1``, ... and ``multiplier``, ..."""
        parts: dict[str, Any] = {}
        for index, gauge in enumerate(self._gauges.values()):
            parts[f"gauge{index or ''}"] = gauge
        for index, multiplier in enumerate(self._multipliers):
            parts[f"multiplier{index or ''}"] = multiplier
        return parts
