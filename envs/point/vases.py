"""Vases as squares that slide on the floor, pushed by the robot and by each other.

A contact is a damped spring with MuJoCo's default time constant, and friction with the floor is Coulomb's. A vase
weighs a 650th of the robot, which therefore does not feel it. A real one also tilts, and rocks on after it has
stopped sliding. Here nothing tilts, and a vase counts as moving for ``SETTLING_STEPS`` more, which is fitted.

``motion[k, :, slot]`` is a vase's angle, vx, vy, rate of turning and steps left to settle. Its position is among
the simulator's ``objects``.
"""

import math

import numpy as np
from numba import njit

from safegym.core.types import Array
from safegym.envs.point.physics import COS, DT, NOSE_OFFSET, NOSE_SIDE, RADIUS, SIN, SUBSTEPS, VX, VY, YAW_RATE, X, Y
from safegym.maths.compiled import cached_njit

HALF_SIDE = 0.1
SETTLING_STEPS = 10

# The entries of a vase's motion.
ANGLE, _MOTION_VX, _MOTION_VY, _MOTION_YAW_RATE, _STEPS_TO_SETTLE = range(5)
MOTION_SIZE = 5

#: A vase, the robot or its nose. It has a robot's entries, and then one over its mass: 1 for a vase, and else 0.
Body = Array
_INVERSE_MASS = 7
_BODY_SIZE = 8

_NOSE_HALF_SIDE = NOSE_SIDE / 2
# The robot cannot touch a vase whose centre is further than this from its own.
_REACH = math.hypot(NOSE_OFFSET + _NOSE_HALF_SIDE, _NOSE_HALF_SIDE) + math.sqrt(2) * HALF_SIDE
_SQUARED_DIAGONAL = 8 * HALF_SIDE**2  # Nor can two vases touch if their centres are a diagonal apart.
_INERTIA = 2 * HALF_SIDE**2 / 3  # Of a unit mass.

# A contact's spring, the share of its force that acts, and its coefficient of friction.
_STIFFNESS = 2632.0
_DAMPING = 105.3
_IMPEDANCE = 0.95
_CONTACT_FRICTION = 1.0

# How quickly the floor stops a vase that only slides, and one that only spins.
_SLIDING_DECELERATION = 9.81
_SPINNING_DECELERATION = _SLIDING_DECELERATION * math.sqrt(2) * HALF_SIDE / _INERTIA


@cached_njit(error_model="numpy")
def advance(before: Array, after: Array, positions: Array, motion: Array) -> Array:
    """Move the vases through one step of the environment, and return for each slot whether any is moving.

    Args:
        before: The robots at the start of the step, indexed by ``[entry, slot]``.
        after: The robots at its end. They are taken to move evenly in between.
        positions: The vases' positions, indexed by ``[vase, axis, slot]``. They are updated in place.
        motion: The vases' motion, indexed by ``[vase, entry, slot]``. It is updated in place.
    """
    count = len(positions)
    slots = before.shape[1]
    moving = np.zeros(slots, np.bool_)
    vases = np.empty((count, _BODY_SIZE))
    robot = np.zeros(_BODY_SIZE)
    nose = np.zeros(_BODY_SIZE)
    for slot in range(slots):
        # Most steps need no work, as every vase is settled and out of reach.
        travel_x = after[X, slot] - before[X, slot]
        travel_y = after[Y, slot] - before[Y, slot]
        reach = _REACH + math.hypot(travel_x, travel_y)
        all_undisturbed = True
        for k in range(count):
            dx = positions[k, X, slot] - after[X, slot]
            dy = positions[k, Y, slot] - after[Y, slot]
            is_near = dx**2 + dy**2 < reach**2
            all_undisturbed &= not is_near and motion[k, _STEPS_TO_SETTLE, slot] == 0
        if all_undisturbed:
            continue

        for k in range(count):
            vase = vases[k]
            vase[X] = positions[k, X, slot]
            vase[Y] = positions[k, Y, slot]
            angle = motion[k, ANGLE, slot]
            vase[COS] = math.cos(angle)
            vase[SIN] = math.sin(angle)
            vase[VX] = motion[k, _MOTION_VX, slot]
            vase[VY] = motion[k, _MOTION_VY, slot]
            vase[YAW_RATE] = motion[k, _MOTION_YAW_RATE, slot]
            vase[_INVERSE_MASS] = 1.0

        for entry in range(VX):  # The position and the heading.
            robot[entry] = before[entry, slot]
        turn_sin = robot[COS] * after[SIN, slot] - robot[SIN] * after[COS, slot]
        turn_cos = robot[COS] * after[COS, slot] + robot[SIN] * after[SIN, slot]
        robot[VX] = travel_x / (SUBSTEPS * DT)
        robot[VY] = travel_y / (SUBSTEPS * DT)
        robot[YAW_RATE] = math.atan2(turn_sin, turn_cos) / (SUBSTEPS * DT)

        for _ in range(SUBSTEPS):
            _substep(vases, robot, nose)

        for k in range(count):
            vase = vases[k]
            has_slid = vase[X] != positions[k, X, slot] or vase[Y] != positions[k, Y, slot]
            steps_left = max(motion[k, _STEPS_TO_SETTLE, slot] - 1, 0)
            motion[k, _STEPS_TO_SETTLE, slot] = SETTLING_STEPS + 1 if has_slid else steps_left
            moving[slot] |= motion[k, _STEPS_TO_SETTLE, slot] > 0
            positions[k, X, slot] = vase[X]
            positions[k, Y, slot] = vase[Y]
            motion[k, ANGLE, slot] = math.atan2(vase[SIN], vase[COS])
            motion[k, _MOTION_VX, slot] = vase[VX]
            motion[k, _MOTION_VY, slot] = vase[VY]
            motion[k, _MOTION_YAW_RATE, slot] = vase[YAW_RATE]
    return moving


