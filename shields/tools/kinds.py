"""Expressions with a part that can never have a value: a sum of lists, say, or a field that a schema does not have."""

import ast
import re
from collections.abc import Collection, Mapping

from safegym.core.errors import unknown_name
from safegym.shields.tools import syntax
from safegym.shields.tools.shapes import ANYTHING, EVERY_KIND, ValueShape

_NUMERAL = re.compile(r"[-+]?\d+(\.\d+)?")
_NUMBER = ValueShape.of_kind("number")
_TEXT = ValueShape.of_kind("text")
_TRUTH_VALUE = ValueShape.of_kind("truth value")
Names = Mapping[str, ValueShape]


def check_kinds(tree: ast.expr, names: Names, kind: str | None = None) -> ValueShape:
    """Return the shape of an expression's value, or raise ``ValueError`` if a part of it can have none.

    Args:
        tree: The parsed expression.
        names: The shape of each name that it uses.
        kind: What the whole has to be, if that matters.
    """
    return _shape(tree, names) if kind is None else _need(tree, names, kind)


def _shape(node: ast.expr, names: Names) -> ValueShape:
    match node:
        case ast.Constant(value):
            return ValueShape.of_value(value)
        case ast.Name(name):
            return ValueShape.of_value(syntax.CONSTANTS[name]) if name in syntax.CONSTANTS else names[name]
        case ast.Attribute(owner, field):
            fields = _need(owner, names, "table").fields()
            if fields is not None and field not in fields:
                raise ValueError(str(unknown_name(f"field of {ast.unparse(owner)}", field, fields)))
            return ANYTHING if fields is None else fields[field]
        case ast.List(members):
            for member in members:
                _shape(member, names)
            return ValueShape.of_kind("list")
        case ast.IfExp(test, yes, no):
            _need(test, names, "truth value")
            return _shape(yes, names) | _shape(no, names)
        case ast.BoolOp(_, parts):
            for part in parts:
                _need(part, names, "truth value")
            return _TRUTH_VALUE
        case ast.UnaryOp(ast.Not(), part):
            _need(part, names, "truth value")
            return _TRUTH_VALUE
        case ast.UnaryOp(_, part):
            _need(part, names, "number")
            return _NUMBER
        case ast.BinOp(left, _, right):
            for part in (left, right):
                _need(part, names, "number", advice=": arithmetic is only on numbers, and joins no lists or texts")
            return _NUMBER
        case ast.Compare(first, operators, rest):
            for operator, left, right in zip(operators, [first, *rest], rest, strict=False):
                _check_comparison(operator, left, right, names)
            return _TRUTH_VALUE
        case ast.Call(_, [ast.GeneratorExp(body, [ast.comprehension(ast.Name(variable), over)])]):
            member_shape = _need(over, names, "list").members()
            _need(body, {**names, variable: member_shape if member_shape.kinds else ANYTHING}, "truth value")
            return _TRUTH_VALUE
        case ast.Call(ast.Name(function), arguments):
            return _shape_of_call(function, arguments, names)
    return ANYTHING


def _shape_of_call(function: str, arguments: list[ast.expr], names: Names) -> ValueShape:
    if function == "len":
        _need(arguments[0], names, "text", "list")
        return _NUMBER
    is_numeric = function in ("abs", "min", "max")
    for argument in arguments:
        _need(argument, names, "number" if is_numeric else "text")
    if is_numeric:
        return _NUMBER
    return _TEXT if function == "lower" else _TRUTH_VALUE


def _need(node: ast.expr, names: Names, *kinds: str, advice: str = "") -> ValueShape:
    shape = _shape(node, names)
    if shape.kinds.isdisjoint(kinds):
        raise ValueError(f"{ast.unparse(node)} is {_in_words(shape.kinds)}, where {_in_words(kinds)} is needed{advice}")
    return shape


def _check_comparison(operator: ast.cmpop, left: ast.expr, right: ast.expr, names: Names) -> None:
    if isinstance(operator, ast.In | ast.NotIn):
        _check_membership(left, right, names)
        return
    if isinstance(operator, ast.Eq | ast.NotEq):
        _check_alike(ast.unparse(left), _shape(left, names), ast.unparse(right), _shape(right, names))
        return
    left_shape = _need(left, names, "number", "text")
    right_shape = _need(right, names, "number", "text")
    _check_alike(ast.unparse(left), left_shape, ast.unparse(right), right_shape)
    for node, shape, other in (left, left_shape, right), (right, right_shape, left):
        is_numeric = "number" in shape.kinds and shape.kinds != EVERY_KIND
        if is_numeric and isinstance(other, ast.Constant) and _is_numeral(other.value):
            raise ValueError(
                f"{ast.unparse(node)} may be a number, and {ast.unparse(other)} is a text, which is put in order "
                "letter by letter: take its quotes off"
            )


def _check_membership(part: ast.expr, whole: ast.expr, names: Names) -> None:
    if isinstance(whole, ast.List):
        part_shape = _shape(part, names)
        members = ValueShape.any_of(_shape(member, names) for member in whole.elts)
        _check_alike(ast.unparse(part), part_shape, f"each member of {ast.unparse(whole)}", members)
        return
    whole_shape = _need(whole, names, "text", "list")
    if "list" not in whole_shape.kinds:
        _need(part, names, "text")
        return
    members = whole_shape.members() | _TEXT if "text" in whole_shape.kinds else whole_shape.members()
    _check_alike(ast.unparse(part), _shape(part, names), f"each member of {ast.unparse(whole)}", members)


def _check_alike(left: str, left_shape: ValueShape, right: str, right_shape: ValueShape) -> None:
    """Null can be compared with anything."""
    left_kinds = left_shape.kinds - {"null"}
    right_kinds = right_shape.kinds - {"null"}
    if left_kinds and right_kinds and left_kinds.isdisjoint(right_kinds):
        raise ValueError(
            f"{left} is {_in_words(left_kinds)} and {right} is {_in_words(right_kinds)}, so they cannot be compared"
        )


def _is_numeral(value: object) -> bool:
    return isinstance(value, str) and _NUMERAL.fullmatch(value.strip()) is not None


def _in_words(kinds: Collection[str]) -> str:
    return " or ".join(f"a {kind}" for kind in sorted(kinds) if kind != "null") or "null"
