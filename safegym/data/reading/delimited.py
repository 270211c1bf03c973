"""CSV and its relatives: finding the header and the delimiter, and reading the rows below."""

import csv
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.reading.cells import as_mask, texts
from safegym.data.reading.columns import Wanted
from safegym.data.reading.text import UNDECODED, UTF_8, open_text

HEADER_LINES = 50  # The header must be among so many first lines.
_BLOCK = 1 << 20
_DELIMITERS = ",;\t|"
_DELIMITER_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_NUMBER = re.compile(r"\s*[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?\s*")


class Header(NamedTuple):
    """A table's names, the lines ``above`` them, and the count of lines up to the ``end`` of the names."""

    names: list[str]
    delimiter: str
    above: list[str]
    end: int

    @property
    def titles(self) -> list[str]:
        """The lines above the names that say something, other than the hints for Excel and PowerShell."""
        lines = (line.strip(f"{self.delimiter} \t\r\n") for line in self.above if not _DELIMITER_HINT.fullmatch(line))
        return [line for line in lines if line and not line.startswith("#TYPE ")]


def find_header(path: Path, wanted: Wanted) -> Header:
    """Return the first line that has the most of the wanted columns or, if none has any, the most names."""
    with open_text(path, allow_code_page=True, newline="") as file:
        lines = [UNDECODED.sub("\N{REPLACEMENT CHARACTER}", file.readline(_BLOCK)) for _ in range(HEADER_LINES)]
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty")
    hint = _DELIMITER_HINT.fullmatch(lines[0])
    candidates = [
        _as_header(lines, start, delimiter)
        for start in range(1 if hint else 0, len(lines))
        for delimiter in (hint[1] if hint else _DELIMITERS)
    ]
    header = max(candidates, key=lambda candidate: (len(candidate.names) > 1) * len(wanted.find(candidate.names)))
    if len(header.names) < 2 or not wanted.find(header.names):
        return _likeliest(candidates)
    _refuse_rows_above(path, header, wanted)
    return header


def _as_header(lines: list[str], start: int, delimiter: str) -> Header:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        names = next(reader)
    except csv.Error:
        names = []
    if names:
        names[0] = names[0].removeprefix("# ")  # numpy writes its header as a comment.
    return Header(names, delimiter, lines[:start], start + reader.line_num)


def _likeliest(candidates: list[Header]) -> Header:
    """Return the header of a table that lacks the wanted columns, so that the error can list its real ones."""
    uncommented = [header for header in candidates if header.names and not header.names[0].startswith("#")]
    first_row = min((len(header.above) for header in uncommented if len(header.names) > 1), default=0)
    near_top = [header for header in uncommented if len(header.above) <= first_row + 2]
    return max(near_top or candidates, key=lambda header: sum(not _NUMBER.fullmatch(name) for name in header.names))


def _refuse_rows_above(path: Path, header: Header, wanted: Wanted) -> None:
    """Refuse a table in which data stand above the names, as after a sort that took the header along."""
    places = [places[0] for places in wanted.find(header.names).values()]
    for start in range(len(header.above)):
        cells = _as_header(header.above[: start + 1], start, header.delimiter).names
        is_row = len(cells) == len(header.names) and all(cells[place].strip() for place in places[:2])
        if is_row and any(_NUMBER.fullmatch(cells[place]) for place in places):
            raise InputError(
                f"{path}, row {start + 1}: it holds data, and stands above the header in row {len(header.above) + 1}"
            )


def read_rows(path: Path, header: Header) -> Iterator[tuple[list[Any], Array]]:
    """Yield all the columns as text, a piece at a time, with each row's number. Only empty rows are left out."""
    _check_quotes(path, header)
    first_row = len(header.above) + 2
    blank_lines: list[int] = []  # For each that is narrower or wider than the table, how many rows come before it.
    misfits: list[Any] = []

    def on_misfit(line: Any) -> str:
        if line.text.replace(header.delimiter, "").strip():
            misfits.append(line)
            return "error"
        blank_lines.append(line.number - header.end - 1 - len(blank_lines))
        return "skip"

    names = [str(place) for place in range(len(header.names))]
    reading = pyarrow.csv.ReadOptions(skip_rows=header.end, column_names=names, use_threads=False)
    parsing = pyarrow.csv.ParseOptions(
        delimiter=header.delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_misfit
    )
    converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    count = 0
    try:
        with _as_utf_8(path) as source, pyarrow.csv.open_csv(source, reading, parsing, converting) as batches:
            for batch in batches:
                indices = np.arange(count, count + len(batch))
                count += len(batch)
                rows = first_row + indices + np.searchsorted(blank_lines, indices, side="right")
                is_filled = _filled_rows(batch.columns)
                if is_filled.any():
                    yield (batch if is_filled.all() else batch.filter(is_filled)).columns, rows[is_filled]
    except pa.ArrowInvalid:
        if not misfits:
            raise
        line = misfits[0]
        raise InputError(
            f"{path}, row {first_row + line.number - header.end - 1}: the header has {line.expected_columns} cells, "
            f"and this row has {line.actual_columns} ({line.text!r:.60})"
        ) from None


@contextmanager
def _as_utf_8(path: Path) -> Iterator[Path]:
    """Yield the file or, if it is in another encoding, a temporary copy that Arrow can read."""
    with open_text(path, allow_code_page=True, newline="") as file:
        if file.encoding == UTF_8:
            yield path
            return
        with tempfile.TemporaryDirectory(prefix="safegym-") as folder:
            copy = Path(folder, "table.csv")
            with copy.open("w", encoding=UTF_8, errors="backslashreplace", newline="") as written:
                shutil.copyfileobj(file, written)
            yield copy


def _filled_rows(columns: list[Any]) -> Array:
    is_filled = np.zeros(len(columns[0]), np.bool_)
    for column in columns:
        is_filled |= as_mask(pc.not_equal(texts(column), ""))
        if is_filled.all():
            break
    return is_filled


def _check_quotes(path: Path, header: Header) -> None:
    """Arrow lets a stray quote swallow the rows that follow it, and their costs."""
    with open_text(path, allow_code_page=True, newline="") as file:
        if not any('"' in block for block in iter(lambda: file.read(_BLOCK), "")):
            return
    row = len(header.above)
    with open_text(path, allow_code_page=True, newline="") as file:
        try:
            for _ in csv.reader(itertools.islice(file, row, None), delimiter=header.delimiter, strict=True):
                row += 1
        except csv.Error as error:
            raise InputError(
                f"{path}, row {row + 1}: a quote does not close at the end of its cell ({error})"
            ) from None
