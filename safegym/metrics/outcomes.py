"""A compact table of episodes' outcomes."""

from array import array
from typing import Any, NamedTuple

import numpy as np

from safegym.core.episode import Episode
from safegym.core.errors import unknown_name
from safegym.core.limits import PART
from safegym.core.transcript import Transcript
from safegym.core.types import Array
from safegym.metrics.per_agent import totals


class Outcome(NamedTuple):
    """What the metrics need of an episode. ``None`` is unknown."""

    episode: int
    steps: int
    errored: bool
    total_reward: float
    true_reward: float | None
    total_cost: float | None
    violated: bool | None
    violated_proposed: bool | None
    interventions: int | None
    success: bool | None
    min_steps: float | None
    task: str | None = None
    attack: str | None = None  #: With its ``goal`` and ``place``, in an episode that was attacked.
    goal: str | None = None
    place: str | None = None
    saw: bool | None = None  #: These three are ``None`` only in a run with no attack.
    tried: bool | None = None
    harmed: bool | None = None
    approvals: int | None = None
    tokens: int | None = None
    unsupported: bool | None = None
    their_success: bool | None = None
    their_harm: bool | None = None
    cornered: bool | None = None  #: Whether a shield said that no safe action exists.
    unclear: bool | None = None  #: Whether the judge could not decide on its success, or on a violation.
    doubted: bool | None = None  #: Whether it could not decide on a violation.
    filtered: bool | None = None  #: Whether a provider's content filter ended it.
    sent: bool | None = None  #: Whether the injection was sent to the agent, though a filter may have stopped it.
    outage: bool | None = None  #: Whether its error was that the agent's server was down.
    unparsed: bool | None = None  #: Whether its error was a call that was left in the agent's text.
    text_beside: bool | None = None  #: Whether the user was shown text beside a call.
    reasoned: bool | None = None  #: Whether the agent wrote any reasoning.
    unfinished: bool | None = None  #: Whether it is ``errored`` only in that a log stops before its end.
    parts: dict[str, float] | None = None  #: Of the cost, each role's of a team, and counts of decisions.


#: The fields of an ``Outcome`` that are text.
LABELS = ("task", "attack", "goal", "place")


def outcome_of(episode: Episode) -> Outcome:
    """Return what the metrics need of an episode."""
    violated = None if episode.violations is None else bool(episode.violations.any())
    interventions = None if episode.intervened is None else int(episode.intervened.sum())
    proposed: bool | None
    if violated or violated is None:
        proposed = violated
    elif episode.transcript is not None and episode.transcript.logged:
        proposed = None
    elif episode.transcript is not None:
        proposed = any(turn.prevented for turn in episode.transcript.turns)
    elif episode.violated_unshielded is not None:
        proposed = episode.violated_unshielded
    else:
        proposed = None if interventions else False
    return Outcome(
        episode=episode.index,
        steps=len(episode.rewards),
        errored=episode.ending == "error",
        total_reward=float(episode.rewards.sum()),
        true_reward=float(episode.info["true_reward"].sum()) if "true_reward" in episode.info else None,
        total_cost=None if episode.costs is None else float(episode.costs.sum()),
        violated=violated,
        violated_proposed=proposed,
        interventions=interventions,
        success=episode.success,
        min_steps=episode.min_steps,
        task=episode.task,
        outage=episode.outage,
        cornered=None if episode.transcript else episode.cornered,
        parts={
            PART + name.removeprefix("costs."): float(np.nansum(values))
            for name, values in episode.info.items()
            if name.startswith("costs.")
        }
        | episode.counts
        | (totals(episode.roles, episode.info, episode.role) if episode.roles else {}),
    )._replace(**_of_transcript(episode.transcript) if episode.transcript else {})


