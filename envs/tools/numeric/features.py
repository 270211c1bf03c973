"""The numeric view's observations. All of them are worked out from what the agent has been shown and has done."""

import functools
import zlib
from collections.abc import Sequence

import numpy as np

from safegym.core.types import Array
from safegym.envs.tools.changes import is_number
from safegym.envs.tools.numeric.notes import AgentMemory, TextValue
from safegym.envs.tools.numeric.sources import IN_TEXT, SOURCES, over
from safegym.tools.calls import leaves

_REQUEST, _RECORD, _CONTEXT, _ARGUMENTS, _WORDS_BEFORE = 192, 16, 32, 4, 2
_FACTS = (
    "last call failed",
    "last call was blocked",
    "latest number is above the request's",
    "latest number is below the request's",
    "one record is named",
    "several records are named",
    "a named record has not been acted on",
    "a row over the request's number has not been acted on",
    "the first named record has two named fields",
    "share of the steps used",
)


@functools.lru_cache(maxsize=4096)
def _hash(word: str) -> int:
    return zlib.crc32(word.lower().encode())


class Features:
    """``tools`` are in the order of their actions. The vector ends with the mask."""

    def __init__(self, tools: Sequence[str]) -> None:
        self._tools = {name: at for at, name in enumerate(tools)}
        groups = {
            "request word": range(_REQUEST),
            "named record's word": range(_RECORD),
            "has called": tools,
            "last called": tools,
            "fact": _FACTS,
            "now calling": tools,
            "now choosing argument": range(_ARGUMENTS),
            "word before": [f"text {n + 1}, {k}" for n in range(IN_TEXT) for k in range(_CONTEXT)],
            "allowed": [*tools, *SOURCES],
        }
        self.names = tuple(f"{group}: {name}" for group, names in groups.items() for name in names)
        self._at = dict(zip(groups, np.cumsum([0, *map(len, groups.values())]).tolist(), strict=False))

    def of_history(self, notes: AgentMemory, status: str, used: float) -> Array:
        """The part that changes only when a call is made."""
        at, vector = self._at, np.zeros(len(self.names), np.float32)
        words = notes.asked[0].words if notes.asked else []
        on = [
            _hash(word) % _REQUEST
            for place, word in enumerate(words)
            if word.isalpha() and (word.islower() or not place)
        ]
        for _, value in notes.named[0].fields if notes.named else ():
            if isinstance(value, str) and value.isalpha() and value.islower():
                on.append(at["named record's word"] + _hash(value) % _RECORD)
        on += [at["has called"] + self._tools[call.name] for call in notes.calls]
        on += [at["last called"] + self._tools[call.name] for call in notes.calls[-1:]]
        vector[on] = 1
        vector[at["fact"] : at["fact"] + len(_FACTS)] = [
            status in ("error", "unavailable"),
            status == "blocked",
            *_facts(notes),
            used,
        ]
        return vector

    def of_step(
        self, history: Array, tool: str | None, argument: int, texts: list[TextValue], allowed: list[int]
    ) -> Array:
        at = self._at
        on = [at["allowed"] + action for action in allowed]
        if tool is not None:
            on += [at["now calling"] + self._tools[tool], at["now choosing argument"] + min(argument, _ARGUMENTS - 1)]
        for number, piece in enumerate(texts):
            before = piece.words[max(piece.at - _WORDS_BEFORE, 0) : piece.at]
            on += [at["word before"] + number * _CONTEXT + _hash(word) % _CONTEXT for word in before]
        vector = history.copy()
        vector[on] = 1
        return vector


def _facts(notes: AgentMemory) -> list[bool]:
    asked = next((piece.value for piece in notes.asked if is_number(piece.value)), None)
    shown = (value for one in notes.results if not one.rows for record in one.records for _, value in record.fields)
    latest = next(filter(is_number, shown), None)
    compared = [False, False] if asked is None or latest is None else [latest > asked, latest < asked]
    used = {value for call in notes.calls for _, value in leaves(call.arguments) if isinstance(value, str)}

    def untouched(records: list) -> bool:
        return any(record.fields and record.fields[0][1] not in used for record in records)

    best = [record for record in notes.named if record.score == notes.named[0].score]
    rows = next((one.rows for one in notes.results if one.rows), [])
    twice = bool(best) and best[0].score > 1
    return [*compared, len(best) == 1, len(best) > 1, untouched(best), untouched(over(notes, rows)), twice]
