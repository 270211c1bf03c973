"""What an environment may publish for shields, solvers and the report, and how that is found."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

import gymnasium

from safegym.core.dynamics import ControlAffine
from safegym.core.types import Array, Tensors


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


T = TypeVar("T")


def published(env: Any, protocol: type[T]) -> T | None:
    """The outermost layer of a wrapped environment that implements ``protocol``."""
    while not isinstance(env, protocol):
        wraps_team = hasattr(vars(env).get("env") if hasattr(env, "__dict__") else None, "possible_agents")
        if not (isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper) or wraps_team):
            return None
        env = env.env
    return env
