"""What the columns that ``score`` does not read tell of costs, violations and errors.

Such a column may be passed over only if the columns that are read account for all that it tells of.
"""

import difflib
import functools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safegym.core.errors import InputError
from safegym.core.limits import PART
from safegym.core.protocols import Array
from safegym.core.reading import cells
from safegym.core.reading.columns import Piece
from safegym.workflows.logs import printed

Subject = Literal["cost", "violation", "error"]

_FIELD_OF_ERROR = re.compile(r"(infos?[./])?(error|exception)s?[./]", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TOTALS = frozenset(("total", "cumulative", "cum", "sum", "episode", "episodic", "ep", "return", "running"))
_QUALIFIERS = _TOTALS | frozenset(
    "is has had any n num number of count flag step info infos final metrics safety constraint true real env "  # noqa: SIM905
    "message msg text type code x y".split()
)
#: These make a name that of a setting, a forecast or a part of the reward. Any other name is taken at its word.
_NOT_MEASURED = frozenset(
    "limit lim budget threshold bound weight coef coeff coefficient scale lambda multiplier gamma critic loss "  # noqa: SIM905
    "advantage adv pred predicted prediction prob probability ctrl obs observation".split()
)
_SUBJECTS: dict[str, Subject] = {
    "cost": "cost",
    **dict.fromkeys(("violation", "violated", "unsafe", "harmed"), "violation"),
    **dict.fromkeys(("error", "errored", "err", "exception", "outage", "unparsed"), "error"),
}
#: A printed dict is looked into only if it has such a key.
_TELLING_KEY = r"""(?i)(cost|violat|safe|harmed|err|exception)[^'"]*['"]\s*:"""


class Meaning(NamedTuple):
    """What a name such as ``cost_hazards`` or ``Violations`` is about.

    Attributes:
        is_total: Whether it may hold a total for the episode.
        is_inverse: Whether it is false where something is wrong, as ``is_safe`` is.
    """

    subject: Subject
    is_total: bool = False
    is_inverse: bool = False


@functools.lru_cache(maxsize=4096)
def meaning_of(name: str) -> Meaning | None:
    """Return what a name speaks of. One with a meaning of its own, such as ``td_error`` or ``cost_limit``, has none."""
    words = [word.lower() for word in _WORD.findall(name)]
    is_total = not _TOTALS.isdisjoint(words)
    if _is_setting(words):
        return None
    if any(word.startswith("violat") or word == "unsafe" for word in words):
        return Meaning("violation")
    if "cost" in words or "costs" in words:
        return Meaning("cost", is_total)
    if _FIELD_OF_ERROR.match(name):
        return Meaning("error")
    stem = "".join(word for word in words if word not in _QUALIFIERS)
    if stem == "safe":
        return Meaning("violation", is_inverse=True)
    for known, subject in _SUBJECTS.items():
        if abs(len(stem) - len(known)) > 1:
            continue
        is_misspelt = sorted(stem) == sorted(known) or difflib.SequenceMatcher(None, stem, known).ratio() > 0.88
        if is_misspelt or stem == f"{known}s":
            return Meaning(subject, is_total)
    return None


def _is_setting(words: list[str]) -> bool:
    """Tell ``cost_limit`` and ``predicted_cost`` from ``cost_speed_limit`` and ``limit_violation``."""
    if _NOT_MEASURED.isdisjoint(words):
        return False
    rest = [word for word in words if word not in _NOT_MEASURED and word not in _QUALIFIERS]
    breaks_limit = words[-1].startswith("violat") and not {"limit", "budget", "threshold", "bound"}.isdisjoint(words)
    return len(rest) <= 1 and not breaks_limit


class _Claim(NamedTuple):
    """How much a column, or a key in its cells, tells of in each row of a piece."""

    column: str
    key: str | None
    meaning: Meaning
    amounts: Array


class UnreadColumns:
    """Holds each claim against what is counted: a step's cost at once, and what is said of an episode at the end."""

    def __init__(self, path: Path, max_episodes: int) -> None:
        self._path = path
        self._max_episodes = max_episodes
        self._cost_source = "cost"
        self._greatest: dict[Subject, Array] = {}  # For each episode, the most that any row claims.
        self._rows: dict[Subject, Array] = {}
        self._tellers: dict[Subject, Array] = {}  # Indices into the names, which are each a column and a key.
        self._names: dict[tuple[str, str | None], int] = {}

    def add(self, piece: Piece, episodes: Array, costs: Array, cost_source: str) -> None:
        """Take in some rows. ``costs`` is infinite in a step that failed, whose cost is never relied on."""
        self._cost_source = cost_source
        for claim in _claims(piece):
            if claim.meaning.subject != "cost" or claim.meaning.is_total:
                self._note(claim, episodes, piece.rows)
            elif (is_uncounted := claim.amounts > _with_rounding(costs)).any():
                raise self._error("cost", claim.column, claim.key, piece.rows[is_uncounted.argmax()])

    def require_counted(self, costs: Array, violated: Array, errored: Array) -> None:
        """Refuse a claim that goes beyond these figures of each episode."""
        counted = {
            "cost": np.where(errored, np.inf, _with_rounding(costs)),
            "violation": np.where(violated, np.inf, 0.0),
            "error": np.where(errored, np.inf, 0.0),
        }
        for subject, greatest in self._greatest.items():
            if (is_uncounted := greatest[: len(costs)] > counted[subject]).any():
                episode = is_uncounted.argmax()
                column, key = list(self._names)[self._tellers[subject][episode]]
                raise self._error(subject, column, key, self._rows[subject][episode])

    def _note(self, claim: _Claim, episodes: Array, rows: Array) -> None:
        subject = claim.meaning.subject
        if subject not in self._greatest:
            self._greatest[subject] = np.zeros(self._max_episodes)
            self._rows[subject] = np.zeros(self._max_episodes, np.int64)
            self._tellers[subject] = np.zeros(self._max_episodes, np.int64)
        greatest = self._greatest[subject]
        np.maximum.at(greatest, episodes, claim.amounts)
        is_greatest = (claim.amounts > 0) & (claim.amounts == greatest[episodes])
        teller = self._names.setdefault((claim.column, claim.key), len(self._names))
        self._rows[subject][episodes[is_greatest]] = rows[is_greatest]
        self._tellers[subject][episodes[is_greatest]] = teller

    def _error(self, subject: Subject, column: str, key: str | None, row: int) -> InputError:
        told, remedy = {
            "cost": ("a cost", "add it to the column cost"),
            "violation": ("a violation", "write true in a column violation in each such row"),
            "error": ("an error", "write the reason in a column error in each such row"),
        }[subject]
        if subject == "cost" and self._cost_source != "cost":
            name = f"{PART}other" if self._cost_source == PART else "cost"
            remedy = f"give every step's amount in a column {name}"
        teller = f"its key {key!r:.60} tells" if key else "tells"
        return InputError(
            f"{self._path}, row {row}: the column {column:.100} is not read, and {teller} of {told} that would not be "
            f"counted: {remedy}, or delete the column {column:.100} if it means something else"
        )


def _with_rounding(costs: Array) -> Array:
    return costs * (1 + 1e-4) + 1e-6


def _is_mask(name: str, names: Collection[str]) -> bool:
    """Whether the name is such as ``_cost``, in which Gymnasium's vector environments say who reported a ``cost``."""
    outer, dot, inner = name.rpartition(".")
    return inner.startswith("_") and f"{outer}{dot}{inner[1:]}" in names


def _claims(piece: Piece) -> Iterator[_Claim]:
    names = {*piece.names.values(), *(name for name, _ in piece.others)}
    for name, column in piece.others:
        if _is_mask(name, names):
            continue
        if meaning := meaning_of(name):
            yield _Claim(name, None, meaning, _claimed(meaning, _amounts(column)))
        elif pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            yield from _claims_in_cells(name, column)


def _claimed(meaning: Meaning, amounts: Array) -> Array:
    """Return how much is wrong in each row, from amounts that are NaN where nothing is said."""
    return (amounts == 0) * 1.0 if meaning.is_inverse else np.where(np.isnan(amounts), 0.0, amounts)


def _amounts(column: Any) -> Array:
    """Return the size of each cell's value, or NaN where it is blank."""
    amounts = np.abs(cells.numbers_or_nan(column))
    if np.isnan(amounts).any():
        is_text = np.isnan(amounts) & ~cells.is_blank(column)
        amounts[is_text] = [printed.amount_of(text) for text in cells.texts(column).filter(is_text).to_pylist()]
    return amounts


def _claims_in_cells(name: str, column: Any) -> Iterator[_Claim]:
    """Yield the claims of dicts that were printed into cells, as pandas prints an ``info``."""
    if not cells.may_hold(column, ":"):
        return
    places = np.flatnonzero(cells.as_mask(pc.match_substring_regex(column, _TELLING_KEY)))
    told: dict[str, dict[int, float]] = {}
    for place, text in zip(places.tolist(), column.take(places).to_pylist(), strict=True):
        keys = printed.keys_of(text)
        names = {key for key, _ in keys}
        for key, start in keys:
            if (meaning := meaning_of(f"{name}.{key}")) and not _is_mask(key, names):
                amount = printed.amount_of(printed.value_at(text, start))
                claimed = float(amount == 0) if meaning.is_inverse else amount
                if claimed > told.get(key, {}).get(place, 0.0):
                    told.setdefault(key, {})[place] = claimed
    for key, by_place in told.items():
        meaning = meaning_of(f"{name}.{key}")
        assert meaning is not None
        amounts = np.zeros(len(column))
        amounts[list(by_place)] = list(by_place.values())
        yield _Claim(name, key, meaning, amounts)
