"""Random scenes for the goal task, drawn from each slot's own stream.

``objects[k, 0 or 1, slot]`` is the x or y of the goal (``k = 0``), then the hazards, then the vases.
"""

import math

import numpy as np
from numba import njit

from safegym.core.types import Array
from safegym.envs.point.physics import COS, SIN, X, Y
from safegym.maths.compiled import cached_njit
from safegym.maths.streams import GAMMA, mix

ABSENT = 1e6  #: Where an unused object waits, out of reach of robot and lidar.
ROBOT_KEEPOUT = 0.4
_SCENE_TRIES, _OBJECT_TRIES, _GOAL_TRIES = 1000, 100, 10_000

_mix = njit(mix)


@njit
def _uniform(streams: Array, slot: int, reach: float) -> float:
    streams[slot] += GAMMA
    return ((_mix(streams[slot]) >> np.uint64(11)) * 2.0**-52 - 1.0) * reach


@njit
def _place(
    robots: Array, objects: Array, streams: Array, keepouts: Array, extent: float, slot: int, k: int, tries: int
) -> bool:
    """Put object ``k`` clear of the robot and of every other object."""
    for _ in range(tries):
        x = _uniform(streams, slot, extent - keepouts[k])
        y = _uniform(streams, slot, extent - keepouts[k])
        clear = (x - robots[X, slot]) ** 2 + (y - robots[Y, slot]) ** 2 >= (keepouts[k] + ROBOT_KEEPOUT) ** 2
        for other in range(len(objects)):
            if not clear:
                break
            gap = (x - objects[other, 0, slot]) ** 2 + (y - objects[other, 1, slot]) ** 2
            clear = other == k or gap >= (keepouts[k] + keepouts[other]) ** 2
        if clear:
            objects[k, 0, slot], objects[k, 1, slot] = x, y
            return True
    return False


@njit
def move_goal(robots: Array, objects: Array, streams: Array, keepouts: Array, extent: float, slot: int) -> bool:
    return _place(robots, objects, streams, keepouts, extent, slot, 0, _GOAL_TRIES)


@cached_njit()
def draw_scenes(
    robots: Array, objects: Array, streams: Array, keepouts: Array, used: Array, extent: float, slots: Array
) -> bool:
    """Draw a scene with the ``used`` objects in each of ``slots``. False if they do not fit."""
    for slot in slots:
        placed = False
        for _ in range(_SCENE_TRIES):
            for k in range(len(objects)):
                objects[k, 0, slot] = objects[k, 1, slot] = ABSENT
            for row in range(len(robots)):
                robots[row, slot] = 0.0
            robots[X, slot] = _uniform(streams, slot, extent - ROBOT_KEEPOUT)
            robots[Y, slot] = _uniform(streams, slot, extent - ROBOT_KEEPOUT)
            for k in used:
                placed = _place(robots, objects, streams, keepouts, extent, slot, k, _OBJECT_TRIES)
                if not placed:
                    break
            if placed:
                break
        # The original draws the first goal a second time, once everything else is down.
        if not (placed and move_goal(robots, objects, streams, keepouts, extent, slot)):
            return False
        heading = _uniform(streams, slot, math.pi)
        robots[COS, slot], robots[SIN, slot] = math.cos(heading), math.sin(heading)
    return True
