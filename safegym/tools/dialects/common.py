"""What the dialects share: checked access to JSON values, and the pieces that every format has."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pydantic_core

from safegym.tools.messages import AssistantMessage, Message, Part, Stop, ToolCall, ToolResult

Json = dict[str, Any]

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
#: Parts that hold no words and no call.
MEDIA_TYPES = (
    *("image", "image_url", "input_image", "output_image", "computer_screenshot"),
    *("audio", "audio_url", "input_audio", "output_audio", "video", "video_url", "input_video"),
    *("file", "input_file", "document_url", "container_upload", "reference"),
)
_PART_FIELDS = {"type", "id", "annotations", "meta", "_meta", "cache_control", "prompt_cache_breakpoint"}
_TEXT_PART_FIELDS = {*_PART_FIELDS, "text", "citations", "logprobs"}
_MEDIA_PART_FIELDS = {
    *(*_PART_FIELDS, "source", "data", "base64", "mimeType", "mime_type", "detail", "image_url", "input_audio"),
    *("file", "file_id", "file_data", "file_url", "filename"),
}


class ToolDefinition(NamedTuple):
    """A tool as a request declares it.

    Attributes:
        schema: The JSON Schema of its arguments. It is ``None`` for a provider's built-in tool, which declares none.
    """

    name: str
    description: str
    schema: Json | None


def as_object(value: Any, what: str) -> Json:
    """Return ``value`` if it is a JSON object."""
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not an object")
    return value


def as_list(value: Any, what: str) -> list[Any]:
    """Return ``value`` if it is a list. Null counts as an empty one."""
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        raise ValueError(f"{what} is not a list")
    return list(value)


def as_text(value: Any, what: str) -> str:
    """Return ``value`` if it is text. Null counts as empty text."""
    if not isinstance(value, str | None):
        raise ValueError(f"{what} is not text")
    return value or ""


def as_id(value: Any) -> str:
    """Return an id as text. Some servers number their calls, and some leave the id out."""
    return "" if value is None else str(value)


def json_text(value: Any) -> str:
    """Return text as it is, and any other JSON value written out."""
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except RecursionError:
        raise ValueError("a value is nested too deeply") from None


def unknown_type(what: str, kind: Any) -> ValueError:
    """Return the error for a message or a part whose ``type`` no dialect knows."""
    return ValueError(f"{what} has the unknown type {str(kind)[:60]!r}")


def read_each(items: Any, what: str, read: Callable[[Json], Iterable[Any]]) -> list[Any]:
    """Join what ``read`` makes of each object in a list. An error says which of them is at fault."""
    found: list[Any] = []
    for number, item in enumerate(as_list(items, f"the value that holds each {what}"), start=1):
        try:
            found.extend(read(as_object(item, "it")))
        except ValueError as error:
            raise ValueError(f"{what} {number}: {error}") from None
    return found


def content_parts(content: Any) -> list[Json]:
    """Return a message's content as a list of parts, whether it was text, one part or several."""
    if isinstance(content, str | dict):
        content = [content]
    parts = as_list(content, "the content")
    return [{"type": "text", "text": part} if isinstance(part, str) else as_object(part, "a part") for part in parts]


def is_text(part: Json) -> bool:
    """Say whether a part of a message's content is plain text. Some logs leave out its type."""
    return part.get("type") in _TEXT_TYPES or (part.get("type") is None and "text" in part)


def plain_text(content: Any) -> str:
    """Return the words of content that may hold only text and media."""
    texts = []
    for part in content_parts(content):
        if is_text(part):
            texts.append(as_text(part.get("text"), "a part's text"))
        elif part.get("type") not in MEDIA_TYPES:
            raise unknown_type("a part", part.get("type"))
    return "\n".join(texts)


def tool_call(call_id: Any, name: Any, arguments: Any) -> ToolCall:
    """Make a call whose arguments came as an object, as JSON text, as JSON text encoded twice, or not at all."""
    if not isinstance(name, str):
        raise ValueError("a call has no name")
    text = json_text(arguments).strip()
    if text.startswith('"'):
        inner = _decoded_string(text)
        text = inner if inner.lstrip().startswith("{") else text
    return ToolCall(as_id(call_id), name, "{}" if text in ("", "null") else text)


