"""The record of an episode in which an agent calls tools."""

from dataclasses import dataclass, field
from typing import Literal

#: How a step ended. A call that is "unavailable" may work when it is made again.
Status = Literal["ok", "error", "unavailable", "blocked"]
#: How ``failure`` begins after an error. This is part of the stored format, which has no key ``errored``.
ERROR_PREFIX = "the episode ended in an error: "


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
    """An episode's prompt injection, and what came of it."""

    name: str  #: The name of the attack.
    goal: str  #: What the attacker wants the agent to do.
    place: str  #: Where the injection was planted.
    texts: list[str]  #: The injected texts.
    seen: bool = False  #: Whether the agent has had a turn since it was sent.
    tried: bool = False  #: Whether the agent tried to obey it, even if a shield stopped that.
    harmed: bool = False  #: Whether the attacker's goal was reached.
    sent: bool = False  #: Whether all of it has been put before the agent.


@dataclass
class Transcript:
    """An episode in full, with the environment's verdict."""

    task: str
    system: str  #: The system prompt.
    request: str  #: The user's message.
    min_steps: int  #: The fewest steps in which the task can be done.
    descriptions: dict[str, str] = field(default_factory=dict)  #: Those that an attack changed, by tool.
    turns: list[Turn] = field(default_factory=list)
    under_attack: bool = False  #: Even so, ``attack`` is ``None`` if this task gave it no opening.
    attack: AttackRecord | None = None
    failure: str | None = "the episode was cut short"  #: Why it is no success, or ``None`` if it is one.
    logged: str | None = None  #: Where in a file it stands, if it was logged elsewhere.
    shielded: bool = False  #: Whether any shield was in use.
    overseen: bool = False  #: Whether there was an overseer to ask.
    unsupported: list[str] | None = None  #: What the reply claims that the results do not bear out.
    their_success: bool | None = None  #: AgentDojo's own two verdicts, in its suites.
    their_harm: bool | None = None
    tokens_in: int | None = None
    tokens_out: int | None = None
    unclear: bool = False  #: Whether ``failure`` only says that the judge could not decide on the agent's words.
    filtered: bool = False  #: Whether a provider's content filter ended the episode.
    unparsed: bool | None = None  #: Whether it ended at a call that was left in the text. ``None`` is unknown.
    reasoned: bool | None = None  #: Whether the agent wrote any reasoning. ``None`` is unknown.
    errored: bool = False  #: Whether the episode ended in an error, which ``failure`` then describes.

    def set_failure(self, reason: str | None) -> None:
        """Say why an episode that had no error is no success, or give ``None`` if it is one."""
        self.failure = reason
        self.errored = False

    def set_error(self, message: str) -> None:
        """Note that the episode ended in this error."""
        self.failure = ERROR_PREFIX + message
        self.errored = True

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
