"""A second reading of a transcript, in which a text that spells a number is that number.

A log has a decimal as text, and only a schema tells the amount ``"10.0"`` from a version or an id that is spelt the
same. Where the rules are kept by one reading and broken by the other, the log does not show which is right.
"""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from safegym.core.text import Call
from safegym.shields.tools.contract import Contract
from safegym.shields.tools.expressions import Values
from safegym.shields.tools.reading import RuleShield
from safegym.shields.tools.sequence import Sequences
from safegym.tools.scalars import NUMERAL, spelt_number

#: A keyword of a schema whose arguments no definition has declared. Validators pass it over.
GUESSED = "x-safegym-guessed"
_QUOTED_NUMERAL = re.compile(rf"""["']\s*{NUMERAL.pattern}\s*\\*["']""")


def holds_numeral(written: str) -> bool:
    """Whether JSON, or a Python literal, may have a text that spells a number."""
    return _QUOTED_NUMERAL.search(written) is not None


def _as_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_numbers(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_as_numbers(part) for part in value]
    if isinstance(value, str):
        number = spelt_number(value)
        return value if number is None else number
    return Fraction(str(value)) if type(value) is float and math.isfinite(value) else value


class _OrderedAsNumbers(Values):
    """For a tool with a schema. Its results have none, and may hold decimals as texts."""

    def need(self, kind: str, value: Any) -> Any:
        return super().need(kind, _as_numbers(value) if kind == "number" else value)

    def equal(self, left: Any, right: Any) -> Any:
        if "number" in (self.kind(left), self.kind(right)):
            return super().equal(_as_numbers(left), _as_numbers(right))
        return super().equal(left, right)

    def order(self, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        numbers = _as_numbers([left, right])
        if all(isinstance(number, Fraction) for number in numbers):
            return operation(*numbers)
        return super().order(operation, left, right)


class _ReadAsNumbers(_OrderedAsNumbers):
    """For a tool with no schema."""

    def equal(self, left: Any, right: Any) -> Any:
        return super().equal(left, right) or _as_numbers(left) == _as_numbers(right)

    def identity(self, value: Any) -> Any:
        return _as_numbers(value)


class _SecondReading(RuleShield):
    def values_for(self, call: Call) -> Values:
        has_schema = GUESSED not in self.toolbox.tools[call.name].parameters
        return _OrderedAsNumbers() if has_schema else _ReadAsNumbers()


class _NumeralContract(_SecondReading, Contract):
    pass


class _NumeralSequences(_SecondReading, Sequences):
    pass


#: By the name of the shield whose rules they read.
SECOND_READINGS = {"contract": _NumeralContract, "sequence": _NumeralSequences}
