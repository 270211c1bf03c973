"""Computations between parties, all of which are played here in one process."""

import math
from collections.abc import Collection
from fractions import Fraction
from typing import Any

import numpy as np

from safegym.core.errors import InputError
from safegym.core.options import finite_array, number, require_extra
from safegym.core.types import Array


def secure_sum(vectors: Any, *, dropped: Collection[int] = (), threshold: int | None = None) -> Array:
    """Of a row of whole numbers from each party, modulo 2**64. The parties in ``dropped`` leave before they send."""
    require_extra("privacy", "cryptography", "a secure sum")
    from safegym.privacy import secure

    try:
        shapes = {np.shape(row) if np.asarray(row).dtype.kind in "iu" else () for row in vectors}
    except (TypeError, ValueError):
        shapes = set()
    if [*map(len, shapes)] != [1]:
        raise InputError("give a row of whole numbers for each party, all of one length: scale and round others")
    if not (isinstance(dropped, Collection) and {*dropped} <= {*range(len(vectors))}):
        raise InputError(f"dropped must be a list of parties, from 0 to {len(vectors) - 1}")
    own = [None if at in dropped else np.asarray(row).astype(np.uint64) for at, row in enumerate(vectors)]
    total = secure.exchange(own, secure.threshold_for(len(own), threshold))[0]
    return total if np.asarray(vectors[0]).dtype.kind == "u" else total.view(np.int64)


def within_threshold(reading: float, threshold: float, *, resolution: float = 2**-20) -> bool:
    """Whether one party's reading is at most the other's threshold, by a garbled circuit that shows neither.

    Both are rounded to ``resolution``, towards the answer no.
    """
    require_extra("privacy", "cryptography", "a garbled circuit")
    from safegym.privacy import garbled

    own, limit = (
        Fraction(one) / Fraction(number("resolution", resolution))
        for one in finite_array("the reading and the threshold", [reading, threshold], 1).tolist()
    )
    if max(abs(own), abs(limit)) >= (middle := 2 ** (garbled.BITS - 1)) - 1:
        raise InputError(f"at this resolution both numbers must be within {middle * resolution:.3g} of 0")
    evaluator = garbled.Evaluator(math.ceil(own) + middle)
    return not evaluator.exceeds(garbled.garble(math.floor(limit) + middle, evaluator.request))
