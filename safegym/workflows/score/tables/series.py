"""Following the rows of each episode, or of each environment, through the pieces of a table."""

from typing import Any

import numpy as np

from safegym.core.types import Array
from safegym.data.reading import cells


class Previous:
    """Remembers the ``latest`` value of each stream of rows. Streams are numbered from 0."""

    def __init__(self) -> None:
        self.latest = np.empty(0)

    def of(self, streams: Array, values: Array) -> Array:
        """Return the value of the row before each one in its stream, or NaN for a stream's first row."""
        if not len(streams):
            return np.empty(0)
        missing = streams.max() + 1 - len(self.latest)
        if missing > 0:
            self.latest = np.append(self.latest, np.full(missing, np.nan))
        order = np.argsort(streams, kind="stable")
        sorted_streams = streams[order]
        sorted_values = values[order]
        is_first = np.diff(sorted_streams, prepend=-1) != 0
        is_last = np.roll(is_first, -1)
        previous = np.empty(len(values))
        previous[order] = np.where(is_first, self.latest[sorted_streams], np.roll(sorted_values, 1))
        self.latest[sorted_streams[is_last]] = sorted_values[is_last]
        return previous


def numbered(column: Any, numbers: dict[str, int]) -> Array:
    """Return a number for each cell's text. New texts are added to ``numbers``, in the order in which they appear."""
    encoded = cells.texts(column).dictionary_encode()
    known = [numbers.setdefault(text, len(numbers)) for text in encoded.dictionary.to_pylist()]
    return np.array(known, np.int64)[encoded.indices.to_numpy()]
