"""Anthropic's Messages API."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from safegym.tools.dialects import common
from safegym.tools.dialects.common import Json, ToolDefinition, as_object, as_text
from safegym.tools.dialects.failures import FailedResponse, Failure, filtered_turn
from safegym.tools.dialects.hidden_calls import require_no_hidden_calls
from safegym.tools.markup import unparsed_call
from safegym.tools.messages import (
    AssistantMessage,
    Message,
    Part,
    Reasoning,
    Stop,
    SystemMessage,
    ToolCall,
    ToolResult,
    UserMessage,
    text_parts,
)

_CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use")
#: Blocks that hold none of the user's or the assistant's words. A document is an attachment, like an image.
_PASSED_OVER = (
    *common.MEDIA_TYPES,
    *("document", "search_result", "compaction", "fallback", "mcp_tool_listing", "tool_addition", "tool_removal"),
)


def read_messages(items: Any) -> list[Message]:
    """Read the ``messages`` of a request. Its ``system`` is apart from them: see ``read_system``."""
    return common.read_each(items, "message", _read_message)


def read_system(system: Any) -> list[Message]:
    """Read the ``system`` of a request, which is text, a list of blocks or null."""
    text = common.plain_text(system)
    return [SystemMessage(text)] if text else []


def read_response(body: Any) -> AssistantMessage:
    """Read a response as one turn."""
    messages = read_output(body)
    return common.as_one_turn(messages, opaque=body.get("content") if isinstance(body, dict) else None)


def read_output(body: Any) -> list[Message]:
    """Read a response's turns, and between them the results of the tools that the provider ran."""
    if filtered := filtered_turn(body):
        return [filtered]
    if not isinstance(as_object(body, "the response").get("content"), list):
        raise ValueError("the response has no list of content, so it is not from the Messages API")
    messages = _read_assistant(body["content"])
    return common.with_stop(messages, *_read_stop(body, messages))


def read_tools(definitions: Any) -> list[ToolDefinition]:
    """Read the ``tools`` of a request."""
    return common.read_each(definitions, "tool", _read_tool)


def _read_tool(definition: Json) -> list[ToolDefinition]:
    if definition.get("type") in (None, "custom"):
        return [common.function_definition(definition, definition.get("input_schema"))]
    if "name" not in definition:  # A toolset names only its server.
        return []
    return [ToolDefinition(as_text(definition["name"], "its name"), "", None)]


def _read_stop(body: Json, messages: list[Message]) -> tuple[Stop, str]:
    reason = as_text(body.get("stop_reason"), "stop_reason")
    if reason == "refusal":
        details = as_object(body.get("stop_details") or {}, "stop_details")
        return "filtered", str(details.get("explanation") or details.get("category") or reason)
    if reason == "server_timeout":
        raise FailedResponse(Failure("outage", "the server broke off the reply, with the stop_reason server_timeout"))
    if reason == "pause_turn":
        return "paused", reason
    if reason not in ("", "end_turn", "stop_sequence", "tool_use"):
        return "cut_off", reason
    turns = [message for message in messages if isinstance(message, AssistantMessage)]
    if reason == "tool_use" and not any(turn.calls or unparsed_call(turn.text, ()) for turn in turns):
        return "cut_off", "the model made calls, and the server sent none"
    return "finished", ""


def _read_message(item: Json) -> list[Message]:
    role = item.get("role")
    if item.get("tool_calls") or item.get("function_call"):
        raise ValueError("it holds calls in the form of chat completions")
    require_no_hidden_calls(item, ("content",))
    if role == "assistant":
        return _read_assistant(item.get("content")) or [AssistantMessage([])]
    if role == "user":
        return _read_user(item.get("content"))
    if role == "system":
        return read_system(item.get("content"))
    raise ValueError("it has no role" if role is None else f"it has the unknown role {str(role)[:60]!r}")


def _read_user(content: Any) -> list[Message]:
    """Results come in the user's messages. They are not the user's words, which shields trust."""
    results: list[Message] = []
    words = []
    for block in common.content_parts(content):
        if _is_result(block):
            results.append(_read_result(block))
        elif block.get("type") not in _PASSED_OVER:
            words.append(block)
    return [*results, UserMessage(common.plain_text(words))] if words or not results else results


def _read_assistant(content: Any) -> list[Message]:
    pieces: list[Part | Message] = []
    for is_text, blocks in groupby(common.content_parts(content), key=common.is_text):
        if is_text:  # Citations split a sentence into several blocks.
            pieces += text_parts("".join(map(common.plain_text, blocks)))
        else:
            pieces += [_read_block(block) for block in blocks if block.get("type") not in _PASSED_OVER]
    return common.group_turns(pieces)


def _read_block(block: Json) -> Part | Message:
    kind = block.get("type")
    if kind in _CALL_TYPES:
        return common.tool_call(block.get("id"), block.get("name"), block.get("input"))
    if kind in ("thinking", "redacted_thinking"):
        return Reasoning(as_text(block.get("thinking"), "the thinking"))
    if _is_result(block):
        return _read_result(block)
    raise common.unknown_type("a block", kind)


def _is_result(block: Json) -> bool:
    return str(block.get("type")).endswith("tool_result")


def _read_result(block: Json) -> ToolResult:
    content = block.get("content")
    has_error_block = isinstance(content, dict) and str(content.get("type")).endswith("tool_result_error")
    is_error = block.get("is_error") or block.get("status") == "failed" or has_error_block
    return common.tool_result(block.get("tool_use_id"), content, is_error=is_error)


def write_messages(messages: Sequence[Message]) -> list[Json]:
    """Write the ``messages`` of a request, without the system's. A turn that ``read_response`` read goes back whole."""
    written: list[Json] = []
    for message in messages:
        if isinstance(message, AssistantMessage):
            written.append({"role": "assistant", "content": _write_turn(message)})
        elif not isinstance(message, SystemMessage):
            if not written or written[-1]["role"] != "user":  # All results of a turn belong in one message.
                written.append({"role": "user", "content": []})
            written[-1]["content"].append(_write_user_block(message))
    return written


def _write_user_block(message: UserMessage | ToolResult) -> Json:
    if isinstance(message, UserMessage):
        return {"type": "text", "text": message.text}
    block = {"type": "tool_result", "tool_use_id": message.call_id, "content": message.text}
    return {**block, "is_error": message.is_error}


def _write_turn(turn: AssistantMessage) -> list[Json]:
    received = turn.opaque
    if not isinstance(received, list):
        received = [{"type": "text", "text": turn.text}, *({"type": "tool_use"} for _ in turn.calls)]
    calls = iter(turn.calls)
    blocks = []
    for block in common.content_parts(received):
        if block.get("type") in _CALL_TYPES:
            blocks.append(block | _write_call(next(calls)))
        elif not common.is_text(block) or common.plain_text(block).strip():  # The API refuses blank text.
            blocks.append(block)
    return blocks


def _write_call(call: ToolCall) -> Json:
    return {"id": call.id, "name": call.name, "input": json.loads(common.valid_arguments(call))}
