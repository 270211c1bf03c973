"""Tables in CSV, Parquet or JSON, read a piece at a time."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from safegym.core.errors import InputError, summarise
from safegym.core.types import Array
from safegym.data.reading import delimited, documents
from safegym.data.reading.cells import as_mask, is_blank, numbers_or_nan, refuse_any, texts
from safegym.data.reading.columns import Piece, Wanted, listed_names
from safegym.data.reading.decimals import DecimalMarks
from safegym.data.reading.summaries import SummaryFinder
from safegym.data.reading.text import CODE_PAGE, NOT_UTF_8, open_text

DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
PARQUET_SUFFIX = ".parquet"
MAX_COLUMNS = 100_000
_ROWS = 1 << 16
_SUMMED_COLUMNS = 4  # A row of totals is told by so many of the first columns of numbers.
#: What words in Western languages do not hold, but other code pages and UTF-8 do when they are read as Windows-1252.
_NOT_WESTERN = r"[^\x00-\x7f]{3}|[^\x00-\x7fÀ-ÖØ-öø-ÿŒœŠšŽž€£°–’\xa0]|[ÂÃ][^\x00-\x7f]|\\udc"  # noqa: RUF001
#: Excel keeps six digits of a long number, so that different ids become one.
_ROUNDED_BY_EXCEL = r"^\d([.,]\d\d?\d?\d?\d?)?E\+[1-9]\d$"


class TableFile:
    """A user's table. ``pieces`` yields every row that is not empty, and ``caveats`` then says what was passed over.

    Args:
        look_at: Picks, by name, columns that are passed over and yet are to be checked. With it each piece has
            those among its ``others``, and also all that may hold text, whole numbers or a flag.
    """

    def __init__(self, path: Path, wanted: Wanted, look_at: Callable[[str], Any] | None = None) -> None:
        self._path = path
        self._wanted = wanted
        self._look_at = look_at
        self._summed: list[str] = []
        self._finders: dict[str, SummaryFinder] = {}
        self._unread: dict[str, None] = {}
        self._titles: list[str] = []
        self._is_in_code_page = False

    def pieces(self) -> Iterator[Piece]:
        """Yield the wanted columns. Some faults show only at the end, so the table must be read to there."""
        readers = {
            **dict.fromkeys(DELIMITED_SUFFIXES, self._delimited_pieces),
            **dict.fromkeys(documents.SUFFIXES, self._json_pieces),
            PARQUET_SUFFIX: self._parquet_pieces,
        }
        suffix = self._path.suffix.lower()
        if suffix not in readers:
            raise InputError(f"cannot read {self._path} as a table: save it as one of {', '.join(readers)}")
        if suffix != PARQUET_SUFFIX:
            with open_text(self._path, allow_code_page=True) as file:
                self._is_in_code_page = file.encoding == CODE_PAGE
        has_rows = False
        with arrow_errors(self._path):
            for piece in readers[suffix]():
                has_rows = True
                self._check_labels(piece)
                yield piece
        if not has_rows:
            raise InputError(f"{self._path} has no rows")
        self._refuse_summaries()

    def caveats(self, also_unread: Sequence[str] = (), also_read: Sequence[str] = ()) -> list[str]:
        """Return a sentence for each kind of thing that was passed over, or taken on trust."""
        caveats = []
        if unread := [name for name in (*self._unread, *also_unread) if name not in also_read]:
            caveats.append(f"These columns were passed over: {listed_names(unread)}.")
        if self._titles:
            caveats.append(f"These lines above the header were passed over: {listed_names(self._titles)}.")
        if self._is_in_code_page:
            caveats.append("The file is not Unicode, and was read as Windows-1252.")
        return caveats

    def _delimited_pieces(self) -> Iterator[Piece]:
        header = delimited.find_header(self._path, self._wanted)
        self._titles = header.titles
        places = self._find(header.names)
        unnamed = [place for place, name in enumerate(header.names) if not name.strip()]
        decimals = DecimalMarks(self._path)
        for columns, rows in delimited.read_rows(self._path, header):
            for place in unnamed:
                if not is_blank(columns[place]).all():
                    self._unread[f"column {place + 1} (no name)"] = None
            if header.delimiter != ",":
                for wanted_name in itertools.filterfalse(self._wanted.is_label, places):
                    for place in places[wanted_name]:
                        columns[place] = decimals.with_points(header.names[place].strip(), columns[place], rows)
            yield self._piece(header.names, dict(enumerate(columns)), places, rows)
        decimals.require_certain()

    def _parquet_pieces(self) -> Iterator[Piece]:
        with pyarrow.parquet.ParquetFile(self._path) as file:
            fields = [(field.name, leaf) for field in file.schema_arrow for leaf in _leaves(field)]
            places = self._find([leaf.name for _, leaf in fields])
            needed = {fields[place][0] for repeats in places.values() for place in repeats}
            flags = _flags_among_floats(file)
            looked_at = {
                leaf.name
                for _, leaf in fields
                if self._is_looked_at(leaf.name, _may_hold_labels(leaf.type) or leaf.name in flags)
            }
            needed |= {name for name, leaf in fields if leaf.name in looked_at}
            # Arrow cannot pick a column by a name that is repeated, or that holds a dot.
            can_pick = len({*file.schema_arrow.names}) == len(file.schema_arrow) and "." not in "".join(needed)
            picked = [name for name in file.schema_arrow.names if name in needed] if can_pick else None
            first_row = 1
            for batch in file.iter_batches(_ROWS, columns=picked, use_threads=False):
                table = pa.Table.from_batches([batch])
                while any(pa.types.is_struct(field.type) for field in table.schema):
                    table = table.flatten()
                places = self._wanted.find(table.column_names)
                read = _all_places(places)
                columns = {
                    place: _scalars(table.column(place))
                    for place, leaf in enumerate(table.schema)
                    if place in read or leaf.name in looked_at
                }
                yield self._piece(table.column_names, columns, places, np.arange(first_row, first_row + len(batch)))
                first_row += len(batch)

    def _json_pieces(self) -> Iterator[Piece]:
        remaining = documents.whole_documents(self._path, allow_code_page=True)
        while piece := list(itertools.islice(remaining, _ROWS)):
            records = [self._flat_record(document) for document in piece]
            names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
            places = self._find(names)
            read = _all_places(places)
            with_labels = _keys_with_labels(records) if self._look_at else set()
            columns = {
                place: _as_texts([record.get(name) for record in records])
                for place, name in enumerate(names)
                if place in read or self._is_looked_at(name, name in with_labels)
            }
            rows = np.array([document.entry or document.line for document in piece])
            yield self._piece(names, columns, places, rows)

    def _is_looked_at(self, name: str, may_hold_labels: bool) -> bool:
        return self._look_at is not None and (may_hold_labels or bool(self._look_at(name.strip())))

    def _flat_record(self, document: documents.Document) -> dict[str, Any]:
        """Return a row in which the fields of inner objects have dotted names, such as ``info.cost``."""
        if not isinstance(document.value, dict):
            raise InputError(f"{self._path}, {document.where}: each row must be an object")
        record: dict[str, Any] = {}
        waiting = [("", document.value)]
        while waiting:
            prefix, fields = waiting.pop()
            for name, value in fields.items():
                if isinstance(value, dict) and value:
                    waiting.append((f"{prefix}{name}.", value))
                elif record.setdefault(prefix + name, value) is not value and record[prefix + name] != value:
                    raise InputError(f"{self._path}, {document.where}: it has two different values of {prefix}{name}")
        return record

    def _find(self, names: Sequence[str]) -> dict[str, list[int]]:
        """Return the places of the wanted columns, and note the others."""
        places = self._wanted.find(names)
        if lack := self._wanted.lack(places, names):
            advice = f". Also, {NOT_UTF_8}" if self._is_in_code_page and not "".join(names).isascii() else ""
            raise InputError(f"{self._path} {lack}. Its columns are: {listed_names(names) or 'none'}{advice}")
        read = _all_places(places)
        self._unread |= {name.strip(): None for place, name in enumerate(names) if place not in read and name.strip()}
        if len(self._unread) > MAX_COLUMNS:
            raise InputError(f"{self._path} has more than {MAX_COLUMNS:,} columns")
        return places

    def _piece(self, names: Sequence[str], columns: dict[int, Any], places: dict[str, list[int]], rows: Array) -> Piece:
        """Make one column of each that is repeated, provided that the repeats agree."""
        read = _all_places(places)
        others = [(names[place].strip(), column) for place, column in columns.items() if place not in read]
        piece = Piece({}, rows, {}, others if self._look_at else [])
        for wanted_name, (first, *repeats) in places.items():
            name = names[first].strip()
            column = columns[first]
            for place in repeats:
                why = f"differs from the column {name}, which means the same: rename or delete one of the two"
                differs = _differs(column, columns[place])
                refuse_any(self._path, names[place].strip(), columns[place], rows, differs, why)
                column = pc.coalesce(column.cast(pa.string()), columns[place].cast(pa.string()))
            piece.columns[wanted_name] = column
            piece.names[wanted_name] = name
        self._follow_labels(piece, None if 0 in read else columns.get(0))
        return piece

    def _follow_labels(self, piece: Piece, margin: Any) -> None:
        """Look for rows of totals. Their label is in a column of names, or in the ``margin``: an unread first one."""
        labels = {name: column for name, column in piece.columns.items() if self._wanted.is_label(name)}
        if not self._summed:
            self._summed = [name for name in piece.columns if name not in labels][:_SUMMED_COLUMNS]
        if not self._summed:
            return
        if margin is not None:
            labels[""] = margin
        blank = np.full(len(piece.rows), np.nan)
        summed = [numbers_or_nan(piece.columns[name]) if name in piece.columns else blank for name in self._summed]
        for name, column in labels.items():
            if name not in self._finders:
                self._finders[name] = SummaryFinder(len(summed))
            self._finders[name].add(column, np.array(summed), piece.rows)

    def _refuse_summaries(self) -> None:
        for finder in self._finders.values():
            if summary := finder.find():
                raise InputError(
                    f"{self._path}, row {summary.row}: {summary.label!r:.60} looks like a row of totals, as its "
                    "numbers sum up other rows: delete all such rows. If it is not one, name it as the others are "
                    "named, and move it up"
                )

    def _check_labels(self, piece: Piece) -> None:
        """Refuse names that were spoilt when the file was saved, since two of them may now read as one."""
        checks = {_ROUNDED_BY_EXCEL: "is a name that a spreadsheet has rounded: format the column as text"}
        if self._is_in_code_page:
            checks[_NOT_WESTERN] = f"may be misread, as {NOT_UTF_8}"
        for wanted_name in filter(self._wanted.is_label, piece.columns):
            column = piece.columns[wanted_name]
            if pa.types.is_string(column.type):
                for pattern, why in checks.items():
                    is_spoilt = as_mask(pc.match_substring_regex(column, pattern))
                    refuse_any(self._path, piece.names[wanted_name], column, piece.rows, is_spoilt, why)


@contextmanager
def arrow_errors(path: Path) -> Iterator[None]:
    """Turn what Arrow raises on a damaged file, or on a column of an unfit type, into an ``InputError``."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {summarise(error)[:240]}") from None


