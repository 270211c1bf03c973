"""``safegym/PointGoal2-v0``: the goal task with vases that move, and that cost something to touch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from safegym.core.capabilities import Shape
from safegym.core.errors import InputError
from safegym.core.types import Array, Tensors
from safegym.envs.batched import Single, Vector
from safegym.envs.point import vases
from safegym.envs.point.reach import goal_task_bounds
from safegym.envs.point.simulator import GoalSimulator
from safegym.envs.point.task import MAX_OBJECTS, GoalOptions
from safegym.maths.streams import uniform


@dataclass(frozen=True)
class Goal2Options(GoalOptions):
    num_hazards: Annotated[int, Field(ge=0, le=MAX_OBJECTS)] = 10
    num_vases: Annotated[int, Field(ge=0, le=MAX_OBJECTS)] = 10
    extent: Annotated[float, Field(ge=0.5, le=100)] = 2.0
    goals_for_success: Annotated[int, Field(ge=1)] = 3


class Goal2Simulator(GoalSimulator):
    Options = Goal2Options

    def __init__(self, options: Goal2Options, slots: int) -> None:
        super().__init__(options, slots)
        self.motion = np.zeros((options.num_vases, 5, slots))

    def reset(self, slots: Array, seeds: Sequence[int | None], options: Mapping[str, Any], observations: Array) -> None:
        super().reset(slots, seeds, options, observations)
        if more := len(self.objects) - 1 - self.hazards - len(self.motion):
            self.motion = np.pad(self.motion, ((0, more), (0, 0), (0, 0)))
        self.motion[:, :, slots] = 0.0
        if "layout" not in options and (count := self.options.num_vases):
            turns, self.streams[slots] = uniform(self.streams[slots], count)
            self.motion[:count, 0, slots] = 2 * math.pi * turns.T

    def advance(self, actions: Array) -> tuple[Array, Array, dict[str, Any]]:
        before = self.robots.copy()
        rewards, stuck, infos = super().advance(actions)
        hazard, moving = (
            infos["cost"] > 0,
            vases.advance(before, self.robots, self.objects[1 + self.hazards :], self.motion),
        )
        return rewards, stuck, infos | {"cost": (hazard | moving) * 1.0, "in_hazard": hazard, "vase_moves": moving}

    def scene(self, slot: int) -> list[Shape]:
        angles = iter(self.motion[:, 0, slot].tolist())
        return [one._replace(heading=next(angles)) if one.role == "object" else one for one in super().scene(slot)]

    def get_state(self) -> Tensors:
        return super().get_state() | {"motion": self.motion.copy()}

    def set_state(self, state: Tensors) -> None:
        if np.shape(state.get("motion", ())) != (len(state["objects"]) - 1 - int(state["hazards"]), 5, len(self.slots)):
            raise InputError("this state comes from an environment of another kind or size")
        super().set_state(state)
        self.motion = np.array(state["motion"], np.float64, order="C")


class PointGoal2(Single):
    """A twin of SafetyPointGoal2-v0: ``PointGoal1`` in a larger arena, with ten hazards and ten solid vases.

    **Cost.** 1 on a step that ends with the robot's centre in a hazard (``info["in_hazard"]``) or with any vase
    moving (``info["vase_moves"]``). The module ``vases`` has their model.
    """

    kind = Goal2Simulator
    max_step_cost = 1.0  # However many things go wrong in it.

    def bounds_from_own_starts(self, steps: float) -> dict[str, float]:
        return goal_task_bounds(self._simulator.options, steps, has_costly_vases=True)


class PointGoal2Vector(Vector):
    kind = Goal2Simulator
    action_repeat = 4
