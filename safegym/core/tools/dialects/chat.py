"""OpenAI's chat completions."""

import json
from collections.abc import Sequence
from typing import Any

from safegym.core.tools.messages import (
    AssistantMessage,
    Message,
    SystemMessage,
    ToolCall,
    ToolResult,
    UserMessage,
    text_parts,
)


def read_messages(items: Sequence[Any]) -> list[Message]:
    """Read the ``messages`` of a request."""
    messages: list[Message] = []
    for item in items:
        if item["role"] == "assistant":
            calls = [
                ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
                for call in item.get("tool_calls") or ()
            ]
            messages.append(AssistantMessage([*text_parts(item.get("content") or ""), *calls]))
        elif item["role"] == "tool":
            messages.append(ToolResult(item["tool_call_id"], item["content"]))
        else:
            messages.append((SystemMessage if item["role"] == "system" else UserMessage)(item["content"]))
    return messages


def write_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Write the ``messages`` of a request."""
    return [_write_message(message) for message in messages]


def _write_message(message: Message) -> dict[str, Any]:
    if isinstance(message, ToolResult):
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
    if isinstance(message, AssistantMessage):
        calls = [_write_call(call) for call in message.calls]
        return {"role": "assistant", "content": message.text or None} | ({"tool_calls": calls} if calls else {})
    return {"role": "system" if isinstance(message, SystemMessage) else "user", "content": message.text}


def _write_call(call: ToolCall) -> dict[str, Any]:
    """Some servers refuse a history that holds arguments which are not JSON."""
    function = {"name": call.name, "arguments": json.dumps(call.parsed_arguments() or {})}
    return {"id": call.id, "type": "function", "function": function}
