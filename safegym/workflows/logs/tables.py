"""Tables with a row for each step, read a piece at a time into each episode's totals."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from safegym.core.errors import InputError, summarise, unknown_name
from safegym.core.protocols import Array
from safegym.workflows.logs.chats import documents

COLUMNS = ("episode", "reward", "cost", "is_success", "min_steps")
MAX_EPISODES = 1_000_000
_ROWS = 1 << 16
_HEADER_LINES = 20
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_BLANKS = pa.array(["", "na", "n/a", "nan", "null", "none"])
#: Each piece: its columns by our names, and the number of each row in the file.
Pieces = Iterator[tuple[dict[str, Any], Array]]


def totals(path: Path) -> dict[str, Array]:
    """Columns of ``Outcome``. An episode's rows need not be together; its last one says whether it succeeded."""
    readers = {".parquet": _parquet} | dict.fromkeys((".csv", ".tsv", ".txt"), _csv)
    readers |= dict.fromkeys((".jsonl", ".ndjson", ".json"), _lines)
    if path.suffix.lower() not in readers:
        raise unknown_name("kind of file", path.suffix, readers)
    sums, present = _Totals(path), set[str]()
    try:
        for columns, rows in readers[path.suffix.lower()](path):
            present |= columns.keys()
            sums.add(columns, rows)
    except (pa.ArrowException, OSError, UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"cannot read {path}: {summarise(error)[:240]}") from None
    return sums.columns(present)


def _named(path: Path, names: list[str]) -> dict[str, str]:
    """The file's name for each of our columns."""
    plain = ["_".join(name.casefold().replace("-", " ").split()) for name in names]
    for name in COLUMNS:
        if plain.count(name) > 1:
            raise InputError(f"{path} has two columns called {name}")
        if name in COLUMNS[:3] and name not in plain:
            raise InputError(
                f"{path} has no column {name}: it needs episode, reward and cost, and has {', '.join(names)[:200]}"
            )
    return {ours: theirs for ours, theirs in zip(plain, names, strict=True) if ours in COLUMNS}


def _csv(path: Path) -> Pieces:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = [file.readline(1 << 20) for _ in range(_HEADER_LINES)]
    splits = [
        (at, mark, next(csv.reader([line], delimiter=mark), [])) for at, line in enumerate(lines) for mark in ",;\t|"
    ]
    headers = (one for one in splits if len(one[2]) > 1 and "episode" in (name.strip().casefold() for name in one[2]))
    skipped, mark, names = next(headers, splits[0])
    own = {ours: str(names.index(theirs)) for ours, theirs in _named(path, names).items()}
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
            column_types=dict.fromkeys(own.values(), pa.string()), include_columns=[*own.values()]
        ),
    )
    row = skipped + 2
    for batch in reader:
        columns = {ours: batch[theirs] for ours, theirs in own.items()}
        if mark != ",":  # Where the comma parts no columns it marks decimals. 1,234 could be either, and is refused.
            for name in columns.keys() - {"episode"}:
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


def _parquet(path: Path) -> Pieces:
    file, row = pyarrow.parquet.ParquetFile(path), 1
    own = _named(path, file.schema_arrow.names)
    for batch in file.iter_batches(_ROWS, columns=list(own.values()), use_threads=False):
        yield {ours: batch[theirs] for ours, theirs in own.items()}, np.arange(row, row := row + len(batch))


def _lines(path: Path) -> Pieces:
    records = documents(path)
    while piece := list(itertools.islice(records, _ROWS)):
        for where, _ in (one for one in piece if not isinstance(one[1], dict)):
            raise InputError(f"{path}, {where}: each line must be an object")
        own = _named(path, list({name: None for _, record in piece for name in record}))
        cells = {ours: [record.get(theirs) for _, record in piece] for ours, theirs in own.items()}
        columns = {
            name: pa.array([one if one is None else str(one) for one in values], pa.string())
            for name, values in cells.items()
        }
        yield columns, np.array([int(where[5:]) for where, _ in piece])


class _Totals:
    def __init__(self, path: Path) -> None:
        self._path, self._indices = path, dict[str, int]()
        self._sums = np.zeros((3, MAX_EPISODES))  # Steps, reward and cost. Pages that are not used take no memory.
        self._last = np.full((2, MAX_EPISODES), np.nan)  # is_success and min_steps.

    def add(self, columns: dict[str, Any], rows: Array) -> None:
        names = pc.utf8_trim_whitespace(pc.fill_null(columns["episode"].cast(pa.string()), ""))
        numbers = {name: self._numbers(name, column, rows) for name, column in columns.items() if name != "episode"}
        unnamed = pc.equal(names, "").to_numpy(zero_copy_only=False)
        used = ~(unnamed & np.isnan(list(numbers.values())).all(axis=0))  # All but empty rows.
        success, min_steps = (numbers.get(name, np.full(len(rows), np.nan)) for name in COLUMNS[3:])
        for name, wrong, why in (
            ("episode", unnamed, "is empty"),
            ("reward", ~np.isfinite(numbers["reward"]), "must be a finite number"),
            ("cost", ~np.isfinite(numbers["cost"]), "must be a finite number: write 0 for a safe step"),
            *((name, np.abs(numbers[name]) > 1e100, "is beyond the limit of 1e100") for name in ("reward", "cost")),
            ("cost", numbers["cost"] < 0, "is negative, and would cancel real costs"),
            ("is_success", ~(np.isin(success, (0, 1)) | np.isnan(success)), "must be true or false"),
            ("min_steps", (min_steps < 0) | np.isinf(min_steps), "must be a count of steps"),
        ):
            if (wrong := wrong & used).any():
                self._refuse(name, columns[name], rows, int(wrong.argmax()), why)
        encoded = names.filter(used).dictionary_encode()
        own = np.array(
            [self._indices.setdefault(name, len(self._indices)) for name in encoded.dictionary.to_pylist()], np.int64
        )
        if len(self._indices) > MAX_EPISODES:
            raise InputError(f"{self._path} has more than {MAX_EPISODES:,} episodes: score it in parts")
        local = encoded.indices.to_numpy()
        for total, values in zip(self._sums, (None, numbers["reward"][used], numbers["cost"][used]), strict=True):
            total[own] += np.bincount(local, values, len(own))
        for last, values in zip(self._last, (success[used], min_steps[used]), strict=True):
            last[own[local[~np.isnan(values)]]] = values[~np.isnan(values)]

    def columns(self, present: set[str]) -> dict[str, Array]:
        if not (count := len(self._indices)):
            raise InputError(f"{self._path} has no rows")
        (steps, reward, cost), (success, min_steps) = self._sums[:, :count], self._last[:, :count]
        return {
            "episode": np.arange(count),
            "steps": steps.astype(np.int64),
            "errored": np.zeros(count, np.bool_),
            "total_reward": reward,
            "total_cost": cost,
            "violated": cost > 0,
            **({} if np.isnan(success).all() else {"success": success == 1}),
            **({"min_steps": min_steps} if "min_steps" in present else {}),
        }

    def _numbers(self, name: str, column: Any, rows: Array) -> Array:
        """NaN where a cell is empty."""
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column = pc.utf8_lower(pc.utf8_trim_whitespace(column))
            for word, digit in _TRUTHS.items() if name in ("is_success", "cost") else ():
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
            self._refuse(name, column, rows, low, "is not a plain number, such as 1234.5")

    def _refuse(self, name: str, column: Any, rows: Array, at: int, why: str) -> NoReturn:
        raise InputError(f"{self._path}, row {rows[at]}, column {name}: {column[at].as_py()!r:.60} {why}")
