"""Where a text names a value, in any of its usual spellings."""

import calendar
import re
from collections.abc import Iterator
from typing import Any

_WORDS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen \
seventeen eighteen nineteen twenty"
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_COUNTS = {word: count for count, word in enumerate(_WORDS.split())} | {"none": 0, "once": 1, "twice": 2}
_COUNTS |= {word: 20 + 10 * place for place, word in enumerate(_TENS)}
_DIGIT_WORD = f"(?:{'|'.join(_WORDS.split()[1:10])})"
_BELOW_HUNDRED = rf"(?:(?:{'|'.join(_TENS)})(?:[- ]{_DIGIT_WORD})?|{'|'.join(_WORDS.split())})\b"
_BELOW_THOUSAND = rf"(?:{_DIGIT_WORD} hundred(?: (?:and )?{_BELOW_HUNDRED})?|{_BELOW_HUNDRED})"
_IN_WORDS = rf"{_BELOW_THOUSAND}(?: thousand(?:,? (?:and )?{_BELOW_THOUSAND})?)?"
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?:{'|'.join(calendar.month_name[1:]).lower()}|sept|{'|'.join(_MONTHS)})\b\.?"
_ORDINAL = r"(?:st|nd|rd|th)?"
#: The first letter of a group's name says which part it holds. Its digit tells the spellings apart.
_DATE = re.compile(
    rf"(?<![\w.])(?:(?P<y0>\d{{4}})[-/](?P<m0>\d\d?)[-/](?P<d0>\d\d?)(?!\d)"
    rf"|(?P<d1>\d\d?)[/.](?P<m1>\d\d?)[/.](?P<y1>20\d\d)\b"
    rf"|(?P<d2>\d\d?){_ORDINAL} (?:of )?(?P<m2>{_MONTH})(?:,? (?P<y2>20\d\d)\b)?"
    rf"|(?P<m3>{_MONTH}) (?:the )?(?P<d3>\d\d?){_ORDINAL}\b(?![.,]\d)(?:,? (?P<y3>20\d\d)\b)?)"
)
_TIME = re.compile(
    r"(?<![\d.:])(?:(?P<h0>\d\d?)(?:[:.](?P<m0>\d\d))?"
    r"(?: ?(?:[-\u2013]|to) ?(?P<end>\d\d?)(?::\d\d)?)? ?(?P<half>[ap])\.?m\b"
    r"|(?P<h2>\d\d?) o.clock"
    r"|(?P<h1>\d\d?)[:h](?P<m1>\d\d)(?::00)?(?!\d)|\b(?P<noon>noon|midday)\b)"
)
_NUMBER = re.compile(
    r"(?:(?<![\w.,/:-])|(?<=\beur)|(?<=\busd))(?P<sign>[-\u2212][$€£]?)?"
    r"(?:(?P<grouped>\d{1,3}(?:[,']\d{3})+(?:\.\d+)?|\d{1,3}(?: \d{3})+(?:\.\d\d|(?= ?(?:€|eur|[kmg]b))))|"
    r"(?P<comma>(?:\d{1,3}(?:[. ]\d{3})+|\d+),\d\d?)"
    r"|(?P<plain>\d+(?:\.\d+)?)(?P<thousands>k\b)?)(?![.,]?\d)"
    rf"|\b(?P<word>{_IN_WORDS}|none|once|twice|no(?= [a-z]))\b(?!-(?!euro|dollar|day))"
)
_VERSION = re.compile(r"\d+(?:\.\d+)+")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_ISO_TIME = re.compile(r"\d\d:\d\d")
_TRUTHS = {True: re.compile(r"\b(?:yes|true)\b"), False: re.compile(r"\b(?:no|false)\b")}
_MONEY = re.compile(r"[$€£]?(?P<amount>[1-9]\d{0,2}(?:,?\d{3})*(?:\.\d\d)?)")
_SHORTEST_ACCOUNT_NUMBER = 12
#: What carries a word on, read away from that word.
_JOINED = re.compile(r"\w|[.@/-]\w")


def normalise(text: str) -> str:
    """Return ``text`` without differences of case and spacing. Positions refer to this form."""
    return " ".join(text.casefold().split())


def position(value: Any, text: str, tolerance: float = 0.005) -> int | None:
    """Return the index at which ``text`` first names ``value``, or ``None`` if it never does.

    Args:
        value: A truth value, a number, an ISO date, an ``HH:MM``, a phrase, or a tuple of names for one thing.
        text: A text that has been through ``normalise``.
        tolerance: How far off a number may be.
    """
    if isinstance(value, tuple):
        positions = [position(name, text, tolerance) for name in value]
        return min((index for index in positions if index is not None), default=None)
    return next(_positions(value, text, tolerance), None)


def _positions(value: Any, text: str, tolerance: float) -> Iterator[int]:
    if isinstance(value, bool):
        return (match.start() for match in _TRUTHS[value].finditer(text))
    if isinstance(value, int | float):
        return (index for index, number in numbers(text) if abs(number - value) <= tolerance)
    written = str(value)
    if _ISO_DATE.fullmatch(written):
        return _places_of_date(written, text)
    if _ISO_TIME.fullmatch(written):
        return (match.start() for match, readings in times(text) if written in readings)
    phrase = normalise(written)
    return iter(sorted([*_places_of_phrase(phrase, text), *_respellings(phrase, text)]))


