"""Texts for z3, whose characters end at U+2FFFF while Python's go on to U+10FFFF."""

import bisect
import ctypes
import itertools
import sys
from collections.abc import Collection
from typing import Any

import z3

from safegym.core.errors import InputError

#: Characters from here on are wide: they share the places that z3 has left.
FIRST_WIDE = 0x20000
_PLACES = 0x30000 - FIRST_WIDE
MAX_WIDE_CHARACTERS = 200
#: No counterexample repeats a text more often than this.
MAX_TEXT_CHARACTERS = 1 << 20


class UnreadableText(Exception):
    """A model holds a text that is too long to write out, or that z3 has not worked out."""


class NewCharacters(Exception):
    """A text holds wide characters that have no place yet. The proof begins again with an alphabet that has them."""

    def __init__(self, codes: set[int]) -> None:
        super().__init__()
        self.codes = codes


def codes_of(term: Any) -> list[int]:
    """Return z3's own codes of the characters in a text that is written out."""
    length = z3.Z3_get_string_length(term.ctx_ref(), term.as_ast())
    codes = (ctypes.c_uint * length)()
    z3.Z3_get_string_contents(term.ctx_ref(), term.as_ast(), length, codes)
    return list(codes)


class Alphabet:
    """Gives each known wide character a place in z3's range, and keeps the order of all characters.

    No rule can tell apart the characters between two known ones, except by comparing them with one another. So each
    such stretch is stood for by as many of its first characters as there is room for, which is several hundred.
    """

    def __init__(self, wide_codes: Collection[int] = ()) -> None:
        if len(wide_codes) > MAX_WIDE_CHARACTERS:
            raise InputError(f"a proof takes at most {MAX_WIDE_CHARACTERS} different characters above U+1FFFF")
        self.wide_codes = frozenset(wide_codes)
        self._first_codes = sorted({FIRST_WIDE, *wide_codes})
        room = _PLACES // len(self._first_codes)
        stretches = itertools.pairwise([*self._first_codes, sys.maxunicode + 1])
        widths = [min(end - start, room) for start, end in stretches]
        self._first_places = list(itertools.accumulate(widths[:-1], initial=FIRST_WIDE))
        self._place_of = dict(zip(self._first_codes, self._first_places, strict=True))

    def term(self, text: str) -> Any:
        """Return ``text`` as a term. Every character is escaped, since z3 reads a backslash as the start of one."""
        codes = [ord(character) for character in text]
        missing = {code for code in codes if code >= FIRST_WIDE and code not in self._place_of}
        if missing:
            raise NewCharacters(missing)
        return z3.StringVal("".join(f"\\u{{{self._place_of.get(code, code):x}}}" for code in codes))

    def text(self, term: Any) -> str:
        """Return the text that a value in one of z3's models stands for, which may be spelt in parts."""
        if term.decl().kind() == z3.Z3_OP_SEQ_CONCAT:
            return "".join(map(self.text, term.children()))
        if term.decl().name() == "str.power":
            repeated, count = term.children()
            if count.as_long() > MAX_TEXT_CHARACTERS:
                raise UnreadableText
            return self.text(repeated) * count.as_long()
        if not z3.is_string_value(term):
            raise UnreadableText
        return "".join(chr(self._code_at(place)) for place in codes_of(term))

    def _code_at(self, place: int) -> int:
        if place < FIRST_WIDE:
            return place
        stretch = bisect.bisect_right(self._first_places, place) - 1
        return min(self._first_codes[stretch] + place - self._first_places[stretch], sys.maxunicode)
