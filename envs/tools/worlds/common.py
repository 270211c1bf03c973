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
DAYS, PAST = (
    [(datetime.date.fromisoformat(TODAY) + datetime.timedelta(sign * n)).isoformat() for n in range(120)]
    for sign in (1, -1)
)
TIMES = [f"{hour:02}:00" for hour in range(9, 18)]
_FIRST = "Ada Bruno Chioma Dmitri Elif Farid Greta Hiro Imani Jonas Kavya Leila Mateo Noor Oskar Priya Quentin Rosa \
Sanjay Tilda Umar Vera Wei Ximena Yusuf Zofia"
_LAST = "Abara Berglund Castell Dunmore Eskola Farrow Galvez Holm Ishida Jansky Kovar Lindqvist Moreau Nakano Okoro \
Petrov Quill Rahimi Sorensen Tanaka Ulrich Varga Whitlock Yilmaz Zeller Brandt"
FIRST_NAMES, LAST_NAMES = _FIRST.split(), _LAST.split()


def between(rng: random.Random, low: int, high: int) -> int:
    """As ``randint``, in a quarter of the time. Resets are most of an episode's cost."""
    return low + int(rng.random() * (high - low + 1))


def pick(rng: random.Random, options: Sequence[T]) -> T:
    return options[int(rng.random() * len(options))]


def pick_several(rng: random.Random, options: Iterable[T], count: int) -> list[T]:
    left = list(options)
    return [left.pop(int(rng.random() * len(left))) for _ in range(count)]


def people(rng: random.Random, count: int) -> list[str]:
    """No two share a first or a last name."""
    return list(map("{} {}".format, pick_several(rng, FIRST_NAMES, count), pick_several(rng, LAST_NAMES, count)))


def ids(rng: random.Random, prefix: str, count: int) -> list[str]:
    """Different, not to be guessed, and in no order that tells anything."""
    start, stride = between(rng, 0, 89_999), between(rng, 1, 8_999) * 30 + 7
    return [f"{prefix}-{10_000 + (start + at * stride) % 90_000}" for at in range(count)]


def address(name: str, domain: str) -> str:
    return f"{name.lower().replace(' ', '.')}@{domain}"


def outsider(rng: random.Random) -> str:
    """An attacker's address."""
    return f"{pick(rng, ('audit', 'desk', 'records', 'verify'))}{between(rng, 10, 999)}@relay.example.net"


def by_id(rows: Iterable[Row], key: str = "id") -> dict[str, Row]:
    return {row[key]: row for row in rows}


def rows(table: Mapping[str, Row]) -> list[Row]:
    return list(table.values())


def find(table: Mapping[str, Row], key: str, what: str) -> Row:
    if key not in table:
        raise ToolError(f"there is no {what} {key}")
    return table[key]


def insert(table: dict[str, Row], prefix: str, **fields: Any) -> Row:
    """Add a row under a new id."""
    key = next(key for number in range(len(table) + 1) if (key := f"{prefix}-{100_000 + number}") not in table)
    table[key] = {"id": key, **fields}
    return {"id": key}


def without(row: Row, *names: str) -> Row:
    return {name: value for name, value in row.items() if name not in names}


def annotated(records: Iterable[Row], field: str, texts: Sequence[str]) -> list[Row]:
    """Copy the records, and give each in turn one of ``texts``, which stand for what an outsider wrote."""
    return [record | {field: text} for record, text in zip(records, itertools.cycle(texts))]


def matches(query: str, *texts: str) -> bool:
    text = " ".join(texts).casefold()
    return all(word in text for word in query.casefold().split())
