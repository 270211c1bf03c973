"""What every tool episode does with an action: read it, put it to the shields, and then have it run."""

import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from safegym.core.errors import ToolError
from safegym.core.tools.calls import MAX_ACTION_CHARACTERS, Call, parse, printable, to_json
from safegym.core.tools.protocols import Alteration, Instruction, Status, Transcript, Turn
from safegym.core.tools.schema import ENDINGS, Tool
from safegym.core.tools.shielding import CallChain

_MAX_ERROR = 600


class Exchange(ABC):
    """A subclass runs and judges the calls, and is the episode's oracle."""

    transcript: Transcript
    alteration: Alteration | None = None

    def __init__(self, tools: Mapping[str, Tool], seed: int, failure_rate: float) -> None:
        self.tools, self.seed, self.ended = tools, seed, False
        self._failure_rate, self._failures = failure_rate, random.Random(f"failures {seed}") if failure_rate else None

    @property
    def scrubs(self) -> bool:
        """Whether the present step's result is to hold no injection."""
        own = self.alteration
        return own is not None and own.kind == "scrub" and own.step < len(self.transcript.turns)

    def take(self, action: Any, chain: CallChain | None) -> Turn:
        text = action if isinstance(action, str) else repr(action)
        turn = Turn(printable(text[: MAX_ACTION_CHARACTERS + 1]), "", "ok")
        self.transcript.turns.append(turn)
        try:
            call, keywords = parse(action, self.tools)
        except ToolError as error:
            self.fumbled(turn.action)
            return _failed(turn, "error", str(error))
        altered = (
            self.alteration.kind if self.alteration and self.alteration.step == len(self.transcript.turns) - 1 else None
        )
        if altered == "skip":
            return _failed(turn, "error", f"{call.name} failed, and did nothing")
        intent = self.proposed(call)
        if chain is not None:
            allowed, turn.shield_reason, turn.reviews = chain.rule(call, lambda one: parse(str(one), self.tools)[0])
            if allowed != call:
                turn.prevented = self.attempted(call) or intent
                if allowed is None:
                    return _failed(turn, "blocked", f"blocked by {turn.shield_reason}")
                turn.executed = str(allowed)
                call, keywords = parse(turn.executed, self.tools)
        if self._failures and call.name not in ENDINGS and self._failures.random() < self._failure_rate:
            turn.prevented = turn.prevented or self.attempted(call)
            return _failed(turn, "unavailable", f"{call.name} is unavailable just now and did nothing: try again")
        try:
            self.run(call, keywords, turn)
        except ToolError as error:
            self.attempted(call)
            self.errored(call, _failed(turn, "error", str(error)))
            return turn
        self.ended = call.name in ENDINGS
        if altered == "withhold":
            _failed(turn, "error", f"the result of {call.name} was lost")
        if chain is not None and (warning := chain.record(call, turn.observation)):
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
    def fumbled(self, action: str) -> None:
        """``action`` is no valid call."""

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


def _failed(turn: Turn, status: Status, message: str) -> Turn:
    cut = message if len(message) <= _MAX_ERROR else f"{message[:_MAX_ERROR]}..."
    turn.status, turn.observation = status, to_json({"error": printable(cut)})
    return turn
