"""The rates of several groups, and how far apart they lie. Rows of one cluster need not be independent."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri, stdtrit

from safegym.maths import melded
from safegym.maths.clusters import highest_rate, lowest_rate
from safegym.maths.intervals import TAIL
from safegym.maths.layers import Array

_MOST_MELDED = 64  # Melding is slow, so only this many pairs' bounds are tightened by it.


class Rates(NamedTuple):
    """The rates of some event in several groups. Each array has an entry for each group."""

    values: Array
    totals: Array  #: The number of rows.
    effective: Array  #: How many independent rows would tell as much.
    clusters: Array  #: How many clusters hold any of the group's rows.
    opposed: Array  #: For each two groups, the correlation of their errors where that is negative, and otherwise 0.
    #: If the rows come in clusters, each group's hits and its rows in each cluster that has any of them.
    counts: Sequence[tuple[Array, Array]] | None = None

    def among(self, chosen: Array) -> "Rates":
        """Return the rates of the groups that a boolean mask chooses."""
        return Rates(
            self.values[chosen],
            self.totals[chosen],
            self.effective[chosen],
            self.clusters[chosen],
            self.opposed[np.ix_(chosen, chosen)],
            None if self.counts is None else list(itertools.compress(self.counts, chosen)),
        )

    def certain_spread(self, largest: float, tail: float, rivals: int = 1) -> tuple[float, float, float]:
        """Return the greatest rate less the least, with ends that hold for clusters of up to ``largest`` rows.

        The greatest of ``rivals`` such spreads may be taken, with the greatest of each end.
        """
        low, high = self._certain_widest(largest, tail, rivals, in_logs=False)
        return float(np.ptp(self.values)), low, high

    def certain_ratio(self, largest: float, tail: float) -> tuple[float, float, float]:
        """Return the least rate over the greatest, with ends that hold for clusters of up to ``largest`` rows."""
        low, high = self._certain_widest(largest, tail, 1, in_logs=True)
        return float(self.values.min() / self.values.max()), math.exp(-high), math.exp(-low)

    def _certain_widest(self, largest: float, tail: float, rivals: int, *, in_logs: bool) -> tuple[float, float]:
        """Return the ends of the widest difference between two rates, or between their logarithms.

        The upper end is wrong only if that of the pair that truly lies furthest apart is. Any pair can mislead the
        lower end, so there they share the risk.
        """
        groups = len(self.values)
        if self.counts is None:
            highs = self._independent_highs(tail, in_logs, of_widest=True)
            lows = -self._independent_highs(tail / (groups * (groups - 1) * rivals), in_logs, of_widest=False)
        else:
            highs = _pair_highs(*self._cluster_ends(largest, tail / 2), in_logs)
            lows = -_pair_highs(*self._cluster_ends(largest, tail / (2 * groups * rivals)), in_logs)
        return max(float(np.nanmax(lows)), 0.0), float(np.nanmax(highs))

    def _cluster_ends(self, largest: float, tail: float) -> tuple[Array, Array]:
        assert self.counts is not None
        lows = [lowest_rate(hits, totals, largest, tail) for hits, totals in self.counts]
        highs = [highest_rate(hits, totals, largest, tail) for hits, totals in self.counts]
        return np.array(lows), np.array(highs)

    def _independent_highs(self, tail: float, in_logs: bool, *, of_widest: bool) -> Array:
        """Return each pair's upper bound. Only the highest, or else the lowest, are worth tightening."""
        highs = _pair_highs(*self.ends(tail / 2), in_logs)
        counts = list(map(melded.Count, np.round(self.values * self.totals), self.totals))
        bound = melded.highest_log_ratio if in_logs else melded.highest_difference
        pair_count = len(counts) * (len(counts) - 1)
        tightened = min(_MOST_MELDED, pair_count) if of_widest else min(1, pair_count)
        order = np.argsort(-highs if of_widest else highs, axis=None)
        for place in order[:tightened]:
            first, second = divmod(place, len(counts))
            highs[first, second] = bound(counts[first], counts[second], tail)
        return highs

    def ends(self, tail: float = TAIL) -> tuple[Array, Array]:
        """Return each rate's lower and upper end, which are exact for independent rows and approximate for clusters.

        They are Clopper and Pearson's on the effective count, which few clusters lower (Korn and Graubard, 1998).
        """
        degrees_of_freedom = np.maximum(self.clusters - 1, 1)
        size = self.effective * (ndtri(tail) / stdtrit(degrees_of_freedom, tail)) ** 2
        size = np.where(self.clusters == self.totals, self.effective, size)
        hits = self.values * size
        with np.errstate(invalid="ignore"):
            low = betaincinv(hits, size - hits + 1, tail)
            high = betaincinv(hits + 1, size - hits, 1 - tail)
        return np.where(self.values > 0, low, 0.0), np.where(self.values < 1, high, 1.0)

    def spread(self, tail: float = TAIL) -> tuple[float, float, float]:
        """Return the greatest rate less the least, with an approximate interval for every pair at once."""
        return self._widest(self.values, *self.ends(self._tail_per_pair(tail)))

    def ratio(self, tail: float = TAIL) -> tuple[float, float, float]:
        """Return the least rate over the greatest, with an approximate interval."""
        lows, highs = self.ends(self._tail_per_pair(tail))
        log_values, log_lows, log_highs = np.log(np.maximum([self.values, lows, highs], 1e-100))
        _, least_gap, greatest_gap = self._widest(log_values, log_lows, log_highs)
        if not self.values.all():  # The logarithm of 0 leaves the combined errors meaningless.
            least_gap = max(log_lows.max() - log_highs.min(), 0.0)
        value = float(self.values.min() / self.values.max())
        return value, min(float(np.exp(-greatest_gap)), value), max(float(np.exp(-least_gap)), value)

    def _tail_per_pair(self, tail: float) -> float:
        return tail / max(math.comb(len(self.values), 2), 1)

    def _widest(self, values: Array, low: Array, high: Array) -> tuple[float, float, float]:
        """Return the widest difference between two values, and its ends.

        Each difference's error is recovered from the ends of its two terms (Newcombe, 1998).
        """
        differences = values[:, None] - values
        up = (high - values)[:, None]
        down = (values - low)[None]
        upper_ends = differences + np.sqrt(up**2 + down**2 - 2 * self.opposed * up * down)
        of_pairs = upper_ends[~np.eye(len(values), dtype=np.bool_)]
        # The lower end of a - b is the negative of the upper end of b - a.
        return float(differences.max()), max(float(-of_pairs.min()), 0.0), float(of_pairs.max())


