"""Decimal commas, in a table whose columns are not parted by commas."""

from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.reading.cells import as_mask, cell_error, texts

_MARKS = {".": "points", ",": "commas"}
_WITH_DECIMALS = r"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$"
_MAY_BE_THOUSANDS = r"^[+-]?[1-9]\d?\d?[{mark}]\d\d\d$"


class DecimalMarks:
    """Reads ``0,5`` as a half, and works out whether ``1.200`` and ``1,200`` are sure to mean 1.2.

    They are only if the file's other numbers use that mark for decimals, and none uses the other mark. That is known
    once the whole file has been seen, so ``require_certain`` comes last.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._decimal_marks: set[str] = set()
        self._first_doubts: dict[str, InputError] = {}

    def with_points(self, name: str, column: Any, rows: Array) -> Any:
        """Return the column with a point in place of each decimal comma."""
        cells = texts(column)
        for mark, plural in _MARKS.items():
            has_decimals = as_mask(pc.match_substring_regex(cells, _WITH_DECIMALS.format(mark=mark)))
            is_in_doubt = as_mask(pc.match_substring_regex(cells, _MAY_BE_THOUSANDS.format(mark=mark)))
            if (has_decimals & ~is_in_doubt).any():
                self._decimal_marks.add(mark)
            if is_in_doubt.any() and mark not in self._first_doubts:
                why = (
                    f"may have thousands or decimals, as the other numbers do not all have decimal {plural}: "
                    "save the table with no separator for thousands, or with commas between its columns"
                )
                self._first_doubts[mark] = cell_error(self._path, name, cells, rows, int(is_in_doubt.argmax()), why)
        has_comma = pc.match_substring_regex(cells, _WITH_DECIMALS.format(mark=","))
        return pc.if_else(has_comma, pc.replace_substring(cells, ",", "."), cells)

    def require_certain(self) -> None:
        for mark, error in self._first_doubts.items():
            if self._decimal_marks != {mark}:
                raise error
