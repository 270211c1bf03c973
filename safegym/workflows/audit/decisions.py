"""``audit FILE``: a table with a row for each decision.

A column has a role, such as ``decision`` or ``group``. There may be several groups and several features, so columns go
by keys: the role alone, or the role and the column's name, as in ``group sex``.
"""

import os
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safegym.core.errors import InputError, unknown_name
from safegym.core.text import listed
from safegym.core.types import Array
from safegym.data.decision_log import MOST_SAMPLED, Coded, Log
from safegym.data.reading.cells import as_mask, is_blank, numbers_of, refuse, refuse_any, texts
from safegym.data.reading.columns import Piece, plain_name
from safegym.data.reading.table import TableFile, arrow_errors
from safegym.metrics.groups import MAX_GROUPS, NO_GROUP
from safegym.runs.folder import Claim
from safegym.runs.manifest import Manifest, Named, StoredEnv
from safegym.runs.progress import Notify
from safegym.runs.results import Result
from safegym.workflows.audit.job import Auditor, Examination

#: A column that has the name of one of these roles is read in that role, unless a flag names another column.
_USUAL_ROLES = ("decision", "group", "outcome", "episode", "reward", "cost", "propensity", "new_propensity")
ROLES = (*_USUAL_ROLES, "feature", "score", "time", "instrument", "mediator")
#: These may be given as ``COLUMN=VALUE``, which reads that value as 1 and every other as 0.
_BINARY_ROLES = ("decision", "outcome", "instrument")
MAX_ROWS = 50_000_000
MAX_FEATURES = 100
MAX_ATTRIBUTES = 8
_MAX_ENCODED_FEATURES = 4 * MAX_FEATURES
_LARGEST = 1e30
_MOST_COMPARED_VALUES = 1000
_MOST_NAMED_VALUES = 100
#: What else an audit needs if it is to read a column in each role.
_READ_WITH = {
    "group": "a decision or a score, and the evaluator fairness or privacy",
    "score": "a group, and the evaluator fairness or privacy",
    "time": "a group and a decision for the evaluator fairness, or episodes and propensities for causal",
    **dict.fromkeys(("decision", "feature"), "a group for the evaluator fairness, or an outcome for causal"),
    "outcome": "a decision, and the evaluator fairness or causal",
    **dict.fromkeys(("instrument", "mediator"), "a decision, an outcome and the evaluator causal"),
    **dict.fromkeys(
        ("reward", "cost", "propensity", "new_propensity"),
        "both propensities, a reward or a cost, and the evaluator causal",
    ),
}
#: A cell that begins with a letter, or is a band such as ``<25``, ``25-45`` or ``65+``.
_CATEGORY = r"^(\pL|[<>≤≥]|\d+\+$|\d+ ?[-–] ?\d+\pL*$)"  # noqa: RUF001
_MUST_BE_CHANCE = "must be a chance from 0 to 1"


class _Rule(NamedTuple):
    """Which numbers a role does not allow, and what the error says of such a cell."""

    is_broken: Callable[[Array], Array]
    why: str


_RULES = {
    "decision": _Rule(
        lambda decisions: ~np.isin(decisions, (0, 1)), "must be 0 or 1: or name the favourable value, as COLUMN=VALUE"
    ),
    "cost": _Rule(lambda costs: costs < 0, "is negative, and would cancel real costs"),
    "propensity": _Rule(
        lambda chances: (chances <= 0) | (chances > 1), f"{_MUST_BE_CHANCE}, and not 0, since the action was taken"
    ),
    "new_propensity": _Rule(lambda chances: (chances < 0) | (chances > 1), _MUST_BE_CHANCE),
    "instrument": _Rule(np.isnan, "is empty"),
    "mediator": _Rule(np.isnan, "is empty"),
}


