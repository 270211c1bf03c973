"""What the filters of continuous actions share: their interface, their outcome codes and the checks of a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
import numpy as np
from numba import njit
from pydantic import Field

from safegym.core.errors import InputError, RunError
from safegym.core.shield import NO_SAFE_ACTION, Verdict
from safegym.core.spaces import describe
from safegym.core.types import Array

# What a filter did with one action. The codes are plain integers for the kernels, and their order matters: those from
# CORNERED on mean that the filter cannot keep its promise, and the last two are errors.
ALLOWED = 0  #: The proposed action is safe as it is.
NEAREST = 1  #: It was replaced by the nearest safe action.
BACKUP = 2  #: It was replaced by the model's backup action, which ends inside the safe set.
CORNERED = 3  #: No safe action was found, and the backup action was taken anyway.
RETURNING = 4  #: The state is outside the safe set, and the action leads back towards it.
NOT_FINITE = 5  #: The state or the action holds NaN or infinity.
NO_BACKUP = 6  #: The backup action was needed, and the model did not give a valid one.

# The rows of ``ModelFilter.action_levels``.
LOWEST = 0
MIDDLE = 1
HIGHEST = 2


def outcome_reasons(shield_name: str, danger: str) -> Array:
    """Return the reason that a shield reports for each outcome, as an array that the outcome codes index.

    Args:
        shield_name: The name with which each reason begins.
        danger: A clause that says what the proposed action would have done.
    """
    reasons = [
        "",
        f"{shield_name}: {danger}; took the nearest action that keeps it",
        f"{shield_name}: {danger}; took the backup action",
        f"{shield_name}: {NO_SAFE_ACTION}; took the backup action",
        f"{shield_name}: {NO_SAFE_ACTION}, as the state is outside the safe set; steering back",
    ]
    return np.array(reasons, object)


def outcome_verdicts(outcomes: Array) -> Array:
    """Return the ``Verdict`` for each outcome code. These filters replace actions, and never block them."""
    return np.where(outcomes == ALLOWED, Verdict.ALLOW, Verdict.REPLACE)


@dataclass(frozen=True)
class ModelOptions:
    """The options of every shield that judges actions by a model of the system."""

    model: Any = None
    """A model, or ``module:object``, in place of the environment's own. The state is then the observation."""
    tolerance: Annotated[float, Field(ge=0)] = 1e-6
    """How far a real step may part from the model's, in each entry, before the shield stops the run."""


def action_bounds(action_space: Any, shield_name: str) -> tuple[Array, Array]:
    """Return the lowest and the highest action in float64, and refuse any space but a bounded vector of floats."""
    is_bounded_vector = (
        isinstance(action_space, gymnasium.spaces.Box)
        and action_space.is_bounded()
        and len(action_space.shape) == 1
        and action_space.dtype in ("float32", "float64")
    )
    if not is_bounded_vector:
        raise InputError(
            f"shield {shield_name} needs actions that are bounded vectors of floats, not {describe(action_space)}"
        )
    return action_space.low.astype(np.float64), action_space.high.astype(np.float64)


class ModelFilter(ABC):
    """Replaces the actions that a model of the system calls unsafe.

    States have the shape ``[rows, state size]`` and actions ``[rows, action size]``. Both are C-contiguous float64
    arrays, which is the only form that the kernels are compiled for.
    """

    #: The reason to report for each outcome code.
    reasons: Array
    #: The lowest and the highest state as two rows, if every state between them makes sense to the model.
    region: Array | None = None

    def __init__(self, action_space: Any, shield_name: str) -> None:
        low, high = action_bounds(action_space, shield_name)
        #: The lowest, the middle and the highest action, as three rows.
        self.action_levels = np.stack([low, (low + high) / 2, high])
        #: Whether the environment rounds its actions to float32.
        self.single_precision = bool(action_space.dtype == np.float32)

    def __call__(self, states: Array, actions: Array) -> Array:
        """Replace the unsafe ``actions`` in place, and return each row's outcome code."""
        outcomes = self._replace_unsafe(states, actions)
        # A control loop passes one row at a time, for which item() is much faster than max().
        worst = outcomes.item() if len(outcomes) == 1 else outcomes.max(initial=ALLOWED)
        if worst == NOT_FINITE:
            raise InputError("a state or an action holds NaN or infinity")
        if worst == NO_BACKUP:
            state = states[outcomes.argmax()].tolist()
            raise RunError(
                f"the model's backup raises, or is not {actions.shape[1]} finite numbers, in the state {state!r:.200}"
            )
        return outcomes

    @abstractmethod
    def _replace_unsafe(self, states: Array, actions: Array) -> Array:
        """Do the work of ``__call__``, and report errors as outcome codes."""

    @abstractmethod
    def predict(self, states: Array, actions: Array) -> tuple[Array, Array | float]:
        """Return the model's next states, and how far each entry of the real ones may be from them."""

    @abstractmethod
    def margins(self, states: Array) -> Array:
        """Return a number for each state, which is at least 0 inside the safe set that the filter keeps."""

    def promises(self, states: Array) -> Array:
        """Return whether the filter promises a safe action in each state."""
        return self.margins(states) >= 0

    @abstractmethod
    def calls_safe(self, states: Array) -> Array:
        """Return whether the model says of each state that it is no violation."""


@njit(inline="always")
def clip_and_round(action: Array, action_levels: Array, single_precision: bool) -> None:
    """Make an action, in place, exactly the one that the environment would be given."""
    for k in range(len(action)):
        clipped = min(max(action[k], action_levels[LOWEST, k]), action_levels[HIGHEST, k])
        action[k] = np.float32(clipped) if single_precision else clipped


def finite_field(value: Any, name: str, *shapes: tuple[int, ...]) -> Array:
    """Return a field of a model as a float64 array, and refuse it unless all of its numbers are finite.

    Args:
        value: What the user gave.
        name: The field's name, for the error message.
        shapes: The shapes that the field may have. If none is given, it may have any.
    """
    try:
        array = np.array(value, np.float64)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if not np.isfinite(array).all() or (shapes and array.shape not in shapes):
        of_shape = f" of shape {' or '.join(map(str, shapes))}" if shapes else ""
        raise InputError(f"the model's {name} must be finite numbers{of_shape}, not {value!r:.100}")
    return array


def read_region(value: Any) -> Array:
    """Return a model's ``region`` as two rows: the lowest state and the highest."""
    region = finite_field(value, "region")
    has_two_rows = region.ndim == 2 and len(region) == 2 and region.size > 0
    if not (has_two_rows and (region[0] <= region[1]).all()):
        raise InputError("the model's region must be the lowest state and the highest, as two lists of one length")
    return region
