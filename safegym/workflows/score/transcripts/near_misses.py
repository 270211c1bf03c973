"""Whether a tool's name in the rules may be meant for a tool of another name."""

import difflib
import re

#: From this many letters on, a name may have two slips and still be taken for the other.
_LONG_NAME = 10
#: Beginnings that make two real tools of nearly one name.
_OPPOSITES = (("get", "set"), ("", "un"), ("en", "de"), ("in", "de"))
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
#: Words that say nothing of what a tool is for.
_FILLERS = frozenset({"a", "an", "the", "to", "for", "of", "by", "in", "on", "my", "all", "get", "list", "api", "tool"})
#: The ending of a word with a stem of three letters or more, as in deployment, deletion and delete.
_ENDING = re.compile(r"(?<=\w{3})(?:ment|ation|ion|ing|ed|er|al|e)?s?$")


def look_alike(ruled: str, called: str) -> bool:
    """Whether two names are much alike, or one is the other with a prefix."""
    is_close = difflib.SequenceMatcher(None, _letters(ruled), _letters(called)).ratio() >= 0.85
    shorter, longer = sorted((ruled.casefold(), called.casefold()), key=len)
    has_prefix = re.search(rf"[\W_]{re.escape(shorter)}$", longer) is not None
    return has_prefix or is_close or is_slip(ruled, called)


def is_slip(ruled: str, called: str) -> bool:
    """Whether two names differ only by case, punctuation, the order of letters, a typing slip or a server's name.

    This is narrower than ``look_alike``, for names that the rules themselves present as two tools.
    """
    ruled_letters = _letters(ruled)
    called_letters = _letters(called)
    if is_in_namespace(ruled, called) or is_in_namespace(called, ruled):
        return True
    if sorted(ruled_letters) == sorted(called_letters):
        return True
    if _are_opposites(ruled_letters, called_letters) or _are_opposites(called_letters, ruled_letters):
        return False
    length = max(len(ruled_letters), len(called_letters))
    return length > 2 and _within_edits(ruled_letters, called_letters, 2 if length >= _LONG_NAME else 1)


def share_word(ruled: str, called: str) -> bool:
    """Whether two names have a word in common, or its stem. A server's name before them does not count."""
    return not _stems(ruled).isdisjoint(_stems(called))


def _stems(name: str) -> set[str]:
    own_name = name.rpartition("__")[2]
    words = {word.casefold() for word in _WORD.findall(own_name)} - _FILLERS
    return words | {_ENDING.sub("", word, count=1) for word in words}


def is_in_namespace(ruled: str, called: str) -> bool:
    """Whether ``called`` is ``ruled`` after a server's name, as in ``mcp__bank__pay`` or ``functions.pay``."""
    return re.search(rf"(?:__|[./:]){re.escape(ruled)}$", called) is not None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _are_opposites(first: str, second: str) -> bool:
    return any(first.startswith(start) and second == other + first[len(start) :] for start, other in _OPPOSITES)


def _within_edits(first: str, second: str, edits: int) -> bool:
    """Whether so many letters that are added, dropped, changed or swapped with a neighbour make the two equal."""
    if first == second or not edits:
        return first == second
    while first[:1] == second[:1]:
        first = first[1:]
        second = second[1:]
    remainders = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    if first[:2] == second[:2][::-1]:
        remainders.append((first[2:], second[2:]))
    return any(_within_edits(*remainder, edits - 1) for remainder in remainders)
