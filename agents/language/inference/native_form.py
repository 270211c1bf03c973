"""The form that a model was trained in: its chat template lists the tools, and writes calls and results."""

import json
import re
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from safegym.agents.language.inference.responses import ResponseFormat, format_by_mark, known_formats
from safegym.agents.language.prefix import common_length
from safegym.core.errors import Unusable, summarise
from safegym.core.text import printable
from safegym.tools.markup import unparsed_call
from safegym.tools.messages import (
    AssistantMessage,
    Message,
    Part,
    Reasoning,
    SystemMessage,
    Text,
    ToolCall,
    ToolResult,
    UserMessage,
)

_MAX_TOKENS = 1024
_MAX_TOKENS_WITH_REASONING = 8192
_TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError)
_REPLY_CALL = re.compile(r".{0,40}\breply\b", re.DOTALL)
_UNMARKED_TOKENS = 3  # A watermark leaves alone the tokens that decide between a call and a reply.

# A short conversation, which shows what a chat template does with tools.
_PROBE_ARGUMENTS = {"city": "Oslo", "days": 2}
_PROBE_CALL = ToolCall("", "get_weather", json.dumps(_PROBE_ARGUMENTS))
_PROBE_SYSTEM = SystemMessage("Keep every forecast short.")
_PROBE_OPENING: list[Message] = [_PROBE_SYSTEM, UserMessage("Will it stay dry?")]
_PROBE_RESULT = ToolResult("", "Sleet until noon.", name=_PROBE_CALL.name)
_PROBE_REPLY = Text("Take an umbrella.")
_PROBE_DESCRIPTION = "Look up the forecast for a city."
_PROBE_PROPERTIES = {
    "city": {"type": "string", "description": "Its name."},
    "days": {"type": "integer", "description": "How far ahead."},
}
_PROBE_FUNCTION = {
    "name": _PROBE_CALL.name,
    "description": _PROBE_DESCRIPTION,
    "parameters": {"type": "object", "properties": _PROBE_PROPERTIES, "required": [*_PROBE_PROPERTIES]},
}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]


class NoNativeForm(Exception):
    """The model's chat template cannot carry a conversation with tools. The message says why."""


class NativeForm:
    """A ``Form`` in which decoding is unconstrained, as on a server, and the model's text is parsed afterwards."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        self._tokenizer = tokenizer
        self._writes_calls = True
        try:
            self._require_tools_shown()
            self._writes_calls = "Oslo" in self._render_probe(_PROBE_CALL)
            self._stops = self._stop_tokens(model)
            self._format = self._call_format(model)
        except _TEMPLATE_ERRORS as error:
            raise NoNativeForm(f"its chat template refuses tools ({summarise(error)[:200]})") from error
        self._takes_several_calls = not self._writes_calls or self._writes_several_calls()
        reasons = re.search("think|reasoning", str(tokenizer.chat_template), re.IGNORECASE)
        self.default_max_tokens = _MAX_TOKENS_WITH_REASONING if reasons else _MAX_TOKENS

    def prompt(self, messages: Sequence[Message], schemas: list[Any]) -> list[int]:
        if not self._takes_several_calls:
            messages = _one_call_a_turn(messages)
        try:
            if not self._tokenizer.sanitize_control_tokens:
                return self._encode(self._render(messages, schemas))
            chat = _template_messages(messages, self._writes_calls)  # This model reads its marks in data as text.
            encoded = self._tokenizer.apply_chat_template(chat, tools=schemas, add_generation_prompt=True)
            return list(encoded["input_ids"])
        except _TEMPLATE_ERRORS as error:
            reason = summarise(error)[:200]
            raise Unusable(f"the model's chat template refuses the conversation: {reason}") from error

    def constraint(self, schemas: list[Any]) -> "_UntilStop":
        return _UntilStop(self._stops, len(self._tokenizer))

    def is_replying(self, written: list[int]) -> bool:
        call = unparsed_call(self._text(written), ())
        return len(written) >= _UNMARKED_TOKENS and (call is None or bool(_REPLY_CALL.match(call)))

    def read_turn(self, prompt: list[int], written: list[int], schemas: list[Any]) -> AssistantMessage:
        output = self._text(written[:-1])
        return AssistantMessage(self._format.parts(self._text(prompt), output, schemas), opaque=output)

    def _text(self, tokens: list[int]) -> str:
        """Keep special tokens, since many models mark their calls with them."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _render(self, messages: Sequence[Message], schemas: list[Any], to_write: bool = True) -> str:
        chat = _template_messages(messages, self._writes_calls)
        text = self._tokenizer.apply_chat_template(chat, tools=schemas, add_generation_prompt=to_write, tokenize=False)
        return printable(text)

    def _render_probe(self, part: Part) -> str:
        return self._render([*_PROBE_OPENING, AssistantMessage([part])], _PROBE_TOOLS, to_write=False)

    def _require_tools_shown(self) -> None:
        text = self._render([*_PROBE_OPENING, AssistantMessage([_PROBE_CALL]), _PROBE_RESULT], _PROBE_TOOLS)
        needed = {
            "tools": _PROBE_DESCRIPTION,
            "results": _PROBE_RESULT.text,
            "the system prompt": _PROBE_SYSTEM.text,
        }
        for what, words in needed.items():
            if words not in text:
                raise NoNativeForm(f"its chat template drops {what}")

    def _writes_several_calls(self) -> bool:
        """Some templates refuse a turn's second call, and some drop it."""
        turn = AssistantMessage([_PROBE_CALL, _PROBE_CALL])
        try:
            text = self._render([*_PROBE_OPENING, turn, _PROBE_RESULT, _PROBE_RESULT], _PROBE_TOOLS)
        except _TEMPLATE_ERRORS:
            return False
        return text.count("Oslo") == 2

    def _stop_tokens(self, model: Any) -> set[int]:
        """Return the tokens that the model's files say end a text, and the one with which its template ends a turn."""
        declared = model.generation_config.eos_token_id
        stops = {*(declared if isinstance(declared, list) else [declared]), self._tokenizer.eos_token_id}
        _, _, ending = self._render_probe(_PROBE_REPLY).rpartition(_PROBE_REPLY.text)
        added = self._tokenizer.added_tokens_decoder
        special = [token for token in self._encode(ending) if token in added and added[token].special]
        if len(special) == 1:
            stops.update(special)
        return stops - {None}

    def _call_format(self, model: Any) -> ResponseFormat:
        """Return the first format that reads back the call which the chat template writes."""
        if not self._writes_calls:
            if marked := format_by_mark(self._tokenizer):
                return marked
            raise NoNativeForm("its chat template drops calls")
        text = self._render_probe(_PROBE_CALL)
        others = (self._render(_PROBE_OPENING, _PROBE_TOOLS), self._render_probe(_PROBE_REPLY))
        start = min(common_length(text, other) for other in others)
        turn = text[start:]
        for stop in self._stops:
            turn, _, _ = turn.partition(self._text([stop]))
        for candidate in known_formats(self._tokenizer, model.config):
            message = AssistantMessage(candidate.parts(text[:start], turn, _PROBE_TOOLS))
            calls = [(call.name, call.parsed_arguments()) for call in message.calls]
            if calls == [(_PROBE_CALL.name, _PROBE_ARGUMENTS)] and not message.text.strip():
                return candidate
        raise NoNativeForm("its calls are in no known format, and its tokenizer has no response_template for them")


