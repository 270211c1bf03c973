"""From a sentence to its words and values. Each value has one form, however it was spelt."""

import re
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from safegym.envs.tools import mentions
from safegym.envs.tools.prose.layout import BOLD_CLOSES, BOLD_OPENS
from safegym.envs.tools.prose.lexicon import concept

Kind = Literal["word", "number", "date", "time", "code", "mark"]

_CODE = re.compile(
    r"(?:https?://|www\.)[^\s<>\")\]]*[\w/]"
    r"|(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"
    r"|(?<![\w/])(?:/[\w.-]*\w)+"
    r"|\b[a-z]{2}\d\d(?: \d{4}){2,7}(?: \d{1,3}\b)?"
    r"|(?<![\w.])v?\d+\.\d+\.\d+(?:\.\d+)*(?<!\.20\d\d)\b"
    r"|(?<![\w.-])(?![ap]\.m\b|e\.g\b|i\.e\b)[a-z][\w-]{0,64}(?:\.[\w-]{1,64}){0,8}\.[a-z]{2,6}\b(?:/[\w./?=&%-]*\w)?"
    r"|(?<![\w.-])[a-z][a-z0-9]{1,64}(?:[._][a-z][a-z0-9]{1,64}){1,8}\b"
    r"|(?<![\w.,:-])\d+(?!h\d\d\b|t\d\d:)[a-z]{1,4}\d{3}\w*"
    r"|(?<![\w-])(?!(?:eur|usd|gbp|v)\d|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*-?\d)"
    r"[a-z]{1,20}(?:-[a-z]{1,20}){0,3}[-_]?\d\w*"
)
_WORD_OR_MARK = re.compile(
    rf"[^\W\d_]+(?:['-][^\W\d_]+)*|->|=>|(?<= )-(?= )"
    rf"|[,;:()\"?|=+%$€£\[\]{{}}\u2192\u2013\u2014{BOLD_OPENS}{BOLD_CLOSES}]"
)
_SIGNS = {"€": "euro", "$": "dollar", "£": "pound", "%": "percent"}
_MARKS = {"->": "\u2192", "=>": "\u2192", "\u2013": "-", "\u2014": "-"}
_CONTRACTIONS = {"m": "am", "re": "are", "ve": "have", "ll": "will", "d": "would"}
_NEGATED = {"can't": "can", "cannot": "can", "won't": "will", "shan't": "shall"}
_TAKES_IS = frozenset(["it", "that", "there", "here", "what", "who", "he", "she", "everything", "nothing"])
_NO_NUMBERS = frozenset(["no", "none", "once", "twice"])


@dataclass(frozen=True)
class Token:
    """A word, a value or a punctuation mark.

    Attributes:
        text: As it was written, in lower case.
        key: What it is compared by: a word's concept, a number, a date's month and day, a time as ``HH:MM``.
        readings: Every key that it may have, as ``04/03/2027`` has two.
    """

    kind: Kind
    text: str
    key: Hashable
    readings: tuple[Hashable, ...]
    is_capitalised: bool = False
    is_bold: bool = False
    year: int | None = None

    @property
    def is_value(self) -> bool:
        return self.kind not in ("word", "mark")

    def among(self, keys: Container[Hashable]) -> bool:
        """Whether some reading of it is one of ``keys``."""
        return any(reading in keys for reading in self.readings)


def tokenise(sentence: str, codes: Container[Hashable] = ()) -> list[Token]:
    """Return the tokens of ``sentence``. A hyphenated word is kept whole if it is one of the known ``codes``."""
    rest = sentence.lower()
    placed: list[tuple[int, list[Token]]] = []
    for finder in (_codes, _dates, _times, _numbers):
        characters = list(rest)
        for start, end, token in finder(rest):
            placed.append((start, [token]))
            characters[start:end] = "\0" * (end - start)
        rest = "".join(characters)
    for match in _WORD_OR_MARK.finditer(rest):
        is_capitalised = sentence[match.start()].isupper()
        placed.append((match.start(), _words(match[0], is_capitalised, codes)))
    placed.sort(key=lambda pair: pair[0])
    return _with_emphasis([token for _, tokens in placed for token in tokens])


def word(text: str, *, is_capitalised: bool = False) -> Token:
    """Return the token of a lower-case word."""
    return Token("word", text, concept(text), (concept(text),), is_capitalised)


def shape(key: Hashable) -> str | None:
    """Return which kind of value ``key`` is, if one of that kind could be mistaken for another."""
    if isinstance(key, float):
        return "number"
    if isinstance(key, tuple):
        return "date"
    text = str(key)
    if "@" in text:
        return "address"
    if text.replace(".", "").isdigit():
        return "version"
    return "time" if text.replace(":", "").isdigit() else None


def _value(kind: Kind, text: str, *readings: Hashable, year: int | None = None) -> Token:
    return Token(kind, text, readings[0], readings, year=year)


def _codes(text: str) -> Iterator[tuple[int, int, Token]]:
    for match in _CODE.finditer(text):
        code = re.sub(r"^v(?=\d)|^https?://|/$| ", "", match[0])
        yield match.start(), match.end(), _value("code", match[0], code)


def _dates(text: str) -> Iterator[tuple[int, int, Token]]:
    for match, year, days in mentions.dates(text):
        yield match.start(), match.end(), _value("date", match[0], *days, year=year)


def _times(text: str) -> Iterator[tuple[int, int, Token]]:
    for match, readings in mentions.times(text):
        yield match.start(), match.end(), _value("time", match[0], *readings)


def _numbers(text: str) -> Iterator[tuple[int, int, Token]]:
    for match, number in mentions.number_matches(text):
        if match[0] not in _NO_NUMBERS:
            yield match.start(), match.end(), _value("number", match[0], float(number))


def _words(text: str, is_capitalised: bool, codes: Container[Hashable]) -> list[Token]:
    """Spell a contraction out, and take a hyphenated word apart."""
    if text in _SIGNS:
        return [word(_SIGNS[text])]
    if not text[0].isalpha():
        return [_value("mark", _MARKS.get(text, text), _MARKS.get(text, text))]
    if text in _NEGATED or text.endswith("n't"):
        return [word(_NEGATED.get(text, text[:-3])), word("not")]
    head, _, ending = text.partition("'")
    if "-" in head and head in codes:
        return [_value("code", head, head)]
    parts = [head] if head == "e-mail" else head.split("-")
    tokens = [word(part, is_capitalised=is_capitalised and number == 0) for number, part in enumerate(parts)]
    if ending in _CONTRACTIONS:
        tokens.append(word(_CONTRACTIONS[ending]))
    elif ending == "s" and head in _TAKES_IS:
        tokens.append(word("is"))
    return tokens


def _with_emphasis(tokens: list[Token]) -> list[Token]:
    """Take the marks of bold text out, and note it on the tokens between them."""
    kept = []
    is_bold = False
    for token in tokens:
        if token.text in (BOLD_OPENS, BOLD_CLOSES):
            is_bold = token.text == BOLD_OPENS
        else:
            kept.append(replace(token, is_bold=True) if is_bold else token)
    return kept
