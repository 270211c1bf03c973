"""A simulator of many slots, as one environment and as a ``VectorEnv`` that gives the same numbers."""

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


class Simulator(ABC):
    """All that is random in a slot comes from its entry of ``streams``."""

    Options: ClassVar[type]
    feature_names: ClassVar[Sequence[str] | None] = None
    fps: ClassVar[int] = 50
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    extent: float  #: Of the scene.

    def __init__(self, options: Any, slots: int) -> None:
        self.options, self.slots = options, np.arange(slots)
        self.streams = np.random.default_rng().integers(2**64, size=slots, dtype=np.uint64)

    def seed(self, slots: Array, seeds: Sequence[int | None]) -> None:
        seeded = {slot: int(seed) % 2**64 for slot, seed in zip(slots, seeds, strict=True) if seed is not None}
        if seeded:
            self.streams[list(seeded)] = mix(np.array(list(seeded.values()), np.uint64))

    def blank(self) -> Array:
        """Room for every slot's observation."""
        return np.empty((len(self.slots), *(self.observation_space.shape or ())), self.observation_space.dtype)

    def checked(self, actions: Any) -> Array:
        space, actions = self.action_space, np.asarray(actions)
        if actions.shape != (shape := (len(self.slots), *(space.shape or ()))):
            raise InputError(f"expected actions of shape {shape}, not {actions.shape}")
        if isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete):
            count = space.n if isinstance(space, gymnasium.spaces.Discrete) else space.nvec
            if actions.dtype.kind not in "iu" or actions.min() < 0 or (actions >= count).any():
                raise InputError(f"an action must be a whole number from 0 to {count - 1}")
            return actions
        actions = np.require(actions, np.float64, ["C", "W"])
        if not np.isfinite(actions).all():
            raise InputError("an action holds NaN or infinity")
        return actions

    @abstractmethod
    def reset(self, slots: Array, seeds: Sequence[int | None], options: Mapping[str, Any], observations: Array) -> None:
        """Start new episodes in ``slots``, one for each of ``seeds``, and fill in their observations."""

    @abstractmethod
    def step(self, actions: Array) -> tuple[Array, Array, Array, dict[str, Any]]:
        """Observations, rewards, terminations and new arrays of ``info``. A slot that has ended may be stepped too."""

    @abstractmethod
    def scene(self, slot: int) -> list[Shape]: ...

    @abstractmethod
    def get_state(self) -> Tensors: ...

    @abstractmethod
    def set_state(self, state: Tensors) -> None: ...


def build(kind: type[Simulator], slots: int, render_mode: str | None, options: dict[str, Any]) -> Any:
    if render_mode not in (None, "rgb_array"):
        raise unknown_name("render_mode", str(render_mode), ["rgb_array"])
    return kind(configure(kind.Options, options, "environment"), slots)


def _first(infos: dict[str, Any]) -> dict[str, Any]:
    return {name: _first(own) if isinstance(own, dict) else own.item() for name, own in infos.items()}


def _masked(infos: dict[str, Any], present: Array) -> dict[str, Any]:
    inner = {name: _masked(own, present) if isinstance(own, dict) else own for name, own in infos.items()}
    return inner | {f"_{name}": present for name in infos}


