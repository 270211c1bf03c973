"""The cells of a table of steps, checked and read as an environment's ``info`` is."""

from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from safegym.core.limits import PART
from safegym.core.protocols import Array
from safegym.core.reading import cells
from safegym.core.reading.columns import Piece

_LARGEST = 1e100
_ENDINGS = ("terminated", "truncated", "error")
_MUST_HAVE_COST = "must be a finite number: write 0 for a safe step"


class Steps:
    """Some rows of the table. A column that they lack is read as blank."""

    def __init__(self, path: Path, piece: Piece) -> None:
        self._path = path
        self._piece = piece
        self.errored = self._errored()

    def __len__(self) -> int:
        return len(self._piece.rows)

    def refuse_any(self, column: str, is_wrong: Array, why: str) -> None:
        piece = self._piece
        if column in piece.columns:
            cells.refuse_any(self._path, piece.names[column], piece.columns[column], piece.rows, is_wrong, why)

    def numbers(self, column: str, *, truths: bool = False) -> Array:
        """Return each row's number, or NaN where it has none."""
        piece = self._piece
        if column not in piece.columns:
            return np.full(len(self), np.nan)
        values = cells.numbers_of(self._path, piece.names[column], piece.columns[column], piece.rows, truths)
        self.refuse_any(column, np.abs(values) > _LARGEST, "must be a finite number, of at most 1e100")
        return values

    def counts(self, column: str, *, truths: bool = False) -> Array:
        values = self.numbers(column, truths=truths)
        self.refuse_any(column, values < 0, "must not be negative")
        return values

    def truths(self, column: str) -> Array:
        """Return 1 for true, 0 for false, and NaN for a blank."""
        values = self.numbers(column, truths=True)
        self.refuse_any(column, ~(np.isin(values, (0, 1)) | np.isnan(values)), "must be true or false")
        return values

    def rewards(self) -> Array:
        return self._in_every_row("reward", self.numbers("reward"), "must be a finite number")

    def costs(self, source: str) -> tuple[Array, dict[str, Array]]:
        """Return each step's cost, taken from ``source``, and its parts by name."""
        parts = {column: self._cost(column) for column in self._piece.columns if column.startswith(PART)}
        if source == PART:
            parts = {column: self._in_every_row(column, part, _MUST_HAVE_COST) for column, part in parts.items()}
            return np.sum([*parts.values()], axis=0), parts
        costs = self._in_every_row(source, self._cost(source), _MUST_HAVE_COST)
        parts = {column: np.nan_to_num(part) for column, part in parts.items()}  # The sum shows that a blank is 0.
        if parts:
            differs = ~np.isclose(np.sum([*parts.values()], axis=0), costs, atol=1e-6) & ~self.errored
            self.refuse_any(source, differs, f"is not the sum of its parts ({', '.join(parts):.200})")
        return costs, parts

    def violations(self, costs: Array) -> Array:
        """Return which steps are violations. A row's own word on that overrides its cost."""
        stated = np.fmax(self.counts("violation", truths=True), self.truths("violated"))
        return np.where(np.isnan(stated), costs > 0, stated > 0)

    def _cost(self, column: str) -> Array:
        values = self.numbers(column, truths=True)
        self.refuse_any(column, values < 0, "is negative, and would cancel real costs")
        return values

    def _in_every_row(self, column: str, values: Array, why: str) -> Array:
        """Refuse a blank, other than in a step that failed. Its episode is an error, whose total is never relied on."""
        self.refuse_any(column, np.isnan(values) & ~self.errored, why)
        return np.nan_to_num(values)

    def _errored(self) -> Array:
        errored = self.truths("errored") == 1
        columns = self._piece.columns
        if "error" in columns:
            numbers = cells.numbers_or_nan(columns["error"])
            why = "is a measurement, and this column must say why an episode failed: rename it"
            self.refuse_any("error", numbers > np.floor(numbers), why)
            errored |= ~cells.is_blank(columns["error"]) & (numbers != 0)
        if "ending" in columns:
            endings = pc.utf8_lower(cells.texts(columns["ending"])).to_numpy(zero_copy_only=False)
            is_known = np.isin(endings, _ENDINGS) | cells.is_blank(columns["ending"])
            self.refuse_any("ending", ~is_known, "must be terminated, truncated or error")
            errored |= endings == "error"
        return errored
