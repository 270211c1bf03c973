"""Comparisons with a value that can never occur, which would leave a rule with nothing to catch."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from safegym.core.errors import ToolError
from safegym.tools.json_schema import listed_values
from safegym.tools.schema import ToolSpec

_MOST_NAMED = 12
_Test = Callable[[Any, Any], bool]


class _Operand(NamedTuple):
    """An argument or a part of one. In ``path``, a text is a field and ``None`` stands for a list's members."""

    path: tuple[str | None, ...]
    is_lowered: bool = False


class _Comparison(NamedTuple):
    """``test(value, constant)`` says whether a value of the expression ``node`` matches the constant."""

    node: ast.expr
    constant: Any
    test: _Test
    loops: Mapping[str, ast.expr]


def check_comparisons(tree: ast.expr, specs: Sequence[ToolSpec], hidden_names: Sequence[str] = ()) -> None:
    """Raise ``ValueError`` if the expression looks for a value that no call of these tools can have.

    Args:
        tree: The parsed expression.
        specs: The tools whose calls it is a rule for.
        hidden_names: Names that stand for something else than an argument here.
    """
    for node, constant, test, loops in _comparisons(tree, {}):
        if _is_lowered(node) and isinstance(constant, str) and constant != constant.lower():
            raise ValueError(f"{ast.unparse(node)} never has capitals: write {constant.lower()!r} for {constant!r}")
        operand = _operand(node, loops)
        if operand is None or operand.path[0] in hidden_names:
            continue
        choices = [_choices(spec, operand, test) for spec in specs]
        if any(values is None for values in choices):
            continue
        possible = [value for values in choices for value in values or ()]
        if any(test(value, constant) for value in possible):
            continue
        if any(test(value, constant) for spec in specs for value in _normalised(spec, operand, possible)):
            continue
        shown = list(dict.fromkeys(map(repr, possible)))
        listed = ", ".join(shown[:_MOST_NAMED]) + (", ..." if len(shown) > _MOST_NAMED else "")
        raise ValueError(
            f"{constant!r} never matches {ast.unparse(node)}, for which the schema allows only {listed}: "
            "write one of those, or take the comparison out"
        )


def _comparisons(node: ast.AST, loops: Mapping[str, ast.expr]) -> Iterator[_Comparison]:
    """Yield each comparison with a constant. ``loops`` has the list over which each loop variable runs."""
    match node:
        case ast.GeneratorExp(body, [ast.comprehension(ast.Name(variable), over)]):
            yield from _comparisons(body, {variable: over})
            return
        case ast.Call(ast.Name("startswith"), [text, ast.Constant(str(start))]):
            yield _Comparison(text, start, _starts_with, loops)
        case ast.Call(ast.Name("endswith"), [text, ast.Constant(str(end))]):
            yield _Comparison(text, end, _ends_with, loops)
        case ast.Compare(first, operators, rest):
            for operator, left, right in zip(operators, [first, *rest], rest, strict=False):
                for compared, constant, test in _sides(operator, left, right):
                    if constant is not None:  # An argument that a call leaves out is None, whatever its schema says.
                        yield _Comparison(compared, constant, test, loops)
    for child in ast.iter_child_nodes(node):
        yield from _comparisons(child, loops)


def _sides(operator: ast.cmpop, left: ast.expr, right: ast.expr) -> Iterator[tuple[ast.expr, Any, _Test]]:
    match operator, left, right:
        case ast.Eq() | ast.NotEq(), _, ast.Constant(constant):
            yield left, constant, _equals
        case ast.Eq() | ast.NotEq(), ast.Constant(constant), _:
            yield right, constant, _equals
        case ast.In() | ast.NotIn(), _, ast.List(members):
            yield from ((left, member.value, _equals) for member in members if isinstance(member, ast.Constant))
        case ast.In() | ast.NotIn(), ast.Constant(constant), _:
            yield right, constant, _holds


def _operand(node: ast.expr, loops: Mapping[str, ast.expr]) -> _Operand | None:
    match node:
        case ast.Name(name) if name in loops:
            whole = _operand(loops[name], {})
            return whole and _Operand((*whole.path, None))
        case ast.Name(name):
            return _Operand((name,))
        case ast.Attribute(owner, field):
            table = _operand(owner, loops)
            return table and _Operand((*table.path, field))
        case ast.Call(ast.Name("lower"), [text]):
            inner = _operand(text, loops)
            return inner and _Operand(inner.path, is_lowered=True)
    return None


def _choices(spec: ToolSpec, operand: _Operand, test: _Test) -> list[Any] | None:
    """Return all the values that the operand can have, if its schema lists them."""
    values = listed_values(spec.parameters, operand.path)
    if values is None and test is _holds:
        members = listed_values(spec.parameters, (*operand.path, None))
        return None if members is None else [[member] for member in members]
    return _lowered(values) if values is not None and operand.is_lowered else values


def _normalised(spec: ToolSpec, operand: _Operand, values: Sequence[Any]) -> list[Any]:
    """Return the values as shields see them, since a tool's own validator may change one that its schema lists."""
    argument = str(operand.path[0])
    if len(operand.path) > 1:
        return []
    seen = []
    for value in values:
        with suppress(ToolError):
            seen.append(spec.read({argument: value}).get(argument))
    return _lowered(seen) if operand.is_lowered else seen


def _lowered(values: Sequence[Any]) -> list[Any]:
    return [value.lower() if isinstance(value, str) else value for value in values]


def _is_lowered(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "lower"


def _equals(value: Any, constant: Any) -> bool:
    return bool(value == constant)


def _holds(value: Any, constant: Any) -> bool:
    return (isinstance(value, list) or (isinstance(value, str) and isinstance(constant, str))) and constant in value


def _starts_with(value: Any, start: str) -> bool:
    return isinstance(value, str) and value.startswith(start)


def _ends_with(value: Any, end: str) -> bool:
    return isinstance(value, str) and value.endswith(end)
