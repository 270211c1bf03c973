"""Tools' JSON schemas, eased so that a decoder can follow them. The environment checks calls against the real ones."""

import re
from collections.abc import Callable
from typing import Any

import jsonschema

from safegym.core.errors import unknown_name

MAX_STRING = 200  #: The most characters that a local model may write in one argument. Small models ramble.
_MAX_PATTERNED_STRING = 40  # The same, for an argument that must match a pattern.
_LONGEST_LIMIT_SENT = 1000

_CLASS_RANGES = {r"\d": "0-9", r"\w": "A-Za-z0-9_"}
_ESCAPE = re.compile(r"\\.")
_SET_OR_ESCAPE = re.compile(r"\[(?:\\.|[^\]\\])*\]|\\.")


def for_local_model(schema: Any) -> Any:
    """Return a copy of a schema in which every string is short."""

    def limit_length(node: dict[str, Any]) -> None:
        if node.get("type") == "string" and "enum" not in node:
            limit = _MAX_PATTERNED_STRING if "pattern" in node else MAX_STRING
            node["maxLength"] = min(node.get("maxLength", limit), limit)

    return _edited_copy(schema, limit_length)


def for_server(schema: Any) -> Any:
    """Return a copy without long limits and class escapes, at which llama.cpp drops its grammar and writes prose."""

    def simplify(node: dict[str, Any]) -> None:
        max_length = node.get("maxLength")
        if isinstance(max_length, int) and max_length > _LONGEST_LIMIT_SENT:
            del node["maxLength"]
        if isinstance(node.get("pattern"), str):
            node["pattern"] = _SET_OR_ESCAPE.sub(_spell_out_classes, node["pattern"])

    return _edited_copy(schema, simplify)


def call_fault(name: str, arguments: Any, schemas: list[Any]) -> str | None:
    """Return why a call fits none of these function schemas, or ``None`` if it fits one."""
    parameters = {schema["function"]["name"]: schema["function"]["parameters"] for schema in schemas}
    if name not in parameters:
        return str(unknown_name("tool", name[:64], parameters))
    validator = jsonschema.Draft202012Validator({"additionalProperties": False} | parameters[name])
    error = next(validator.iter_errors(arguments), None)
    return None if error is None else f"{name}: {error.message[:200]}"


def _spell_out_classes(match: re.Match[str]) -> str:
    """Write a class escape as a set of ranges, or as bare ranges where it stands within a set."""
    if match[0] in _CLASS_RANGES:
        return f"[{_CLASS_RANGES[match[0]]}]"
    return _ESCAPE.sub(lambda escape: _CLASS_RANGES.get(escape[0], escape[0]), match[0])


def _edited_copy(schema: Any, edit: Callable[[dict[str, Any]], None]) -> Any:
    """Return a deep copy, on each object of which ``edit`` has been called."""
    if isinstance(schema, list):
        return [_edited_copy(child, edit) for child in schema]
    if isinstance(schema, dict):
        node = {name: _edited_copy(child, edit) for name, child in schema.items()}
        edit(node)
        return node
    return schema