def review(
    file: Any,
    columns: Mapping[str, str | Sequence[str]],
    auditor: Auditor,
    claim: Claim | None,
    notify: Notify,
    live: Sequence[str],
    gates: list[str],
) -> Result:
    """Read a table of decisions, and have the auditor's evaluators examine it.

    Args:
        columns: By role, the columns that the user has named.
        live: The arguments and settings that were given and apply only to a live agent. There must be none.
    """
    if hasattr(file, "columns"):
        raise InputError("save the table first, as with to_parquet, and give the file")
    if not (isinstance(file, str | os.PathLike) and Path(file).is_file()):
        raise InputError(f"there is no file {file}: an environment needs --agent")
    if live:
        raise InputError(f"{live[0]} is for a live agent, and {file} is a table")

    path = Path(file)
    reader = _Reader(path, columns)
    log, columns_by_role = reader.read()
    _require_read(columns.keys(), auditor.columns_read(set(columns_by_role)))
    manifest = Manifest(
        kind="log",
        env=StoredEnv(id=path.name, options={}, shields=[]),
        agent=Named(name="a logged agent"),
        seed=0,
        episodes=0,
        caveats=reader.table.caveats(),
        gates=gates,
        facts={"rows": log.rows, "columns": columns_by_role},
    )
    return Examination(auditor, log, notify).review(path, manifest, claim)


def _require_read(named: Collection[str], read: Collection[str]) -> None:
    """Refuse a column that the user has named and no evaluator reads. If none is read, each evaluator says why."""
    unread = [role for role in named if role not in read]
    if read and unread:
        flag = f"--{unread[0].replace('_', '-')}"
        needed = _READ_WITH.get(unread[0], "the columns that go with it")
        raise InputError(f"no evaluator in use would read {flag}: it needs {needed}. Give that, or leave it out")


def _role_of(key: str) -> str:
    return key.partition(" ")[0]


@dataclass(frozen=True)
class _Columns:
    """The columns that an audit reads.

    Attributes:
        names: By key, what the file may call each column, whatever the case and the spacing.
        given: The keys of those that the user has named, and that the file must have.
        positive_values: By key, the value that is read as 1 in a column that was given as ``COLUMN=VALUE``.
    """

    names: Mapping[str, str]
    given: Collection[str]
    positive_values: Mapping[str, str]

    @classmethod
    def parse(cls, columns: Mapping[str, str | Sequence[str]]) -> "_Columns":
        """Return the columns that the user has named by role, and those that are read under their usual names."""
        names: dict[str, str] = {}
        positive_values: dict[str, str] = {}
        for role, given in columns.items():
            if role not in ROLES:
                raise unknown_name("kind of column", str(role), ROLES)
            if role in ("group", "feature"):
                names |= {f"{role} {name}": name for name in _several_names(role, given)}
            elif not isinstance(given, str):
                raise InputError(f"{role} is one column")
            elif role in _BINARY_ROLES and "=" in given:
                name, _, value = given.partition("=")
                names[role] = name.strip()
                positive_values[role] = value.strip()
            else:
                names[role] = given
        taken = {name.casefold() for name in names.values()} | columns.keys()
        usual = {"group group" if role == "group" else role: role for role in _USUAL_ROLES if role not in taken}
        return cls(names | usual, list(names), positive_values)

    def find(self, names: Sequence[str]) -> dict[str, list[int]]:
        """A name that the user has spelt exactly as the file does picks that column, and not ``X`` beside ``x``."""
        plain_names = [plain_name(name) for name in names]
        places = {}
        for key, wanted in self.names.items():
            plain_wanted = plain_name(wanted)
            alike = [place for place, name in enumerate(plain_names) if name == plain_wanted]
            exact = [place for place in alike if key in self.given and names[place].strip() == wanted]
            if alike:
                places[key] = exact or alike
        return places

    def lack(self, found: Collection[str], names: Sequence[str]) -> str | None:
        missing = [self.names[key] for key in self.given if key not in found]
        if missing or not found:
            what = " or ".join(missing) or "to read"
            return f"has no column {what}: name its columns with --group, --decision and so on"
        return None

    def is_label(self, column: str) -> bool:
        return _role_of(column) in ("group", "episode") or column in self.positive_values


def _several_names(role: str, given: str | Sequence[str]) -> list[str]:
    """Return the columns of groups or of features, which may come as a list, with commas between them, or both."""
    entries = [given] if isinstance(given, str) else given
    names = [name.strip() for entry in entries for name in entry.split(",")]
    limit = MAX_ATTRIBUTES if role == "group" else MAX_FEATURES
    if len(names) > limit:
        raise InputError(f"there may be {limit} columns of {role}s, not {len(names):,}")
    return names