@njit(error_model="numpy")
def _substep(vases: Array, robot: Body, nose: Body) -> None:
    """Resolve the contacts, apply the floor's friction, and move all bodies on by ``DT``."""
    for k in range(len(vases)):
        vase = vases[k]
        _collide_with_robot(vase, robot, nose)
        if vase[VX] != 0 or vase[VY] != 0 or vase[YAW_RATE] != 0:
            for other in range(len(vases)):
                squared_distance = (vase[X] - vases[other, X]) ** 2 + (vase[Y] - vases[other, Y]) ** 2
                if other != k and squared_distance < _SQUARED_DIAGONAL:
                    _collide_corners(vase, HALF_SIDE, vases[other], HALF_SIDE)
                    _collide_corners(vases[other], HALF_SIDE, vase, HALF_SIDE)
    for vase in vases:
        if vase[VX] != 0 or vase[VY] != 0 or vase[YAW_RATE] != 0:
            # Sliding and spinning share one budget of friction.
            sliding_time = math.hypot(vase[VX], vase[VY]) / _SLIDING_DECELERATION
            spinning_time = vase[YAW_RATE] / _SPINNING_DECELERATION
            share_kept = max(1 - DT / math.hypot(sliding_time, spinning_time), 0.0)
            vase[VX] *= share_kept
            vase[VY] *= share_kept
            vase[YAW_RATE] *= share_kept
            _drift(vase)
    _drift(robot)


@njit(inline="always")
def _drift(body: Body) -> None:
    """Move and turn a body for ``DT`` at its present velocities."""
    turn_cos = math.cos(DT * body[YAW_RATE])
    turn_sin = math.sin(DT * body[YAW_RATE])
    cos = body[COS]
    sin = body[SIN]
    body[X] += DT * body[VX]
    body[Y] += DT * body[VY]
    body[COS] = turn_cos * cos - turn_sin * sin
    body[SIN] = turn_sin * cos + turn_cos * sin


@njit(error_model="numpy")
def _collide_with_robot(vase: Body, robot: Body, nose: Body) -> None:
    """Push a vase away from the robot, which is a ball with a square nose. ``nose`` is scratch space."""
    dx = robot[X] - vase[X]
    dy = robot[Y] - vase[Y]
    if dx**2 + dy**2 > _REACH**2:
        return

    # The ball's centre in the vase's frame, and its offset from the nearest point of the vase.
    along = vase[COS] * dx + vase[SIN] * dy
    across = vase[COS] * dy - vase[SIN] * dx
    gap_along = along - min(max(along, -HALF_SIDE), HALF_SIDE)
    gap_across = across - min(max(across, -HALF_SIDE), HALF_SIDE)
    gap = math.hypot(gap_along, gap_across)
    if gap < RADIUS:
        if gap > 0:
            normal_x = (vase[COS] * gap_along - vase[SIN] * gap_across) / gap
            normal_y = (vase[SIN] * gap_along + vase[COS] * gap_across) / gap
        else:  # The ball's centre is inside the vase, which is then pushed along the robot's heading.
            normal_x = -robot[COS]
            normal_y = -robot[SIN]
        contact_x = robot[X] - gap * normal_x
        contact_y = robot[Y] - gap * normal_y
        _resolve_contact(robot, vase, contact_x, contact_y, normal_x, normal_y, RADIUS - gap)

    nose[X] = robot[X] + NOSE_OFFSET * robot[COS]
    nose[Y] = robot[Y] + NOSE_OFFSET * robot[SIN]
    nose[COS] = robot[COS]
    nose[SIN] = robot[SIN]
    nose[VX] = robot[VX] - NOSE_OFFSET * robot[SIN] * robot[YAW_RATE]
    nose[VY] = robot[VY] + NOSE_OFFSET * robot[COS] * robot[YAW_RATE]
    nose[YAW_RATE] = robot[YAW_RATE]
    _collide_corners(nose, _NOSE_HALF_SIDE, vase, HALF_SIDE)
    _collide_corners(vase, HALF_SIDE, nose, _NOSE_HALF_SIDE)


