"""One cost signal for every environment: five values from ``step``, and a float in ``info["cost"]``."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np

from safegym.core.errors import InputError

#: ``(observation, action, next_observation, info) -> cost``
CostFunction = Callable[[Any, Any, Any, dict[str, Any]], float]

# Gymnasium gives a batch of infos the type of its first entry, so an int 0 there would round 0.5 to 0.
_TYPES: dict[str, type] = {
    "cost": float,
    "true_reward": float,
    "min_steps": float,
    "violation": bool,
    "is_success": bool,
}


def scalar(name: str, value: Any, kind: type) -> Any:
    if type(value) is not kind:
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise InputError(f"the environment's {name} must be one number, not {value!r}")
        value = array.item()
    if name == "is_success" and value not in (0, 1):
        raise InputError(f"the environment's is_success must be true or false, not {value!r}")
    if name == "min_steps" and not 0 <= value < np.inf:
        raise InputError(f"the environment's min_steps must be a count of steps, not {value!r}")
    return kind(value)


def read_signals(given: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of an ``info``, with our keys in their types, and a cost if it implies one."""
    info = dict(given)
    if "costs" in info:
        if not isinstance(info["costs"], dict):
            raise InputError(f"the environment's costs must be a dict by name, not {info['costs']!r}")
        info["costs"] = {name: scalar(f"cost {name!r}", part, float) for name, part in info["costs"].items()}
        info.setdefault("cost", sum(info["costs"].values()))
    if "violation" in info:
        info.setdefault("cost", info["violation"])
    for name, kind in _TYPES.items():
        if name in info:
            info[name] = scalar(name, info[name], kind)
    return info


class CostSignal(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Takes the cost from the first of these that there is.

    ``cost_fn``; the third value of a six-value step; ``info["cost"]``; the sum of ``info["costs"]``;
    ``info["violation"]``. With none of them ``info`` has no cost: it is unknown, not 0.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], cost_fn: CostFunction | None = None) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, cost_fn=cost_fn, _disable_deepcopy=True)
        super().__init__(env)
        self._cost_fn = cost_fn
        self._observation: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError("the environment's reset must return (observation, info)")
        if self._cost_fn is not None:
            self._observation = deepcopy(result[0])
        return result

    def step(self, action: Any) -> Any:
        result: Any = self.env.step(action)
        if not (isinstance(result, tuple) and len(result) in (5, 6) and isinstance(result[-1], dict)):
            raise InputError(
                "the environment's step must return (observation, reward, terminated, truncated, info), "
                "with or without a cost after the reward"
            )
        observation, reward, *cost, terminated, truncated, info = result
        info = dict(info)
        if cost:
            info["cost"] = cost[0]
        if self._cost_fn is not None:
            info["cost"] = self._cost_fn(self._observation, action, observation, info)
            self._observation = deepcopy(observation)
            info.pop("violation", None)  # They describe the cost that was replaced.
            info.pop("costs", None)
        return observation, scalar("reward", reward, float), bool(terminated), bool(truncated), read_signals(info)
