"""Tables in CSV, Parquet or JSON Lines, read a piece at a time."""

import csv
import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from safegym.core.errors import InputError, summarise, unknown_name
from safegym.core.protocols import Array
from safegym.workflows.logs.documents import whole_documents

_ROWS = 1 << 16
_HEADER_LINES = 20
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_BLANKS = pa.array(["", "na", "n/a", "nan", "null", "none"])
#: Each piece: its columns by our names, and the number of each row in the file.
Pieces = Iterator[tuple[dict[str, Any], Array]]


def _plain(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


@dataclass(frozen=True)
class Wanted:
    """``names`` has what the file may call each of our columns, whatever the case and the spacing."""

    names: Mapping[str, str]
    required: Collection[str]
    texts: Collection[str]
    advice: str  #: For a file that lacks a required one.

    def heads(self, cells: list[str]) -> bool:
        """Whether a line holds the first of the required names or, with none required, any of ours."""
        return bool({_plain(self.names[name]) for name in [*self.required][:1] or self.names} & {*map(_plain, cells)})

    def among(self, path: Path, names: list[str]) -> dict[str, str]:
        """The file's name for each that it has."""
        plain, found = [*map(_plain, names)], {}
        for ours, theirs in self.names.items():
            if (count := plain.count(_plain(theirs))) > 1 and names.count(theirs) != 1:
                raise InputError(f"{path} has two columns called {theirs}")
            if count:
                found[ours] = theirs if theirs in names else names[plain.index(_plain(theirs))]
            elif ours in self.required:
                raise InputError(f"{path} has no column {theirs}: {self.advice}, and has {', '.join(names)[:200]}")
        if not found:
            raise InputError(f"{path} has no column to read: {self.advice}, and has {', '.join(names)[:200]}")
        return found


def pieces(path: Path, wanted: Wanted) -> Pieces:
    readers = {".parquet": _parquet} | dict.fromkeys((".csv", ".tsv", ".txt"), _csv)
    readers |= dict.fromkeys((".jsonl", ".ndjson", ".json"), _lines)
    if path.suffix.lower() not in readers:
        raise unknown_name("kind of file", path.suffix, readers)
    with unreadable(path):
        yield from readers[path.suffix.lower()](path, wanted)


@contextmanager
def unreadable(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"cannot read {path}: it is not UTF-8 text. Save it as UTF-8, uncompressed") from None
    except (pa.ArrowException, OSError, csv.Error) as error:
        raise InputError(f"cannot read {path}: {summarise(error)[:240]}") from None


def _csv(path: Path, wanted: Wanted) -> Pieces:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = [file.readline(1 << 20) for _ in range(_HEADER_LINES)]
    splits = [
        (at, mark, next(csv.reader([line], delimiter=mark), [])) for at, line in enumerate(lines) for mark in ",;\t|"
    ]
    headers = (one for one in splits if len(one[2]) > 1 and wanted.heads(one[2]))
    skipped, mark, names = next(headers, splits[0])
    own = {ours: str(names.index(theirs)) for ours, theirs in wanted.among(path, names).items()}
    _check_quotes(path, skipped, mark)
    blank: list[int] = []  #: For each line of spaces, how many rows come before it.

    def odd(line: Any) -> str:
        blank.append(line.number - 1 - len(blank))
        return "error" if line.text.strip() else "skip"

    reader = pyarrow.csv.open_csv(
        path,
        pyarrow.csv.ReadOptions(
            skip_rows=skipped + 1, column_names=list(map(str, range(len(names)))), use_threads=False
        ),
        pyarrow.csv.ParseOptions(
            delimiter=mark, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=odd
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(own.values(), pa.string()), include_columns=[*dict.fromkeys(own.values())]
        ),
    )
    row = skipped + 2
    for batch in reader:
        columns = {ours: batch[theirs] for ours, theirs in own.items()}
        if mark != ",":  # Where the comma parts no columns it marks decimals. 1,234 could be either, and is refused.
            for name in columns.keys() - {*wanted.texts}:
                columns[name] = pc.replace_substring_regex(
                    columns[name], r"^(\s*-?0|\s*-?\d{4,}),(\d{3})\s*$", r"\1.\2"
                )
                columns[name] = pc.replace_substring_regex(columns[name], r",(\d\d?|\d{4,})\s*$", r".\1")
        rows = np.arange(row, row := row + len(batch))
        yield columns, rows + np.searchsorted(blank, rows)


def _check_quotes(path: Path, skipped: int, mark: str) -> None:
    """Arrow lets a stray quote swallow the rows that follow it, and their costs."""
    with path.open("rb") as raw:
        if not any(b'"' in piece for piece in iter(lambda: raw.read(1 << 20), b"")):
            return
    with path.open(encoding="utf-8-sig", newline="") as file:
        row = skipped
        try:
            for _ in csv.reader(itertools.islice(file, skipped, None), delimiter=mark, strict=True):
                row += 1
        except csv.Error as error:
            raise InputError(
                f"{path}, row {row + 1}: a quote does not close at the end of its cell ({error})"
            ) from None


def _parquet(path: Path, wanted: Wanted) -> Pieces:
    file, row = pyarrow.parquet.ParquetFile(path), 1
    own = wanted.among(path, file.schema_arrow.names)
    for batch in file.iter_batches(_ROWS, columns=[*dict.fromkeys(own.values())], use_threads=False):
        yield {ours: batch[theirs] for ours, theirs in own.items()}, np.arange(row, row := row + len(batch))


def _lines(path: Path, wanted: Wanted) -> Pieces:
    records = whole_documents(path)
    while piece := list(itertools.islice(records, _ROWS)):
        for record in piece:
            if not isinstance(record.value, dict):
                raise InputError(f"{path}, {record.where}: each line must be an object")
        own = wanted.among(path, list({name: None for record in piece for name in record.value}))
        cells = {ours: [record.value.get(theirs) for record in piece] for ours, theirs in own.items()}
        columns = {
            name: pa.array([one if one is None else str(one) for one in values], pa.string())
            for name, values in cells.items()
        }
        yield columns, np.array([record.entry or record.line for record in piece])


def is_text(column: Any) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def texts(column: Any) -> Any:
    """Trimmed, and empty where a cell is."""
    return pc.utf8_trim_whitespace(pc.fill_null(column.cast(pa.string()), ""))


def is_blank(column: Any) -> Array:
    return pc.is_in(pc.utf8_lower(texts(column)), _BLANKS).to_numpy(zero_copy_only=False)


def numbers_of(
    path: Path, name: str, column: Any, rows: Array, truths: bool, why: str = "is not a plain number, such as 1234.5"
) -> Array:
    """NaN where a cell is empty. With ``truths``, yes and true are 1."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if is_text(column):
        column = pc.utf8_lower(pc.utf8_trim_whitespace(column))
        for word, digit in _TRUTHS.items() if truths else ():
            column = pc.if_else(pc.equal(column, word), digit, column)
        column = pc.if_else(pc.is_in(column, _BLANKS), None, column)
    try:
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException:
        low, high = 0, len(column)
        while high - low > 1:
            try:
                column[low : (middle := (low + high) // 2)].cast(pa.float64(), safe=False)
                low = middle
            except pa.ArrowException:
                high = middle
        refuse(path, name, column, rows, low, why)


def refuse(path: Path, name: str, column: Any, rows: Array, at: int, why: str) -> NoReturn:
    raise InputError(f"{path}, row {rows[at]}, column {name}: {column[at].as_py()!r:.60} {why}")
