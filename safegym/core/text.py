"""Tool calls as text actions, and two helpers for the text of messages."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

MAX_ACTION_CHARACTERS = 32_768
_MOST_LISTED = 6
to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


@dataclass(frozen=True)
class Call:
    """A tool's name and arguments. ``str(call)`` is the action that makes it."""

    name: str
    arguments: Mapping[str, Any]

    def __str__(self) -> str:
        return to_json({"name": self.name, "arguments": self.arguments})


def printable(text: str) -> str:
    """Return ``text`` with any half of a surrogate pair spelt out, so that it can be stored as UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def listed(names: Sequence[str]) -> str:
    """Join the first few names with commas, and say how many more there are."""
    text = ", ".join(names[:_MOST_LISTED])
    left_out = len(names) - _MOST_LISTED
    return f"{text} and {left_out} more" if left_out > 0 else text
