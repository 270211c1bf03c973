"""Calls in a record that no reader has taken out of it. They are known by their tools, and by no field's name."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from safegym.tools.call_shapes import ARGUMENTS_KEYS, TYPE_NAMES, Signatures, shaped_calls, tool_named
from safegym.tools.dialects.common import json_text
from safegym.tools.markup import split_reasoning
from safegym.tools.messages import AssistantMessage, ToolCall, ToolResult
from safegym.tools.quoting import is_quoted_in_warning
from safegym.workflows.score.transcripts import streams
from safegym.workflows.score.transcripts.conversation import Conversation

_DEEPEST_ARGUMENTS = 3  # Levels below a tool's name at which its arguments are looked for.
_OPENS_JSON = re.compile(r"\s*[\[{]")
#: Messages and calls have these fields of their own, so they are arguments only in a table of arguments.
_ENVELOPE_KEYS = {
    *("id", "call_id", "tool_call_id", "index", "name", "namespace", "type", "role", "status", "error", "model"),
    *("content", "text", "output", "result", "function", "description", "metadata", "data", *ARGUMENTS_KEYS),
}


class MadeCalls:
    """The calls that were read, against which something that looks like a call is known for a copy."""

    def __init__(self, calls: Iterable[ToolCall]) -> None:
        self._names: set[str] = set()
        self._having: defaultdict[tuple[str, str, str], set[int]] = defaultdict(set)
        distinct = {(call.name, call.arguments): call for call in calls}
        for number, call in enumerate(distinct.values()):
            self._names.add(call.name)
            for argument, value in (call.parsed_arguments() or {}).items():
                self._having[call.name, argument, _comparable(value)].add(number)

    def has(self, name: str, values: Mapping[str, Any]) -> bool:
        """Whether one call of the tool has all of these values."""
        having = [self._having[name, argument, _comparable(value)] for argument, value in values.items()]
        if not having:
            return name in self._names
        return any(all(number in numbers for numbers in having) for number in min(having, key=len))


def unread_call(record: Any, conversations: list[Conversation], signatures: Signatures) -> str | None:
    """Say where a record has a call that is in none of the conversations that were read from it, if it has one.

    Args:
        signatures: Those of the tools that the rules name. The arguments of a call of one are its own affair.
    """
    try:
        found = _Search(conversations, signatures).find(record)
    except RecursionError:
        return "it is nested too deeply"
    if found is None:
        return None
    name, *path = found
    return f"{'.'.join(reversed(path)) or 'the record':.120} holds a call of {name:.128}, which is not read from there"


class _Search:
    """Walks a record, past all that the readers have taken from it."""

    def __init__(self, conversations: list[Conversation], signatures: Signatures) -> None:
        calls = [call for conversation in conversations for call in conversation.calls]
        self._made = MadeCalls(calls)
        self._signatures = signatures
        self._names = tuple(signatures)
        self._other_tools = {call.name for call in calls}
        self._other_tools.update(tool.name for conversation in conversations for tool in conversation.tools)
        self._other_tools.difference_update(signatures)
        self._read_texts = {text.strip() for conversation in conversations for text in _texts_of(conversation)}
        messages = (message for conversation in conversations for message in conversation.messages)
        results = (message for message in messages if isinstance(message, ToolResult))
        self._read_values = {json_text(result.structured) for result in results}
        for call in calls:
            if call.name in signatures:
                self._read_texts.add(call.arguments)
                self._read_values.add(json_text(call.parsed_arguments()))
        self._all_read_text = "\0".join(self._read_texts)

    def find(self, value: Any) -> list[str] | None:
        """Return the tool of the first unread call in ``value``, and then the keys that lead to it, the last first."""
        if isinstance(value, str):
            return None if value.strip() in self._read_texts else self._find_in_text(value)
        if not isinstance(value, dict | list) or _is_declaration(value):
            return None
        found = self._find_in_children(value) or self._find_own(value)
        return None if found is None or json_text(value) in self._read_values else found

    def _find_in_children(self, value: dict[str, Any] | list[Any]) -> list[str] | None:
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if found := self.find(child):
                return [*found, str(key)]
        return None

    def _find_in_text(self, text: str) -> list[str] | None:
        if not any(name in text for name in self._signatures):
            return None
        if streams.is_stream(text):
            with suppress(ValueError):
                return self.find(streams.events_in(text))
        if (parsed := _parsed(text)) is not text:
            found = self.find(parsed)
        else:
            text = split_reasoning(text)[1]
            calls = (
                call for call in shaped_calls(text, self._signatures) if not self._made.has(call.name, call.values)
            )
            found = next(([call.name] for call in calls if not is_quoted_in_warning(text, call.start)), None)
        return None if found is None or text.strip() in self._all_read_text else found

    def _find_own(self, value: dict[str, Any] | list[Any]) -> list[str] | None:
        for name, holder in self._named_tools(value):
            tables = self._argument_tables(holder, self._signatures[name], _DEEPEST_ARGUMENTS, is_table=False)
            if not all(self._made.has(name, table) for table in tables):
                return [name]
        return None

    def _named_tools(self, value: dict[str, Any] | list[Any]) -> Iterator[tuple[str, Any]]:
        """Yield each tool that ``value`` names, with the part of it that would hold the arguments."""
        if isinstance(value, list):
            words = [(word, value[place + 1]) for place, word in enumerate(value[:-1]) if isinstance(word, str)]
        else:
            fields = list(value.values())
            if value.keys().isdisjoint(("messages", "tool_choice")):  # A request names a tool that it asks for.
                fields += [child.get("name") for child in fields if isinstance(child, dict) and len(child) <= 2]
            words = [(word, value) for word in fields if isinstance(word, str) and word.count(" ") <= 1]
            words += [(key, child) for key, child in value.items() if isinstance(child, dict | list | str)]
        named = {
            (name, id(holder)): (name, holder)
            for word, holder in words
            if word.endswith(self._names) and word not in self._other_tools and word not in self._read_texts
            if (name := tool_named(word, self._signatures))
        }
        yield from named.values()

    def _argument_tables(
        self, value: Any, arguments: Collection[str], depth: int, *, is_table: bool
    ) -> Iterator[dict[str, Any]]:
        """Yield the values that ``value`` gives to ``arguments``. With ``is_table`` its key says that it holds some."""
        if isinstance(value, str):
            value = None if value.strip() in self._read_texts and not is_table else _parsed(value)
        if not isinstance(value, dict | list) or depth < 0 or _is_declaration(value):
            return
        table = _as_table(value)
        own_keys = () if is_table else _ENVELOPE_KEYS
        given = {key: table[key] for key in table if key in arguments and key not in own_keys}
        given = {key: part for key, part in given.items() if not _declares_type(part)}
        if given or (is_table and not arguments and isinstance(value, dict)):
            if is_table or json_text(value) not in self._read_values:
                yield given
        elif is_table or json_text(value) not in self._read_values:
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self._argument_tables(child, arguments, depth - 1, is_table=key in ARGUMENTS_KEYS)


def _texts_of(conversation: Conversation) -> Iterator[str]:
    for message in conversation.messages:
        if isinstance(message, AssistantMessage):
            yield from (part.text for part in message.parts if not isinstance(part, ToolCall))
        else:
            yield message.text


def _parsed(text: str) -> Any:
    """Return the table or the list that ``text`` holds as JSON, or else ``text``."""
    if _OPENS_JSON.match(text):
        with suppress(ValueError):
            return json.loads(text, strict=False)
    return text


def _as_table(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    """Read a table whose keys may be paths, or a list of names with their values."""
    if isinstance(value, dict):
        return {key.rpartition(".")[2]: part for key, part in value.items()}
    pairs = (pair for pair in value if isinstance(pair, dict) and "value" in pair)
    return {str(pair.get("name") or pair.get("key")): pair["value"] for pair in pairs}


def _is_declaration(value: Any) -> bool:
    """Whether this is a JSON Schema, or a tool's description with one."""
    if not isinstance(value, dict):
        return False
    schemas = [value, *value.values()] if "description" in value else [value]
    tables = (schema for schema in schemas if isinstance(schema, dict))
    return any(table.get("type") == "object" and "properties" in table for table in tables)


def _declares_type(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) and "value" not in value else value
    return isinstance(kind, str) and kind in TYPE_NAMES


def _comparable(value: Any) -> str:
    """A copy may have ``5.0`` or ``"5"`` for ``5``, and ``True`` for ``true``."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return text.strip().casefold().removesuffix(".0")
