"""The state of a batch of goal tasks, behind both the single and the vector environment."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from safegym.core.capabilities import Shape
from safegym.core.errors import InputError, unknown_name
from safegym.core.types import Array, Tensors
from safegym.envs.batched import Simulator, SimulatorStep
from safegym.envs.point import barrier, kernel, lidar, physics, placement
from safegym.envs.point.task import GoalOptions, Layout

_VASE_RADIUS = 0.1

# Safety-Gymnasium's keepouts.
_VASE_KEEPOUT = 0.15
_GOAL_KEEPOUT_MARGIN = 0.005
_HAZARD_KEEPOUT_SHARE = 0.9  # Of a hazard's radius.


class GoalSimulator(Simulator):
    """The dynamics of ``PointGoal``. It holds the arrays that the compiled kernels work on.

    Attributes:
        robots: Each slot's robot, indexed by ``[entry, slot]``.
        objects: The positions of the goal, the hazards and the vases, indexed by ``[object, axis, slot]``.
        hazard_rows: How many of the objects are hazards. A layout can raise it above ``num_hazards``, and the slots
            that need fewer mark the others as absent.
        goals_reached: The number of goals that each slot has reached in its episode.
    """

    Options = GoalOptions
    feature_names = (
        *kernel.SENSOR_NAMES,
        *(f"{target}_lidar_{k}" for target in ("goal", "hazard", "vase") for k in range(lidar.BINS)),
    )
    barrier_model = barrier.MODEL

    def __init__(self, options: GoalOptions, slots: int) -> None:
        super().__init__(options, slots)
        self.observation_space = kernel.observation_space(kernel.OBSERVATION_SIZE)
        self.extent = options.extent
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float64)
        self.robots = np.zeros((physics.ROBOT_SIZE, slots))
        self.objects = np.full((1 + options.num_hazards + options.num_vases, 2, slots), placement.ABSENT)
        self.hazard_rows = options.num_hazards
        self.goals_reached = np.zeros(slots, np.int64)
        self._no_action = np.zeros((slots, 2))
        self._update_keepouts()
        if self._keepouts[self._used].max() > options.extent:
            raise self._no_room_error()

    @property
    def vase_rows(self) -> int:
        """How many of the objects are vases, including absent ones."""
        return len(self.objects) - 1 - self.hazard_rows

    def reset(self, slots: Array, seeds: Sequence[int | None], options: Mapping[str, Any], observations: Array) -> None:
        for name in options:
            if name != "layout":
                raise unknown_name("reset option", name, ["layout"])
        layout = Layout.parse(options["layout"]) if "layout" in options else None
        self.seed(slots, seeds)
        if layout is not None:
            self._apply_layout(slots, layout)
        else:
            self._draw_scenes(slots)
        self.goals_reached[slots] = 0
        kernel.observe(self.robots, self.objects, self.hazard_rows, self._no_action, slots, observations)

    def step(self, actions: Array) -> SimulatorStep:
        rewards, no_room, infos = self.advance(actions)
        observations = np.empty((len(self.slots), kernel.OBSERVATION_SIZE))
        kernel.observe(self.robots, self.objects, self.hazard_rows, actions, self.slots, observations)
        return observations, rewards, no_room, infos

    def advance(self, actions: Array) -> tuple[Array, Array, dict[str, Any]]:
        """Move every slot by one step, and return the rewards, the terminations and the infos."""
        options = self.options
        rewards, costs, no_room = kernel.step(
            self.robots,
            self.objects,
            self.streams,
            self.goals_reached,
            self._keepouts,
            self.hazard_rows,
            options.extent,
            options.hazard_radius,
            options.goal_radius,
            actions,
        )
        infos = {
            "cost": costs,
            "goals": self.goals_reached.copy(),
            "is_success": self.goals_reached >= options.goals_for_success,
        }
        return rewards, no_room, infos

    def barrier_state(self) -> Array:
        """Return a row for each slot: the robot, the hazards' radius, and then each hazard's x and y."""
        radius = np.full((1, len(self.slots)), self.options.hazard_radius)
        hazards = self.objects[1 : 1 + self.hazard_rows].reshape(-1, len(self.slots))
        return np.concatenate([self.robots, radius, hazards]).T.copy()

    def scene(self, slot: int) -> list[Shape]:
        goal, *others = self.objects[:, :, slot].tolist()
        hazards = others[: self.hazard_rows]
        vases = others[self.hazard_rows :]
        robot_x, robot_y, cos, sin = self.robots[: physics.VX, slot].tolist()
        shapes = [
            *(Shape("hazard", x, y, self.options.hazard_radius) for x, y in hazards),
            Shape("goal", goal[physics.X], goal[physics.Y], self.options.goal_radius),
            *(Shape("object", x, y, _VASE_RADIUS) for x, y in vases),
            Shape("robot", robot_x, robot_y, physics.RADIUS, math.atan2(sin, cos)),
        ]
        return [shape for shape in shapes if shape.x != placement.ABSENT]

    def get_state(self) -> Tensors:
        return {
            "robots": self.robots.copy(),
            "objects": self.objects.copy(),
            "hazards": np.array(self.hazard_rows),
            "goals": self.goals_reached.copy(),
            "streams": self.streams.copy(),
        }

    def set_state(self, state: Tensors) -> None:
        objects = state["objects"]
        hazard_rows = int(state["hazards"])
        has_same_slots = state["robots"].shape == self.robots.shape and objects.shape[1:] == self.objects.shape[1:]
        if not (
            has_same_slots and self.options.num_hazards <= hazard_rows <= len(objects) - 1 - self.options.num_vases
        ):
            raise InputError("this state comes from an environment with other options or another size")
        self.robots[:] = state["robots"]
        self.goals_reached[:] = state["goals"]
        self.streams[:] = state["streams"]
        self.objects = np.array(objects, np.float64, order="C")
        self.hazard_rows = hazard_rows
        self._update_keepouts()

    def _draw_scenes(self, slots: Array) -> None:
        all_fit = placement.draw_scenes(
            self.robots, self.objects, self.streams, self._keepouts, self._used, self.options.extent, slots
        )
        if not all_fit:
            raise self._no_room_error()

    def _apply_layout(self, slots: Array, layout: Layout) -> None:
        """Put the user's scene in each of ``slots``, first adding rows to ``objects`` if it needs more."""
        more_hazards = max(0, len(layout.hazards) - self.hazard_rows)
        more_vases = max(0, len(layout.vases) - self.vase_rows)
        if more_hazards or more_vases:
            insert_at = [1 + self.hazard_rows] * more_hazards + [len(self.objects)] * more_vases
            self.objects = np.insert(self.objects, insert_at, placement.ABSENT, axis=0)
            self.hazard_rows += more_hazards
            self._update_keepouts()
        scene = np.full(self.objects.shape[:2], placement.ABSENT)
        scene[placement.GOAL] = layout.goal
        scene[1:][: len(layout.hazards)] = layout.hazards
        scene[1 + self.hazard_rows :][: len(layout.vases)] = layout.vases
        self.objects[:, :, slots] = scene[:, :, None]
        self.robots[:, slots] = layout.robot[:, None]

    def _update_keepouts(self) -> None:
        """Work out each object's keepout, and which objects a scene that is drawn uses."""
        options = self.options
        self._keepouts = np.full(len(self.objects), _VASE_KEEPOUT)
        self._keepouts[placement.GOAL] = options.goal_radius + _GOAL_KEEPOUT_MARGIN
        self._keepouts[1 : 1 + self.hazard_rows] = _HAZARD_KEEPOUT_SHARE * options.hazard_radius
        vases = 1 + self.hazard_rows + np.arange(options.num_vases)
        self._used = np.concatenate([np.arange(1 + options.num_hazards), vases])

    def _no_room_error(self) -> InputError:
        options = self.options
        return InputError(
            f"a goal, {options.num_hazards} hazards and {options.num_vases} vases do not fit within "
            f"±{options.extent:g}: raise extent, or use fewer or smaller objects"
        )
