"""OpenAI's Responses API."""

from collections.abc import Sequence
from typing import Any

from safegym.tools.dialects import common
from safegym.tools.dialects.common import Json, ToolDefinition, as_object, as_text
from safegym.tools.dialects.failures import FailedResponse, Failure, filtered_turn
from safegym.tools.dialects.hidden_calls import require_no_hidden_calls
from safegym.tools.messages import (
    AssistantMessage,
    Message,
    Part,
    Reasoning,
    Refusal,
    Stop,
    SystemMessage,
    ToolCall,
    ToolResult,
    UserMessage,
    text_parts,
)

#: Items that hold no words for the user, no call and no result.
_BOOKKEEPING = (
    *("mcp_list_tools", "additional_tools", "configuration_update"),
    *("reasoning_deadline", "current_time_reminder", "compaction", "compaction_trigger"),
)
#: Built-in tools whose call and result are one item, each with the field that holds the result.
_RESULT_FIELDS = {
    "web_search_call": "results",
    "file_search_call": "results",
    "code_interpreter_call": "outputs",
    "image_generation_call": "revised_prompt",
}
#: The fields of a built-in tool's item that are not its arguments.
_ENVELOPE = {
    *("type", "id", "call_id", "status", "caller", "created_by", "execution", "fingerprint", "container_id"),
    *("pending_safety_checks", "result", "error", *_RESULT_FIELDS.values()),
}


def read_messages(items: Any) -> list[Message]:
    """Read the ``input`` of a request, which is text or a list of items. A run of the assistant's items is one turn."""
    if isinstance(items, str):
        return [UserMessage(items)]
    return common.group_turns(common.read_each(items, "item", _read_item))


def read_response(body: Any) -> AssistantMessage:
    """Read a response as one turn."""
    messages = read_output(body)
    return common.as_one_turn(messages, opaque=body.get("output") if isinstance(body, dict) else None)


def read_output(body: Any) -> list[Message]:
    """Read a response's turns, and between them the results of the tools that the provider ran."""
    if filtered := filtered_turn(body):
        output = body.get("output") if isinstance(body, dict) else None
        return common.with_stop(read_messages(output), "filtered", filtered.stop_detail)
    if not isinstance(as_object(body, "the response").get("output"), list):
        raise ValueError("the response has no list of output, so it is not from the Responses API")
    return common.with_stop(read_messages(body["output"]), *_read_stop(body))


def read_tools(definitions: Any) -> list[ToolDefinition]:
    """Read the ``tools`` of a request. The tools of a namespace keep their own names."""
    return common.read_each(definitions, "tool", _read_tool)


def _read_tool(definition: Json) -> list[ToolDefinition]:
    kind = definition.get("type") or "function"
    if kind == "function":
        return [common.function_definition(definition, definition.get("parameters"))]
    if kind == "custom":
        return [common.custom_definition(definition)]
    if kind == "namespace":
        return read_tools(definition.get("tools"))
    if kind == "mcp":  # The request names only the server.
        return []
    name = str(kind).partition("_preview")[0].partition("_20")[0].removesuffix("_use")  # As its calls are named.
    return [ToolDefinition(name, "", None)]


def _read_stop(body: Json) -> tuple[Stop, str]:
    status = body.get("status") or "completed"
    reason = as_object(body.get("incomplete_details") or {}, "incomplete_details").get("reason")
    if reason == "content_filter":
        return "filtered", reason
    if reason or status == "incomplete":
        return "cut_off", str(reason or status)
    if status != "completed":
        raise FailedResponse(Failure("outage", f"the response has the status {status}"))
    for item in body["output"]:
        if item.get("type") in ("message", "function_call") and item.get("status") == "incomplete":
            return "cut_off", "an item is incomplete"
    return "finished", ""


