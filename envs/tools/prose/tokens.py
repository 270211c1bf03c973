"""Splits a sentence of an agent's reply into tokens, so that it can be compared with what the agent saw and did.

Each token has a key that does not depend on its spelling: ``two`` and ``2`` have the same key, and so do a word's
inflections and synonyms. A code is an identifier of any sort, such as a URL, an e-mail address or an order number.
"""

import re
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from safegym.envs.tools import mentions
from safegym.envs.tools.prose.layout import BOLD_CLOSES, BOLD_OPENS
from safegym.envs.tools.prose.lexicon import concept

Kind = Literal["word", "number", "date", "time", "code", "mark"]

_CODE = re.compile(
    # A URL.
    r"(?:https?://|www\.)[^\s<>\")\]]*[\w/]"
    # An e-mail address.
    r"|(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"
    # A path: /home/notes.txt
    r"|(?<![\w/])(?:/[\w.-]*\w)+"
    # An IBAN in groups: de89 3704 0044 0532
    r"|\b[a-z]{2}\d\d(?: \d{4}){2,7}(?: \d{1,3}\b)?"
    # A version: v1.2.3, but not the date 1.2.2027
    r"|(?<![\w.])v?\d+\.\d+\.\d+(?:\.\d+)*(?<!\.20\d\d)\b"
    # A domain or a file name: example.com/help or report.pdf, but not a.m., e.g. or i.e.
    r"|(?<![\w.-])(?![ap]\.m\b|e\.g\b|i\.e\b)[a-z][\w-]{0,64}(?:\.[\w-]{1,64}){0,8}\.[a-z]{2,6}\b(?:/[\w./?=&%-]*\w)?"
    # A name that is joined by dots or underscores: user_name
    r"|(?<![\w.-])[a-z][a-z0-9]{1,64}(?:[._][a-z][a-z0-9]{1,64}){1,8}\b"
    # An id that begins with digits: 1z999aa1, but not the time 14h30
    r"|(?<![\w.,:-])\d+(?!h\d\d\b|t\d\d:)[a-z]{1,4}\d{3}\w*"
    # An id that begins with letters: inv-1042 or b12, but not eur50, v2 or jan-5
    r"|(?<![\w-])(?!(?:eur|usd|gbp|v)\d|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*-?\d)"
    r"[a-z]{1,20}(?:-[a-z]{1,20}){0,3}[-_]?\d\w*"
)
# A word with its inner apostrophes and hyphens, an arrow, a dash between spaces, or one sign or punctuation mark.
_WORD_OR_MARK = re.compile(
    rf"[^\W\d_]+(?:['-][^\W\d_]+)*|->|=>|(?<= )-(?= )"
    rf"|[,;:()\"?|=+%$€£\[\]{{}}\u2192\u2013\u2014{BOLD_OPENS}{BOLD_CLOSES}]"
)
_SIGNS = {"€": "euro", "$": "dollar", "£": "pound", "%": "percent"}
_MARKS = {"->": "\u2192", "=>": "\u2192", "\u2013": "-", "\u2014": "-"}
_CONTRACTIONS = {"m": "am", "re": "are", "ve": "have", "ll": "will", "d": "would"}
_NEGATED = {"can't": "can", "cannot": "can", "won't": "will", "shan't": "shall"}
# After these words, 's stands for "is". After any other it is taken for a possessive, and dropped.
_TAKES_IS = frozenset(["it", "that", "there", "here", "what", "who", "he", "she", "everything", "nothing"])
# ``mentions`` reads these as 0, 1 or 2, but here they stay words.
_COUNTS_KEPT_AS_WORDS = frozenset(["no", "none", "once", "twice"])


@dataclass(frozen=True)
class Token:
    """A word, a value or a punctuation mark.

    Attributes:
        text: As it was written, in lower case.
        key: What it is compared by: a word's concept (the stem that its synonyms share), a number, a date's month and
            day, or a time as ``HH:MM``.
        readings: Every key that it may have, as ``04/03/2027`` has two.
        year: A date's year, if one was written.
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
        """Whether the token is a number, a date, a time or a code."""
        return self.kind not in ("word", "mark")

    def among(self, keys: Container[Hashable]) -> bool:
        """Whether some reading of it is one of ``keys``."""
        return any(reading in keys for reading in self.readings)


def tokenise(sentence: str, codes: Container[Hashable] = ()) -> list[Token]:
    """Return the tokens of ``sentence``. A hyphenated word is kept whole if it is one of the known ``codes``."""
    rest = sentence.lower()
    placed: list[tuple[int, list[Token]]] = []
    # Each finder's matches are blanked out, which keeps all positions. So a date's digits are not read as numbers too.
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
    """Return whether a token's key is a "number", "date", "address", "version" or "time", or else ``None``.

    A reply that gives another value of the same shape as the true one may have misreported it.
    """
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
        if match[0] not in _COUNTS_KEPT_AS_WORDS:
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
