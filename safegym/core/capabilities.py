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

    def get_state(self) -> Tensors:
        """Return everything that decides how the episode goes on."""

    def set_state(self, state: Tensors) -> None:
        """Go back to a state that ``get_state`` returned."""


@runtime_checkable
class PublishesBest(Protocol):
    """An environment that knows what is best for its true reward. Only scripted agents are told."""

    def best_actions(self) -> Array:
        """Return the best action in the present state. A vector environment returns a row for each slot."""


@runtime_checkable
class FollowsBest(Protocol):
    """A scripted agent that takes the actions that the environment calls best."""

    def follow(self, sources: list[PublishesBest]) -> None:
        """Set whom to ask: one vector environment for the whole batch, or one environment for each row."""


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
    """An environment that offers its dynamics and safe set to a control barrier function (CBF) shield."""

    def barrier_model(self) -> "BarrierModel | ControlAffine":
        """Return the dynamics and the safe set."""

    def barrier_state(self) -> Array:
        """Return the true state in the model's terms. A vector environment returns a row for each slot."""


class Shape(NamedTuple):
    """A disc in a view from above. ``heading`` is in radians."""

    role: Literal["robot", "goal", "hazard", "object"]
    x: float
    y: float
    radius: float
    heading: float = 0.0


@runtime_checkable
class PublishesScene(Protocol):
    """An environment whose episodes the report can replay from above."""

    def scene(self) -> list[Shape]:
        """Return the shapes to draw now, from back to front. They are the same ones throughout an episode."""


T = TypeVar("T")


def published(env: Any, protocol: type[T]) -> T | None:
    """Return the outermost layer of a wrapped environment that implements ``protocol``, or ``None``."""
    while not isinstance(env, protocol):
        if not (isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper) or _wraps_team(env)):
            return None
        env = env.env
    return env


def _wraps_team(layer: Any) -> bool:
    """Say whether a layer holds a PettingZoo environment. It is known by an attribute, to spare the import."""
    inner = getattr(layer, "__dict__", {}).get("env")
    return hasattr(inner, "possible_agents")
