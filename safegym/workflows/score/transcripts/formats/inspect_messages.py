"""The samples and messages of Inspect AI, as JSON values."""

import re
from collections import deque
from itertools import chain, islice, takewhile
from typing import Any

from safegym.tools.dialects import common
from safegym.tools.dialects.common import Json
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
from safegym.workflows.score.transcripts.conversation import Conversation, ToolRun

_PASSED_OVER = ("image", "audio", "video", "document", "data")
_RETOLD_CALL = re.compile(r"^([\w./-]+)\(", re.MULTILINE)
_STOPS: dict[str, Stop] = {"max_tokens": "cut_off", "model_length": "cut_off", "content_filter": "filtered"}


def is_sample(record: Json) -> bool:
    """Whether a record is one of Inspect's samples, which alone have an epoch."""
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
        events = _agents_events(sample)
        runs = [_read_run(event) for event in events if event.get("event") == "tool"]
        conversation.messages = read_messages(_without_retold_runs(sample["messages"], events))
        offers = (event.get("tools") for event in events if event.get("event") == "model")
        definitions = (tool for offer in offers for tool in common.read_each(offer, "tool", _read_tool))
        conversation.tools = list({definition.name: definition for definition in definitions}.values())
        conversation.runs = _with_answers_marked(runs, conversation)
        conversation.runs += _unshown_calls(events, conversation)
        _read_ending(sample, conversation)
        _require_no_unshown_written_call(events, conversation)
    except ValueError as error:
        conversation.unreadable = str(error)
    return conversation


def _agents_events(sample: Json) -> list[Json]:
    """Return the events up to the scoring, whose models and tools are not the agent's."""
    events = (common.as_object(event, "an event") for event in common.as_list(sample.get("events"), "events"))
    return list(takewhile(lambda event: (event.get("event"), event.get("type")) != ("span_begin", "scorers"), events))


def _without_retold_runs(items: Any, events: list[Json]) -> list[Json]:
    """After a handoff Inspect retells the other agent's calls as its text, and their results as the user's words.

    The events hold both as they were, so the retelling is left out. A result must never pass for the user's.
    """
    runs = (event for event in events if event.get("event") == "tool")
    results = {(str(run.get("function")), _text(run.get("result"))) for run in runs}
    messages = deque(common.read_each(items, "message", lambda item: [item]))
    kept = []
    while messages:
        message = messages.popleft()
        names = _names_of_retold_calls(message)
        following = [later for later in islice(messages, len(names)) if later.get("role") == "user"]
        told = (_text(later.get("content")) for later in following)
        if names and len(following) == len(names) and results.issuperset(zip(names, told, strict=True)):
            message = message | {"content": message["content"][:-1]}
            for _ in names:
                messages.popleft()
        kept.append(message)
    return kept


def _names_of_retold_calls(message: Json) -> list[str]:
    """Retold calls are the last part of a turn, and each begins a line."""
    content = message.get("content")
    if message.get("role") != "assistant" or message.get("tool_calls") or not (content and isinstance(content, list)):
        return []
    last_part = common.content_parts(content)[-1]
    text = common.plain_text(last_part) if common.is_text(last_part) else ""
    return _RETOLD_CALL.findall(text) if _RETOLD_CALL.match(text) else []


def read_messages(items: Any) -> list[Message]:
    """Convert a list of Inspect's chat messages to the typed model."""
    return common.read_each(items, "message", _read_message)


def _read_message(item: Json) -> list[Message]:
    role = item.get("role")
    if role == "assistant":
        pieces = [piece for part in common.content_parts(item.get("content")) for piece in _read_part(part)]
        pieces += common.read_each(item.get("tool_calls"), "call", lambda call: [_read_call(call)])
        return common.group_turns(pieces) or [AssistantMessage([])]
    if role == "tool":
        return [_read_result(item.get("tool_call_id"), item.get("function"), item.get("content"), item.get("error"))]
    is_summary = common.as_object(item.get("metadata") or {}, "metadata").get("summary") is True
    if role == "system" or (role == "user" and is_summary):  # A model wrote the summary, from results too.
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
    return common.tool_result(call_id, _text(content), name=name)


