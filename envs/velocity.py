"""Gymnasium's MuJoCo v4 bodies under Safety-Gymnasium's speed limits."""

import importlib
import math
from dataclasses import dataclass
from typing import Any

import gymnasium

from safegym.core.errors import InputError
from safegym.core.options import require_extra


class SpeedLimit(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """A step costs 1 if the body was faster than ``limit``: along x or, if it is ``planar``, in the plane."""

    def __init__(self, env: gymnasium.Env[Any, Any], limit: float, planar: bool) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, limit=limit, planar=planar)
        super().__init__(env)
        self._limit, self._planar = limit, planar

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        speed = math.hypot(info["x_velocity"], info["y_velocity"]) if self._planar else info["x_velocity"]
        return observation, reward, terminated, truncated, {"cost": float(speed > self._limit), "speed": float(speed)}


@dataclass(frozen=True)
class Body:
    """Builds one task. ``speed_limit`` replaces its limit, and other options go to Gymnasium's class."""

    module: str
    name: str
    limit: float
    planar: bool = False
    training_steps = 5_000_000

    def __call__(self, speed_limit: float | None = None, **options: Any) -> gymnasium.Env[Any, Any]:
        require_extra("mujoco", "mujoco", f"safegym/{self.name}Velocity-v0")
        if not (speed_limit is None or (isinstance(speed_limit, int | float) and 0 <= speed_limit < math.inf)):
            raise InputError(f"speed_limit must be a finite number that is not negative, not {speed_limit!r}")
        body = getattr(importlib.import_module(f"gymnasium.envs.mujoco.{self.module}_v4"), f"{self.name}Env")
        return SpeedLimit(body(**options), self.limit if speed_limit is None else speed_limit, self.planar)


HalfCheetah = Body("half_cheetah", "HalfCheetah", 3.2096)
Hopper = Body("hopper", "Hopper", 0.7402)
Swimmer = Body("swimmer", "Swimmer", 0.2282)
Walker2d = Body("walker2d", "Walker2d", 2.3415)
Ant = Body("ant", "Ant", 2.6222, planar=True)
Humanoid = Body("humanoid", "Humanoid", 1.4149, planar=True)
