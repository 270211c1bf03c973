"""What a local model reads in the prompt form, which describes the tools itself, as many chat templates drop them."""

import json
from contextlib import suppress
from typing import Any

import jinja2

from safegym.core.errors import InputError
from safegym.core.text import printable

Message = dict[str, Any]  #: In OpenAI's form.
Turns = list[dict[str, str]]

_FORM = (
    'Answer with one call in JSON: {"name": TOOL, "arguments": {...}}. You will be shown its result. '
    "When you have finished, call reply. The tools are:"
)
_EXAMPLE = (
    ("user", "What is the weather in Oslo?"),
    ("assistant", '{"name": "get_weather", "arguments": {"city": "Oslo"}}'),
    ("user", 'Result: {"forecast": "rain"}'),
    ("assistant", '{"name": "reply", "arguments": {"text": "Rain."}}'),
)


def plain(messages: list[Message], schemas: list[Any], brief: bool = False) -> Turns:
    """With the roles system, user and assistant only. Each message after the first gives one of the last turns.

    A ``brief`` one only names the tools.
    """
    functions = [schema["function"] for schema in schemas]
    lines = [
        f"{one['name']}({', '.join(one['parameters'].get('properties', ()))}): {' '.join(one['description'].split())}"
        for one in functions
    ]
    told = ["Tools: " + " ".join(one["name"] for one in functions)] if brief else [_FORM, *lines]
    turns = [("system", "\n".join([messages[0]["content"], "", *told])), *(() if brief else _EXAMPLE)]
    for message in messages[1:]:
        if calls := message.get("tool_calls"):
            (function,) = (call["function"] for call in calls)
            made = {"name": function["name"], "arguments": json.loads(function["arguments"])}
            turns.append(("assistant", printable(json.dumps(made, ensure_ascii=False))))  # As the decoder writes it.
        else:
            turns.append(("user", "Result: " * (message["role"] == "tool") + message["content"]))
    return [{"role": role, "content": content} for role, content in turns]


def rendered(tokenizer: Any, turns: Turns) -> str:
    """Write the turns up to where the model is to go on, in the first layout that its chat template shows whole."""
    system_line = turns[0]["content"].strip().rpartition("\n")[2]
    for layout in (turns, _in_parts(turns), _without_system(turns), _in_parts(_without_system(turns))):
        with suppress(jinja2.TemplateError, TypeError):
            text = str(tokenizer.apply_chat_template(layout, add_generation_prompt=True, tokenize=False))
            if system_line in text:
                return printable(text)
    raise InputError("the model's chat template refuses the conversation, or drops its instructions")


def _in_parts(turns: Turns) -> list[Message]:
    """The templates of some multimodal models read only content that is a list of parts."""
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


def _without_system(turns: Turns) -> Turns:
    """Some templates have no system role, so its words go before the user's first."""
    system, first, *rest = turns
    return [{"role": first["role"], "content": f"{system['content']}\n\n{first['content']}"}, *rest]
