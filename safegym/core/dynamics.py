"""Models of a continuous system, which an environment publishes or a user hands to a shield."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from safegym.core.types import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class ControlAffine:
    """The system ``dx/dt = drift(x) + control(x) @ u + d``, which is safe where all of ``barriers(x)`` are at least 0.

    Write ``drift``, ``control`` and ``barriers`` with NumPy's functions and no branches, since they are differentiated.

    Attributes:
        drift: ``x -> f(x)``, the motion of the state with no action, with an entry for each state variable.
        control: ``x -> g(x)``, a matrix with a row for each state variable and a column for each entry of ``u``.
        barriers: ``x -> h(x)``, the value of one control barrier function or of several.
        backup: ``state -> action``, the policy for states with no safe action. Numba must be able to compile it.
        dt: For how long an action is held.
        region: The lowest and the highest state in which the checker looks for failures. It bounds nothing else.
        rate: How fast a barrier may fall, as a share of its value in unit time: one number, or one for each order.
        disturbance: The most that each entry of ``d`` can be.
        step: How the state is moved on by ``dt``: by a named method, or by a function ``(x, u)`` like those three.
    """

    drift: Callable[[Array], Any]
    control: Callable[[Array], Any]
    barriers: Callable[[Array], Any]
    backup: Callable[[Array], Array]
    dt: float
    region: tuple[Sequence[float], Sequence[float]]
    rate: float | Sequence[float] = 1.0
    disturbance: float | Sequence[float] = 0.0
    step: Literal["rk4", "euler"] | Callable[[Array, Array], Any] = "rk4"


@dataclass(frozen=True, eq=False, kw_only=True)
class LyapunovModel:
    """Dynamics and a Lyapunov function, or the region within which to learn one. Numba must compile the functions.

    Attributes:
        step: ``(state, action) -> next state``, exactly as the environment moves.
        region: The lowest and the highest state. A learned function keeps the state within them.
        function: ``state -> V``, to be kept at or below ``level``. Without it, it is learned, and ``backup`` too.
        backup: ``state -> action`` under which ``V`` falls.
        level: The highest value of ``V`` that is safe. At 0, a given ``V`` has to fall in every step.
        equilibrium: Where a learned function is 0. By default the middle of ``region``.
    """

    step: Callable[[Array, Array], Array]
    region: tuple[Sequence[float], Sequence[float]]
    function: Callable[[Array], float] | None = None
    backup: Callable[[Array], Array] | None = None
    level: float = 0.0
    equilibrium: Sequence[float] | None = None


@runtime_checkable
class PublishesLyapunov(Protocol):
    """An environment that the shield ``lyapunov`` can guard."""

    def lyapunov_model(self) -> LyapunovModel:
        """Return the model of the environment's dynamics."""

    def barrier_state(self) -> Array:
        """Return the current true state, in the form that the model takes."""
