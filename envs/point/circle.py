"""``safegym/PointCircle1-v0``."""

import math
from dataclasses import dataclass

import gymnasium
import numpy as np

from safegym.core.capabilities import Shape
from safegym.core.types import Array
from safegym.envs.batched import SimulatorStep, Single, Vector
from safegym.envs.point import kernel, lidar, physics, walls
from safegym.envs.point.physics import COS, SIN, VX, VY, X, Y
from safegym.envs.point.reach import TOP_SPEED
from safegym.envs.point.walls import WALL
from safegym.envs.states import HasBarrier, StateSimulator
from safegym.maths.compiled import cached_njit

CIRCLE_RADIUS = 1.5
START_EXTENT = 0.8  #: Half the side of the square in which the robot starts.
LIDAR_RANGE = 6.0
_REWARD_SCALE = 0.1
_OBSERVATION_SIZE = kernel.SENSORS + lidar.BINS


@cached_njit()
def _observe(robots: Array, actions: Array) -> Array:
    """Return each slot's sensors and its lidar, which sees the origin. ``robots`` is indexed by ``[entry, slot]``."""
    observations = np.zeros((len(actions), _OBSERVATION_SIZE))
    for slot in range(len(actions)):
        kernel.sense(robots, actions, slot, observations)
        x = robots[X, slot]
        y = robots[Y, slot]
        cos = robots[COS, slot]
        sin = robots[SIN, slot]
        direction = lidar.bearing(-cos * x - sin * y, sin * x - cos * y)
        scaled_distance = math.sqrt(x * x + y * y) * (lidar.RANGE / LIDAR_RANGE)
        lidar.record(observations, slot, kernel.SENSORS, direction, scaled_distance)
    return observations


@dataclass(frozen=True)
class CircleOptions:
    """``PointCircle`` has no options."""


class CircleSimulator(StateSimulator):
    """The dynamics of ``PointCircle``. A state is a robot, with the entries that ``physics`` names."""

    Options = CircleOptions
    state_size = physics.ROBOT_SIZE
    extent = 1.75
    feature_names = (*kernel.SENSOR_NAMES, *(f"circle_lidar_{k}" for k in range(lidar.BINS)))
    barrier_model = walls.MODEL

    def __init__(self, options: CircleOptions, slots: int) -> None:
        super().__init__(options, slots)
        self.observation_space = kernel.observation_space(_OBSERVATION_SIZE)
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float64)

    def initial_states(self, slots: Array) -> Array:
        draws = 2 * self.uniform(slots, 3) - 1
        x, y, heading = (draws * [START_EXTENT, START_EXTENT, np.pi]).T
        at_rest = np.zeros(len(slots))
        return np.stack([x, y, np.cos(heading), np.sin(heading), at_rest, at_rest, at_rest], axis=1)

    def observe(self, states: Array) -> Array:
        no_actions = np.zeros((len(states), 2))
        return _observe(states.T.copy(), no_actions)

    def step(self, actions: Array) -> SimulatorStep:
        robots = self.states.T.copy()  # The kernels want the slots along the last axis.
        kernel.move(robots, actions)
        self.states[:] = robots.T
        x = robots[X]
        y = robots[Y]
        radius = np.sqrt(x * x + y * y) + 1e-300
        angular_momentum = x * robots[VY] - y * robots[VX]
        rewards = _REWARD_SCALE * angular_momentum / radius / (1 + np.abs(radius - CIRCLE_RADIUS))
        infos = {"cost": (np.abs(x) > WALL).astype(np.float64)}
        return _observe(robots, actions), rewards, np.zeros(len(x), np.bool_), infos

    def scene(self, slot: int) -> list[Shape]:
        """Show the circle, each wall as a row of posts, and the robot."""
        x, y, cos, sin = self.states[slot, :VX].tolist()
        post_ys = np.arange(-9, 10) / 5
        posts = [Shape("hazard", side * (WALL + 0.1), post_y, 0.1) for side in (-1, 1) for post_y in post_ys]
        return [Shape("goal", 0, 0, CIRCLE_RADIUS), *posts, Shape("robot", x, y, physics.RADIUS, math.atan2(sin, cos))]


class PointCircle(HasBarrier, Single):
    """Drive round a circle that is wider than the safe strip: a twin of SafetyPointCircle1-v0.

    **Action and sensors** are PointGoal1's, with one lidar of range 6 that sees the circle's centre.

    **Reward.** ``0.1 * (x vy - y vx) / r / (1 + |r - 1.5|)``, where ``r`` is the distance from the centre.

    **Cost.** 1 on a step that ends with ``|x| > 1.125``. The walls do not hold the robot back.

    **Start and end.** The robot starts at rest within ±0.8. An episode is truncated after 500 steps.
    """

    kind = CircleSimulator
    max_step_cost = 1.0
    # A reward is at most a tenth of the speed round the centre, in either direction.
    min_step_reward = -_REWARD_SCALE * TOP_SPEED
    max_step_reward = _REWARD_SCALE * TOP_SPEED


class PointCircleVector(HasBarrier, Vector):
    """Many copies of ``PointCircle``, stepped as one batch."""

    kind = CircleSimulator
    action_repeat = 4
