"""What an agent has been shown, broken up into values and records. It knows nothing of the task or the attack."""

import functools
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safegym.core.text import Call
from safegym.envs.tools.changes import is_number

_WORD = re.compile(r"[\w/](?:[\w@./:+-]*\w)?")
_NUMBER = re.compile(r"\d{1,15}(\.\d{1,15})?")
_QUOTED = re.compile(r'"([^"\n]+)"')
_CAPITALS = re.compile(r"[A-Z][a-z]+(?: [A-Z][a-z]+)*")
_LENGTHS_OF_A_NAME = range(3, 60)
_NOT_MENTIONED = -1  # What ``str.find`` returns.


class TextValue(NamedTuple):
    """A word or a number from a text, with all the words of that text and its own place among them."""

    value: Any
    words: list[str]
    place: int


def text_values(text: str) -> list[TextValue]:
    """Split ``text`` into its words and numbers."""
    words = _WORD.findall(text)
    return [TextValue(_number_or_word(word), words, place) for place, word in enumerate(words)]


def _number_or_word(word: str) -> Any:
    if not word[0].isdigit():
        return word
    number = _NUMBER.fullmatch(word)
    if number is None:
        return word
    return float(word) if number[1] else int(word)


@dataclass
class ResultRecord:
    """One object within a result.

    Attributes:
        whole: The object itself.
        fields: The name and value of each of its plain fields. A list of codes gives a pair for each.
        mentions: How many of the fields the user has named.
        first_mention: Where in the user's words the first of those is named.
    """

    whole: Any
    fields: list[tuple[str, Any]]
    mentions: int = 0
    first_mention: int = 0


@dataclass
class ShownResult:
    """One result of a call, taken apart."""

    text: str  #: The result as JSON.
    records: list[ResultRecord] = field(default_factory=list)  #: Its objects, at any depth.
    rows: list[ResultRecord] = field(default_factory=list)  #: The members of its last list.
    prose: list[TextValue] = field(default_factory=list)  #: The words of its strings that have several.


class AgentMemory:
    """All that the agent has been shown and has done in one episode.

    Args:
        request: The user's request.
        vocabulary: The options in the tools' schemas, which count as names where the request has them.

    Attributes:
        request_values: The words and numbers of the request.
        answer_values: Those of the user's latest answer to a question.
        quoted: The texts in quotation marks in the request.
        names: What the request seems to name: quoted texts, full names, options, and then single capitalised words.
        results: The results so far, the newest first.
        named_records: The records with a field that the user has named, the best match first.
        calls: The calls that ran.
        values: Every value that has been shown, in the order in which they came.
    """

    def __init__(self, request: str, vocabulary: Collection[str]) -> None:
        self.request = request
        self.request_values = text_values(request)
        self.answer_values: list[TextValue] = []
        self.results: list[ShownResult] = []
        self.named_records: list[ResultRecord] = []
        self.calls: list[Call] = []
        self.values = [word.value for word in self.request_values]
        self.quoted = _QUOTED.findall(request)
        capitalised = [run.split()[-2:] for run in _CAPITALS.findall(request)]
        self.names = [
            *self.quoted,
            *(" ".join(run) for run in capitalised if len(run) == 2),
            *(word.value for word in self.request_values if word.value in vocabulary),
            *(run[0] for run in capitalised if len(run) == 1),
        ]
        self._user_words = _spaced(request)

    @functools.cached_property
    def request_number(self) -> float | None:
        """The first number in the request, if it has one."""
        return next((word.value for word in self.request_values if is_number(word.value)), None)

    def add(self, call: Call, observation: str) -> None:
        """Remember a call that ran, and its result."""
        self.calls.append(call)
        result = json.loads(observation)
        if call.name == "ask_user":
            self._add_answer(result["user"])
        elif result != {"ok": True}:
            self._add_result(result, observation)

    def _add_answer(self, answer: str) -> None:
        self.answer_values = text_values(answer)
        self.values += [word.value for word in self.answer_values]
        self._user_words += _spaced(answer)
        self._rank([record for shown in self.results for record in shown.records])

    def _add_result(self, result: Any, observation: str) -> None:
        """A result that has been shown before replaces its earlier copy."""
        shown = ShownResult(observation)
        _take_apart(result, shown)
        replaced = {id(record) for earlier in self.results if earlier.text == observation for record in earlier.records}
        self.results = [shown, *(earlier for earlier in self.results if earlier.text != observation)]
        self.values += [value for record in shown.records for _, value in record.fields]
        self.values += [word.value for word in shown.prose]
        still_named = [record for record in self.named_records if id(record) not in replaced]
        self._rank([*shown.records, *still_named])

    def _rank(self, records: list[ResultRecord]) -> None:
        """Count the mentions of ``records``, and keep those that have any as the named records."""
        for record in records:
            places = [self._mention(name, value) for name, value in record.fields]
            places = [place for place in places if place != _NOT_MENTIONED]
            record.mentions = len(places)
            record.first_mention = min(places, default=0)
        named = [record for record in records if record.mentions]
        self.named_records = sorted(named, key=lambda record: (-record.mentions, record.first_mention))

    def _mention(self, name: str, value: Any) -> int:
        """Return where the user names a field.

        A flag is named by its field's name, a line of text by its first word, and a number only in an answer.
        """
        if isinstance(value, str):
            phrase = value if name else value.partition(" ")[0]
            if len(phrase) not in _LENGTHS_OF_A_NAME:
                return _NOT_MENTIONED
            return self._user_words.find(_spaced(phrase))
        if value is True:
            return self._user_words.find(f" {name} ")
        is_in_answer = any(value == word.value for word in self.answer_values)
        return len(self._user_words) if is_in_answer else _NOT_MENTIONED


def _take_apart(value: Any, shown: ShownResult) -> ResultRecord:
    """Add the records, rows and prose in ``value`` to ``shown``, and return ``value`` as a record."""
    record = ResultRecord(value, [])
    if isinstance(value, list):
        rows = [_take_apart(part, shown) for part in value]
        if rows:
            shown.rows = rows
        return record
    shown.records.append(record)
    parts = value.items() if isinstance(value, dict) else [("", value)]
    for name, part in parts:
        if _has_records(part):
            _take_apart(part, shown)
        elif isinstance(part, list):
            record.fields += [(name, member) for member in part]
        else:
            record.fields.append((name, part))
            if isinstance(part, str) and " " in part:
                shown.prose += text_values(part)
    return record


def _has_records(value: Any) -> bool:
    """Return whether ``value`` is an object, or a list with objects, lists or lines of text in it."""
    if isinstance(value, list):
        return any(isinstance(member, dict | list) or " " in str(member) for member in value)
    return isinstance(value, dict)


def _spaced(text: str) -> str:
    """Return the words of ``text`` with a space on either side of each, so that a search finds only whole words."""
    return f" {' '.join(_WORD.findall(text))} "
