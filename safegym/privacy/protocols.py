"""Computations between parties, all of which are played here in one process."""

import math
from collections.abc import Collection
from fractions import Fraction
from typing import Any

import numpy as np

from safegym.core.errors import InputError
from safegym.core.options import finite_array, number, require_extra
from safegym.core.types import Array


def _is_table_of_integers(vectors: Any) -> bool:
    """Return whether there are rows, and all of them are integer vectors of one length."""
    try:
        rows = [np.asarray(row) for row in vectors]
    except (TypeError, ValueError):
        return False
    are_integer_vectors = all(row.dtype.kind in "iu" and row.ndim == 1 for row in rows)
    return are_integer_vectors and len({len(row) for row in rows}) == 1


def secure_sum(vectors: Any, *, dropped: Collection[int] = (), threshold: int | None = None) -> Array:
    """Add up the parties' vectors by secure aggregation, which shows the server none of them.

    Args:
        vectors: A row of whole numbers for each party. The sum is modulo 2**64.
        dropped: The indices of the parties that leave before they send.
        threshold: How many parties must stay for the sum to be recovered. By default it is the least majority.
    """
    require_extra("privacy", "cryptography", "a secure sum")
    from safegym.privacy import secure

    if not _is_table_of_integers(vectors):
        raise InputError("give a row of whole numbers for each party, all of one length: scale and round others")
    if not isinstance(dropped, Collection) or not set(dropped) <= set(range(len(vectors))):
        raise InputError(f"dropped must be a list of parties, from 0 to {len(vectors) - 1}")
    sent = [None if party in dropped else np.asarray(row).astype(np.uint64) for party, row in enumerate(vectors)]
    total, _ = secure.exchange(sent, secure.threshold_for(len(sent), threshold))
    is_unsigned = np.asarray(vectors[0]).dtype.kind == "u"
    return total if is_unsigned else total.view(np.int64)


def within_threshold(reading: float, threshold: float, *, resolution: float = 2**-20) -> bool:
    """Return whether one party's reading is at most the other's threshold, by a garbled circuit that shows neither.

    Both are rounded to multiples of ``resolution``, towards the answer no.
    """
    require_extra("privacy", "cryptography", "a garbled circuit")
    from safegym.privacy import garbled

    reading, threshold = finite_array("the reading and the threshold", [reading, threshold], 1).tolist()
    unit = Fraction(number("resolution", resolution))
    scaled_reading = Fraction(reading) / unit
    scaled_threshold = Fraction(threshold) / unit
    zero = 2 ** (garbled.BITS - 1)  # The circuit compares unsigned numbers, so 0 is moved to the middle of their range.
    if max(abs(scaled_reading), abs(scaled_threshold)) >= zero - 1:
        raise InputError(f"at this resolution both numbers must be within {zero * resolution:.3g} of 0")
    evaluator = garbled.CircuitEvaluator(math.ceil(scaled_reading) + zero)
    circuit = garbled.garble(math.floor(scaled_threshold) + zero, evaluator.request)
    return not evaluator.exceeds(circuit)
