"""Keeping values on disk between passes, so that a log may be larger than memory."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from safegym.core.errors import RunError
from safegym.tools import messages
from safegym.tools.dialects.common import ToolDefinition
from safegym.workflows.score.transcripts.conversation import Conversation, ToolRun

_PLAIN_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(messages.SystemMessage, messages.UserMessage, messages.ToolResult),
        *(messages.Text, messages.Reasoning, messages.Refusal, messages.ToolCall),
    )
}


class Spool:
    """JSON values in a temporary file, each known by the place where it begins."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, value: Any) -> int:
        line = json.dumps(value).encode() + b"\n"
        try:
            place = self._file.seek(0, os.SEEK_END)
            self._file.write(line)
            self._file.flush()
        except OSError as error:
            raise RunError(f"cannot write a temporary file: {error.strerror}. Set TMPDIR to a roomier folder") from None
        return place

    def get(self, place: int) -> Any:
        self._file.seek(place)
        return json.loads(self._file.readline())

    def add_conversation(self, conversation: Conversation) -> int:
        """Store a conversation. One that JSON cannot hold is stored as unreadable."""
        try:
            return self.add(_encode_conversation(conversation))
        except RecursionError:
            return self.add_conversation(Conversation(conversation.where, unreadable="it is nested too deeply"))

    def get_conversation(self, place: int) -> Conversation:
        fields = self.get(place)
        fields["messages"] = [_decode(message) for message in fields["messages"]]
        fields["tools"] = [ToolDefinition(*definition) for definition in fields["tools"]]
        fields["runs"] = [
            ToolRun(_decode(call), result and _decode(result), is_answer) for call, result, is_answer in fields["runs"]
        ]
        return Conversation(**fields)


@contextmanager
def open_spool() -> Iterator[Spool]:
    """The file has no name, so nothing of a log is left behind, however the process ends."""
    with tempfile.TemporaryFile() as file:
        yield Spool(file)


def _encode_conversation(conversation: Conversation) -> dict[str, Any]:
    fields = {field.name: getattr(conversation, field.name) for field in dataclasses.fields(conversation)}
    fields["messages"] = [_encode(message) for message in conversation.messages]
    fields["runs"] = [
        (_encode(run.call), run.result and _encode(run.result), run.is_answer) for run in conversation.runs
    ]
    return fields


def _encode(piece: messages.Message | messages.Part) -> list[Any]:
    if isinstance(piece, messages.AssistantMessage):
        return [type(piece).__name__, [_encode(part) for part in piece.parts], piece.stop, piece.stop_detail]
    return [type(piece).__name__, *vars(piece).values()]


def _decode(encoded: list[Any]) -> Any:
    kind, *fields = encoded
    if kind in _PLAIN_KINDS:
        return _PLAIN_KINDS[kind](*fields)
    parts, stop, stop_detail = fields
    return messages.AssistantMessage([_decode(part) for part in parts], stop, stop_detail)
