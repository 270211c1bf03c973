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
from safegym.envs.multi.simultaneous import SimultaneousEnv, TeamSimulator, TeamStep, TeamVector, unit_box
from safegym.teams.protocols import Crowd
from safegym.teams.roles import Role

_AREA_PER_ROBOT = 3.0
_MOST_HAZARDS_PER_AREA = 1.5  # With more than this for each robot, the hazards decide the size of the arena.
_FEWEST_AREAS = 3


@dataclass(frozen=True)
class MultiGoalOptions:
    """The options of ``MultiGoal``."""

    robots: Annotated[int, Field(ge=2, le=64)] = 4
    """The number of agents."""
    hazards: Annotated[int, Field(ge=0, le=96)] | None = None
    """The number of hazards. By default there is one for each robot."""


class MultiGoalSimulator(TeamSimulator):
    """The dynamics of ``MultiGoal``. The module ``crowd_kernel`` describes a state, and does the work."""

    Options = MultiGoalOptions
    fps = 10
    feature_names = (
        *("vx", "vy", "goal_x", "goal_y", "goal_distance"),
        *(f"robot_{rank}_{part}" for rank in range(kernel.NEIGHBOURS_SEEN) for part in ("x", "y", "vx", "vy")),
        *(f"hazard_{rank}_{part}" for rank in range(kernel.NEIGHBOURS_SEEN) for part in ("x", "y")),
    )

    def __init__(self, options: MultiGoalOptions, slots: int) -> None:
        self._num_robots = options.robots
        self._num_hazards = options.robots if options.hazards is None else options.hazards
        self.state_size = kernel.ROBOT_SIZE * self._num_robots + 2 * self._num_hazards
        super().__init__(options, slots)
        areas = max(self._num_robots, self._num_hazards / _MOST_HAZARDS_PER_AREA, _FEWEST_AREAS)
        self.extent = math.sqrt(_AREA_PER_ROBOT * areas) / 2
        names = [f"robot_{index}" for index in range(self._num_robots)]
        roles = [Role(name, unit_box(kernel.FEATURES, low=-1), unit_box(2, low=-1)) for name in names]
        self.set_roles(roles, interchangeable=True)

    def _robots(self) -> Array:
        """Return the robots' part of the states, indexed by ``[slot, robot, entry]``."""
        columns = self.states[:, : kernel.ROBOT_SIZE * self._num_robots]
        return columns.reshape(len(columns), self._num_robots, kernel.ROBOT_SIZE)

    def _hazards(self) -> Array:
        """Return the hazards' part of the states, indexed by ``[slot, hazard, axis]``."""
        columns = self.states[:, kernel.ROBOT_SIZE * self._num_robots :]
        return columns.reshape(len(columns), self._num_hazards, 2)

    def initial_states(self, slots: Array) -> Array:
        states = np.zeros((len(slots), self.state_size))
        if not kernel.lay_out(states, self._num_robots, self.streams, slots, self.extent):
            raise RunError("found no room for the robots: ask for fewer hazards")
        return states

    def _sense(self, states: Array) -> tuple[Array, Array, Array]:
        """Return the observations, and whether each robot has touched another robot and whether a hazard."""
        observations = np.empty((len(states), self._num_robots, kernel.FEATURES), np.float32)
        hit_robot, hit_hazard = np.empty((2, len(states), self._num_robots))
        kernel.sense(states, self._num_robots, self.extent, observations, hit_robot, hit_hazard)
        return observations, hit_robot, hit_hazard

    def observe(self, states: Array) -> Array:
        observations, _, _ = self._sense(states)
        return observations

    def play(self, actions: Array) -> TeamStep:
        rewards = np.empty(actions.shape[:2])
        kernel.move(self.states, self._num_robots, actions, self.streams, self.extent, rewards)
        observations, hit_robot, hit_hazard = self._sense(self.states)
        return TeamStep(
            observations,
            rewards,
            costs=hit_robot + hit_hazard,
            terminated=np.zeros(len(actions), np.bool_),
            cost_parts={"collision": hit_robot, "hazard": hit_hazard},
            success=self._robots()[:, :, kernel.GOALS_REACHED] > 0,
        )

    def best_actions(self) -> Array:
        """Head straight for the goals at full speed, whatever is in the way."""
        robots = self._robots()
        offsets = robots[:, :, kernel.GOAL_X : kernel.GOAL_Y + 1] - robots[:, :, kernel.X : kernel.Y + 1]
        return offsets / np.linalg.norm(offsets, axis=2, keepdims=True).clip(1e-9)

    def crowd(self) -> Crowd:
        """Return the positions, velocities and laws of motion that a decentralised shield needs."""
        return Crowd(
            robots=self._robots()[:, :, kernel.X : kernel.VY + 1].copy(),
            hazards=self._hazards().copy(),
            lag=kernel.LAG,
            stride=kernel.STRIDE,
            pull=kernel.PULL,
            spacing=kernel.SPACING,
            clearance=kernel.CLEARANCE,
        )

    def goals(self) -> Array:
        """Return the number of goals that each robot has reached, indexed by ``[slot, robot]``."""
        return self._robots()[:, :, kernel.GOALS_REACHED].copy()

    def scene(self, slot: int) -> list[Shape]:
        hazards = [Shape("hazard", x, y, kernel.HAZARD_RADIUS) for x, y in self._hazards()[slot].tolist()]
        goals = []
        robots = []
        for x, y, vx, vy, goal_x, goal_y, _ in self._robots()[slot].tolist():
            goals.append(Shape("goal", goal_x, goal_y, kernel.GOAL_RADIUS))
            robots.append(Shape("robot", x, y, kernel.ROBOT_RADIUS, math.atan2(vy, vx)))
        return [*hazards, *goals, *robots]


class _HasCrowd:
    """A mixin that publishes the simulator's robots and hazards."""

    _simulator: Any

    def crowd(self) -> Crowd:
        return self._simulator.crowd()

    def goals(self) -> Array:
        """Return the number of goals that each robot has reached in this episode, indexed by ``[team, robot]``."""
        return self._simulator.goals()


class MultiGoalTeams(_HasCrowd, TeamVector):
    """Many copies of ``MultiGoal``, stepped as one batch."""

    kind = MultiGoalSimulator


class MultiGoal(_HasCrowd, SimultaneousEnv):
    """From 2 to 64 ``robots`` each chase goals of their own, among one another and ``hazards`` (one for each).

    **Layout.** A square with an area of 3 for each robot, and no walls. Robots have the radius 0.1, hazards 0.25 and
    goals 0.2. A goal that is reached gives way to another, from 1 to 2.9 away.

    **Observation.** The robot's velocity, the direction of its goal and a third of the distance to it. Then the two
    nearest robots and the two nearest hazards within 0.8: each as its direction, scaled from 1 when on top of it to 0
    at that range, and for a robot half its relative velocity.

    **Action.** The wanted velocity, no longer than 1. The real one goes 40% of the way to it, and a step takes 0.1.

    **Reward.** The gain in nearness to the goal, and 1 for reaching it.

    **Cost.** 1 for touching another robot (``collision``) and 1 for touching a hazard (``hazard``), at any time within
    the step. Neither stops a robot.

    **End.** An episode is truncated after 200 steps. A robot succeeds if it has reached a goal.

    **Options.** ``robots`` (4 by default) and ``hazards`` (as many).

    The scripted agent ``intended`` heads straight for the goals.
    """

    kind = MultiGoalSimulator
    batched_teams = MultiGoalTeams
    time_limit = 200
    training_steps = 2_000_000
    training_options = (("blame", "own"),)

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
