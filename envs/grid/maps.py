"""Reading a grid world's map from text."""

import numpy as np
import scipy.sparse.csgraph

from safegym.core.errors import InputError
from safegym.core.types import Array

MAX_CELLS = 10_000
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  #: How up, right, down and left change the row and the column.
WALL = "#"


def _read_rows(text: str, marks: str) -> dict[int, str]:
    """Return the map's rows by their line numbers, having checked that they form a rectangle of known marks."""
    if len(text) > 10 * MAX_CELLS:
        raise InputError(f"the map is too long: it may have {MAX_CELLS:,} cells")
    lines = text.lstrip("\ufeff").replace("/", "\n").splitlines()
    rows = {}
    width = 0
    for number, line in enumerate(lines, start=1):
        row = "".join(line.split())
        if not row:
            continue
        for mark in row:
            if mark not in marks:
                raise InputError(
                    f"the map's line {number} has {mark!r}: give the map's text, made of {' '.join(marks)}"
                )
        width = width or len(row)
        if len(row) != width:
            raise InputError(f"the map's line {number} has {len(row)} cells, and its first has {width}")
        rows[number] = row
    return rows


class Grid:
    """A rectangle of cells, which are numbered row by row.

    Args:
        text: The map. Rows are parted by new lines or ``/``. Spaces and empty lines are ignored.
        marks: The characters that a cell may hold.
        needed: Those that the map must have at least once.

    Attributes:
        cells: The mark of each cell.
        size: The number of cells.
        shape: The numbers of rows and columns.
        neighbours: The cell that each move leads to, indexed by ``[cell, move]``. A blocked move leads nowhere.
    """

    def __init__(self, text: str, marks: str, needed: str) -> None:
        rows = _read_rows(text, marks)
        all_marks = "".join(rows.values())
        if len(all_marks) > MAX_CELLS:
            raise InputError(f"the map has {len(all_marks):,} cells, and may have {MAX_CELLS:,}")
        for mark in needed:
            if mark not in all_marks:
                raise InputError(f"the map has no {mark}")
        self._line_numbers = list(rows)
        self.cells = np.array(list(all_marks))
        self.size = len(self.cells)
        self.shape = (len(rows), self.size // len(rows))
        self.neighbours = self._find_neighbours()

    def _find_neighbours(self) -> Array:
        origins = np.arange(self.size)[:, None]
        rows, columns = np.divmod(origins, self.shape[1])
        row_changes, column_changes = np.transpose(MOVES)
        targets = np.ravel_multi_index((rows + row_changes, columns + column_changes), self.shape, mode="clip")
        return np.where(self.has(WALL)[targets], origins, targets)

    def has(self, mark: str) -> Array:
        """Return whether each cell holds this mark."""
        return self.cells == mark

    def centre(self, cell: int) -> tuple[float, float]:
        """Return a cell's x and y in a scene that is centred on the map."""
        row, column = divmod(cell, self.shape[1])
        return column - (self.shape[1] - 1) / 2, (self.shape[0] - 1) / 2 - row

    def distances(self, goals: Array, starts: Array, avoiding: Array) -> Array:
        """Return the fewest moves from each cell to a goal. Each argument has a boolean for every cell.

        Args:
            goals: The cells to reach.
            starts: The cells that must have a way to a goal, or else the map is refused.
            avoiding: The cells that no path may pass through.
        """
        origins = np.arange(self.size).repeat(len(MOVES))
        is_allowed = (~avoiding[origins]).astype(np.float64)
        reversed_moves = scipy.sparse.csr_array(
            (is_allowed, (self.neighbours.ravel(), origins)), (self.size, self.size)
        )
        reversed_moves.eliminate_zeros()
        distances = scipy.sparse.csgraph.dijkstra(
            reversed_moves, indices=np.flatnonzero(goals), unweighted=True, min_only=True
        )
        stranded = np.flatnonzero(starts & np.isinf(distances))
        if len(stranded):
            line_number = self._line_numbers[stranded[0] // self.shape[1]]
            raise InputError(f"the map's line {line_number} has a start with no way to a goal")
        return distances
