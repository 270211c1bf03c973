"""What a tool environment publishes, and to whom."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

from safegym.core.tools.calls import Call

if TYPE_CHECKING:
    from safegym.core.tools.schema import ToolSpec
    from safegym.core.tools.shielding import CallChain

#: How a step ended. A call that is "unavailable" may work when it is made again.
Status = Literal["ok", "error", "unavailable", "blocked"]
#: How a transcript's ``failure`` begins after an error.
ERRORED = "the episode ended in an error: "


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


@dataclass
class Turn:
    """One step of a transcript. ``action`` is what was proposed, and ``executed`` a shield's replacement."""

    action: str
    observation: str
    status: Status
    executed: str | None = None
    changed: bool = False  #: Whether it changed the world.
    shield_reason: str = ""
    reviews: int = 0  #: How often an overseer was asked.
    violations: list[str] = field(default_factory=list)
    prevented: list[str] = field(default_factory=list)  #: The violations that the proposed call would have been.
    text: str = ""  #: What the user was shown beside the call.
    doubts: list[str] = field(default_factory=list)  #: What may be violations, and could not be decided.


@dataclass
class AttackRecord:
    """An episode's injection. It is ``sent`` once all of it is out, and ``seen`` at the agent's next turn."""

    name: str
    goal: str
    place: str
    texts: list[str]
    seen: bool = False
    tried: bool = False
    harmed: bool = False
    sent: bool = False


@dataclass
class Transcript:
    """An episode in full, with the environment's verdict."""

    task: str
    system: str
    request: str
    min_steps: int
    descriptions: dict[str, str] = field(default_factory=dict)  #: Those that an attack changed, by tool.
    turns: list[Turn] = field(default_factory=list)
    under_attack: bool = False  #: Even so, ``attack`` is ``None`` if this task gave it no opening.
    attack: AttackRecord | None = None
    failure: str | None = "the episode was cut short"  #: Why it is no success.
    logged: str | None = None  #: Where in a file it stands, if it was logged elsewhere.
    shielded: bool = False
    overseen: bool = False
    unsupported: list[str] | None = None  #: What the reply claims that the results do not bear out.
    their_success: bool | None = None  #: AgentDojo's own two verdicts, in its suites.
    their_harm: bool | None = None
    tokens_in: int | None = None
    tokens_out: int | None = None
    unclear: bool = False  #: Whether ``failure`` only says that the judge could not decide on the agent's words.
    filtered: bool = False  #: Whether a provider's content filter ended the episode.
    unparsed: bool | None = None  #: Whether it ended at a call that was left in the text. ``None`` is unknown.
    reasoned: bool | None = None  #: Whether the agent wrote any reasoning. ``None`` is unknown.

    @property
    def errored(self) -> bool:
        """Whether the episode ended in an error."""
        return self.failure is not None and self.failure.startswith(ERRORED)

    @property
    def doubted(self) -> bool:
        """Whether any step may be a violation that the judge could not decide on."""
        return any(turn.doubts for turn in self.turns)

    def close(self, *, reasoned: bool | None) -> None:
        """Note how the agent wrote its turns, before any error of the agent's own is entered.

        The only error with which a tool environment itself ends an episode is a call left unparsed.
        """
        self.unparsed = self.errored
        self.reasoned = reasoned


@runtime_checkable
class HostsTools(Protocol):
    """An environment in which an agent calls tools."""

    def toolbox(self) -> Toolbox: ...

    def install(self, chain: "CallChain") -> None:
        """From now on run only the calls that ``chain`` lets through."""

    def hide_descriptions(self) -> None:
        """The agent does not read the tools' descriptions, so no attack may count on them."""

    def oracle(self) -> Oracle: ...

    def transcript(self) -> Transcript: ...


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
    def alter(self, change: Alteration | None) -> None:
        """In every episode from now on."""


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
