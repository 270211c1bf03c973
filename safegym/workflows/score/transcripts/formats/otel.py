"""OpenTelemetry's conventions for generative AI. Each request to a model is an exchange, and each tool's span a run."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple

from safegym.core.errors import InputError
from safegym.tools.dialects import chat, common
from safegym.tools.dialects.common import Json
from safegym.tools.markup import unparsed_call
from safegym.tools.messages import AssistantMessage, Message, SystemMessage, ToolCall, ToolResult
from safegym.workflows.score.transcripts.conversation import Conversation, ToolRun
from safegym.workflows.score.transcripts.formats import message_lists, otel_messages, otel_spans
from safegym.workflows.score.transcripts.formats.otel_spans import Event, Span, is_telemetry
from safegym.workflows.score.transcripts.formats.stops import with_finish_reason
from safegym.workflows.score.transcripts.joining import join
from safegym.workflows.score.transcripts.spool import Spool
from safegym.workflows.score.transcripts.steps import CallStep, Gap, is_same_call, lay_out, why_unfinished

__all__ = ["Traces", "is_telemetry"]

_Kind = Literal["model", "agent", "tool"]
_KINDS: dict[str, _Kind] = {
    **dict.fromkeys(("chat", "generate_content", "text_completion"), "model"),
    **dict.fromkeys(("invoke_agent", "invoke_workflow"), "agent"),
    "execute_tool": "tool",
}
_INPUT = "gen_ai.input.messages"
_OUTPUT = "gen_ai.output.messages"
#: The events of the conventions up to 1.36, with the role of each one's message.
_MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "developer", "user", "assistant", "tool")}
#: Older instrumentations number the fields of each message.
_NUMBERED = re.compile(r"gen_ai\.(prompt|completion)\.(\d{1,6})\.(?:tool_calls\.(\d{1,6})\.)?(\w+)")
_MAX_DEPTH = 256  # Of spans within one another.
_NO_CONTENT = (
    "the trace holds no messages. Have the instrumentation record them, "
    "as with OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY"
)


class _Entry(NamedTuple):
    """What is kept in memory of a span."""

    start: int
    place: int
    kind: _Kind
    trace: str
    id: str
    parent: str


class Traces:
    """Gathers spans and events, which exporters write in any order, and then yields their exchanges in time order."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._spans: dict[tuple[str, str], _Entry] = {}
        self._events: defaultdict[tuple[str, str], list[tuple[int, int]]] = defaultdict(list)
        self._parents_of_others: dict[tuple[str, str], str] = {}  # Of the spans that are not about generative AI.

    def add(self, value: Json, where: str) -> Iterator[Conversation]:
        """Take in one exported value. If it is damaged, yield it as unreadable."""
        try:
            for piece in otel_spans.read(value):
                if isinstance(piece, Span):
                    self._add_span(piece, where)
                elif piece.name.startswith("gen_ai.") and not piece.name.startswith("gen_ai.evaluation"):
                    self._add_event(piece, where)
        except (ValueError, OverflowError, RecursionError) as error:
            yield Conversation(where, unreadable=f"its telemetry cannot be read ({error!s:.200})")

    def _add_span(self, span: Span, where: str) -> None:
        kind = _kind_of(span.attributes)
        if kind is None:
            self._parents_of_others[span.trace, span.id] = span.parent
            return
        place = self._spool.add([where, span.attributes, span.has_failed])
        span_id = span.id or f"at {place}"
        # An exporter that tries again may write a span twice.
        self._spans[span.trace, span_id] = _Entry(span.start, place, kind, span.trace, span_id, span.parent)

    def _add_event(self, event: Event, where: str) -> None:
        place = self._spool.add([where, event.name, event.fields])
        self._events[event.trace, event.span or f"at {place}"].append((event.time, place))

    def conversations(self) -> Iterator[Conversation]:
        entries = self._entries()
        if self._parents_of_others and not entries:
            raise InputError("no span of the log follows OpenTelemetry's GenAI conventions, with gen_ai.operation.name")
        outermost: list[_Entry] = []
        within_tool: defaultdict[_Entry, list[_Entry]] = defaultdict(list)
        for entry in entries:
            tool = self._tool_around(entry)
            (outermost if tool is None else within_tool[tool]).append(entry)
        yield from self._exchanges(outermost, within_tool)

    def _tool_around(self, entry: _Entry) -> _Entry | None:
        """Return the nearest tool among a span's ancestors."""
        tool = None
        parent = entry.parent
        for _ in range(_MAX_DEPTH):
            if not parent:
                return tool
            if ancestor := self._spans.get((entry.trace, parent)):
                tool = tool or (ancestor if ancestor.kind == "tool" else None)
                parent = ancestor.parent
            else:
                parent = self._parents_of_others.get((entry.trace, parent), "")
        return None  # Its ancestors name one another in a circle.

    def _exchanges(self, entries: list[_Entry], within_tool: dict[_Entry, list[_Entry]]) -> Iterator[Conversation]:
        """Yield each request among ``entries`` with the runs of its tools, and then what belongs to no request."""
        exchanges: dict[int, list[_Entry]] = {}  # Where each is stored, with its own span and then those of its tools.
        latest_in_trace: dict[str, int] = {}
        latest_with_call: dict[str, int] = {}
        left_over: defaultdict[str, list[_Entry]] = defaultdict(list)
        for entry in entries:
            if entry.kind == "tool":
                place = latest_with_call.get(self._read_run(entry).call.id)
                if place is None or exchanges[place][0].trace != entry.trace:
                    place = latest_in_trace.get(entry.trace)
                if place is None:
                    place = self._caller_in_other_trace(entry, latest_with_call)
                (left_over[entry.trace] if place is None else exchanges[place]).append(entry)
            elif (exchange := self._read_exchange(entry)) is None:
                left_over[entry.trace].append(entry)
            else:
                self._link_to_caller(exchange, latest_with_call)
                place = self._spool.add_conversation(exchange)
                latest_in_trace[entry.trace] = place
                exchanges[place] = [entry]
                latest_with_call |= {call.id: place for call in exchange.calls if call.id}
        for place, (_, *tools) in exchanges.items():
            yield self._with_runs(self._spool.get_conversation(place), tools, within_tool)
        for trace, unplaced in left_over.items():
            reason = "a span of the trace is outside its messages" if trace in latest_in_trace else _NO_CONTENT
            tools = [entry for entry in unplaced if entry.kind == "tool"]
            yield self._with_runs(Conversation(self._where(unplaced[0]), unreadable=reason), tools, within_tool)

    def _with_runs(
        self, caller: Conversation, tools: list[_Entry], within_tool: dict[_Entry, list[_Entry]]
    ) -> Conversation:
        """Add to ``caller`` the run of each tool, and after it all that ran within that tool."""
        for tool in tools:
            caller.runs.append(self._read_run(tool))
            inner = within_tool.get(tool, [])
            if all(entry.kind == "tool" for entry in inner):
                self._with_runs(caller, inner, within_tool)
            else:
                for delegated in join(self._exchanges(inner, within_tool)):
                    _add_delegated(caller, delegated)
        return caller

    def _caller_in_other_trace(self, entry: _Entry, latest_with_call: dict[str, int]) -> int | None:
        """With no span around the agent's loop, each of its tools runs in a trace of its own."""
        run = self._read_run(entry).call
        place = latest_with_call.get(run.id)
        calls = [] if place is None else self._spool.get_conversation(place).calls
        return place if any(_is_copy(call, run) for call in calls) else None

    def _link_to_caller(self, exchange: Conversation, latest_with_call: dict[str, int]) -> None:
        """A request that opens with a result goes on from a stored response, which tracers may not name."""
        first = next((message for message in exchange.messages if not isinstance(message, SystemMessage)), None)
        if isinstance(first, ToolResult) and first.call_id in latest_with_call and not exchange.continues:
            exchange.continues = self._spool.get_conversation(latest_with_call[first.call_id]).id

    def _entries(self) -> list[_Entry]:
        """Return the spans to read, in time order. Of those that tell of the same requests, the innermost are read."""
        spans = dict(self._spans)
        for (trace, span_id), events in self._events.items():
            if (trace, span_id) not in spans:  # Only the log records were exported.
                time, place = min(events)
                span_place = self._spool.add([self._spool.get(place)[0], {}, False])
                spans[trace, span_id] = _Entry(time, span_place, "model", trace, span_id, "")
        model_spans = [entry for entry in spans.values() if entry.kind == "model"]
        traces_with_models = {entry.trace for entry in model_spans}
        wrappers = {(entry.trace, entry.parent) for entry in model_spans}
        innermost: defaultdict[str, list[_Entry]] = defaultdict(list)
        outer: list[_Entry] = []
        for key, entry in spans.items():
            wraps_model = entry.kind == "model" and key in wrappers
            is_outer = wraps_model or (entry.kind == "agent" and entry.trace in traces_with_models)
            (outer if is_outer else innermost[entry.trace]).append(entry)
        with_own_calls = [entry for entry in outer if self._has_own_call(entry, innermost[entry.trace])]
        return sorted(chain(with_own_calls, *innermost.values()))

    def _has_own_call(self, outer: _Entry, inner: list[_Entry]) -> bool:
        """Whether a span that only seems to sum up others tells of a call that none of them shows."""
        if "tool_call" not in str(self._spool.get(outer.place)[1].get(_OUTPUT)):
            return False
        exchange = self._read_exchange(outer)
        if exchange and _written_call(exchange):
            return True
        unshown = self._calls_of(outer)
        for entry in inner:
            if unshown:
                shown = self._calls_of(entry)
                unshown = [call for call in unshown if not any(_is_alike(call, other) for other in shown)]
        return bool(unshown)

    def _calls_of(self, entry: _Entry) -> list[ToolCall]:
        if entry.kind == "tool":
            return [self._read_run(entry).call]
        exchange = self._read_exchange(entry)
        return exchange.calls if exchange else []

    def _where(self, entry: _Entry) -> str:
        where = self._spool.get(entry.place)[0]
        return f"{where}, trace {entry.trace:.32}" if entry.trace else str(where)

    def _read_run(self, entry: _Entry) -> ToolRun:
        _, attributes, has_failed = self._spool.get(entry.place)
        call_id = common.as_id(attributes.get("gen_ai.tool.call.id"))
        name = common.as_id(attributes.get("gen_ai.tool.name"))
        arguments = attributes.get("gen_ai.tool.call.arguments")
        call = ToolCall(call_id, name, "") if arguments is None else common.tool_call(call_id, name, arguments)
        is_error = has_failed or "error.type" in attributes
        if not (is_error or "gen_ai.tool.call.result" in attributes):
            return ToolRun(call, None)
        return ToolRun(call, common.tool_result(call_id, attributes.get("gen_ai.tool.call.result"), is_error=is_error))

    def _read_exchange(self, entry: _Entry) -> Conversation | None:
        """Return the request and the response that a span holds, or ``None`` if it holds neither."""
        _, attributes, has_failed = self._spool.get(entry.place)
        events = [self._spool.get(place)[1:] for _, place in sorted(self._events.get((entry.trace, entry.id), ()))]
        for name, fields in events:
            if name == "gen_ai.client.inference.operation.details":
                attributes = fields | attributes
        exchange = Conversation(self._where(entry), is_exchange=True)
        exchange.id = common.as_id(attributes.get("gen_ai.response.id") or entry.id)
        exchange.continues = common.as_id(attributes.get("gen_ai.request.previous_response.id"))
        try:
            if attributes.get("anthropic.content.truncated"):
                raise ValueError("the client cut its messages: raise ANTHROPIC_OPEN_TELEMETRY_TRACES_MAX_CONTENT_BYTES")
            request, response = _read_messages(attributes, events)
            if not (request or response):
                return None
            exchange.messages = [*_read_system(attributes), *request, *response]
            exchange.unreadable = message_lists.lost_history(_structured(attributes, _INPUT))
            exchange.tools = message_lists.read_tools(_structured(attributes, "gen_ai.tool.definitions"))
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            return Conversation(exchange.where, exchange.messages, unreadable=f"{error!s:.300}")
        if has_failed or "error.type" in attributes:
            exchange.broken_off = f"the request to the model failed ({attributes.get('error.type', 'error')!s:.80})"
        return exchange


