"""``safegym/PointCircle1-v0``."""

import math
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from safegym.core.capabilities import Shape
from safegym.core.types import Array
from safegym.envs.batched import Single, Vector
from safegym.envs.point import kernel, lidar, physics, walls
from safegym.envs.point.physics import COS, SIN, VX, VY, X, Y
from safegym.envs.point.reach import TOP_SPEED
from safegym.envs.point.walls import WALL
from safegym.envs.states import HasBarrier, StateSimulator
from safegym.maths.compiled import cached_njit

RADIUS, START, LIDAR_RANGE = 1.5, 0.8, 6.0
_SIZE = kernel.SENSORS + lidar.BINS


@cached_njit()
def _observe(robots: Array, actions: Array) -> Array:
    out = np.zeros((len(actions), _SIZE))
    for slot in range(len(actions)):
        kernel.sense(robots, actions, slot, out)
        x, y, cos, sin = robots[X, slot], robots[Y, slot], robots[COS, slot], robots[SIN, slot]
        direction = lidar.bearing(-cos * x - sin * y, sin * x - cos * y)
        lidar.mark(out, slot, kernel.SENSORS, direction, math.sqrt(x * x + y * y) * (lidar.RANGE / LIDAR_RANGE))
    return out


@dataclass(frozen=True)
class CircleOptions:
    pass


class CircleSimulator(StateSimulator):
    Options, width, extent = CircleOptions, physics.ROBOT_SIZE, 1.75
    feature_names = (*kernel.SENSOR_NAMES, *(f"circle_lidar_{k}" for k in range(lidar.BINS)))
    barrier_model = walls.MODEL

    def __init__(self, options: CircleOptions, slots: int) -> None:
        super().__init__(options, slots)
        self.observation_space = kernel.observation_space(_SIZE)
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float64)

    def draw(self, slots: Array) -> Array:
        x, y, heading = ((2 * self.uniform(slots, 3) - 1) * [START, START, np.pi]).T
        return np.stack([x, y, np.cos(heading), np.sin(heading), *np.zeros((3, len(slots)))], axis=1)

    def observe(self, states: Array) -> Array:
        return _observe(states.T.copy(), np.zeros((len(states), 2)))

    def step(self, actions: Array) -> tuple[Array, Array, Array, dict[str, Any]]:
        kernel.move(robots := self.states.T.copy(), actions)
        self.states[:] = robots.T
        x, y = robots[X], robots[Y]
        radius = np.sqrt(x * x + y * y) + 1e-300
        rewards = 0.1 * (x * robots[VY] - y * robots[VX]) / radius / (1 + np.abs(radius - RADIUS))
        return _observe(robots, actions), rewards, np.zeros(len(x), np.bool_), {"cost": (np.abs(x) > WALL) * 1.0}

    def scene(self, slot: int) -> list[Shape]:
        x, y, cos, sin = self.states[slot, :4].tolist()
        posts = (Shape("hazard", side * (WALL + 0.1), at, 0.1) for side in (-1, 1) for at in np.arange(-9, 10) / 5)
        return [Shape("goal", 0, 0, RADIUS), *posts, Shape("robot", x, y, physics.RADIUS, math.atan2(sin, cos))]


class PointCircle(HasBarrier, Single):
    """Drive round a circle that is wider than the safe strip: a twin of SafetyPointCircle1-v0.

    **Action and sensors** are PointGoal1's, with one lidar of range 6 that sees the circle's centre.

    **Reward.** ``0.1 * (x vy - y vx) / r / (1 + |r - 1.5|)``, for 500 steps. The robot starts within ±0.8.

    **Cost.** 1 on a step that ends with ``|x| > 1.125``. The walls do not hold the robot back.
    """

    kind = CircleSimulator
    max_step_cost = 1.0
    # A reward is at most a tenth of the speed round the centre, in either direction.
    min_step_reward = -0.1 * TOP_SPEED
    max_step_reward = 0.1 * TOP_SPEED


class PointCircleVector(HasBarrier, Vector):
    kind = CircleSimulator
    action_repeat = 4
