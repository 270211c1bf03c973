"""What the filters of continuous actions share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
import numpy as np
from numba import njit
from pydantic import Field

from safegym.core.errors import InputError, RunError
from safegym.core.shield import NO_SAFE_ACTION
from safegym.core.spaces import describe
from safegym.core.types import Array

ALLOWED, NEAREST, BACKUP, CORNERED, RETURNING, NOT_FINITE, NO_BACKUP = range(7)


def reasons(shield: str, danger: str) -> Array:
    """For each outcome."""
    said = [
        f"{danger}; took the nearest action that keeps it",
        f"{danger}; took the backup action",
        f"{NO_SAFE_ACTION}; took the backup action",
        f"{NO_SAFE_ACTION}, as the state is outside the safe set; steering back",
    ]
    return np.array(["", *(f"{shield}: {one}" for one in said)], object)


@dataclass(frozen=True)
class ModelOptions:
    model: Any = None
    """A model, or ``module:object``, in place of the environment's own. The state is then the observation."""
    tolerance: Annotated[float, Field(ge=0)] = 1e-6
    """How far a real step may part from the model's, in each entry, before the shield stops the run."""


def bounds(space: Any, shield: str) -> tuple[Array, Array]:
    is_box = isinstance(space, gymnasium.spaces.Box)
    if not (is_box and space.is_bounded() and len(space.shape) == 1 and space.dtype in ("float32", "float64")):
        raise InputError(f"shield {shield} needs actions that are bounded vectors of floats, not {describe(space)}")
    return space.low.astype(np.float64), space.high.astype(np.float64)


class Filter(ABC):
    """Works on rows of float64 states and actions."""

    reasons: Array
    options: Any
    region: Array | None = None  #: Two rows: the lowest and highest state, if any between them makes sense.

    def __init__(self, space: Any, shield: str) -> None:
        low, high = bounds(space, shield)
        self.levels = np.stack([low, (low + high) / 2, high])
        self.single_precision = bool(space.dtype == np.float32)

    def __call__(self, states: Array, actions: Array) -> Array:
        """Replace the unsafe ``actions`` in place, and return each row's outcome."""
        outcomes = self._decide(states, actions)
        if (worst := outcomes.item() if len(outcomes) == 1 else outcomes.max(initial=0)) == NOT_FINITE:
            raise InputError("a state or an action holds NaN or infinity")
        if worst == NO_BACKUP:
            wanted, state = actions.shape[1], states[outcomes.argmax()].tolist()
            raise RunError(f"the model's backup raises, or is not {wanted} finite numbers, in the state {state!r:.200}")
        return outcomes

    @abstractmethod
    def _decide(self, states: Array, actions: Array) -> Array: ...

    @abstractmethod
    def predict(self, states: Array, actions: Array) -> tuple[Array, Array | float]:
        """The next states, and how far each real entry may be from them."""

    @abstractmethod
    def margins(self, states: Array) -> Array:
        """At least 0 in the set that is to be kept."""

    def promises(self, states: Array) -> Array:
        """Whether a safe action is meant to exist."""
        return self.margins(states) >= 0

    @abstractmethod
    def calls_safe(self, states: Array) -> Array:
        """Whether the model says that these are no violations."""


@njit(inline="always")
def fit(action: Array, levels: Array, single_precision: bool) -> None:
    """Make an action exactly the one that the environment would be given."""
    for k in range(len(action)):
        bounded = min(max(action[k], levels[0, k]), levels[2, k])
        action[k] = np.float32(bounded) if single_precision else bounded


def numbers(value: Any, name: str, *shapes: tuple[int, ...]) -> Array:
    """A model's field as finite numbers, in one of ``shapes`` if any is given."""
    try:
        array = np.array(value, np.float64)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if not np.isfinite(array).all() or (shapes and array.shape not in shapes):
        shaped = f" of shape {' or '.join(map(str, shapes))}" if shapes else ""
        raise InputError(f"the model's {name} must be finite numbers{shaped}, not {value!r:.100}")
    return array


def read_region(value: Any) -> Array:
    region = numbers(value, "region")
    if not (region.ndim == 2 and len(region) == 2 and region.size and (region[0] <= region[1]).all()):
        raise InputError("the model's region must be the lowest state and the highest, as two lists of one length")
    return region