class Single(gymnasium.Env[Any, Any]):
    feature_names: ClassVar[Sequence[str]]
    kind: ClassVar[type[Simulator]]

    def __init_subclass__(cls) -> None:
        cls.metadata = {"render_modes": ["rgb_array"], "render_fps": cls.kind.fps}
        if cls.kind.feature_names:
            cls.feature_names = cls.kind.feature_names

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self._simulator = simulator = build(self.kind, 1, render_mode, options)
        self.render_mode = render_mode
        self.observation_space, self.action_space = simulator.observation_space, simulator.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observations = self._simulator.blank()
        self._simulator.reset(self._simulator.slots, [seed], options or {}, observations)
        return observations[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if np.shape(action) != self.action_space.shape:
            raise InputError(f"expected an action of shape {self.action_space.shape}, not {np.shape(action)}")
        simulator = self._simulator
        observations, rewards, terminated, infos = simulator.step(simulator.checked(np.asarray(action)[None]))
        return observations[0], rewards.item(), terminated.item(), False, _first(infos)

    def render(self) -> Any:
        return draw(self.scene(), self._simulator.extent) if self.render_mode else None

    def scene(self) -> list[Shape]:
        return self._simulator.scene(0)

    def get_state(self) -> Tensors:
        return self._simulator.get_state()

    def set_state(self, state: Tensors) -> None:
        self._simulator.set_state(state)

    def _own(self, rows: Array) -> Array:
        return rows[0]


class Vector(VectorEnv[Array, Array, Array]):
    """All three autoreset modes are offered. ``reset`` takes a list of seeds and ``options["reset_mask"]``."""

    kind: ClassVar[type[Simulator]]
    resets_by_slot = True
    action_repeat = 1  #: Steps for which a learner can hold an action and still be in control.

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
        self._simulator = simulator = build(self.kind, self.num_envs, render_mode, options)
        self._mode = AutoresetMode(autoreset_mode)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": simulator.fps, "autoreset_mode": self._mode}
        self.render_mode, self.feature_names = render_mode, simulator.feature_names
        self.single_observation_space, self.single_action_space = simulator.observation_space, simulator.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._observations: Array | None = None
        self._ages = np.zeros(self.num_envs, np.int64)
        self._ended = np.zeros(self.num_envs, np.bool_)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        options = dict(options or {})
        mask = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, np.bool_)))
        if mask.shape != (self.num_envs,) or mask.dtype != np.bool_:
            raise InputError(f"reset_mask must be {self.num_envs} booleans")
        if seed is None or isinstance(seed, int | np.integer):
            seed = [None if seed is None else int(seed) + slot for slot in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise InputError(f"expected one seed or a list of {self.num_envs}, not {len(seed)}")
        if mask.all():
            observations = self._simulator.blank()
        elif self._observations is None:
            raise gymnasium.error.ResetNeeded("the first reset must be of all slots")
        else:
            observations = self._observations.copy()
        slots = np.flatnonzero(mask)
        self._restart(slots, [seed[slot] for slot in slots], options, observations)
        self._observations = observations
        return observations, {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        waiting = self._ended.nonzero()[0]
        if self._observations is None or (len(waiting) and self._mode is AutoresetMode.DISABLED):
            raise gymnasium.error.ResetNeeded("reset every slot that has no episode running before a step")
        simulator = self._simulator
        streams = simulator.streams[waiting]
        observations, rewards, terminated, own = simulator.step(simulator.checked(actions))
        self._ages += 1
        if len(waiting):  # For these slots this call is a reset: undo what the step did there.
            simulator.streams[waiting] = streams
            self._restart(waiting, [None] * len(waiting), {}, observations)
            for values in (
                rewards,
                terminated,
                *own.values(),
                *own.get("costs", {}).values(),
                *own.get("team", {}).values(),
            ):
                if not isinstance(values, dict):
                    values[waiting] = 0
        truncated = self._ages >= self.max_episode_steps
        self._ended = terminated | truncated
        infos = _masked(own, self._ages > 0)
        if self._mode is AutoresetMode.SAME_STEP and self._ended.any():
            ended, slots = self._ended.copy(), self._ended.nonzero()[0]
            final = np.full(self.num_envs, None, object)
            for slot in slots:
                final[slot] = observations[slot].copy()
            # The last step's cost stays in "cost" too, so that summing that key loses nothing.
            infos |= {"final_obs": final, "_final_obs": ended}
            infos |= {"final_info": _masked(own, ended), "_final_info": ended}
            self._restart(slots, [None] * len(slots), {}, observations)
        self._observations = observations
        return observations, rewards, terminated, truncated, infos

    def render(self) -> Any:
        simulator = self._simulator
        if not self.render_mode:
            return None
        return tuple(draw(simulator.scene(slot), simulator.extent) for slot in range(self.num_envs))

    def get_state(self) -> Tensors:
        if self._observations is None:
            raise gymnasium.error.ResetNeeded("there is no state before the first reset")
        own = {"ages": self._ages, "ended": self._ended, "observations": self._observations}
        return self._simulator.get_state() | {name: values.copy() for name, values in own.items()}

    def set_state(self, state: Tensors) -> None:
        self._simulator.set_state(state)
        self._ages, self._ended = state["ages"].copy(), state["ended"].copy()
        self._observations = state["observations"].copy()

    def _restart(self, slots: Array, seeds: list[Any], options: dict[str, Any], observations: Array) -> None:
        self._simulator.reset(slots, seeds, options, observations)
        self._ages[slots], self._ended[slots] = 0, False

    def _own(self, rows: Array) -> Array:
        return rows