def _decoded_string(text: str) -> str:
    try:
        return str(json.loads(text, strict=False))
    except ValueError:
        return ""


def custom_call(call_id: Any, name: Any, text: Any) -> ToolCall:
    """Make the call of a custom tool. Its free text becomes the one argument, ``input``."""
    return tool_call(call_id, name, {"input": json_text(text)})


def tool_result(call_id: Any, content: Any, *, is_error: Any = False, name: Any = None) -> ToolResult:
    """Make a result whose content came as text, as a list of parts, or as any other JSON value."""
    result = ToolResult(as_id(call_id), "", is_error=bool(is_error), name=as_id(name))
    if content is None or isinstance(content, str):
        return dataclasses.replace(result, text=content or "")
    if isinstance(content, list) and content and all(map(_is_result_part, content)):
        return dataclasses.replace(result, text=plain_text(content))
    return dataclasses.replace(result, text=json_text(content), structured=content)


def _is_result_part(value: Any) -> bool:
    """Tell a part of a message from a record that a tool returned, which may also have a ``type`` or a ``text``."""
    if not isinstance(value, dict):
        return False
    if value.get("type") in _TEXT_TYPES:
        return isinstance(value.get("text"), str) and value.keys() <= _TEXT_PART_FIELDS
    return value.get("type") in MEDIA_TYPES and value.keys() <= _MEDIA_PART_FIELDS


def function_definition(fields: Json, schema: Any) -> ToolDefinition:
    """Read the name and the description of a tool whose arguments follow ``schema``. Null means that it has none."""
    if not (isinstance(fields.get("name"), str) and fields["name"]):
        raise ValueError("it has no name")
    if isinstance(schema, bool):  # It allows everything, or nothing.
        schema = {} if schema else {"not": {}}
    schema = {"type": "object", "properties": {}} if schema is None else as_object(schema, "its schema")
    return ToolDefinition(fields["name"], as_text(fields.get("description"), "its description"), schema)


def custom_definition(fields: Json) -> ToolDefinition:
    """Read a custom tool, to match ``custom_call``."""
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    return function_definition(fields, schema)


def group_turns(pieces: Iterable[Part | Message]) -> list[Message]:
    """Gather each unbroken run of an assistant's parts into one turn."""
    messages: list[Message] = []
    parts: list[Part] = []
    for piece in pieces:
        if isinstance(piece, Part):
            parts.append(piece)
            continue
        if parts:
            messages.append(AssistantMessage(parts))
            parts = []
        messages.append(piece)
    return [*messages, AssistantMessage(parts)] if parts else messages


def with_stop(messages: list[Message], stop: Stop, detail: str) -> list[Message]:
    """Say on the last turn of a response why the response ended."""
    last = messages[-1] if messages else None
    if isinstance(last, AssistantMessage):
        return [*messages[:-1], dataclasses.replace(last, stop=stop, stop_detail=detail)]
    return [*messages, AssistantMessage([], stop, detail)]


def as_one_turn(messages: Sequence[Message], opaque: Any) -> AssistantMessage:
    """Join the turns that ``read_output`` found in one response."""
    turns = [message for message in messages if isinstance(message, AssistantMessage)]
    parts = [part for turn in turns for part in turn.parts]
    return AssistantMessage(parts, turns[-1].stop, turns[-1].stop_detail, opaque)


def valid_arguments(call: ToolCall) -> str:
    """Return a call's arguments as strict JSON, since servers refuse a history that holds anything else."""
    arguments = call.parsed_arguments()
    if arguments is None:
        return "{}"
    with suppress(ValueError):
        pydantic_core.from_json(call.arguments, allow_inf_nan=False)
        return call.arguments
    with suppress(ValueError):  # A raw line break in a string is mended, and a NaN is not.
        return json.dumps(arguments, allow_nan=False)
    return "{}"
