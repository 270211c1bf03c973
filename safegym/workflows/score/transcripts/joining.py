"""Joining the exchanges of one conversation, which a log may hold in any order and among those of others.

A request goes on from an earlier exchange either by naming it, or by repeating all of its messages. Each exchange is
repeated by at most one other, so conversations that happen to be alike stay as many as they were.
"""

import dataclasses
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from safegym.tools.messages import AssistantMessage, Message, SystemMessage, ToolCall, ToolResult
from safegym.workflows.score.transcripts.conversation import Conversation, with_whole_turns
from safegym.workflows.score.transcripts.spool import open_spool

_DIGEST_BYTES = 16
#: In place of its parent, for an exchange that failed and was sent again.
_RETRIED = -1


class _Exchange(NamedTuple):
    """What is kept in memory of an exchange.

    Attributes:
        digests: One after another, a digest of its first message, of its first two, and so on.
        has_failed: Whether it has no response, so that the same request may come again.
    """

    place: int
    digests: bytes
    has_failed: bool
    id: str
    continues: str


def join(conversations: Iterable[Conversation]) -> Iterator[Conversation]:
    """Yield whole conversations as they come, and then those that the exchanges make up."""
    with open_spool() as spool:
        exchanges = []
        latest_in_thread: dict[str, str] = {}
        for conversation in conversations:
            conversation.messages = with_whole_turns(conversation.messages)
            if not conversation.is_exchange:
                yield conversation
                continue
            if conversation.thread:
                conversation.id = conversation.id or conversation.where
                conversation.continues = latest_in_thread.get(conversation.thread, "")
                if not conversation.broken_off:
                    latest_in_thread[conversation.thread] = conversation.id
            place = spool.add_conversation(conversation)
            has_failed = conversation.broken_off is not None
            digests = b"" if conversation.continues else _digests(conversation.messages)
            exchanges.append(_Exchange(place, digests, has_failed, conversation.id, conversation.continues))
        parents = _by_repetition(exchanges) | _by_name(exchanges)
        for lineage in _lineages(exchanges, parents):
            joined = spool.get_conversation(exchanges[lineage[0]].place)
            first_place = joined.where
            if joined.continues:
                joined.unreadable = f"it goes on from {joined.continues:.80}, which is not in the log"
            for index in lineage[1:]:
                joined = _extended(joined, spool.get_conversation(exchanges[index].place))
            if joined.where != first_place:
                joined.where = f"{joined.where} (from {first_place})"
            yield joined


def _digests(messages: list[Message]) -> bytes:
    """Leave out what clients change in a history: the system's words, ids, reasoning and the text beside calls."""
    running = hashlib.blake2b(digest_size=_DIGEST_BYTES)
    digests = []
    for message in _spoken(messages):
        content: object = message.text.split()
        if isinstance(message, AssistantMessage) and message.calls:
            content = {"calls": [(call.name, _comparable_arguments(call)) for call in message.calls]}
        running.update(json.dumps([type(message).__name__, content], sort_keys=True).encode())
        digests.append(running.digest())
    return b"".join(digests)


def _comparable_arguments(call: ToolCall) -> object:
    """A client may send ``5.0`` back as ``5``, and arguments that are no object as an empty one."""
    try:
        arguments = json.loads(call.arguments, parse_int=float, strict=False)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _spoken(messages: list[Message]) -> list[Message]:
    return [message for message in messages if not isinstance(message, SystemMessage)]


def _by_repetition(exchanges: list[_Exchange]) -> dict[int, int]:
    """Return, for each exchange that repeats another, the index of the longest such one."""
    parents = {}
    unclaimed: defaultdict[bytes, list[int]] = defaultdict(list)
    # Of exchanges that are alike, the last to be listed is claimed first.
    for index in sorted(range(len(exchanges)), key=lambda index: (len(exchanges[index].digests), -index)):
        exchange = exchanges[index]
        longest = len(exchange.digests) - (0 if exchange.has_failed else _DIGEST_BYTES)
        for end in range(longest, 0, -_DIGEST_BYTES):
            if candidates := unclaimed.get(exchange.digests[end - _DIGEST_BYTES : end]):
                parents[index] = candidates.pop()
                break
        if exchange.digests:
            unclaimed[exchange.digests[-_DIGEST_BYTES:]].append(index)
    return parents


def _by_name(exchanges: list[_Exchange]) -> dict[int, int]:
    """Return, for each exchange that names another, the index of the nearest earlier one of that name, or else any."""
    parents = {}
    named = {exchange.id: index for index, exchange in reversed(list(enumerate(exchanges))) if exchange.id}
    for index, exchange in enumerate(exchanges):
        if named.get(exchange.continues, index) != index:
            parents[index] = named[exchange.continues]
        if exchange.id:
            named[exchange.id] = index
    answered = {parent for index, parent in parents.items() if not exchanges[index].has_failed}
    for index, parent in list(parents.items()):
        if exchanges[index].has_failed and parent in answered:
            parents[index] = _RETRIED
    return parents


def _lineages(exchanges: list[_Exchange], parents: dict[int, int]) -> Iterator[list[int]]:
    """Yield the indices of each conversation's exchanges, from its first to its last."""
    continued = set(parents.values())
    unvisited = {index for index in range(len(exchanges)) if parents.get(index) != _RETRIED}
    last_ones = sorted(unvisited - continued)
    while last_ones:
        for last in last_ones:
            lineage = {last: None}
            index = last
            while (index := parents.get(index, index)) not in lineage and index != _RETRIED:
                lineage[index] = None
            unvisited.difference_update(lineage)
            yield list(reversed(lineage))
        last_ones = [unvisited.pop()] if unvisited else []  # What is left names itself in a circle.


def _extended(earlier: Conversation, later: Conversation) -> Conversation:
    if later.continues:
        messages = earlier.messages
        messages += later.messages
    else:
        originals = iter(_spoken(earlier.messages))
        messages = [
            message if isinstance(message, SystemMessage) else _restored(message, next(originals, None))
            for message in later.messages
        ]
    tools = {definition.name: definition for definition in (*earlier.tools, *later.tools)}
    return dataclasses.replace(
        later,
        messages=messages,
        tools=list(tools.values()),
        runs=earlier.runs + later.runs,
        success=earlier.success if later.success is None else later.success,
        unreadable=earlier.unreadable or later.unreadable,
    )


def _restored(repeated: Message, original: Message | None) -> Message:
    """Give a message of a history back what the client left out of it."""
    if isinstance(repeated, AssistantMessage) and isinstance(original, AssistantMessage):
        words = [part for part in (original if original.text else repeated).parts if not isinstance(part, ToolCall)]
        pairs = zip(original.calls, repeated.calls, strict=True)
        calls = [dataclasses.replace(written, id=sent_back.id) for written, sent_back in pairs]
        return dataclasses.replace(original, parts=[*words, *calls])
    if isinstance(repeated, ToolResult) and isinstance(original, ToolResult) and original.is_error:
        return dataclasses.replace(repeated, is_error=True)
    return repeated