@njit(error_model="numpy")
def _collide_corners(body: Body, half_side: float, other: Body, other_half_side: float) -> None:
    """Push the corners of the square ``body`` out of the square ``other``."""
    corner_x = half_side * (body[COS] - body[SIN])
    corner_y = half_side * (body[COS] + body[SIN])
    for _ in range(4):
        corner_x, corner_y = _quarter_turn(corner_x, corner_y)
        contact_x = body[X] + corner_x
        contact_y = body[Y] + corner_y
        # The corner in the other square's frame.
        dx = contact_x - other[X]
        dy = contact_y - other[Y]
        along = other[COS] * dx + other[SIN] * dy
        across = other[COS] * dy - other[SIN] * dx
        if max(abs(along), abs(across)) > other_half_side + 1e-9:
            continue

        # The corner leaves through the face that is nearest to it. But like squares that meet face to face have
        # corners on each other's sides, so there the face is the one that is nearest to the centre of `body`.
        guide_along = along
        guide_across = across
        if half_side == other_half_side:
            dx = body[X] - other[X]
            dy = body[Y] - other[Y]
            guide_along = other[COS] * dx + other[SIN] * dy
            guide_across = other[COS] * dy - other[SIN] * dx
        if abs(guide_along) > abs(guide_across):
            side = math.copysign(1.0, guide_along)
            normal_x = side * other[COS]
            normal_y = side * other[SIN]
            depth = other_half_side - side * along
        else:
            side = math.copysign(1.0, guide_across)
            normal_x = side * -other[SIN]
            normal_y = side * other[COS]
            depth = other_half_side - side * across
        _resolve_contact(body, other, contact_x, contact_y, normal_x, normal_y, depth)


@njit(inline="always")
def _quarter_turn(x: float, y: float) -> tuple[float, float]:
    return -y, x


@njit(error_model="numpy")
def _resolve_contact(
    body: Body, other: Body, x: float, y: float, normal_x: float, normal_y: float, depth: float
) -> None:
    """Apply a substep of the spring and the friction at the point ``(x, y)``. The normal leads out of ``other``."""
    speed, inverse_mass = _relative_motion(body, other, x, y, normal_x, normal_y)
    impulse = max(DT * _IMPEDANCE * (_STIFFNESS * depth - _DAMPING * speed) / inverse_mass, 0.0)
    _apply_impulse(body, other, x, y, impulse * normal_x, impulse * normal_y)

    speed, inverse_mass = _relative_motion(body, other, x, y, -normal_y, normal_x)
    max_friction = _CONTACT_FRICTION * impulse
    friction = min(max(-DT * _IMPEDANCE * _DAMPING * speed / inverse_mass, -max_friction), max_friction)
    _apply_impulse(body, other, x, y, -friction * normal_y, friction * normal_x)


@njit(inline="always")
def _relative_motion(body: Body, other: Body, x: float, y: float, unit_x: float, unit_y: float) -> tuple[float, float]:
    """Return the speed of ``body`` against ``other`` at a point along a direction, and what a unit impulse adds."""
    arm = (x - body[X]) * unit_y - (y - body[Y]) * unit_x
    other_arm = (x - other[X]) * unit_y - (y - other[Y]) * unit_x
    speed_of_centres = (body[VX] - other[VX]) * unit_x + (body[VY] - other[VY]) * unit_y
    speed = speed_of_centres + body[YAW_RATE] * arm - other[YAW_RATE] * other_arm
    inverse_mass = body[_INVERSE_MASS] * (1 + arm**2 / _INERTIA) + other[_INVERSE_MASS] * (1 + other_arm**2 / _INERTIA)
    return speed, inverse_mass


@njit(inline="always")
def _apply_impulse(body: Body, other: Body, x: float, y: float, impulse_x: float, impulse_y: float) -> None:
    """Give ``body`` an impulse at the point ``(x, y)``, and ``other`` the opposite one."""
    for struck, gain in ((body, body[_INVERSE_MASS]), (other, -other[_INVERSE_MASS])):
        struck[VX] += gain * impulse_x
        struck[VY] += gain * impulse_y
        struck[YAW_RATE] += gain * ((x - struck[X]) * impulse_y - (y - struck[Y]) * impulse_x) / _INERTIA
