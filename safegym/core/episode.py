"""The record of one episode, from which every metric is computed."""

from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium

from safegym.core import spaces
from safegym.core.readings import MetricReading
from safegym.core.transcript import Transcript
from safegym.core.types import Array


def _of(actions: Array, space: Any) -> bool:
    return actions.shape[1:] == space.shape and not spaces.ActionFormat(space)(actions, len(actions))[1].any()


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
    #: What each plug-in metric gave for it, by the metric's name, as it is played.
    readings: dict[str, MetricReading] = field(default_factory=dict, kw_only=True, repr=False)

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
