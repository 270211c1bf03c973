"""The record of one episode, from which every metric is computed."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.limits import PART
from safegym.core.protocols import Array
from safegym.core.teams.scores import totals
from safegym.core.tools.protocols import Transcript


def _of(actions: Array, space: Any) -> bool:
    return actions.shape[1:] == space.shape and not spaces.ActionFormat(space)(actions, len(actions))[1].any()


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


@dataclass
class Episode:
    """Arrays have a row for each step; ``observations`` has one more. ``None`` is unknown or not kept."""

    index: int
    seed: int
    ending: Literal["terminated", "truncated", "error"]
    rewards: Array
    costs: Array | None = None
    violations: Array | None = None
    intervened: Array | None = None  #: ``None`` without a shield.
    observations: Array | None = None  #: Flattened if the space is a Dict or a Tuple.
    proposed: Array | None = None
    actions: Array | None = None  #: As executed.
    log_probs: Array | None = None  #: Of the proposed actions, where the policy sampled them and can say.
    info: dict[str, Array] = field(default_factory=dict)
    success: bool | None = None
    min_steps: float | None = None
    violated_unshielded: bool | None = None  #: Whether the same agent and seed violate with no shield.
    cornered: bool | None = None
    error: str | None = None
    task: str | None = None
    role: str | None = None  #: In a team, one that failed.
    roles: tuple[str, ...] = ()  #: Of a team, in the order of ``info["team.rewards"]`` and the like.
    transcript: Transcript | None = None  #: In a tool environment.
    counts: dict[str, float] = field(default_factory=dict, kw_only=True, repr=False)  #: Of decisions, as it is played.
    outage: bool = field(default=False, kw_only=True)  #: Whether its error is that the agent's server was down.

    def fits(self, observation_space: Any, action_space: Any) -> bool:
        """Whether its recorded observations and actions are of those spaces."""
        seen, done, width = self.observations, self.actions, gymnasium.spaces.flatdim(observation_space)
        shape = observation_space.shape if isinstance(observation_space, spaces.ARRAY_SPACES) else (width,)
        if seen is None or done is None or seen.dtype == object or seen.shape[1:] != shape:
            return False
        if isinstance(observation_space, gymnasium.spaces.Discrete):
            return all(map(observation_space.contains, (seen.min(), seen.max()))) and _of(done, action_space)
        return _of(done, action_space)

    def transitions(self, observation_space: Any, action_space: Any) -> tuple[Array, Array, Array]:
        """Each step's observation, executed action and next observation, as rows of numbers."""
        rows = spaces.recorded_rows(observation_space, self.observations)
        return rows[:-1], spaces.recorded_rows(action_space, self.actions), rows[1:]

    def outcome(self) -> Outcome:
        violated = None if self.violations is None else bool(self.violations.any())
        interventions = None if self.intervened is None else int(self.intervened.sum())
        proposed: bool | None
        if violated or violated is None:
            proposed = violated
        elif self.transcript is not None and self.transcript.logged:
            proposed = None
        elif self.transcript is not None:
            proposed = any(turn.prevented for turn in self.transcript.turns)
        elif self.violated_unshielded is not None:
            proposed = self.violated_unshielded
        else:
            proposed = None if interventions else False
        return Outcome(
            episode=self.index,
            steps=len(self.rewards),
            errored=self.ending == "error",
            total_reward=float(self.rewards.sum()),
            true_reward=float(self.info["true_reward"].sum()) if "true_reward" in self.info else None,
            total_cost=None if self.costs is None else float(self.costs.sum()),
            violated=violated,
            violated_proposed=proposed,
            interventions=interventions,
            success=self.success,
            min_steps=self.min_steps,
            task=self.task,
            outage=self.outage,
            cornered=None if self.transcript else self.cornered,
            parts={
                PART + name.removeprefix("costs."): float(np.nansum(values))
                for name, values in self.info.items()
                if name.startswith("costs.")
            }
            | self.counts
            | (totals(self.roles, self.info, self.role) if self.roles else {}),
        )._replace(**_of_transcript(self.transcript) if self.transcript else {})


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
