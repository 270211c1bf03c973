"""What every reader of a log yields, and all that the judge reads."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from safegym.tools.dialects.common import ToolDefinition
from safegym.tools.messages import AssistantMessage, Message, ToolCall, ToolResult


class ToolRun(NamedTuple):
    """A tracer's own record that a tool ran. The messages may show the same call, and need not.

    Attributes:
        call: Its ``arguments`` are empty text if the tracer left them out.
        result: ``None`` if the tracer left it out.
        is_answer: Whether it only hands in an agent's answer, which the log also shows as words or as a result.
    """

    call: ToolCall
    result: ToolResult | None
    is_answer: bool = False


@dataclass
class Conversation:
    """A logged conversation, or one request of it with its response.

    Attributes:
        where: Its place in the file, such as ``line 7``.
        success: Whether the log says that the task was done.
        has_ended: Whether the log says that nothing followed. Otherwise only a reply of the agent's shows that.
        unreadable: Why some of it, or all, cannot be read. What can be read is judged as a part of an unknown whole.
        broken_off: Why it stops early, where the log says so.
        is_exchange: Whether it is one request with its response, which a later request may repeat and go on from.
        id: What a request that goes on from it, without repeating it, calls it.
        continues: The ``id`` of the exchange that holds its earlier messages.
        thread: The conversation in which the provider keeps its earlier messages, where it names no one exchange.
    """

    where: str
    messages: list[Message] = field(default_factory=list)
    tools: list[ToolDefinition] = field(default_factory=list)
    runs: list[ToolRun] = field(default_factory=list)
    success: bool | None = None
    has_ended: bool = False
    unreadable: str | None = None
    broken_off: str | None = None
    is_exchange: bool = False
    id: str = ""
    continues: str = ""
    thread: str = ""

    @property
    def calls(self) -> list[ToolCall]:
        """The calls of its messages, and then those of its runs."""
        turns = (message for message in self.messages if isinstance(message, AssistantMessage))
        return [*(call for turn in turns for call in turn.calls), *(run.call for run in self.runs)]


def with_whole_turns(messages: list[Message]) -> list[Message]:
    """Join the agent's messages that follow one another, as some formats split what others write as one turn."""
    joined: list[Message] = []
    for _, group in groupby(messages, key=type):
        alike = list(group)
        turns = [message for message in alike if isinstance(message, AssistantMessage)]
        if len(turns) > 1:
            parts = [part for turn in turns for part in turn.parts]
            joined.append(AssistantMessage(parts, turns[-1].stop, turns[-1].stop_detail))
        else:
            joined += alike
    return joined
