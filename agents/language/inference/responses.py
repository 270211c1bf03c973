"""Reads a model's raw output with transformers' response parser. A call that it cannot read stays in the text."""

import copy
import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.content_parsers import parse_content
from transformers.utils.chat_parsing.response_templates import load_response_template

from safegym.core.text import printable
from safegym.tools.markup import unparsed_call
from safegym.tools.messages import Part, Reasoning, Text, ToolCall, text_parts

_CALLS = "tool_calls"
_REASONING = ("reasoning_content", "reasoning", "thinking")
_THINK = r"(?:<think>|\[THINK\])"
_UNREADABLE = (ValueError, KeyError, TypeError, RecursionError)
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}

#: The ways in which families of models write a call, as ``tool_calls`` fields of a response template.
_CALL_FIELDS: tuple[dict[str, Any], ...] = (
    # Hermes, Granite 4 and Qwen
    {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    # Qwen3-Coder and Nemotron
    {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": _NAMED,
    },
    # GLM
    {
        "open_pattern": r"<tool_call>(?P<name>[\w./-]+)",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
        "transform": _NAMED,
    },
    # Mistral, since its 11th tokenizer
    {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w./-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        "transform": _NAMED,
    },
    # Earlier Mistral models
    {"open": "[TOOL_CALLS]", "content": "json"},
    # LFM2
    {"open": "<|tool_call_start|>", "close": "<|tool_call_end|>", "content": "python-call-list"},
    # OLMo 3, which writes a call in Python on each line
    {"open": "<function_calls>", "close": "</function_calls>", "content": "text"},
    # Llama 3, whose call is all of its turn
    {"open_pattern": r"<\|python_tag\|>|\A\s*(?=\{)", "content": "json"},
)

_HARMONY_START = r"(?:<\|start\|>assistant)?"
_HARMONY_RECIPIENT = r" ?to=functions\.(?P<name>[\w./-]+)"
#: gpt-oss names a call's tool before or after its channel, and may speak to the user on two channels.
_HARMONY: dict[str, Any] = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open_pattern": _HARMONY_START + r"<\|channel\|>analysis<\|message\|>", "close": "<|end|>"},
        "content": {
            "open_pattern": _HARMONY_START + r"<\|channel\|>(?:final|commentary)<\|message\|>",
            "close": "<|end|>",
        },
        _CALLS: {
            "open_pattern": _HARMONY_START
            + rf"(?:{_HARMONY_RECIPIENT}<\|channel\|>\w+|<\|channel\|>\w+{_HARMONY_RECIPIENT})"
            + r" ?(?:<\|constrain\|>)?\w*<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
            "repeats": True,
            "content": "json",
            "transform": _NAMED,
        },
    },
}