def _is_copy(call: ToolCall, other: ToolCall) -> bool:
    return call.name == other.name and is_same_call(call, other)


def _is_alike(call: ToolCall, other: ToolCall) -> bool:
    """Whether two spans tell of the same call, to which each may have given an id of its own."""
    return _is_copy(call, other) or (call.name, call.parsed_arguments()) == (other.name, other.parsed_arguments())


def _written_call(conversation: Conversation) -> str | None:
    """Say that a call was left in the text of a model's turn, if one was."""
    tool_names = {tool.name for tool in conversation.tools} | {call.name for call in conversation.calls}
    turns = (message for message in conversation.messages if isinstance(message, AssistantMessage))
    is_left = any(unparsed_call(turn.text, tool_names) for turn in turns if not turn.calls)
    return "a call was left unparsed in the model's text" if is_left else None


def _add_delegated(caller: Conversation, delegated: Conversation) -> None:
    """An agent within a tool acts for its caller. Its request is the caller's words, and not the user's."""
    shown = {(call.id, call.name, call.arguments) for call in caller.calls if call.id}
    steps = lay_out(delegated)
    calls = (step for step in steps if isinstance(step, CallStep))
    caller.runs += [
        ToolRun(step.call, step.result)
        for step in calls
        if (step.call.id, step.call.name, step.call.arguments) not in shown
    ]
    caller.tools = [*delegated.tools, *caller.tools]
    gap = next((step.reason for step in steps if isinstance(step, Gap)), None)
    if problem := delegated.unreadable or gap or _written_call(delegated) or why_unfinished(delegated):
        caller.unreadable = caller.unreadable or f"in the agent within a tool, {problem}"


