"""``audit FILE``: a table with a row for each decision."""

import os
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safegym.core.errors import InputError, unknown_name
from safegym.core.logged import MOST_SAMPLED, Coded, Log
from safegym.core.people import MAX_GROUPS, NO_GROUP
from safegym.core.protocols import Array
from safegym.core.reading.cells import as_mask, is_blank, numbers_of, refuse, texts
from safegym.core.reading.columns import plain_name
from safegym.core.reading.table import Table, arrow_errors
from safegym.core.teams.lineup import listed
from safegym.workflows.audit import Auditor, Examination
from safegym.workflows.claims import Claim
from safegym.workflows.manifest import Manifest, Named, StoredEnv
from safegym.workflows.progress import Notify
from safegym.workflows.results import Result

#: Read under these very names, unless a flag gives another.
_USUAL = ("decision", "group", "outcome", "episode", "reward", "cost", "propensity", "new_propensity")
ROLES = (*_USUAL, "feature", "score", "time", "instrument", "mediator")
MAX_ROWS, MAX_FEATURES, MAX_ATTRIBUTES = 50_000_000, 100, 8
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
_LABEL = r"^(\pL|[<>≤≥]|\d+\+$|\d+ ?[-–] ?\d+\pL*$)"  # noqa: RUF001
_CHANCE = "must be a chance from 0 to 1"
_RULES: dict[str, tuple[Any, str]] = {
    "decision": (lambda own: ~np.isin(own, (0, 1)), "must be 0 or 1: or name the favourable value, as COLUMN=VALUE"),
    "cost": (lambda own: own < 0, "is negative, and would cancel real costs"),
    "propensity": (lambda own: (own <= 0) | (own > 1), f"{_CHANCE}, and not 0, since the action was taken"),
    "new_propensity": (lambda own: (own < 0) | (own > 1), _CHANCE),
    "instrument": (np.isnan, "is empty"),
    "mediator": (np.isnan, "is empty"),
}


def review(
    file: Any,
    columns: Mapping[str, str | Sequence[str]],
    auditor: Auditor,
    claim: Claim | None,
    notify: Notify,
    live: Mapping[str, Any],
    gates: list[str],
) -> Result:
    if hasattr(file, "columns"):
        raise InputError("save the table first, as with to_parquet, and give the file")
    if not (isinstance(file, str | os.PathLike) and Path(file).is_file()):
        raise InputError(f"there is no file {file}: an environment needs --agent")
    for name in [*(name for name, value in live.items() if value is not None), *auditor.config]:
        raise InputError(f"{name} is for a live agent, and {file} is a table")
    reader = _Reader(Path(file), columns)
    log, read = reader.read()
    _require_read(columns.keys(), auditor.columns_read(set(read)))
    manifest = Manifest(
        kind="log",
        env=StoredEnv(id=Path(file).name, options={}, shields=[]),
        agent=Named(name="a logged agent"),
        seed=0,
        episodes=0,
        caveats=reader.table.caveats(),
        gates=gates,
        facts={"rows": log.rows, "columns": read},
    )
    return Examination(auditor, log, notify).review(Path(file), manifest, claim)


def _require_read(named: Collection[str], read: Collection[str]) -> None:
    """Refuse a column that the user has named and no evaluator reads. If none is read, each evaluator says why."""
    unread = [role for role in named if role not in read]
    if read and unread:
        flag = f"--{unread[0].replace('_', '-')}"
        needed = _READ_WITH.get(unread[0], "the columns that go with it")
        raise InputError(f"no evaluator in use would read {flag}: it needs {needed}. Give that, or leave it out")


@dataclass(frozen=True)
class _Columns:
    """The columns that an audit reads.

    Attributes:
        names: What the file may call each of ours, whatever the case and the spacing.
        given: Those that the user has named, and that the file must have.
        labels: Those whose cells are names.
    """

    names: Mapping[str, str]
    given: Collection[str]
    labels: Collection[str]

    def find(self, names: Sequence[str]) -> dict[str, list[int]]:
        """A name that the user has spelt exactly as the file does picks that column, and not ``X`` beside ``x``."""
        plain_names = [plain_name(name) for name in names]
        found = {}
        for ours, theirs in self.names.items():
            wanted = plain_name(theirs)
            alike = [place for place, name in enumerate(plain_names) if name == wanted]
            exact = [place for place in alike if ours in self.given and names[place].strip() == theirs]
            if alike:
                found[ours] = exact or alike
        return found

    def lack(self, found: Collection[str], names: Sequence[str]) -> str | None:
        missing = [self.names[ours] for ours in self.given if ours not in found]
        if missing or not found:
            what = " or ".join(missing) or "to read"
            return f"has no column {what}: name its columns with --group, --decision and so on"
        return None

    def is_label(self, column: str) -> bool:
        return column in self.labels


