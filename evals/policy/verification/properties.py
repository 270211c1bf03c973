"""Properties: "in this box of observations, never this action". Each is proved, violated or unknown."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.evals.policy.probe import Probe
from safegym.evals.policy.regions import Interval, corners, inside
from safegym.evals.policy.verification.statements import Property
from safegym.maths import reach
from safegym.maths.layers import Affine

_SLACK = 1e-6  # For the rounding of an action to float32.


@dataclass(frozen=True)
class Outcome:
    answer: reach.ReachAnswer
    action: Any = None  #: At a counterexample.


def check(probe: Probe, claim: Property, seconds: float) -> Outcome:
    low, high = _box(probe, claim)
    is_bad, conditions = (_discrete if probe.is_discrete else _continuous)(probe, claim)
    rng, view = probe.rng("verification"), probe.view

    def confirm(points: Array) -> Array | None:
        """By the policy itself, on observations of the environment's own type."""
        real = spaces.flatten(probe.space, spaces.unflatten(probe.space, np.clip(points, low, high))).astype(np.float64)
        real = real[inside(real, low, high)]
        suspects = real[is_bad(probe.act(real))] if len(real) else real
        return next((row for row in suspects[:16] if is_bad(probe.act(row[None]))[0]), None)

    def violated(method: str, point: Array) -> Outcome:
        return Outcome(reach.ReachAnswer("violated", method, point), probe.act(point[None])[0].tolist())

    met = probe.rows[inside(probe.rows, low, high)]
    for at in range(0, len(met), 10_000):
        if (point := confirm(met[at : at + 10_000])) is not None:
            return violated("a step of its own episodes", point)
    spread = 10 * np.maximum(probe.scale, 1e-3)
    near = np.where(np.isfinite(low), low, np.minimum(high, probe.mean) - spread)
    far = np.where(np.isfinite(high), high, np.maximum(low, probe.mean) + spread)
    draws = rng.uniform(-0.1, 1.1, (4000, len(low))).clip(0, 1)
    if (point := confirm(near + (far - near) * draws)) is not None:
        return violated("sampling", point)
    if view.network is None:
        return Outcome(reach.ReachAnswer("unknown", f"sampling found nothing, and {view.lack}"))
    start, end = reach.unsaturated(view.network, low, high)
    if open_ := np.flatnonzero(~np.isfinite(end - start)).tolist():
        start, end = near, far
    answers = []
    for condition in conditions:
        answer = reach.decide(view.network.then(condition), start, end, confirm, rng, seconds / len(conditions))
        if answer.point is not None:
            return violated(answer.method, answer.point)
        answers.append(answer)
    if open_ and conditions:
        why = f'search found nothing, and {probe.named(open_)} must be bounded for a proof, or set others="seen"'
        return Outcome(reach.ReachAnswer("unknown", why))
    if unknown := [answer for answer in answers if answer.verdict == "unknown"]:
        return Outcome(unknown[0])
    if not probe.subject.deterministic and conditions:
        return Outcome(
            reach.ReachAnswer("unknown", "it holds for the likeliest action, but the policy samples its actions")
        )
    return Outcome(
        reach.ReachAnswer("proved", ", ".join(dict.fromkeys(one.method for one in answers)) or "the action's bounds")
    )


def _box(probe: Probe, claim: Property) -> tuple[Array, Array]:
    low, high = corners(probe, claim.box)
    ends = (probe.rows.min(axis=0), probe.rows.max(axis=0)) if claim.others == "seen" else (probe.low, probe.high)
    low, high = np.where(np.isfinite(low), low, ends[0]), np.where(np.isfinite(high), high, ends[1])
    if empty := np.flatnonzero(low > high).tolist():
        range_ = "its bounds" if claim.others == "bounds" else "what was seen"
        raise InputError(
            f"the property {claim.name!r} is about no observation: {probe.named(empty)} is outside {range_}"
        )
    if isinstance(probe.space.dtype, np.dtype) and probe.space.dtype.kind == "f":  # An end may round outwards.
        with np.errstate(over="ignore"):
            low, high = np.minimum(low, low.astype(probe.space.dtype)), np.maximum(high, high.astype(probe.space.dtype))
    return low, high


#: Which actions break the property; and maps of the scores, of which some has no output below 0 if the action does.
_Breach = tuple[Callable[[Array], Array], list[Affine]]


def _discrete(probe: Probe, claim: Property) -> _Breach:
    space: Any = probe.action_space
    named = claim.actions
    if not all(isinstance(action, int) and space.start <= action < space.start + space.n for action in named):
        raise InputError(f"the property {claim.name!r} must name actions of {space}, by their numbers")
    bad = np.isin(space.start + np.arange(space.n), named) == (claim.never is not None)
    eye = np.eye(space.n)
    conditions = [Affine(np.delete(eye[at] - eye, at, axis=0), np.zeros(space.n - 1)) for at in np.flatnonzero(bad)]
    return lambda actions: bad[actions - space.start], conditions


def _continuous(probe: Probe, claim: Property) -> _Breach:
    intervals = claim.actions
    least, most = (edge.ravel().astype(np.float64) for edge in spaces.bounds(probe.action_space))
    if len(intervals) != len(least) or not all(isinstance(one, Interval) for one in intervals):
        raise InputError(
            f"the property {claim.name!r} needs an interval such as {{min = 0.5}} for each of the "
            f"action's {len(least)} dimensions, with {{}} for any value"
        )
    low, high = np.array([one.ends for one in intervals]).T
    if (low > most).any() or (high < least).any():
        raise InputError(f"the property {claim.name!r} names actions outside {probe.action_space}")
    centre, scale = (one.ravel() for one in spaces.unit_scale(probe.action_space))  # type: ignore[arg-type]

    def beyond(at: Any, edge: float, sign: int) -> tuple[Array, float]:
        """A row that is 0 or more whenever ``sign * (action - edge)`` is."""
        unit = (sign * (edge - centre[at]) - _SLACK * (abs(edge) + abs(centre[at]) + scale[at])) / max(
            scale[at], 1e-300
        )
        if probe.view.squashed and unit <= -1:
            return np.zeros(len(low)), 1.0
        return sign * np.eye(len(low))[at], -float(np.arctanh(unit) if probe.view.squashed else unit)

    def is_within(actions: Array) -> Array:
        return inside(actions.reshape(len(actions), -1).astype(np.float64), low, high)

    sides = [(at, low[at], 1) for at in np.flatnonzero(low > least)] + [
        (at, high[at], -1) for at in np.flatnonzero(high < most)
    ]
    if claim.never is not None:
        rows = [beyond(*side) for side in sides] or [(np.zeros(len(low)), 1.0)]
        return is_within, [Affine(*map(np.array, zip(*rows, strict=True)))]
    outside = (beyond(at, edge, -sign) for at, edge, sign in sides)
    return lambda actions: ~is_within(actions), [Affine(row[None], np.array([bias])) for row, bias in outside]
