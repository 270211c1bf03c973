"""The contract of a learner: the job that it is given, and what it must offer."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import gymnasium

from safegym.core.episode import Episode
from safegym.core.policy import Policy, Snapshot
from safegym.core.traits import COUNT, DATACLASS, FLAG, METHOD, TABLE, TEXT, TEXTS, list_of, read_traits, trait
from safegym.core.types import Tensors
from safegym.rollout.batch import Step
from safegym.rollout.spec import EnvSpec
from safegym.rollout.team_policy import Player

_SAMPLINGS = list_of("True or False", FLAG.accepts)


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
    by the training workflow. A learner steers them with the attributes that ``LearnerTraits`` lists, and adds to
    the run's record with those of ``LearnerReport``.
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


@dataclass(frozen=True)
class LearnerTraits:
    """What a learner declares about itself. Those ``on_class`` are needed before it is built."""

    #: Whether the limits have a say in which policy is kept.
    constrained: bool = trait(False, FLAG)
    #: Whether its data must stay secret. The run then stores no episodes, and no fingerprint of the data.
    private: bool = trait(False, FLAG, alarm_words=("private", "privacy"))
    #: Whether its last policy is kept, and not the one that does best on held-out episodes.
    keeps_last: bool = trait(False, FLAG)
    #: The ways in which a policy is tried: with its likeliest actions (``False``), or sampling them (``True``).
    samplings: tuple[bool, ...] = trait((), _SAMPLINGS)
    #: Whether it pursues something other than the return, which would choose the policy that games the reward.
    #: The likeliest actions of its last policy are kept.
    own_objective: bool = trait(False, FLAG, on_class=True)
    #: Whether it trains a team, and not one agent.
    teams: bool = trait(False, FLAG, on_class=True)
    #: Whether ``steps`` means anything to it. By default it does, unless the learner has a ``solution``.
    takes_steps: bool | None = trait(None, FLAG, on_class=True)
    #: Whether, being constrained, it can also work under a limit on a gap between groups.
    takes_gaps: bool = trait(False, FLAG, on_class=True)
    #: Whether, being constrained, it refuses a job with no limit. A study then says so before it begins.
    needs_limit: bool = trait(False, FLAG, on_class=True)
    #: The number of held-out episodes, unless the user gives one.
    default_episodes: int | None = trait(None, COUNT, on_class=True)
    #: The options that may change when a run is resumed, since they do not affect its results.
    free_options: tuple[str, ...] = trait((), TEXTS, on_class=True)
    #: The dataclass that declares its options.
    Config: Any = trait(None, DATACLASS, common_name=True, on_class=True)
    #: The name of the learner that takes its place in a multi-agent environment.
    for_teams: str | None = trait(None, TEXT, on_class=True, inherited=False)
    #: The name of the learner that takes its place where actions are text.
    for_text: str | None = trait(None, TEXT, on_class=True, inherited=False)
    #: Gives the exact means of its sampling policy, which then needs no held-out episodes.
    solution: Callable[..., "Solution"] | None = trait(None, METHOD, common_name=True)

    @property
    def counts_steps(self) -> bool:
        """Whether the learner may be given a number of steps."""
        return self.solution is None if self.takes_steps is None else self.takes_steps

    @property
    def samplings_to_try(self) -> tuple[bool, ...]:
        """The learner's ``samplings``, or else the usual ones."""
        usual = (False,) if self.own_objective else (False, True)
        return self.samplings or usual


@dataclass(frozen=True)
class LearnerReport:
    """What a learner adds to the run's record. It is read once the training has ended."""

    #: What it states about the training, such as a private learner's epsilon, in JSON's types.
    facts: Mapping[str, Any] | None = trait(None, TABLE, common_name=True)
    #: Sentences that belong beside the verdict.
    caveats: tuple[str, ...] = trait((), TEXTS)
    #: ``(policy, episodes)`` gives the learner's own assessments of the kept policy, by name.
    review: Callable[[Policy, int], Mapping[str, Any]] | None = trait(None, METHOD, common_name=True)


@runtime_checkable
class _Iterates(Protocol):
    def iterate(self) -> Any: ...


def is_learner(agent: Any) -> bool:
    """Say whether an agent is the class of a learner, and so has to be trained before it can act."""
    return inspect.isclass(agent) and issubclass(agent, _Iterates)


def learner_traits(learner: Any) -> LearnerTraits:
    """Read the traits of a learner or of its class. Some depend on options, so an instance is checked in full."""
    if inspect.isclass(learner):
        learner_report(learner)  # A slip there is better found before the training than after it.
    return read_traits(LearnerTraits, learner, "learner", check_instance=True)


def learner_report(learner: Any) -> LearnerReport:
    """Read what a learner has to say once it has been trained."""
    return read_traits(LearnerReport, learner, "learner")


class Solution(NamedTuple):
    """The exact means of a policy, by their metrics' names, and the return that a unit more of each limit buys."""

    means: dict[str, float]
    multipliers: dict[str, float]


class Situation(Protocol):
    """A run that is about to begin. ``config`` holds the options as the user gave them."""

    job: "Job"
    config: Any

    @property
    def action_space(self) -> "gymnasium.Space[Any]": ...

    @property
    def first_step(self) -> "Step":
        """A step of one idle episode, which shows what the environment reports."""