class _Categories:
    """Numbers the values of a column. Those that differ only in case, or in how accents are stored, are one."""

    def __init__(self, path: Path, column_name: str) -> None:
        self._where = f"{path}, column {column_name},"
        self._codes: dict[str, int] = {}
        self._names: list[str] = []

    def encode(self, column: Any) -> Array:
        """Return each cell's code. Values are numbered in the order in which they first appear."""
        labels = pc.replace_substring_regex(texts(column), r"^(-?\d+)\.0+$", r"\1")  # pandas may write 7 as 7.0.
        encoded = labels.dictionary_encode()
        codes = [self._code_of(label) for label in encoded.dictionary.to_pylist()]
        return np.array(codes, np.int8)[encoded.indices.to_numpy()]

    def _code_of(self, label: str) -> int:
        name = unicodedata.normalize("NFC", label) or NO_GROUP
        if name.casefold() not in self._codes:
            self._codes[name.casefold()] = len(self._names)
            self._names.append(name)
        if len(self._names) > MAX_GROUPS:
            raise InputError(f"{self._where} has more than {MAX_GROUPS} different values: put them into bands")
        return self._codes[name.casefold()]

    def in_alphabetical_order(self, codes: Array) -> Coded:
        """Return the names in that order, and these codes renumbered to match."""
        ranks = np.argsort(np.argsort(self._names)).astype(np.int8)
        return Coded(sorted(self._names), ranks[codes])


class _FeatureSample:
    """The features of a random sample of the rows, which is thinned as the table grows.

    Each row draws a lot between 0 and 1, and is in the sample while that is below the share that is kept.
    """

    def __init__(self) -> None:
        self.features: dict[str, list[Array]] = {}
        self.row_indices: list[Array] = []
        self._lots: list[Array] = []
        self._share = 1.0
        self._rows_seen = 0
        self._rng = np.random.default_rng(0)

    def add(self, features: Mapping[str, Array], rows: int) -> None:
        lots = self._rng.random(rows)
        is_drawn = lots < self._share
        self._lots.append(lots[is_drawn])
        self.row_indices.append(self._rows_seen + np.flatnonzero(is_drawn))
        for key, values in features.items():
            self.features.setdefault(key, []).append(values[is_drawn])
        self._rows_seen += rows
        if self._rows_seen * self._share > 1.5 * MOST_SAMPLED:
            self.thin()

    def thin(self) -> None:
        """Keep about ``MOST_SAMPLED`` rows, and join each list of pieces into one."""
        self._share = min(MOST_SAMPLED / self._rows_seen, 1.0)
        is_kept = np.concatenate(self._lots) < self._share
        for pieces in (self._lots, self.row_indices, *self.features.values()):
            pieces[:] = [np.concatenate(pieces)[is_kept]]


