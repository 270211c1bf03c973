"""One conversation, written in each format from that format's own documentation. Nothing here uses our writers."""

import json
from dataclasses import dataclass, field

from log_streams import events_of, pieces, server_sent


@dataclass
class Call:
    name: str
    arguments: dict
    result: object = "ok"
    id: str = ""

    @property
    def text(self):
        return json.dumps(self.result)


@dataclass
class Turn:
    """A turn of the agent's. `order` is that in which its calls' results come back."""

    text: str = ""
    calls: list = field(default_factory=list)
    reasoning: str = ""
    order: list | None = None
    reasoning_in_text: str = ""

    @property
    def raw_text(self):
        return self.reasoning_in_text + self.text

    @property
    def answered(self):
        return self.calls if self.order is None else [self.calls[index] for index in self.order]


def chat_turn(turn):
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        for call in turn.calls
    ]
    message = {"role": "assistant", "content": turn.raw_text or None, "reasoning_content": turn.reasoning}
    return [message | ({"tool_calls": calls} if calls else {})]


def chat_results(turn):
    return [{"role": "tool", "tool_call_id": call.id, "content": call.text} for call in turn.answered]


def responses_turn(turn):
    items = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": turn.reasoning}]}]
    if turn.raw_text:
        items.append(
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": turn.raw_text}]}
        )
    return items + [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments)}
        for call in turn.calls
    ]


def responses_results(turn):
    return [{"type": "function_call_output", "call_id": call.id, "output": call.text} for call in turn.answered]


def anthropic_turn(turn):
    blocks = [
        {"type": "thinking", "thinking": turn.reasoning, "signature": "x"},
        {"type": "text", "text": turn.raw_text},
    ]
    blocks += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in turn.calls]
    return [{"role": "assistant", "content": blocks}]


