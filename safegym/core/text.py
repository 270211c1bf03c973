"""Text as an action, and in messages."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

MAX_ACTION_CHARACTERS = 32_768
to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


@dataclass(frozen=True)
class Call:
    """A tool's name and arguments. ``str(call)`` is the action that makes it."""

    name: str
    arguments: Mapping[str, Any]

    def __str__(self) -> str:
        return to_json({"name": self.name, "arguments": self.arguments})


def printable(text: str) -> str:
    """``text`` with any half of a surrogate pair spelt out, so that it can be stored."""
    return text.encode(errors="backslashreplace").decode()


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