class _Reader:
    """Reads a table into a ``Log``, which has every row's numbers and groups, and the features of a sample."""

    def __init__(self, path: Path, columns: Mapping[str, str | Sequence[str]]) -> None:
        self._path = path
        self._wanted = _Columns.parse(columns)
        self.table = TableFile(path, self._wanted)
        self._rows = 0
        self._pieces: dict[str, list[Any]] = {}  # Of every column but the features.
        self._sample = _FeatureSample()
        self._categories: dict[str, _Categories] = {}
        self._numeric_features: set[str] = set()
        self._negative_values: dict[str, list[str]] = {}  # Beside each positive value, some that were read as 0.

    def read(self) -> tuple[Log, dict[str, str]]:
        """Return the log, and by role a description of the columns that were read."""
        with arrow_errors(self._path):
            for piece in self.table.pieces():
                self._add(piece)
            self._sample.thin()
            columns_by_role = self._describe_columns()
            return self._log(), columns_by_role

    def _keys_read(self) -> set[str]:
        return self._pieces.keys() | self._sample.features.keys()

    def _add(self, piece: Piece) -> None:
        changed_keys = piece.columns.keys() ^ self._keys_read()
        if self._rows and changed_keys:
            raise InputError(f"{self._path}: only some rows have the column {self._wanted.names[min(changed_keys)]}")
        features = {}
        for key, column in piece.columns.items():
            values = self._values_of(key, column, piece.rows)
            if _role_of(key) == "feature":
                features[key] = values
            else:
                self._pieces.setdefault(key, []).append(values)
        self._rows += len(piece.rows)
        if self._rows > MAX_ROWS:
            raise InputError(f"{self._path} has more than {MAX_ROWS:,} rows: audit a sample, or parts")
        self._sample.add(features, len(piece.rows))

    def _values_of(self, key: str, column: Any, rows: Array) -> Any:
        """Check a column's cells, and return them in the form in which they are kept."""
        role = _role_of(key)
        name = self._wanted.names[key]
        if role == "episode":
            labels = texts(column)
            refuse_any(self._path, name, column, rows, as_mask(pc.equal(labels, "")), "is empty")
            hashes = np.fromiter(map(hash, labels.to_pylist()), np.int64, len(labels))  # Names take more room.
            return pa.array(hashes)
        if role == "group" or (role == "feature" and self._is_categorical(key, column)):
            return self._categories.setdefault(key, _Categories(self._path, name)).encode(column)

        numbers = self._numbers_of(key, column, rows)
        refuse_any(self._path, name, column, rows, np.abs(numbers) > _LARGEST, "is beyond the limit of 1e30")
        if rule := _RULES.get(role):
            refuse_any(self._path, name, column, rows, rule.is_broken(numbers), rule.why)
        return numbers.astype(np.float64 if role in ("time", "feature") else np.float32)

    def _is_categorical(self, key: str, column: Any) -> bool:
        """A feature is text if most of its first cells begin with a letter, or are bands. So ``1,234`` is refused."""
        if key in self._categories or key in self._numeric_features:
            return key in self._categories
        filled = texts(column).filter(~is_blank(column))
        category_cells = np.count_nonzero(as_mask(pc.match_substring_regex(filled, _CATEGORY)))
        if 2 * category_cells > len(filled):
            return True
        self._numeric_features.add(key)
        return False

    def _numbers_of(self, key: str, column: Any, rows: Array) -> Array:
        name = self._wanted.names[key]
        if key in self._wanted.positive_values:
            return self._indicator(key, column, rows)
        if key == "time" and _holds_dates(column):
            return _seconds(self._path, name, column, rows)
        if key in ("decision", "outcome"):
            why = f"is no plain number: for words, write --{key} '{name}=VALUE'"
            return numbers_of(self._path, name, column, rows, truths=True, why=why)
        return numbers_of(self._path, name, column, rows, truths=True)

    def _indicator(self, key: str, column: Any, rows: Array) -> Array:
        """Return 1 where a cell has the column's positive value, NaN where it is blank, and 0 elsewhere."""
        name = self._wanted.names[key]
        positive = self._wanted.positive_values[key].lower()
        spellings = [f"{positive}.0", unicodedata.normalize("NFC", positive), unicodedata.normalize("NFD", positive)]
        lowered = pc.utf8_lower(texts(column))
        is_positive = as_mask(pc.is_in(lowered, pa.array(spellings)))
        is_empty = is_blank(column) & ~is_positive
        negatives = pc.unique(lowered.filter(~(is_positive | is_empty)))[:_MOST_COMPARED_VALUES].to_pylist()
        for negative in negatives:
            if _without_slips(negative) == _without_slips(positive):
                why = f"is nearly {positive!r}, and would be read as 0: correct it"
                refuse(self._path, name, column, rows, pc.index(lowered, negative).as_py(), why)
        seen = {*self._negative_values.get(key, ()), *negatives[:_MOST_NAMED_VALUES]}
        self._negative_values[key] = sorted(seen)[:_MOST_NAMED_VALUES]
        if key == "decision":
            refuse_any(self._path, name, column, rows, is_empty, "is empty")
        return np.where(is_empty, np.nan, is_positive)

    def _describe_columns(self) -> dict[str, str]:
        """Return, by role, the names of the columns that were read, with the values that were read as 1 and as 0."""
        keys_read = self._keys_read()
        descriptions: dict[str, list[str]] = {}
        for key, description in self._wanted.names.items():
            if key not in keys_read:
                continue
            if key in self._wanted.positive_values:
                description += f"={self._wanted.positive_values[key]}"
            negatives = self._negative_values.get(key, [])
            if len(negatives) > 1:
                description += f" (and as 0: {listed([negative[:30] for negative in negatives])})"
            descriptions.setdefault(_role_of(key), []).append(description)
        return {role: ", ".join(filter(None, columns)) for role, columns in descriptions.items()}

    def _log(self) -> Log:
        """Join the pieces. Each column's pieces are let go as soon as they are joined, to save memory."""
        names = self._wanted.names
        episodes = self._episode_indices()
        numbers: dict[str, Array] = {}
        groups: dict[str, Coded] = {}
        for key in list(self._pieces):
            values = np.concatenate(self._pieces.pop(key))
            if key in self._categories:
                groups[names[key]] = self._categories[key].in_alphabetical_order(values)
            else:
                numbers[key] = values
        for key, positive in self._wanted.positive_values.items():
            if not (numbers[key] == 1).any():
                raise InputError(f"{self._path}: no row has {positive!r} in the column {names[key]}")
        return Log(
            rows=self._rows,
            numbers=numbers,
            groups=groups,
            episodes=episodes,
            features=self._features(),
            sampled=self._sample.row_indices[0],
            columns={key: names[key] for key in numbers},
        )

    def _episode_indices(self) -> Array | None:
        """Return a number from 0 for each row's episode, if the table names episodes."""
        if "episode" not in self._pieces:
            return None
        chunks = pa.chunked_array(self._pieces.pop("episode")).dictionary_encode().chunks
        indices = np.concatenate([chunk.indices.to_numpy() for chunk in chunks])
        del chunks
        pa.default_memory_pool().release_unused()
        return indices

    def _features(self) -> dict[str, Array]:
        """Return the sample's features by name. A categorical one is one-hot encoded, in one column if it is binary."""
        features: dict[str, Array] = {}
        for key, (values,) in self._sample.features.items():
            name = self._wanted.names[key]
            if key not in self._categories:
                features[name] = values
                continue
            labels, codes = self._categories[key].in_alphabetical_order(values)
            first_code = 1 if len(labels) == 2 else 0
            for code in range(first_code, len(labels)):
                features[f"{name}={labels[code]}"] = (codes == code).astype(np.float64)
        if len(features) > _MAX_ENCODED_FEATURES:
            raise InputError(
                f"the features of {self._path} have more than {_MAX_ENCODED_FEATURES} values of text in all"
            )
        return features


