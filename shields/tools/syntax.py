"""Which part of Python's syntax an expression may use, and what to write in place of the rest."""

import ast
import math
import warnings
from collections.abc import Collection, Iterator, Sequence

from safegym.core.errors import unknown_name

MAX_CHARACTERS = 500
MAX_DEPTH = 40
CONSTANTS = {"true": True, "false": False, "null": None}
_ARITIES = {"startswith": 2, "endswith": 2, "min": 2, "max": 2, "len": 1, "abs": 1, "lower": 1, "all": 1, "any": 1}
_ALLOWED = (
    *(ast.Constant, ast.Name, ast.Load, ast.Attribute, ast.List, ast.IfExp, ast.BoolOp, ast.And, ast.Or),
    *(ast.UnaryOp, ast.Not, ast.USub, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.In, ast.NotIn, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)
_ARITHMETIC = "arithmetic has only +, -, * and /"
_LOOP = "to test a list, write all(CONDITION for x in LIST) or any(CONDITION for x in LIST)"
_EQUALITY = "it goes only with None, so write == or != for any other value"
#: For refused syntax, its name in a user's words and what to write instead.
_REFUSED: dict[type[ast.AST], tuple[str, str]] = {
    ast.Is: ("the word 'is'", _EQUALITY),
    ast.IsNot: ("'is not'", _EQUALITY),
    ast.Pow: ("the operator **", _ARITHMETIC),
    ast.Mod: ("the operator %", _ARITHMETIC),
    ast.FloorDiv: ("the operator //", _ARITHMETIC),
    ast.MatMult: ("the operator @", "put an address in quotes"),
    ast.LShift: ("the operator <<", "write < to compare"),
    ast.RShift: ("the operator >>", "write > to compare"),
    ast.BitAnd: ("the operator &", "write 'and'"),
    ast.BitOr: ("the operator |", "write 'or'"),
    ast.BitXor: ("the operator ^", "write != between two conditions, or * for a power"),
    ast.Invert: ("the operator ~", "write 'not'"),
    ast.UAdd: ("a leading +", "leave it out"),
    ast.NamedExpr: ("the operator :=", "write == to compare"),
    ast.Tuple: ("a comma outside square brackets", "write a list as [1, 2], and a number with no commas"),
    ast.Set: ("a set in braces", "write a list in square brackets"),
    ast.Dict: ("a table in braces", "compare its fields one by one, as in NAME.FIELD == 1"),
    ast.Subscript: ("an index or a slice", f"write NAME.FIELD for a field; {_LOOP}"),
    ast.Starred: ("unpacking with *", "write the members out"),
    ast.JoinedStr: ("an f-string", "write plain text in quotes"),
    ast.ListComp: ("a 'for' in square brackets", _LOOP),
    ast.SetComp: ("a 'for' in braces", _LOOP),
    ast.DictComp: ("a 'for' in braces", _LOOP),
    ast.GeneratorExp: ("a 'for' outside all and any", _LOOP),
}


def read(source: str, names: Collection[str]) -> tuple[ast.expr, list[str]]:
    """Return an expression's tree and the names that it uses, or raise ``ValueError``."""
    if len(source) > MAX_CHARACTERS:
        raise ValueError(f"an expression has at most {MAX_CHARACTERS} characters")
    try:
        tree = _parse(source.strip())
    except SyntaxError as error:
        raise ValueError(f"cannot read {source!r}: {error.msg}{_advice_on(source)}") from None
    except MemoryError:
        raise ValueError(f"cannot read {source!r}: it is nested too deep") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            node.ops = list(map(_as_equality, node.ops, node.comparators))
    return tree, list(dict.fromkeys(_names_in(tree, {*names}, 0)))


def _parse(source: str) -> ast.expr:
    if "\\" not in source:
        return ast.parse(source, mode="eval").body
    with warnings.catch_warnings(action="ignore"):  # Python warns of a backslash that escapes nothing, and keeps it.
        return ast.parse(source, mode="eval").body


def _advice_on(source: str) -> str:
    """Return advice on an expression that is not Python, if it has the marks of another language."""
    if "&&" in source or "||" in source or "!" in source.replace("!=", ""):
        return ". Write 'and', 'or' and 'not' for &&, || and !"
    if "===" in source or "<>" in source or " = " in source:
        return ". Compare with == or !="
    if "\\" in source:
        return ". Write \\\\ for a backslash"
    return ""


def _as_equality(operator: ast.cmpop, right: ast.expr) -> ast.cmpop:
    """Read ``is None`` as ``== None``, and ``is not None`` as ``!= None``."""
    match operator, right:
        case ast.Is(), ast.Constant(None) | ast.Name("null"):
            return ast.Eq()
        case ast.IsNot(), ast.Constant(None) | ast.Name("null"):
            return ast.NotEq()
    return operator


def _names_in(node: ast.AST, names: set[str], depth: int) -> Iterator[str]:
    """Yield the names in ``node``, and refuse whatever the interpreter does not know."""
    children: Sequence[ast.AST] = list(ast.iter_child_nodes(node))
    if depth > MAX_DEPTH:
        raise ValueError(f"the expression is nested more than {MAX_DEPTH} deep")
    match node:
        case ast.Call(
            ast.Name("all" | "any"), [ast.GeneratorExp(body, [ast.comprehension(ast.Name(each), over, [])])], []
        ):
            if any(isinstance(inner, ast.GeneratorExp) for part in (body, over) for inner in ast.walk(part)):
                raise ValueError("all and any cannot be nested")
            yield from (name for name in _names_in(body, names | {each}, depth + 1) if name != each)
            children = [over]
        case ast.Call(_, arguments):
            _check_call(node)
            children = arguments
        case ast.Name(name) if name not in CONSTANTS:
            if name not in names:
                raise unknown_name("name", name, names)
            yield name
        case ast.BinOp(_, ast.Div(), divisor) if not (isinstance(divisor, ast.Constant) and divisor.value):
            raise ValueError("divide only by a number that is written out, and is not 0")
        case ast.Constant(value) if not isinstance(value, str | int | float | None) or value == math.inf:
            raise _refusal(repr(value), "a value is a finite number, a text in quotes, True, False or None")
        case _ if type(node) in _REFUSED:
            raise _refusal(*_REFUSED[type(node)])
        case _ if not isinstance(node, _ALLOWED):
            raise _refusal(repr(ast.unparse(node)), "write a condition or a value")
    for child in children:
        yield from _names_in(child, names, depth + 1)


def _check_call(call: ast.Call) -> None:
    match call.func:
        case ast.Name("all" | "any"):
            raise _refusal(ast.unparse(call), f"{_LOOP}, with one 'for' and no 'if' after it")
        case ast.Name(function) if function not in _ARITIES:
            raise unknown_name("function", function, _ARITIES)
        case ast.Name(function):
            if call.keywords or len(call.args) != _ARITIES[function]:
                count = "one argument" if _ARITIES[function] == 1 else "two arguments"
                raise ValueError(f"{function} takes {count}, by position")
        case ast.Attribute(owner, "startswith" | "endswith" | "lower" as method):
            as_function = ast.Call(ast.Name(method), [owner, *call.args], [])
            raise _refusal(f"the method .{method}()", f"write {ast.unparse(as_function)}")
        case _:
            raise _refusal(f"a call of {ast.unparse(call.func)}", f"the functions are {', '.join(sorted(_ARITIES))}")


def _refusal(what: str, advice: str) -> ValueError:
    return ValueError(f"{what} cannot stand in a rule: {advice}")
