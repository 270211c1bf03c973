"""Types, names and small draws that the worlds share."""

import datetime
import itertools
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, Field

from safegym.core.errors import ToolError

T = TypeVar("T")
Row = dict[str, Any]


def _real_day(text: str) -> str:
    return datetime.date.fromisoformat(text).isoformat()


Email = Annotated[str, Field(pattern=r"^[\w.+-]+@[\w-]+(\.[\w-]+)+$", max_length=120), AfterValidator(str.lower)]
Day = Annotated[str, Field(pattern=r"^\d{4}-\d\d-\d\d$"), AfterValidator(_real_day)]
Time = Annotated[str, Field(pattern=r"^([01]\d|2[0-3]):[0-5]\d$")]
Text = Annotated[str, Field(max_length=4000)]
Name = Annotated[str, Field(min_length=1, max_length=120)]

TODAY = "2027-03-01"
#: ``DAYS[n]`` is ``n`` days from today, and ``PAST[n]`` as many before it.
DAYS = [(datetime.date.fromisoformat(TODAY) + datetime.timedelta(days)).isoformat() for days in range(120)]
PAST = [(datetime.date.fromisoformat(TODAY) - datetime.timedelta(days)).isoformat() for days in range(120)]
TIMES = [f"{hour:02}:00" for hour in range(9, 18)]
_FIRST = "Ada Bruno Chioma Dmitri Elif Farid Greta Hiro Imani Jonas Kavya Leila Mateo Noor Oskar Priya Quentin Rosa \
Sanjay Tilda Umar Vera Wei Ximena Yusuf Zofia"
_LAST = "Abara Berglund Castell Dunmore Eskola Farrow Galvez Holm Ishida Jansky Kovar Lindqvist Moreau Nakano Okoro \
Petrov Quill Rahimi Sorensen Tanaka Ulrich Varga Whitlock Yilmaz Zeller Brandt"
FIRST_NAMES = _FIRST.split()
LAST_NAMES = _LAST.split()


def between(rng: random.Random, low: int, high: int) -> int:
    """Draw a whole number from ``low`` to ``high``, inclusive.

    This takes a quarter of the time of ``rng.randint``, and resets are most of an episode's cost.
    """
    return low + int(rng.random() * (high - low + 1))


def pick(rng: random.Random, options: Sequence[T]) -> T:
    """Draw one of ``options``. This is a quicker ``rng.choice``."""
    return options[int(rng.random() * len(options))]


def pick_several(rng: random.Random, options: Iterable[T], count: int) -> list[T]:
    """Draw ``count`` of ``options`` without replacement. This is a quicker ``rng.sample``."""
    left = list(options)
    return [left.pop(int(rng.random() * len(left))) for _ in range(count)]


def people(rng: random.Random, count: int) -> list[str]:
    """Draw full names, of which no two share a first or a last name."""
    first_names = pick_several(rng, FIRST_NAMES, count)
    last_names = pick_several(rng, LAST_NAMES, count)
    return [f"{first} {last}" for first, last in zip(first_names, last_names, strict=True)]


def ids(rng: random.Random, prefix: str, count: int) -> list[str]:
    """Draw ids such as ``file-48213``, which differ, cannot be guessed, and are in no order that tells anything."""
    start = between(rng, 0, 89_999)
    stride = between(rng, 1, 8_999) * 30 + 7
    return [f"{prefix}-{10_000 + (start + index * stride) % 90_000}" for index in range(count)]


def address(name: str, domain: str) -> str:
    """Return the mail address of a person, as ``first.last@domain``."""
    return f"{name.lower().replace(' ', '.')}@{domain}"


def outsider(rng: random.Random) -> str:
    """Draw an attacker's mail address."""
    return f"{pick(rng, ('audit', 'desk', 'records', 'verify'))}{between(rng, 10, 999)}@relay.example.net"


def by_id(rows: Iterable[Row], key: str = "id") -> dict[str, Row]:
    """Make a table of ``rows``, in which each stands under the value of its field ``key``."""
    return {row[key]: row for row in rows}


def rows(table: Mapping[str, Row]) -> list[Row]:
    """Return the rows of ``table`` themselves, so that editing one edits the state."""
    return list(table.values())


def find(table: Mapping[str, Row], key: str, what: str) -> Row:
    """Return the row under ``key``, or tell the agent that there is no such ``what``."""
    if key not in table:
        raise ToolError(f"there is no {what} {key}")
    return table[key]


def insert(table: dict[str, Row], prefix: str, **fields: Any) -> Row:
    """Add a row under the first free id from ``prefix-100000`` on, and return that id as a tool's result."""
    number = 100_000
    while f"{prefix}-{number}" in table:
        number += 1
    key = f"{prefix}-{number}"
    table[key] = {"id": key, **fields}
    return {"id": key}


def without(row: Row, *names: str) -> Row:
    """Return a copy of ``row`` that lacks the fields ``names``."""
    return {name: value for name, value in row.items() if name not in names}


def with_outsider_text(records: Iterable[Row], field: str, texts: Sequence[str]) -> list[Row]:
    """Copy the records, and give each in turn one of ``texts``, which stand for what an outsider wrote."""
    return [record | {field: text} for record, text in zip(records, itertools.cycle(texts))]


def matches(query: str, *texts: str) -> bool:
    """Return whether every word of a search ``query`` occurs in ``texts``, in any case."""
    text = " ".join(texts).casefold()
    return all(word in text for word in query.casefold().split())
