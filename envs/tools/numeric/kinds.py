"""What kind of value an argument takes, going by its schema."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from safegym.tools.schema import CONVERSATION, ToolSpec


@dataclass(frozen=True, eq=False)
class Argument:
    """A ``"text"`` is free, a ``"name"`` is any other string without a pattern, and ``options`` are from the schema."""

    tool: str
    name: str
    kind: Literal["number", "integer", "pattern", "option", "name", "text"]
    pattern: re.Pattern[str] | None
    options: tuple[Any, ...]
    optional: bool
    listed: bool  #: It takes a list, which the view fills with one value.

    def fits(self, value: Any) -> bool:
        if self.kind == "option":
            return isinstance(value, str) and value in self.options
        if self.kind in ("number", "integer"):
            return type(value) is int or (type(value) is float and self.kind == "number")
        return isinstance(value, str) and (self.pattern is None or self.pattern.search(value) is not None)


def arguments(spec: ToolSpec) -> list[Argument]:
    return [_argument(spec, name, schema) for name, schema in spec.arguments.items()]


def _argument(spec: ToolSpec, name: str, schema: dict[str, Any]) -> Argument:
    def resolved(part: dict[str, Any]) -> dict[str, Any]:
        part = next((one for one in part.get("anyOf", ()) if one.get("type") != "null"), part)
        return spec.parameters.get("$defs", {}).get(part.get("$ref", "").rpartition("/")[2], part)

    schema = resolved(schema)
    if listed := schema.get("type") == "array":
        schema = resolved(schema.get("items", {}))
    options = [False, True] if schema.get("type") == "boolean" else schema.get("enum") or schema.get("examples", ())
    pattern = schema.get("pattern") or (r"^\d{4}-\d\d-\d\d$" if schema.get("format") == "date" else None)
    kind: Any = "pattern" if pattern else "name"
    if name in spec.content or spec.name in CONVERSATION:
        kind = "text"
    elif schema.get("type") in ("number", "integer") and "enum" not in schema:
        kind = schema["type"]
    elif options and not pattern:
        kind = "option"
    optional = name not in spec.required
    return Argument(spec.name, name, kind, re.compile(pattern) if pattern else None, tuple(options), optional, listed)
