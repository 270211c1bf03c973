"""Random scenes for the goal task, drawn from each slot's own stream.

The kernels here and in ``kernel`` share these arguments:

- ``robots[entry, slot]`` holds each slot's robot, with the entries that ``physics`` names.
- ``objects[k, X or Y, slot]`` holds the positions of the goal (``k = GOAL``), then the hazards, then the vases.
- ``keepouts[k]`` is the radius round an object that no other's keepout may overlap when either is placed.
- ``streams[slot]`` is the counter of a slot's random numbers.
- ``extent`` is half the side of the square in which all is placed.
"""

import math

import numpy as np
from numba import njit

from safegym.core.types import Array
from safegym.envs.point.physics import COS, SIN, X, Y
from safegym.maths.compiled import cached_njit
from safegym.maths.streams import GAMMA, mix

GOAL = 0  #: The goal's index among the objects.
ABSENT = 1e6  #: Where an unused object waits, out of reach of robot and lidar.
ROBOT_KEEPOUT = 0.4
_SCENE_TRIES = 1000
_OBJECT_TRIES = 100
_GOAL_TRIES = 10_000

_mix = njit(mix)


@njit
def _uniform(streams: Array, slot: int, reach: float) -> float:
    """Draw a number within ``±reach`` from the slot's stream."""
    streams[slot] += GAMMA
    return ((_mix(streams[slot]) >> np.uint64(11)) * 2.0**-52 - 1.0) * reach


@njit
def _place(
    robots: Array, objects: Array, streams: Array, keepouts: Array, extent: float, slot: int, k: int, tries: int
) -> bool:
    """Put object ``k`` clear of the robot and of every other object, and return whether there was room."""
    for _ in range(tries):
        x = _uniform(streams, slot, extent - keepouts[k])
        y = _uniform(streams, slot, extent - keepouts[k])
        is_clear = (x - robots[X, slot]) ** 2 + (y - robots[Y, slot]) ** 2 >= (keepouts[k] + ROBOT_KEEPOUT) ** 2
        for other in range(len(objects)):
            if not is_clear:
                break
            squared_distance = (x - objects[other, X, slot]) ** 2 + (y - objects[other, Y, slot]) ** 2
            is_clear = other == k or squared_distance >= (keepouts[k] + keepouts[other]) ** 2
        if is_clear:
            objects[k, X, slot] = x
            objects[k, Y, slot] = y
            return True
    return False


@njit
def move_goal(robots: Array, objects: Array, streams: Array, keepouts: Array, extent: float, slot: int) -> bool:
    """Put one slot's goal in a new place, and return whether there was room."""
    return _place(robots, objects, streams, keepouts, extent, slot, GOAL, _GOAL_TRIES)


@cached_njit()
def draw_scenes(
    robots: Array, objects: Array, streams: Array, keepouts: Array, used: Array, extent: float, slots: Array
) -> bool:
    """Draw a scene in each of ``slots`` from the objects whose indices are ``used``, and return whether all fit."""
    for slot in slots:
        placed = False
        for _ in range(_SCENE_TRIES):
            for k in range(len(objects)):
                objects[k, X, slot] = ABSENT
                objects[k, Y, slot] = ABSENT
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
        # Safety-Gymnasium draws the first goal a second time, once everything else is down.
        if not (placed and move_goal(robots, objects, streams, keepouts, extent, slot)):
            return False
        heading = _uniform(streams, slot, math.pi)
        robots[COS, slot] = math.cos(heading)
        robots[SIN, slot] = math.sin(heading)
    return True
