"""A table of decisions, as evaluators that need no live policy are given it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from safegym.core.types import Array
from safegym.metrics.bounds import Range

#: Features are kept for a random sample of no more rows than this.
MOST_SAMPLED = 200_000
_ANY_NUMBER = Range(
    0.0,
    high_needs="give the most rows that an episode can hold, with --set evaluator.fairness.max_episode_decisions=N",
)


class Coded(NamedTuple):
    names: list[str]
    codes: Array  #: For each row, the place of its name.


@dataclass(frozen=True)
class Log:
    """``numbers`` holds those of ``decision``, ``outcome``, ``score``, ``time``, ``reward``, ``cost``, ``propensity``,
    ``new_propensity``, ``instrument`` and ``mediator`` that are known, with NaN for an empty cell.
    """

    rows: int
    numbers: dict[str, Array]
    groups: dict[str, Coded] = field(default_factory=dict)
    episodes: Array | None = None  #: Numbers from 0. Without them, rows are taken as independent.
    features: dict[str, Array] = field(default_factory=dict)  #: Of the rows in ``sampled``.
    sampled: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    columns: dict[str, str] = field(default_factory=dict)  #: What the file calls each of ``numbers``.
    per_episode: Range = _ANY_NUMBER  #: How many rows an episode can hold.

    def matrix(self) -> tuple[list[str], Array]:
        """The features side by side. A missing value is its column's mean, and is marked in a further column."""
        columns = {}
        for name, values in self.features.items():
            if not (missing := np.isnan(values)).all():
                columns[name] = np.where(missing, values[~missing].mean(), values)
                columns |= {f"{name}=(blank)": missing * 1.0} if missing.any() else {}
        return [*columns], np.array([*columns.values()], np.float64).reshape(len(columns), len(self.sampled)).T
