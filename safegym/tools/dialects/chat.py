"""OpenAI's chat completions, with what compatible servers add to them."""

from collections.abc import Sequence
from typing import Any

from safegym.tools.dialects import common
from safegym.tools.dialects.common import Json, ToolDefinition, as_list, as_object, as_text
from safegym.tools.dialects.failures import FailedResponse, Failure, filtered_turn
from safegym.tools.dialects.hidden_calls import require_no_hidden_calls
from safegym.tools.markup import unparsed_call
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

# The values of ``finish_reason``. One that is not listed counts as a cut, since the turn may not be whole.
_CALLING = ("tool_calls", "tool_call", "function_call", "tool_use")
_FINISHED = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete", "completed", *_CALLING)
_FILTERED = (
    *("content_filter", "content_filtered", "refusal", "sensitive", "guardrail_intervened"),
    *("safety", "recitation", "prohibited_content", "blocklist", "spii"),
)
_BROKEN_OFF = ("error", "abort", "network_error", "insufficient_system_resource")

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_KNOWN_FIELDS = {"role", "content", "refusal", "tool_calls", "function_call", "name", "annotations", *_REASONING_FIELDS}


def read_messages(items: Any) -> list[Message]:
    """Read the ``messages`` of a request."""
    return common.read_each(items, "message", lambda item: [_read_message(item)])


def read_response(body: Any) -> AssistantMessage:
    """Read the first choice of a chat completion."""
    if filtered := filtered_turn(body):
        return filtered
    if "choices" not in as_object(body, "the response"):
        raise ValueError("the response has no choices, so it is no chat completion")
    choices = as_list(body["choices"], "choices")
    if not choices:
        raise FailedResponse(Failure("outage", "the list of choices is empty"))
    choice = as_object(choices[0], "the choice")
    filtered = filtered_turn(choice)
    message = as_object(choice.get("message") or {}, "the choice's message")
    turn = AssistantMessage(_read_parts(message))
    require_no_hidden_calls(choice, ("message", "logprobs", "error"), turn.calls)
    stop, detail = (filtered.stop, filtered.stop_detail) if filtered else _read_stop(choice, turn)
    if stop == "finished" and "message" not in choice:
        raise ValueError("the choice has no message")
    return AssistantMessage(turn.parts, stop, detail, opaque=message)


def read_output(body: Any) -> list[Message]:
    """Read a chat completion as a list of messages. It holds one turn, as this format has no server-side results."""
    return [read_response(body)]


def read_tools(definitions: Any) -> list[ToolDefinition]:
    """Read the ``tools`` of a request, or its older ``functions``."""
    return common.read_each(definitions, "tool", lambda definition: [_read_tool(definition)])


def _read_tool(definition: Json) -> ToolDefinition:
    kind = definition.get("type") or "function"
    if kind == "custom":
        return common.custom_definition(as_object(definition.get("custom", definition), "custom"))
    if kind != "function" and "function" not in definition:
        return ToolDefinition(str(kind), "", None)
    function = as_object(definition.get("function", definition), "function")
    return common.function_definition(function, function.get("parameters"))


def _read_message(item: Json) -> Message:
    role = item.get("role")
    if role == "assistant":
        return AssistantMessage(_read_parts(item))
    if item.get("tool_calls") or item.get("function_call"):
        raise ValueError("it holds calls, and its role is not assistant")
    if role in ("tool", "function"):  # Its further fields may repeat the call that it answers.
        is_error = item.get("is_error") or item.get("status") == "error"
        name = item.get("name") or item.get("tool_name")
        return common.tool_result(item.get("tool_call_id"), item.get("content"), is_error=is_error, name=name)
    require_no_hidden_calls(item, _KNOWN_FIELDS)
    if role in ("system", "developer"):
        return SystemMessage(common.plain_text(item.get("content")))
    if role == "user":
        return UserMessage(common.plain_text(item.get("content")))
    raise ValueError("it has no role" if role is None else f"it has the unknown role {str(role)[:60]!r}")


def _read_parts(message: Json) -> list[Part]:
    parts: list[Part] = []
    reasoning = next((message[name] for name in _REASONING_FIELDS if message.get(name)), None)
    if reasoning:
        parts.append(Reasoning(common.json_text(reasoning)))
    parts += _read_content(message.get("content"))
    audio = message.get("audio")
    if isinstance(audio, dict):
        parts += text_parts(as_text(audio.get("transcript"), "the audio's transcript"))
    if refusal := as_text(message.get("refusal"), "the refusal"):
        parts.append(Refusal(refusal))
    calls = common.read_each(message.get("tool_calls"), "call", lambda call: [_read_call(call)])
    if message.get("function_call"):
        older_call = _read_call({"function": message["function_call"]})
        is_repeated = any((call.name, call.arguments) == (older_call.name, older_call.arguments) for call in calls)
        calls += [] if is_repeated else [older_call]
    require_no_hidden_calls(message, _KNOWN_FIELDS, calls)
    return [*parts, *calls]


