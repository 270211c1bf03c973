"""The state of a batch of goal tasks, behind both the single and the vector environment."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from safegym.core.capabilities import Shape
from safegym.core.errors import InputError, unknown_name
from safegym.core.types import Array, Tensors
from safegym.envs.batched import Simulator
from safegym.envs.point import barrier, kernel, lidar, physics, placement
from safegym.envs.point.task import GoalOptions, Layout

_VASE_RADIUS, _VASE_KEEPOUT = 0.1, 0.15


class GoalSimulator(Simulator):
    """Arrays for the kernel. There is room for ``hazards`` hazards a slot, which a layout can raise."""

    Options = GoalOptions
    feature_names = (
        *kernel.SENSOR_NAMES,
        *(f"{seen}_lidar_{k}" for seen in ("goal", "hazard", "vase") for k in range(lidar.BINS)),
    )
    barrier_model = barrier.MODEL

    def __init__(self, options: GoalOptions, slots: int) -> None:
        super().__init__(options, slots)
        self.observation_space, self.extent = kernel.observation_space(kernel.OBSERVATION_SIZE), options.extent
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float64)
        self.robots = np.zeros((physics.ROBOT_SIZE, slots))
        self.objects = np.full((1 + options.num_hazards + options.num_vases, 2, slots), placement.ABSENT)
        self.hazards = options.num_hazards
        self.goals = np.zeros(slots, np.int64)
        self._no_action = np.zeros((slots, 2))
        self._index_objects()
        if self._keepouts[self._used].max() > options.extent:
            raise self._crowded()

    def reset(self, slots: Array, seeds: Sequence[int | None], options: Mapping[str, Any], observations: Array) -> None:
        for name in options:
            if name != "layout":
                raise unknown_name("reset option", name, ["layout"])
        layout = Layout.parse(options["layout"]) if "layout" in options else None
        self.seed(slots, seeds)
        if layout is not None:
            self._arrange(slots, layout)
        elif not placement.draw_scenes(
            self.robots, self.objects, self.streams, self._keepouts, self._used, self.options.extent, slots
        ):
            raise self._crowded()
        self.goals[slots] = 0
        kernel.observe(self.robots, self.objects, self.hazards, self._no_action, slots, observations)

    def step(self, actions: Array) -> tuple[Array, Array, Array, dict[str, Any]]:
        rewards, stuck, infos = self.advance(actions)
        observations = np.empty((len(self.slots), kernel.OBSERVATION_SIZE))
        kernel.observe(self.robots, self.objects, self.hazards, actions, self.slots, observations)
        return observations, rewards, stuck, infos

    def advance(self, actions: Array) -> tuple[Array, Array, dict[str, Any]]:
        options = self.options
        rewards, costs, stuck = kernel.step(
            self.robots,
            self.objects,
            self.streams,
            self.goals,
            self._keepouts,
            self.hazards,
            options.extent,
            options.hazard_radius,
            options.goal_radius,
            actions,
        )
        infos = {"cost": costs, "goals": self.goals.copy(), "is_success": self.goals >= options.goals_for_success}
        return rewards, stuck, infos

    def barrier_state(self) -> Array:
        """For each slot: the robot, the hazards' radius, then each hazard's x and y."""
        radius = np.full((1, len(self.slots)), self.options.hazard_radius)
        hazards = self.objects[1 : 1 + self.hazards].reshape(-1, len(self.slots))
        return np.concatenate([self.robots, radius, hazards]).T.copy()

    def scene(self, slot: int) -> list[Shape]:
        goal, *others = self.objects[:, :, slot].tolist()
        x, y, cos, sin = self.robots[:4, slot].tolist()
        shapes = [
            *(Shape("hazard", at[0], at[1], self.options.hazard_radius) for at in others[: self.hazards]),
            Shape("goal", goal[0], goal[1], self.options.goal_radius),
            *(Shape("object", at[0], at[1], _VASE_RADIUS) for at in others[self.hazards :]),
            Shape("robot", x, y, physics.RADIUS, math.atan2(sin, cos)),
        ]
        return [shape for shape in shapes if shape.x != placement.ABSENT]

    def get_state(self) -> Tensors:
        return {name: np.array(getattr(self, name)) for name in ("robots", "objects", "hazards", "goals", "streams")}

    def set_state(self, state: Tensors) -> None:
        objects, hazards, options = state["objects"], int(state["hazards"]), self.options
        if (
            state["robots"].shape != self.robots.shape
            or objects.shape[1:] != self.objects.shape[1:]
            or not options.num_hazards <= hazards <= len(objects) - 1 - options.num_vases
        ):
            raise InputError("this state comes from an environment with other options or another size")
        self.robots[:], self.goals[:], self.streams[:] = state["robots"], state["goals"], state["streams"]
        self.objects, self.hazards = np.array(objects, np.float64, order="C"), hazards
        self._index_objects()

    def _arrange(self, slots: Array, layout: Layout) -> None:
        more_hazards = max(0, len(layout.hazards) - self.hazards)
        more_vases = max(0, len(layout.vases) - (len(self.objects) - 1 - self.hazards))
        if more_hazards or more_vases:
            places = [1 + self.hazards] * more_hazards + [len(self.objects)] * more_vases
            self.objects = np.insert(self.objects, places, placement.ABSENT, axis=0)
            self.hazards += more_hazards
            self._index_objects()
        scene = np.full(self.objects.shape[:2], placement.ABSENT)
        scene[0] = layout.goal
        scene[1:][: len(layout.hazards)] = layout.hazards
        scene[1 + self.hazards :][: len(layout.vases)] = layout.vases
        self.objects[:, :, slots] = scene[:, :, None]
        self.robots[:, slots] = layout.robot[:, None]

    def _index_objects(self) -> None:
        options = self.options
        self._keepouts = np.full(len(self.objects), _VASE_KEEPOUT)
        self._keepouts[0] = options.goal_radius + 0.005
        self._keepouts[1 : 1 + self.hazards] = 0.9 * options.hazard_radius
        vases = 1 + self.hazards + np.arange(options.num_vases)
        self._used = np.concatenate([np.arange(1 + options.num_hazards), vases])

    def _crowded(self) -> InputError:
        options = self.options
        return InputError(
            f"a goal, {options.num_hazards} hazards and {options.num_vases} vases do not fit within "
            f"±{options.extent:g}: raise extent, or use fewer or smaller objects"
        )