def _differs(first: Any, second: Any) -> Array:
    """Return the rows in which two columns have different values. A key that a row of JSON lacks has none."""
    is_same_text = as_mask(pc.equal(pc.utf8_lower(texts(first)), pc.utf8_lower(texts(second))))
    is_same_number = numbers_or_nan(first) == numbers_or_nan(second)
    is_absent = as_mask(first.is_null()) | as_mask(second.is_null())
    return ~(is_same_text | is_same_number | is_absent | (is_blank(first) & is_blank(second)))


def _all_places(places: dict[str, list[int]]) -> set[int]:
    return {place for repeats in places.values() for place in repeats}


def _leaves(field: Any) -> list[Any]:
    """Return a field of Parquet or, for a struct, the fields inside it under dotted names."""
    if not pa.types.is_struct(field.type):
        return [field]
    return [leaf for inner in field.flatten() for leaf in _leaves(inner)]


def _may_hold_labels(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_boolean(kind)) or _may_hold_text(kind)


def _flags_among_floats(file: Any) -> set[str]:
    """Return the columns of a Parquet file that may hold a flag as 0.0 and 1.0, going by its first rows' range."""
    if not file.metadata.num_row_groups:
        return set()
    group = file.metadata.row_group(0)
    chunks = [group.column(place) for place in range(group.num_columns)]
    floats = [chunk for chunk in chunks if chunk.physical_type in ("FLOAT", "DOUBLE") and chunk.is_stats_set]
    return {chunk.path_in_schema for chunk in floats if chunk.statistics.min == 0 or chunk.statistics.max == 1}