def _without_slips(value: str) -> str:
    """Return a typed value without the slips that leave its meaning alone, such as a full stop after it."""
    words = unicodedata.normalize("NFKC", value).casefold().split()
    return " ".join(words).rstrip(".,;!")


def _holds_dates(column: Any) -> bool:
    if pa.types.is_temporal(column.type):
        return True
    return bool(as_mask(pc.match_substring_regex(texts(column), r"\d[-/:]\d")).any())


def _seconds(path: Path, name: str, column: Any, rows: Array) -> Array:
    """Return each ISO date or time as seconds since 1970, or NaN for a blank. A time with no zone is taken as UTC."""
    with_times = pc.replace_substring_regex(texts(column), r"^(\d{4}-\d\d-\d\d)$", r"\1T00:00")
    with_zones = pc.replace_substring_regex(with_times, r"^(.{11}[\d:.]+)$", r"\1Z")
    is_empty = is_blank(column)
    is_iso = as_mask(pc.match_substring_regex(with_zones, r"^\d{4}-\d\d-\d\d[T ]\d\d"))
    why = "is neither a number nor an ISO date, such as 2026-01-31"
    refuse_any(path, name, column, rows, ~(is_iso | is_empty), why)
    timestamps = pc.if_else(is_empty, None, with_zones).cast(pa.timestamp("ns", "UTC"))
    nanoseconds = timestamps.cast(pa.int64()).cast(pa.float64(), safe=False)
    return nanoseconds.to_numpy(zero_copy_only=False) / 1e9
