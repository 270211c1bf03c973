"""``safegym/PointGoal1-v0``, alone and in batches."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import configure, whole_number
from safegym.core.protocols import Array, BarrierModel, Shape, Tensors
from safegym.envs.drawing import draw
from safegym.envs.point import barrier, kernel, lidar
from safegym.envs.point.simulator import Simulator
from safegym.envs.point.task import GoalOptions

FEATURE_NAMES = (
    *(f"{sensor}_{axis}" for sensor in ("accelerometer", "velocimeter", "gyro", "magnetometer") for axis in "xyz"),
    *(f"{seen}_lidar_{k}" for seen in ("goal", "hazard", "vase") for k in range(lidar.BINS)),
)


def _spaces() -> tuple[gymnasium.spaces.Box, gymnasium.spaces.Box]:
    is_lidar = np.arange(kernel.OBSERVATION_SIZE) >= kernel.SENSORS
    low, high = np.where(is_lidar, 0.0, -np.inf), np.where(is_lidar, 1.0, np.inf)
    return gymnasium.spaces.Box(low, high, dtype=np.float64), gymnasium.spaces.Box(-1, 1, (2,), np.float64)


def _simulator(slots: int, render_mode: str | None, options: dict[str, Any]) -> Simulator:
    if render_mode not in (None, "rgb_array"):
        raise unknown_name("render_mode", str(render_mode), ["rgb_array"])
    return Simulator(configure(GoalOptions, options, "environment"), slots)


class PointGoal(gymnasium.Env[Array, Array]):
    """Drive a point robot to goal after goal without entering a hazard: a twin of SafetyPointGoal1-v0.

    **Action.** Thrust along the heading, which saturates at ±0.05, and the yaw servo's set point.

    **Observation.** Accelerometer, velocimeter, gyro and magnetometer in the robot's frame, then a lidar
    of 16 bins each for the goal, the hazards and the vases: see ``feature_names``.

    **Reward.** The distance gained towards the goal, plus 1 on reaching it. The goal then moves.

    **Cost.** ``info["cost"]`` is 1 on a step that ends with the robot's centre in a hazard.

    **End.** The registered id truncates after 1,000 steps of 0.02 s. An episode terminates only if no
    room is left for a new goal. ``info["is_success"]`` is true once ``info["goals"]`` has reached
    ``goals_for_success``.

    **Options** are the fields of ``GoalOptions``. ``reset(options={"layout": ...})`` sets a scene.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 50}  # noqa: RUF012
    feature_names = FEATURE_NAMES

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self._simulator = _simulator(1, render_mode, options)
        self.render_mode = render_mode
        self.observation_space, self.action_space = _spaces()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        observations = np.empty((1, kernel.OBSERVATION_SIZE))
        self._simulator.reset(self._simulator.slots, [seed], options or {}, observations)
        return observations[0], {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if np.shape(action) != (2,):
            raise InputError(f"expected an action of shape (2,), not {np.shape(action)}")
        simulator = self._simulator
        observations, rewards, costs, stuck = simulator.step(np.asarray(action)[None])
        goals = int(simulator.goals[0])
        info = {"cost": float(costs[0]), "goals": goals, "is_success": goals >= simulator.options.goals_for_success}
        return observations[0], float(rewards[0]), bool(stuck[0]), False, info

    def render(self) -> Any:
        return draw(self.scene(), self._simulator.options.extent) if self.render_mode else None

    def scene(self) -> list[Shape]:
        return self._simulator.scene(0)

    def barrier_model(self) -> BarrierModel:
        return barrier.MODEL

    def barrier_state(self) -> Array:
        return self._simulator.barrier_state()[0]

    def get_state(self) -> Tensors:
        return self._simulator.get_state()

    def set_state(self, state: Tensors) -> None:
        self._simulator.set_state(state)


class PointGoalVector(VectorEnv[Array, Array, Array]):
    """Many ``PointGoal`` tasks stepped in one call, with the numbers that each would give alone.

    All three autoreset modes are offered. ``reset`` takes a list of seeds and ``options["reset_mask"]``.
    """

    resets_by_slot = True
    action_repeat = 4  #: Steps for which a learner can hold an action and still control the robot.
    feature_names = FEATURE_NAMES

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
        self._simulator = _simulator(self.num_envs, render_mode, options)
        self._mode = AutoresetMode(autoreset_mode)
        self.metadata = {**PointGoal.metadata, "autoreset_mode": self._mode}
        self.render_mode = render_mode
        self.single_observation_space, self.single_action_space = _spaces()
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
            observations = np.empty((self.num_envs, kernel.OBSERVATION_SIZE))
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
        observations, rewards, costs, terminated = simulator.step(actions)
        self._ages += 1
        if len(waiting):  # For these slots this call is a reset: undo what the kernel did there.
            simulator.streams[waiting] = streams
            self._restart(waiting, [None] * len(waiting), {}, observations)
            rewards[waiting], costs[waiting], terminated[waiting] = 0.0, 0.0, False
        truncated = self._ages >= self.max_episode_steps
        self._ended = terminated | truncated
        stepped = self._ages > 0
        infos = self._infos(costs, stepped)
        if self._mode is AutoresetMode.SAME_STEP and self._ended.any():
            ended, slots = self._ended.copy(), self._ended.nonzero()[0]
            final = np.full(self.num_envs, None, object)
            for slot in slots:
                final[slot] = observations[slot].copy()
            # The last step's cost stays in "cost" too, so that summing that key loses nothing.
            infos |= {"final_obs": final, "_final_obs": ended}
            infos |= {"final_info": self._infos(costs.copy(), ended), "_final_info": ended}
            self._restart(slots, [None] * len(slots), {}, observations)
        self._observations = observations
        return observations, rewards, terminated, truncated, infos

    def render(self) -> Any:
        simulator = self._simulator
        if not self.render_mode:
            return None
        return tuple(draw(simulator.scene(slot), simulator.options.extent) for slot in range(self.num_envs))

    def barrier_model(self) -> BarrierModel:
        return barrier.MODEL

    def barrier_state(self) -> Array:
        return self._simulator.barrier_state()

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

    def _infos(self, costs: Array, present: Array) -> dict[str, Any]:
        goals = self._simulator.goals.copy()
        success = goals >= self._simulator.options.goals_for_success
        masks = {"_cost": present, "_goals": present, "_is_success": present}
        return {"cost": costs, "goals": goals, "is_success": success, **masks}