class ResponseFormat:
    """One way of writing a turn, given as one of transformers' response templates."""

    def __init__(self, template: dict[str, Any]) -> None:
        if load_response_template(template).implicit is None:  # The parser would drop what stands outside its fields.
            template = template | {"fields": template["fields"] | {"other_text": {}}}
        self._template = load_response_template(template)
        self._calls = self._template.fields.get(_CALLS)

    def parts(self, prompt: str, output: str, schemas: list[Any]) -> list[Part]:
        """Split what the model wrote after ``prompt`` into reasoning, text and calls."""
        with suppress(*_UNREADABLE):
            return self._parse(prompt, output, schemas) or text_parts(output)
        parts: list[Part] = []
        for part in text_parts(output):
            parts += self._salvage(part.text, schemas) if isinstance(part, Text) else [part]
        return parts

    def _salvage(self, text: str, schemas: list[Any]) -> Iterator[Part]:
        """Read each call by itself, so that a broken one does not take the others with it."""
        opening = self._calls.open_re if self._calls else None
        starts = [match.start() for match in opening.finditer(text)] if opening else []
        for start, end in itertools.pairwise(sorted({0, *starts, len(text)})):
            piece = text[start:end]
            try:
                yield from self._parse("", piece, schemas) or text_parts(piece)
            except _UNREADABLE:
                yield Text(self._marked_as_call(piece))

    def _marked_as_call(self, piece: str) -> str:
        """Put the usual mark before a broken call whose own mark the environment would take for words."""
        opening = self._calls.open_re.match(piece) if self._calls and self._calls.open_re else None
        is_call = opening is not None and bool(opening[0].strip())
        return f"<tool_call>{piece}" if is_call and unparsed_call(piece, ()) != piece else piece

    def _parse(self, prompt: str, output: str, schemas: list[Any]) -> list[Part]:
        """Read the parser's events, since the message that it builds keeps only the last stretch of text."""
        values_are_text = self._calls is not None and self._calls.content in ("xml-inline", "kv-lines")
        parser = ResponseParser(self._template, prefix=prompt, tools=schemas if values_are_text else None)
        events = parser.feed(output)
        events += parser.finalize()[1]
        parts: list[Part] = []
        for event in events:
            if event["type"] != "region_close":
                continue
            field = event["field"]
            value = event["value"]
            if field == _CALLS:
                is_python = self._calls is not None and self._calls.content == "text" and isinstance(value, str)
                parts += _calls(_python_calls(value) if is_python else value)
            elif field not in _REASONING:
                parts += text_parts(value if isinstance(value, str) else json.dumps(value))
            elif value:
                parts.append(Reasoning(str(value)))
        return parts


def _python_calls(text: str) -> Any:
    lines = [line for line in text.split("\n") if line.strip()]
    return parse_content(f"[{', '.join(lines)}]", "python-call-list", {})


def _calls(value: Any) -> list[ToolCall]:
    if isinstance(value, list) and value:
        return [call for item in value for call in _calls(item)]
    function = value.get("function", value) if isinstance(value, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("the call has no name")
    if function.keys() - {"name", "id", "type"} and not function.keys() & {"arguments", "parameters"}:
        raise ValueError("the call's arguments are under no known key")
    arguments = function.get("arguments", function.get("parameters", {}))
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return [ToolCall("", printable(function["name"]), printable(written))]


def known_formats(tokenizer: Any, config: Any) -> Iterator[ResponseFormat]:
    """Yield the model's own format or transformers' for its type, the common ones, and trl's for its chat template."""
    from transformers.cli.serving.utils import get_response_template

    if template := get_response_template(tokenizer, config):
        with suppress(ValueError):  # It is in a form that this version of transformers does not know.
            yield ResponseFormat(template)
    yield ResponseFormat(_HARMONY)
    yield from map(_with_calls, _CALL_FIELDS)
    if template := _trl_template(tokenizer):
        yield ResponseFormat(template)


def _trl_template(tokenizer: Any) -> dict[str, Any] | None:
    from trl.chat_template_utils import add_response_schema

    try:
        return add_response_schema(copy.copy(tokenizer)).response_template
    except ValueError:  # It does not know the chat template.
        return None


def format_by_mark(tokenizer: Any) -> ResponseFormat | None:
    """Return the common format whose mark before a call is one of the tokenizer's added tokens, if there is one."""
    added = tokenizer.get_added_vocab()
    return next((_with_calls(field) for field in _CALL_FIELDS if field.get("open") in added), None)


def _with_calls(call_field: dict[str, Any]) -> ResponseFormat:
    fields = {
        "reasoning_content": {"open_pattern": rf"\A\s*{_THINK}", "close": ["</think>", "[/THINK]"]},
        _CALLS: call_field | {"repeats": True},
        "content": {},
    }
    # Of the prompt the parser reads only a last mark with which the chat template has opened the reasoning.
    return ResponseFormat({"start_anchor_pattern": rf"\A.*?(?={_THINK}\s*\Z|\Z)", "fields": fields})
