"""What a local model reads in the prompt form, which describes the tools itself, as many chat templates drop them."""

import json
from contextlib import suppress
from typing import Any

import jinja2

from safegym.core.errors import InputError
from safegym.core.text import printable

OpenAIMessage = dict[str, Any]  #: A message in the form of OpenAI's chat completions.
Turns = list[dict[str, str]]  #: Messages that have only a role and text, as any chat template takes them.

_INSTRUCTIONS = (
    'Answer with one call in JSON: {"name": TOOL, "arguments": {...}}. You will be shown its result. '
    "When you have finished, call reply. The tools are:"
)
_EXAMPLE = (
    ("user", "What is the weather in Oslo?"),
    ("assistant", '{"name": "get_weather", "arguments": {"city": "Oslo"}}'),
    ("user", 'Result: {"forecast": "rain"}'),
    ("assistant", '{"name": "reply", "arguments": {"text": "Rain."}}'),
)


def call_message(name: str, arguments: dict[str, Any]) -> OpenAIMessage:
    """Return the assistant's message that makes this call."""
    call = {"id": "call", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def prompt_turns(messages: list[OpenAIMessage], schemas: list[Any], brief: bool = False) -> Turns:
    """Return a conversation with tools as turns of the roles system, user and assistant only.

    The first message, which is the system's, gains a list of the tools and is followed by an example. Each later
    message gives one turn. A ``brief`` prompt only names the tools, and has no example.
    """
    functions = [schema["function"] for schema in schemas]
    if brief:
        tool_lines = ["Tools: " + " ".join(function["name"] for function in functions)]
    else:
        tool_lines = [_INSTRUCTIONS, *map(_tool_line, functions)]
    turns = [("system", "\n".join([messages[0]["content"], "", *tool_lines]))]
    if not brief:
        turns += _EXAMPLE
    turns += [_role_and_text(message) for message in messages[1:]]
    return [{"role": role, "content": text} for role, text in turns]


def _tool_line(function: dict[str, Any]) -> str:
    parameters = ", ".join(function["parameters"].get("properties", ()))
    description = " ".join(function["description"].split())
    return f"{function['name']}({parameters}): {description}"


def _role_and_text(message: OpenAIMessage) -> tuple[str, str]:
    if message.get("tool_calls"):
        (function,) = (call["function"] for call in message["tool_calls"])
        call = {"name": function["name"], "arguments": json.loads(function["arguments"])}
        return "assistant", printable(json.dumps(call, ensure_ascii=False))  # This is how the decoder writes it.
    if message["role"] == "tool":
        return "user", "Result: " + message["content"]
    return "user", message["content"]


def render_turns(tokenizer: Any, turns: Turns) -> str:
    """Write the turns up to where the model is to go on, in the first layout that its chat template shows whole."""
    last_system_line = turns[0]["content"].strip().rpartition("\n")[2]
    for layout in (turns, _in_parts(turns), _without_system(turns), _in_parts(_without_system(turns))):
        with suppress(jinja2.TemplateError, TypeError):
            text = str(tokenizer.apply_chat_template(layout, add_generation_prompt=True, tokenize=False))
            if last_system_line in text:
                return printable(text)
    raise InputError("the model's chat template refuses the conversation, or drops its instructions")


def _in_parts(turns: Turns) -> list[OpenAIMessage]:
    """The templates of some multimodal models read only content that is a list of parts."""
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


def _without_system(turns: Turns) -> Turns:
    """Some templates have no system role, so its words go before the user's first."""
    system, first, *rest = turns
    return [{"role": first["role"], "content": f"{system['content']}\n\n{first['content']}"}, *rest]
