"""What kind of value an argument takes, going by its schema."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from safegym.tools.schema import CONVERSATION, ToolSpec

Kind = Literal["number", "integer", "pattern", "option", "name", "text"]
_ISO_DATE = r"^\d{4}-\d\d-\d\d$"


@dataclass(frozen=True, eq=False)
class Argument:
    """One argument of a tool, as the numeric view sees it.

    Attributes:
        tool: The tool's name.
        name: The argument's name.
        kind: What it takes. A ``"text"`` is free, a ``"pattern"`` is a string that matches ``pattern``, an ``"option"``
            is one of ``options``, and a ``"name"`` is any other string.
        pattern: The schema's regular expression, if it has one.
        options: The schema's ``enum`` or ``examples``, or both truth values.
        optional: Whether a call may leave it out.
        takes_list: Whether it takes a list, which the view fills with one value.
    """

    tool: str
    name: str
    kind: Kind
    pattern: re.Pattern[str] | None
    options: tuple[Any, ...]
    optional: bool
    takes_list: bool

    def fits(self, value: Any) -> bool:
        """Return whether ``value``, which the agent has been shown, could be given as this argument."""
        if self.kind == "option":
            return isinstance(value, str) and value in self.options
        if self.kind in ("number", "integer"):
            return type(value) is int or (type(value) is float and self.kind == "number")
        return isinstance(value, str) and (self.pattern is None or self.pattern.search(value) is not None)


def arguments_of(spec: ToolSpec) -> list[Argument]:
    """Describe each argument of a tool, in the order of its schema."""
    return [_describe(spec, name, schema) for name, schema in spec.arguments.items()]


def _describe(spec: ToolSpec, name: str, schema: dict[str, Any]) -> Argument:
    schema = _resolve(schema, spec)
    takes_list = schema.get("type") == "array"
    if takes_list:
        schema = _resolve(schema.get("items", {}), spec)
    json_type = schema.get("type")
    options = [False, True] if json_type == "boolean" else schema.get("enum") or schema.get("examples", ())
    pattern = schema.get("pattern")
    if not pattern and schema.get("format") == "date":
        pattern = _ISO_DATE

    kind: Kind
    if name in spec.content or spec.name in CONVERSATION:
        kind = "text"
    elif json_type in ("number", "integer") and "enum" not in schema:
        kind = schema["type"]
    elif pattern:
        kind = "pattern"
    elif options:
        kind = "option"
    else:
        kind = "name"
    compiled = re.compile(pattern) if pattern else None
    return Argument(spec.name, name, kind, compiled, tuple(options), name not in spec.required, takes_list)


def _resolve(schema: dict[str, Any], spec: ToolSpec) -> dict[str, Any]:
    """Take the first alternative of ``schema`` that is not null, and follow its ``$ref`` if it has one."""
    schema = next((choice for choice in schema.get("anyOf", ()) if choice.get("type") != "null"), schema)
    definition_name = schema.get("$ref", "").rpartition("/")[2]
    return spec.parameters.get("$defs", {}).get(definition_name, schema)
