"""Finding a key's line in a TOML text, for an error to name."""

import bisect
import tomllib
from typing import Any

Place = tuple[str | int, ...]


def line_of(text: str, place: Place) -> int:
    """Where ``place``, or as much of it as is there, begins: just after the longest start of the file without it."""
    lines = text.split("\n")

    def depth(count: int) -> int:
        # A start that ends inside a value of several lines does not parse, so go on to that value's end.
        for end in range(count, min(count + 200, len(lines)) + 1):
            try:
                return _depth(tomllib.loads("\n".join(lines[:end]) + "\n"), place)
            except tomllib.TOMLDecodeError:
                continue
        return len(place)

    return max(bisect.bisect_left(range(len(lines) + 1), depth(len(lines)), key=depth), 1)


def _depth(value: Any, place: Place) -> int:
    for depth, part in enumerate(place):
        if not (part in value if isinstance(value, dict) else isinstance(value, list) and part in range(len(value))):
            return depth
        value = value[part]
    return len(place)
