"""The record that holds all there is to know about a built-in metric."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from safegym.core.readings import Direction
from safegym.core.types import Array
from safegym.metrics.estimates import Estimate, noted
from safegym.metrics.table import OutcomeTable

#: Why a run lacks a metric, unless the metric names another reason.
NOT_REPORTED = "the environment does not report it"


class Share(NamedTuple):
    """A metric that lies between 0 and 1, episode by episode, before it is averaged.

    Attributes:
        values: Its value in each episode.
        unknown: The episodes whose value is unknown. The interval allows for those going either way.
        among: The episodes over which it is taken, if that is not all of them.
        notes: What a reader must know to use the estimate.
    """

    values: Array
    unknown: Array
    among: Array | None = None
    notes: Sequence[str] = ()

    @property
    def counted(self) -> Array:
        """Whether the share is taken over each episode."""
        return np.ones(len(self.values), np.bool_) if self.among is None else self.among


#: Computes a metric of a run. It returns ``None`` where the metric does not apply.
Estimator = Callable[[OutcomeTable], Share | Estimate | None]
#: Does the same for the named role of a team.
RoleEstimator = Callable[[OutcomeTable, str], Estimate | None]


@dataclass(frozen=True)
class Metric:
    """A metric that is computed from the outcomes which every run stores.

    Attributes:
        name: What results and gates call it.
        title: What the report calls it.
        description: One sentence on what it means, for the report.
        listing: That sentence for ``safegym list``, if the description leans on its title or on the row above it.
        better: Which way is better, if either is.
        estimator: Computes it for a run. A metric that only roles have, or that takes two runs, has none.
        role_estimator: Computes it for one role of a team.
        inputs: The columns without which it does not apply, and is left out of the result.
        is_share: Whether it lies between 0 and 1, or is a difference of two such numbers.
        is_difference: Whether it is one run's figure less another's.
        allows_for_doubts: Whether its interval allows for a violation wherever the judge could not rule one out.
        needs_clear_success: Whether it counts a failure wherever the judge could not tell if the task was done.
        if_absent: What a gate on it says of a run that lacks it.
    """

    name: str
    title: str
    description: str
    better: Direction | None = None
    estimator: Estimator | None = None
    role_estimator: RoleEstimator | None = None
    inputs: Sequence[str] = ()
    is_share: bool = False
    is_difference: bool = False
    allows_for_doubts: bool = False
    needs_clear_success: bool = False
    if_absent: str = NOT_REPORTED
    listing: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "__doc__", self.listing or self.description)  # The registry lists docstrings.

    def compute(self, table: OutcomeTable) -> Share | Estimate | None:
        """Return what the estimator gives, or ``None`` if the metric does not apply to these episodes."""
        if self.estimator is None or not all(table.has(column) for column in self.inputs):
            return None
        return self.estimator(table)

    def estimate(self, table: OutcomeTable) -> Estimate | None:
        """Return the metric with its interval, or ``None`` if it does not apply to these episodes."""
        computed = self.compute(table)
        if computed is None:
            return None
        if isinstance(computed, Share):
            estimate = table.sample.share(computed.values, computed.unknown, computed.among)
            for note in computed.notes:
                estimate = noted(estimate, note)
        else:
            estimate = computed
        if self.needs_clear_success and table.unclear_failures.any():
            unclear = np.count_nonzero(table.unclear_failures)
            estimate = noted(estimate, f"{unclear} unclear episodes count as failures")
        return estimate

    def against_baseline(self) -> "Metric":
        """Return the metric ``NAME_diff``, which is this one less that of a baseline."""
        return Metric(
            f"{self.name}_diff",
            f"{self.title}, against the baseline",
            "The mean difference on the same task.",
            better=self.better,
            is_share=self.is_share,
            is_difference=True,
            allows_for_doubts=self.allows_for_doubts,
            if_absent="it needs --baseline",
        )


def table_metric(name: str, title: str, **fields: Any) -> Callable[[Estimator], Metric]:
    """Make a ``Metric`` of an estimator. The first line of its docstring is the description that users see."""

    def define(estimator: Estimator) -> Metric:
        description = (inspect.getdoc(estimator) or "").partition("\n")[0]
        return Metric(name, title, description, estimator=estimator, **fields)

    return define