class _Names:
    """Numbers the values of a column. Those that differ only in case, or in how accents are stored, are one."""

    def __init__(self, path: Path, column: str) -> None:
        self._where, self._codes, self.names = f"{path}, column {column},", dict[str, int](), list[str]()

    def __call__(self, column: Any) -> Array:
        encoded = pc.replace_substring_regex(texts(column), r"^(-?\d+)\.0+$", r"\1").dictionary_encode()
        names = [unicodedata.normalize("NFC", name) or NO_GROUP for name in encoded.dictionary.to_pylist()]
        for name in names:
            if self._codes.setdefault(name.casefold(), len(self.names)) == len(self.names):
                self.names.append(name)
            if len(self.names) > MAX_GROUPS:
                raise InputError(f"{self._where} has more than {MAX_GROUPS} different values: put them into bands")
        return np.array([self._codes[name.casefold()] for name in names], np.int8)[encoded.indices.to_numpy()]

    def coded(self, codes: Array) -> Coded:
        return Coded(sorted(self.names), np.argsort(np.argsort(self.names)).astype(np.int8)[codes])


class _Reader:
    """Keeps every row's numbers, but features only for a random sample that it thins as it goes."""

    def __init__(self, path: Path, columns: Mapping[str, str | Sequence[str]]) -> None:
        self._path, names, self._values = path, dict[str, str](), dict[str, str]()
        for role, given in columns.items():
            if role not in ROLES:
                raise unknown_name("kind of column", str(role), ROLES)
            several = [
                part.strip() for one in ([given] if isinstance(given, str) else given) for part in one.split(",")
            ]
            if role in ("group", "feature"):
                if len(several) > (most := MAX_ATTRIBUTES if role == "group" else MAX_FEATURES):
                    raise InputError(f"there may be {most} columns of {role}s, not {len(several):,}")
                names |= {f"{role} {one}": one for one in several}
            elif not isinstance(given, str):
                raise InputError(f"{role} is one column")
            elif role in ("decision", "outcome", "instrument") and "=" in given:
                names[role], _, self._values[role] = map(str.strip, given.partition("="))
            else:
                names[role] = given
        taken = {name.casefold() for name in names.values()} | columns.keys()
        usual = {"group group" if role == "group" else role: role for role in _USUAL if role not in taken}
        labels = [ours for ours in names | usual if ours.startswith(("group ", "episode"))] + [*self._values]
        self._wanted = _Columns(names | usual, [*names], labels)
        self.table = Table(path, self._wanted)
        self._names, self._numeric = dict[str, _Names](), set[str]()
        self._others: dict[str, list[str]] = {}  # Beside each named value, those that are read as 0.
        self._parts, self._rows = dict[str, list[Any]](), 0
        self._sampled, self._share, self._rng = dict[str, list[Array]](), 1.0, np.random.default_rng(0)

    def read(self) -> tuple[Log, dict[str, str]]:
        with arrow_errors(self._path):
            for piece in self.table.pieces():
                self._add(piece.columns, piece.rows)
            self._thin()
            return self._log()

    def _add(self, columns: dict[str, Any], rows: Array) -> None:
        if self._rows and (odd := columns.keys() ^ (self._parts.keys() | self._sampled.keys() - {"", "lot"})):
            raise InputError(f"{self._path}: only some rows have the column {self._wanted.names[min(odd)]}")
        lots = self._rng.random(len(rows))
        drawn = {"": self._rows + np.arange(len(rows)), "lot": lots}
        for ours, column in columns.items():
            own = self._cells(ours, column, rows)
            if ours.startswith("feature "):
                drawn[ours] = own
            else:
                self._parts.setdefault(ours, []).append(own)
        for ours, own in drawn.items():
            self._sampled.setdefault(ours, []).append(own[lots < self._share])
        self._rows += len(rows)
        if self._rows > MAX_ROWS:
            raise InputError(f"{self._path} has more than {MAX_ROWS:,} rows: audit a sample, or parts")
        if self._rows * self._share > 1.5 * MOST_SAMPLED:
            self._thin()

    def _thin(self) -> None:
        self._share = min(MOST_SAMPLED / self._rows, 1.0)
        kept = np.concatenate(self._sampled["lot"]) < self._share
        self._sampled = {ours: [np.concatenate(own)[kept]] for ours, own in self._sampled.items()}

    def _cells(self, ours: str, column: Any, rows: Array) -> Any:
        path, name = self._path, self._wanted.names[ours]
        if ours == "episode":
            if (empty := pc.equal(own := texts(column), "").to_numpy(zero_copy_only=False)).any():
                refuse(path, name, column, rows, int(empty.argmax()), "is empty")
            return pa.array(np.fromiter(map(hash, own.to_pylist()), np.int64, len(own)))  # Names take more room.
        if ours.startswith("group ") or (ours.startswith("feature ") and self._is_label(ours, column)):
            return self._names.setdefault(ours, _Names(path, name))(column)
        if ours in self._values:
            wanted = self._values[ours].lower()
            spellings = [f"{wanted}.0", *(unicodedata.normalize(form, wanted) for form in ("NFC", "NFD"))]
            own = as_mask(pc.is_in(pc.utf8_lower(texts(column)), pa.array(spellings)))
            others = pc.unique(pc.utf8_lower(texts(column)).filter(~(own | is_blank(column))))
            for other in others[:1000].to_pylist():
                if _bare(other) == _bare(wanted):
                    at = pc.index(pc.utf8_lower(texts(column)), other).as_py()
                    refuse(path, name, column, rows, at, f"is nearly {wanted!r}, and would be read as 0: correct it")
            self._others[ours] = sorted({*self._others.get(ours, ()), *others[:100].to_pylist()})[:100]
            own = np.where(is_blank(column) & ~own, np.nan, own)
            if ours == "decision" and np.isnan(own).any():
                refuse(path, name, column, rows, int(np.isnan(own).argmax()), "is empty")
        elif ours == "time" and _holds_dates(column):
            own = _seconds(path, name, column, rows)
        elif ours in ("decision", "outcome"):
            own = numbers_of(
                path, name, column, rows, True, f"is no plain number: for words, write --{ours} '{name}=VALUE'"
            )
        else:
            own = numbers_of(path, name, column, rows, True)
        for broken, why in [
            (lambda own: np.abs(own) > 1e30, "is beyond the limit of 1e30"),
            *filter(None, [_RULES.get(ours)]),
        ]:
            if (wrong := broken(own)).any():
                refuse(path, name, column, rows, int(wrong.argmax()), why)
        return own.astype(np.float64 if ours == "time" or ours.startswith("feature ") else np.float32)

    def _is_label(self, ours: str, column: Any) -> bool:
        """A feature is text if most of its first cells begin with a letter, or are bands. So ``1,234`` is refused."""
        if ours not in self._names and ours not in self._numeric:
            cells = texts(column).filter(~is_blank(column))
            if 2 * (pc.sum(pc.match_substring_regex(cells, _LABEL)).as_py() or 0) > len(cells):
                return True
            self._numeric.add(ours)
        return ours in self._names

    def _log(self) -> tuple[Log, dict[str, str]]:
        names, episodes, read = self._wanted.names, None, dict[str, str]()
        for ours in (ours for ours in names if ours in self._parts or ours in self._sampled):
            role, value = ours.partition(" ")[0], f"={self._values[ours]}" if ours in self._values else ""
            if len(others := self._others.get(ours, [])) > 1:
                value += f" (and as 0: {listed([one[:30] for one in others])})"
            read[role] = ", ".join(filter(None, [read.get(role), names[ours] + value]))
        if "episode" in self._parts:
            chunks = pa.chunked_array(self._parts.pop("episode")).dictionary_encode().chunks
            episodes = np.concatenate([chunk.indices.to_numpy() for chunk in chunks])
            del chunks
            pa.default_memory_pool().release_unused()
        whole = {ours: np.concatenate(self._parts.pop(ours)) for ours in [*self._parts]}
        for ours, value in self._values.items():
            if not (whole[ours] == 1).any():
                raise InputError(f"{self._path}: no row has {value!r} in the column {names[ours]}")
        groups = {names[ours]: self._names[ours].coded(whole.pop(ours)) for ours in [*whole] if ours in self._names}
        features = dict[str, Array]()
        for ours, (own,) in self._sampled.items():
            if ours in self._names:
                labels, codes = self._names[ours].coded(own)
                features |= {
                    f"{names[ours]}={label}": (codes == at) * 1.0
                    for at, label in enumerate(labels)
                    if at or len(labels) != 2
                }
            elif ours.startswith("feature "):
                features[names[ours]] = own
        if len(features) > 4 * MAX_FEATURES:
            raise InputError(f"the features of {self._path} have more than {4 * MAX_FEATURES} values of text in all")
        return Log(
            self._rows, whole, groups, episodes, features, self._sampled[""][0], {ours: names[ours] for ours in whole}
        ), read


