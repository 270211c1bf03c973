"""Guesses at texts that a schema accepts, to steer the search for a counterexample.

Dialects of regular expressions differ, so no proof rests on these. The tool itself checks each text that they lead to.
"""

import functools
import re
import warnings
from collections.abc import Mapping
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import z3

from safegym.shields.tools.proofs.alphabet import FIRST_WIDE

_FORMAT_SAMPLES = {
    "date": "2024-01-01",
    "date-time": "2024-01-01T00:00:00Z",
    "time": "00:00:00",
    "duration": "P1D",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "email": "a@example.com",
    "uri": "https://example.com/",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
}
_DAY = "[12][0-9][0-9][0-9]-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]"
#: Rules put these formats in order, so one sample of each is too few.
_FORMAT_PATTERNS = {"date": f"^{_DAY}$", "date-time": f"^{_DAY}T{_CLOCK}Z$", "time": f"^{_CLOCK}$"}
_CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "WORD": r"\w", "NOT_WORD": r"\W", "SPACE": r"\s", "NOT_SPACE": r"\S"}
_PRINTABLE = range(0x20, 0x7F)
#: The first of these that a class holds stands for it in a sample. Ones make a real day and a real time.
_FAVOURITES = [ord(character) for character in "a1A"]
_LONGEST_SAMPLE = 1 << 15


def text_wishes(variable: Any, schema: Mapping[str, Any]) -> list[Any]:
    """Return conditions under which the text ``variable`` is likely to fit ``schema``, the likeliest first."""
    if isinstance(schema.get("pattern"), str):
        translations = _translations(schema["pattern"])
        return [] if translations is None else [variable == translations[0], z3.InRe(variable, translations[1])]
    sample = _FORMAT_SAMPLES.get(str(schema.get("format")))
    wishes = [] if sample is None else [variable == z3.StringVal(sample)]
    pattern = _FORMAT_PATTERNS.get(str(schema.get("format")))
    translations = _translations(pattern) if pattern else None
    if translations:
        wishes.append(z3.InRe(variable, translations[1]))
    return wishes


@functools.lru_cache(maxsize=256)
def _translations(pattern: str) -> tuple[Any, Any] | None:
    """Return a short text that matches ``pattern``, and a regular expression of z3's for many more."""
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            parts = list(_parser.parse(pattern))
        sample, expression = _of_sequence(parts)
    except (re.error, OverflowError, RecursionError):
        return None
    anything = z3.Star(_range(_PRINTABLE[0], _PRINTABLE[-1]))
    if parts and parts[0][0].name != "AT":
        expression = z3.Concat(anything, expression)
    if parts and parts[-1][0].name != "AT":
        expression = z3.Concat(expression, anything)
    return _literal(sample), expression


def _of_sequence(parts: Any) -> tuple[list[int], Any]:
    translated = [_of_part(operation.name, operand) for operation, operand in parts]
    sample = [code for codes, _ in translated for code in codes]
    return sample, functools.reduce(z3.Concat, (expression for _, expression in translated), z3.Re(""))


def _of_part(operation: str, operand: Any) -> tuple[list[int], Any]:
    if operation == "LITERAL":
        return _of_class([operand])
    if operation == "ANY":
        return _of_class(list(_PRINTABLE))
    if operation == "NOT_LITERAL":
        return _of_class([code for code in _PRINTABLE if code != operand])
    if operation == "IN":
        return _of_class(_members(operand))
    if operation == "SUBPATTERN":
        return _of_sequence(operand[-1])
    if operation == "BRANCH":
        branches = [_of_sequence(branch) for branch in operand[1]]
        return branches[0][0], z3.Union([expression for _, expression in branches])
    if operation in ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT") and operand[1] > 0:
        least, most, repeated = operand
        sample, expression = _of_sequence(repeated)
        if len(sample) * least > _LONGEST_SAMPLE:
            raise OverflowError
        if most != _parser.MAXREPEAT:
            return sample * least, z3.Loop(expression, least, most)
        return sample * least, z3.Loop(expression, least) if least else z3.Star(expression)
    return [], z3.Re("")  # Anchors, and what z3 has no word for.


def _members(items: Any) -> list[int]:
    """Return the printable ASCII characters in a class, and those that it names."""
    members = set()
    for operation, operand in items:
        if operation.name == "LITERAL":
            members.add(operand)
        elif operation.name == "RANGE":
            members |= {*operand, *(code for code in _PRINTABLE if operand[0] <= code <= operand[1])}
        elif operation.name == "CATEGORY":
            category = _CATEGORIES[operand.name.removeprefix("CATEGORY_")]
            members |= {code for code in _PRINTABLE if re.match(category, chr(code))}
    is_negated = items[0][0].name == "NEGATE"
    return sorted(set(_PRINTABLE) - members if is_negated else members)


def _of_class(codes: list[int]) -> tuple[list[int], Any]:
    members = {code for code in codes if code < FIRST_WIDE}
    if not members:
        return [], z3.Re("")
    firsts = sorted(code for code in members if code - 1 not in members)
    lasts = sorted(code for code in members if code + 1 not in members)
    sample = next((code for code in _FAVOURITES if code in members), firsts[0])
    return [sample], z3.Union([_range(first, last) for first, last in zip(firsts, lasts, strict=True)])


def _range(first: int, last: int) -> Any:
    return z3.Range(_literal([first]), _literal([last]))


def _literal(codes: list[int]) -> Any:
    return z3.StringVal("".join(f"\\u{{{code:x}}}" for code in codes))
