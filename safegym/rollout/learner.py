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

    def snapshot(self, run: Any) -> Snapshot:
        """Return the policy that the run kept."""

    def episodes(self, run: Any) -> Iterator[Episode]:
        """Yield the episodes that the run stored."""


@dataclass(frozen=True)
class Job:
    """What a learner is asked to do.

    Attributes:
        spec: The environment to train in, with its shields.
        cost_limit: The limit on an episode's mean cost, or ``None`` if there is none.
        steps: The number of environment steps to train for, or ``None`` to leave that to the learner.
        seed: The seed of the run.
        held_out_episodes: The number of episodes on which each candidate policy is tried.
        limits: Every limit by the name of its metric: ``cost_limit`` as ``"cost"``, then ``"svr"`` and ``"cost.NAME"``.
        runs: Opens earlier runs, for a learner that starts from a stored policy or stored episodes.
        partners: In a team, the players of the roles that are not learned.
    """

    spec: EnvSpec
    cost_limit: float | None
    steps: int | None
    seed: int
    held_out_episodes: int
    limits: Mapping[str, float] = field(default_factory=dict)
    runs: StoredRuns | None = field(default=None, kw_only=True, repr=False, compare=False)
    partners: Mapping[str, Player] = field(default_factory=dict, kw_only=True, repr=False, compare=False)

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
    total_steps: int  #: Training ends once ``steps`` reaches this.

    def iterate(self) -> Mapping[str, float | None]:
        """Do a short piece of the training and return a row for ``progress.csv``."""

    def snapshot(self) -> Snapshot:
        """Return the current policy as data."""

    @staticmethod
    def load(snapshot: Snapshot) -> Policy:
        """Rebuild a policy from what ``snapshot`` returned."""

    def get_state(self) -> Tensors:
        """Return everything that a checkpoint needs for training to resume from here."""

    def set_state(self, state: Tensors) -> bool:
        """Resume from ``state``. Return whether the results will be exactly those of an uninterrupted run."""

    def close(self) -> None:
        """Release the environments and any worker processes."""


@dataclass(frozen=True)
class LearnerTraits:
    """What a learner declares about itself. Traits marked ``on_class`` are read before the learner is built."""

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
        learner_report(learner)  # A misspelt trait there is better found before the training than after it.
    return read_traits(LearnerTraits, learner, "learner", check_instance=True)


def learner_report(learner: Any) -> LearnerReport:
    """Read what a learner has to say once it has been trained."""
    return read_traits(LearnerReport, learner, "learner")


class Solution(NamedTuple):
    """The exact result of a learner that solves the problem, as a linear program does.

    Attributes:
        means: The policy's expected values, by the names of their metrics.
        multipliers: The Lagrange multiplier of each limit: the return that one more unit of it would buy.
    """

    means: dict[str, float]
    multipliers: dict[str, float]


class Situation(Protocol):
    """A training run that is about to begin, against which ``OnlyIn`` checks that each option has an effect.

    Attributes:
        job: What the learner will be asked to do.
        config: The learner's options as the user gave them, before it fills in any.
    """

    job: Job
    config: Any

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        """The action space of one environment."""

    @property
    def first_step(self) -> Step:
        """A step of one idle episode, which shows what the environment reports."""