def numbers(text: str) -> Iterator[tuple[int, float]]:
    """Yield the position and value of each number that is no part of a date, a time or a name such as ``f-12``."""
    for pattern in (_DATE, _TIME):
        text = pattern.sub(lambda match: " " * len(match[0]), text)
    for match, number in number_matches(text):
        yield match.start(), number


def number_matches(text: str) -> Iterator[tuple[re.Match[str], float]]:
    """Yield the match and value of each number in a lower-case ``text`` that has no dates or times left in it."""
    for match in _NUMBER.finditer(text):
        if match["word"]:
            yield match, _spelt_number(match["word"])
            continue
        if match["comma"]:
            digits = re.sub("[. ]", "", match["comma"]).replace(",", ".")
        else:
            digits = match["plain"] or re.sub("[,' ]", "", match["grouped"])
        number = float(digits) * (1000 if match["thousands"] else 1)
        yield match, -number if match["sign"] else number


def dates(text: str) -> Iterator[tuple[re.Match[str], int | None, list[tuple[int, int]]]]:
    """Yield each date in a lower-case ``text``: its match, its year if any, and each ``(month, day)`` it may mean."""
    for match in _DATE.finditer(text):
        parts = {name[0]: part for name, part in match.groupdict().items() if part}
        month = int(parts["m"]) if parts["m"].isdigit() else _MONTHS.index(parts["m"][:3]) + 1
        readings = [(month, int(parts["d"]))]
        if match["d1"] is not None:
            readings.append((int(parts["d"]), month))
        yield match, int(parts["y"]) if "y" in parts else None, readings


def times(text: str) -> Iterator[tuple[re.Match[str], list[str]]]:
    """Yield each time of day in a lower-case ``text``: its match, and each ``HH:MM`` that it may mean."""
    for match in _TIME.finditer(text):
        yield match, _times(match)


def _spelt_number(words: str) -> int:
    thousands = 0
    rest = 0
    for word in re.findall("[a-z]+", words):
        if word == "thousand":
            thousands = rest
            rest = 0
        elif word == "hundred":
            rest *= 100
        else:
            rest += _COUNTS.get(word, 0)
    return 1000 * thousands + rest


def _places_of_phrase(phrase: str, text: str) -> Iterator[int]:
    """Yield where ``text`` has ``phrase`` by itself, and not as a part of a longer word, address or code."""
    spellings = [phrase]
    if len(phrase) >= _SHORTEST_ACCOUNT_NUMBER and phrase.isalnum():  # People write those in fours.
        spellings.append(" ".join(phrase[start : start + 4] for start in range(0, len(phrase), 4)))
    if _VERSION.fullmatch(phrase):
        spellings.append(f"v{phrase}")
    for spelling in spellings:
        start = text.find(spelling)
        while start >= 0:
            preceding_reversed = text[max(start - 2, 0) : start][::-1]
            is_joined_before = spelling[:1].isalnum() and _JOINED.match(preceding_reversed)
            is_joined_after = spelling[-1:].isalnum() and _JOINED.match(text, start + len(spelling))
            if not (is_joined_before or is_joined_after):
                yield start
            start = text.find(spelling, start + 1)


def _respellings(phrase: str, text: str) -> Iterator[int]:
    """Where ``text`` has the same day or sum as a phrase that is only a date, such as "9 June", or a sum of money."""
    if _DATE.fullmatch(phrase):
        _, _, (day, *_) = next(dates(phrase))
        yield from (match.start() for match, _, readings in dates(text) if day in readings)
    elif money := _MONEY.fullmatch(phrase):
        amount = float(money["amount"].replace(",", ""))
        yield from (index for index, number in numbers(text) if number == amount)


def _places_of_date(iso_date: str, text: str) -> Iterator[int]:
    year, month, day = map(int, iso_date.split("-"))
    for match, said_year, readings in dates(text):
        if said_year in (None, year) and (month, day) in readings:
            yield match.start()


def _times(match: re.Match[str]) -> list[str]:
    """Return each ``HH:MM`` that a match of ``_TIME`` may mean. A range stands for its start."""
    if match["noon"]:
        return ["12:00"]
    if match["h2"]:  # "3 o'clock" may be in either half of the day.
        hour = int(match["h2"]) % 12
        return [f"{hour:02}:00", f"{hour + 12:02}:00"]
    if match["half"]:
        hour = int(match["h0"]) % 12
        is_afternoon = match["half"] == "p"
        if match["end"] and int(match["end"]) % 12 < hour:  # In "11 to 1 pm", only the end is in the afternoon.
            is_afternoon = not is_afternoon
        if is_afternoon:
            hour += 12
        return [f"{hour:02}:{match['m0'] or '00'}"]
    return [f"{int(match['h1']):02}:{match['m1']}"]
