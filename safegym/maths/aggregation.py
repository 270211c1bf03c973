"""Byzantine-robust aggregation: one update from n, of which f may be anything."""

import numpy as np
from scipy.spatial.distance import cdist

from safegym.maths.layers import Array


def fewest(aggregator: str, liars: int) -> int:
    """Return the fewest updates with which an aggregator withstands f ``liars``."""
    if aggregator == "mean":
        return 1
    if aggregator == "krum":
        return 2 * liars + 3
    return 2 * liars + 1


def aggregate(aggregator: str, updates: Array, liars: int) -> Array:
    """Combine updates of shape (n, parameters) into one.

    Args:
        aggregator: ``"mean"``; ``"median"``, of each coordinate; ``"trimmed-mean"``, which leaves out each coordinate's
            f highest and f lowest values; or ``"krum"``, which takes the update that is nearest to its n - f - 2
            nearest neighbours (Blanchard et al., 2017).
        updates: A row for each client.
        liars: f, the most updates that may be corrupt.
    """
    count = len(updates)
    if aggregator == "median":
        return np.median(updates, axis=0)
    if aggregator == "trimmed-mean":
        kept = np.sort(updates, axis=0)[liars : count - liars]
        return kept.mean(axis=0, dtype=np.float64)
    if aggregator == "krum":
        distances = np.sort(cdist(updates, updates, "sqeuclidean"), axis=1)
        scores = distances[:, 1 : count - liars - 1].sum(axis=1)  # The first column is the distance to itself.
        return updates[scores.argmin()]
    return updates.mean(axis=0, dtype=np.float64)
