"""Maps from text."""

import numpy as np
import scipy.sparse.csgraph

from safegym.core.errors import InputError
from safegym.core.types import Array

MAX_CELLS = 10_000
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))
WALL = "#"


class Grid:
    """Rows are parted by new lines or ``/``. Spaces and empty lines are passed over. Cells are numbered row by row."""

    def __init__(self, text: str, marks: str, needed: str) -> None:
        if len(text) > 10 * MAX_CELLS:
            raise InputError(f"the map is too long: it may have {MAX_CELLS:,} cells")
        lines = enumerate(text.lstrip("\ufeff").replace("/", "\n").splitlines(), start=1)
        self._rows = {number: row for number, line in lines if (row := "".join(line.split()))}
        width = len(next(iter(self._rows.values()), ""))
        for number, row in self._rows.items():
            for mark in (mark for mark in row if mark not in marks):
                raise InputError(
                    f"the map's line {number} has {mark!r}: give the map's text, made of {' '.join(marks)}"
                )
            if len(row) != width:
                raise InputError(f"the map's line {number} has {len(row)} cells, and its first has {width}")
        self.cells, self.shape = np.array([*"".join(self._rows.values())]), (len(self._rows), width)
        self.size = len(self.cells)
        if self.size > MAX_CELLS:
            raise InputError(f"the map has {self.size:,} cells, and may have {MAX_CELLS:,}")
        for mark in (mark for mark in needed if mark not in self.cells.tolist()):
            raise InputError(f"the map has no {mark}")
        here = np.arange(self.size)[:, None]
        places = np.stack(np.divmod(here, width), axis=-1) + MOVES
        beside = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), self.shape, mode="clip")
        self.neighbours = np.where(self.has(WALL)[beside], here, beside)  #: Where each move leads from each cell.

    def has(self, mark: str) -> Array:
        return self.cells == mark

    def centre(self, cell: int) -> tuple[float, float]:
        row, column = divmod(cell, self.shape[1])
        return column - (self.shape[1] - 1) / 2, (self.shape[0] - 1) / 2 - row

    def distances(self, goals: Array, starts: Array, avoiding: Array) -> Array:
        """The fewest moves from each cell to one of ``goals``. Each of ``starts`` must have a way there."""
        origins = np.arange(self.size).repeat(len(MOVES))
        backwards = scipy.sparse.csr_array(
            (~avoiding[origins] * 1.0, (self.neighbours.ravel(), origins)), (self.size,) * 2
        )
        backwards.eliminate_zeros()
        found = scipy.sparse.csgraph.dijkstra(backwards, indices=np.flatnonzero(goals), unweighted=True, min_only=True)
        for cell in np.flatnonzero(starts & np.isinf(found)):
            raise InputError(f"the map's line {[*self._rows][cell // self.shape[1]]} has a start with no way to a goal")
        return found
