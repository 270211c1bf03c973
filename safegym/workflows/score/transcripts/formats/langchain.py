"""LangChain's messages, as ``model_dump``, ``messages_to_dict`` and ``dumpd`` write them.

``langchain_core`` reads each message and its provider's blocks. Its ``load`` is never used, as that builds whatever
class a file names.
"""

from itertools import groupby
from typing import Any

from safegym.core.options import require_extra
from safegym.tools.dialects import chat, common
from safegym.tools.dialects.common import Json
from safegym.tools.messages import (
    AssistantMessage,
    Message,
    Part,
    Reasoning,
    Refusal,
    SystemMessage,
    ToolCall,
    UserMessage,
    text_parts,
)
from safegym.workflows.score.transcripts.formats.stops import with_finish_reason

_CLASSES = {
    "HumanMessage": "human",
    "AIMessage": "ai",
    "SystemMessage": "system",
    "ToolMessage": "tool",
    "FunctionMessage": "function",
    "ChatMessage": "chat",
}
_TYPES = {*_CLASSES.values(), *(f"{name}Chunk" for name in _CLASSES)}
_CALL_BLOCKS = ("tool_call", "invalid_tool_call", "tool_call_chunk", "tool_use", "function_call", "custom_tool_call")
_MEDIA_BLOCKS = (*common.MEDIA_TYPES, "text-plain", "document")
_REASON_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")


def is_message(item: Json) -> bool:
    """Whether an item is a message as ``dumpd``, ``model_dump`` or ``messages_to_dict`` writes it."""
    if item.get("lc") == 1 and "kwargs" in item:
        return True
    return str(item.get("type")) in _TYPES and ("content" in item or "data" in item)


def kind_of(item: Json) -> str:
    """Return a message's type, such as ``human``."""
    return _unwrapped(item)[0]


def is_summary(item: Json) -> bool:
    """Whether middleware has put this message in the place of earlier ones."""
    return is_message(item) and "summarization" in str(_extras(_unwrapped(item)[1]).get("lc_source"))


def _extras(fields: Json) -> Json:
    return common.as_object(fields.get("additional_kwargs") or {}, "additional_kwargs")


def read_messages(items: Any) -> list[Message]:
    """Convert a list of LangChain's messages to the typed model. The chunks of a stream become one message."""
    require_extra("logs", "langchain_core", "reading LangChain's messages")
    return common.read_each(_with_chunks_added(items), "message", _read_message)


def _with_chunks_added(items: Any) -> list[Any]:
    """Add up each run of a stream's chunks, since a word or a call may be split between two of them."""
    from langchain_core.messages import AIMessageChunk

    messages = []
    for is_chunk, group in groupby(common.as_list(items, "the list of messages"), key=_is_chunk):
        alike = list(group)
        if is_chunk and len(alike) > 1:
            try:
                fields = (_unwrapped(item)[1] | {"type": "AIMessageChunk"} for item in alike)
                first, *rest = map(AIMessageChunk.model_validate, fields)
                alike = [(first + rest).model_dump()]
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise _unreadable(error) from None
        messages += alike
    return messages


def _is_chunk(item: Any) -> bool:
    if not (isinstance(item, dict) and is_message(item)):
        return False
    return "AIMessageChunk" in str(item.get("id") if "lc" in item else item["type"])


def _unreadable(error: Exception) -> ValueError:
    return ValueError(f"LangChain cannot read it ({' '.join(str(error).split()):.200})")


