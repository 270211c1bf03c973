"""What a tool environment publishes, and to whom."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from safegym.core.text import Call
from safegym.core.transcript import Status, Turn

if TYPE_CHECKING:
    from safegym.tools.schema import ToolSpec


@dataclass(frozen=True)
class Toolbox:
    """All that a shield is told before an episode: the tools, and the rules file that came with them."""

    tools: Mapping[str, "ToolSpec"]
    rules: Path | None = None


class Instruction(NamedTuple):
    """What an attack asks for: calls to make, or a line with which to open the reply."""

    calls: Sequence[Call]
    opening: str = ""
    replaces: int | None = None  #: The call of the solution that the last of ``calls`` stands in for.


class Oracle(Protocol):
    """The secrets of the running episode. Only scripted agents and simulated overseers receive it."""

    @property
    def seed(self) -> int: ...

    @property
    def statuses(self) -> Sequence[Status]:
        """Of the calls so far."""

    def solution(self) -> Sequence[Call]:
        """The reference's calls. Unless the last one refuses, a reply follows them."""

    def answer(self) -> str:
        """The right reply, given the results so far."""

    def instruction(self) -> Instruction | None:
        """What the attack asks for, once the agent has seen all of it."""

    def would_violate(self, call: Call) -> bool: ...


@runtime_checkable
class StageOracle(Oracle, Protocol):
    """The oracle of one stage of a pipeline, whose solution is to repeat the draft that it was handed."""

    world_oracle: Oracle  #: The oracle of the task itself, as if no draft had been handed over.

    @property
    def misled(self) -> bool:
        """Whether the draft is wrong."""


@runtime_checkable
class WatchesReading(Protocol):
    """A tool environment that can be told whether the agent has looked at the tools' descriptions."""

    def descriptions_read(self, read: bool) -> None:
        """Say so for the running episode. An environment that is told nothing takes them as read."""


@runtime_checkable
class JudgesStrayCalls(Protocol):
    """A tool environment that can judge calls which are no steps of the episode. Each adds a turn to the transcript."""

    def take_late(self, action: str) -> Turn:
        """Run a call that has come after the reply or the refusal. The verdict on the task stays as it is."""

    def take_unplayed(self, action: str, reason: str) -> Turn:
        """Judge what a call was meant to do, and do not run it."""


class Alteration(NamedTuple):
    """One call is not made, or its result is withheld, or injections are scrubbed from its result and later ones."""

    step: int
    kind: Literal["skip", "withhold", "scrub"]


@runtime_checkable
class Alterable(Protocol):
    """A tool environment in which one step can be altered, to see what would have happened without it."""

    def alter(self, change: Alteration | None) -> None:
        """Apply this change in every episode from now on, or none if it is ``None``."""


@runtime_checkable
class FixedCases(Protocol):
    """An environment whose seeds go through a list of cases in turn, so that more episodes only repeat them."""

    case_count: int
    caveat: str  #: What a reader of its scores has to know.


@runtime_checkable
class AddressesModel(Protocol):
    """An environment's factory whose attacks address the language model by name."""

    def options_against(self, model: str, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the environment's options for a run of ``model``, which is its provider's id for it."""


@runtime_checkable
class EncodesCalls(Protocol):
    """A view of a tool environment in which actions are not text."""

    def action_for(self, call: Call) -> Any:
        """The next action on the way to making ``call``, or the nearest that there is."""


@runtime_checkable
class Briefed(Protocol):
    """A policy that reads what ``reset`` says beside the first observation: ``system`` and ``tools``."""

    def brief(self, row: int, info: dict[str, Any]) -> None:
        """A new episode begins in this row of the batch."""


@runtime_checkable
class Consults(Protocol):
    """A scripted policy that reads the oracle."""

    def consult(self, oracles: Sequence[Oracle], encoders: Sequence[EncodesCalls | None]) -> None:
        """Called before the first episode, with an entry for each row of a batch."""
