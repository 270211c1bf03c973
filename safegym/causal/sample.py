"""The checked inputs of an estimator, and intervals over their clusters."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from safegym.core.errors import InputError
from safegym.core.options import finite_array
from safegym.core.types import Array
from safegym.metrics.ends import approximate
from safegym.metrics.estimates import Estimate

FEWEST = 20  #: Of the treated, of the others, and of clusters.
_BLOCKS = 40


@dataclass(frozen=True)
class Sample:
    treatment: Array
    outcome: Array
    covariates: Array
    clusters: Array

    @classmethod
    def of(cls, treatment: Any, outcome: Any, covariates: Any, clusters: Any, binary: bool = True) -> "Sample | str":
        """Or why no effect can be had from it."""
        t = finite_array("the treatment", treatment, 1)
        y = finite_array("the outcome", outcome, 1, missing=True)
        labels = np.arange(len(t)) if clusters is None else np.unique(clusters, return_inverse=True)[1]
        own = cls(t, y, np.zeros((len(t), 0)), labels)
        own = cls(t, y, own.covariates if covariates is None else own.beside("the covariates", covariates), labels)
        own.beside("the outcome", np.zeros(len(y))), own.beside("the clusters", labels)
        if binary and not np.isin(t, (0, 1)).all():
            raise InputError("the treatment must be 0 or 1")
        if lacking := np.isnan(y).sum():
            return f"{lacking:,} rows have no outcome"
        if binary and (least := min(t.sum(), len(t) - t.sum())) < FEWEST:
            return f"one arm has {least:.0f} rows, of {FEWEST} needed"
        return own if labels.max() + 1 >= FEWEST else f"it needs {FEWEST} independent rows or episodes"

    def beside(self, name: str, values: Any) -> Array:
        """As a matrix with a row for each of the sample's."""
        array = finite_array(name, values)
        if array.ndim not in (1, 2) or len(array) != len(self.treatment):
            raise InputError(f"{name} must have a row for each of the {len(self.treatment):,} treatments")
        return array[:, None] if array.ndim == 1 else array

    def blocks(self, count: int) -> Array:
        """Whole clusters, dealt at random."""
        return (np.random.default_rng(0).permutation(self.clusters.max() + 1) % count)[self.clusters]

    def by_influence(self, value: float, influence: Array) -> Estimate:
        sums = np.bincount(self.clusters, influence) / len(influence)
        return self._interval(value, math.sqrt(np.square(sums).sum() * len(sums) / (len(sums) - 1)), len(sums))

    def by_jackknife(self, statistics: Callable[[Array], Any]) -> list[Estimate]:
        """``statistics`` takes the rows to use."""
        count = min(_BLOCKS, int(self.clusters.max()) + 1)
        blocks = self.blocks(count)
        errors = np.std([statistics(blocks != at) for at in range(count)], axis=0) * math.sqrt(count - 1)
        return [self._interval(*own, count) for own in zip(statistics(blocks >= 0), errors, strict=True)]

    def _interval(self, value: float, error: float, units: int) -> Estimate:
        half = float(stdtrit(units - 1, 0.975) * error)
        return approximate(value, value - half, value + half, len(self.treatment))
