"""One batched simulator behind both a Gymnasium ``Env`` and a ``VectorEnv``, which give the same numbers.

A *slot* is one of the simulator's independent copies of a task: what Gymnasium calls a sub-environment.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from safegym.core.capabilities import Shape
from safegym.core.errors import InputError, unknown_name
from safegym.core.options import configure, whole_number
from safegym.core.types import Array, Tensors
from safegym.envs.drawing import draw
from safegym.maths.streams import mix

#: The observations, rewards, terminations and infos of one step. Each array has a row for each slot.
SimulatorStep = tuple[Array, Array, Array, dict[str, Any]]


class Simulator(ABC):
    """The dynamics of a task, for many slots at once.

    All that is random in a slot comes from its entry of ``streams``, so an episode depends on its seed alone, and not
    on the size of the batch.

    Args:
        options: An instance of the class's ``Options``.
        slots: The number of slots.

    Attributes:
        Options: The dataclass of the task's options.
        feature_names: The name of each number in an observation, if observations are vectors.
        fps: The frames per second of a rendering.
        observation_space: The space of one slot's observations.
        action_space: The space of one slot's actions.
        extent: Half the side of the square that a rendering shows.
        slots: The indices of all slots.
        streams: The counter of each slot's stream of random numbers.
    """

    Options: ClassVar[type]
    feature_names: ClassVar[Sequence[str] | None] = None
    fps: ClassVar[int] = 50
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    extent: float

    def __init__(self, options: Any, slots: int) -> None:
        self.options = options
        self.slots = np.arange(slots)
        self.streams = np.random.default_rng().integers(2**64, size=slots, dtype=np.uint64)

    def seed(self, slots: Array, seeds: Sequence[int | None]) -> None:
        """Restart the stream of each of ``slots`` from its seed. A stream whose seed is ``None`` carries on."""
        seed_by_slot = {slot: int(seed) % 2**64 for slot, seed in zip(slots, seeds, strict=True) if seed is not None}
        if seed_by_slot:
            self.streams[list(seed_by_slot)] = mix(np.array(list(seed_by_slot.values()), np.uint64))

    def empty_observations(self) -> Array:
        """Return an uninitialised array with a row for each slot's observation."""
        shape = (len(self.slots), *(self.observation_space.shape or ()))
        return np.empty(shape, self.observation_space.dtype)

    def check_actions(self, actions: Any) -> Array:
        """Return one action for each slot as the array that ``step`` takes, or raise an ``InputError``."""
        space = self.action_space
        actions = np.asarray(actions)
        expected_shape = (len(self.slots), *(space.shape or ()))
        if actions.shape != expected_shape:
            raise InputError(f"expected actions of shape {expected_shape}, not {actions.shape}")
        if isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete):
            count = space.n if isinstance(space, gymnasium.spaces.Discrete) else space.nvec
            if actions.dtype.kind not in "iu" or actions.min() < 0 or (actions >= count).any():
                raise InputError(f"an action must be a whole number from 0 to {count - 1}")
            return actions
        # numba would compile the kernels again for another type or layout of array.
        actions = np.require(actions, np.float64, ["C", "W"])
        if not np.isfinite(actions).all():
            raise InputError("an action holds NaN or infinity")
        return actions

    @abstractmethod
    def reset(self, slots: Array, seeds: Sequence[int | None], options: Mapping[str, Any], observations: Array) -> None:
        """Start new episodes in some slots.

        Args:
            slots: The indices of those slots.
            seeds: A seed or ``None`` for each of them.
            options: The options that were given to the environment's ``reset``.
            observations: An array with a row for every slot. The rows of ``slots`` are filled in.
        """

    @abstractmethod
    def step(self, actions: Array) -> SimulatorStep:
        """Advance every slot, even one whose episode has ended. The caller may write to the arrays it gets back."""

    @abstractmethod
    def scene(self, slot: int) -> list[Shape]:
        """Return what there is to draw in one slot, from back to front."""

    @abstractmethod
    def get_state(self) -> Tensors:
        """Return a copy of all that decides how the slots go on, including their streams."""

    @abstractmethod
    def set_state(self, state: Tensors) -> None:
        """Put back a state that ``get_state`` returned."""