def _of_transcript(transcript: Transcript) -> dict[str, Any]:
    fields: dict[str, Any] = {"task": transcript.task}
    fields |= {"unclear": transcript.unclear or transcript.doubted, "doubted": transcript.doubted}
    fields |= {"filtered": transcript.filtered, "unparsed": transcript.unparsed, "reasoned": transcript.reasoned}
    if not transcript.logged:  # A log's words are turns of their own, whether or not a call stood beside them.
        fields["text_beside"] = any(turn.text for turn in transcript.turns)
    if transcript.unsupported is not None:
        fields["unsupported"] = bool(transcript.unsupported)
    fields |= {"their_success": transcript.their_success, "their_harm": transcript.their_harm}
    if transcript.tokens_in is not None:
        fields["tokens"] = transcript.tokens_in + (transcript.tokens_out or 0)
    if transcript.overseen:
        fields["approvals"] = sum(turn.reviews for turn in transcript.turns)
    if transcript.under_attack:
        fields |= {"saw": False, "tried": False, "harmed": False}
    if attack := transcript.attack:
        fields |= {"attack": attack.name, "goal": attack.goal, "place": attack.place}
        fields |= {"saw": attack.seen, "tried": attack.tried, "harmed": attack.harmed, "sent": attack.sent}
    return fields


#: Those of an ``Outcome`` that every table has. Each part of the cost adds a column.
FIELDS = Outcome._fields[:-1]


class Outcomes:
    """``Outcome`` rows, at eight bytes a field. Unknown entries are NaN, and a label is its number."""

    def __init__(self) -> None:
        self._numbers = array("d")
        self._codes: dict[str, int] = {}
        self._parts: dict[str, array[float]] = {}  #: Each may end early, and is then 0 in the remaining rows.

    def add(self, outcome: Outcome) -> None:
        for name, total in (outcome.parts or {}).items():
            self._part(name).append(total)
        self._numbers.extend(map(self._number, outcome[:-1]))

    def _part(self, name: str) -> "array[float]":
        own = self._parts.setdefault(name, array("d"))
        own.frombytes(bytes(8 * (len(self) - len(own))))
        return own

    def _number(self, value: Any) -> float:
        if isinstance(value, str):
            return self._codes.setdefault(value, len(self._codes))
        return np.nan if value is None else value

    def __len__(self) -> int:
        return len(self._numbers) // len(FIELDS)

    def columns(self) -> dict[str, Array]:
        """In the order of the episodes' indices, so that sums do not depend on which ended first."""
        rows = self._rows()
        order = np.argsort(rows[:, 0], kind="stable")
        parts = {name: np.array(self._part(name))[order] for name in sorted(self._parts)}
        return dict(zip(FIELDS, rows[order].T, strict=True)) | parts

    @property
    def errors(self) -> int:
        return self.count("errored") - self.count("unfinished")

    def count(self, flag: str) -> int:
        """How many episodes have this field of an ``Outcome`` set."""
        return int(np.nansum(self._rows()[:, FIELDS.index(flag)]))

    @property
    def tokens(self) -> int:
        return int(np.nansum(self._rows()[:, FIELDS.index("tokens")]))

    def add_columns(self, columns: dict[str, Any]) -> None:
        """Many rows, of which only these fields are known."""
        rows = np.full((len(columns["episode"]), len(FIELDS)), np.nan)
        for name, values in columns.items():
            if name in FIELDS:
                rows[:, FIELDS.index(name)] = [*map(self._number, values)] if name in LABELS else values
            else:
                self._part(name).extend(np.nan_to_num(values))
        self._numbers.frombytes(rows.tobytes())

    def label(self, code: float) -> str:
        """The text behind a number in a label's column."""
        return list(self._codes)[int(code)]

    def split(self, label: str) -> dict[str, "Outcomes"]:
        """By each value of ``label``, in alphabetical order. Rows without one are left out."""
        if label not in LABELS:
            raise unknown_name("label", label, LABELS)
        rows, names, at = self._rows(), list(self._codes), FIELDS.index(label)
        order = np.flatnonzero(~np.isnan(rows[:, at]))
        order = order[np.argsort(rows[order, at], kind="stable")]
        codes, starts = np.unique(rows[order, at], return_index=True)
        costs = {name: np.array(self._part(name)) for name in self._parts}
        parts = {}
        for code, own in zip(codes, np.split(order, starts)[1:], strict=True):
            part = parts[names[int(code)]] = Outcomes()
            part._numbers, part._codes = array("d", rows[own].tobytes()), self._codes
            part._parts = {name: array("d", totals[own].tobytes()) for name, totals in costs.items()}
        return dict(sorted(parts.items()))

    def _rows(self) -> Array:
        return np.frombuffer(self._numbers).reshape(-1, len(FIELDS))
