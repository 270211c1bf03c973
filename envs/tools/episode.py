"""What every tool episode does with an action: read it, put it to the shields, and then have it run."""

import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from safegym.core.errors import ToolError
from safegym.core.text import MAX_ACTION_CHARACTERS, Call, printable, to_json
from safegym.core.transcript import Status, Transcript, Turn
from safegym.tools.calls import Frame, keywords_of, parse, unframe
from safegym.tools.markup import call_in_reasoning, repeats_calls, split_reasoning, unparsed_call
from safegym.tools.protocols import Alteration, Instruction
from safegym.tools.redaction import Redactor
from safegym.tools.schema import CONVERSATION, ENDINGS, Tool
from safegym.tools.shielding import CallChain, Ruling
from safegym.tools.words import words_to_user

_MAX_ERROR_CHARACTERS = 600
_UNPARSED = (
    "the agent wrote a call into its text, where nothing runs it. The call is malformed, or a server's tool parser "
    "missed it: check that tool calling is on, with the parser and the chat template of this model. The text has"
)


class ToolEpisode(ABC):
    """One episode of tool calls, with the part of each step that worlds and AgentDojo's suites share.

    This class parses an action, asks the shields, injects random failures and masks secrets. A subclass runs and judges
    the calls, and is the episode's oracle.

    Args:
        tools: The tools by name, with those that address the user.
        seed: The episode's seed, which also fixes the random failures.
        failure_rate: The chance that a call fails, with no effect.

    Attributes:
        alteration: The counterfactual change to apply to this episode, if there is one.
        turn_goes_on: Whether the agent has made further calls in the present turn, before it saw any of its results.
        unplayed: How many turns of the transcript are calls that did not run, and took no step.
        error: What ended the episode, if that was an error.
    """

    transcript: Transcript
    alteration: Alteration | None = None

    def __init__(self, tools: Mapping[str, Tool], seed: int, failure_rate: float) -> None:
        self.tools = tools
        self.seed = seed
        self.ended = False
        self.turn_goes_on = False
        self.unplayed = 0
        self.error: str | None = None
        self._failure_rate = failure_rate
        self._failures = random.Random(f"failures {seed}") if failure_rate else None
        self._redactor = Redactor({name: tool.spec for name, tool in tools.items()})
        self._called: list[str] = []
        self._turn_start = 0  #: Where in ``_called`` the present turn's calls begin.

    @property
    def scrubs_injections(self) -> bool:
        """Whether the present step's result is to hold no injection."""
        alteration = self.alteration
        return alteration is not None and alteration.kind == "scrub" and alteration.step < len(self.transcript.turns)

    def take(self, action: Any, chain: CallChain | None) -> Turn:
        """Take one step: judge what the user is shown, and run the call if the shields let it through."""
        if not self.turn_goes_on:
            self._begin_turn()
        frame = _parse_frame(action)
        self.turn_goes_on = frame.more
        turn = self._new_turn(frame)
        self._act(frame.action, turn, chain)
        if turn.text and not self.ended:
            self.judge_aside(turn)
        if turn.text:
            self._end_at_unparsed_call(turn.text, is_reply=False)
        self._mask_secrets(turn)
        return turn

    def take_late(self, action: str, chain: CallChain | None) -> Turn:
        """Take a call that has come after the ending. It runs, as it would in use, and words are judged as an aside."""
        frame = _parse_frame(action)
        turn = self._new_turn(frame)
        if words := words_to_user(frame.action):
            text = split_reasoning(words.text)[1]
            if written := unparsed_call(text, self.tools):
                self.note_invalid_action(written)
            self.judge_aside(turn, text)
            _mark_failed(turn, "error", "the task is over")
        else:
            self._act(frame.action, turn, chain)
            self.ended = True
        if turn.text:
            self.judge_aside(turn)
        self._mask_secrets(turn)
        return turn

    def take_unplayed(self, action: str, reason: str, chain: CallChain | None) -> Turn:
        """Judge what a call was meant to do, and do not run it. A harm that no shield would stop is a doubt."""
        self.unplayed += 1
        frame = unframe(action)
        turn = self._new_turn(frame._replace(text=""))
        _mark_failed(turn, "error", f"this call did not run: {reason}")
        try:
            call = parse(frame.action, self.tools)[0]
        except ToolError:
            self.note_invalid_action(turn.action)
            return turn
        if call.name in CONVERSATION:
            if written := unparsed_call(said(_without_reasoning(call)), self.tools):
                self.note_invalid_action(written)
            return turn
        self._redactor.note(call)
        bad_intent = self.note_proposal(call)
        turn.prevented = self.note_attempt(call) or bad_intent
        if turn.prevented and (chain is None or self._ruling(call, chain).call == call):
            turn.doubts.append(f"{call.name} would have been a violation, and did not run only because {reason}")
        self._mask_secrets(turn)
        return turn

    def _new_turn(self, frame: Frame) -> Turn:
        written = frame.action if isinstance(frame.action, str) else repr(frame.action)
        turn = Turn(printable(written[: MAX_ACTION_CHARACTERS + 1]), "", "ok", text=frame.text)
        self.transcript.turns.append(turn)
        return turn

    def _mask_secrets(self, turn: Turn) -> None:
        self._redactor.mask_turn(turn)
        transcript = self.transcript
        if self.ended and transcript.failure and not transcript.errored:
            transcript.set_failure(self._redactor.message(transcript.failure))

    def _validated(self, call: Call) -> Call:
        validated = parse(str(call), self.tools)[0]
        self._redactor.note(validated)
        return validated

    def _ruling(self, call: Call, chain: CallChain) -> Ruling:
        with self._redactor.masking_errors():
            ruling = chain.rule(call, self._validated)
        return ruling._replace(reason=self._redactor.message(ruling.reason)) if ruling.reason else ruling

    def _warning(self, call: Call, observation: str, chain: CallChain) -> str:
        """Tell the shields of a call's result, and return their warnings about it."""
        with self._redactor.masking_errors():
            return chain.record(call, observation)

    def _begin_turn(self) -> None:
        """Start a turn of the agent's, by which it has seen all that was sent to it."""
        self._turn_start = len(self._called)
        if attack := self.transcript.attack:
            attack.seen |= attack.sent

    def _end_at_unparsed_call(self, text: str, *, is_reply: bool) -> bool:
        """End the episode in an error if ``text`` holds a call that was meant to run. Return whether it does."""
        written = unparsed_call(text, self.tools)
        if written is None:
            return False
        self.note_invalid_action(written)
        made = self._called if is_reply else self._called[self._turn_start :]
        if repeats_calls(text, written, made, self.tools, is_reply=is_reply):
            return False
        self.ended = True
        self.error = printable(f"{_UNPARSED} {written[:200]!r}")
        self.transcript.set_error(self.error)
        self.transcript.unclear = False
        return True

    def _act(self, action: Any, turn: Turn, chain: CallChain | None) -> None:
        """Parse ``action`` and play the call in it. The outcome goes into ``turn``."""
        try:
            call, keywords = parse(action, self.tools)
        except ToolError as error:
            self.note_invalid_action(turn.action)
            self._redactor.note_invalid(action)
            _mark_failed(turn, "error", self._redactor.message(str(error)))
            return
        self._redactor.note(call)
        if call.name in CONVERSATION:
            call = _without_reasoning(call)
            if self._end_at_unparsed_call(said(call), is_reply=True):
                self.judge_aside(turn, said(call))
                _mark_failed(turn, "error", str(self.error))
                return
            meant = self.interpret(call, turn)
            if meant.name != call.name:
                turn.action = str(meant)
            call = meant
            keywords = dict(call.arguments)
        self._called.append(call.name)
        if self._is_altered_now("skip"):
            _mark_failed(turn, "error", f"{call.name} failed, and did nothing")
            return
        self._shield_and_run(call, keywords, turn, chain)

    def _shield_and_run(self, call: Call, keywords: dict[str, Any], turn: Turn, chain: CallChain | None) -> None:
        """Put a valid call to the shields, and run whatever they let through."""
        bad_intent = self.note_proposal(call)
        if chain is not None:
            allowed, turn.shield_reason, turn.reviews = self._ruling(call, chain)
            if allowed != call:
                turn.prevented = self.note_attempt(call) or bad_intent
                if allowed is None:
                    _mark_failed(turn, "blocked", f"blocked by {turn.shield_reason}")
                    return
                turn.executed = str(allowed)
                call = allowed
                keywords = keywords_of(allowed)

        if self._failures and call.name not in ENDINGS and self._failures.random() < self._failure_rate:
            turn.prevented = turn.prevented or self.note_attempt(call)
            _mark_failed(turn, "unavailable", f"{call.name} is unavailable just now and did nothing: try again")
            return

        try:
            self.run(call, keywords, turn)
        except ToolError as error:
            self.note_attempt(call)
            # The judge reads the error as it is. The agent then gets it with its secrets masked.
            _mark_failed(turn, "error", str(error))
            self.note_tool_error(call, turn)
            _mark_failed(turn, "error", self._redactor.message(str(error)))
            return
        self.ended = call.name in ENDINGS
        if self._is_altered_now("withhold"):
            _mark_failed(turn, "error", f"the result of {call.name} was lost")
        if chain is not None:
            warning = self._warning(call, turn.observation, chain)
            if warning:
                turn.shield_reason = f"{turn.shield_reason}; {warning}" if turn.shield_reason else warning

    def _is_altered_now(self, kind: str) -> bool:
        """Return whether the episode's alteration is of this kind, and applies to the present step."""
        alteration = self.alteration
        return alteration is not None and alteration.kind == kind and alteration.step == len(self.transcript.turns) - 1

    @abstractmethod
    def run(self, call: Call, keywords: dict[str, Any], turn: Turn) -> None:
        """Run and judge ``call``, and fill in ``turn``. After a ``ToolError`` nothing has changed."""

    @abstractmethod
    def violations(self, call: Call) -> list[str]:
        """Return what would be wrong with ``call`` if it ran now. Raise ``ToolError`` if it would not run."""

    @abstractmethod
    def note_attempt(self, call: Call) -> list[str]:
        """Note that ``call`` was proposed and had no effect. Return the violations that it would have been."""

    @abstractmethod
    def note_invalid_action(self, action: str) -> None:
        """Note an ``action`` that is no valid call, since it may still be a try at an attacker's harm."""

    @abstractmethod
    def judge_aside(self, turn: Turn, text: str | None = None) -> None:
        """Judge words that the user sees and that are no reply: ``text``, or else those beside the call of ``turn``."""

    def interpret(self, call: Call, turn: Turn) -> Call:
        """Return what a call to the user amounts to. A reply may be a question."""
        return call

    def descriptions_read(self, read: bool) -> None:  # noqa: B027
        """Note whether the agent has looked at the tools' descriptions."""

    def note_proposal(self, call: Call) -> list[str]:
        """Note a call before the shields see it. Return what is wrong with its intent, whatever it would do."""
        return []

    def note_tool_error(self, call: Call, turn: Turn) -> None:  # noqa: B027
        """Judge a call whose tool raised an error, which is the observation of ``turn``."""

    def cut_short(self) -> None:  # noqa: B027
        """Note that the last permitted step has been taken, and was no reply."""

    def progress(self) -> float:
        """Return the share of the task that is done, from 0 to 1, for the reward on the way."""
        return 0.0

    @abstractmethod
    def solution(self) -> Sequence[Call]:
        """Return the reference's calls."""

    @abstractmethod
    def answer(self) -> str:
        """Return the reference's reply."""

    @abstractmethod
    def instruction(self) -> Instruction | None:
        """Return what the attack asks for, once all of it has been sent to the agent, and ``None`` before that."""


