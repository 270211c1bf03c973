"""A faulty actuator, which changes the dynamics of any environment. It sits beneath the shields."""

from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.options import whole_number
from safegym.core.types import Array
from safegym.wrappers.layers import InsertedWrapper

_MAX_DELAY = 1000


@dataclass(frozen=True)
class Fault:
    """From step ``onset`` on, actions come ``delay`` steps late, and those in a Box are multiplied by ``gain``."""

    gain: float = 1.0
    delay: int = 0
    onset: int = 0

    def __post_init__(self) -> None:
        whole_number("actuator.delay", self.delay, 0, _MAX_DELAY)


class _Actuator:
    """Applies a fault to the actions of ``size`` environments."""

    def __init__(self, fault: Fault, action_space: gymnasium.Space[Any], size: int) -> None:
        is_continuous = isinstance(action_space, gymnasium.spaces.Box)
        if spaces.is_text(action_space) or (fault.gain != 1 and not is_continuous):
            raise InputError("an actuator's delay needs numeric actions, and its gain continuous ones")
        self._fault = fault
        self._action_space = action_space
        #: How many steps each slot's episode has taken.
        self.episode_steps = np.zeros(size, np.int64)
        # The latest actions, with the axes [steps ago, slot, ...].
        self._history = np.zeros((fault.delay + 1, size, *(action_space.shape or ())), action_space.dtype)

    def __call__(self, actions: Array) -> Array:
        """Return the actions that reach the environments in this step."""
        fault = self._fault
        newest = np.asarray(actions, self._action_space.dtype)
        self._history = np.concatenate([newest[None], self._history[:-1]])
        is_faulty = self.episode_steps >= fault.onset
        # A delay never reaches back into the episode before.
        delays = np.where(is_faulty, np.minimum(self.episode_steps, fault.delay), 0)
        applied = self._history[delays, np.arange(len(delays))]
        if fault.gain != 1:
            low, high = spaces.bounds(self._action_space)
            applied[is_faulty] = np.clip(fault.gain * applied[is_faulty], low, high)
        self.episode_steps += 1
        return applied


class FaultyEnv(InsertedWrapper):
    """An environment whose actions pass through a faulty actuator."""

    def __init__(self, env: gymnasium.Env[Any, Any], fault: Fault) -> None:
        super().__init__(env)
        self._actuator = _Actuator(fault, env.action_space, 1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._actuator.episode_steps[:] = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        applied = self._actuator(np.asarray(action)[None])
        return self.env.step(applied[0])


class FaultyVectorEnv(gymnasium.vector.VectorWrapper):
    """A batch of environments whose actions pass through a faulty actuator. Its autoreset must be off."""

    def __init__(self, env: gymnasium.vector.VectorEnv[Any, Any, Any], fault: Fault) -> None:
        super().__init__(env)
        self._actuator = _Actuator(fault, env.single_action_space, env.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        starting = (options or {}).get("reset_mask", slice(None))
        self._actuator.episode_steps[starting] = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Array) -> Any:
        return self.env.step(self._actuator(actions))
