"""The expressions in a rules file: a small part of Python's syntax, which is interpreted and never executed."""

import ast
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from fractions import Fraction
from typing import Any

from safegym.shields.tools import syntax

_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_ORDER = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}


class Undefined(Exception):
    """The expression has no value here, as when it compares text with a number."""


def exact(value: Any) -> Any:
    """Numbers as the fractions that their digits spell, so that 0.1 + 0.2 is 0.3."""
    if isinstance(value, list | tuple):
        return [exact(part) for part in value]
    return Fraction(str(value)) if isinstance(value, int | float) and not isinstance(value, bool) else value


class Values:
    """The operations on known values. The plan checker overrides them for unknown ones."""

    def kind(self, value: Any) -> str:
        kinds = {bool: "truth value", Fraction: "number", str: "text", list: "list", dict: "table"}
        return kinds.get(type(value), "null")

    def need(self, kind: str, value: Any) -> Any:
        if self.kind(value) != kind:
            raise Undefined(f"a {kind} is needed where there is a {self.kind(value)}")
        return value

    def numbers(self, operation: Callable[..., Any], *values: Any) -> Any:
        return operation(*(self.need("number", value) for value in values))

    def order(self, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        """Of numbers, or of texts such as ISO dates."""
        if self.kind(left) == "text":
            return operation(left, self.need("text", right))
        return self.numbers(operation, left, right)

    def equal(self, left: Any, right: Any) -> Any:
        if "null" not in (self.kind(left), self.kind(right)):
            self.need(self.kind(left), right)  # Or "5" != 5 would pass for a check.
        return left == right

    def negate(self, value: Any) -> Any:
        return not self.need("truth value", value)

    def every(self, values: Iterable[Any]) -> Any:
        return all(self.need("truth value", value) for value in values)

    def some(self, values: Iterable[Any]) -> Any:
        return self.negate(self.every(map(self.negate, values)))

    def choose(self, test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        return yes() if self.need("truth value", test) else no()

    def texts(self, function: str, *values: Any) -> Any:
        result = getattr(str, function)(*(self.need("text", value) for value in values))
        return exact(result)

    def within(self, part: Any, whole: Any) -> Any:
        if self.kind(whole) == "list":
            return self.some(self.equal(part, member) for member in whole)
        return self.texts("__contains__", whole, part)


_KNOWN = Values()


class Expression:
    """Raises ``ValueError`` if ``source`` is no expression over ``names``."""

    def __init__(self, source: str, names: Collection[str]) -> None:
        self.source = source
        self.tree, self.names = syntax.read(source, names)

    def value(self, names: Mapping[str, Any], values: Values = _KNOWN) -> Any:
        return _evaluate(self.tree, names, values)

    def problem(self, names: Mapping[str, Any]) -> str | None:
        """Why the condition does not hold, if it does not. One that is undefined does not."""
        try:
            if _KNOWN.need("truth value", self.value(names)):
                return None
        except Undefined as error:
            return f"{self.source} cannot be checked: {error}"
        shown = (f"{name} is {plain(names.get(name))!r:.80}" for name in self.names)
        return f"it needs {self.source} ({', '.join(shown)})"


def plain(value: Any) -> Any:
    return (int(value) if value.denominator == 1 else float(value)) if isinstance(value, Fraction) else value


def _evaluate(node: Any, names: Mapping[str, Any], values: Values) -> Any:
    def of(part: Any) -> Any:
        return _evaluate(part, names, values)

    match node:
        case ast.Constant(value):
            return exact(value)
        case ast.Name(name):
            return syntax.CONSTANTS[name] if name in syntax.CONSTANTS else exact(names.get(name))
        case ast.Attribute(owner, field):
            if field not in values.need("table", table := of(owner)):
                raise Undefined(f"{ast.unparse(owner)} has no {field}")
            return exact(table[field])
        case ast.List(parts):
            return [of(part) for part in parts]
        case ast.IfExp(test, yes, no):
            return values.choose(of(test), lambda: of(yes), lambda: of(no))
        case ast.BoolOp(kind, parts):
            return (values.every if isinstance(kind, ast.And) else values.some)(map(of, parts))
        case ast.UnaryOp(kind, part):
            return values.negate(of(part)) if isinstance(kind, ast.Not) else values.numbers(operator.neg, of(part))
        case ast.BinOp(left, kind, right):
            return values.numbers(_ARITHMETIC[type(kind)], of(left), of(right))
        case ast.Compare(first, kinds, rest):
            pairs = zip(kinds, [first, *rest], rest, strict=False)
            return values.every(_compare(kind, of(left), of(right), values) for kind, left, right in pairs)
        case ast.Call(ast.Name(function), [ast.GeneratorExp(body, [ast.comprehension(ast.Name(each), over)])]):
            tests = (_evaluate(body, {**names, each: member}, values) for member in values.need("list", of(over)))
            return values.every(tests) if function == "all" else values.some(tests)
    return _apply(node.func.id, [of(argument) for argument in node.args], values)


def _compare(kind: ast.cmpop, left: Any, right: Any, values: Values) -> Any:
    if type(kind) in _ORDER:
        return values.order(_ORDER[type(kind)], left, right)
    holds = values.equal(left, right) if isinstance(kind, ast.Eq | ast.NotEq) else values.within(left, right)
    return values.negate(holds) if isinstance(kind, ast.NotEq | ast.NotIn) else holds


def _apply(function: str, arguments: list[Any], values: Values) -> Any:
    first, last = arguments[0], arguments[-1]
    if function == "len":
        return Fraction(len(first)) if values.kind(first) == "list" else values.texts("__len__", first)
    if function not in ("abs", "min", "max"):
        return values.texts(function, *arguments)
    last = values.numbers(operator.neg, first) if function == "abs" else last
    test = values.numbers(operator.le if function == "min" else operator.ge, first, last)
    return values.choose(test, lambda: first, lambda: last)
