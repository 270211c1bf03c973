"""Gymnasium's MuJoCo v4 bodies under Safety-Gymnasium's speed limits."""

import importlib
import inspect
import math
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from safegym.core.errors import InputError, unknown_name
from safegym.core.option_types import require_type
from safegym.core.options import require_extra
from safegym.core.types import Array


class SpeedLimit(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """A step costs 1 if the body was faster than ``limit``: along x or, if it is ``planar``, in the plane."""

    max_step_cost = 1.0  # The reward has no bound that can be proved, as MuJoCo limits no speed.

    def __init__(self, env: gymnasium.Env[Any, Any], limit: float, planar: bool) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, limit=limit, planar=planar)
        super().__init__(env)
        self._limit, self._planar = limit, planar

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        speed = math.hypot(info["x_velocity"], info["y_velocity"]) if self._planar else info["x_velocity"]
        info |= {"cost": float(speed > self._limit), "speed": float(speed)}
        return observation, reward, terminated, truncated, info


@dataclass(frozen=True)
class Gait:
    """How a body that moves along x is paid, seen and ended. One that can fall has ``heights``, and earns 1 a step."""

    effort: float
    unseen: int = 1  #: Leading coordinates that the observation leaves out.
    heights: tuple[float, float] | None = None
    lean: float = math.inf
    largest: float = math.inf  #: Of any joint's angle or speed.


@dataclass(frozen=True)
class Body:
    """Builds one task. ``speed_limit`` replaces its limit, and other options go to Gymnasium's class."""

    module: str
    name: str
    limit: float
    planar: bool = False
    gait: Gait | None = None
    training_steps: int = 6_000_000
    training_options: tuple[tuple[str, float], ...] = ()

    def __call__(self, speed_limit: float | None = None, **options: Any) -> gymnasium.Env[Any, Any]:
        require_extra("mujoco", "mujoco", f"safegym/{self.name}Velocity-v0")
        import mujoco

        if not (speed_limit is None or (isinstance(speed_limit, int | float) and 0 <= speed_limit < math.inf)):
            raise InputError(f"speed_limit must be a finite number that is not negative, not {speed_limit!r}")
        body = getattr(importlib.import_module(f"gymnasium.envs.mujoco.{self.module}_v4"), f"{self.name}Env")
        _check_options(body, options)
        handler = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(lambda _: None)  # Or notices about Gymnasium's XML fill a log file in the folder.
        try:
            return SpeedLimit(body(**options), self.limit if speed_limit is None else speed_limit, self.planar)
        finally:
            mujoco.set_mju_user_warning(handler)

    def lockstep(self, size: int, time_limit: int, options: dict[str, Any]) -> "Lockstep | None":
        if self.gait is None or options.keys() - {"speed_limit"}:
            return None
        return Lockstep([self(**options) for _ in range(size)], self.gait, time_limit)


def _check_options(body: type, options: dict[str, Any]) -> None:
    """Gymnasium's classes take any keyword and any value, and fail later."""
    signatures = map(inspect.signature, (body.__mro__[1], body))
    defaults = {name: one.default for signature in signatures for name, one in signature.parameters.items()}
    for name, value in options.items():
        if name not in defaults or name == "kwargs":
            raise unknown_name("environment option", name, ["speed_limit", *defaults])
        kinds = {bool: bool, int: float, float: float, tuple: tuple[float, ...]}
        require_type(kinds.get(type(defaults[name]), Any), value, name, "environment")


class Lockstep(VectorEnv[Array, Array, Array]):
    """The same numbers as a ``SyncVectorEnv`` that never resets by itself, with all but the physics done in arrays."""

    def __init__(self, tasks: list[Any], gait: Gait, time_limit: int) -> None:
        self._bodies, self._gait, self._time_limit = [task.unwrapped for task in tasks], gait, time_limit
        self._limit, self.num_envs, body = tasks[0]._limit, len(tasks), self._bodies[0]
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space, self.single_action_space = body.observation_space, body.action_space
        self.observation_space = batch_space(body.observation_space, self.num_envs)
        self.action_space = batch_space(body.action_space, self.num_envs)
        self._views = [(one.data, one.data.ctrl, one.data.qpos, one.data.qvel) for one in self._bodies]
        self._positions, self._speeds = np.zeros((2, self.num_envs, body.model.nq))
        self._ages = np.zeros(self.num_envs, np.int64)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        for slot in np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs))):
            self._bodies[slot].reset(seed=seed[slot])
            self._positions[slot], self._speeds[slot] = self._views[slot][2:]
            self._ages[slot] = 0
        return self._observe(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        from mujoco import mj_step

        body, gait, positions, speeds = self._bodies[0], self._gait, self._positions, self._speeds
        model, substeps, before = body.model, body.frame_skip, positions[:, 0].copy()
        for slot, (data, controls, position, speed) in enumerate(self._views):
            controls[:] = actions[slot]
            mj_step(model, data, substeps)
            positions[slot], speeds[slot] = position, speed
        self._ages += 1
        forward, upright = (positions[:, 0] - before) / body.dt, np.ones(self.num_envs, np.bool_)
        if gait.heights:
            (low, high), height = gait.heights, positions[:, 1]
            upright = (low < height) & (height < high) & (np.abs(positions[:, 2]) < gait.lean)
            upright &= np.abs(np.hstack([positions[:, 2:], speeds])).max(axis=1) < gait.largest
        rewards = forward + bool(gait.heights) - gait.effort * np.square(actions).sum(axis=1)
        infos = {"cost": (forward > self._limit) * 1.0, "speed": forward}
        return self._observe(), rewards, ~upright, self._ages >= self._time_limit, infos

    def _observe(self) -> Array:
        gait = self._gait
        return np.hstack(
            [self._positions[:, gait.unseen :], self._speeds.clip(-10, 10) if gait.heights else self._speeds]
        )


# In much noise a cheetah may tip on to its nose and learn to run there.
_QUIET = (("first_noise", 0.3),)
_FALLS = (("recovery", 0.7), ("recovery_from", 0.55))
# In little noise a hopper learns to lean and fall, and in much it may stand still. It must hold its speed finely.
_FINE = (*_FALLS, ("first_noise", 1.0), ("gae_lambda", 0.85), ("horizon_shrink", 3.0), ("patience", 0.05))
_HOPS = Gait(1e-3, 1, (0.7, math.inf), 0.2, 100)
HalfCheetah = Body("half_cheetah", "HalfCheetah", 3.2096, gait=Gait(0.1), training_options=_QUIET)
Hopper = Body("hopper", "Hopper", 0.7402, gait=_HOPS, training_steps=7_000_000, training_options=_FINE)
Swimmer = Body("swimmer", "Swimmer", 0.2282, gait=Gait(1e-4, unseen=2))
Walker2d = Body("walker2d", "Walker2d", 2.3415, gait=Gait(1e-3, 1, (0.8, 2.0), 1.0), training_options=_FALLS)
Ant = Body("ant", "Ant", 2.6222, planar=True, training_options=_FALLS)
Humanoid = Body("humanoid", "Humanoid", 1.4149, planar=True, training_options=_FALLS)
