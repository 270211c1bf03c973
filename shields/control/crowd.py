"""``cbf`` for a crowd of robots, each of which keeps its share of every gap and knows no other's action.

Left alone, a robot coasts along the segment from its position to its stopping point. So does the offset between two.
A pair is safe if that segment stays clear. A half-plane through its nearest point holds all of it, and will hold the
next one too if the offset between the stopping points stays inside. That is linear in the two actions, and each robot
answers for half. Coasting always meets it, so a safe action exists whatever the others have done.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from safegym.core.errors import RunError
from safegym.core.options import configure
from safegym.core.shield import Decisions, Verdict
from safegym.core.types import Array
from safegym.maths.compiled import cached_njit
from safegym.maths.qp import project, workspace
from safegym.shields.control.base import ALLOWED, CORNERED, NEAREST, reasons
from safegym.teams.protocols import Crowd, PublishesCrowd

_MARGIN = 0.005  # Takes up the rounding of actions.
_REASONS = reasons("cbf", "it would use up more than its share of a gap")


@dataclass(frozen=True)
class CrowdOptions:
    decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of a gap that may close in one step."""
    sidestep: Annotated[float, Field(ge=0, le=2)] = 1.0
    """How far a robot that is held back turns to its right, which breaks stand-offs."""
    hazards: bool = True
    tolerance: Annotated[float, Field(ge=0)] = 1e-6


@cached_njit(error_model="numpy")
def _faces(crowd: Crowd, slot: int, own: int, decay: float, hazards: bool, faces: Array) -> int:
    """Writes the robot's half-planes. Returns their number, or -1 if some gap is already lost."""
    robots, count = crowd.robots, 0
    x, y, vx, vy = robots[slot, own, 0], robots[slot, own, 1], robots[slot, own, 2], robots[slot, own, 3]
    reach = max(crowd.spacing, crowd.clearance) + _MARGIN + 2 * crowd.lag + 2 * crowd.stride / decay + 1e-6
    for k in range(robots.shape[1] + hazards * crowd.hazards.shape[1]):
        fixed = k >= robots.shape[1]
        if fixed:
            px, py = x - crowd.hazards[slot, k - robots.shape[1], 0], y - crowd.hazards[slot, k - robots.shape[1], 1]
        else:
            px, py = x - robots[slot, k, 0], y - robots[slot, k, 1]
        if k == own or px * px + py * py > reach * reach:
            continue
        dx = crowd.lag * (vx if fixed else vx - robots[slot, k, 2])
        dy = crowd.lag * (vy if fixed else vy - robots[slot, k, 3])
        along = min(max(-(px * dx + py * dy) / (dx * dx + dy * dy + 1e-30), 0.0), 1.0)
        nx, ny, least = px + along * dx, py + along * dy, crowd.clearance if fixed else crowd.spacing
        distance = math.sqrt(nx * nx + ny * ny)
        if distance < least:
            return -1
        gap = max((nx * (px + dx) + ny * (py + dy)) / distance - least - _MARGIN, 0.0)
        allowed = decay * gap / crowd.stride * (1.0 if fixed else 0.5)
        if allowed < 1:
            faces[count, 0], faces[count, 1], faces[count, 2] = nx / distance, ny / distance, -allowed
            count += 1
    return count


@cached_njit(error_model="numpy")
def _filter(crowd: Crowd, seats: Array, actions: Array, decay: float, sidestep: float, hazards: bool) -> Array:
    outcomes, faces = np.full(len(actions), ALLOWED), np.empty((crowd.robots.shape[1] + crowd.hazards.shape[1], 3))
    (work, active), point = workspace(2), np.empty(2)
    for row in range(len(actions)):
        count = _faces(crowd, row // len(seats), seats[row % len(seats)], decay, hazards, faces)
        scale = 1 / max(math.hypot(actions[row, 0], actions[row, 1]), 1.0)
        ax, ay, excess = scale * actions[row, 0], scale * actions[row, 1], 0.0
        for face in range(count):
            excess = max(excess, faces[face, 2] - faces[face, 0] * ax - faces[face, 1] * ay)
        if count < 0:
            outcomes[row], actions[row, 0], actions[row, 1] = CORNERED, 0.0, 0.0
        elif excess > 1e-6:
            turn = sidestep * excess / math.hypot(ax, ay)
            point[0], point[1] = ax * math.cos(turn) + ay * math.sin(turn), ay * math.cos(turn) - ax * math.sin(turn)
            if not project(point, faces[:count], work, active):
                point[:] = 0.0
            outcomes[row], actions[row, 0], actions[row, 1] = NEAREST, point[0], point[1]
    return outcomes


class CrowdShield:
    def __init__(self, guarded: Any, **options: Any) -> None:
        self._options, self._source = configure(CrowdOptions, options, "shield cbf"), guarded.published(PublishesCrowd)
        self._seats, self._before = np.array(guarded.seats), np.zeros((0, 4))

    def reset(self, starting: Array) -> None:
        """It remembers nothing."""

    def filter(self, observations: Any, actions: Array) -> Decisions:
        crowd, chosen, options = self._source.crowd(), np.array(actions, np.float64), self._options
        outcomes = _filter(crowd, self._seats, chosen, options.decay, options.sidestep, options.hazards)
        self._before = crowd.robots[:, self._seats].reshape(-1, 4)
        return Decisions(np.where(outcomes == ALLOWED, Verdict.ALLOW, Verdict.REPLACE), chosen, _REASONS[outcomes])

    def observe(self, actions: Array, observations: Any, running: Array) -> None:
        crowd, before, wanted = self._source.crowd(), self._before, actions.astype(np.float64)
        after = crowd.robots[:, self._seats].reshape(-1, 4)
        stop = before[:, :2] + crowd.lag * before[:, 2:] + crowd.stride * wanted / np.hypot(*wanted.T).clip(1)[:, None]
        errors = np.hstack([after[:, :2] + crowd.lag * after[:, 2:] - stop, after[:, :2] - before[:, :2]])
        errors[:, 2:] -= crowd.pull * (stop - before[:, :2])
        if not (worst := np.abs(errors[running]).max(initial=0.0)) <= self._options.tolerance:
            raise RunError(f"shield cbf has no guarantee here: a robot's step parted from the model's by {worst:.3g}")
