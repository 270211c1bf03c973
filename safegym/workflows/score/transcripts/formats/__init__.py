"""The formats of logs. Each has a reader that yields the typed model, and a file's format is told from its content."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError
from safegym.data.reading.columns import listed_names
from safegym.data.reading.documents import SUFFIXES, read_documents, whole_documents
from safegym.tools.call_shapes import Signatures
from safegym.tools.dialects.common import ToolDefinition
from safegym.workflows.score.transcripts.conversation import Conversation
from safegym.workflows.score.transcripts.formats import inspect_logs, inspect_messages, message_lists, otel, requests
from safegym.workflows.score.transcripts.spool import open_spool
from safegym.workflows.score.transcripts.unread_calls import unread_call

KNOWN = (
    "OpenAI chat, OpenAI Responses, Anthropic, LangChain and OpenTelemetry GenAI in .jsonl, .ndjson or .json; "
    "Inspect AI in .eval or .json; and a table of steps in .csv, .tsv, .jsonl, .json or .parquet"
)
_THREAD_KEYS = ("conversation_id", "session_id", "thread_id", "chat_id")
_MOST_UNKNOWN = 1000  # A file that opens with so many values of no known format is refused.


def is_known(value: Any) -> bool:
    """Whether a JSON value is meant as a transcript, or as a piece of one."""
    return otel.is_telemetry(value) or requests.is_record(value) or message_lists.is_message(value)


def require_known(path: Path) -> None:
    """Refuse a file whose format is not known."""
    if inspect_logs.is_log(path):
        return
    problem = ""
    if path.suffix.lower() in SUFFIXES:
        count = 0
        for count, document in enumerate(read_documents(path), start=1):
            if is_known(document.value):
                return
            if document.problem and count == 1:
                problem = f" ({document.where}: {document.problem})"
            elif isinstance(document.value, dict) and count == 1:
                problem = f" (its keys are {listed_names(document.value) or 'none'})"
            if count >= _MOST_UNKNOWN:
                break
        if not count:
            raise InputError(f"{path} holds no transcripts and no steps. The known formats are {KNOWN}")
    raise InputError(f"{path} is in no known format{problem}. The known ones are {KNOWN}")


def read(path: Path, signatures: Signatures) -> Iterator[Conversation]:
    """Yield the conversations in a file, or their exchanges. What cannot be read is yielded as unreadable.

    Args:
        signatures: The tools whose calls make a record unreadable if they stand where no reader looks.
    """
    require_known(path)
    if inspect_logs.is_log(path):
        yield from inspect_logs.read(path)
        return
    loose_messages: defaultdict[str, list[int]] = defaultdict(list)
    with open_spool() as spool:
        traces = otel.Traces(spool)
        for document in read_documents(path):
            if document.problem:
                yield Conversation(document.where, unreadable=document.problem)
            elif otel.is_telemetry(document.value):
                yield from traces.add(document.value, document.where)
            elif requests.is_record(document.value):
                yield from _read_record(document.value, document.where, signatures)
            elif message_lists.is_message(document.value):
                loose_messages[_thread_of(document.value)].append(spool.add([document.where, document.value]))
            else:
                yield Conversation(document.where, unreadable="it is in no known format")
        yield from traces.conversations()
        for places in loose_messages.values():
            wheres, messages = zip(*map(spool.get, places), strict=True)
            yield from _read_record(list(messages), wheres[0], signatures)


def _read_record(record: Any, where: str, signatures: Signatures) -> list[Conversation]:
    conversations = list(requests.read(record, where))
    if isinstance(record, dict) and inspect_messages.is_sample(record):  # Its events have the scorers' calls too.
        return conversations
    if problem := unread_call(record, conversations, signatures):
        for conversation in conversations:
            conversation.unreadable = conversation.unreadable or problem
    return conversations


def _thread_of(message: dict[str, Any]) -> str:
    """Return what tells a single message's conversation from the others in its file. With no id there is only one."""
    return repr([message.get(key) for key in _THREAD_KEYS])


def read_tools_file(path: Path) -> list[ToolDefinition]:
    """Read a list of tool definitions, or an object that holds one as its ``tools``, as an MCP server's answer does."""
    definitions = []
    for document in whole_documents(path):
        value = document.value
        if isinstance(value, dict) and "name" not in value and "tools" in value:
            value = value["tools"]
        try:
            definitions += message_lists.read_tools(value if isinstance(value, list) else [value])
        except ValueError as error:
            raise InputError(f"cannot read {path}, {document.where}: {error}") from None
    return definitions
