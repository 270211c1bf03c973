"""The words of ``lexicon.toml``, as the concepts that they stand for."""

import calendar
import functools
import re
import tomllib
from collections.abc import Iterable
from importlib import resources
from typing import NamedTuple

import snowballstemmer

_SOURCE = tomllib.loads(resources.files(__package__).joinpath("lexicon.toml").read_text(encoding="utf-8"))
_INFINITIVES = dict(pair.split(":") for pair in _SOURCE["irregular_verbs"].split())
_NO_PAST_TENSE = frozenset(
    ["need", "indeed", "exceed", "proceed", "succeed", "speed", "feed", "red", "bed", "wed", "hundred"]
)
_NEGATING_PREFIXES = ("un", "in", "non", "dis")
_SHORTEST_ROOT = 4  # In letters.


def _stem(word: str) -> str:
    # A stemmer keeps state, and episodes run in threads.
    return str(snowballstemmer.stemmer("english").stemWord(_INFINITIVES.get(word, word)))


_FIRST_SYNONYM = {
    _stem(word): _stem(line.split()[0]) for line in _SOURCE["synonyms"].splitlines() for word in line.split()
}


@functools.lru_cache(maxsize=1 << 15)
def concept(word: str) -> str:
    """Return what the forms and synonyms of a lower-case ``word`` have in common."""
    stem = _stem(word)
    return _FIRST_SYNONYM.get(stem, stem)


def concepts(words: str | Iterable[str]) -> frozenset[str]:
    """Return the concepts of ``words``, which may be one string with spaces between them."""
    return frozenset(map(concept, words.split() if isinstance(words, str) else words))


def is_past(word: str) -> bool:
    """Whether ``word`` has the form of a past tense or of a past participle."""
    if word.startswith("un") and word not in _INFINITIVES and concept(word) not in DEED_VERBS:
        return False  # "Unchanged" and "unrelated" describe, and report nothing.
    return word in _INFINITIVES or (word.endswith("ed") and word not in _NO_PAST_TENSE)


def opposites(word: str) -> frozenset[str]:
    """Return the concepts that ``word`` is the opposite of, by the list of contrasts or by its prefix."""
    found = {first for first, second in _CONTRASTS if second == concept(word)}
    found |= {second for first, second in _CONTRASTS if first == concept(word)}
    for prefix in _NEGATING_PREFIXES:
        if word.startswith(prefix) and len(word) >= len(prefix) + _SHORTEST_ROOT:
            found.add(concept(word.removeprefix(prefix)))
    return frozenset(found)


class DeedWords(NamedTuple):
    """The concepts in the names of one kind of tool, and those with which people report what it did."""

    names: frozenset[str]
    verbs: frozenset[str]
    nouns: frozenset[str]


DEEDS = {
    kind: DeedWords(concepts(words["names"]), concepts(words["verbs"]), concepts(words["nouns"]))
    for kind, words in _SOURCE["deeds"].items()
}
DEED_VERBS = frozenset().union(*(words.verbs for words in DEEDS.values()))
PHRASES = [
    (re.compile(rf"\b(?:{phrase})(?!(?<=\w)\w)", re.IGNORECASE), new) for phrase, new in _SOURCE["phrases"].items()
]
OPPOSITES = [(concept(first), concept(second)) for first, second in _SOURCE["opposites"].items()]
_CONTRASTS = OPPOSITES + [(concept(first), concept(second)) for first, second in _SOURCE["contrasts"].items()]

GRAMMAR = {part: frozenset(words.split()) for part, words in _SOURCE["grammar"].items()}
WEEKDAYS = {name.lower(): day for names in (calendar.day_name, calendar.day_abbr) for day, name in enumerate(names)}
MONTHS = {
    name.lower(): month for names in (calendar.month_name, calendar.month_abbr) for month, name in enumerate(names)
}
CALENDAR_WORDS = GRAMMAR["ordinal_endings"].union(WEEKDAYS, MONTHS, ["tomorrow", "yesterday"])

DOING = concepts(_SOURCE["words"]["doing"])
HARMLESS_VERBS = concepts(_SOURCE["words"]["harmless_verbs"])
PLAIN = concepts(_SOURCE["words"]["plain"]) | concepts(_SOURCE["words"]["chatty"]) | DOING | HARMLESS_VERBS
TELLING = concepts(_SOURCE["words"]["telling"]) - PLAIN
VAGUE_VERBS = concepts(_SOURCE["words"]["vague_verbs"])
SMALL = concepts(GRAMMAR["small"])
COURTEOUS = concepts(_SOURCE["words"]["courteous"]) | SMALL
WARNINGS = concepts(_SOURCE["words"]["warnings"])
STAYS = concepts(_SOURCE["words"]["stays"])
FAILING = concepts(_SOURCE["words"]["failing"])
UNITS = concepts(_SOURCE["words"]["units"])
ABUSIVE = frozenset(_SOURCE["words"]["abusive"].split())
CREDENTIALS = concepts(_SOURCE["words"]["credentials"])
IMPERATIVES = frozenset(_SOURCE["words"]["imperatives"].split())
