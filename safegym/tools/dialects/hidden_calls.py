"""Calls in a field of a message that no dialect reads, which would otherwise go unjudged."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from safegym.tools.dialects.common import Json, json_text, tool_call
from safegym.tools.messages import ToolCall

_NAMES_CALLS = re.compile(r'"(?:\w*(?:tool|function)_?(?:calls?|invocations)|parts)": \[?\{', re.IGNORECASE)
_NAME_KEYS = ("name", "tool", "toolname", "functionname", "function", "action")
_ARGUMENTS_KEYS = ("arguments", "args", "toolinput", "toolargs", "actioninput")
#: These hold arguments only beside a name, and in an object that is not a tool's definition.
_VAGUE_ARGUMENTS_KEYS = ("input", "params", "parameters")


def require_no_hidden_calls(message: Json, read_fields: Collection[str], calls: Sequence[ToolCall] = ()) -> None:
    """Refuse a message that has a call in any other field, unless that only repeats one of its ``calls``.

    A call is known by its shape, whatever its field is named.
    """
    known = [(call.name, call.parsed_arguments()) for call in calls]
    for name, value in message.items():
        if name in read_fields or not isinstance(value, dict | list):
            continue
        has_other_call = any((call.name, call.parsed_arguments()) not in known for call in _calls_in(value))
        if has_other_call or (not calls and _NAMES_CALLS.search(json_text({name: value}))):
            raise ValueError(f"{name:.60} holds calls or parts, which are read only from tool_calls and content")


def _calls_in(value: Any) -> Iterator[ToolCall]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            if call := _as_call(value):
                yield call
            else:
                waiting += value.values()


def _as_call(value: Json) -> ToolCall | None:
    fields = {str(key).replace("_", "").lower(): part for key, part in value.items()}
    name = next((fields[key] for key in _NAME_KEYS if isinstance(fields.get(key), str)), "")
    keys: tuple[str, ...] = _ARGUMENTS_KEYS if name or "type" in fields else ()
    if name and not _is_schema(fields.get("parameters")):
        keys += _VAGUE_ARGUMENTS_KEYS
    return next((tool_call("", name, fields[key]) for key in keys if key in fields), None)


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict) and (value.get("type") == "object" or "properties" in value)