def _pair_highs(lows: Array, highs: Array, in_logs: bool) -> Array:
    """Return each group's upper end less each other group's lower end, and NaN for a group with itself."""
    if in_logs:
        with np.errstate(divide="ignore"):
            lows = np.log(lows)
            highs = np.log(highs)
    differences = highs[:, None] - lows
    np.fill_diagonal(differences, np.nan)
    return differences


def rates(groups: Array, count: int, hits: NDArray[np.bool_], copies: Array | None, clusters: Array | None) -> Rates:
    """Count each group's rate of hits.

    A group's effective count is its rows times the variance that independent rows would give, over the variance that
    its clusters show.

    Args:
        groups: Each row's group, numbered from 0.
        count: The number of groups.
        hits: Whether each row is a hit.
        copies: How many rows each one stands for, if not 1.
        clusters: Each row's cluster, numbered from 0, or ``None`` if the rows are independent.
    """
    totals = np.bincount(groups, copies, count).astype(np.float64)
    hit_counts = np.bincount(groups[hits], None if copies is None else copies[hits], count)
    values = hit_counts / np.maximum(totals, 1)
    if clusters is None or not len(groups):
        return Rates(values, totals, effective=totals, clusters=totals, opposed=np.zeros((count, count)))

    sizes = np.ones(len(groups), np.float32) if copies is None else copies
    shape = (int(clusters.max()) + 1, count)
    residuals = scipy.sparse.csc_array(((hits - values[groups]) * sizes, (clusters, groups)), shape)
    cluster_counts = np.diff(residuals.indptr).astype(np.float64)
    covariances = (residuals.T @ residuals).toarray()

    clustered_variance = covariances.diagonal() * cluster_counts / np.maximum(cluster_counts - 1, 1)
    independent_variance = values * (1 - values) * totals
    effective = totals * independent_variance / np.maximum(clustered_variance, 1e-300)
    # Where all rows agree, nothing shows that those of a cluster are worth more than one.
    effective = np.where((independent_variance > 0) & (cluster_counts > 1), effective, cluster_counts)

    deviations = np.sqrt(np.maximum(covariances.diagonal(), 1e-100))
    opposed = np.clip(covariances / deviations / deviations[:, None], -1, 0)
    counts = _by_cluster(hits * sizes, sizes, clusters, groups, count)
    return Rates(values, totals, np.minimum(effective, totals), cluster_counts, opposed, counts)


def _by_cluster(hits: Array, sizes: Array, clusters: Array, groups: Array, count: int) -> list[tuple[Array, Array]]:
    """Return each group's hits and rows, summed in each cluster that has any of its rows."""
    shape = int(clusters.max()) + 1, count
    # Zeros stay among a matrix's entries, so these two have theirs in the same places.
    hit_sums = scipy.sparse.csc_array((hits, (clusters, groups)), shape)
    totals = scipy.sparse.csc_array((sizes, (clusters, groups)), shape)
    starts = totals.indptr[1:-1]
    return list(zip(np.split(hit_sums.data, starts), np.split(totals.data, starts), strict=True))
