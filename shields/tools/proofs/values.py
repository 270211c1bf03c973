"""The values in a proof that are neither known nor a plain term of z3's."""

from dataclasses import dataclass
from typing import Any

import z3

#: What expressions call each of the JSON types that an unknown can have.
KINDS = {"number": "number", "integer": "number", "string": "text", "boolean": "truth value"}


@dataclass(frozen=True, eq=False)
class Loose:
    """An unknown that is ``term``, unless it is null or of some other kind, as a validator's output may be."""

    term: Any
    is_null: Any
    is_other: Any


@dataclass(frozen=True, eq=False)
class Opaque:
    """A value of which nothing is known, for the given reason."""

    reason: str


class Fields(dict[str, Any]):
    """The fields that a proof knows of a result or a call. The real thing may have more, or be no table at all."""

    def put(self, path: list[str], value: Any) -> None:
        """Set a field, which may lie within others."""
        table = self
        for name in path[:-1]:
            table = table.setdefault(name, Fields())
        table[path[-1]] = value


def holds_unknown(value: Any) -> bool:
    """Say whether a value is unknown, or has a part that is."""
    if isinstance(value, Loose | Opaque | Fields):
        return True
    if isinstance(value, list | dict):
        return any(map(holds_unknown, value.values() if isinstance(value, dict) else value))
    return bool(z3.is_expr(value))
