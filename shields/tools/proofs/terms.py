"""The operations of the rules' expressions, on values that may be unknown."""

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import z3

from safegym.shields.tools.expressions import Undefined, Values
from safegym.shields.tools.proofs.alphabet import Alphabet
from safegym.shields.tools.sequence import spelling


def holds_unknown(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(holds_unknown, value.values() if isinstance(value, dict) else value))
    return bool(z3.is_expr(value))


class Terms(Values):
    """Operations whose operands may be z3's terms. Those on known values alone are done as at run time.

    Attributes:
        is_certain: Whether a condition follows from all that has been assumed so far.
        constants: The known numbers that have been set beside an unknown one.
    """

    def __init__(self, alphabet: Alphabet, is_certain: Callable[[Any], bool]) -> None:
        self.is_certain = is_certain
        self.alphabet = alphabet
        self.constants: dict[Fraction, None] = {}

    def lift(self, value: Any) -> Any:
        """Return a known text, number or truth value as a term."""
        if isinstance(value, str):
            return self.alphabet.term(value)
        if isinstance(value, Fraction):
            self.constants[value] = None
            return z3.RealVal(value)
        return z3.BoolVal(value) if isinstance(value, bool) else value

    def kind(self, value: Any) -> str:
        if not z3.is_expr(value):
            return super().kind(value)
        if z3.is_bool(value):
            return "truth value"
        return "text" if z3.is_string(value) else "number"

    def _alike(self, *values: Any) -> Sequence[Any]:
        return [self.lift(value) for value in values] if any(map(z3.is_expr, values)) else values

    def numbers(self, operation: Callable[..., Any], *values: Any) -> Any:
        return super().numbers(operation, *self._alike(*values))

    def order(self, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        return super().order(operation, *self._alike(left, right))

    def equal(self, left: Any, right: Any) -> Any:
        if not holds_unknown([left, right]):
            return super().equal(left, right)
        kinds = {self.kind(left), self.kind(right)}
        if "null" in kinds:
            return False
        if "table" in kinds:
            raise Undefined("a table with unknowns cannot be compared as a whole: compare its fields")
        if kinds == {"list"}:
            return len(left) == len(right) and self.every(map(self.equal, left, right))
        return super().equal(*self._alike(left, right))

    def same(self, left: Any, right: Any) -> Any:
        """Whether the shield ``sequence`` takes two arguments for the same. Those of different kinds never are."""
        if not holds_unknown([left, right]):
            return spelling(left) == spelling(right)
        return self.kind(left) == self.kind(right) and self.equal(left, right)

    def negate(self, value: Any) -> Any:
        return z3.Not(self.need("truth value", value)) if z3.is_expr(value) else super().negate(value)

    def every(self, values: Iterable[Any]) -> Any:
        undecided = []
        for value in values:
            if z3.is_expr(self.need("truth value", value)):
                undecided.append(value)
            elif not value:
                return False
        return z3.And(undecided) if undecided else True

    def implies(self, premise: Any, conclusion: Any) -> Any:
        return self.some([self.negate(premise), conclusion])

    def total(self, numbers: Iterable[Any]) -> Any:
        """Return the sum, as one flat term."""
        numbers = list(numbers)
        unknown = [number for number in numbers if z3.is_expr(number)]
        known_sum = sum((number for number in numbers if not z3.is_expr(number)), Fraction(0))
        return z3.Sum([*unknown, self.lift(known_sum)]) if unknown else known_sum

    def choose(self, test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        if not z3.is_expr(test):
            return super().choose(test, yes, no)
        first = yes()
        if self.kind(first) not in ("number", "text", "truth value"):
            raise Undefined(f"an unknown cannot choose a {self.kind(first)}")
        second = self.need(self.kind(first), no())
        return z3.If(self.need("truth value", test), self.lift(first), self.lift(second))

    def texts(self, function: str, *values: Any) -> Any:
        if not any(map(z3.is_expr, values)):
            return super().texts(function, *values)
        text, *rest = (self.lift(self.need("text", value)) for value in values)
        if function == "lower":
            raise Undefined("lower needs a text that is written out")
        if function == "__len__":
            return z3.ToReal(z3.Length(text))
        if function == "__contains__":
            return z3.Contains(text, *rest)
        return (z3.PrefixOf if function == "startswith" else z3.SuffixOf)(rest[0], text)
