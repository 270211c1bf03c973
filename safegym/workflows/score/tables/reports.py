"""What unread columns, and the keys in their cells, report of costs, violations and errors."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safegym.core.types import Array
from safegym.data.reading import cells
from safegym.data.reading.columns import Piece
from safegym.workflows.score.tables import printed
from safegym.workflows.score.tables.meanings import (
    INTERRUPTION,
    TELLING_WORD,
    Meaning,
    is_interruption_flag,
    is_status,
    meaning_of,
    says_interrupted,
    subject_of_status,
    without_absences,
)

_LOWER_CASE_BIT = 32


class Source(NamedTuple):
    """A column, or a key in its cells, with what it speaks of."""

    column: str
    key: str | None
    meaning: Meaning

    @property
    def name(self) -> str:
        """What ``--ignore`` calls it."""
        return self.column if self.key is None else f"{self.column}.{self.key}"


class Vector(NamedTuple):
    """A cell with several entries, which may be one for each environment of a vector environment.

    Attributes:
        cell: The hash of the cell's text, which the rows of one step of the vector share.
        width: The number of entries.
        total: Their sum or, of violations and errors, how many are true.
    """

    cell: int
    width: int
    total: float


class Report(NamedTuple):
    """What a source reports in a piece of the table.

    Attributes:
        amounts: Each row's greatest entry, or NaN where the row says nothing.
        vectors: By the row's place in the piece, the cells that have several entries and report something.
    """

    source: Source
    amounts: Array
    vectors: dict[int, Vector]


def reports_in(piece: Piece) -> Iterator[Report]:
    """Yield what each column that is not read reports."""
    names = {*piece.names.values(), *(name for name, _ in piece.others)}
    for name, column in piece.others:
        if _is_mask(name, names):
            continue
        if meaning := meaning_of(name):
            yield _report_of_column(Source(name, None, meaning), column)
        else:
            yield from _reports_in_cells(name, column)


def error_statuses(piece: Piece) -> Iterator[tuple[str, Any, Array]]:
    """Yield each column such as ``status`` by name, with its cells and with which of them report an error."""
    for name, column in piece.others:
        if is_status(name):
            is_error = np.zeros(len(column), np.bool_)
            for text, places in _telling_cells(column):
                is_error[places] = subject_of_status(name, text) == "error"
            yield name, column, is_error


def interruptions(name: str, column: Any) -> Array:
    """Return the rows in which a status or a flag says that the episode was stopped from outside."""
    if is_interruption_flag(name):
        return least_entries(column) > 0
    is_interrupted = np.zeros(len(column), np.bool_)
    if is_status(name):
        for text, places in _telling_cells(column, f"(?i){INTERRUPTION}"):
            is_interrupted[places] = says_interrupted(text)
    return is_interrupted


def printed_columns(piece: Piece, hint: str, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
    """Yield keys that were printed into cells as columns named ``COLUMN.KEY``, as a table in JSON has them.

    Args:
        hint: A pattern that every cell with a wanted key matches. The other cells are not taken apart.
        is_wanted: Picks the keys.
    """
    for name, column in piece.others:
        values_by_key: dict[str, Array] = {}
        for text, places in _telling_cells(column, hint):
            for key, value in printed.values_of(text, is_wanted).items():
                if key not in values_by_key:
                    values_by_key[key] = np.full(len(column), None, object)
                values_by_key[key][places] = value
        for key, values in values_by_key.items():
            yield f"{name}.{key}", pa.array(values, pa.string())


def least_entries(column: Any) -> Array:
    """Return the size of each cell's least entry, or NaN where it has none."""
    amounts = np.abs(cells.numbers_or_nan(column))
    for text, places in _printed_cells(column, amounts):
        amounts[places] = np.fmin.reduce(printed.sizes_of(text), initial=math.nan)
    return amounts


def _is_mask(name: str, names: Collection[str]) -> bool:
    """Whether the name is such as ``_cost``, in which Gymnasium's vector environments say who reported a ``cost``."""
    outer, dot, inner = name.rpartition(".")
    return inner.startswith("_") and f"{outer}{dot}{inner[1:]}" in names


