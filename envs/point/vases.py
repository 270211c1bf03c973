"""Vases as squares that slide on the floor, pushed by the robot and by each other.

A contact is a damped spring with MuJoCo's default time constant, and friction with the floor is Coulomb's. A vase
weighs a 650th of the robot, which therefore does not feel it. A real one also tilts, and rocks on after it has
stopped sliding. Here nothing tilts, and a vase counts as moving for ``SETTLING`` more steps, which is fitted.

``motion[k, :, slot]`` is a vase's angle, vx, vy, rate of turning and steps left to settle. Its place is among the
simulator's ``objects``.
"""

import math

import numpy as np
from numba import njit

from safegym.core.types import Array
from safegym.envs.point.physics import DT, RADIUS, SUBSTEPS
from safegym.maths.compiled import cached_njit

HALF, SETTLING = 0.1, 10
_NOSE, _NOSE_HALF = 0.1, 0.05
_REACH = math.hypot(_NOSE + _NOSE_HALF, _NOSE_HALF) + math.sqrt(2) * HALF
_INERTIA = 2 * HALF**2 / 3  # Of a unit mass.
_STIFFNESS, _DAMPING, _FIRMNESS = 2632.0, 105.3, 0.95
_SLIDING, _GRIP = 9.81, 1.0
_SPINNING = _SLIDING * math.sqrt(2) * HALF / _INERTIA
# A body is x, y, cos, sin, vx, vy, rate of turning, and one over its mass.
Body = Array


@cached_njit(error_model="numpy")
def advance(before: Array, after: Array, places: Array, motion: Array) -> Array:
    """Move the vases as the robots go from ``before`` to ``after``. Returns where any is moving."""
    count, slots = len(places), before.shape[1]
    moving = np.zeros(slots, np.bool_)
    bodies, robot, nose = np.empty((count, 8)), np.zeros(8), np.zeros(8)
    for slot in range(slots):
        quiet, reach = True, _REACH + math.hypot(after[0, slot] - before[0, slot], after[1, slot] - before[1, slot])
        for k in range(count):
            near = (places[k, 0, slot] - after[0, slot]) ** 2 + (places[k, 1, slot] - after[1, slot]) ** 2 < reach**2
            quiet &= not near and motion[k, 4, slot] == 0
        if quiet:
            continue
        for k in range(count):
            body, angle = bodies[k], motion[k, 0, slot]
            body[0], body[1], body[2], body[3] = (
                places[k, 0, slot],
                places[k, 1, slot],
                math.cos(angle),
                math.sin(angle),
            )
            body[4], body[5], body[6], body[7] = motion[k, 1, slot], motion[k, 2, slot], motion[k, 3, slot], 1.0
        for k in range(4):
            robot[k] = before[k, slot]
        robot[4], robot[5] = (
            (after[0, slot] - robot[0]) / (SUBSTEPS * DT),
            (after[1, slot] - robot[1]) / (SUBSTEPS * DT),
        )
        turn = math.atan2(
            robot[2] * after[3, slot] - robot[3] * after[2, slot], robot[2] * after[2, slot] + robot[3] * after[3, slot]
        )
        robot[6] = turn / (SUBSTEPS * DT)
        for _ in range(SUBSTEPS):
            _substep(bodies, robot, nose)
        for k in range(count):
            body = bodies[k]
            slid = body[0] != places[k, 0, slot] or body[1] != places[k, 1, slot]
            motion[k, 4, slot] = SETTLING + 1 if slid else max(motion[k, 4, slot] - 1, 0)
            moving[slot] |= motion[k, 4, slot] > 0
            places[k, 0, slot], places[k, 1, slot] = body[0], body[1]
            motion[k, 0, slot] = math.atan2(body[3], body[2])
            motion[k, 1, slot], motion[k, 2, slot], motion[k, 3, slot] = body[4], body[5], body[6]
    return moving


@njit(error_model="numpy")
def _substep(bodies: Array, robot: Body, nose: Body) -> None:
    for k in range(len(bodies)):
        body = bodies[k]
        _touch(body, robot, nose)
        if body[4] != 0 or body[5] != 0 or body[6] != 0:
            for other in range(len(bodies)):
                if other != k and (body[0] - bodies[other, 0]) ** 2 + (body[1] - bodies[other, 1]) ** 2 < 8 * HALF**2:
                    _corners(body, HALF, bodies[other], HALF)
                    _corners(bodies[other], HALF, body, HALF)
    for body in bodies:
        if body[4] != 0 or body[5] != 0 or body[6] != 0:
            # Sliding and spinning share one budget of friction.
            kept = max(1 - DT / math.hypot(math.hypot(body[4], body[5]) / _SLIDING, body[6] / _SPINNING), 0.0)
            body[4], body[5], body[6] = kept * body[4], kept * body[5], kept * body[6]
            _drift(body)
    _drift(robot)


