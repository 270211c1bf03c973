"""Why a response ended, where a framework or a tracer passes on its provider's own word for that."""

from typing import Any

from safegym.tools.dialects import chat, common
from safegym.tools.messages import AssistantMessage, Message

_NOT_RECORDED = ("none", "null", "unknown")


def with_finish_reason(response: list[Message], reason: Any) -> list[Message]:
    """Say on the last turn that it did not finish, if ``reason`` means that in a chat completion."""
    code = str(reason).lower()
    if code in _NOT_RECORDED:
        return response
    half = code[: len(code) // 2]
    if half * 2 == code:  # LangChain adds up the reasons of a stream that gives one twice.
        code = half
    parts = [part for message in response if isinstance(message, AssistantMessage) for part in message.parts]
    stop, detail = chat.read_finish_reason(code, AssistantMessage(parts))
    return response if stop == "finished" else common.with_stop(response, stop, detail)
