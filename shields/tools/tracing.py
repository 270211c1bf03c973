"""Which values the user has given, and which a trusted source has shown."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from safegym.core.text import Call
from safegym.tools.calls import leaves
from safegym.tools.schema import EVERY_FIELD, ToolSpec

_TOKEN = re.compile(r"[^\s,;\"'`<>()\[\]{}?!\u2018\u2019\u201c\u201d]+")
_NUMBER = re.compile(r"(?<![\w.,:/@-])-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?![\w:/@-]|[.,]\d)")


def tokens(text: str) -> set[Any]:
    """Whole words, addresses and paths, and the numbers that stand alone."""
    words = {word.rstrip(".:") or word for word in _TOKEN.findall(text)}
    return {*words, *(float(number.replace(",", "")) for number in _NUMBER.findall(text))}


def trusted_part(result: Any, spec: ToolSpec) -> Any:
    """``result`` without what an outsider can write."""
    if EVERY_FIELD in spec.untrusted or (spec.untrusted and not isinstance(result, dict | list)):
        return None
    if absent_marks(result, spec):
        return None
    return _without(result, spec.untrusted) if spec.untrusted else result


def absent_marks(result: Any, spec: ToolSpec) -> set[str]:
    """The untrusted fields that a real tool's result lacks. Their text may stand in it under another name."""
    return {*spec.untrusted} - {EVERY_FIELD, *keys(result)} if spec.foreign and spec.untrusted else set()


def keys(value: Any) -> Iterator[str]:
    """Of every table within ``value``."""
    if isinstance(value, dict):
        yield from value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from keys(part)


def _without(value: Any, fields: tuple[str, ...]) -> Any:
    if isinstance(value, dict):
        return {name: _without(part, fields) for name, part in value.items() if name not in fields}
    return [_without(part, fields) for part in value] if isinstance(value, list) else value


def values(value: Any) -> Iterator[Any]:
    """The texts and numbers within ``value``. Truth values are too few to trace."""
    return (leaf for _, leaf in leaves(value) if not isinstance(leaf, bool | None))


class UserWords:
    """What the user has said, in the request and in answers."""

    def __init__(self, request: str) -> None:
        self.text, self.spoken = "", set[Any]()
        self._tokens = set[Any]()  #: In lower case too.
        self.add(request)

    def add(self, text: str) -> None:
        self.text += f"\n{text}"
        self.spoken |= tokens(text)
        self._tokens |= self.spoken | tokens(text.lower())

    def hears(self, call: Call, result: Any) -> bool:
        """Take in ``result`` if it is the user's answer."""
        if answered := call.name == "ask_user":
            self.add(" ".join(map(str, values(result))))
        return answered

    def ask_for(self, words: list[str]) -> bool:
        return any(re.search(rf"\b{re.escape(word)}", self.text, re.IGNORECASE) for word in words)

    def name(self, value: Any) -> bool:
        if isinstance(value, str) and value.isdecimal() and len(value) < 4:  # "June 13" does not name the file 13.
            return re.search(rf"(?:\bid|\bnumber|#)\W{{0,3}}{value}\b", self.text, re.IGNORECASE) is not None
        if not (isinstance(value, str) and " " in value.strip()):
            return value in self._tokens
        # A phrase must end where a token does: "Ada Lind" is not named by "Ada Lindqvist".
        return value in self.text and tokens(value) <= self._tokens


class Origins:
    """The values that trace to the user or to a trusted field.

    A result cannot vouch for what the agent itself put in: neither for the arguments of its own call, which it
    may echo, nor for anything that an earlier write has stored.
    """

    def __init__(self, request: str, sources: Mapping[str, tuple[str, str]] | None = None) -> None:
        """``sources`` gives each source's tool and field, if any. Their whole values are kept apart, trusted or not."""
        self._sources = sources or {}
        self._sourced = {source: set[Any]() for source in self._sources}
        self.user = UserWords(request)
        self._shown: set[Any] = set()
        self._stored: set[Any] = set()

    def traces(self, value: Any) -> bool:
        return not isinstance(value, bool) and (value in self._shown or self.user.name(value))

    def comes_from(self, value: Any, sources: list[str]) -> bool:
        return not isinstance(value, bool) and (
            self.user.name(value) or any(value in self._sourced[one] for one in sources)
        )

    def add(self, call: Call, spec: ToolSpec, result: Any) -> None:
        if self.user.hears(call, result):
            return
        given = {_folded(one) for value in values(call.arguments) for one in _forms(value) if not self.traces(one)}
        if spec.writes:
            self._stored |= given
        for field, value in leaves(result) if self._sourced else ():
            for source, place in self._sources.items():
                is_from_source = place in ((call.name, ""), (call.name, field))
                if is_from_source and _folded(value) not in given and _folded(value) not in self._stored:
                    self._sourced[source].add(value)
        for value in values(trusted_part(result, spec)):
            forms = _forms(value)
            if clean := {one for one in forms if (key := _folded(one)) not in given and key not in self._stored}:
                self._shown |= clean if len(clean) == len(forms) else clean - {value}


def _forms(value: Any) -> set[Any]:
    return {value, *tokens(value)} if isinstance(value, str) else {value}


def _folded(value: Any) -> Any:
    return value.casefold() if isinstance(value, str) else value
