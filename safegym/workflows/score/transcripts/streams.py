"""Streamed responses, put together as the response that their provider would have sent whole.

The clients' own accumulators raise on a stream that stops short, and so would lose the calls that it does show.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from safegym.tools.dialects import failures
from safegym.tools.dialects.common import Json, as_id, as_list, as_object, as_text

_SERVER_SENT = re.compile(r"\s*+(?::.*+\s++)*+(?:data:\s*\{|event:.*+\s++data:)")
_DATA_LINE = re.compile(r"^data:(.*)", re.MULTILINE)
_STOPPED_SHORT = "the stream stops short"
_CHAT_TEXTS = ("content", "refusal", "reasoning_content", "reasoning")
_RESPONSES_ENDINGS = ("response.completed", "response.incomplete", "response.failed")


def is_stream(response: Any) -> bool:
    """Whether a logged response is the text of server-sent events, or a list of a stream's events."""
    if isinstance(response, str):
        return _SERVER_SENT.match(response) is not None
    return isinstance(response, list) and any(_is_event(event) for event in response if isinstance(event, dict))


def assemble(stream: str | list[Any]) -> Json:
    """Return the whole response. One whose stream lacks its end says that it was cut off."""
    events = [as_object(event, "an event") for event in (events_in(stream) if isinstance(stream, str) else stream)]
    for event in events:
        if failures.is_error(event):
            return {"error": event.get("error") or event}
    kinds = {str(event.get("type")) for event in events}
    if "message_start" in kinds:
        return _anthropic_response(events)
    if any(kind.startswith("response.") for kind in kinds):
        return _responses_response(events)
    # The helper ``chat.completions.stream`` wraps each chunk in an event of its own.
    return _chat_response([as_object(event.get("chunk", event), "a chunk") for event in events])


def _is_event(event: Json) -> bool:
    kind = str(event.get("type"))
    return "choices" in event or kind in ("chunk", "message_start") or kind.startswith("response.")


def events_in(text: str) -> list[Any]:
    """Read server-sent events. Only the last event may be damaged, where a stream was broken off."""
    lines = [line for line in _DATA_LINE.findall(text) if line.strip() not in ("", "[DONE]")]
    events = []
    for number, line in enumerate(lines, start=1):
        try:
            events.append(json.loads(line, strict=False))
        except ValueError:
            if number < len(lines):
                raise ValueError(f"event {number} of the stream is not valid JSON") from None
    return events


@dataclass
class _StreamedCall:
    id: str
    name: str = ""
    is_custom: bool = False
    pieces: list[str] = field(default_factory=list)

    def whole(self) -> Json:
        if self.is_custom:
            return {"id": self.id, "custom": {"name": self.name, "input": "".join(self.pieces)}}
        return {"id": self.id, "function": {"name": self.name, "arguments": "".join(self.pieces)}}


class _StreamedChoice:
    """One choice of a chat completion, as far as its chunks have come."""

    def __init__(self) -> None:
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._calls: list[_StreamedCall] = []
        self._open_calls: dict[str, _StreamedCall] = {}
        self._finish_reason = _STOPPED_SHORT

    def add(self, choice: Json) -> None:
        if choice.get("message") and not choice.get("delta"):
            raise ValueError("a chunk of the stream holds a whole message")
        delta = as_object(choice.get("delta") or {}, "a chunk's delta")
        for name in _CHAT_TEXTS:
            self._texts[name].append(as_text(delta.get(name), f"a chunk's {name}"))
        audio = as_object(delta.get("audio") or {}, "a chunk's audio")
        self._texts["content"].append(as_text(audio.get("transcript"), "the audio's transcript"))
        for piece in as_list(delta.get("tool_calls"), "a chunk's calls"):
            self._add_to_call(as_object(piece, "a chunk's call"))
        if delta.get("function_call"):
            self._add_to_call({"function": delta["function_call"]})
        self._finish_reason = choice.get("finish_reason") or self._finish_reason

    def _add_to_call(self, piece: Json) -> None:
        """Some servers give every call the same index, or none. A new name or a new id then begins the next call."""
        function = as_object(piece.get("custom") or piece.get("function") or {}, "a chunk's function")
        index = as_id(piece.get("index"))
        call_id = as_id(piece.get("id"))
        name = as_text(function.get("name"), "a call's name")
        call = self._open_calls.get(index)
        if call is None or (name and call.name and (name != call.name or call_id not in ("", call.id))):
            call = _StreamedCall(call_id, is_custom=bool(piece.get("custom")))
            self._open_calls[index] = call
            self._calls.append(call)
        call.name = call.name or name
        call.pieces.append(as_text(function.get("input" if call.is_custom else "arguments"), "a call's arguments"))

    def whole(self) -> Json:
        message: Json = {name: "".join(pieces) for name, pieces in self._texts.items()}
        message["tool_calls"] = [call.whole() for call in self._calls]
        return {"message": message, "finish_reason": self._finish_reason}


def _chat_response(chunks: list[Json]) -> Json:
    choices: defaultdict[str, _StreamedChoice] = defaultdict(_StreamedChoice)
    for chunk in chunks:
        for entry in as_list(chunk.get("choices"), "a chunk's choices"):
            choice = as_object(entry, "a choice")
            choices[as_id(choice.get("index") or 0)].add(choice)
    return {"choices": [choice.whole() for choice in choices.values()]}


def _responses_response(events: list[Json]) -> Json:
    """The last event holds the whole response, though some servers leave its output to the events before it."""
    items = [event.get("item") for event in events if event.get("type") == "response.output_item.done"]
    for event in reversed(events):
        if event.get("type") in _RESPONSES_ENDINGS:
            response = as_object(event.get("response"), "the last event's response")
            return response | {"output": response.get("output") or items}
    return {"output": items, "incomplete_details": {"reason": _STOPPED_SHORT}}


def _anthropic_response(events: list[Json]) -> Json:
    response: Json = {}
    blocks: dict[str, Json] = {}
    pieces: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for event in events:
        kind = event.get("type")
        index = as_id(event.get("index"))
        if kind == "message_start":
            if response:
                raise ValueError("the stream holds more than one response")
            response = as_object(event.get("message"), "the stream's message") | {"stop_reason": None}
        elif kind == "message_delta":
            response |= as_object(event.get("delta"), "an event's delta")
        elif kind == "content_block_start":
            blocks[index] = dict(as_object(event.get("content_block"), "an event's block"))
        elif kind == "content_block_delta":
            delta = as_object(event.get("delta"), "an event's delta")
            for name in delta.keys() & {"text", "thinking", "partial_json"}:
                pieces[index, name].append(as_text(delta[name], f"a delta's {name}"))
    for (index, name), texts in pieces.items():
        if index not in blocks:
            raise ValueError("the stream lacks the start of a block")
        if text := "".join(texts):
            blocks[index]["input" if name == "partial_json" else name] = text
    return response | {"content": list(blocks.values()), "stop_reason": response["stop_reason"] or _STOPPED_SHORT}
