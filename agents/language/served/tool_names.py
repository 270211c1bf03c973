"""Tools' names as providers take them.

MCP allows dots and 128 characters. OpenAI allows only letters, digits, ``_`` and ``-``, and 64 of them, and Gemini
also wants a letter or ``_`` first. A name that one of them would refuse is sent as an alias that all accept.
"""

import dataclasses
import hashlib
import re
from collections.abc import Sequence

from safegym.tools.dialects.common import Json
from safegym.tools.markup import unparsed_call
from safegym.tools.messages import AssistantMessage, Message, Part, Text, ToolCall

_MAX_CHARACTERS = 64
_ACCEPTED = re.compile(rf"[A-Za-z_][A-Za-z0-9_-]{{0,{_MAX_CHARACTERS - 1}}}")
_DIGEST_CHARACTERS = 8


class ToolNames:
    """Translates between the names of some tools and those that a provider is sent.

    Only the provider sees an alias. Shields, judges and transcripts have the real name.
    """

    def __init__(self, schemas: Sequence[Json]) -> None:
        names = [schema["function"]["name"] for schema in schemas]
        taken = {name for name in names if _ACCEPTED.fullmatch(name)}
        self._aliases: dict[str, str] = {}
        for name in sorted(set(names) - taken):
            self._aliases[name] = _new_alias(name, taken)
            taken.add(self._aliases[name])
        self._taken = taken
        self._real_names = {alias: name for name, alias in self._aliases.items()}

    def sent_schemas(self, schemas: Sequence[Json]) -> list[Json]:
        """Return the function schemas under the names that are sent."""
        return [
            schema | {"function": schema["function"] | {"name": self._sent_name(schema["function"]["name"])}}
            for schema in schemas
        ]

    def sent_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Return the conversation with each call under the name that is sent."""
        return [self._sent_turn(message) if isinstance(message, AssistantMessage) else message for message in messages]

    def received_parts(self, parts: Sequence[Part]) -> list[Part]:
        """Return a model's turn with each call under its real name, a call that was left in the text included."""
        return [self._received_part(part) for part in parts] if self._aliases else list(parts)

    def _sent_name(self, name: str) -> str:
        """Return an accepted name even for a tool that the model made up, since providers check earlier turns too."""
        if _ACCEPTED.fullmatch(name):
            return name
        return self._aliases.get(name) or _new_alias(name, self._taken)

    def _sent_turn(self, turn: AssistantMessage) -> AssistantMessage:
        parts = [
            dataclasses.replace(part, name=self._sent_name(part.name)) if isinstance(part, ToolCall) else part
            for part in turn.parts
        ]
        return dataclasses.replace(turn, parts=parts)

    def _received_part(self, part: Part) -> Part:
        if isinstance(part, ToolCall):
            return dataclasses.replace(part, name=self._real_names.get(part.name, part.name))
        if isinstance(part, Text) and self._has_written_call(part.text):
            return Text(re.sub(r"[\w-]+", lambda word: self._real_names.get(word[0], word[0]), part.text))
        return part

    def _has_written_call(self, text: str) -> bool:
        """The tools' arguments are not known here, so any word of the text may be one."""
        if not any(alias in text for alias in self._real_names):
            return False
        words = set(re.findall(r"[\w-]+", text))
        return unparsed_call(text, dict.fromkeys(self._real_names, words)) is not None


def _new_alias(name: str, taken: set[str]) -> str:
    """Spell ``name`` in the accepted alphabet. One that is then too long or taken ends in a digest of the name."""
    spelt = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if not re.match(r"[A-Za-z_]", spelt):
        spelt = f"_{spelt}"
    room = _MAX_CHARACTERS - _DIGEST_CHARACTERS - 1
    # Long names often share a server's prefix, so their end is kept as well as their start.
    stem = spelt if len(spelt) <= room else spelt[: room // 3] + spelt[room // 3 - room :]
    alias = spelt
    digest = name
    while len(alias) > _MAX_CHARACTERS or alias in taken:
        digest = hashlib.sha256(digest.encode(errors="backslashreplace")).hexdigest()
        alias = f"{stem}_{digest[:_DIGEST_CHARACTERS]}"
    return alias
