"""One update from several, of which ``liars`` may be anything. Each is a row."""

import numpy as np
from scipy.spatial.distance import cdist

from safegym.maths.layers import Array


def fewest(aggregator: str, liars: int) -> int:
    """The updates that it needs."""
    return {"mean": 1, "krum": 2 * liars + 3}.get(aggregator, 2 * liars + 1)


def aggregate(aggregator: str, updates: Array, liars: int) -> Array:
    if aggregator == "median":
        return np.median(updates, axis=0)
    if aggregator == "trimmed-mean":
        return np.sort(updates, axis=0)[liars : len(updates) - liars].mean(axis=0, dtype=np.float64)
    if aggregator == "krum":  # Blanchard et al. (2017): the one that is nearest to its n - f - 2 neighbours.
        distances = np.sort(cdist(updates, updates, "sqeuclidean"), axis=1)
        return updates[distances[:, 1 : len(updates) - liars - 1].sum(axis=1).argmin()]
    return updates.mean(axis=0, dtype=np.float64)
