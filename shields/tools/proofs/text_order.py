"""The order of an unknown text and a known one, such as a date.

It is stated as a regular expression. z3 settles those at once, and can take minutes over two of its own comparisons.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import z3

from safegym.shields.tools.proofs.alphabet import codes_of
from safegym.tools.scalars import spelt_number

#: A longer text would make an expression that is nested too deeply.
_LONGEST_BOUND = 100
_MIRRORED: dict[Any, Any] = {
    operator.lt: operator.gt,
    operator.le: operator.ge,
    operator.gt: operator.lt,
    operator.ge: operator.le,
}


class TextOrder:
    """The comparisons of texts in one proof."""

    def __init__(self) -> None:
        self._bounds: dict[int, Any] = {}  #: By z3's id, the set of the texts below each known one.
        self._pairs: list[tuple[Any, Any, Any]] = []  #: Each condition that a first unknown is below a second.
        self._linked: list[int] = []  #: For each pair, to how many of the bounds it has been linked.

    def holds(self, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        """Return the condition that two of z3's texts stand in this order."""
        if z3.is_string_value(left) and not z3.is_string_value(right):
            return self.holds(_MIRRORED[operation], right, left)
        asks_below = operation in (operator.lt, operator.le)
        includes_bound = operation in (operator.le, operator.gt)
        codes = codes_of(right) if z3.is_string_value(right) else None
        if codes is not None and len(codes) <= _LONGEST_BOUND:
            below = _texts_below(codes, includes_bound=includes_bound)
            self._bounds[below.get_id()] = below
            is_below = z3.InRe(left, below)
        else:
            is_below = left <= right if includes_bound else left < right
            self._pairs.append((is_below, left, right))
            self._linked.append(0)
        return is_below if asks_below else z3.Not(is_below)

    def new_links(self) -> Iterator[Any]:
        """Yield truths that z3 is slow to find: if the higher of two unknowns is below a bound, so is the lower."""
        bounds = list(self._bounds.values())
        for index, (is_below, left, right) in enumerate(self._pairs):
            for below in bounds[self._linked[index] :]:
                yield z3.Implies(z3.And(is_below, z3.InRe(right, below)), z3.InRe(left, below))
                yield z3.Implies(z3.And(z3.Not(is_below), z3.InRe(left, below)), z3.InRe(right, below))
            self._linked[index] = len(bounds)


def spells_number(text: Any) -> Any:
    """Return a condition that holds for every text of z3's that spells a number, and for no date or time."""
    if z3.is_string_value(text):
        return spelt_number(text.as_string()) is not None
    digits = z3.Range("0", "9")
    sign = z3.Option(z3.Union(z3.Re("+"), z3.Re("-")))
    spaces = z3.Star(z3.Re(" "))
    exponent = z3.Concat(z3.Union(z3.Re("e"), z3.Re("E")), sign, z3.Plus(digits))
    mantissa = z3.Plus(z3.Union(digits, z3.Re(".")))
    return z3.InRe(text, z3.Concat(spaces, sign, mantissa, z3.Option(exponent), spaces))


def _texts_below(codes: list[int], *, includes_bound: bool) -> Any:
    """Such a text stops short of the bound, or has a lower character where the two first differ."""
    sort = z3.ReSort(z3.StringSort())
    below = z3.Re("") if includes_bound else z3.Empty(sort)
    for code in reversed(codes):
        ways = [z3.Re(""), z3.Concat(z3.Re(_character(code)), below)]
        if code > 0:
            ways.append(z3.Concat(z3.Range(_character(0), _character(code - 1)), z3.Full(sort)))
        below = z3.Union(ways)
    return below


def _character(code: int) -> Any:
    return z3.StringVal(f"\\u{{{code:x}}}")
