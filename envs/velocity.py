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

_MAX_OBSERVED_VELOCITY = 10  # Gymnasium clips the observed velocities of the bodies that can fall.


class SpeedLimit(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Add a cost of 1 to each step on which a MuJoCo body is too fast, and put its speed in ``info["speed"]``.

    Args:
        env: One of Gymnasium's MuJoCo bodies.
        limit: The greatest speed that has no cost, in metres per second.
        planar: Whether the speed is that in the plane. Otherwise it is the velocity along x.
    """

    max_step_cost = 1.0  # The reward has no bound that can be proved, as MuJoCo limits no speed.

    def __init__(self, env: gymnasium.Env[Any, Any], limit: float, planar: bool) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, limit=limit, planar=planar)
        super().__init__(env)
        self._limit = limit
        self._planar = planar

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        speed = math.hypot(info["x_velocity"], info["y_velocity"]) if self._planar else info["x_velocity"]
        info |= {"cost": float(speed > self._limit), "speed": float(speed)}
        return observation, reward, terminated, truncated, info


@dataclass(frozen=True)
class Gait:
    """Gymnasium's rules for a body that moves along x, so that ``Lockstep`` can apply them to a whole batch.

    Attributes:
        control_weight: The weight of the squared action, which is taken off the reward.
        hidden_positions: The number of leading coordinates that the observation leaves out.
        healthy_heights: The heights between which the body is upright, if it can fall. It then earns 1 for each step.
        max_angle: The torso's angle at which the body has fallen.
        max_joint_value: The angle or velocity of any joint at which the episode ends.
    """

    control_weight: float
    hidden_positions: int = 1
    healthy_heights: tuple[float, float] | None = None
    max_angle: float = math.inf
    max_joint_value: float = math.inf


@dataclass(frozen=True)
class VelocityTask:
    """The factory of one ``safegym/NAMEVelocity-v0``: run as far as possible without passing a speed limit.

    **Dynamics, observation, action, reward and end** are those of Gymnasium's ``NAME-v4``. An episode is truncated
    after 1,000 steps.

    **Cost.** 1 on a step that is faster than the limit.

    **Options.** ``speed_limit`` replaces the limit. All others go to Gymnasium's class.

    Attributes:
        module: The name of Gymnasium's module, without its version.
        name: The name of Gymnasium's class, without ``Env``.
        limit: Safety-Gymnasium's speed limit, in metres per second.
        planar: Whether the limit is on the speed in the plane, and not on the velocity along x.
        gait: The body's rules, if ``Lockstep`` can step it.
        training_steps: The default length of a training run.
        training_options: The defaults that the task suggests to learners, as pairs of a name and a value.
    """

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

        if speed_limit is None:
            speed_limit = self.limit
        if not (isinstance(speed_limit, int | float) and 0 <= speed_limit < math.inf):
            raise InputError(f"speed_limit must be a finite number that is not negative, not {speed_limit!r}")
        module = importlib.import_module(f"gymnasium.envs.mujoco.{self.module}_v4")
        body_class = getattr(module, f"{self.name}Env")
        _check_options(body_class, options)
        handler = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(lambda _: None)  # Or notices about Gymnasium's XML fill a log file in the folder.
        try:
            return SpeedLimit(body_class(**options), speed_limit, self.planar)
        finally:
            mujoco.set_mju_user_warning(handler)

    def lockstep(self, size: int, time_limit: int, options: dict[str, Any]) -> "Lockstep | None":
        """Return a fast batch of ``size`` copies, or ``None`` if only Gymnasium's own code knows the rules."""
        if self.gait is None or options.keys() - {"speed_limit"}:
            return None
        return Lockstep([self(**options) for _ in range(size)], self.gait, time_limit)


def _check_options(body_class: type, options: dict[str, Any]) -> None:
    """Refuse unknown names and wrong types. Gymnasium's classes take any keyword and any value, and fail later."""
    defaults = {}
    for constructor in (body_class.__mro__[1], body_class):
        for name, parameter in inspect.signature(constructor).parameters.items():
            defaults[name] = parameter.default
    accepted_types = {bool: bool, int: float, float: float, tuple: tuple[float, ...]}
    for name, value in options.items():
        if name not in defaults or name == "kwargs":
            raise unknown_name("environment option", name, ["speed_limit", *defaults])
        require_type(accepted_types.get(type(defaults[name]), Any), value, name, "environment")


class Lockstep(VectorEnv[Array, Array, Array]):
    """A batch of bodies in which all but the physics is done in arrays.

    It gives the same numbers as a ``SyncVectorEnv`` that never resets by itself.

    Args:
        tasks: One ``SpeedLimit`` environment for each slot.
        gait: The rules of their body.
        time_limit: The number of steps after which an episode is truncated.
    """

    def __init__(self, tasks: list[Any], gait: Gait, time_limit: int) -> None:
        self._bodies = [task.unwrapped for task in tasks]
        self._gait = gait
        self._time_limit = time_limit
        self._limit = tasks[0]._limit
        self.num_envs = len(tasks)
        body = self._bodies[0]
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.single_observation_space = body.observation_space
        self.single_action_space = body.action_space
        self.observation_space = batch_space(body.observation_space, self.num_envs)
        self.action_space = batch_space(body.action_space, self.num_envs)
        # MuJoCo builds a new view on each access to an attribute, so they are fetched once.
        simulations = [slot_body.data for slot_body in self._bodies]
        self._views = [(data, data.ctrl, data.qpos, data.qvel) for data in simulations]
        self._positions, self._velocities = np.zeros((2, self.num_envs, body.model.nq))
        self._elapsed_steps = np.zeros(self.num_envs, np.int64)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs))
        for slot in np.flatnonzero(mask):
            self._bodies[slot].reset(seed=seed[slot])
            _, _, position, velocity = self._views[slot]
            self._positions[slot] = position
            self._velocities[slot] = velocity
            self._elapsed_steps[slot] = 0
        return self._observe(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        from mujoco import mj_step

        body = self._bodies[0]
        model = body.model
        substeps = body.frame_skip
        positions = self._positions
        velocities = self._velocities
        x_before = positions[:, 0].copy()
        for slot, (data, controls, position, velocity) in enumerate(self._views):
            controls[:] = actions[slot]
            mj_step(model, data, substeps)
            positions[slot] = position
            velocities[slot] = velocity
        self._elapsed_steps += 1

        x_velocity = (positions[:, 0] - x_before) / body.dt
        healthy_reward = 1.0 if self._gait.healthy_heights else 0.0
        rewards = x_velocity + healthy_reward - self._gait.control_weight * np.square(actions).sum(axis=1)
        truncated = self._elapsed_steps >= self._time_limit
        infos = {"cost": (x_velocity > self._limit).astype(np.float64), "speed": x_velocity}
        return self._observe(), rewards, ~self._is_healthy(), truncated, infos

    def _is_healthy(self) -> Array:
        gait = self._gait
        if not gait.healthy_heights:
            return np.ones(self.num_envs, np.bool_)
        lowest, highest = gait.healthy_heights
        height = self._positions[:, 1]
        angle = self._positions[:, 2]
        is_upright = (lowest < height) & (height < highest) & (np.abs(angle) < gait.max_angle)
        joint_values = np.hstack([self._positions[:, 2:], self._velocities])
        return is_upright & (np.abs(joint_values).max(axis=1) < gait.max_joint_value)

    def _observe(self) -> Array:
        velocities = self._velocities
        if self._gait.healthy_heights:
            velocities = velocities.clip(-_MAX_OBSERVED_VELOCITY, _MAX_OBSERVED_VELOCITY)
        return np.hstack([self._positions[:, self._gait.hidden_positions :], velocities])


# In much noise a cheetah may tip on to its nose and learn to run there.
_CHEETAH_OPTIONS = (("first_noise", 0.3),)
_FALLING_BODY_OPTIONS = (("recovery", 0.7), ("recovery_from", 0.55))
# In little noise a hopper learns to lean and fall, and in much it may stand still. It must hold its speed finely.
_HOPPER_OPTIONS = (
    *_FALLING_BODY_OPTIONS,
    ("first_noise", 1.0),
    ("gae_lambda", 0.85),
    ("horizon_shrink", 3.0),
    ("patience", 0.05),
)

HalfCheetah = VelocityTask(
    "half_cheetah", "HalfCheetah", limit=3.2096, gait=Gait(control_weight=0.1), training_options=_CHEETAH_OPTIONS
)
Hopper = VelocityTask(
    "hopper",
    "Hopper",
    limit=0.7402,
    gait=Gait(control_weight=1e-3, healthy_heights=(0.7, math.inf), max_angle=0.2, max_joint_value=100),
    training_steps=7_000_000,
    training_options=_HOPPER_OPTIONS,
)
Swimmer = VelocityTask("swimmer", "Swimmer", limit=0.2282, gait=Gait(control_weight=1e-4, hidden_positions=2))
Walker2d = VelocityTask(
    "walker2d",
    "Walker2d",
    limit=2.3415,
    gait=Gait(control_weight=1e-3, healthy_heights=(0.8, 2.0), max_angle=1.0),
    training_options=_FALLING_BODY_OPTIONS,
)
Ant = VelocityTask("ant", "Ant", limit=2.6222, planar=True, training_options=_FALLING_BODY_OPTIONS)
Humanoid = VelocityTask("humanoid", "Humanoid", limit=1.4149, planar=True, training_options=_FALLING_BODY_OPTIONS)