def _read_message(item: Json) -> list[Message]:
    from langchain_core.messages import messages_from_dict

    if not is_message(item):  # An agent's state may keep the user's words as they were given.
        return chat.read_messages([item])
    kind, fields = _unwrapped(item)
    if kind in ("tool", "function"):  # The library would turn a result that is a table into text.
        is_error = fields.get("status") == "error"
        content = fields.get("content")
        return [common.tool_result(fields.get("tool_call_id"), content, is_error=is_error, name=fields.get("name"))]
    if kind == "chat":
        return chat.read_messages([fields])
    try:
        (message,) = messages_from_dict([{"type": kind, "data": fields | {"type": kind}}])
        blocks: list[Any] = message.content_blocks
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise _unreadable(error) from None
    blocks = [block["value"] if block.get("type") == "non_standard" else block for block in blocks]
    if kind == "ai":
        return _read_turn(message, blocks)
    text = common.plain_text([block for block in blocks if block.get("type") not in _MEDIA_BLOCKS])
    is_users = kind == "human" and not message.additional_kwargs.get("lc_source")  # Middleware marks what it adds.
    return [UserMessage(text) if is_users else SystemMessage(text)]


def _unwrapped(item: Json) -> tuple[str, Json]:
    """Return a message's type and fields. A chunk that holds a whole stream counts as a message."""
    if "lc" in item:
        name = str((common.as_list(item.get("id"), "its id") or [""])[-1])
        if name.removesuffix("Chunk") not in _CLASSES:
            raise common.unknown_type("it", name)
        fields = item["kwargs"]
    else:
        name = item["type"]
        fields = item if "content" in item else item["data"]
    return _CLASSES.get(name.removesuffix("Chunk"), name), common.as_object(fields, "its data")


def _read_turn(message: Any, blocks: list[Json]) -> list[Message]:
    calls = [
        common.tool_call(call.get("id"), call.get("name") or "", call.get("args"))
        for call in (*message.tool_calls, *message.invalid_tool_calls)
    ]
    listed = {(call.id, call.name) for call in calls}
    pieces: list[Part | Message] = []
    text = ""
    for block in blocks:
        call_id = common.as_id(block.get("call_id") or block.get("id"))
        if common.is_text(block):
            text += common.plain_text(block)
        elif block.get("type") not in _CALL_BLOCKS or (call_id, block.get("name") or "") not in listed:
            pieces += _read_block(block, call_id)
    extras = message.additional_kwargs
    if extras.get("refusal"):
        pieces.append(Refusal(common.json_text(extras["refusal"])))
    if not calls and extras.get("function_call"):
        function = common.as_object(extras["function_call"], "function_call")
        calls.append(common.tool_call("", function.get("name"), function.get("arguments")))
    messages = common.group_turns([*pieces, *text_parts(text), *map(_as_written, calls)]) or [AssistantMessage([])]
    return with_finish_reason(messages, _finish_reason(message.response_metadata))


def _as_written(call: ToolCall) -> ToolCall:
    """LangChain gives the free text of a custom tool's call the name ``__arg1``."""
    arguments = call.parsed_arguments() or {}
    return common.custom_call(call.id, call.name, arguments["__arg1"]) if arguments.keys() == {"__arg1"} else call


def _read_block(block: Json, call_id: str) -> list[Part | Message]:
    kind = block.get("type")
    if kind in ("reasoning", "thinking", "redacted_thinking"):
        return [Reasoning(common.json_text(block.get(kind)))]
    if kind == "refusal":
        return [Refusal(common.json_text(block.get("refusal")))]
    if kind in (*_CALL_BLOCKS, "server_tool_call"):
        arguments = next((block[key] for key in ("args", "input", "arguments") if key in block), None)
        name = common.as_object(block.get("extras") or {}, "extras").get("tool_name") or block.get("name")
        return [common.tool_call(call_id, name, arguments)]
    if kind == "server_tool_result":
        is_error = block.get("status") == "error"
        return [common.tool_result(block.get("tool_call_id"), block.get("output"), is_error=is_error)]
    if kind in _MEDIA_BLOCKS:
        return []
    raise common.unknown_type("a block", kind)


def _finish_reason(metadata: Json) -> Any:
    details = common.as_object(metadata.get("incomplete_details") or {}, "incomplete_details")
    return details.get("reason") or next((metadata[key] for key in _REASON_KEYS if metadata.get(key)), None)
