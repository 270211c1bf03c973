"""Finding the columns that a command reads among those that a table has."""

import unicodedata
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from safegym.core.types import Array

_MOST_LISTED = 40


class Wanted(Protocol):
    """What a command reads of a table. It has a name of its own for each column."""

    def find(self, names: Sequence[str]) -> dict[str, list[int]]:
        """Return where each of its columns stands among the file's ``names``. A repeated one has several places."""

    def lack(self, found: Collection[str], names: Sequence[str]) -> str | None:
        """Return what a table with only the columns ``found`` lacks, as in "has no column cost: ...", or ``None``."""

    def is_label(self, column: str) -> bool:
        """Whether the column's cells are names, which are never read as numbers."""


class Piece(NamedTuple):
    """Some rows of a table.

    Attributes:
        columns: Arrow arrays, by the command's names for them.
        rows: The number of each row in the file.
        names: What the file calls each of the columns.
        others: Columns that are passed over, with the file's names, if the table was asked to ``look_at`` any.
    """

    columns: dict[str, Any]
    rows: Array
    names: dict[str, str]
    others: list[tuple[str, Any]]


def plain_name(name: str) -> str:
    """Return a column's name in the form in which names are compared, where case and spacing do not count."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().replace("-", " ").split())


def listed_names(names: Collection[str]) -> str:
    """Return the names of columns for a message."""
    shown = [" ".join(name.split())[:60] for name in names if name.strip()]
    rest = f" and {len(shown) - _MOST_LISTED:,} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]).encode(errors="backslashreplace").decode() + rest
