"""Finds out from a server's token counts that it has silently cut a prompt, as Ollama does past its context."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from safegym.tools.dialects.usage import Usage
from safegym.tools.messages import AssistantMessage, Message, UserMessage

#: No model has a smaller context, so a lower count is a placeholder and says nothing about the prompt.
_SMALLEST_CONTEXT = 256
#: Contexts and their halves are multiples of this. A prompt that is cut to one keeps a few more tokens.
_CONTEXT_STEP = 512
_MOST_KEPT = 5
_USUAL_CONTEXT_STEP = 2048  # The contexts that servers have by default are multiples of this.
_MOST_MARKUP = 100  # Tokens that a chat template puts around a turn and its results.
_WORD = re.compile(r"[^\W_]+")


@dataclass(frozen=True)
class CountedTurn(AssistantMessage):
    """A turn that remembers how long its prompt was.

    Attributes:
        counted_by: The model and the host that answered. Behind a router they vary, and their counts differ.
    """

    usage: Usage | None = None
    counted_by: str = ""


def fewest_tokens(text: str) -> int:
    """Return a count that no tokenizer goes below: a word takes at least one token, and a margin is left."""
    return len(_WORD.findall(text)) * 3 // 4


def shortfall(messages: Sequence[Message], usage: Usage, counted_by: str) -> int | None:
    """Return the fewest tokens that ``messages`` can take, if the server counted fewer than that."""
    if usage.tokens_in < _SMALLEST_CONTEXT:
        return None
    start, earlier = _earlier_count(messages, counted_by)
    added = [message.text for message in messages[start:] if not isinstance(message, AssistantMessage)]
    fewest = earlier.tokens_in + sum(map(fewest_tokens, added))
    most = earlier.tokens_in + earlier.tokens_out + sum(map(len, added)) + _MOST_MARKUP
    if usage.tokens_in >= fewest or fewest <= usage.tokens_in + usage.maybe_apart <= most:
        return None
    return fewest


def _earlier_count(messages: Sequence[Message], counted_by: str) -> tuple[int, Usage]:
    """Find the latest earlier prompt that must be a part of this one: its number of messages, and its usage.

    Servers drop the reasoning from before the user's last message, so only the opening prompt counts across one.
    """
    turns = [index for index, message in enumerate(messages) if isinstance(message, AssistantMessage)]
    last_request = max((index for index, message in enumerate(messages) if isinstance(message, UserMessage)), default=0)
    for index in reversed(turns):
        turn = messages[index]
        is_comparable = index > last_request or index == turns[0]
        if is_comparable and isinstance(turn, CountedTurn) and turn.usage and turn.counted_by == counted_by:
            return index, turn.usage
    return 0, Usage(0, 0)


def may_fill_context(messages: Sequence[Message], schemas: list[Any], usage: Usage, longest_read: int) -> bool:
    """Whether a prompt's count is what a cut would leave, though it proves none.

    That happens by chance too, so the caller has to see whether a longer prompt is counted the same.

    Args:
        longest_read: The most tokens that the server has counted in any prompt. Its context is no shorter.
    """
    turns = [index for index, message in enumerate(messages) if isinstance(message, AssistantMessage)]
    if not turns:
        characters = len(json.dumps(schemas, separators=(",", ":"))) + sum(len(message.text) for message in messages)
        is_at_a_limit = usage.tokens_in >= _CONTEXT_STEP and usage.tokens_in % _CONTEXT_STEP <= _MOST_KEPT
        return is_at_a_limit and usage.tokens_in < characters // 3
    last_turn = messages[turns[-1]]
    if not (isinstance(last_turn, CountedTurn) and last_turn.usage):
        return False
    # The oldest messages are dropped only if the whole prompt is longer than the context.
    added = sum(len(message.text) for message in messages[turns[-1] + 1 :]) * 2 // 3
    most = last_turn.usage.tokens_in + last_turn.usage.tokens_out + added + _MOST_MARKUP
    shortest_context = math.ceil(longest_read / _USUAL_CONTEXT_STEP) * _USUAL_CONTEXT_STEP
    return 0 < shortest_context < most
