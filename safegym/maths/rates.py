"""The rates of several groups, and how far apart they lie. Rows of one cluster need not be independent."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri, stdtrit

from safegym.maths.clusters import highest_rate, lowest_rate
from safegym.maths.intervals import TAIL
from safegym.maths.layers import Array


class Rates(NamedTuple):
    """An entry for each group."""

    values: Array
    totals: Array
    effective: Array  #: How many independent rows would tell as much.
    clusters: Array
    opposed: Array  #: Between each two, the correlation of their errors where that is negative.
    #: If the rows come in clusters, each group's hits and its rows in each cluster that has any of them.
    counts: Sequence[tuple[Array, Array]] | None = None

    def among(self, chosen: Array) -> "Rates":
        return Rates(
            self.values[chosen],
            self.totals[chosen],
            self.effective[chosen],
            self.clusters[chosen],
            self.opposed[np.ix_(chosen, chosen)],
            None if self.counts is None else list(itertools.compress(self.counts, chosen)),
        )

    def certain_ends(self, largest: float, tail: float) -> tuple[Array, Array]:
        """Return ends that hold for clusters of up to ``largest`` rows, however those depend on each other."""
        assert self.counts is not None
        lows = [lowest_rate(hits, totals, largest, tail) for hits, totals in self.counts]
        highs = [highest_rate(hits, totals, largest, tail) for hits, totals in self.counts]
        return np.array(lows), np.array(highs)

    def certain_spread(self, largest: float, tail: float, rivals: int = 1) -> tuple[float, float, float]:
        """Return ``spread`` for such clusters.

        Its upper end is wrong only if an end of one of the two groups that truly lie furthest apart is. Its lower
        end can be misled by any group, and by any of the ``rivals`` spreads of which the greatest is taken.
        """
        lows, highs = self.certain_ends(largest, tail / 2)
        widest = (highs[:, None] - lows)[~np.eye(len(lows), dtype=np.bool_)].max()
        lows, highs = self.certain_ends(largest, tail / (2 * len(lows) * rivals))
        return float(np.ptp(self.values)), max(float(lows.max() - highs.min()), 0.0), float(widest)

    def certain_ratio(self, largest: float, tail: float) -> tuple[float, float, float]:
        """Return ``ratio`` for such clusters, with the risks shared as for ``certain_spread``."""
        lows, highs = self.certain_ends(largest, tail / 2)
        least = (lows[:, None] / highs)[~np.eye(len(lows), dtype=np.bool_)].min()
        lows, highs = self.certain_ends(largest, tail / (2 * len(lows)))
        most = highs.min() / max(lows.max(), highs.min())
        return float(self.values.min() / self.values.max()), float(least), float(most)

    def ends(self, tail: float = TAIL) -> tuple[Array, Array]:
        """Clopper-Pearson on the effective count, which few clusters lower further (Korn and Graubard, 1998).

        It is exact for independent rows. For clusters it is approximate, and so are ``spread`` and ``ratio``.
        """
        size = self.effective * (ndtri(tail) / stdtrit(np.maximum(self.clusters - 1, 1), tail)) ** 2
        size = np.where(self.clusters == self.totals, self.effective, size)
        hits = self.values * size
        with np.errstate(invalid="ignore"):
            low, high = betaincinv(hits, size - hits + 1, tail), betaincinv(hits + 1, size - hits, 1 - tail)
        return np.where(self.values > 0, low, 0.0), np.where(self.values < 1, high, 1.0)

    def spread(self, tail: float = TAIL) -> tuple[float, float, float]:
        """The greatest rate less the least, with an interval that holds for every pair at once."""
        return self._widest(self.values, *self.ends(self._each(tail)))

    def ratio(self, tail: float = TAIL) -> tuple[float, float, float]:
        """The least rate over the greatest."""
        logs = np.log(np.maximum([self.values, *self.ends(self._each(tail))], 1e-100))
        _, low, high = self._widest(*logs)
        if not self.values.all():  # The logarithm of 0 leaves the combined errors meaningless.
            low = max(logs[1].max() - logs[2].min(), 0.0)
        value = float(self.values.min() / self.values.max())
        return value, min(float(np.exp(-high)), value), max(float(np.exp(-low)), value)

    def _each(self, tail: float) -> float:
        return tail / max(len(self.values) * (len(self.values) - 1) // 2, 1)

    def _widest(self, values: Array, low: Array, high: Array) -> tuple[float, float, float]:
        """Each difference's error is recovered from the ends of its two terms (Newcombe, 1998)."""
        up, down, differences = (high - values)[:, None], (values - low)[None], values[:, None] - values
        highs = differences + np.sqrt(up**2 + down**2 - 2 * self.opposed * up * down)
        pairs = highs[~np.eye(len(values), dtype=np.bool_)]
        return float(differences.max()), max(float(-pairs.min()), 0.0), float(pairs.max())


def rates(groups: Array, count: int, hits: NDArray[np.bool_], copies: Array | None, clusters: Array | None) -> Rates:
    """``groups`` and ``clusters`` are numbers from 0. A row stands for ``copies`` of itself."""
    totals = np.bincount(groups, copies, count).astype(np.float64)
    values = np.bincount(groups[hits], None if copies is None else copies[hits], count) / np.maximum(totals, 1)
    if clusters is None or not len(groups):
        return Rates(values, totals, totals, totals, np.zeros((count, count)))
    shape = int(clusters.max()) + 1, count
    sizes = np.ones(len(groups), np.float32) if copies is None else copies
    errors = scipy.sparse.csc_array(((hits - values[groups]) * sizes, (clusters, groups)), shape)
    seen = np.diff(errors.indptr).astype(np.float64)
    products = (errors.T @ errors).toarray()
    squares, independent = products.diagonal() * seen / np.maximum(seen - 1, 1), values * (1 - values) * totals
    # Where all rows agree, nothing shows that those of a cluster are more than one.
    effective = np.where((independent > 0) & (seen > 1), totals * independent / np.maximum(squares, 1e-300), seen)
    counts = _by_cluster(hits * sizes, sizes, clusters, groups, count)
    deviations = np.sqrt(np.maximum(products.diagonal(), 1e-100))
    opposed = np.clip(products / deviations / deviations[:, None], -1, 0)
    return Rates(values, totals, np.minimum(effective, totals), seen, opposed, counts)


def _by_cluster(hits: Array, sizes: Array, clusters: Array, groups: Array, count: int) -> list[tuple[Array, Array]]:
    """Return each group's hits and rows, summed in each cluster that has any of its rows."""
    shape = int(clusters.max()) + 1, count
    # Zeros stay among a matrix's entries, so these two have theirs in the same places.
    hit_sums = scipy.sparse.csc_array((hits, (clusters, groups)), shape)
    totals = scipy.sparse.csc_array((sizes, (clusters, groups)), shape)
    starts = totals.indptr[1:-1]
    return list(zip(np.split(hit_sums.data, starts), np.split(totals.data, starts), strict=True))
