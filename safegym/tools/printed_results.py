"""Results that were written with ``str`` or ``repr``. The text is parsed into a syntax tree, and nothing is run."""

import ast
import datetime
import json
import math
import re
import warnings
from decimal import Decimal
from fractions import Fraction
from typing import Any

from safegym.tools.returned import MAX_RESULT_NESTING, kept_result

_MAX_CHARACTERS = 1 << 20
_TYPE_NAME = r"[A-Za-z_][\w.<>]{0,200}"
_FIELD = r"[A-Za-z_]\w{0,100}=(?![=\s]|$)"
#: How a table, a record, a list of such, or an object with no text of its own begins. Prose begins otherwise.
_STRUCTURE = re.compile(
    rf"""[\[(\s]*+(?:\{{\s*(?:b?['"]|-?\d+:|[(<])|{_TYPE_NAME}\((?:{_FIELD}|['"\[{{<]|-?\d))"""
    rf"|\s*+(?:{_FIELD}|<[\w.<>]+ (?:object at 0x|\[\d+\]>))"
)
#: What begins like this is read if it can be, and is otherwise prose.
_LITERAL = re.compile(r"[\[(\s]*+'|\s*+\([^,]*+,|\s*+(?:True|False|None)\s*$")
_BARE_FIELDS = re.compile(_FIELD)
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
#: What ``repr`` writes that is no Python: a member of an enum, the scope of a class, and a space between fields.
_NOT_PYTHON = re.compile(
    rf"{_QUOTED}|<\w+\.[\w|]+: (?P<member>{_QUOTED}|[-\w.]+)>|(?P<scope>\.<locals>)|(?<![,(\s])(?P<gap> )(?={_FIELD})"
)
_CONSTANTS = {
    **dict.fromkeys(("none", "null", "nat")),
    "true": True,
    "true_": True,
    "false": False,
    "false_": False,
    "nan": math.nan,
    "inf": math.inf,
    "infinity": math.inf,
    "utc": datetime.UTC,
}
#: The printed types whose first argument says all of their value.
_WRAPPER = re.compile(
    r"(u?int|float)\d+|bool_?|str_|array|tensor|datetime64|Timestamp|UUID|ObjectId|\w*Path|\w*Url|IPv[46]\w+"
    r"|set|frozenset|deque|Counter|mappingproxy"
)
_EXCEPTION = re.compile(r"\w*(Error|Exception)")
_VALUE_TYPES = {
    "Decimal": Decimal,
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
    "timedelta": datetime.timedelta,
    "timezone": datetime.timezone,
}


class UnreadableResult(ValueError):
    """A text looks like a table or a record, and its fields cannot be made out. It may tell of a failure."""


def printed_value(text: str) -> Any:
    """Return the JSON value that shields would have seen of what was printed, or ``text`` itself if it is prose.

    Raises:
        UnreadableResult: The text begins as a table or a record does, and is cut off or has a part of an unknown form.
    """
    is_structure = _STRUCTURE.match(text) is not None
    if not (is_structure or _LITERAL.match(text)) or _is_json_series(text):
        return text
    try:
        return kept_result(_value_of(_parse(text), depth=0))
    except (ValueError, SyntaxError, TypeError, ArithmeticError, MemoryError, RecursionError) as error:
        if is_structure:
            raise UnreadableResult("it looks like a table or a record, and cannot be read as one") from error
        return text


def _is_json_series(text: str) -> bool:
    """Whether the text is several whole JSON values, as an MCP server sends the members of a list."""
    decoder = json.JSONDecoder()
    rest = text.strip()
    position = 0
    count = 0
    while position < len(rest):
        try:
            position = decoder.raw_decode(rest, position)[1]
        except (ValueError, RecursionError):
            return False
        count += 1
        while rest[position : position + 1].isspace():
            position += 1
    return count > 1


def _parse(text: str) -> ast.expr:
    if len(text) > _MAX_CHARACTERS:
        raise ValueError("the text is too long")
    source = _NOT_PYTHON.sub(_as_python, text.strip())
    if _BARE_FIELDS.match(source):  # The ``str`` of a pydantic model has its fields, and not its name.
        source = f"record({source})"
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source, mode="eval").body


def _as_python(match: re.Match[str]) -> str:
    if match["gap"]:
        return ", "
    if match["scope"]:
        return ""
    return match["member"] or match[0]


def _value_of(node: ast.expr | None, depth: int) -> Any:
    def part(inner: ast.expr | None) -> Any:
        return _value_of(inner, depth + 1)

    if depth >= MAX_RESULT_NESTING:
        raise ValueError("the value is nested too deeply")
    match node:
        case ast.Constant(value) if value is not Ellipsis:
            return value
        case ast.UnaryOp(ast.USub(), number):
            return -part(number)
        case ast.Name(name) | ast.Attribute(attr=name):
            return _CONSTANTS.get(name.lower(), name)
        case ast.List(members) | ast.Tuple(members):
            return tuple(map(part, members))
        case ast.Set(members):
            return frozenset(map(part, members))
        case ast.Dict(keys, values):
            return dict(zip(map(part, keys), map(part, values), strict=True))
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments, keywords):
            fields = {keyword.arg or "": part(keyword.value) for keyword in keywords}
            value = _instance(name, [part(argument) for argument in arguments], fields)
            is_failure = depth == 0 and _EXCEPTION.fullmatch(name)
            return {"error": ast.unparse(node)} if is_failure else value
    raise ValueError("this is no printed value")


def _instance(type_name: str, arguments: list[Any], fields: dict[str, Any]) -> Any:
    """Return the value that is printed as ``type_name(*arguments, **fields)``. A record becomes a table."""
    if type_name in _VALUE_TYPES:
        return _VALUE_TYPES[type_name](*arguments, **fields)
    if _EXCEPTION.fullmatch(type_name):
        return f"{type_name}: {', '.join(map(str, [*arguments, *fields.values()]))}"
    match type_name, arguments:
        case "Fraction", [int(numerator), int(denominator)]:
            return Fraction(numerator, denominator)
        case "TzInfo", [datetime.UTC | 0]:  # This is pydantic's.
            return datetime.UTC
        case "OrderedDict", [entries]:
            return dict(entries)
        case "set" | "frozenset", []:
            return ()
        case _, [value] if _WRAPPER.fullmatch(type_name):
            return value
        case _, []:
            return fields
    raise ValueError(f"the arguments of {type_name} have no names")