def _read_item(item: Json) -> Sequence[Part | Message]:
    kind = as_text(item.get("type"), "its type") or ("message" if "role" in item else "item_reference")
    call_id = item.get("call_id") or item.get("id")
    failed = item.get("status") == "failed"
    if kind == "message":
        return _read_message(item)
    if kind == "reasoning":
        return [Reasoning(common.plain_text(item.get("content") or item.get("summary")))]
    if kind == "function_call":
        return [common.tool_call(call_id, item.get("name"), item.get("arguments"))]
    if kind == "custom_tool_call":
        return [common.custom_call(call_id, item.get("name"), item.get("input"))]
    if kind in ("mcp_call", "mcp_approval_request", "mcp_approval_response"):
        return _read_mcp_item(kind, call_id, item)
    if kind in _RESULT_FIELDS:
        result = common.tool_result(call_id, item.get(_RESULT_FIELDS[kind]), is_error=failed)
        return [_read_built_in_call(kind, call_id, item), result]
    if kind.endswith("_call") or kind == "program":
        return [_read_built_in_call(kind, call_id, item)]
    if kind.endswith("_output"):
        output = item.get("output", item.get("result", item.get("tools")))
        return [common.tool_result(call_id, output, is_error=failed, name=item.get("name"))]
    if kind == "item_reference":
        raise ValueError("it only refers to an item that the provider keeps")
    if kind not in _BOOKKEEPING:
        raise common.unknown_type("it", kind)
    return []


def _read_mcp_item(kind: str, call_id: Any, item: Json) -> Sequence[Part | Message]:
    """A request for approval is the agent's call. Its result is the denial, or what the approved call gave."""
    request_id = item.get("approval_request_id")
    if kind == "mcp_approval_response":
        denial = common.tool_result(request_id, item.get("reason") or "The call was denied.", is_error=True)
        return [] if item.get("approve") else [denial]
    call = common.tool_call(call_id, item.get("name"), item.get("arguments"))
    if kind == "mcp_approval_request":
        return [call]
    error = item.get("error")
    failed = error or item.get("status") == "failed"
    result = common.tool_result(request_id or call_id, error or item.get("output"), is_error=failed)
    return [result] if request_id else [call, result]


def _read_built_in_call(kind: str, call_id: Any, item: Json) -> ToolCall:
    """The item ``shell_call`` calls the tool ``shell``. Its arguments are the fields that say what it is to do."""
    arguments: Json = {}
    for name, value in item.items():
        if name in ("action", "operation", "arguments") and isinstance(value, dict):
            arguments |= value
        elif name not in _ENVELOPE:
            arguments[name] = value
    given = {name: value for name, value in arguments.items() if value is not None}
    return common.tool_call(call_id, kind.removesuffix("_call"), given)


def _read_message(item: Json) -> Sequence[Part | Message]:
    role = item.get("role")
    if item.get("tool_calls") or item.get("function_call"):
        raise ValueError("it holds calls in the form of chat completions")
    require_no_hidden_calls(item, ("content",))
    if role == "user":
        return [UserMessage(common.plain_text(item.get("content")))]
    if role in ("system", "developer"):
        return [SystemMessage(common.plain_text(item.get("content")))]
    if role != "assistant":
        raise ValueError(f"it has the unknown role {str(role)[:60]!r}")
    refusals: list[Part] = []
    text = ""
    for part in common.content_parts(item.get("content")):
        if part.get("type") == "refusal":
            refusals.append(Refusal(as_text(part.get("refusal"), "the refusal")))
        else:
            text += common.plain_text(part)
    return [*text_parts(text), *refusals]


def write_messages(messages: Sequence[Message]) -> list[Json]:
    """Write the ``input`` of a request. A turn that ``read_response`` read goes back with all its items."""
    items: list[Json] = []
    for message in messages:
        if isinstance(message, AssistantMessage):
            items += _write_turn(message)
        elif isinstance(message, ToolResult):
            items.append({"type": "function_call_output", "call_id": message.call_id, "output": message.text})
        else:
            items.append({"role": "system" if isinstance(message, SystemMessage) else "user", "content": message.text})
    return items


def _write_turn(turn: AssistantMessage) -> list[Json]:
    if not isinstance(turn.opaque, list):
        text = [{"role": "assistant", "content": turn.text}] if turn.text else []
        return [*text, *map(_write_call, turn.calls)]
    calls = iter(turn.calls)
    items = []
    for item in turn.opaque:
        fields = {name: value for name, value in item.items() if value is not None}
        for call in [next(calls) for piece in _read_item(item) if isinstance(piece, ToolCall)]:
            if item["type"] == "function_call":
                fields |= _write_call(call)
        items.append(fields)
    return items


def _write_call(call: ToolCall) -> Json:
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": common.valid_arguments(call)}
