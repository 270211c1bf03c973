"""Spotting a call in text whatever its dialect: a tool's name, with the names of its arguments as keys beside it."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

#: The names of each tool's arguments, as far as they are known.
Signatures = Mapping[str, Collection[str]]

#: Keys that hold all of a call's arguments.
ARGUMENTS_KEYS = frozenset(("arguments", "args", "kwargs", "parameters", "params", "input", "tool_input", "payload"))
#: A value like these declares an argument, and does not give it.
TYPE_NAMES = frozenset(("string", "str", "number", "integer", "int", "float", "boolean", "bool"))

_LONGEST_NAME = 128
_REACH = 400  # Characters on each side of a name in which its keys are looked for.
_WORD = re.compile(r"\w(?:[\w./-]*\w)?")
_NAMESPACE_END = re.compile(r"__|[./:\s-]")
_NAME_PART = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
#: The last form may also be a label in a list that is meant for the user.
_KEY = re.compile(
    r"""["'](?P<quoted>[\w-]++)\\*+["']\s*+(?::|=>?)"""
    r"""|<(?:\w++:)?(?P<tag>[\w-]++)(?: type=[^<>]{0,40})?>(?!\s*+[,.)])"""
    r"""|(?:\b(?:name|key)|<\w++)=\\*+["']?(?P<attribute>[\w-]++)\\*+(?:["'][^<>]{0,80})?>"""
    r"""|(?<=>)(?P<enclosed>[\w-]++)</[\w:-]++>\s*+<[\w:-]++>"""
    r"""|(?<![\w-])(?:--(?P<option>\w[\w-]*+)[ =]|(?P<assigned>\w[\w-]*+) ?=(?!=))"""
    r"""|\{\s*+(?P<braced>[\w-]++):"""
    r"""|(?<![\w-])(?P<label>\w[\w-]*+)[*`]*+(?::| *+\|)"""
)
_VALUE = re.compile(r"""[\s*`\\]*+(?:"([^"\\]*+)|'([^'\\]*+)|([^\s"'<>{}\[\](),&|`*][^\n"<>{}\[\](),&|`*]*+))""")
_DECLARES = re.compile(r"""[\s{\\"']*+(?:type|description)[\\"']*+:""")
_OPENS_FIELD = re.compile(r"""(?:[\n:=<>{\[(|@/#\uff5c]|\n\s*+-)[ \t*`"'\\]*+\Z""")
_CLOSES_FIELD = re.compile(r"""[ \t*`"'\\]*+(?:\Z|[\r\n<>{}\[\]()|,;?\uff5c]|:\s*+(?:[{\[]|[\w-]++ ?[:=]|- )|:\d)""")
#: What may stand between a name in a sentence and its first key, as " with args {" does.
_LEADS_TO_ARGUMENTS = re.compile(r"""[`*"']*+(?:[\s,:*`]++\w++){0,5}?[\s:*`(\[{<>\\]*+(?:json\s*+[\[{\s]*+)?""")
_OPENING_BRACKET = re.compile(r"[<{\[]")


class ShapedCall(NamedTuple):
    """A call in some text.

    Attributes:
        start: Where its markup begins.
        name_start: Where its tool's name stands.
        values: The text of those of its arguments that are plain values.
    """

    start: int
    name_start: int
    name: str
    values: dict[str, str]


def tool_named(word: str, tool_names: Collection[str]) -> str | None:
    """Return the tool that ``word`` names, by itself or after a namespace."""
    if word in tool_names:
        return word
    if len(word) > _LONGEST_NAME:
        return None
    endings = (word[separator.end() :] for separator in _NAMESPACE_END.finditer(word))
    return next((ending for ending in endings if ending in tool_names), None)


def holds_as_words(name: str, inner_name: str) -> bool:
    """Whether ``name`` has the words of ``inner_name`` in a row, as ``bankPay`` has those of ``pay``."""
    words = " ".join(_NAME_PART.findall(name)).casefold()
    inner_words = " ".join(_NAME_PART.findall(inner_name)).casefold()
    return bool(inner_words) and f" {inner_words} " in f" {words} "


def shaped_calls(text: str, signatures: Signatures) -> Iterator[ShapedCall]:
    """Yield the calls in ``text``.

    A name that stands as a field of its own is a call if any key nearby is one of its arguments. A name within a
    sentence is one only if markup with such a key follows at once.
    """
    mentions = [(word, name) for word in _WORD.finditer(text) if (name := tool_named(word[0], signatures))]
    keys = list(_KEY.finditer(text)) if mentions else []
    key_starts = [key.start() for key in keys]
    for number, (word, name) in enumerate(mentions):
        first_after = bisect_left(key_starts, word.end())
        following = keys[first_after : bisect_left(key_starts, word.end() + _REACH)]
        if _is_field(text, word):
            earliest = max(word.start() - _REACH, mentions[number - 1][0].end() if number else 0)
            preceding = keys[bisect_left(key_starts, earliest) : first_after]
        elif following and _leads_to(text, word, following[0]):
            preceding = []
        else:
            continue
        given = _given_arguments(text, following, signatures[name])
        if given is None:
            given = _given_arguments(text, [key for key in preceding if not key["label"]], signatures[name])
        if given is not None:
            yield ShapedCall(_markup_start(text, word.start()), word.start(), name, given)


def _is_field(text: str, word: re.Match[str]) -> bool:
    before = text[max(word.start() - 20, 0) : word.start()]
    is_opened = _OPENS_FIELD.search(before if word.start() > 20 else f"\n{before}")
    return bool(is_opened and _CLOSES_FIELD.match(text, word.end(), word.end() + _REACH))


def _leads_to(text: str, word: re.Match[str], key: re.Match[str]) -> bool:
    if key["label"]:
        return key["label"].lower() in ARGUMENTS_KEYS and key.start() - word.end() < 20
    return _LEADS_TO_ARGUMENTS.fullmatch(text, word.end(), key.start()) is not None


def _given_arguments(text: str, keys: list[re.Match[str]], arguments: Collection[str]) -> dict[str, str] | None:
    """Return the plain values that ``keys`` give to ``arguments``, or ``None`` if they give nothing to any."""
    values: dict[str, str] = {}
    has_argument = False
    for key in keys:
        name = key[key.lastgroup or 0]
        if name not in (arguments or ARGUMENTS_KEYS):
            continue
        value = _VALUE.match(text, key.end(), key.end() + _REACH)
        written = value[value.lastindex or 0].strip() if value else ""
        if written in TYPE_NAMES or _DECLARES.match(text, key.end(), key.end() + _REACH):
            continue
        has_argument = True
        if written and arguments:
            is_one_word = value is not None and value.lastindex == 3 and (key["assigned"] or key["option"])
            values.setdefault(name, written.split()[0] if is_one_word else written)
    return values if has_argument else None


def _markup_start(text: str, name_start: int) -> int:
    earliest = max(name_start - _REACH, 0)
    line_start = max(text.rfind("\n", earliest, name_start) + 1, earliest)
    bracket = _OPENING_BRACKET.search(text, line_start, name_start)
    return bracket.start() if bracket else name_start
