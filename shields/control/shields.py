"""``cbf`` and ``lyapunov``: filters on a model of the system, as shields and on their own."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np

from safegym.core import registry
from safegym.core.capabilities import BarrierModel, PublishesBarrier, published
from safegym.core.dynamics import ControlAffine, LyapunovModel, PublishesLyapunov
from safegym.core.errors import InputError, RunError
from safegym.core.options import configure
from safegym.core.shield import Decisions, Guarded, Verdict
from safegym.core.spaces import describe
from safegym.core.types import Array
from safegym.shields.control.base import ALLOWED, CORNERED, RETURNING, Filter, ModelOptions, numbers
from safegym.shields.control.crowd import CrowdShield
from safegym.shields.control.failure_search import failures
from safegym.shields.control.grid_search import SearchFilter, SearchOptions
from safegym.teams.protocols import PublishesCrowd


def make_filter(model: Any, space: Any, options: Mapping[str, Any], rounding: float = 0.0) -> Filter:
    if isinstance(model, ControlAffine):
        from safegym.shields.control.affine import AffineFilter  # Brings sympy.

        return AffineFilter(model, space, configure(ModelOptions, options, "shield cbf (control-affine)"), rounding)
    if isinstance(model, LyapunovModel):
        from safegym.shields.control.lyapunov import LyapunovFilter, LyapunovOptions

        return LyapunovFilter(model, space, configure(LyapunovOptions, options, "shield lyapunov"))
    if not isinstance(model, BarrierModel):
        raise InputError(f"a model is a ControlAffine, a BarrierModel or a LyapunovModel, not {type(model).__name__}")
    search = configure(SearchOptions, options, "shield cbf")
    return SearchFilter(model, space, search, (1 - search.decay, 1 - search.decay), "cbf")


class Filtered(NamedTuple):
    action: Array
    reason: Any  #: Empty if the action was safe as it came.


class SafetyFilter:
    """``cbf`` or ``lyapunov`` with no environment, for actions between ``low`` and ``high``.

    Call it with a state and an action, or with rows of each. Nothing checks the model against real steps.
    """

    def __init__(self, model: ControlAffine | BarrierModel | LyapunovModel, low: Any, high: Any, **options: Any):
        try:
            low, high = (np.array(one, np.float64, ndmin=1) for one in (low, high))
            space = gymnasium.spaces.Box(low, high, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"low and high must be the bounds of an action: {error}") from None
        self._filter = own = make_filter(model, space, options)
        self._shapes = None if own.region is None else own.region.shape[1:], space.shape

    def __call__(self, state: Any, action: Any) -> Filtered:
        states, actions = np.array(state, np.float64, order="C", ndmin=2), np.array(action, np.float64, order="C")
        rows, (of_state, of_action) = actions[None] if actions.ndim == 1 else actions, self._shapes
        if rows.shape[1:] != of_action or states.shape != (len(rows), *(of_state or states.shape[-1:])):
            wanted = (
                f"a state of shape {of_state or '(n,)'} and an action of shape {of_action}, or as many rows of each"
            )
            raise InputError(f"expected {wanted}, not {np.shape(state)} and {actions.shape}")
        outcomes = self._filter(states, rows)
        return Filtered(actions, self._filter.reasons[outcomes.item() if actions.ndim == 1 else outcomes])

    def failures(self, starts: Any = None, *, seed: int = 0) -> Array:
        """Up to 1,000 states inside the safe set in which it finds no safe action. Finding none proves nothing.

        It searches the model's region, and wherever the model leads from ``starts``.
        """
        region = self._filter.region
        if starts is None and region is None:
            raise InputError("a BarrierModel has no region: give starts, the states from which to search")
        starts = None if starts is None else np.atleast_2d(numbers(starts, "starts"))
        if starts is not None and starts.shape[1:] != (self._shapes[0] or starts.shape[-1:]):
            raise InputError(f"starts must be rows of states, not of shape {starts.shape}")
        return failures(self._filter, starts, seed)


class ModelShield:
    """Judges by a model of the system, and stops the run if a real step parts from it."""

    name: ClassVar[str]
    protocol: ClassVar[type]
    _method: ClassVar[str]
    _kinds: ClassVar[tuple[type, ...]]

    @classmethod
    def layer(cls, env: Any, options: Mapping[str, Any]) -> Any:
        """A published model describes the layer that publishes it. One given as an option describes the whole."""
        system = published(env, cls.protocol) if options.get("model") is None else None
        return env if system is None else system

    def __init__(self, guarded: Guarded, **options: Any) -> None:
        system: Any = guarded.published(self.protocol)
        model, space = options.get("model"), guarded.observation_space
        self._true_state: Callable[[], Array] | None = None
        if model is None and system is None:
            if isinstance(guarded.action_space, gymnasium.spaces.Discrete):
                advice = "and continuous actions: for a tabular task use reachability"
            else:
                advice = f"or a model, as --set shield.{self.name}.model=module:object. For a Point robot see cbf-lidar"
            raise InputError(
                f"shield {self.name} needs an environment that publishes {self._method}() and barrier_state(), "
                f"as safegym/CartPoleSafe-v0 does, {advice}"
            )
        if model is None:
            model, self._true_state = getattr(system, self._method)(), system.barrier_state
        elif not (isinstance(space, gymnasium.spaces.Box) and len(space.shape) == 1):
            raise InputError(
                f"a model takes the observation as its state, so it must be a vector, not {describe(space)}"
            )
        else:
            model = registry.import_if_named(model)
        if not isinstance(model, self._kinds):
            kinds = " or ".join(f"a safegym.{kind.__name__}" for kind in self._kinds)
            raise InputError(f"shield {self.name} needs {kinds} as its model, not {model!r:.100}")
        coarse = space.dtype == np.float32  # A state is then likely to have been rounded, before and after a step.
        self.model, self._size = make_filter(model, guarded.action_space, options, 2.0**-22 * coarse), guarded.size
        self._before, self._slipped = np.empty((0, 0)), np.zeros(self._size, np.bool_)
        if self._true_state is None:
            self.states(np.zeros((self._size, *space.shape)))

    def reset(self, starting: Array) -> None:
        self._slipped[starting] = False

    def filter(self, observations: Any, actions: Array) -> Decisions:
        self._before, chosen = self.states(observations), np.array(actions, np.float64, order="C")
        outcomes = self.model(self._before, chosen)
        outcomes[self._slipped & (outcomes < CORNERED)] = RETURNING
        verdicts = np.where(outcomes == ALLOWED, Verdict.ALLOW, Verdict.REPLACE)
        return Decisions(verdicts, chosen, self.model.reasons[outcomes])

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        after = self.states(observations)
        inexact, why = self.parting(self._before, actions, after, running)
        if why:
            raise RunError(f"shield {self.name} has no guarantee here: {why[1]}")
        self._slipped[:] = False  # An error within the tolerance can still end outside the safe set.
        if inexact.any():
            self._slipped[inexact] = ~self.model.promises(after[inexact])

    def parting(self, before: Array, actions: Any, after: Array, rows: Array) -> tuple[Array, tuple[int, str] | None]:
        """Which of those real steps differ from the model's, and the first that does so by more than is allowed."""
        predicted, allowed = self.model.predict(before, np.array(actions, np.float64, order="C"))
        errors = np.abs(after - predicted)
        if not (inexact := rows & errors.any(axis=1)).any():
            return inexact, None
        for row, entry in np.argwhere(~(errors <= allowed + 1e-15 * np.abs(after)) & rows[:, None])[:1]:
            if np.isnan(error := errors[row, entry]):
                return inexact, (
                    row,
                    f"the model's step raises or gives NaN in the state {before[row].tolist()!r:.200}",
                )
            return inexact, (
                row,
                f"a real step parted from the model's by {error:.3g} in entry {entry}. Correct the model, or set "
                f"shield.{self.name}.beneath_wrappers=true if it leaves out the environment's wrappers. "
                f"If that is rounding, raise shield.{self.name}.tolerance",
            )
        return inexact, None

    def states(self, observations: Any) -> Array:
        given = self._true_state() if self._true_state else observations
        states, region = np.array(given, np.float64, order="C").reshape(self._size, -1), self.model.region
        if region is not None and states.shape[1] != region.shape[1]:
            raise InputError(
                f"the model's region has {region.shape[1]} state variables, and the state {states.shape[1]}"
            )
        if not np.isfinite(states).all():
            raise RunError("the environment's barrier_state holds NaN or infinity")
        return states


class BarrierShield(ModelShield):
    """Keeps barriers at or above 0. Its guarantee and assumptions are in docs/shields.md."""

    name, protocol, _method, _kinds = "cbf", PublishesBarrier, "barrier_model", (ControlAffine, BarrierModel)

    def __new__(cls, guarded: Guarded, **options: Any) -> Any:
        if "model" in options or guarded.published(PublishesCrowd) is None:  # type: ignore[type-abstract]
            return super().__new__(cls)
        return CrowdShield(guarded, **options)


class LyapunovShield(ModelShield):
    """Keeps a Lyapunov function at or below its level, and makes it fall while it is above."""

    name, protocol, _method, _kinds = "lyapunov", PublishesLyapunov, "lyapunov_model", (LyapunovModel,)
