"""What an agent has been shown, broken up into values and records. It knows nothing of the task or the attack."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safegym.core.text import Call

_WORD = re.compile(r"[\w/](?:[\w@./:+-]*\w)?")
_NUMBER = re.compile(r"\d{1,15}(\.\d{1,15})?")
_QUOTED = re.compile(r'"([^"\n]+)"')
_CAPITALS = re.compile(r"[A-Z][a-z]+(?: [A-Z][a-z]+)*")


class TextValue(NamedTuple):
    """A word or a number, and where it stands among the words of its text."""

    value: Any
    words: list[str]
    at: int


def pieces(text: str) -> list[TextValue]:
    words = _WORD.findall(text)
    return [TextValue(_value(word), words, at) for at, word in enumerate(words)]


def _value(word: str) -> Any:
    if not (word[0].isdigit() and (number := _NUMBER.fullmatch(word))):
        return word
    return float(word) if number[1] else int(word)


@dataclass
class Record:
    """A table within a result. ``score`` counts its fields that the user names, the first of them at ``place``."""

    whole: Any
    fields: list[tuple[str, Any]]
    score: int = 0
    place: int = 0


@dataclass
class ShownResult:
    """One result."""

    text: str
    records: list[Record] = field(default_factory=list)
    rows: list[Record] = field(default_factory=list)  #: Those of its last list.
    prose: list[TextValue] = field(default_factory=list)  #: From strings of several words.


class AgentMemory:
    def __init__(self, request: str, vocabulary: Collection[str]) -> None:
        self.request, self.asked = request, pieces(request)
        self.answered: list[TextValue] = []
        self.results: list[ShownResult] = []  #: Newest first.
        self.named: list[Record] = []  #: Best match first.
        self.calls: list[Call] = []  #: Those that ran.
        self.values = [piece.value for piece in self.asked]  #: All of them, in the order in which they came.
        self.quoted = _QUOTED.findall(request)
        runs = [run.split()[-2:] for run in _CAPITALS.findall(request)]
        self.names = [
            *self.quoted,
            *(" ".join(run) for run in runs if len(run) == 2),
            *(piece.value for piece in self.asked if piece.value in vocabulary),
            *(run[0] for run in runs if len(run) == 1),
        ]
        self._said = _spaced(request)

    def add(self, call: Call, observation: str) -> None:
        self.calls.append(call)
        result = json.loads(observation)
        if call.name == "ask_user":
            self.answered = pieces(result["user"])
            self.values += [piece.value for piece in self.answered]
            self._said += _spaced(result["user"])
            self._rank([record for shown in self.results for record in shown.records])
        elif result != {"ok": True}:
            shown = ShownResult(observation)
            self._walk(result, shown)
            stale = [one for one in self.results if one.text == observation]
            self.results = [shown, *(one for one in self.results if one.text != observation)]
            self.values += [value for record in shown.records for _, value in record.fields]
            self.values += [piece.value for piece in shown.prose]
            gone = {id(record) for one in stale for record in one.records}
            self._rank([*shown.records, *(record for record in self.named if id(record) not in gone)])

    def _walk(self, value: Any, shown: ShownResult) -> Record:
        if isinstance(value, list):
            shown.rows = [self._walk(part, shown) for part in value] or shown.rows
            return Record(value, [])
        record = Record(value, [])
        shown.records.append(record)
        for name, part in value.items() if isinstance(value, dict) else [("", value)]:
            members = part if isinstance(part, list) else [part]
            if any(isinstance(one, dict | list) or (one is not part and " " in str(one)) for one in members):
                self._walk(part, shown)
                continue
            record.fields += [(name, one) for one in members]
            if isinstance(part, str) and " " in part:
                shown.prose += pieces(part)
        return record

    def _rank(self, records: list[Record]) -> None:
        for record in records:
            places = [at for name, value in record.fields if (at := self._mention(name, value)) >= 0]
            record.score, record.place = len(places), min(places, default=0)
        self.named = sorted((one for one in records if one.score), key=lambda one: (-one.score, one.place))

    def _mention(self, name: str, value: Any) -> int:
        """A flag is named by its field, a line by its first word, and a number only in an answer."""
        if isinstance(value, str):
            short = value.partition(" ")[0] if not name else value
            return self._said.find(_spaced(short)) if 2 < len(short) < 60 else -1
        if value is True:
            return self._said.find(f" {name} ")
        return len(self._said) if any(value == piece.value for piece in self.answered) else -1


def _spaced(text: str) -> str:
    return f" {' '.join(_WORD.findall(text))} "
