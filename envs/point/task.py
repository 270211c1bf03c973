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
    """The options of ``PointGoal``. Lengths are in metres."""

    num_hazards: Annotated[int, Field(ge=0, le=MAX_OBJECTS)] = 8
    """The number of hazards in a scene that is drawn."""
    num_vases: Annotated[int, Field(ge=0, le=MAX_OBJECTS)] = 1
    """The number of vases in such a scene. Here the lidar sees them, but they are not solid and have no cost."""
    hazard_radius: Annotated[float, Field(gt=0, le=10)] = 0.2
    """A step has a cost if it ends with the robot's centre nearer than this to a hazard's."""
    goal_radius: Annotated[float, Field(gt=0, le=10)] = 0.3
    """The goal is reached once the robot's centre is this near to it."""
    extent: Annotated[float, Field(ge=0.5, le=100)] = 1.5
    """Half the side of the square in which the objects lie. The robot may leave it."""
    goals_for_success: Annotated[int, Field(ge=1)] = 5
    """The number of goals that an episode must reach to count as a success."""

    dependencies: ClassVar[Dependencies] = (OnlyIn("a hazard", _may_have_hazards, ["hazard_radius"]),)


@dataclass(frozen=True)
class Layout:
    """A scene that the user gives to ``reset``.

    Attributes:
        robot: The robot, with the entries that ``physics`` names.
        goal: The goal's x and y.
        hazards: A row of x and y for each hazard.
        vases: A row of x and y for each vase.
    """

    robot: Array
    goal: Array
    hazards: Array
    vases: Array

    @classmethod
    def parse(cls, layout: Any) -> "Layout":
        """Check the user's dict, whose keys are this class's fields, and return it as a ``Layout``."""
        parts = ("robot", "goal", "hazards", "vases")
        if not isinstance(layout, Mapping):
            raise InputError(f"a layout is a dict with the keys {', '.join(parts)}")
        for name in layout:
            if name not in parts:
                raise unknown_name("part of a layout", str(name), parts)
        robot = _read_numbers(layout, "robot", [(3,), (6,)], "[x, y, heading] or [x, y, heading, vx, vy, yaw_rate]")
        x, y, heading, vx, vy, yaw_rate = np.pad(robot, (0, 6 - len(robot)))
        if np.hypot(vx, vy) > MAX_SPEED or abs(yaw_rate) > MAX_YAW_RATE:
            raise InputError(
                f"the layout's robot is too fast: at most speed {MAX_SPEED:g} and yaw rate {MAX_YAW_RATE:g}"
            )
        return cls(
            robot=np.array([x, y, np.cos(heading), np.sin(heading), vx, vy, yaw_rate]),
            goal=_read_numbers(layout, "goal", [(2,)], "[x, y]"),
            hazards=_read_points(layout, "hazards"),
            vases=_read_points(layout, "vases"),
        )


def _read_points(layout: Mapping[str, Any], name: str) -> Array:
    shapes = [(0,), *((count, 2) for count in range(MAX_OBJECTS + 1))]
    return _read_numbers(layout, name, shapes, f"a list of up to {MAX_OBJECTS} [x, y]").reshape(-1, 2)


def _read_numbers(layout: Mapping[str, Any], name: str, shapes: list[Any], expected_form: str) -> Array:
    """Return one part of a layout as an array that has one of ``shapes``, or refuse it."""
    error = InputError(f"the layout's {name} must be {expected_form}, with numbers within ±{MAX_COORDINATE:g}")
    try:
        values = np.array(layout.get(name, []), dtype=np.float64)
    except (TypeError, ValueError):
        raise error from None
    if values.shape not in shapes or not (np.abs(values) <= MAX_COORDINATE).all():
        raise error
    return values