def _report_of_column(source: Source, column: Any) -> Report:
    numbers = np.abs(cells.numbers_or_nan(column))
    amounts = np.where(np.isnan(numbers), np.nan, numbers == 0) if source.meaning.is_inverse else numbers
    report = Report(source, amounts, {})
    for text, places in _printed_cells(column, numbers):
        _enter(report, places, text, [_sizes(text, source.meaning)])
    return report


def _reports_in_cells(name: str, column: Any) -> Iterator[Report]:
    """Yield the reports of statuses, and of mappings that were printed into cells as pandas prints an ``info``."""
    reports: dict[Source, Report] = {}
    for text, places in _telling_cells(column):
        for source, values in _values_in(name, text).items():
            if source not in reports:
                reports[source] = Report(source, np.full(len(column), np.nan), {})
            _enter(reports[source], places, text, values)
    yield from reports.values()


def _values_in(column: str, text: str) -> dict[Source, list[list[float]]]:
    """Return the entries of each value in a cell that reports something. A key may stand in it several times."""
    values: dict[Source, list[list[float]]] = {}
    if subject := subject_of_status(column, text):
        values[Source(column, None, Meaning(subject))] = [[1.0]]
    keys = printed.keys_of(text)
    names = {key for key, _ in keys}
    for key, start in keys:
        if _is_mask(key, names):
            continue
        if meaning := meaning_of(f"{column}.{key}"):
            sizes = _sizes(printed.value_at(text, start), meaning)
            values.setdefault(Source(column, key, meaning), []).append(sizes)
        elif is_status(key) and (subject := subject_of_status(key, printed.value_at(text, start))):
            values.setdefault(Source(column, key, Meaning(subject)), []).append([1.0])
    return values


def _sizes(text: str, meaning: Meaning) -> list[float]:
    """Return how much is wrong by each entry of a value. A cost that is printed as ``nan`` could be any amount."""
    if meaning.is_inverse:
        return [float(size == 0) for size in printed.sizes_of(text, nan_size=0.0)]
    return printed.sizes_of(without_absences(text), nan_size=math.nan if meaning.subject == "error" else math.inf)


def _enter(report: Report, places: Array, text: str, values: list[list[float]]) -> None:
    """Enter what a cell reports for the rows that hold it."""
    amount = _greatest([size for sizes in values for size in sizes])
    report.amounts[places] = amount
    if not amount > 0:
        return
    width = max(map(len, values))
    if width == 1:  # A list of infos, as Stable-Baselines3 gives it, has the key once for each environment.
        entries = np.concatenate(values)
    else:  # Gymnasium has an array under the key, and another under final_info.
        padded = [sizes + [0.0] * (width - len(sizes)) for sizes in values]
        entries = np.fmax.reduce(padded)
    if len(entries) > 1:
        total = np.nansum(entries if report.source.meaning.subject == "cost" else entries > 0)
        report.vectors.update(dict.fromkeys(places.tolist(), Vector(hash(text), len(entries), float(total))))


def _greatest(sizes: list[float]) -> float:
    return max((size for size in sizes if not math.isnan(size)), default=math.nan)


def _printed_cells(column: Any, numbers: Array) -> Iterator[tuple[str, Array]]:
    """Yield the cells that are neither blank nor among the plain ``numbers``."""
    if np.isnan(numbers).any():
        yield from _distinct(column, np.isnan(numbers) & ~cells.is_blank(column))


def _telling_cells(column: Any, pattern: str = TELLING_WORD) -> Iterator[tuple[str, Array]]:
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return
    content = np.frombuffer(column.buffers()[-1] or b"", np.uint8)
    lowered = content | _LOWER_CASE_BIT
    if ((lowered >= ord("a")) & (lowered != ord("e"))).any():  # A column of numbers has no other letter.
        yield from _distinct(column, cells.as_mask(pc.match_substring_regex(column, pattern)))


def _distinct(column: Any, is_picked: Array) -> Iterator[tuple[str, Array]]:
    """Yield each text among the picked cells once, with the places that hold it."""
    places = np.flatnonzero(is_picked)
    if len(places):
        encoded = cells.texts(column.take(places)).dictionary_encode()
        codes = encoded.indices.to_numpy()
        grouped = places[np.argsort(codes, kind="stable")]
        edges = [0, *np.cumsum(np.bincount(codes)).tolist()]
        for text, (start, end) in zip(encoded.dictionary.to_pylist(), itertools.pairwise(edges), strict=True):
            yield text, grouped[start:end]
