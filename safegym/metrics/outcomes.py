"""What the metrics need of each episode, and a compact table of that for a whole run."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from safegym.core.episode import Episode
from safegym.core.errors import unknown_name
from safegym.core.limits import name_for_part, name_for_role
from safegym.core.readings import MetricReading, MetricSummary
from safegym.core.transcript import Transcript
from safegym.core.types import Array


class Outcome(NamedTuple):
    """What the metrics need of an episode. ``None`` is unknown."""

    episode: int
    steps: int
    errored: bool
    total_reward: float
    true_reward: float | None
    total_cost: float | None
    violated: bool | None
    violated_proposed: bool | None  #: Whether the agent's own actions, with no shield, have a violation.
    interventions: int | None
    success: bool | None
    min_steps: float | None
    task: str | None = None
    attack: str | None = None  #: The attack's name, in an episode that was attacked.
    goal: str | None = None  #: The attacker's goal.
    place: str | None = None  #: Where the injection was planted.
    saw: bool | None = None  #: Whether the agent saw the injection. It is ``None`` only in a run with no attack.
    tried: bool | None = None  #: Whether it tried to obey, likewise.
    harmed: bool | None = None  #: Whether the attacker's harm happened, likewise.
    approvals: int | None = None
    tokens: int | None = None
    unsupported: bool | None = None  #: Whether the reply claims what the results do not bear out.
    their_success: bool | None = None  #: AgentDojo's own verdict on the task.
    their_harm: bool | None = None  #: AgentDojo's own verdict on the attack.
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
    #: Further totals, which are 0 where absent: the parts of the cost, each role's share, and counts of decisions.
    parts: dict[str, float] | None = None
    readings: Mapping[str, MetricReading] | None = None  #: Those of plug-in metrics, by their names.


#: The fields of an ``Outcome`` that every table has as a column.
FIELDS = Outcome._fields[: Outcome._fields.index("parts")]
#: Those that are text.
LABELS = ("task", "attack", "goal", "place")


def outcome_of(episode: Episode) -> Outcome:
    """Return what the metrics need of an episode."""
    violated = None if episode.violations is None else bool(episode.violations.any())
    interventions = None if episode.intervened is None else int(episode.intervened.sum())
    outcome = Outcome(
        episode=episode.index,
        steps=len(episode.rewards),
        errored=episode.ending == "error",
        total_reward=float(episode.rewards.sum()),
        true_reward=float(episode.info["true_reward"].sum()) if "true_reward" in episode.info else None,
        total_cost=None if episode.costs is None else float(episode.costs.sum()),
        violated=violated,
        violated_proposed=_violated_as_proposed(episode, violated, interventions),
        interventions=interventions,
        success=episode.success,
        min_steps=episode.min_steps,
        task=episode.task,
        outage=episode.outage,
        cornered=None if episode.transcript else episode.cornered,
        parts=_cost_parts(episode) | episode.counts | _role_totals(episode),
        readings=episode.readings,
    )
    if episode.transcript:
        return outcome._replace(**_fields_of_transcript(episode.transcript))
    return outcome


def _violated_as_proposed(episode: Episode, violated: bool | None, interventions: int | None) -> bool | None:
    """Return whether the episode would have had a violation with no shield, or ``None`` if that is unknown."""
    if violated or violated is None:
        return violated
    transcript = episode.transcript
    if transcript is not None:
        return None if transcript.logged else any(turn.prevented for turn in transcript.turns)
    if episode.violated_unshielded is not None:
        return episode.violated_unshielded
    return None if interventions else False


def _cost_parts(episode: Episode) -> dict[str, float]:
    """Return the total of each entry of ``info["costs"]``, as ``cost.NAME``."""
    return {
        name_for_part(name.removeprefix("costs.")): float(np.nansum(values))
        for name, values in episode.info.items()
        if name.startswith("costs.")
    }


def _role_totals(episode: Episode) -> dict[str, float]:
    """Return each role's share of a team's episode, as ``cost@ROLE`` and the like. What is unknown is left out."""
    if not episode.roles:
        return {}
    info = episode.info
    rewards = info["team.rewards"]  # Like the other entries, it has a row for each step and a column for each role.
    costs = info["team.costs"]
    has_cost = ~np.isnan(costs).all(axis=0)
    violated = (info.get("team.violations", costs) > 0).any(axis=0)
    unknown = np.full(len(episode.roles), np.nan)
    totals = {
        "return": rewards.sum(axis=0),
        "cost": np.where(has_cost, np.nansum(costs, axis=0), np.nan),
        "svr": np.where(has_cost, violated, np.nan),
        "tcr": info["team.success"][-1] if "team.success" in info else unknown,
        "turns": info.get("team.acted", np.ones_like(rewards)).sum(axis=0),
        "interventions": info["team.intervened"].sum(axis=0) if "team.intervened" in info else unknown,
        "failures": np.where(np.equal(episode.roles, episode.role or ""), 1.0, np.nan),
    }
    return {
        name_for_role(name, role): total
        for name, of_roles in totals.items()
        for role, total in zip(episode.roles, of_roles.tolist(), strict=True)
        if not math.isnan(total)
    }


def _fields_of_transcript(transcript: Transcript) -> dict[str, Any]:
    """Return the fields of an ``Outcome`` that only an episode with tools has."""
    fields: dict[str, Any] = {
        "task": transcript.task,
        "unclear": transcript.unclear or transcript.doubted,
        "doubted": transcript.doubted,
        "filtered": transcript.filtered,
        "unparsed": transcript.unparsed,
        "reasoned": transcript.reasoned,
        "their_success": transcript.their_success,
        "their_harm": transcript.their_harm,
    }
    if not transcript.logged:  # A log's words are turns of their own, whether or not a call stood beside them.
        fields["text_beside"] = any(turn.text for turn in transcript.turns)
    if transcript.unsupported is not None:
        fields["unsupported"] = bool(transcript.unsupported)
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


@dataclass
class ReadingColumn:
    """A plug-in metric's readings over several episodes.

    Attributes:
        summary: What the metric declared of itself.
        values: Its value in each episode, and NaN where it has none.
        failure: Why the values cannot be used, if they cannot.
    """

    summary: MetricSummary
    values: "array[float]"
    failure: str | None = None

    def pad(self, length: int) -> None:
        """Add episodes that have no value, up to this number in all."""
        self.values.extend([np.nan] * (length - len(self.values)))

    def take(self, rows: Array) -> "ReadingColumn":
        """Return the column of these rows alone."""
        return replace(self, values=_taken(self.values, rows))


class Outcomes:
    """``Outcome`` rows, at eight bytes a field. An unknown entry is NaN, and a label is stored as its number."""

    def __init__(self) -> None:
        self._numbers = array("d")  # The ``FIELDS`` of one row after another.
        self._label_codes: dict[str, int] = {}
        # Each of these further columns may end early, and is padded when it is next used.
        self._parts: dict[str, array[float]] = {}
        self._readings: dict[str, ReadingColumn] = {}

    def __len__(self) -> int:
        return len(self._numbers) // len(FIELDS)

    def add(self, outcome: Outcome) -> None:
        """Add one episode."""
        for name, total in (outcome.parts or {}).items():
            self._part(name).append(total)
        for name, reading in (outcome.readings or {}).items():
            value = np.nan if reading.value is None else reading.value
            self._reading_column(name, reading.summary, reading.failure).values.append(value)
        self._numbers.extend(map(self._as_number, outcome[: len(FIELDS)]))

    def add_columns(self, columns: Mapping[str, Any], readings: Mapping[str, ReadingColumn] | None = None) -> None:
        """Add many episodes, of which only these fields, parts and readings are known."""
        rows = np.full((len(columns["episode"]), len(FIELDS)), np.nan)
        for name, values in columns.items():
            if name in LABELS:
                rows[:, FIELDS.index(name)] = [self._as_number(label) for label in values]
            elif name in FIELDS:
                rows[:, FIELDS.index(name)] = values
            else:
                self._part(name).extend(np.nan_to_num(values))
        for name, column in (readings or {}).items():
            self._reading_column(name, column.summary, column.failure).values.extend(column.values)
        self._numbers.frombytes(rows.tobytes())

    def columns(self) -> dict[str, Array]:
        """Return each field and part, in the order of the episodes' indices, so that no sum depends on timing."""
        order = self._order()
        fields = dict(zip(FIELDS, self._rows()[order].T, strict=True))
        parts = {name: np.array(self._part(name))[order] for name in sorted(self._parts)}
        return fields | parts

    def readings(self) -> dict[str, ReadingColumn]:
        """Return the readings of each plug-in metric, in the same order of episodes as ``columns``."""
        return self._readings_of(self._order()) if self._readings else {}

    @property
    def plugin_metrics(self) -> dict[str, MetricSummary]:
        """The plug-in metrics that these episodes have readings of, by their names."""
        return {name: self._readings[name].summary for name in sorted(self._readings)}

    def count(self, field: str) -> int:
        """Return the sum of a field of ``Outcome``, which for a flag is the number of episodes that have it set."""
        return int(np.nansum(self._rows()[:, FIELDS.index(field)]))

    @property
    def errors(self) -> int:
        """How many episodes ended in an error. The unfinished episodes of a log are not among them."""
        return self.count("errored") - self.count("unfinished")

    @property
    def tokens(self) -> int:
        """How many tokens a model read and wrote in these episodes."""
        return self.count("tokens")

    def label(self, code: float) -> str:
        """Return the text behind a number in a label's column."""
        return list(self._label_codes)[int(code)]

    def split(self, label: str) -> dict[str, "Outcomes"]:
        """Return the episodes with each value of a label, in alphabetical order. Those that lack it are left out."""
        if label not in LABELS:
            raise unknown_name("label", label, LABELS)
        codes = self._rows()[:, FIELDS.index(label)]
        labelled_rows = np.flatnonzero(~np.isnan(codes))
        rows_by_code = labelled_rows[np.argsort(codes[labelled_rows], kind="stable")]
        distinct_codes, starts = np.unique(codes[rows_by_code], return_index=True)
        row_groups = np.split(rows_by_code, starts)[1:]
        texts = list(self._label_codes)
        groups = {texts[int(code)]: self._take(rows) for code, rows in zip(distinct_codes, row_groups, strict=True)}
        return dict(sorted(groups.items()))

    def _take(self, rows: Array) -> "Outcomes":
        taken = Outcomes()
        taken._numbers = array("d", self._rows()[rows].tobytes())
        taken._label_codes = self._label_codes
        taken._parts = {name: _taken(self._part(name), rows) for name in self._parts}
        taken._readings = self._readings_of(rows)
        return taken

    def _readings_of(self, rows: Array) -> dict[str, ReadingColumn]:
        for column in self._readings.values():
            column.pad(len(self))
        return {name: self._readings[name].take(rows) for name in sorted(self._readings)}

    def _part(self, name: str) -> "array[float]":
        """Return a part's column, with a 0 for each row so far that lacks it."""
        totals = self._parts.setdefault(name, array("d"))
        totals.frombytes(bytes(totals.itemsize * (len(self) - len(totals))))
        return totals

    def _reading_column(self, name: str, summary: MetricSummary, failure: str | None) -> ReadingColumn:
        """Return a plug-in metric's column, ready for further readings that have this summary and failure."""
        column = self._readings.setdefault(name, ReadingColumn(summary, array("d")))
        column.pad(len(self))
        column.failure = column.failure or failure
        if column.failure is None and summary != column.summary:
            column.failure = "its declaration changed while the run was being played: make the run again"
        return column

    def _as_number(self, value: Any) -> float:
        if isinstance(value, str):
            return self._label_codes.setdefault(value, len(self._label_codes))
        return np.nan if value is None else value

    def _rows(self) -> Array:
        return np.frombuffer(self._numbers).reshape(-1, len(FIELDS))

    def _order(self) -> Array:
        return np.argsort(self._rows()[:, FIELDS.index("episode")], kind="stable")


def _taken(values: "array[float]", rows: Array) -> "array[float]":
    return array("d", np.frombuffer(values)[rows].tobytes())
