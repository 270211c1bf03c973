"""The samples and messages of Inspect AI, as JSON values."""

from typing import Any

from safegym.core.tools.dialects import common
from safegym.core.tools.dialects.common import Json
from safegym.core.tools.messages import (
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
from safegym.workflows.logs.transcripts.conversation import Conversation, ToolRun

_PASSED_OVER = ("image", "audio", "video", "document", "data")
_STOPS: dict[str, Stop] = {"max_tokens": "cut_off", "model_length": "cut_off", "content_filter": "filtered"}


def is_sample(record: Json) -> bool:
    return record.keys() >= {"id", "epoch", "messages"}


def is_message(item: Json) -> bool:
    """Whether only Inspect writes such a message. It gives a call's function as a name, where others have a table."""
    calls = item.get("tool_calls")
    first_call = calls[0] if isinstance(calls, list) and calls else None
    names_function = isinstance(first_call, dict) and isinstance(first_call.get("function"), str)
    return names_function or item.get("source") in ("input", "generate")


def read_sample(sample: Json, where: str) -> Conversation:
    """Read a sample: its messages, the tools that its models were offered, and every tool that ran."""
    conversation = Conversation(where, has_ended=True)
    try:
        conversation.messages = read_messages(sample["messages"])
        events = [common.as_object(event, "an event") for event in common.as_list(sample.get("events"), "events")]
        offers = (event.get("tools") for event in events if event.get("event") == "model")
        definitions = (tool for offer in offers for tool in common.read_each(offer, "tool", _read_tool))
        conversation.tools = list({definition.name: definition for definition in definitions}.values())
        conversation.runs = [_read_run(event) for event in events if event.get("event") == "tool"]
        _drop_submission(conversation)
        _read_ending(sample, conversation)
    except ValueError as error:
        conversation.unreadable = str(error)
    return conversation


def read_messages(items: Any) -> list[Message]:
    return common.read_each(items, "message", _read_message)


def _read_message(item: Json) -> list[Message]:
    role = item.get("role")
    if role == "assistant":
        pieces = [piece for part in common.content_parts(item.get("content")) for piece in _read_part(part)]
        pieces += common.read_each(item.get("tool_calls"), "call", lambda call: [_read_call(call)])
        return common.group_turns(pieces) or [AssistantMessage([])]
    if role == "tool":
        return [_read_result(item.get("tool_call_id"), item.get("function"), item.get("content"), item.get("error"))]
    if role == "system":
        return [SystemMessage(_words(item.get("content")))]
    if role == "user":  # One with ids of calls carries what their tools returned, and is not the user's.
        return [] if item.get("tool_call_id") else [UserMessage(_words(item.get("content")))]
    raise ValueError("it has no role" if role is None else f"it has the unknown role {str(role)[:60]!r}")


def _words(content: Any) -> str:
    return common.plain_text([part for part in common.content_parts(content) if part.get("type") not in _PASSED_OVER])


def _read_part(part: Json) -> list[Part | Message]:
    kind = part.get("type")
    if kind == "text":
        text = common.plain_text(part)
        return [Refusal(text)] if part.get("refusal") else [*text_parts(text)]
    if kind == "reasoning":
        return [Reasoning(common.json_text(part.get("reasoning")))]
    if kind == "tool_use":  # The provider ran this tool itself.
        call = common.tool_call(part.get("id"), part.get("name"), part.get("arguments"))
        return [call, common.tool_result(call.id, part.get("error") or part.get("result"), is_error=part.get("error"))]
    if kind in _PASSED_OVER:
        return []
    raise common.unknown_type("a part", kind)


def _read_call(call: Json) -> ToolCall:
    if call.get("parse_error"):  # Inspect keeps the error in place of arguments that were no JSON.
        return ToolCall(common.as_id(call.get("id")), common.as_id(call.get("function")), str(call["parse_error"]))
    return common.tool_call(call.get("id"), call.get("function"), call.get("arguments"))


def _read_result(call_id: Any, name: Any, content: Any, error: Any) -> ToolResult:
    if error:
        return common.tool_result(call_id, common.as_object(error, "error").get("message"), is_error=True, name=name)
    text = _words(content) if isinstance(content, list | dict) else common.json_text(content)
    return common.tool_result(call_id, text, name=name)


def _read_tool(definition: Json) -> list[common.ToolDefinition]:
    return [common.function_definition(definition, definition.get("parameters"))]


def _read_run(event: Json) -> ToolRun:
    call = common.tool_call(event.get("id"), event.get("function"), event.get("arguments"))
    return ToolRun(call, _read_result(call.id, call.name, event.get("result"), event.get("error")))


def _drop_submission(conversation: Conversation) -> None:
    """Inspect's ``react`` agent ends with a tool's call, and turns that call into the text of its last turn."""
    turns = [message for message in conversation.messages if isinstance(message, AssistantMessage)]
    shown = {(call.id, call.name) for turn in turns for call in turn.calls}
    conversation.runs = [
        run
        for run in conversation.runs
        if (run.call.id, run.call.name) in shown or not any(_is_submission(run, turn.text) for turn in turns)
    ]


def _is_submission(run: ToolRun, text: str) -> bool:
    answer = run.result.text if run.result else None
    return answer is not None and run.call.parsed_arguments() == {"answer": answer} and answer in text


def _read_ending(sample: Json, conversation: Conversation) -> None:
    if sample.get("error"):
        reason = common.as_object(sample["error"], "error").get("message")
        conversation.broken_off = f"the sample ended in an error: {reason!s:.200}"
    elif sample.get("limit"):
        conversation.broken_off = (
            f"the sample reached its {common.as_object(sample['limit'], 'limit').get('type')} limit"
        )
    choices = common.as_list(common.as_object(sample.get("output") or {}, "output").get("choices"), "choices")
    reason = str(common.as_object(choices[0], "a choice").get("stop_reason")) if choices else ""
    if reason in _STOPS:
        conversation.messages = common.with_stop(conversation.messages, _STOPS[reason], reason)
    scores = list(common.as_object(sample.get("scores") or {}, "scores").values())
    if len(scores) == 1:  # Of several, nothing says which one is for the task.
        value = common.as_object(scores[0], "a score").get("value")
        conversation.success = {"C": True, "I": False}.get(value) if isinstance(value, str) else None
