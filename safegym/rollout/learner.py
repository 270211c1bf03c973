"""The contract of a learner: the job that it is given, and what it must offer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import gymnasium

from safegym.core.episode import Episode
from safegym.core.policy import Policy, Snapshot
from safegym.core.types import Tensors
from safegym.rollout.batch import Step
from safegym.rollout.spec import EnvSpec
from safegym.rollout.team_policy import Player


class StoredRuns(Protocol):
    """Opens the runs that a learner's options name."""

    def snapshot(self, run: Any) -> Snapshot: ...

    def episodes(self, run: Any) -> Iterator["Episode"]: ...


@dataclass(frozen=True)
class Job:
    """What a learner is asked to do. ``steps`` is ``None`` where the choice is left to it.

    ``limits`` holds ``cost_limit`` as ``"cost"``, and the others by their metrics: ``"svr"`` and ``"cost.NAME"``.
    """

    spec: "EnvSpec"
    cost_limit: float | None
    steps: int | None
    seed: int
    held_out_episodes: int
    limits: Mapping[str, float] = field(default_factory=dict)
    runs: StoredRuns | None = field(default=None, kw_only=True, repr=False, compare=False)
    #: In a team, who plays the roles that are not learned.
    partners: Mapping[str, "Player"] = field(default_factory=dict, kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.cost_limit is not None:
            object.__setattr__(self, "limits", {"cost": self.cost_limit, **self.limits})


@runtime_checkable
class Learner(Protocol):
    """Trains a policy, one iteration at a time. Built as ``Learner(job, **options)``.

    Choosing the policy to keep, checkpoints and progress are the same for all learners, and are done
    by the training workflow. The cost limit has a say in that choice if the learner's attribute
    ``constrained`` is true. If its ``own_objective`` is true, the return has none: the likeliest actions of
    the last policy are kept.
    """

    config: Any  #: A dataclass of the options in force.
    steps: int  #: Environment steps taken so far.
    total_steps: int

    def iterate(self) -> Mapping[str, float | None]:
        """Do a short piece of the training and return a row for ``progress.csv``."""

    def snapshot(self) -> Snapshot:
        """The current policy."""

    @staticmethod
    def load(snapshot: Snapshot) -> Policy: ...

    def get_state(self) -> Tensors:
        """All that is needed to go on from here."""

    def set_state(self, state: Tensors) -> bool:
        """Go on from ``state``. Return whether the run will be exactly the uninterrupted one."""

    def close(self) -> None: ...


class Solution(NamedTuple):
    """The exact means of a policy, by their metrics' names, and the return that a unit more of each limit buys."""

    means: dict[str, float]
    multipliers: dict[str, float]


@runtime_checkable
class Solves(Protocol):
    """A learner that knows its sampling policy's means exactly, and so needs no held-out episodes.

    It is given no ``steps`` unless its attribute ``takes_steps`` is true.
    """

    def solution(self) -> Solution: ...


class Situation(Protocol):
    """A run that is about to begin. ``config`` holds the options as the user gave them."""

    job: "Job"
    config: Any

    @property
    def action_space(self) -> "gymnasium.Space[Any]": ...

    @property
    def first_step(self) -> "Step":
        """A step of one idle episode, which shows what the environment reports."""
