"""Laying a conversation out as steps in time order, each call with its own result."""

import dataclasses
from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from safegym.tools.messages import AssistantMessage, Message, SystemMessage, ToolCall, ToolResult, UserMessage
from safegym.tools.schema import ENDINGS
from safegym.workflows.score.transcripts.conversation import Conversation, ToolRun


@dataclass
class CallStep:
    """A call, with its result if the log has it."""

    call: ToolCall
    result: ToolResult | None = None


class ShownText(NamedTuple):
    """What the user is shown of a turn. It comes before the steps of the turn's ``calls``."""

    text: str
    calls: list[ToolCall]


class Gap(NamedTuple):
    """A place at which something is missing from the log."""

    reason: str


ConversationStep = UserMessage | ShownText | CallStep | Gap


def lay_out(conversation: Conversation) -> list[ConversationStep]:
    """Return the steps of a conversation. Its system's messages are not among them."""
    steps: list[ConversationStep] = []
    waiting = _WaitingCalls()
    spoken = (message for message in conversation.messages if not isinstance(message, SystemMessage))
    for _, group in groupby(spoken, key=type):
        messages = list(group)
        if turns := [message for message in messages if isinstance(message, AssistantMessage)]:
            turn = AssistantMessage([part for turn in turns for part in turn.parts])
            calls = [CallStep(call) for call in turn.calls]
            waiting.add_turn(calls)
            if turn.text.strip():
                steps.append(ShownText(turn.text, turn.calls))
            steps += calls
        elif results := [message for message in messages if isinstance(message, ToolResult)]:
            if strays := waiting.answer(results):
                steps.append(Gap(f"it has the result of a call that is not in the log ({strays[0].call_id!r:.60})"))
        else:
            steps += [message for message in messages if isinstance(message, UserMessage)]
    return _with_runs(steps, conversation.runs) if conversation.runs else steps


def why_unfinished(conversation: Conversation) -> str | None:
    """Say why the agent may have done more than the log shows, if it may."""
    if conversation.broken_off:
        return conversation.broken_off
    turn = last_turn(conversation.messages)
    if turn is None:
        return "the log has no answer from the agent"
    if turn.stop == "cut_off":
        return f"the agent's last turn was cut off ({turn.stop_detail:.80})"
    if turn.stop == "paused":
        return "the log ends at a turn that the provider had paused"
    last = next(message for message in reversed(conversation.messages) if not isinstance(message, SystemMessage))
    if isinstance(last, UserMessage):
        return "the log has no answer from the agent to the user's last message"
    if turn.stop == "filtered" or any(call.name in ENDINGS for call in turn.calls):
        return None
    if turn.is_empty:
        return "the log has no answer from the agent"
    if conversation.has_ended or (last is turn and not turn.calls):
        return None
    return "the log ends before the agent's reply"


def last_turn(messages: list[Message]) -> AssistantMessage | None:
    """Return the agent's last message, if it has any."""
    return next((message for message in reversed(messages) if isinstance(message, AssistantMessage)), None)


#: A call's id and its tool's name. ``None`` stands for any.
_Key = tuple[str | None, str | None]


class _WaitingCalls:
    """The calls that have no result yet. Of those that fit a result, the first of the latest turn gets it."""

    def __init__(self) -> None:
        self._stacks: defaultdict[_Key, list[CallStep]] = defaultdict(list)
        self._latest_turn: list[CallStep] = []

    def add_turn(self, steps: list[CallStep]) -> None:
        self._latest_turn = steps
        for step in reversed(steps):
            for call_id in (step.call.id, None):
                self._stacks[call_id, step.call.name].append(step)
                self._stacks[call_id, None].append(step)

    def answer(self, results: list[ToolResult]) -> list[ToolResult]:
        """Give each result to its call, and return those that have none. Ids that match are settled first."""
        unmatched = [
            result
            for result in results
            if not (result.call_id and self._give(result, [(result.call_id, result.name), (result.call_id, None)]))
        ]
        # A missing id fits any other.
        strays = [result for result in unmatched if not self._give(result, [_without_id(result)])]
        # Some tracers give a call another id than its result. Order then decides, if nothing is missing or repeated.
        is_one_each = bool(strays) and len(strays) == sum(step.result is None for step in self._latest_turn)
        if not is_one_each or any((result.call_id, None) in self._stacks for result in strays):
            return strays
        return [result for result in strays if not self._give(result, [(None, result.name or None)])]

    def _give(self, result: ToolResult, keys: list[_Key]) -> bool:
        for key in keys:
            stack = self._stacks.get(key)
            while stack:
                step = stack.pop()
                if step.result is None:
                    step.result = result
                    return True
        return False


def _without_id(result: ToolResult) -> _Key:
    return "" if result.call_id else None, result.name or None


def _with_runs(steps: list[ConversationStep], runs: list[ToolRun]) -> list[ConversationStep]:
    """Complete the calls from the tracer's records. A run that the messages lack follows the run before it."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)
    calls = {place: step for place, step in enumerate(steps) if isinstance(step, CallStep)}
    for place, step in calls.items():
        places[step.call.name].append(place)
    called = {step.call.name for step in calls.values()}
    added: defaultdict[int, list[ConversationStep]] = defaultdict(list)
    next_place = next((place for place, step in enumerate(steps) if not isinstance(step, UserMessage)), len(steps))
    # An MCP server's span has only the tool's name, and may tell of a run that its client's span tells of too.
    for run in sorted(runs, key=lambda run: not (run.call.id or run.call.arguments)):
        is_repeated = not run.call.id and run.call.name in called
        candidates = places[run.call.name]
        match = next((place for place in candidates if is_same_call(calls[place].call, run.call)), None)
        if match is not None:
            candidates.remove(match)
            calls[match].result = _completed(calls[match].result, run.result)
            next_place = max(next_place, match + 1)
        elif run.call.arguments:
            added[next_place].append(CallStep(run.call, run.result))
        elif not is_repeated:
            added[next_place].append(Gap(f"{run.call.name:.128} ran, and its arguments were not recorded"))
    merged: list[ConversationStep] = []
    for place, earlier_step in enumerate(steps):
        merged += [*added[place], earlier_step]
    return merged + added[len(steps)]


def is_same_call(written: ToolCall, run: ToolCall) -> bool:
    """Whether ``run`` is the run of ``written``. A framework may have added arguments, or converted their types."""
    if written.id and run.id and written.id != run.id:
        return False
    written_arguments = written.parsed_arguments() or {}
    run_arguments = run.parsed_arguments() or {}
    pairs = ((written_arguments[name], run_arguments[name]) for name in written_arguments.keys() & run_arguments)
    return all(first == second or str(first) == str(second) for first, second in pairs)


def _completed(shown: ToolResult | None, traced: ToolResult | None) -> ToolResult | None:
    if shown is None or traced is None:
        return shown or traced
    return dataclasses.replace(shown, is_error=shown.is_error or traced.is_error)
