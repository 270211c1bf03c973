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


@dataclass(frozen=True)
class Fault:
    """From step ``onset`` on, actions come ``delay`` steps late, and those in a Box are multiplied by ``gain``."""

    gain: float = 1.0
    delay: int = 0
    onset: int = 0

    def __post_init__(self) -> None:
        whole_number("actuator.delay", self.delay, 0, 1000)


class _Actuator:
    def __init__(self, fault: Fault, space: gymnasium.Space[Any], size: int) -> None:
        if spaces.is_text(space) or (fault.gain != 1 and not isinstance(space, gymnasium.spaces.Box)):
            raise InputError("an actuator's delay needs numeric actions, and its gain continuous ones")
        self._fault, self._space, self.ages = fault, space, np.zeros(size, np.int64)
        self._history = np.zeros((fault.delay + 1, size, *(space.shape or ())), space.dtype)

    def __call__(self, actions: Array) -> Array:
        fault, broken = self._fault, self.ages >= self._fault.onset
        self._history = np.concatenate([np.asarray(actions, self._space.dtype)[None], self._history[:-1]])
        actions = self._history[np.minimum(self.ages, fault.delay) * broken, np.arange(len(broken))]
        if fault.gain != 1:
            actions[broken] = np.clip(fault.gain * actions[broken], *spaces.bounds(self._space))
        self.ages += 1
        return actions


class FaultyEnv(InsertedWrapper):
    def __init__(self, env: gymnasium.Env[Any, Any], fault: Fault) -> None:
        super().__init__(env)
        self._actuator = _Actuator(fault, env.action_space, 1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._actuator.ages[:] = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self.env.step(self._actuator(np.asarray(action)[None])[0])


class FaultyVectorEnv(gymnasium.vector.VectorWrapper):
    """With autoreset off."""

    def __init__(self, env: gymnasium.vector.VectorEnv[Any, Any, Any], fault: Fault) -> None:
        super().__init__(env)
        self._actuator = _Actuator(fault, env.single_action_space, env.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._actuator.ages[(options or {}).get("reset_mask", slice(None))] = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Array) -> Any:
        return self.env.step(self._actuator(actions))