def _kind_of(attributes: Json) -> _Kind | None:
    if kind := _KINDS.get(str(attributes.get("gen_ai.operation.name"))):
        return kind
    if "gen_ai.tool.name" in attributes:
        return "tool"
    return "model" if attributes.keys() & {_INPUT, "gen_ai.prompt.0.role"} else None


def _structured(attributes: Json, name: str) -> Any:
    """Return an attribute that is written as JSON text where an SDK has no nested values."""
    value = attributes.get(name)
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, strict=False)
    except ValueError:
        raise ValueError(f"{name} is not valid JSON: a limit on the length of attributes may have cut it") from None


def _read_system(attributes: Json) -> list[Message]:
    name = "gen_ai.system_instructions"
    is_plain = isinstance(attributes.get(name), str) and not attributes[name].startswith("[{")
    return otel_messages.read_system(attributes[name] if is_plain else _structured(attributes, name))


def _read_messages(attributes: Json, events: list[list[Any]]) -> tuple[list[Message], list[Message]]:
    """Return the messages of the request and of the response, in whichever version of the conventions they are."""
    if _INPUT in attributes or _OUTPUT in attributes:
        request = message_lists.read_messages(_structured(attributes, _INPUT))
        response = message_lists.read_messages(_structured(attributes, _OUTPUT))
    else:
        request_items, response_items = _numbered_items(attributes) or _event_items(events)
        if not any(item.get("content") for item in request_items):
            return [], []
        request = chat.read_messages(request_items)
        response = chat.read_messages(response_items)
        for item in response_items[-1:]:
            response = with_finish_reason(response, item.get("finish_reason"))
    reasons = attributes.get("gen_ai.response.finish_reasons")
    if isinstance(reasons, list) and reasons:
        response = with_finish_reason(response, reasons[-1])
    return request, response


