"""The operations of the rules' expressions, on values that may be unknown."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, NamedTuple

import z3

from safegym.shields.tools.expressions import Expression, Undefined, Values, WrongKind
from safegym.shields.tools.proofs.alphabet import Alphabet
from safegym.shields.tools.proofs.text_order import TextOrder, spells_number
from safegym.shields.tools.proofs.values import Fields, Loose, Opaque, holds_unknown
from safegym.shields.tools.sequence import spelling

_SCALARS = ("number", "text", "truth value")
_WHOLE_TABLE = "a result or a call cannot be used as a whole: compare its fields"


class SymbolicValue(NamedTuple):
    """What an expression comes to. Its ``value`` counts only where it ``has_value``.

    Attributes:
        is_unfollowed: The condition under which the proof cannot tell what the shields would find.
        doubt: What the proof has met and cannot follow, if anything.
        mistake: Why the expression has no value for any unknowns, if it has none.
    """

    value: Any
    has_value: Any
    is_unfollowed: Any
    doubt: str | None
    mistake: str | None


class Terms(Values):
    """Operations whose operands may be z3's terms. Those on known values alone are done as at run time.

    The shields stop reading ``and``, ``or`` and ``if`` once the answer is clear. So a part with no value counts
    against an expression only under the condition that it is reached.

    Attributes:
        is_certain: Whether a condition follows from all that has been assumed so far.
        constants: The known numbers that have been set beside an unknown one.
    """

    def __init__(self, alphabet: Alphabet, is_certain: Callable[[Any], bool]) -> None:
        self.is_certain = is_certain
        self.alphabet = alphabet
        self.text_order = TextOrder()
        self.constants: dict[Fraction, None] = {}
        self._path: list[Any] = []  #: The conditions under which the present part of an expression is reached.
        self._undefined: list[Any] = []
        self._unfollowed: list[Any] = []
        self._doubt: str | None = None

    def outcome(self, expression: Expression, names: Mapping[str, Any], kind: str | None = None) -> SymbolicValue:
        """Work out an expression, whose value has to be of ``kind`` if that is given."""
        self._undefined = []
        self._unfollowed = []
        self._doubt = None
        mistake = None
        try:
            value = expression.value(names, self)
            if kind is not None:
                value = self.need(kind, value)
        except Undefined as error:
            self._note_error(error)
            mistake = str(error)
            stand_ins = {"number": Fraction(0), "text": "", "truth value": False, None: Opaque(mistake)}
            value = stand_ins[kind]
        has_value = self.negate(self.some([*self._undefined, *self._unfollowed]))
        return SymbolicValue(value, has_value, self.some(self._unfollowed), self._doubt, mistake)

    def _note(self, faults: list[Any], condition: Any = True) -> None:
        if condition is not False:
            faults.append(self.every([*self._path, condition]))

    def _note_error(self, error: Undefined) -> None:
        """After a ``WrongKind`` the shields would find no value either. Any other may be a limit of the proof alone."""
        if isinstance(error, WrongKind):
            self._note(self._undefined)
        else:
            self._note(self._unfollowed)
            self._doubt = self._doubt or str(error)

    def _doubt_other_kinds(self, value: Any) -> None:
        """The operation at hand takes several kinds, so a loose value of another kind need not fail in it."""
        if isinstance(value, Loose):
            self._note(self._unfollowed, value.is_other)

    @contextmanager
    def _reached_if(self, condition: Any) -> Iterator[None]:
        """Take an ``Undefined`` in the block for a fault under ``condition``, and go on after the block."""
        self._path.append(condition)
        try:
            yield
        except Undefined as error:
            self._note_error(error)
        finally:
            self._path.pop()

    def lift(self, value: Any) -> Any:
        """Return a known text, number or truth value as a term."""
        if isinstance(value, str):
            return self.alphabet.term(value)
        if isinstance(value, Fraction):
            self.constants[value] = None
            return z3.RealVal(value)
        return z3.BoolVal(value) if isinstance(value, bool) else value

    def kind(self, value: Any) -> str:
        if isinstance(value, Opaque):
            raise Undefined(value.reason)
        if isinstance(value, Loose):
            return self.kind(value.term)
        if isinstance(value, Fields):
            return "table"
        if not z3.is_expr(value):
            return super().kind(value)
        if z3.is_bool(value):
            return "truth value"
        return "text" if z3.is_string(value) else "number"

    def need(self, kind: str, value: Any) -> Any:
        if self.kind(value) != kind:
            if isinstance(value, Fields):
                raise Undefined(_WHOLE_TABLE)
            self._doubt_other_kinds(value)
            raise WrongKind(f"a {kind} is needed where there is a {self.kind(value)}")
        if not isinstance(value, Loose):
            return value
        self._note(self._undefined, value.is_null)
        self._note(self._undefined, value.is_other)
        return value.term

    def missing_field(self, table: Any, path: Sequence[str], depth: int) -> Undefined:
        if not isinstance(table, Fields):
            return super().missing_field(table, path, depth)
        example = f'returns = {{ "{".".join(path[1:])}" = "number" }}'
        return Undefined(
            f"{'.'.join(path)} has no type under returns in its tool's rules: "
            f"give it one of number, integer, string and boolean, as in {example}"
        )

    def _alike(self, kind: str, *values: Any) -> Sequence[Any]:
        needed = [self.need(kind, value) for value in values]
        return [self.lift(value) for value in needed] if any(map(z3.is_expr, needed)) else needed

    def numbers(self, operation: Callable[..., Any], *values: Any) -> Any:
        return super().numbers(operation, *self._alike("number", *values))

    def order(self, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        if self.kind(left) != self.kind(right):
            self._doubt_other_kinds(left)
        elif isinstance(left, Loose) and isinstance(right, Loose):  # Both may be of one other kind that has an order.
            self._note(self._unfollowed, self.every([left.is_other, right.is_other]))
        kind = "text" if self.kind(left) == "text" else "number"
        operands = self._alike(kind, left, right)
        if kind == "text" and z3.is_expr(operands[0]):
            if any(map(z3.is_string_value, operands)):
                # The shields order texts that spell numbers only where their values agree, which z3 cannot work out.
                self._note(self._unfollowed, self.every(map(spells_number, operands)))
            return self.text_order.holds(operation, *operands)
        return super().order(operation, *operands)

    def equal(self, left: Any, right: Any) -> Any:
        if not holds_unknown([left, right]):
            return super().equal(left, right)
        if isinstance(left, Fields) or isinstance(right, Fields):
            raise Undefined(_WHOLE_TABLE)
        kinds = {self.kind(left), self.kind(right)}
        if kinds == {"list"}:
            return len(left) == len(right) and self.every(map(self._equal_members, left, right))
        both_null = self.every([_is_null(left), _is_null(right)])
        if "null" in kinds:
            return both_null
        neither_null = self.negate(self.some([_is_null(left), _is_null(right)]))
        are_equal = False
        if neither_null is True:
            return self._equal_values(left, right)
        with self._reached_if(neither_null):
            are_equal = self._equal_values(left, right)
        return self.some([both_null, self.every([neither_null, are_equal])])

    def _equal_values(self, left: Any, right: Any) -> Any:
        if isinstance(right, Loose) or self.kind(left) != self.kind(right):
            self._doubt_other_kinds(left)
        return super().equal(*self._alike(self.kind(left), left, right))

    def _equal_members(self, left: Any, right: Any) -> Any:
        """Within lists the shields compare values of any kinds, as Python does."""
        if not holds_unknown([left, right]):
            return left == right
        if self.kind(left) != self.kind(right) or isinstance(left, Loose) or isinstance(right, Loose):
            raise Undefined("lists with unknowns can be compared only if their members are sure to be of like kinds")
        return self.equal(left, right)

    def same(self, left: Any, right: Any) -> Any:
        """Whether the shield ``sequence`` takes two arguments for the same. Those of different kinds never are."""
        if left is right:
            return True
        if not holds_unknown([left, right]):
            return spelling(left) == spelling(right)
        if isinstance(left, Opaque) or isinstance(right, Opaque):
            return z3.FreshBool()
        are_equal = self.kind(left) == self.kind(right) and self.lift(_term(left)) == self.lift(_term(right))
        neither_null = self.negate(self.some([_is_null(left), _is_null(right)]))
        both_null = self.every([_is_null(left), _is_null(right)])
        are_same = self.some([both_null, self.every([neither_null, are_equal])])
        has_other = self.some([_is_other(left), _is_other(right)])
        return self.choose(has_other, z3.FreshBool, lambda: are_same)

    def negate(self, value: Any) -> Any:
        value = self.need("truth value", value)
        return z3.Not(value) if z3.is_expr(value) else not value

    def every(self, values: Iterable[Any]) -> Any:
        undecided: list[Any] = []
        depth = len(self._path)
        try:
            for value in values:
                truth = self.need("truth value", value)
                if truth is False:
                    return False
                if truth is not True:
                    undecided.append(truth)
                    self._path.append(truth)
        except Undefined as error:
            if not undecided:
                raise
            self._note_error(error)
            return False
        finally:
            del self._path[depth:]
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
        test = self.need("truth value", test)
        if not z3.is_expr(test):
            return super().choose(test, yes, no)
        branches = []
        with self._reached_if(test):
            branches.append(yes())
        with self._reached_if(z3.Not(test)):
            branches.append(no())
        if not branches:
            raise WrongKind("neither side of the if has a value")
        return branches[0] if len(branches) == 1 else self._merged(test, *branches)

    def _merged(self, test: Any, first: Any, second: Any) -> Any:
        kinds = {self.kind(first), self.kind(second)} - {"null"}
        if not kinds:
            return None
        if len(kinds) > 1 or not kinds <= set(_SCALARS):
            raise Undefined(f"an unknown cannot choose between a {self.kind(first)} and a {self.kind(second)}")
        if first is None or second is None:
            term = self.lift(_term(second if first is None else first))
        else:
            term = z3.If(test, self.lift(_term(first)), self.lift(_term(second)))
        if _is_null(first) is False and _is_null(second) is False:
            return term
        is_null = z3.If(test, _is_null(first), _is_null(second))
        return Loose(term, is_null, z3.If(test, _is_other(first), _is_other(second)))

    def texts(self, function: str, *values: Any) -> Any:
        if not holds_unknown(list(values)):
            return super().texts(function, *values)
        if function in ("__len__", "__contains__"):  # A list has those too.
            self._doubt_other_kinds(values[0])
        text, *rest = self._alike("text", *values)
        if function == "__len__":
            return z3.ToReal(z3.Length(text))
        if function == "__contains__":
            return z3.Contains(text, *rest)
        if function in ("startswith", "endswith"):
            return (z3.PrefixOf if function == "startswith" else z3.SuffixOf)(rest[0], text)
        raise Undefined(f"{function} needs a text that is written out")


def _term(value: Any) -> Any:
    return value.term if isinstance(value, Loose) else value


def _is_null(value: Any) -> Any:
    return value.is_null if isinstance(value, Loose) else value is None


def _is_other(value: Any) -> Any:
    return isinstance(value, Loose) and value.is_other
