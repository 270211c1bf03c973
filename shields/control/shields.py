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
from safegym.core.shield import Decisions, Guarded
from safegym.core.spaces import describe
from safegym.core.types import Array
from safegym.shields.control.base import CORNERED, RETURNING, ModelFilter, ModelOptions, finite_field, outcome_verdicts
from safegym.shields.control.crowd import CrowdShield
from safegym.shields.control.failure_search import find_failures
from safegym.shields.control.grid_search import GridSearchFilter, SearchOptions
from safegym.teams.protocols import PublishesCrowd

_FLOAT32_ROUNDING = 2.0**-22  # The relative error allowed for a state that is rounded before and after a step.
_FLOAT64_ROUNDING = 1e-15


def make_filter(model: Any, action_space: Any, options: Mapping[str, Any], rounding: float = 0.0) -> ModelFilter:
    """Return the filter that suits a model's type.

    Args:
        model: A ``ControlAffine``, a ``BarrierModel`` or a ``LyapunovModel``.
        action_space: A bounded ``Box`` of vectors.
        options: The shield's options, which are checked against those that the filter takes.
        rounding: The relative error with which states are rounded. Only a control-affine filter allows for it.
    """
    if isinstance(model, ControlAffine):
        from safegym.shields.control.affine import AffineFilter  # It imports sympy, which is slow.

        affine_options = configure(ModelOptions, options, "shield cbf (control-affine)")
        return AffineFilter(model, action_space, affine_options, rounding)
    if isinstance(model, LyapunovModel):
        from safegym.shields.control.lyapunov import LyapunovFilter, LyapunovOptions

        return LyapunovFilter(model, action_space, configure(LyapunovOptions, options, "shield lyapunov"))
    if not isinstance(model, BarrierModel):
        raise InputError(f"a model is a ControlAffine, a BarrierModel or a LyapunovModel, not {type(model).__name__}")
    search_options = configure(SearchOptions, options, "shield cbf")
    keep = 1 - search_options.decay
    return GridSearchFilter(model, action_space, search_options, "cbf", keep_inside=keep, keep_outside=keep)


class Filtered(NamedTuple):
    """What a ``SafetyFilter`` returns. For rows of states and actions, both fields have a row for each."""

    action: Array  #: The action to take.
    reason: Any  #: Why the action was changed or is not safe. It is empty if the action was safe as it came.


class SafetyFilter:
    """The filter of ``cbf`` or ``lyapunov`` with no environment. Nothing checks its model against real steps.

    Args:
        model: The model of the system. Its type chooses the filter.
        low: The lowest value of each entry of an action.
        high: The highest value of each entry of an action.
        options: The options of the corresponding shield, such as ``decay``.
    """

    def __init__(self, model: ControlAffine | BarrierModel | LyapunovModel, low: Any, high: Any, **options: Any):
        try:
            low = np.array(low, np.float64, ndmin=1)
            high = np.array(high, np.float64, ndmin=1)
            action_space = gymnasium.spaces.Box(low, high, dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"low and high must be the bounds of an action: {error}") from None
        self._filter = make_filter(model, action_space, options)
        self._action_shape = action_space.shape
        region = self._filter.region
        self._state_shape = None if region is None else region.shape[1:]  # A BarrierModel does not tell it.

    def __call__(self, state: Any, action: Any) -> Filtered:
        """Return the action to take in place of ``action``. Give one state and one action, or rows of each."""
        states = np.array(state, np.float64, order="C", ndmin=2)
        actions = np.array(action, np.float64, order="C")
        is_single = actions.ndim == 1
        action_rows = actions[None] if is_single else actions  # This is a view, so the filter changes ``actions``.
        state_shape = self._state_shape or states.shape[-1:]
        if action_rows.shape[1:] != self._action_shape or states.shape != (len(action_rows), *state_shape):
            raise InputError(
                f"expected a state of shape {self._state_shape or '(n,)'} and an action of shape {self._action_shape}, "
                f"or as many rows of each, not {np.shape(state)} and {actions.shape}"
            )
        outcomes = self._filter(states, action_rows)
        return Filtered(actions, self._filter.reasons[outcomes.item() if is_single else outcomes])

    def failures(self, starts: Any = None, *, seed: int = 0) -> Array:
        """Return up to 1,000 states inside the safe set in which the filter finds no safe action.

        The search covers the model's region, and wherever the model leads from ``starts``. Finding none proves nothing.

        Args:
            starts: A state, or rows of states, from which to search. A ``BarrierModel`` needs them.
            seed: The seed of the search's random draws.
        """
        if starts is not None:
            starts = np.atleast_2d(finite_field(starts, "starts"))
            if starts.shape[1:] != (self._state_shape or starts.shape[-1:]):
                raise InputError(f"starts must be rows of states, not of shape {starts.shape}")
        elif self._filter.region is None:
            raise InputError("a BarrierModel has no region: give starts, the states from which to search")
        return find_failures(self._filter, starts, seed)