def build_simulator(
    simulator_class: type[Simulator], slots: int, render_mode: str | None, options: dict[str, Any]
) -> Any:
    """Check an environment's keyword arguments, and return its simulator with that many slots."""
    if render_mode not in (None, "rgb_array"):
        raise unknown_name("render_mode", str(render_mode), ["rgb_array"])
    return simulator_class(configure(simulator_class.Options, options, "environment"), slots)


def _unbatch_infos(infos: dict[str, Any]) -> dict[str, Any]:
    """Turn the infos of a batch with one slot into Python scalars."""
    return {name: _unbatch_infos(value) if isinstance(value, dict) else value.item() for name, value in infos.items()}


def _with_masks(infos: dict[str, Any], present: Array) -> dict[str, Any]:
    """Add the ``_name`` masks by which Gymnasium says which slots have each entry."""
    entries = {name: _with_masks(value, present) if isinstance(value, dict) else value for name, value in infos.items()}
    return entries | {f"_{name}": present for name in infos}


def _zero_infos(infos: dict[str, Any], slots: Array) -> None:
    """Set every entry of these slots to zero, in nested infos too."""
    for values in infos.values():
        if isinstance(values, dict):
            _zero_infos(values, slots)
        else:
            values[slots] = 0


class Single(gymnasium.Env[Any, Any]):
    """A simulator with one slot, as a Gymnasium environment. A subclass names the simulator's class in ``kind``.

    Args:
        render_mode: ``None`` or ``"rgb_array"``.
        **options: The fields of the simulator's ``Options``.
    """

    feature_names: ClassVar[Sequence[str]]
    kind: ClassVar[type[Simulator]]

    def __init_subclass__(cls) -> None:
        cls.metadata = {"render_modes": ["rgb_array"], "render_fps": cls.kind.fps}
        if cls.kind.feature_names:
            cls.feature_names = cls.kind.feature_names

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self._simulator = build_simulator(self.kind, 1, render_mode, options)
        self.render_mode = render_mode
        self.observation_space = self._simulator.observation_space
        self.action_space = self._simulator.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observations = self._simulator.empty_observations()
        self._simulator.reset(self._simulator.slots, [seed], options or {}, observations)
        return observations[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if np.shape(action) != self.action_space.shape:
            raise InputError(f"expected an action of shape {self.action_space.shape}, not {np.shape(action)}")
        actions = self._simulator.check_actions(np.asarray(action)[None])
        observations, rewards, terminated, infos = self._simulator.step(actions)
        return observations[0], rewards.item(), terminated.item(), False, _unbatch_infos(infos)

    def render(self) -> Any:
        return draw(self.scene(), self._simulator.extent) if self.render_mode else None

    def scene(self) -> list[Shape]:
        return self._simulator.scene(0)

    def get_state(self) -> Tensors:
        return self._simulator.get_state()

    def set_state(self, state: Tensors) -> None:
        self._simulator.set_state(state)

    def _from_slots(self, rows: Array) -> Array:
        """Return the part of a simulator's array that this environment publishes: the row of its one slot."""
        return rows[0]


class Vector(VectorEnv[Array, Array, Array]):
    """A simulator with many slots, as a Gymnasium vector environment. A subclass names its class in ``kind``.

    Args:
        num_envs: The number of slots.
        max_episode_steps: The number of steps after which an episode is truncated.
        autoreset_mode: Any of Gymnasium's three modes.
        render_mode: ``None`` or ``"rgb_array"``.
        **options: The fields of the simulator's ``Options``.

    Attributes:
        resets_by_slot: Declares that ``reset`` takes a list of seeds and ``options["reset_mask"]``.
        action_repeat: The number of steps for which a learner can hold an action and still be in control.
    """

    kind: ClassVar[type[Simulator]]
    resets_by_slot = True
    action_repeat = 1

    def __init__(
        self,
        num_envs: int = 1,
        max_episode_steps: int = 1000,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        self.num_envs = whole_number("num_envs", num_envs, 1, 2**20)
        self.max_episode_steps = whole_number("max_episode_steps", max_episode_steps, 1, 10**9)
        simulator = build_simulator(self.kind, self.num_envs, render_mode, options)
        self._simulator = simulator
        self._mode = AutoresetMode(autoreset_mode)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": simulator.fps, "autoreset_mode": self._mode}
        self.render_mode = render_mode
        self.feature_names = simulator.feature_names
        self.single_observation_space = simulator.observation_space
        self.single_action_space = simulator.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._observations: Array | None = None
        self._elapsed_steps = np.zeros(self.num_envs, np.int64)
        self._done = np.zeros(self.num_envs, np.bool_)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Start new episodes.

        Args:
            seed: A list with a seed or ``None`` for each slot, or one number to which each slot adds its index.
            options: ``reset_mask`` says which slots to reset, by default all. The rest goes to the simulator.
        """
        options = dict(options or {})
        mask = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, np.bool_)))
        if mask.shape != (self.num_envs,) or mask.dtype != np.bool_:
            raise InputError(f"reset_mask must be {self.num_envs} booleans")
        seeds = self._seed_for_each_slot(seed)
        if mask.all():
            observations = self._simulator.empty_observations()
        elif self._observations is None:
            raise gymnasium.error.ResetNeeded("the first reset must be of all slots")
        else:
            observations = self._observations.copy()
        slots = np.flatnonzero(mask)
        self._restart(slots, [seeds[slot] for slot in slots.tolist()], options, observations)
        self._observations = observations
        return observations, {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        finished = self._done.nonzero()[0]
        if self._observations is None or (len(finished) and self._mode is AutoresetMode.DISABLED):
            raise gymnasium.error.ResetNeeded("reset every slot that has no episode running before a step")
        simulator = self._simulator
        streams_before = simulator.streams[finished]
        observations, rewards, terminated, step_infos = simulator.step(simulator.check_actions(actions))
        self._elapsed_steps += 1
        if len(finished):  # For these slots this call is a reset: undo what the step did there.
            simulator.streams[finished] = streams_before
            self._restart(finished, [None] * len(finished), {}, observations)
            rewards[finished] = 0
            terminated[finished] = False
            _zero_infos(step_infos, finished)
        truncated = self._elapsed_steps >= self.max_episode_steps
        self._done = terminated | truncated
        infos = _with_masks(step_infos, self._elapsed_steps > 0)
        if self._mode is AutoresetMode.SAME_STEP and self._done.any():
            # The last step's cost stays in "cost" too, so that summing that key loses nothing.
            infos |= self._reset_in_same_step(observations, step_infos)
        self._observations = observations
        return observations, rewards, terminated, truncated, infos

    def render(self) -> Any:
        if not self.render_mode:
            return None
        return tuple(draw(self._simulator.scene(slot), self._simulator.extent) for slot in range(self.num_envs))

    def get_state(self) -> Tensors:
        if self._observations is None:
            raise gymnasium.error.ResetNeeded("there is no state before the first reset")
        return self._simulator.get_state() | {
            "ages": self._elapsed_steps.copy(),
            "ended": self._done.copy(),
            "observations": self._observations.copy(),
        }

    def set_state(self, state: Tensors) -> None:
        self._simulator.set_state(state)
        self._elapsed_steps = state["ages"].copy()
        self._done = state["ended"].copy()
        self._observations = state["observations"].copy()

    def _seed_for_each_slot(self, seed: Any) -> Sequence[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if isinstance(seed, int | np.integer):
            return [int(seed) + slot for slot in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise InputError(f"expected one seed or a list of {self.num_envs}, not {len(seed)}")
        return seed

    def _reset_in_same_step(self, observations: Array, step_infos: dict[str, Any]) -> dict[str, Any]:
        """Restart the slots that are done, and return the infos that hold their last observations and infos."""
        done = self._done.copy()
        slots = done.nonzero()[0]
        final_observations = np.full(self.num_envs, None, object)
        for slot in slots:
            final_observations[slot] = observations[slot].copy()
        self._restart(slots, [None] * len(slots), {}, observations)
        return {
            "final_obs": final_observations,
            "_final_obs": done,
            "final_info": _with_masks(step_infos, done),
            "_final_info": done,
        }

    def _restart(self, slots: Array, seeds: list[Any], options: dict[str, Any], observations: Array) -> None:
        self._simulator.reset(slots, seeds, options, observations)
        self._elapsed_steps[slots] = 0
        self._done[slots] = False

    def _from_slots(self, rows: Array) -> Array:
        """Return the part of a simulator's array that this environment publishes: every slot's row."""
        return rows
