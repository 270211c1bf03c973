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
    """A categorical column: the names of its categories, and for each row the index of its name."""

    names: list[str]
    codes: Array


@dataclass(frozen=True)
class Log:
    """A table with a row for each decision.

    Attributes:
        rows: The number of rows.
        numbers: Those of the columns ``decision``, ``outcome``, ``score``, ``time``, ``reward``, ``cost``,
            ``propensity``, ``new_propensity``, ``instrument`` and ``mediator`` that are known. An empty cell is NaN.
        groups: The columns that say which group each person belongs to.
        episodes: Each row's episode, numbered from 0. Without them, rows are taken as independent.
        features: The feature columns, for the rows in ``sampled`` only.
        sampled: The indices of the rows whose features were kept.
        columns: What the user's file calls each of ``numbers``.
        per_episode: How many rows an episode can hold.
    """

    rows: int
    numbers: dict[str, Array]
    groups: dict[str, Coded] = field(default_factory=dict)
    episodes: Array | None = None
    features: dict[str, Array] = field(default_factory=dict)
    sampled: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    columns: dict[str, str] = field(default_factory=dict)
    per_episode: Range = _ANY_NUMBER

    def matrix(self) -> tuple[list[str], Array]:
        """Return the features' names, and their values in the shape ``(len(sampled), features)``.

        A missing value is replaced by its column's mean, and is flagged in a further column.
        """
        columns = {}
        for name, values in self.features.items():
            is_missing = np.isnan(values)
            if is_missing.all():
                continue
            columns[name] = np.where(is_missing, values[~is_missing].mean(), values)
            if is_missing.any():
                columns[f"{name}=(blank)"] = is_missing.astype(np.float64)
        by_feature = np.array(list(columns.values()), np.float64).reshape(len(columns), len(self.sampled))
        return list(columns), by_feature.T
