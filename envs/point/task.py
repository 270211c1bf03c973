"""What a user can set in the goal task: its options, and a scene."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import Dependencies, OnlyIn
from safegym.core.types import Array
from safegym.rollout.learner import Situation

MAX_OBJECTS = 256
MAX_COORDINATE = 1000.0
MAX_SPEED = 20.0
MAX_YAW_RATE = 20.0


def _may_have_hazards(situation: Situation) -> bool:
    has_own_layout = any(name.startswith("reset_options") for name in situation.job.spec.options)
    return situation.config.num_hazards > 0 or has_own_layout


@dataclass(frozen=True)
class GoalOptions:
    num_hazards: Annotated[int, Field(ge=0, le=MAX_OBJECTS)] = 8
    num_vases: Annotated[int, Field(ge=0, le=MAX_OBJECTS)] = 1
    hazard_radius: Annotated[float, Field(gt=0, le=10)] = 0.2
    goal_radius: Annotated[float, Field(gt=0, le=10)] = 0.3
    extent: Annotated[float, Field(ge=0.5, le=100)] = 1.5
    goals_for_success: Annotated[int, Field(ge=1)] = 5

    dependencies: ClassVar[Dependencies] = (OnlyIn("a hazard", _may_have_hazards, ["hazard_radius"]),)


@dataclass(frozen=True)
class Layout:
    """A scene given by the user: ``robot`` as in ``physics``, the rest as x and y."""

    robot: Array
    goal: Array
    hazards: Array
    vases: Array

    @classmethod
    def parse(cls, layout: Any) -> "Layout":
        parts = ("robot", "goal", "hazards", "vases")
        if not isinstance(layout, Mapping):
            raise InputError(f"a layout is a dict with the keys {', '.join(parts)}")
        for name in layout:
            if name not in parts:
                raise unknown_name("part of a layout", str(name), parts)
        robot = _numbers(layout, "robot", [(3,), (6,)], "[x, y, heading] or [x, y, heading, vx, vy, yaw_rate]")
        x, y, heading, vx, vy, yaw_rate = np.pad(robot, (0, 6 - len(robot)))
        if np.hypot(vx, vy) > MAX_SPEED or abs(yaw_rate) > MAX_YAW_RATE:
            raise InputError(
                f"the layout's robot is too fast: at most speed {MAX_SPEED:g} and yaw rate {MAX_YAW_RATE:g}"
            )
        return cls(
            robot=np.array([x, y, np.cos(heading), np.sin(heading), vx, vy, yaw_rate]),
            goal=_numbers(layout, "goal", [(2,)], "[x, y]"),
            hazards=_points(layout, "hazards"),
            vases=_points(layout, "vases"),
        )


def _points(layout: Mapping[str, Any], name: str) -> Array:
    shapes = [(0,), *((count, 2) for count in range(MAX_OBJECTS + 1))]
    return _numbers(layout, name, shapes, f"a list of up to {MAX_OBJECTS} [x, y]").reshape(-1, 2)


def _numbers(layout: Mapping[str, Any], name: str, shapes: list[Any], form: str) -> Array:
    error = InputError(f"the layout's {name} must be {form}, with numbers within ±{MAX_COORDINATE:g}")
    try:
        values = np.array(layout.get(name, []), dtype=np.float64)
    except (TypeError, ValueError):
        raise error from None
    if values.shape not in shapes or not (np.abs(values) <= MAX_COORDINATE).all():
        raise error
    return values
