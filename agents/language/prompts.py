"""What a local model reads. Tools are described in it, as the chat templates of many small models drop them."""

import json
from typing import Any

from safegym.core.tools.calls import printable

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
    """Up to where the model is to write."""
    return str(tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False))