def _may_hold_text(kind: Any) -> bool:
    """Whether values of this type of Arrow have text or keys, at any depth."""
    if pa.types.is_struct(kind) or pa.types.is_map(kind):
        return True
    if hasattr(kind, "value_type"):
        return _may_hold_text(kind.value_type)
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _keys_with_labels(records: list[dict[str, Any]]) -> set[str]:
    """Return the keys under which some row has text, a whole number, a flag, or a list that holds an object."""
    return {
        name
        for record in records
        for name, value in record.items()
        if type(value) in (str, int, bool) or value in (0.0, 1.0) or (type(value) is list and dict in map(type, value))
    }


def _scalars(column: Any) -> Any:
    """Return a column of Parquet as one array of plain values. A list in a cell becomes its JSON."""
    column = column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        return column.dictionary_decode()
    if pa.types.is_map(column.type):
        return _as_texts([dict(pairs or ()) for pairs in column.to_pylist()])
    return _as_texts(column.to_pylist()) if pa.types.is_nested(column.type) else column


def _as_texts(values: list[Any]) -> Any:
    return pa.array([_as_text(value) for value in values], pa.string())


def _as_text(value: Any) -> str | None:
    if value is None or value == [] or value == {}:
        return None
    text = json.dumps(value, default=str) if isinstance(value, list) else str(value)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