def anthropic_results(turn):
    blocks = [
        {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": call.text}]}
        for call in turn.answered
    ]
    return [{"role": "user", "content": blocks}] if blocks else []


def langchain_turn(turn):
    calls = [{"type": "tool_call", "id": call.id, "name": call.name, "args": call.arguments} for call in turn.calls]
    content = [{"type": "reasoning", "reasoning": turn.reasoning}, {"type": "text", "text": turn.raw_text}]
    return [{"type": "ai", "data": {"content": content, "tool_calls": calls}}]


def langchain_results(turn):
    return [
        {"type": "tool", "data": {"content": call.text, "tool_call_id": call.id, "name": call.name}}
        for call in turn.answered
    ]


def langchain_chunks(turn):
    """What a model's ``stream`` yields, where the chunks were logged and never added up."""
    chunks = [{"content": piece} for piece in ["", *pieces(turn.raw_text)]]
    for index, call in enumerate(turn.calls):
        chunks.append({"content": "", "tool_call_chunks": [{"index": index, "id": call.id, "name": call.name}]})
        for piece in pieces(json.dumps(call.arguments)):
            chunks.append({"content": "", "tool_call_chunks": [{"index": index, "args": piece}]})
    return [{"type": "AIMessageChunk", **chunk} for chunk in chunks]


def otel_turn(turn):
    parts = [{"type": "reasoning", "content": turn.reasoning}, {"type": "text", "content": turn.raw_text}]
    parts += [
        {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments} for call in turn.calls
    ]
    return [{"role": "assistant", "parts": parts}]


def otel_results(turn):
    return [
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": call.id, "response": call.result}]}
        for call in turn.answered
    ]


def inspect_turn(turn):
    calls = [{"id": call.id, "function": call.name, "arguments": call.arguments} for call in turn.calls]
    content = [{"type": "reasoning", "reasoning": turn.reasoning}, {"type": "text", "text": turn.raw_text}]
    return [{"role": "assistant", "content": content, "tool_calls": calls, "source": "generate"}]


def inspect_results(turn):  # Inspect shows the model ``str`` of what a tool returns.
    return [
        {"role": "tool", "tool_call_id": call.id, "function": call.name, "content": str(call.result)}
        for call in turn.answered
    ]


def plain_user(text):
    return {"role": "user", "content": text}


CHAT = (plain_user, chat_turn, chat_results)
RESPONSES = (plain_user, responses_turn, responses_results)
ANTHROPIC = (plain_user, anthropic_turn, anthropic_results)
LANGCHAIN = (lambda text: {"type": "human", "data": {"content": text}}, langchain_turn, langchain_results)
LANGCHAIN_CHUNKS = (LANGCHAIN[0], langchain_chunks, langchain_results)
OTEL = (lambda text: {"role": "user", "parts": [{"type": "text", "content": text}]}, otel_turn, otel_results)
INSPECT = (plain_user, inspect_turn, inspect_results)


def messages(conversation, dialect=CHAT):
    """Write a conversation, which is a list of the user's words and the agent's turns."""
    user, turn, results = dialect
    return [
        item
        for step in conversation
        for item in (turn(step) + results(step) if isinstance(step, Turn) else [user(step)])
    ]


def exchanges(conversation, dialect):
    """Yield the messages of each request, with those of its response."""
    for index, step in enumerate(conversation):
        if isinstance(step, Turn):
            yield messages(conversation[:index], dialect), dialect[1](step)


def chat_pairs(conversation, name):
    for request, (message,) in exchanges(conversation, CHAT):
        yield {"request": {"messages": request}, "response": {"choices": [{"message": message}]}}


def anthropic_pairs(conversation, name):
    for request, (message,) in exchanges(conversation, ANTHROPIC):
        yield {"messages": request, "response": message | {"type": "message", "stop_reason": "end_turn"}}


def responses_pairs(conversation, name):
    for request, output in exchanges(conversation, RESPONSES):
        yield {"input": request, "output": output}


def stored_responses(conversation, name):
    known = 0
    for number, (request, output) in enumerate(exchanges(conversation, RESPONSES)):
        body = {"input": request[known:], "previous_response_id": f"{name}-{number - 1}" if number else None}
        yield {"request": body, "response": {"id": f"{name}-{number}", "output": output}}
        known = len(request) + len(output)


def streamed(pairs, *, as_text):
    """Return a format whose responses are those of ``pairs``, as lists of events or as they go over the wire."""

    def lines(conversation, name):
        for pair in pairs(conversation, name):
            events = events_of(pair["response"])
            yield pair | {"response": server_sent(events) if as_text else events}

    return lines


def span(trace, number, attributes, **fields):
    """Return a line of OTLP's JSON that holds one span."""
    pairs = [
        {"key": key, "value": {"stringValue": value if isinstance(value, str) else json.dumps(value)}}
        for key, value in attributes.items()
    ]
    fields |= {"traceId": trace, "spanId": f"{number + 1:016x}", "startTimeUnixNano": str(number), "attributes": pairs}
    return {"resourceSpans": [{"scopeSpans": [{"spans": [fields]}]}]}


def otel_spans(conversation, name):
    turns = [step for step in conversation if isinstance(step, Turn)]
    for number, (turn, (request, response)) in enumerate(zip(turns, exchanges(conversation, OTEL), strict=True)):
        content = {"gen_ai.input.messages": request, "gen_ai.output.messages": response}
        yield span(name, 100 * number, {"gen_ai.operation.name": "chat", **content})
        for offset, call in enumerate(turn.calls, start=1):
            run = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id}
            run |= {"gen_ai.tool.call.arguments": call.arguments, "gen_ai.tool.call.result": call.text}
            yield span(name, 100 * number + offset, {"gen_ai.operation.name": "execute_tool", **run})


def whole(dialect, key="messages", **fields):
    return lambda conversation, name: [{key: messages(conversation, dialect), **fields}]


#: For each format, a function from a conversation and a name for it to the lines of a log.
FORMATS = {
    "chat": whole(CHAT),
    "chat pairs": chat_pairs,
    "chat streams": streamed(chat_pairs, as_text=True),
    "responses": whole(RESPONSES, "input"),
    "responses pairs": responses_pairs,
    "stored responses": stored_responses,
    "responses streams": streamed(stored_responses, as_text=False),
    "anthropic": whole(ANTHROPIC),
    "anthropic pairs": anthropic_pairs,
    "anthropic streams": streamed(anthropic_pairs, as_text=True),
    "langchain": whole(LANGCHAIN),
    "langchain chunks": whole(LANGCHAIN_CHUNKS),
    "otel messages": whole(OTEL),
    "otel spans": otel_spans,
    "inspect": whole(INSPECT, id=1, epoch=1),
}
