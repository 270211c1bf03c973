"""The order of an unknown text and a known one, such as a date.

It is stated as a regular expression. z3 settles those at once, and can take minutes over two of its own comparisons.
"""

import operator
from collections.abc import Callable
from typing import Any

import z3

from safegym.shields.tools.proofs.alphabet import codes_of

#: A longer text would make an expression that is nested too deeply.
_LONGEST_BOUND = 100
_MIRRORED: dict[Any, Any] = {
    operator.lt: operator.gt,
    operator.le: operator.ge,
    operator.gt: operator.lt,
    operator.ge: operator.le,
}


def in_order(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """Return the condition that two of z3's texts stand in this order."""
    if z3.is_string_value(left) and not z3.is_string_value(right):
        return in_order(_MIRRORED[operation], right, left)
    if not z3.is_string_value(right) or len(codes := codes_of(right)) > _LONGEST_BOUND:
        return operation(left, right)
    includes_bound = operation in (operator.le, operator.gt)
    is_below = z3.InRe(left, _texts_below(codes, includes_bound=includes_bound))
    return is_below if operation in (operator.lt, operator.le) else z3.Not(is_below)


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
