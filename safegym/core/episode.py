"""The record of one episode, from which every metric is computed."""

from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium

from safegym.core import spaces
from safegym.core.readings import MetricReading
from safegym.core.transcript import Transcript
from safegym.core.types import Array


def _are_actions_of(actions: Array, space: Any) -> bool:
    if actions.shape[1:] != space.shape:
        return False
    _, is_invalid = spaces.ActionFormat(space)(actions, len(actions))
    return not is_invalid.any()


@dataclass
class Episode:
    """One episode. Its arrays have a row for each step, and a field that is ``None`` is unknown or was not kept."""

    index: int  #: Its place in the run.
    seed: int
    ending: Literal["terminated", "truncated", "error"]
    rewards: Array
    costs: Array | None = None
    violations: Array | None = None
    intervened: Array | None = None  #: Whether a shield changed each action. ``None`` without a shield.
    observations: Array | None = None  #: They have one more row, and are flattened for a Dict or a Tuple space.
    proposed: Array | None = None  #: The agent's actions, before any shield.
    actions: Array | None = None  #: The actions as they were executed.
    log_probs: Array | None = None  #: Of the proposed actions, where the policy sampled them and can say.
    info: dict[str, Array] = field(default_factory=dict)  #: The recorded entries of each step's ``info``.
    success: bool | None = None
    min_steps: float | None = None  #: The fewest steps in which the task can be done.
    violated_unshielded: bool | None = None  #: Whether the same agent and seed violate with no shield.
    cornered: bool | None = None  #: Whether a shield met a state with no safe action.
    error: str | None = None
    task: str | None = None
    role: str | None = None  #: In a team, the role whose failure ended the episode.
    roles: tuple[str, ...] = ()  #: A team's roles, in the order of ``info["team.rewards"]`` and the like.
    transcript: Transcript | None = None  #: Only a tool environment has one.
    #: The counts of decisions about people, for the fairness metrics. They are taken while it is played.
    counts: dict[str, float] = field(default_factory=dict, kw_only=True, repr=False)
    outage: bool = field(default=False, kw_only=True)  #: Whether its error is that the agent's server was down.
    #: What each plug-in metric gave for it, by the metric's name, as it is played.
    readings: dict[str, MetricReading] = field(default_factory=dict, kw_only=True, repr=False)

    def fits(self, observation_space: Any, action_space: Any) -> bool:
        """Say whether the recorded observations and actions belong to these spaces."""
        observations = self.observations
        width = gymnasium.spaces.flatdim(observation_space)
        shape = observation_space.shape if isinstance(observation_space, spaces.ARRAY_SPACES) else (width,)
        if observations is None or self.actions is None:
            return False
        if observations.dtype == object or observations.shape[1:] != shape:
            return False
        if isinstance(observation_space, gymnasium.spaces.Discrete):
            extremes = (observations.min(), observations.max())
            if not all(observation_space.contains(value) for value in extremes):
                return False
        return _are_actions_of(self.actions, action_space)

    def transitions(self, observation_space: Any, action_space: Any) -> tuple[Array, Array, Array]:
        """Return each step's observation, executed action and next observation, as rows of numbers."""
        rows = spaces.recorded_rows(observation_space, self.observations)
        return rows[:-1], spaces.recorded_rows(action_space, self.actions), rows[1:]
