"""What policies and learners offer, and what an environment may publish. Shields are in ``shielding``."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, runtime_checkable

import gymnasium
from numpy.typing import NDArray

if TYPE_CHECKING:
    from safegym.core.dynamics import ControlAffine
    from safegym.core.episode import Episode
    from safegym.core.spec import EnvSpec
    from safegym.core.teams.team import Player

Array = NDArray[Any]
Tensors = dict[str, Array]


@runtime_checkable
class Policy(Protocol):
    """Turns a batch of observations into a batch of actions.

    A policy whose attribute ``samples`` is true is evaluated with ``deterministic=False``.
    """

    def act(self, observations: Any, *, deterministic: bool = ...) -> Array: ...


@runtime_checkable
class Episodic(Protocol):
    """A policy with memory or randomness that starts afresh each episode."""

    def start(self, starting: Array, seeds: Array) -> None:
        """New episodes begin in the rows where ``starting`` is true, with the same rows of ``seeds``."""


@runtime_checkable
class TakesMasks(Protocol):
    """A policy that, if ``uses_masks`` is true, is told before each action which actions are allowed."""

    uses_masks: bool

    def set_action_masks(self, action_masks: Array | None) -> None:
        """These hold for the next ``act``, laid out as ``core.masks`` says. ``None``: the environment gives none."""


@runtime_checkable
class TakesTurns(Protocol):
    """An ``Episodic`` policy that can act in some rows of its batch, and leave the others' memory as it is."""

    def act_in(self, turns: Array, observations: Any, *, deterministic: bool = ...) -> Array:
        """Act as ``act`` does, on one observation for each row where ``turns`` is true."""


@runtime_checkable
class DeclaresContext(Protocol):
    """A policy that says whether one observation is enough for it, so that nobody has to find out by trial."""

    @property
    def needs_context(self) -> bool:
        """Whether it needs the episode's earlier observations, or masks that its observations do not hold."""


def uses_masks(policy: Any) -> bool:
    return isinstance(policy, TakesMasks) and policy.uses_masks


def needs_context(policy: Any) -> bool:
    return isinstance(policy, DeclaresContext) and policy.needs_context


@runtime_checkable
class Probabilistic(Protocol):
    """A policy that knows how likely its sampled actions are."""

    def log_prob(self, observations: Any, actions: Array) -> Array: ...


@runtime_checkable
class Fitted(Protocol):
    """A policy made for particular spaces."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]


@dataclass(frozen=True)
class Snapshot:
    """A policy as data: arrays, and a description that fits in JSON."""

    tensors: Tensors
    description: dict[str, Any] = field(default_factory=dict)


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


@runtime_checkable
class Restorable(Protocol):
    """A simulator, whose state can be saved and put back. Running it again does no harm."""

    def get_state(self) -> Tensors: ...

    def set_state(self, state: Tensors) -> None: ...


@runtime_checkable
class PublishesBest(Protocol):
    """An environment that knows what is best for its true reward. Only scripted agents are told."""

    def best_actions(self) -> Array:
        """In the present state; from a vector environment, a row for each slot."""


@runtime_checkable
class FollowsBest(Protocol):
    def follow(self, sources: list[PublishesBest]) -> None:
        """One for the whole batch, or one for each of its rows."""


@dataclass(frozen=True)
class BarrierModel:
    """Dynamics and a safe set, as functions of one state that numba can compile.

    States and actions are one-dimensional float64 arrays, which the functions leave unchanged.

    Attributes:
        step: ``(state, action) -> next state``, exactly as the environment moves.
        barrier: ``state -> h``. States with ``h >= 0`` are safe, and can be kept so.
        backup: ``state -> action`` under which a safe state's ``h`` stays at or above 0.
    """

    step: Callable[[Array, Array], Array]
    barrier: Callable[[Array], float]
    backup: Callable[[Array], Array]


@runtime_checkable
class PublishesBarrier(Protocol):
    def barrier_model(self) -> "BarrierModel | ControlAffine": ...

    def barrier_state(self) -> Array:
        """The true state in the model's terms; from a vector environment, a row for each slot."""


class Shape(NamedTuple):
    """A disc in a view from above. ``heading`` is in radians."""

    role: Literal["robot", "goal", "hazard", "object"]
    x: float
    y: float
    radius: float
    heading: float = 0.0


@runtime_checkable
class PublishesScene(Protocol):
    def scene(self) -> list[Shape]:
        """What there is to draw now, back to front. The same shapes throughout an episode."""
