"""The cells of a table's column, as text and as numbers."""

from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safegym.core.errors import InputError
from safegym.core.types import Array

#: Excel writes true and false in its user's language.
TRUE_WORDS = pa.array(["true", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"])
FALSE_WORDS = pa.array(["false", "no", "falsch", "faux", "falso", "onwaar"])
_BLANKS = pa.array(["", "na", "n/a", "nan", "null", "none", "<na>"])
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
_TRIED_FIRST = 64


def as_mask(column: Any) -> Array:
    """Return a column of true and false as an array, in which a missing entry is false."""
    return pc.fill_null(column, False).to_numpy(zero_copy_only=False)


def texts(column: Any) -> Any:
    """Return each cell's trimmed text, which is empty where the cell is."""
    return pc.utf8_trim_whitespace(pc.fill_null(column.cast(pa.string()), ""))


def is_blank(column: Any) -> Array:
    """Return which cells are empty, or hold a word for a missing value."""
    return as_mask(pc.is_in(pc.utf8_lower(texts(column)), _BLANKS))


def numbers_or_nan(column: Any) -> Array:
    """Return each cell's finite number, with 1 for true and 0 for false. A cell with anything else gives NaN."""
    values = _plain_numbers(column)
    if values is None:
        cells = _number_texts(column, truths=True)
        cells = pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, None)
        values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)


def numbers_of(
    path: Path, name: str, column: Any, rows: Array, truths: bool, why: str = "is not a plain number, such as 1234.5"
) -> Array:
    """Return each cell's number, or NaN where it is blank. A cell that holds anything else is refused.

    Args:
        truths: Whether true and yes are read as 1, and false and no as 0.
    """
    if (plain := _plain_numbers(column)) is not None:
        return plain
    cells = _number_texts(column, truths)
    try:
        return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException:
        refuse(path, name, column, rows, _first_unreadable(cells), why)


def _plain_numbers(column: Any) -> Array | None:
    """Return a column's numbers if they need no tidying, as most do not."""
    try:
        column[:_TRIED_FIRST].cast(pa.float64(), safe=False)  # Arrow is slow to fail on a long column.
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException:
        return None


def _number_texts(column: Any, truths: bool) -> Any:
    cells = pc.utf8_lower(texts(column))
    if truths:
        cells = pc.if_else(pc.is_in(cells, TRUE_WORDS), "1", cells)
        cells = pc.if_else(pc.is_in(cells, FALSE_WORDS), "0", cells)
    return pc.if_else(pc.is_in(cells, _BLANKS), None, cells)


def _first_unreadable(cells: Any) -> int:
    """Find the first cell that is no number by bisection, since Arrow's error does not say where it is."""
    low = 0
    high = len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            cells[low:middle].cast(pa.float64(), safe=False)
            low = middle
        except pa.ArrowException:
            high = middle
    return low


def cell_error(path: Path, name: str, column: Any, rows: Array, at: int, why: str) -> InputError:
    """Return the error for the cell at the index ``at``. ``rows`` has each cell's row in the file."""
    value = column[at].as_py()
    return InputError(f"{path}, row {rows[at]}, column {name}: {'' if value is None else value!r:.60} {why}")


def refuse(path: Path, name: str, column: Any, rows: Array, at: int, why: str) -> NoReturn:
    """Raise the error that ``cell_error`` makes for the cell at the index ``at``."""
    raise cell_error(path, name, column, rows, at, why)


def refuse_any(path: Path, name: str, column: Any, rows: Array, is_wrong: Array, why: str) -> None:
    """Refuse the first cell that ``is_wrong`` marks, if it marks any."""
    if is_wrong.any():
        refuse(path, name, column, rows, int(is_wrong.argmax()), why)