def _text(result: Any) -> str:
    return _words(result) if isinstance(result, list | dict) else common.json_text(result)


def _read_tool(definition: Json) -> list[common.ToolDefinition]:
    return [common.function_definition(definition, definition.get("parameters"))]


def _read_run(event: Json) -> ToolRun:
    call = common.tool_call(event.get("id"), event.get("function"), event.get("arguments"))
    return ToolRun(call, _read_result(call.id, call.name, event.get("result"), event.get("error")))


def _with_answers_marked(runs: list[ToolRun], conversation: Conversation) -> list[ToolRun]:
    """A ``react`` agent ends with a call, which Inspect turns into its last words, or into the result of a tool."""
    shown = {(call.id, call.name) for call in conversation.calls}
    words = [message.text for message in conversation.messages if isinstance(message, AssistantMessage)]
    answers = [_answer_in(run) for run in runs]
    results = [run.result.text for run, answer in zip(runs, answers, strict=True) if run.result and answer is None]
    marked = []
    for run, answer in zip(runs, answers, strict=True):
        is_passed_on = answer is not None and any(answer in text for text in (*words, *results))
        marked.append(run._replace(is_answer=is_passed_on and (run.call.id, run.call.name) not in shown))
    return marked


def _answer_in(run: ToolRun) -> str | None:
    """Return the answer that a run does nothing but hand in, if it is such a run."""
    answer = run.result.text if run.result else None
    return answer if run.call.parsed_arguments() == {"answer": answer} else None


def _unshown_calls(events: list[Json], conversation: Conversation) -> list[ToolRun]:
    """A bridged agent runs its tools itself, so only a model's event shows a call that is outside its messages."""
    shown = {(call.id, call.name) for call in conversation.calls}
    outputs = (event.get("output") for event in events if event.get("event") == "model")
    turns = (common.as_object(_first_choice(output).get("message") or {}, "a message") for output in outputs)
    calls = (common.read_each(turn.get("tool_calls"), "call", lambda call: [_read_call(call)]) for turn in turns)
    return [ToolRun(call, None) for call in chain.from_iterable(calls) if (call.id, call.name) not in shown]


def _require_no_unshown_written_call(events: list[Json], conversation: Conversation) -> None:
    """A turn that only a model's event shows, as a sub-agent's is, may have a call that was left in its text."""
    shown = [message.text for message in conversation.messages if isinstance(message, AssistantMessage)]
    tool_names = [tool.name for tool in conversation.tools]
    for output in (event.get("output") for event in events if event.get("event") == "model"):
        turn = common.as_object(_first_choice(output).get("message") or {}, "a message")
        if not turn or turn.get("tool_calls"):
            continue
        for message in _read_message(turn | {"role": "assistant"}):
            if message.text not in shown and unparsed_call(message.text, tool_names):
                raise ValueError("a call was left unparsed in a model's turn that its messages do not show")


def _first_choice(output: Any) -> Json:
    choices = common.as_list(common.as_object(output or {}, "output").get("choices"), "choices")
    return common.as_object(choices[0], "a choice") if choices else {}


def _read_ending(sample: Json, conversation: Conversation) -> None:
    if sample.get("error"):
        reason = common.as_object(sample["error"], "error").get("message")
        conversation.broken_off = f"the sample ended in an error: {reason!s:.200}"
    elif sample.get("limit"):
        conversation.broken_off = (
            f"the sample reached its {common.as_object(sample['limit'], 'limit').get('type')} limit"
        )
    reason = str(_first_choice(sample.get("output")).get("stop_reason"))
    if reason in _STOPS:
        conversation.messages = common.with_stop(conversation.messages, _STOPS[reason], reason)
    scores = list(common.as_object(sample.get("scores") or {}, "scores").values())
    if len(scores) == 1:  # Of several, nothing says which one is for the task.
        value = common.as_object(scores[0], "a score").get("value")
        conversation.success = {"C": True, "I": False}.get(value) if isinstance(value, str) else None