@njit(inline="always")
def _drift(body: Body) -> None:
    cos, sin = math.cos(DT * body[6]), math.sin(DT * body[6])
    body[0], body[1] = body[0] + DT * body[4], body[1] + DT * body[5]
    body[2], body[3] = cos * body[2] - sin * body[3], sin * body[2] + cos * body[3]


@njit(error_model="numpy")
def _touch(vase: Body, robot: Body, nose: Body) -> None:
    """The robot is a ball with a square nose."""
    dx, dy = robot[0] - vase[0], robot[1] - vase[1]
    if dx**2 + dy**2 > _REACH**2:
        return
    along, across = vase[2] * dx + vase[3] * dy, vase[2] * dy - vase[3] * dx
    out_along, out_across = along - min(max(along, -HALF), HALF), across - min(max(across, -HALF), HALF)
    gap = math.hypot(out_along, out_across)
    if gap < RADIUS:
        nx, ny = vase[2] * out_along - vase[3] * out_across, vase[3] * out_along + vase[2] * out_across
        nx, ny = (nx / gap, ny / gap) if gap > 0 else (-robot[2], -robot[3])
        _collide(robot, vase, robot[0] - gap * nx, robot[1] - gap * ny, nx, ny, RADIUS - gap)
    nose[0], nose[1], nose[2], nose[3] = robot[0] + _NOSE * robot[2], robot[1] + _NOSE * robot[3], robot[2], robot[3]
    nose[4], nose[5], nose[6] = robot[4] - _NOSE * robot[3] * robot[6], robot[5] + _NOSE * robot[2] * robot[6], robot[6]
    _corners(nose, _NOSE_HALF, vase, HALF)
    _corners(vase, HALF, nose, _NOSE_HALF)


@njit(error_model="numpy")
def _corners(one: Body, half: float, other: Body, other_half: float) -> None:
    """Push the corners of one square out of the other."""
    x, y = half * (one[2] - one[3]), half * (one[2] + one[3])
    for _ in range(4):
        x, y = -y, x
        dx, dy = one[0] + x - other[0], one[1] + y - other[1]
        along, across = other[2] * dx + other[3] * dy, other[2] * dy - other[3] * dx
        if max(abs(along), abs(across)) > other_half + 1e-9:
            continue
        lead, aside = along, across
        if half == other_half:  # Like squares that meet face to face have corners on each other's sides.
            dx, dy = one[0] - other[0], one[1] - other[1]
            lead, aside = other[2] * dx + other[3] * dy, other[2] * dy - other[3] * dx
        ahead = abs(lead) > abs(aside)
        side = math.copysign(1.0, lead if ahead else aside)
        nx, ny = (other[2], other[3]) if ahead else (-other[3], other[2])
        depth = other_half - side * (along if ahead else across)
        _collide(one, other, one[0] + x, one[1] + y, side * nx, side * ny, depth)


@njit(error_model="numpy")
def _collide(one: Body, other: Body, x: float, y: float, nx: float, ny: float, depth: float) -> None:
    """The normal leads out of ``other``."""
    speed, ease = _relative(one, other, x, y, nx, ny)
    impulse = max(DT * _FIRMNESS * (_STIFFNESS * depth - _DAMPING * speed) / ease, 0.0)
    _strike(one, other, x, y, impulse * nx, impulse * ny)
    speed, ease = _relative(one, other, x, y, -ny, nx)
    drag = min(max(-DT * _FIRMNESS * _DAMPING * speed / ease, -_GRIP * impulse), _GRIP * impulse)
    _strike(one, other, x, y, -drag * ny, drag * nx)


@njit(inline="always")
def _relative(one: Body, other: Body, x: float, y: float, nx: float, ny: float) -> tuple[float, float]:
    """The speed of ``one`` against ``other`` at a point along a direction, and what a unit impulse adds to it."""
    arm, other_arm = (x - one[0]) * ny - (y - one[1]) * nx, (x - other[0]) * ny - (y - other[1]) * nx
    speed = (one[4] - other[4]) * nx + (one[5] - other[5]) * ny + one[6] * arm - other[6] * other_arm
    return speed, one[7] * (1 + arm**2 / _INERTIA) + other[7] * (1 + other_arm**2 / _INERTIA)


@njit(inline="always")
def _strike(one: Body, other: Body, x: float, y: float, px: float, py: float) -> None:
    for body, share in ((one, one[7]), (other, -other[7])):
        body[4], body[5] = body[4] + share * px, body[5] + share * py
        body[6] += share * ((x - body[0]) * py - (y - body[1]) * px) / _INERTIA
