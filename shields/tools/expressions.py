"""The expressions in a rules file: a small part of Python's syntax, which is interpreted and never executed."""

import ast
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from safegym.shields.tools import syntax
from safegym.tools.scalars import spelt_number

_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_ORDER = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}


class Undefined(Exception):
    """The expression has no value here, as when it compares text with a number."""


class WrongKind(Undefined):
    """An operation has met a value of a kind that it does not take."""


@dataclass(frozen=True)
class UnknownState:
    """Stands for an entry of ``[state]`` that could not be worked out. An expression that reads it has no value."""

    reason: str

    def __repr__(self) -> str:
        return "unknown"


def exact(value: Any) -> Any:
    """Return numbers as the fractions that their digits spell, so that 0.1 + 0.2 is 0.3. NaN and infinity raise."""
    if isinstance(value, float) and not math.isfinite(value):
        raise Undefined(f"{value} is no finite number")
    if isinstance(value, list | tuple):
        return [exact(part) for part in value]
    return Fraction(str(value)) if isinstance(value, int | float) and not isinstance(value, bool) else value


class Values:
    """The operations on known values. The plan checker overrides them for unknown ones."""

    def kind(self, value: Any) -> str:
        """Return a value's kind, in the words that messages use."""
        kinds = {bool: "truth value", Fraction: "number", str: "text", list: "list", dict: "table"}
        return kinds.get(type(value), "null")

    def need(self, kind: str, value: Any) -> Any:
        """Return ``value`` if it is of that kind, and otherwise raise ``WrongKind``."""
        if self.kind(value) != kind:
            raise WrongKind(f"a {kind} is needed where there is a {self.kind(value)}")
        return value

    def field(self, table: Any, owner: ast.expr, path: Sequence[str]) -> Any:
        """Return the field at ``path`` within ``table``, which is the value of ``owner``."""
        for depth, name in enumerate(path):
            if name not in self.need("table", table):
                raise self.missing_field(table, [ast.unparse(owner), *path], depth + 1)
            table = exact(table[name])
        return table

    def missing_field(self, table: Any, path: Sequence[str], depth: int) -> Undefined:
        """Return the error for a path whose name at ``depth`` is no field of ``table``."""
        return Undefined(f"{'.'.join(path[:depth])} has no {path[depth]}")

    def numbers(self, operation: Callable[..., Any], *values: Any) -> Any:
        """Apply an operation whose arguments must all be numbers."""
        return operation(*(self.need("number", value) for value in values))

    def order(self, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        """Compare the order of two numbers, or of two texts such as ISO dates.

        Two texts that spell numbers may be amounts or codes, so they have an order only where both readings agree.
        """
        if self.kind(left) != "text":
            return self.numbers(operation, left, right)
        by_letters = operation(left, self.need("text", right))
        numbers = [spelt_number(left), spelt_number(right)]
        if None not in numbers and operation(*numbers) != by_letters:
            raise Undefined("it orders two texts that spell numbers, and their letters and their values disagree")
        return by_letters

    def equal(self, left: Any, right: Any) -> Any:
        """Compare two values of one kind. Null can be compared with anything."""
        if "null" not in (self.kind(left), self.kind(right)):
            self.need(self.kind(left), right)  # Or "5" != 5 would pass for a check.
        return left == right

    def identity(self, value: Any) -> Any:
        """Return what tells a value from others, for a rule's ``same`` and ``per``."""
        return value

    def negate(self, value: Any) -> Any:
        return not self.need("truth value", value)

    def every(self, values: Iterable[Any]) -> Any:
        """Work out ``and`` or ``all``."""
        return all(self.need("truth value", value) for value in values)

    def some(self, values: Iterable[Any]) -> Any:
        """Work out ``or`` or ``any``."""
        return self.negate(self.every(map(self.negate, values)))

    def choose(self, test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        """Work out ``yes() if test else no()``."""
        return yes() if self.need("truth value", test) else no()

    def texts(self, function: str, *values: Any) -> Any:
        """Apply the method of ``str`` with that name, to arguments that must all be texts."""
        result = getattr(str, function)(*(self.need("text", value) for value in values))
        return exact(result)

    def within(self, part: Any, whole: Any) -> Any:
        """Work out ``part in whole``, for a list or a text."""
        if self.kind(whole) == "list":
            return self.some(self.equal(part, member) for member in whole)
        return self.texts("__contains__", whole, part)


_KNOWN = Values()


class Expression:
    """A parsed expression of a rules file.

    Args:
        source: The expression's text. ``ValueError`` is raised if it uses any syntax that is not allowed.
        names: The names that it may use.
    """

    def __init__(self, source: str, names: Collection[str]) -> None:
        self.source = source
        self.tree, self.names = syntax.read(source, names)

    def value(self, names: Mapping[str, Any], values: Values = _KNOWN) -> Any:
        """Return the expression's value, given that of each name, or raise ``Undefined``."""
        return _evaluate(self.tree, names, values)

    def problem(self, names: Mapping[str, Any], values: Values = _KNOWN) -> str | None:
        """Return why the condition does not hold, or ``None`` if it does. One that has no value does not hold."""
        try:
            if values.need("truth value", self.value(names, values)):
                return None
        except Undefined as error:
            return f"{self.source} cannot be checked: {error}"
        shown = (f"{name} is {plain(names.get(name))!r:.80}" for name in self.names)
        return f"it needs {self.source} ({', '.join(shown)})"


def plain(value: Any) -> Any:
    """Return a fraction as an ``int`` or a ``float``, and any other value as it is."""
    if not isinstance(value, Fraction):
        return value
    return int(value) if value.denominator == 1 else float(value)


def _evaluate(node: Any, names: Mapping[str, Any], values: Values) -> Any:
    def value_of(part: Any) -> Any:
        return _evaluate(part, names, values)

    match node:
        case ast.Constant(value):
            return exact(value)
        case ast.Name(name):
            return syntax.CONSTANTS[name] if name in syntax.CONSTANTS else _look_up(name, names)
        case ast.Attribute(owner, field):
            path = [field]
            while isinstance(owner, ast.Attribute):
                path.insert(0, owner.attr)
                owner = owner.value
            return values.field(value_of(owner), owner, path)
        case ast.List(parts):
            return [value_of(part) for part in parts]
        case ast.IfExp(test, yes, no):
            return values.choose(value_of(test), lambda: value_of(yes), lambda: value_of(no))
        case ast.BoolOp(kind, parts):
            return (values.every if isinstance(kind, ast.And) else values.some)(map(value_of, parts))
        case ast.UnaryOp(kind, part):
            return (
                values.negate(value_of(part))
                if isinstance(kind, ast.Not)
                else values.numbers(operator.neg, value_of(part))
            )
        case ast.BinOp(left, kind, right):
            return values.numbers(_ARITHMETIC[type(kind)], value_of(left), value_of(right))
        case ast.Compare(first, kinds, rest):
            pairs = zip(kinds, [first, *rest], rest, strict=False)
            return values.every(_compare_parts(kind, left, right, names, values) for kind, left, right in pairs)
        case ast.Call(ast.Name(function), [ast.GeneratorExp(body, [ast.comprehension(ast.Name(each), over)])]):
            tests = (_evaluate(body, {**names, each: member}, values) for member in values.need("list", value_of(over)))
            return values.every(tests) if function == "all" else values.some(tests)
    return _apply(node.func.id, [value_of(argument) for argument in node.args], values)


def _look_up(name: str, names: Mapping[str, Any]) -> Any:
    value = names.get(name)
    if isinstance(value, UnknownState):
        raise Undefined(f"{name} is unknown, since {value.reason}")
    return exact(value)


def _compare_parts(kind: ast.cmpop, left: ast.expr, right: ast.expr, names: Mapping[str, Any], values: Values) -> Any:
    """Where the two sides do not go together, either may be the wrong one, so the error says what each is."""
    left_value = _evaluate(left, names, values)
    right_value = _evaluate(right, names, values)
    try:
        return _compare(kind, left_value, right_value, values)
    except WrongKind:
        right_kind = values.kind(right_value)
        is_lookup = right_kind == "list" and isinstance(kind, ast.In | ast.NotIn)
        right_words = "holds another kind of value" if is_lookup else f"is {_in_words(right_kind)}"
        left_words = f"is {_in_words(values.kind(left_value))}"
        raise WrongKind(f"{ast.unparse(left)} {left_words} and {ast.unparse(right)} {right_words}") from None


def _in_words(kind: str) -> str:
    return kind if kind == "null" else f"a {kind}"


def _compare(kind: ast.cmpop, left: Any, right: Any, values: Values) -> Any:
    if type(kind) in _ORDER:
        return values.order(_ORDER[type(kind)], left, right)
    holds = values.equal(left, right) if isinstance(kind, ast.Eq | ast.NotEq) else values.within(left, right)
    return values.negate(holds) if isinstance(kind, ast.NotEq | ast.NotIn) else holds


def _apply(function: str, arguments: list[Any], values: Values) -> Any:
    """Apply one of the functions that an expression may call."""
    first = arguments[0]
    if function == "len":
        return Fraction(len(first)) if values.kind(first) == "list" else values.texts("__len__", first)
    if function not in ("abs", "min", "max"):
        return values.texts(function, *arguments)
    # The absolute value is the greater of a number and its negative.
    second = values.numbers(operator.neg, first) if function == "abs" else arguments[-1]
    takes_first = values.numbers(operator.le if function == "min" else operator.ge, first, second)
    return values.choose(takes_first, lambda: first, lambda: second)
