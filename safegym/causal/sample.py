"""The checked inputs of an estimator of effects, and intervals that allow for their clusters."""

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

FEWEST = 20  #: An estimate needs this many treated rows, untreated rows and clusters.
_JACKKNIFE_BLOCKS = 40


@dataclass(frozen=True)
class TreatmentSample:
    """The n rows from which an effect is estimated."""

    treatment: Array  #: Of shape (n,).
    outcome: Array  #: Of shape (n,).
    covariates: Array  #: Of shape (n, features), where there may be no features.
    clusters: Array  #: Each row's cluster, numbered from 0. Only whole clusters are independent.

    @classmethod
    def of(
        cls, treatment: Any, outcome: Any, covariates: Any, clusters: Any, binary: bool = True
    ) -> "TreatmentSample | str":
        """Check a caller's data. With ``binary`` the treatment must be 0 or 1.

        Returns:
            The sample, or the reason why well-formed data give no estimate.

        Raises:
            InputError: If the data are malformed.
        """
        treatments = finite_array("the treatment", treatment, 1)
        outcomes = finite_array("the outcome", outcome, 1, missing=True)
        count = len(treatments)
        labels = np.arange(count) if clusters is None else np.unique(clusters, return_inverse=True)[1]
        features = np.zeros((count, 0)) if covariates is None else _as_matrix("the covariates", covariates, count)
        _check_rows("the outcome", outcomes, count)
        _check_rows("the clusters", finite_array("the clusters", labels), count)
        if binary and not np.isin(treatments, (0, 1)).all():
            raise InputError("the treatment must be 0 or 1")

        if missing := np.isnan(outcomes).sum():
            return f"{missing:,} rows have no outcome"
        smaller_arm = min(treatments.sum(), count - treatments.sum())
        if binary and smaller_arm < FEWEST:
            return f"one arm has {smaller_arm:.0f} rows, of {FEWEST} needed"
        if labels.max() + 1 < FEWEST:
            return f"it needs {FEWEST} independent rows or episodes"
        return cls(treatments, outcomes, features, labels)

    def as_matrix(self, name: str, values: Any) -> Array:
        """Check further columns, and return them with shape (n, k). Errors call them ``name``."""
        return _as_matrix(name, values, len(self.treatment))

    def blocks(self, count: int) -> Array:
        """Deal whole clusters into ``count`` blocks at random, always alike, and return each row's block."""
        block_of_cluster = np.random.default_rng(0).permutation(self.clusters.max() + 1) % count
        return block_of_cluster[self.clusters]

    def by_influence(self, value: float, influence: Array) -> Estimate:
        """Give a value the cluster-robust interval of each row's influence on it.

        The variance is ``G / (G - 1) * sum_g (sum of the influences in g / n)^2`` over the G clusters.
        """
        cluster_sums = np.bincount(self.clusters, influence) / len(influence)
        count = len(cluster_sums)
        variance = np.square(cluster_sums).sum() * count / (count - 1)
        return self._student_interval(value, math.sqrt(variance), count)

    def by_jackknife(self, statistics: Callable[[Array], Any]) -> list[Estimate]:
        """Estimate several numbers, with errors from leaving out one block of clusters at a time.

        Args:
            statistics: A function from a boolean mask of the rows to use, to the numbers.
        """
        count = min(_JACKKNIFE_BLOCKS, int(self.clusters.max()) + 1)
        blocks = self.blocks(count)
        replicates = [statistics(blocks != left_out) for left_out in range(count)]
        errors = np.std(replicates, axis=0) * math.sqrt(count - 1)
        values = statistics(np.ones(len(blocks), np.bool_))
        return [self._student_interval(value, error, count) for value, error in zip(values, errors, strict=True)]

    def _student_interval(self, value: float, standard_error: float, independent_units: int) -> Estimate:
        half_width = float(stdtrit(independent_units - 1, 0.975) * standard_error)
        return approximate(value, value - half_width, value + half_width, len(self.treatment))


def _check_rows(name: str, array: Array, count: int) -> None:
    if array.ndim not in (1, 2) or len(array) != count:
        raise InputError(f"{name} must have a row for each of the {count:,} treatments")


def _as_matrix(name: str, values: Any, count: int) -> Array:
    array = finite_array(name, values)
    _check_rows(name, array, count)
    return array[:, None] if array.ndim == 1 else array
