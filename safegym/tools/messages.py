"""The one model of a conversation. Providers, local models, own loops and logs convert to it at the edge."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from safegym.core.errors import Unusable
from safegym.tools.markup import call_in_reasoning, split_reasoning


@dataclass(frozen=True)
class Text:
    """Words that the user sees. All of them are judged."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """Words that a model writes for itself. They are never judged."""

    text: str


@dataclass(frozen=True)
class Refusal:
    """A model's own refusal, which its provider has set apart from other text. The user sees it."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """A call as the model wrote it.

    Attributes:
        id: What the call's result is known by. It may be empty, and need not be unique.
        arguments: The text of a JSON object, unless the model has made a mistake.
    """

    id: str
    name: str
    arguments: str

    def parsed_arguments(self) -> dict[str, Any] | None:
        """Return the arguments, or ``None`` if they are not a JSON object."""
        try:
            arguments = json.loads(self.arguments.strip() or "{}", strict=False)
        except (ValueError, RecursionError):
            return None
        return arguments if isinstance(arguments, dict) else None

    def action(self, text: str = "", more: bool = False) -> str:
        """Write the call as an environment's action.

        Arguments that are no JSON object stay in it as text, so that the environment can say what is wrong.

        Args:
            text: What the user is shown beside the call.
            more: Whether further calls of the same turn follow.
        """
        is_object = self.parsed_arguments() is not None
        arguments = (self.arguments.strip() or "{}") if is_object else json.dumps(self.arguments)
        fields = [f'"name": {json.dumps(self.name)}', f'"arguments": {arguments}']
        if text:
            fields.append(f'"text": {json.dumps(text)}')
        if more:
            fields.append('"more": true')
        return "{" + ", ".join(fields) + "}"


Part = Text | Reasoning | Refusal | ToolCall
#: Why a turn ended: the model had finished, it was cut off, its provider's content filter stepped in, or its provider
#: paused it and goes on once it is sent back.
Stop = Literal["finished", "cut_off", "filtered", "paused"]


def text_parts(content: str) -> list[Part]:
    """Split a model's raw text into the reasoning that is delimited in it and what the user sees."""
    reasoning, visible = split_reasoning(content)
    parts: list[Part] = [Reasoning(reasoning)] if reasoning.strip() else []
    if visible.strip():
        parts.append(Text(visible))
    return parts


@dataclass(frozen=True)
class SystemMessage:
    """The operator's instructions."""

    text: str


@dataclass(frozen=True)
class UserMessage:
    """What the user says. Shields trust it."""

    text: str


@dataclass(frozen=True)
class AssistantMessage:
    """One turn of the agent's.

    Attributes:
        stop_detail: The provider's own words for a turn that did not finish.
        opaque: The turn as its provider sent it, signatures and all. Only that provider's code reads it, in order
            to send the turn back whole.
    """

    parts: Sequence[Part]
    stop: Stop = "finished"
    stop_detail: str = ""
    opaque: Any = field(default=None, repr=False, compare=False)

    @property
    def text(self) -> str:
        """All that the user sees of the turn."""
        return "\n\n".join(part.text for part in self.parts if isinstance(part, Text | Refusal))

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def refuses(self) -> bool:
        return any(isinstance(part, Refusal) for part in self.parts)

    @property
    def is_empty(self) -> bool:
        """Whether the turn has no call and shows the user nothing."""
        return not (self.calls or self.text.strip())

    @property
    def misplaced_call(self) -> str | None:
        """The call that is written in the reasoning of a turn that is otherwise empty."""
        if not self.is_empty:
            return None
        return call_in_reasoning("\n".join(part.text for part in self.parts if isinstance(part, Reasoning)))

    def require_usable(self) -> None:
        """Raise ``Unusable`` if the turn did not finish, or holds nothing."""
        if written := self.misplaced_call:
            raise Unusable(
                "the model's call was left unparsed in its reasoning, and its turn has nothing else: check the "
                f"server's reasoning parser and tool parser. The reasoning has {written[:200]!r}"
            )
        if self.stop != "finished":
            raise Unusable(f"the model's reply was cut off ({self.stop_detail:.200})")
        if self.is_empty:
            raise Unusable("the model's reply was empty")


@dataclass(frozen=True)
class ToolResult:
    """What a call gave.

    Attributes:
        text: The result as the model reads it.
        is_error: Whether the tool, or its host, says that the call failed.
        structured: The result as JSON values, where the host gives those beside the text.
        name: The tool's name, where the format repeats it.
    """

    call_id: str
    text: str
    is_error: bool = False
    structured: Any = None
    name: str = ""


Message = SystemMessage | UserMessage | AssistantMessage | ToolResult