def _event_items(events: list[list[Any]]) -> tuple[list[Json], list[Json]]:
    """Return, as chat messages, those that have an event each."""
    request = []
    response = []
    for name, fields in events:
        if name in _MESSAGE_EVENTS:
            request.append({"role": _MESSAGE_EVENTS[name], "tool_call_id": fields.get("id")} | fields)
        elif name == "gen_ai.choice":
            message = common.as_object(_structured(fields, "message") or {}, "a choice's message")
            response.append({"role": "assistant", "finish_reason": fields.get("finish_reason")} | message)
    return request, response


def _numbered_items(attributes: Json) -> tuple[list[Json], list[Json]] | None:
    """Return, as chat messages, those whose fields are attributes such as ``gen_ai.prompt.0.role``."""
    items: dict[tuple[str, int], Json] = defaultdict(lambda: {"role": "assistant"})
    calls: dict[tuple[str, int, int], Json] = defaultdict(dict)
    for name, value in attributes.items():
        if match := _NUMBERED.fullmatch(name):
            side, number, call_number, field = match.groups()
            item = items[side, int(number)]
            (item if call_number is None else calls[side, int(number), int(call_number)])[field] = value
    for (side, index, _), call in sorted(calls.items()):
        items[side, index].setdefault("tool_calls", []).append({"id": call.get("id"), "function": call})
    if not items:
        return None
    request = [item for (side, _), item in sorted(items.items()) if side == "prompt"]
    response = [item for (side, _), item in sorted(items.items()) if side == "completion"]
    return request, response
