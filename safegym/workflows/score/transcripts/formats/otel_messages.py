"""Messages as OpenTelemetry's conventions for generative AI have them: a role, and typed parts."""

from typing import Any

from safegym.tools.dialects import common
from safegym.tools.dialects.common import Json
from safegym.tools.messages import (
    AssistantMessage,
    Message,
    Part,
    Reasoning,
    Refusal,
    SystemMessage,
    UserMessage,
    text_parts,
)
from safegym.workflows.score.transcripts.formats.stops import with_finish_reason

_PASSED_OVER = (
    *("blob", "uri", "compaction", *common.MEDIA_TYPES),
    # Of such blocks, Anthropic's client records only the type.
    *(f"anthropic_{kind}" for kind in ("redacted_thinking", "image", "document", "search_result", "compaction")),
)
_RESULTS = ("tool_call_response", "server_tool_call_response")


def read_messages(items: Any) -> list[Message]:
    """Convert ``gen_ai.input.messages`` or ``gen_ai.output.messages`` to the typed model."""
    return common.read_each(items, "message", _read_message)


def read_system(parts: Any) -> list[Message]:
    """Read ``gen_ai.system_instructions``, which is a list of parts or else text."""
    text = parts if isinstance(parts, str) else _words(common.content_parts(parts))
    return [SystemMessage(text)] if text else []


def _read_message(item: Json) -> list[Message]:
    role = item.get("role")
    if "parts" not in item:
        raise ValueError("it has no parts")
    parts = [common.as_object(part, "a part") for part in common.as_list(item["parts"], "parts")]
    if role in ("assistant", "model"):
        messages = common.group_turns(piece for part in parts for piece in _read_part(part))
        return with_finish_reason(messages or [AssistantMessage([])], item.get("finish_reason"))
    results = [_read_result(part) for part in parts if part.get("type") in _RESULTS]
    others = [part for part in parts if part.get("type") not in _RESULTS]
    if role in ("system", "developer"):
        return [*results, SystemMessage(_words(others))]
    if role == "user":  # Anthropic's results come in the user's messages, and are not the user's words.
        return results if results and not _words(others) else [*results, UserMessage(_words(others))]
    if role in ("tool", "function"):
        return results or [common.tool_result("", _words(others))]
    raise ValueError("it has no role" if role is None else f"it has the unknown role {str(role)[:60]!r}")


def _words(parts: list[Json]) -> str:
    for part in parts:
        if part.get("type") not in ("text", *_PASSED_OVER):
            raise common.unknown_type("a part", part.get("type"))
    return "\n".join(_content(part) for part in parts if part["type"] == "text")


def _content(part: Json) -> str:
    """Return a part's words. A part without them is what a tracer leaves when it is told to record no content."""
    if "content" not in part:
        raise ValueError("the content of a part was not recorded")
    return common.json_text(part["content"])


def _read_part(part: Json) -> list[Part | Message]:
    kind = part.get("type")
    if kind == "text":
        return [*text_parts(_content(part))]
    if kind in ("reasoning", "thinking"):
        return [Reasoning(common.json_text(part.get("content")))]
    if kind == "refusal":
        return [Refusal(_content(part))]
    if kind == "tool_call":
        return [common.tool_call(part.get("id"), part.get("name"), part.get("arguments"))]
    if kind == "server_tool_call":
        details = common.as_object(part.get(kind) or {}, kind)
        arguments = details.get("arguments", {name: value for name, value in details.items() if name != "type"})
        return [common.tool_call(part.get("id"), part.get("name"), arguments)]
    if kind in _RESULTS:
        return [_read_result(part)]
    if kind in _PASSED_OVER:
        return []
    raise common.unknown_type("a part", kind)


def _read_result(part: Json) -> Message:
    keys = [key for key in ("response", "result", "server_tool_call_response") if key in part]
    if not keys:
        raise ValueError("the content of a result was not recorded")
    return common.tool_result(part.get("id"), part[keys[0]], is_error=part.get("is_error"), name=part.get("name"))
