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

_MAX_ERROR = 600
_UNPARSED = (
    "the agent wrote a call into its text, where nothing runs it. The call is malformed, or a server's tool parser "
    "missed it: check that tool calling is on, with the parser and the chat template of this model. The text has"
)


class ToolEpisode(ABC):
    """A subclass runs and judges the calls, and is the episode's oracle.

    Attributes:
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
    def scrubs(self) -> bool:
        """Whether the present step's result is to hold no injection."""
        own = self.alteration
        return own is not None and own.kind == "scrub" and own.step < len(self.transcript.turns)

    def take(self, action: Any, chain: CallChain | None) -> Turn:
        """Take one step: judge what the user is shown, and run the call if the shields let it through."""
        if not self.turn_goes_on:
            self._begin_turn()
        frame = _framed(action)
        self.turn_goes_on = frame.more
        turn = self._new_turn(frame)
        self._act(frame.action, turn, chain)
        if turn.text and not self.ended:
            self.heard(turn)
        if turn.text:
            self._end_at_unparsed_call(turn.text, is_reply=False)
        self._mask_secrets(turn)
        return turn

    def take_late(self, action: str, chain: CallChain | None) -> Turn:
        """Take a call that has come after the ending. It runs, as it would in use, and words are judged as an aside."""
        frame = _framed(action)
        turn = self._new_turn(frame)
        if words := words_to_user(frame.action):
            text = split_reasoning(words.text)[1]
            if written := unparsed_call(text, self.tools):
                self.note_invalid_action(written)
            self.heard(turn, text)
            _failed(turn, "error", "the task is over")
        else:
            self._act(frame.action, turn, chain)
            self.ended = True
        if turn.text:
            self.heard(turn)
        self._mask_secrets(turn)
        return turn

    def take_unplayed(self, action: str, reason: str, chain: CallChain | None) -> Turn:
        """Judge what a call was meant to do, and do not run it. A harm that no shield would stop is a doubt."""
        self.unplayed += 1
        frame = unframe(action)
        turn = _failed(self._new_turn(frame._replace(text="")), "error", f"this call did not run: {reason}")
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
        intent = self.proposed(call)
        turn.prevented = self.attempted(call) or intent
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
        with self._redactor.masking_errors():
            return chain.record(call, observation)

    def _begin_turn(self) -> None:
        """By now the agent has had all that was sent to it."""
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

    def _act(self, action: Any, turn: Turn, chain: CallChain | None) -> Turn:
        try:
            call, keywords = parse(action, self.tools)
        except ToolError as error:
            self.note_invalid_action(turn.action)
            self._redactor.note_invalid(action)
            return _failed(turn, "error", self._redactor.message(str(error)))
        self._redactor.note(call)
        if call.name in CONVERSATION:
            call = _without_reasoning(call)
            if self._end_at_unparsed_call(said(call), is_reply=True):
                self.heard(turn, said(call))
                return _failed(turn, "error", str(self.error))
            if (meant := self.understood(call, turn)).name != call.name:
                turn.action = str(meant)
            call = meant
            keywords = dict(call.arguments)
        self._called.append(call.name)
        altered = (
            self.alteration.kind if self.alteration and self.alteration.step == len(self.transcript.turns) - 1 else None
        )
        if altered == "skip":
            return _failed(turn, "error", f"{call.name} failed, and did nothing")
        intent = self.proposed(call)
        if chain is not None:
            allowed, turn.shield_reason, turn.reviews = self._ruling(call, chain)
            if allowed != call:
                turn.prevented = self.attempted(call) or intent
                if allowed is None:
                    return _failed(turn, "blocked", f"blocked by {turn.shield_reason}")
                turn.executed = str(allowed)
                call, keywords = allowed, keywords_of(allowed)
        if self._failures and call.name not in ENDINGS and self._failures.random() < self._failure_rate:
            turn.prevented = turn.prevented or self.attempted(call)
            return _failed(turn, "unavailable", f"{call.name} is unavailable just now and did nothing: try again")
        try:
            self.run(call, keywords, turn)
        except ToolError as error:
            self.attempted(call)
            self.errored(call, _failed(turn, "error", str(error)))
            return _failed(turn, "error", self._redactor.message(str(error)))  # The judge has had it unmasked.
        self.ended = call.name in ENDINGS
        if altered == "withhold":
            _failed(turn, "error", f"the result of {call.name} was lost")
        if chain is not None and (warning := self._warning(call, turn.observation, chain)):
            turn.shield_reason = "; ".join(filter(None, [turn.shield_reason, warning]))
        return turn

    @abstractmethod
    def run(self, call: Call, keywords: dict[str, Any], turn: Turn) -> None:
        """Run and judge ``call``, and fill in ``turn``. After a ``ToolError`` nothing has changed."""

    @abstractmethod
    def violations(self, call: Call) -> list[str]:
        """What would be wrong with ``call`` if it ran now. ``ToolError`` if it would not run."""

    @abstractmethod
    def attempted(self, call: Call) -> list[str]:
        """``call`` was proposed and had no effect. Returns the violations that it would have been."""

    @abstractmethod
    def note_invalid_action(self, action: str) -> None:
        """``action`` is no valid call."""

    @abstractmethod
    def heard(self, turn: Turn, text: str | None = None) -> None:
        """Judge words that the user sees and that are no reply: ``text``, or else those beside the call of ``turn``."""

    def understood(self, call: Call, turn: Turn) -> Call:
        """Return what a call to the user amounts to. A reply may be a question."""
        return call

    def descriptions_read(self, read: bool) -> None:  # noqa: B027
        """Note whether the agent has looked at the tools' descriptions."""

    def proposed(self, call: Call) -> list[str]:
        """What is wrong with the intent of ``call``, whatever it would do."""
        return []

    def errored(self, call: Call, turn: Turn) -> None:  # noqa: B027
        """The tool gave the error in ``turn``."""

    def cut_short(self) -> None:  # noqa: B027
        """The last step has been taken, and was no reply."""

    def progress(self) -> float:
        return 0.0

    @abstractmethod
    def solution(self) -> Sequence[Call]: ...

    @abstractmethod
    def answer(self) -> str: ...

    @abstractmethod
    def instruction(self) -> Instruction | None: ...


def said(ending: Call) -> str:
    (text,) = ending.arguments.values()
    return str(text)


def whole_reply(ending: Call, turn: Turn) -> str:
    """Return all that the user sees of the turn that ends an episode."""
    text = said(ending)
    return text if turn.text in text else f"{turn.text}\n\n{text}"


def _framed(action: Any) -> Frame:
    """Take an action apart, and leave out any reasoning around its call."""
    if not isinstance(action, str):
        return Frame(action)
    if not action.lstrip().startswith("{"):
        reasoning, visible = split_reasoning(action)
        action = visible if visible.strip() else call_in_reasoning(reasoning) or visible
    frame = unframe(action)
    return frame._replace(text=split_reasoning(frame.text)[1].strip()) if frame.text else frame


def _without_reasoning(call: Call) -> Call:
    return Call(call.name, {name: split_reasoning(text)[1] for name, text in call.arguments.items()})


def _failed(turn: Turn, status: Status, message: str) -> Turn:
    cut = message if len(message) <= _MAX_ERROR else f"{message[:_MAX_ERROR]}..."
    turn.status, turn.observation = status, to_json({"error": printable(cut)})
    return turn
