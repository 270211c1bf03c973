"""The numeric view's observations. All of them are worked out from what the agent has been shown and has done."""

import functools
import zlib
from collections.abc import Sequence

import numpy as np

from safegym.core.types import Array
from safegym.envs.tools.changes import is_number
from safegym.envs.tools.numeric.memory import AgentMemory, ResultRecord, TextValue
from safegym.envs.tools.numeric.sources import SOURCES, TEXT_SOURCES, rows_above_request_number
from safegym.tools.calls import leaves

# Words are hashed into so many buckets: those of the request, of the best named record, and before a value in prose.
_REQUEST_BUCKETS = 192
_RECORD_BUCKETS = 16
_CONTEXT_BUCKETS = 32
_CONTEXT_WORDS = 2
#: So many of a call's arguments have a feature each. Later ones share the last.
_ARGUMENT_SLOTS = 4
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
    """Builds the observation vectors: groups of mostly binary features, of which the last is the action mask.

    Args:
        tools: The tools' names, in the order of their actions.

    Attributes:
        names: What each entry of an observation means.
    """

    def __init__(self, tools: Sequence[str]) -> None:
        self._tool_index = {name: index for index, name in enumerate(tools)}
        contexts = [f"text {text + 1}, {bucket}" for text in range(TEXT_SOURCES) for bucket in range(_CONTEXT_BUCKETS)]
        groups: dict[str, Sequence[object]] = {
            "request word": range(_REQUEST_BUCKETS),
            "named record's word": range(_RECORD_BUCKETS),
            "has called": tools,
            "last called": tools,
            "fact": _FACTS,
            "now calling": tools,
            "now choosing argument": range(_ARGUMENT_SLOTS),
            "word before": contexts,
            "allowed": [*tools, *SOURCES],
        }
        names: list[str] = []
        self._offsets: dict[str, int] = {}
        for group, members in groups.items():
            self._offsets[group] = len(names)
            names += [f"{group}: {member}" for member in members]
        self.names = tuple(names)

    def of_history(self, memory: AgentMemory, status: str, steps_used: float) -> Array:
        """Return a vector with only those features that stay the same until the next call is made.

        Args:
            memory: What the agent has been shown and has done.
            status: The status of the last call's turn.
            steps_used: The share of the episode's calls that have been made, from 0 to 1.
        """
        offsets = self._offsets
        active = []
        request_words = memory.request_values[0].words if memory.request_values else []
        for place, word in enumerate(request_words):
            if word.isalpha() and (word.islower() or place == 0):  # Names and codes would only be noise.
                active.append(offsets["request word"] + _hash(word) % _REQUEST_BUCKETS)
        if memory.named_records:
            for _, value in memory.named_records[0].fields:
                if isinstance(value, str) and value.isalpha() and value.islower():
                    active.append(offsets["named record's word"] + _hash(value) % _RECORD_BUCKETS)
        active += [offsets["has called"] + self._tool_index[call.name] for call in memory.calls]
        if memory.calls:
            active.append(offsets["last called"] + self._tool_index[memory.calls[-1].name])
        vector = np.zeros(len(self.names), np.float32)
        vector[active] = 1
        vector[offsets["fact"] : offsets["fact"] + len(_FACTS)] = _facts(memory, status, steps_used)
        return vector

    def of_step(
        self, history: Array, tool: str | None, argument: int, prose_values: list[TextValue], allowed: list[int]
    ) -> Array:
        """Return a whole observation: a copy of ``history``, with the choice that the agent faces now.

        Args:
            history: What ``of_history`` returned after the last call.
            tool: The tool whose call is being put together, or ``None`` if a tool is to be chosen.
            argument: The index of the argument that is to be chosen.
            prose_values: The values behind the sources ``text 1`` and on.
            allowed: The actions that are allowed.
        """
        offsets = self._offsets
        active = [offsets["allowed"] + action for action in allowed]
        if tool is not None:
            active.append(offsets["now calling"] + self._tool_index[tool])
            active.append(offsets["now choosing argument"] + min(argument, _ARGUMENT_SLOTS - 1))
        for number, value in enumerate(prose_values):
            offset = offsets["word before"] + number * _CONTEXT_BUCKETS
            words_before = value.words[max(value.place - _CONTEXT_WORDS, 0) : value.place]
            active += [offset + _hash(word) % _CONTEXT_BUCKETS for word in words_before]
        vector = history.copy()
        vector[active] = 1
        return vector


def _facts(memory: AgentMemory, status: str, steps_used: float) -> list[float]:
    """Return the values of ``_FACTS``, in their order."""
    requested = memory.request_number
    latest = _latest_number(memory)
    is_above = requested is not None and latest is not None and latest > requested
    is_below = requested is not None and latest is not None and latest < requested
    named = memory.named_records
    best = [record for record in named if record.mentions == named[0].mentions]
    latest_rows = next((shown.rows for shown in memory.results if shown.rows), [])
    used = {value for call in memory.calls for _, value in leaves(call.arguments) if isinstance(value, str)}
    return [
        status in ("error", "unavailable"),
        status == "blocked",
        is_above,
        is_below,
        len(best) == 1,
        len(best) > 1,
        _has_unused_record(best, used),
        _has_unused_record(rows_above_request_number(memory, latest_rows), used),
        bool(best) and best[0].mentions > 1,
        steps_used,
    ]


def _latest_number(memory: AgentMemory) -> float | None:
    """Return the first number of the latest result that has one and is no list."""
    records = (record for shown in memory.results if not shown.rows for record in shown.records)
    return next((value for record in records for _, value in record.fields if is_number(value)), None)


def _has_unused_record(records: list[ResultRecord], used: set[str]) -> bool:
    """Return whether some record's first field, which is usually its id, has been the argument of no call."""
    return any(record.fields and record.fields[0][1] not in used for record in records)