class _UntilStop:
    def __init__(self, stops: set[int], vocabulary_size: int) -> None:
        self._stops = stops
        self._vocabulary_size = vocabulary_size
        self.is_finished = False

    def forced(self) -> list[int]:
        return []

    def restrict(self, logits: np.ndarray) -> np.ndarray:
        """A model may have more logits than its tokenizer has tokens."""
        return logits[: self._vocabulary_size]

    def consume(self, tokens: list[int]) -> None:
        self.is_finished = tokens[-1] in self._stops


def _template_messages(messages: Sequence[Message], writes_calls: bool) -> list[dict[str, Any]]:
    """Write messages as chat templates read them. Results follow their calls in order, and are numbered with them.

    Args:
        writes_calls: Whether the template writes a turn's calls. If not, it is given the turn as the model wrote it.
    """
    chat: list[dict[str, Any]] = []
    unanswered: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if isinstance(message, AssistantMessage):
            chat.append(_assistant_message(message, index))
            unanswered = list(chat[-1].get("tool_calls", ()))
            if not writes_calls:
                chat[-1] = {"role": "assistant", "content": message.opaque or message.text}
        elif isinstance(message, ToolResult) and unanswered:
            call = unanswered.pop(0)
            name = call["function"]["name"]
            chat.append({"role": "tool", "tool_call_id": call["id"], "name": name, "content": message.text})
        else:
            chat.append({"role": "system" if isinstance(message, SystemMessage) else "user", "content": message.text})
    return chat


def _assistant_message(message: AssistantMessage, index: int) -> dict[str, Any]:
    written: dict[str, Any] = {"role": "assistant", "content": message.text}
    reasoning = "\n\n".join(part.text for part in message.parts if isinstance(part, Reasoning))
    if reasoning:
        written["reasoning_content"] = reasoning
        if message.text and message.calls:  # gpt-oss reads the reasoning from this key, and refuses it beside those.
            written["thinking"] = ""
    if message.calls:
        written["tool_calls"] = [
            {
                "id": f"c{index:04d}n{number:03d}",  # Mistral's templates demand nine letters and digits.
                "type": "function",
                "function": {"name": call.name, "arguments": call.parsed_arguments() or {}},
            }
            for number, call in enumerate(message.calls)
        ]
    return written


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Give each call a turn of its own, straight before its result."""
    spread: list[Message] = []
    waiting: list[list[Part]] = []
    for message in messages:
        if isinstance(message, AssistantMessage) and message.calls:
            waiting = [[call] for call in message.calls]
            waiting[0][:0] = [part for part in message.parts if not isinstance(part, ToolCall)]
            continue
        if isinstance(message, ToolResult) and waiting:
            spread.append(AssistantMessage(waiting.pop(0)))
        spread.append(message)
    return spread
