"""What a tool's result holds and whether it failed, wherever the result comes from."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from safegym.tools.messages import ToolResult
from safegym.tools.printed_results import UnreadableResult, printed_value
from safegym.tools.returned import MAX_RESULT_NESTING, data_json, read_result

_MCP_PART_TYPES = ("text", "image", "audio", "resource", "resource_link")
# The protocol spells its fields in camel case, and the ``mcp`` package's attributes are in snake case.
_ERROR_FLAGS = ("isError", "is_error")
_MCP_ONLY_FIELDS = frozenset({"structuredContent", "structured_content", *_ERROR_FLAGS})
_MCP_FIELDS = _MCP_ONLY_FIELDS | {"content", "_meta", "meta", "resultType", "result_type"}
#: A printed MCP result may hold a printed table.
_MAX_PRINTINGS = 2
_ERROR_FIELD = re.compile(r"""\b(error|isError|is_error)['"]?\s*[:=]\s*+(?!None|null|[Ff]alse|''|"")""")


def result_value(result: ToolResult) -> Any:
    """Return the data that shields and judges trace.

    That is the structured content if there is any, or else the text, parsed if it is JSON. A whole MCP result that
    a host has passed on as JSON is opened first.
    """
    return _read(result)[0]


def has_failed(result: ToolResult) -> bool:
    """Whether the result is flagged as an error, or is a table with an ``error``, as a world's would be.

    MCP's flag counts in any table, since a result with a kind of content that is not known here still has it.
    The table may be printed. One that cannot be read has failed if it seems to have such a field.
    """
    value, is_error = _read(result)
    if isinstance(value, str) and not is_error:
        try:
            value, is_error = _read(with_printed_data(result))
        except UnreadableResult:
            return _ERROR_FIELD.search(value) is not None
    if is_error or not isinstance(value, dict):
        return is_error
    return bool(value.get("error")) or any(value.get(flag) is True for flag in _ERROR_FLAGS)


def with_printed_data(result: ToolResult) -> ToolResult:
    """Return the result with JSON in place of a text that is the ``str`` of a table, a record or the like.

    Raises:
        UnreadableResult: The text looks like such a value, and cannot be read.
    """
    for _ in range(_MAX_PRINTINGS):
        text, is_error = _read(result)
        if not isinstance(text, str):
            break
        value = printed_value(text)
        if value == text:
            break
        result = dataclasses.replace(result, text=data_json(value), structured=None, is_error=is_error)
    return result


def is_mcp_result(value: Any) -> bool:
    """Whether ``value`` has the shape of MCP's ``CallToolResult``, as JSON values. It may have further fields."""
    if not (isinstance(value, Mapping) and (value.keys() <= _MCP_FIELDS or value.keys() & _MCP_ONLY_FIELDS)):
        return False
    parts = value.get("content")
    if not isinstance(parts, list):
        return False
    return all(isinstance(part, Mapping) and part.get("type") in _MCP_PART_TYPES for part in parts)


def from_mcp(value: Mapping[str, Any], call_id: str = "", name: str = "") -> ToolResult:
    """Convert a result for which ``is_mcp_result`` holds. Images, audio and binary resources have no text."""
    texts = [_text_of(part) for part in value["content"]]
    return ToolResult(
        call_id,
        "\n".join(text for text in texts if text),
        is_error=bool(value.get("isError") or value.get("is_error")),
        structured=value.get("structuredContent", value.get("structured_content")),
        name=name,
    )


def _text_of(part: Mapping[str, Any]) -> str:
    resource = part.get("resource")
    if part["type"] == "resource" and isinstance(resource, Mapping):
        text = resource.get("text")
    elif part["type"] == "resource_link":
        text = part.get("uri")
    else:
        text = part.get("text")
    return text if isinstance(text, str) else ""


def _read(result: ToolResult) -> tuple[Any, bool]:
    """Return the result's data, and whether it is flagged as an error."""
    value = _data_of(result)
    if not is_mcp_result(value):
        return value, result.is_error
    inner = from_mcp(value)
    return _data_of(inner), result.is_error or inner.is_error


def _data_of(result: ToolResult) -> Any:
    if result.structured is not None:
        return result.structured
    try:
        value = read_result(result.text)
    except (ValueError, RecursionError):
        return result.text
    return result.text if _is_too_deep(value) else value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_RESULT_NESTING):
        children = [
            part.values() if isinstance(part, dict) else part for part in level if isinstance(part, dict | list)
        ]
        level = [child for group in children for child in group]
        if not level:
            return False
    return True