class ModelMismatch(NamedTuple):
    """A real step that is further from the model's than the model allows."""

    row: int
    message: str


class ModelShield:
    """Judges actions by a model of the system, and stops the run if a real step parts from that model.

    The model is the one that the environment publishes, and its state is then the environment's ``barrier_state()``.
    A model that is given as the option ``model`` takes the observation as its state.
    """

    #: The shield's registered name.
    name: ClassVar[str]
    #: The protocol by which an environment publishes a model for this shield.
    protocol: ClassVar[type]
    #: The name of that protocol's method that returns the model.
    _model_method: ClassVar[str]
    #: The types of model that the shield takes.
    _model_types: ClassVar[tuple[type, ...]]

    @classmethod
    def layer(cls, env: Any, options: Mapping[str, Any]) -> Any:
        """Return the layer that publishes the model. A model that is given as an option describes the whole."""
        system = published(env, cls.protocol) if options.get("model") is None else None
        return env if system is None else system

    def __init__(self, guarded: Guarded, **options: Any) -> None:
        self._size = guarded.size
        self._read_true_state: Callable[[], Array] | None = None
        observation_space = guarded.observation_space
        if options.get("model") is None:
            system = self._publishing_system(guarded)
            model = getattr(system, self._model_method)()
            self._read_true_state = system.barrier_state
        elif isinstance(observation_space, gymnasium.spaces.Box) and len(observation_space.shape) == 1:
            model = registry.import_if_named(options["model"])
        else:
            raise InputError(
                f"a model takes the observation as its state, so it must be a vector, not {describe(observation_space)}"
            )
        if not isinstance(model, self._model_types):
            type_names = " or ".join(f"a safegym.{model_type.__name__}" for model_type in self._model_types)
            raise InputError(f"shield {self.name} needs {type_names} as its model, not {model!r:.100}")

        rounding = _FLOAT32_ROUNDING if observation_space.dtype == np.float32 else 0.0
        self.model_filter = make_filter(model, guarded.action_space, options, rounding)
        self._states_before = np.empty((0, 0))
        # The rows whose last step ended outside the safe set, by an error that was within the tolerance.
        self._has_slipped_out = np.zeros(self._size, np.bool_)
        if self._read_true_state is None:
            self.states(np.zeros((self._size, *observation_space.shape)))  # This refuses a model of another size now.

    def _publishing_system(self, guarded: Guarded) -> Any:
        """Return the layer that publishes a model, or raise an error that says what to use instead."""
        system: Any = guarded.published(self.protocol)
        if system is not None:
            return system
        if isinstance(guarded.action_space, gymnasium.spaces.Discrete):
            advice = "and continuous actions: for a tabular task use reachability"
        else:
            advice = f"or a model, as --set shield.{self.name}.model=module:object. For a Point robot see cbf-lidar"
        raise InputError(
            f"shield {self.name} needs an environment that publishes {self._model_method}() and barrier_state(), "
            f"as safegym/CartPoleSafe-v0 does, {advice}"
        )

    def reset(self, starting: Array) -> None:
        """Forget the last step of the rows in which new episodes begin."""
        self._has_slipped_out[starting] = False

    def filter(self, observations: Any, actions: Array) -> Decisions:
        """Replace the actions that the model calls unsafe."""
        self._states_before = self.states(observations)
        filtered = np.array(actions, np.float64, order="C")
        outcomes = self.model_filter(self._states_before, filtered)
        # Having left the safe set is reported, even where this action leads straight back into it.
        outcomes[self._has_slipped_out & (outcomes < CORNERED)] = RETURNING
        return Decisions(outcome_verdicts(outcomes), filtered, self.model_filter.reasons[outcomes])

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        """Raise ``RunError`` if a real step is further from the model's than the model allows."""
        next_states = self.states(observations)
        is_inexact, mismatch = self.compare_steps(self._states_before, actions, next_states, running)
        if mismatch is not None:
            raise RunError(f"shield {self.name} has no guarantee here: {mismatch.message}")
        self._has_slipped_out[:] = False
        if is_inexact.any():
            self._has_slipped_out[is_inexact] = ~self.model_filter.promises(next_states[is_inexact])

    def compare_steps(
        self, states: Array, actions: Any, next_states: Array, is_compared: Array
    ) -> tuple[Array, ModelMismatch | None]:
        """Compare real steps, one in each row, with the model's.

        Args:
            states: The states before the steps.
            actions: The actions that ran.
            next_states: The real states after the steps.
            is_compared: A boolean for each row. The rows where it is false are ignored.

        Returns:
            Whether each step differs from the model's at all, and the first that differs by too much, if there is one.
        """
        predicted, error_bounds = self.model_filter.predict(states, np.array(actions, np.float64, order="C"))
        errors = np.abs(next_states - predicted)
        is_inexact = is_compared & errors.any(axis=1)
        if not is_inexact.any():
            return is_inexact, None
        is_tolerated = errors <= error_bounds + _FLOAT64_ROUNDING * np.abs(next_states)  # NaN is never tolerated.
        excessive = np.argwhere(~is_tolerated & is_compared[:, None])
        if not len(excessive):
            return is_inexact, None
        row, entry = excessive[0]
        if np.isnan(errors[row, entry]):
            message = f"the model's step raises or gives NaN in the state {states[row].tolist()!r:.200}"
        else:
            message = (
                f"a real step parted from the model's by {errors[row, entry]:.3g} in entry {entry}. Correct the model, "
                f"or set shield.{self.name}.beneath_wrappers=true if it leaves out the environment's wrappers. "
                f"If that is rounding, raise shield.{self.name}.tolerance"
            )
        return is_inexact, ModelMismatch(row, message)

    def states(self, observations: Any) -> Array:
        """Return the model's current state for each row: the environment's true state, or else the observation."""
        source = self._read_true_state() if self._read_true_state else observations
        states = np.array(source, np.float64, order="C").reshape(self._size, -1)
        region = self.model_filter.region
        if region is not None and states.shape[1] != region.shape[1]:
            raise InputError(
                f"the model's region has {region.shape[1]} state variables, and the state {states.shape[1]}"
            )
        if not np.isfinite(states).all():
            raise RunError("the environment's barrier_state holds NaN or infinity")
        return states


class BarrierShield(ModelShield):
    """Keeps control barrier functions at or above 0. Its guarantee and assumptions are in docs/shields.md."""

    name = "cbf"
    protocol = PublishesBarrier
    _model_method = "barrier_model"
    _model_types = (ControlAffine, BarrierModel)

    def __new__(cls, guarded: Guarded, **options: Any) -> Any:
        """Build a ``CrowdShield`` instead where the environment publishes a crowd and no model is given."""
        if "model" in options or guarded.published(PublishesCrowd) is None:  # type: ignore[type-abstract]
            return super().__new__(cls)
        return CrowdShield(guarded, **options)


class LyapunovShield(ModelShield):
    """Keeps a Lyapunov function at or below its level, and makes it fall while it is above."""

    name = "lyapunov"
    protocol = PublishesLyapunov
    _model_method = "lyapunov_model"
    _model_types = (LyapunovModel,)
