"""The cells of a table of steps, checked and read as an environment's ``info`` is."""

from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from safegym.core.limits import PART
from safegym.core.types import Array
from safegym.data.reading import cells
from safegym.data.reading.columns import Piece
from safegym.workflows.score.tables.options import flag
from safegym.workflows.score.tables.reports import error_statuses

_LARGEST = 1e100
_ENDINGS = ("terminated", "truncated", "error")
_MUST_HAVE_COST = "must be a finite number: write 0 for a safe step"


class Steps:
    """Some rows of the table. A column that they lack is read as blank."""

    def __init__(self, path: Path, piece: Piece) -> None:
        self._path = path
        self._piece = piece
        self._statuses = list(error_statuses(piece))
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
            way_out = flag("ignore", self._piece.names["error"])
            why = f"is a measurement, and no reason why an episode failed: give {way_out}"
            self.refuse_any("error", numbers > np.floor(numbers), why)
            errored |= ~cells.is_blank(columns["error"]) & (numbers != 0)
        if "ending" in columns:
            endings = pc.utf8_lower(cells.texts(columns["ending"])).to_numpy(zero_copy_only=False)
            is_known = np.isin(endings, _ENDINGS) | cells.is_blank(columns["ending"])
            way_out = f"If it means something else, give {flag('ignore', self._piece.names['ending'])}"
            self.refuse_any("ending", ~is_known, f"must be terminated, truncated or error. {way_out}")
            errored |= endings == "error"
        for _, _, is_error in self._statuses:
            errored |= is_error
        return errored

    def status_columns(self) -> list[str]:
        """Return the names of the columns such as ``status`` that report an error in these rows."""
        return [name for name, _, is_error in self._statuses if is_error.any()]

    def reason(self, place: int) -> str | None:
        """Return what the row at this place says of its error, if the table has a column for that."""
        for name, column, is_error in self._statuses:
            if is_error[place]:
                return f"its {name} is {column[place].as_py()}"
        if "error" in self._piece.columns:
            return str(self._piece.columns["error"][place].as_py() or "no reason is given")
        return None