def _read_content(content: Any) -> list[Part]:
    """Parts of text are joined before they are read, as a word or a tag may be split between two of them."""
    parts: list[Part] = []
    text = ""
    for part in common.content_parts(content):
        kind = part.get("type")
        if common.is_text(part):
            text += as_text(part.get("text"), "a part's text")
        elif kind == "refusal":
            parts.append(Refusal(as_text(part.get("refusal"), "the refusal")))
        elif kind in ("thinking", "reasoning", "redacted_thinking"):
            thought = part.get(kind) or part.get("text") or part.get("summary")
            parts.append(Reasoning(common.plain_text(thought)))
        elif kind not in common.MEDIA_TYPES:
            raise common.unknown_type("a part", kind)
    return [*parts, *text_parts(text)]


def _read_call(call: Json) -> ToolCall:
    if call.get("custom"):
        custom = as_object(call["custom"], "custom")
        return common.custom_call(call.get("id"), custom.get("name"), custom.get("input"))
    function = as_object(call.get("function"), "its function")
    return common.tool_call(call.get("id"), function.get("name"), function.get("arguments", function.get("parameters")))


def _read_stop(choice: Json, turn: AssistantMessage) -> tuple[Stop, str]:
    reason = as_text(choice.get("finish_reason"), "finish_reason")
    code = reason.partition(":")[0].lower()  # Gemini adds its own code, as in "content_filter: OTHER".
    native_code = str(choice.get("native_finish_reason")).lower()  # OpenRouter's copy of the provider's reason.
    if code in _FILTERED or native_code in _FILTERED:
        return "filtered", reason if code in _FILTERED else native_code
    if native_code == "malformed_function_call":
        return "cut_off", native_code
    if code in _BROKEN_OFF:
        raise FailedResponse(Failure("outage", f"the server broke off the reply, with the finish_reason {reason}"))
    if code in _FINISHED and native_code in ("length", "max_tokens", "max_output_tokens"):
        return "cut_off", native_code
    return read_finish_reason(reason, turn)


def read_finish_reason(reason: str, turn: AssistantMessage) -> tuple[Stop, str]:
    """Return what a ``finish_reason`` says of ``turn``, with the provider's words if the turn did not finish."""
    code = reason.partition(":")[0].lower()
    if code in _FILTERED:
        return "filtered", reason
    if code not in _FINISHED:
        return "cut_off", reason
    if code in _CALLING and not turn.calls and unparsed_call(turn.text, ()) is None:
        return "cut_off", "the model made calls, and the server sent none"
    return "finished", ""


def write_messages(messages: Sequence[Message]) -> list[Json]:
    """Write the ``messages`` of a request. A turn that ``read_response`` read goes back with all its fields."""
    return [_write_message(message) for message in messages]


def _write_message(message: Message) -> Json:
    if isinstance(message, ToolResult):
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
    if isinstance(message, AssistantMessage):
        return _write_turn(message)
    return {"role": "system" if isinstance(message, SystemMessage) else "user", "content": message.text}


def _write_turn(turn: AssistantMessage) -> Json:
    received: Json = turn.opaque if isinstance(turn.opaque, dict) else {"content": turn.text or None}
    # Strict servers send empty fields that they do not accept back.
    fields = {name: value for name, value in received.items() if value not in (None, [])}
    fields |= {"role": "assistant", "content": fields.get("content")}
    fields.pop("function_call", None)  # It goes back among ``tool_calls``, where a result can refer to it.
    received_calls = fields.pop("tool_calls", [])
    received_calls = received_calls + [{}] * (len(turn.calls) - len(received_calls))
    if turn.calls:
        fields["tool_calls"] = list(map(_write_call, turn.calls, received_calls))
    return fields


def _write_call(call: ToolCall, received: Json) -> Json:
    fields = {name: value for name, value in received.items() if value is not None}
    if "custom" in fields:
        return fields | {"id": call.id}
    function = {"name": call.name, "arguments": common.valid_arguments(call)}
    return fields | {"id": call.id, "type": "function", "function": (fields.get("function") or {}) | function}
