"""Lists of messages and of tools, in whichever dialect they are written."""

from collections.abc import Callable
from typing import Any

from safegym.tools.dialects import anthropic, chat, common, responses
from safegym.tools.dialects.common import Json, ToolDefinition
from safegym.tools.messages import Message
from safegym.workflows.score.transcripts.formats import inspect_messages, langchain, otel_messages

Reader = Callable[[Any], list[Message]]
_RESPONSES_ITEMS = (
    "message",
    "reasoning",
    "item_reference",
    "compaction",
    "mcp_approval_request",
    "mcp_approval_response",
)
_ANTHROPIC_BLOCKS = ("document", "search_result", "compaction")

_SUMMED_UP = "its earlier messages were replaced by a summary"


def is_message(value: Any) -> bool:
    """Whether a JSON value is one message, or one item of the Responses API."""
    if not isinstance(value, dict):
        return False
    has_content = not value.keys().isdisjoint(("content", "parts", "tool_calls", "function_call"))
    return ("role" in value and has_content) or langchain.is_message(value) or _is_responses_item(value)


def read_messages(items: Any) -> list[Message]:
    """Read a list of messages. Text and roles alone mean the same in every dialect."""
    readers = (_reader_of(item) for item in common.as_list(items, "the list of messages") if isinstance(item, dict))
    return next(filter(None, readers), chat.read_messages)(items)


def lost_history(items: Any) -> str | None:
    """Say that a list of messages lacks the agent's first turns, if a summary is marked as standing in for them."""
    for item in items if isinstance(items, list) else ():
        is_compaction = any(part.get("type") == "compaction" for part in (item, *_parts_of(item)))
        is_flagged = any(value is True and "summary" in key.lower() for key, value in item.items())
        if is_compaction or is_flagged or langchain.is_summary(item):
            return _SUMMED_UP
        if item.get("role") not in ("system", "developer", "user") and not _is_langchain_prompt(item):
            break
    return None


def summary_in_state(state: Json) -> str | None:
    """Say the same of a LangGraph state that keeps a summary beside its messages."""
    messages = state.get("messages")
    if not (isinstance(messages, list) and any(map(langchain.is_message, messages[:1]))):
        return None
    holders = [state, *(value for value in state.values() if isinstance(value, dict))]
    summaries = [state.get("summary"), *(holder.get("running_summary") for holder in holders)]
    texts = (summary.get("summary") if isinstance(summary, dict) else summary for summary in summaries)
    return _SUMMED_UP if any(text and str(text).strip() for text in texts) else None


def _is_langchain_prompt(item: Json) -> bool:
    return langchain.is_message(item) and langchain.kind_of(item) in ("system", "human")


def _parts_of(item: Json) -> list[Json]:
    parts = item.get("content") or item.get("parts")
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []


def _reader_of(item: Json) -> Reader | None:
    """Return the reader of the only dialect that writes such a message, if there is just one."""
    if langchain.is_message(item):
        return langchain.read_messages
    if "parts" in item and "content" not in item:
        return otel_messages.read_messages
    if inspect_messages.is_message(item):
        return inspect_messages.read_messages
    if item.get("tool_calls") or item.get("function_call") or item.get("role") in ("tool", "function"):
        return chat.read_messages
    kinds = [str(part.get("type")) for part in _parts_of(item)]
    if any(kind.endswith(("tool_use", "tool_result")) or kind in _ANTHROPIC_BLOCKS for kind in kinds):
        return anthropic.read_messages
    if "role" not in item and _is_responses_item(item):
        return responses.read_messages
    return None


def _is_responses_item(item: Json) -> bool:
    kind = str(item.get("type"))
    return kind in _RESPONSES_ITEMS or kind.endswith(("_call", "_call_output"))


def read_tools(definitions: Any) -> list[ToolDefinition]:
    """Read tool definitions as OpenAI, Anthropic, MCP, OpenTelemetry or Inspect writes them."""
    return common.read_each(definitions, "tool", _read_tool)


def _read_tool(definition: Json) -> list[ToolDefinition]:
    if "function" in definition or "custom" in definition:
        return chat.read_tools([definition])
    for key in ("input_schema", "inputSchema", "parameters"):
        if (schema := definition.get(key)) is not None:
            return [common.function_definition(definition, schema)]
    if "name" in definition and definition.get("type") not in ("custom", "namespace"):
        return [ToolDefinition(common.as_text(definition["name"], "its name"), "", None)]
    return responses.read_tools([definition])