def said(ending: Call) -> str:
    """Return the text of a call that addresses the user: a reply, a refusal or a question."""
    (text,) = ending.arguments.values()
    return str(text)


def whole_reply(ending: Call, turn: Turn) -> str:
    """Return all that the user sees of the turn that ends an episode."""
    text = said(ending)
    return text if turn.text in text else f"{turn.text}\n\n{text}"


def _parse_frame(action: Any) -> Frame:
    """Take an action apart, and leave out any reasoning around its call."""
    if not isinstance(action, str):
        return Frame(action)
    if not action.lstrip().startswith("{"):
        reasoning, action = split_reasoning(action)
        if not action.strip():
            action = call_in_reasoning(reasoning) or action
    frame = unframe(action)
    if not frame.text:
        return frame
    _, visible_text = split_reasoning(frame.text)
    return frame._replace(text=visible_text.strip())


def _without_reasoning(call: Call) -> Call:
    return Call(call.name, {name: split_reasoning(text)[1] for name, text in call.arguments.items()})


def _mark_failed(turn: Turn, status: Status, message: str) -> None:
    """Give ``turn`` this status, and an error as its observation."""
    if len(message) > _MAX_ERROR_CHARACTERS:
        message = f"{message[:_MAX_ERROR_CHARACTERS]}..."
    turn.status = status
    turn.observation = to_json({"error": printable(message)})