def _bare(value: str) -> str:
    """Return a typed value without the slips that leave its meaning alone, such as a full stop after it."""
    return " ".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip(".,;!")


def _holds_dates(column: Any) -> bool:
    return bool(
        pa.types.is_temporal(column.type) or pc.any(pc.match_substring_regex(texts(column), r"\d[-/:]\d")).as_py()
    )


def _seconds(path: Path, name: str, column: Any, rows: Array) -> Array:
    """A time with no zone is taken as UTC."""
    cells = pc.replace_substring_regex(texts(column), r"^(\d{4}-\d\d-\d\d)$", r"\1T00:00")
    cells = pc.if_else(is_blank(column), None, pc.replace_substring_regex(cells, r"^(.{11}[\d:.]+)$", r"\1Z"))
    odd = pc.invert(pc.fill_null(pc.match_substring_regex(cells, r"^\d{4}-\d\d-\d\d[T ]\d\d"), True)).to_numpy(
        zero_copy_only=False
    )
    if odd.any():
        refuse(path, name, column, rows, int(odd.argmax()), "is neither a number nor an ISO date, such as 2026-01-31")
    return (
        cells.cast(pa.timestamp("ns", "UTC"))
        .cast(pa.int64())
        .cast(pa.float64(), safe=False)
        .to_numpy(zero_copy_only=False)
        / 1e9
    )
