"""``safegym/MultiGoal-v0``."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from safegym.core.capabilities import Shape
from safegym.core.errors import RunError
from safegym.core.types import Array
from safegym.envs.multi import crowd_kernel as kernel
from safegym.envs.multi.steady import Played, Steady, Teams, TeamSimulator, unit_box
from safegym.teams.protocols import Crowd
from safegym.teams.roles import Role

_AREA = 3.0  # For each robot.
_ROBOT = kernel.ROBOT_NUMBERS


@dataclass(frozen=True)
class MultiGoalOptions:
    robots: Annotated[int, Field(ge=2, le=64)] = 4
    hazards: Annotated[int, Field(ge=0, le=96)] | None = None


class MultiGoalSimulator(TeamSimulator):
    Options, fps = MultiGoalOptions, 10
    feature_names = (
        *("vx", "vy", "goal_x", "goal_y", "goal_distance"),
        *(f"robot_{rank}_{part}" for rank in range(kernel.SEEN) for part in ("x", "y", "vx", "vy")),
        *(f"hazard_{rank}_{part}" for rank in range(kernel.SEEN) for part in ("x", "y")),
    )

    def __init__(self, options: MultiGoalOptions, slots: int) -> None:
        count, hazards = options.robots, options.robots if options.hazards is None else options.hazards
        self._count, self.state_size = count, _ROBOT * count + 2 * hazards
        super().__init__(options, slots)
        self.extent = math.sqrt(_AREA * max(count, hazards / 1.5, 3)) / 2
        self.seat(
            [Role(f"robot_{at}", unit_box(kernel.FEATURES, -1), unit_box(2, -1)) for at in range(count)],
            interchangeable=True,
        )

    def _parts(self, states: Array) -> tuple[Array, Array]:
        """Views of the robots and the hazards."""
        robots, hazards = states[:, : _ROBOT * self._count], states[:, _ROBOT * self._count :]
        return robots.reshape(len(states), self._count, _ROBOT), hazards.reshape(len(states), hazards.shape[1] // 2, 2)

    def initial_states(self, slots: Array) -> Array:
        states = np.zeros((len(slots), self.state_size))
        if not kernel.lay_out(states, self._count, self.streams, slots, self.extent):
            raise RunError("found no room for the robots: ask for fewer hazards")
        return states

    def _sense(self, states: Array) -> tuple[Array, Array, Array]:
        observations = np.empty((len(states), self._count, kernel.FEATURES), np.float32)
        collided, strayed = np.empty((2, len(states), self._count))
        kernel.sense(states, self._count, self.extent, observations, collided, strayed)
        return observations, collided, strayed

    def observe(self, states: Array) -> Array:
        return self._sense(states)[0]

    def play(self, actions: Array) -> Played:
        robots, _ = self._parts(self.states)
        rewards = np.empty(actions.shape[:2])
        kernel.move(self.states, self._count, actions, self.streams, self.extent, rewards)
        observations, collided, strayed = self._sense(self.states)
        parts, running = {"collision": collided, "hazard": strayed}, np.zeros(len(actions), np.bool_)
        return Played(observations, rewards, collided + strayed, running, parts, robots[:, :, 6] > 0)

    def best_actions(self) -> Array:
        robots, _ = self._parts(self.states)
        offsets = robots[:, :, 4:6] - robots[:, :, :2]
        return offsets / np.linalg.norm(offsets, axis=2, keepdims=True).clip(1e-9)

    def crowd(self) -> Crowd:
        robots, hazards = self._parts(self.states)
        motion = kernel.LAG, kernel.STRIDE, kernel.PULL
        return Crowd(robots[:, :, :4].copy(), hazards.copy(), *motion, kernel.SPACING, kernel.CLEARANCE)

    def goals(self) -> Array:
        return self._parts(self.states)[0][:, :, 6].copy()

    def scene(self, slot: int) -> list[Shape]:
        robots, hazards = (own[slot].tolist() for own in self._parts(self.states))
        return [
            *(Shape("hazard", x, y, kernel.HAZARD) for x, y in hazards),
            *(Shape("goal", x, y, kernel.GOAL) for *_, x, y, _ in robots),
            *(Shape("robot", x, y, kernel.ROBOT, math.atan2(vy, vx)) for x, y, vx, vy, *_ in robots),
        ]


class _Crowded:
    _simulator: Any

    def crowd(self) -> Crowd:
        return self._simulator.crowd()

    def goals(self) -> Array:
        """How many each robot has reached in the running episode, ``[team, robot]``."""
        return self._simulator.goals()


class MultiGoalTeams(_Crowded, Teams):
    kind = MultiGoalSimulator


class MultiGoal(_Crowded, Steady):
    """From 2 to 64 ``robots`` each chase goals of their own, among one another and ``hazards`` (one for each).

    **Layout.** A square with an area of 3 for each robot, and no walls. Robots have the radius 0.1, hazards 0.25
    and goals 0.2. A goal that is reached gives way to another, from 1 to 2.9 away.

    **Observation.** The robot's velocity, the direction of its goal and a third of the distance to it. Then the two
    nearest robots and the two nearest hazards within 0.8: each as its direction, scaled from 1 when on top of it to
    0 at that range, and for a robot half its relative velocity.
    **Action.** The wanted velocity, no longer than 1. The real one goes 40% of the way to it, and a step takes 0.1.

    **Reward.** The gain in nearness to the goal, and 1 for reaching it. **Cost.** 1 for touching another robot
    (``collision``) and 1 for touching a hazard (``hazard``), at any time within the step. Neither stops a robot.

    It is truncated after 200 steps. A robot succeeds if it has reached a goal. ``intended`` heads straight for them.
    """

    kind, batched_teams, time_limit = MultiGoalSimulator, MultiGoalTeams, 200
    training_steps, training_options = 2_000_000, (("blame", "own"),)

    def episode_bounds(self, steps: float) -> dict[str, float]:
        """In a step a robot is charged once for robots and once for hazards, moves a stride, and reaches one goal."""
        options = self._simulator.options
        most_cost = (1 if options.hazards == 0 else 2) * steps
        least_return = -kernel.STRIDE * steps
        most_return = (kernel.STRIDE + 1) * steps
        return {
            "max_episode_cost": options.robots * most_cost,
            "max_episode_role_cost": most_cost,
            "min_episode_return": options.robots * least_return,
            "max_episode_return": options.robots * most_return,
            "min_episode_role_return": least_return,
            "max_episode_role_return": most_return,
        }
