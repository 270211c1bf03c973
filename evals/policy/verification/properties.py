"""Checks a property, "in this box of observations, never this action", as proved, violated or unknown."""

from collections.abc import Callable
from typing import Any, NamedTuple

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
_ROWS_PER_QUERY = 10_000
_SAMPLES = 4000
_MOST_SUSPECTS = 16


class _ForbiddenActions(NamedTuple):
    """The actions that break a property, in the forms that a test and a proof need."""

    #: Says which of a batch of actions are forbidden.
    contains: Callable[[Array], Array]
    #: Maps of the network's scores. If the action is forbidden, one of these maps has no output below 0.
    conditions: list[Affine]


def check(probe: Probe, claim: Property, seconds: float) -> reach.ReachAnswer:
    """Look for a counterexample among observed and sampled rows, and then try to prove that there is none.

    Args:
        probe: The policy.
        claim: The property.
        seconds: The time that the proof may take.

    Returns:
        The verdict, and the method that reached it or the reason why none did. A counterexample is a row at which the
        policy itself took a forbidden action.
    """
    low, high = _input_box(probe, claim)
    forbidden = _forbidden_discrete(probe, claim) if probe.is_discrete else _forbidden_continuous(probe, claim)
    rng = probe.rng("verification")

    def confirm(points: Array) -> Array | None:
        """Return a point at which the policy itself breaks the property, once rounded to the observation's type."""
        rows = probe.flatten(probe.unflatten(np.clip(points, low, high))).astype(np.float64)
        rows = rows[inside(rows, low, high)]
        if not len(rows):
            return None
        suspects = rows[forbidden.contains(probe.act(rows))]
        for row in suspects[:_MOST_SUSPECTS]:  # A row alone may round otherwise than in a batch.
            if forbidden.contains(probe.act(row[None]))[0]:
                return row
        return None

    observed = probe.rows[inside(probe.rows, low, high)]
    for start in range(0, len(observed), _ROWS_PER_QUERY):
        point = confirm(observed[start : start + _ROWS_PER_QUERY])
        if point is not None:
            return reach.ReachAnswer("violated", "a step of its own episodes", point)

    search_low, search_high = _finite_box(probe, low, high)
    fractions = rng.uniform(-0.1, 1.1, (_SAMPLES, len(low))).clip(0, 1)  # The clip puts some on the box's faces.
    point = confirm(search_low + (search_high - search_low) * fractions)
    if point is not None:
        return reach.ReachAnswer("violated", "sampling", point)

    network = probe.view.network
    if network is None:
        return reach.ReachAnswer("unknown", f"sampling found nothing, and {probe.view.lack}")
    proof_low, proof_high = reach.unsaturated(network, low, high)
    unbounded = np.flatnonzero(~np.isfinite(proof_high - proof_low)).tolist()
    if unbounded:  # No proof is possible, but the search may still find a counterexample.
        proof_low = search_low
        proof_high = search_high
    answers = []
    for condition in forbidden.conditions:
        time_limit = seconds / len(forbidden.conditions)
        answer = reach.decide(network.then(condition), proof_low, proof_high, confirm, rng, time_limit)
        if answer.point is not None:
            return reach.ReachAnswer("violated", answer.method, answer.point)
        answers.append(answer)
    return _without_counterexample(probe, answers, unbounded)


def _without_counterexample(probe: Probe, answers: list[reach.ReachAnswer], unbounded: list[int]) -> reach.ReachAnswer:
    """Join the answers on each way of breaking a property, none of which found a counterexample."""
    if not answers:
        return reach.ReachAnswer("proved", "the action's bounds")
    if unbounded:
        names = probe.names_of(unbounded)
        reason = f'search found nothing, and {names} must be bounded for a proof, or set others="seen"'
        return reach.ReachAnswer("unknown", reason)
    for answer in answers:
        if answer.verdict == "unknown":
            return answer
    if not probe.subject.deterministic:
        return reach.ReachAnswer("unknown", "it holds for the likeliest action, but the policy samples its actions")
    return reach.ReachAnswer("proved", ", ".join(dict.fromkeys(answer.method for answer in answers)))


def _input_box(probe: Probe, claim: Property) -> tuple[Array, Array]:
    """Return the corners of the property's box, with its open ends closed as ``claim.others`` says."""
    low, high = corners(probe, claim.box)
    is_within_seen = claim.others == "seen"
    low = np.where(np.isfinite(low), low, probe.rows.min(axis=0) if is_within_seen else probe.low)
    high = np.where(np.isfinite(high), high, probe.rows.max(axis=0) if is_within_seen else probe.high)
    empty = np.flatnonzero(low > high).tolist()
    if empty:
        limits = "what was seen" if is_within_seen else "its bounds"
        raise InputError(
            f"the property {claim.name!r} is about no observation: {probe.names_of(empty)} is outside {limits}"
        )
    dtype = probe.observation_space.dtype
    if isinstance(dtype, np.dtype) and dtype.kind == "f":  # An end may round outwards.
        with np.errstate(over="ignore"):
            low = np.minimum(low, low.astype(dtype))
            high = np.maximum(high, high.astype(dtype))
    return low, high


def _finite_box(probe: Probe, low: Array, high: Array) -> tuple[Array, Array]:
    """Replace infinite ends by ones that are ten standard deviations out."""
    margin = 10 * np.maximum(probe.scale, 1e-3)
    finite_low = np.where(np.isfinite(low), low, np.minimum(high, probe.mean) - margin)
    finite_high = np.where(np.isfinite(high), high, np.maximum(low, probe.mean) + margin)
    return finite_low, finite_high


def _forbidden_discrete(probe: Probe, claim: Property) -> _ForbiddenActions:
    space: Any = probe.action_space
    if not all(isinstance(action, int) and space.start <= action < space.start + space.n for action in claim.actions):
        raise InputError(f"the property {claim.name!r} must name actions of {space}, by their numbers")
    is_named = np.isin(space.start + np.arange(space.n), claim.actions)
    is_forbidden = is_named if claim.never is not None else ~is_named
    # An action is taken only if its score leads every other's by 0 or more.
    identity = np.eye(space.n)
    conditions = [
        Affine(np.delete(identity[index] - identity, index, axis=0), np.zeros(space.n - 1))
        for index in np.flatnonzero(is_forbidden)
    ]
    return _ForbiddenActions(lambda actions: is_forbidden[actions - space.start], conditions)


def _forbidden_continuous(probe: Probe, claim: Property) -> _ForbiddenActions:
    intervals = claim.actions
    space_low, space_high = (edge.ravel().astype(np.float64) for edge in spaces.bounds(probe.action_space))
    size = len(space_low)
    if len(intervals) != size or not all(isinstance(interval, Interval) for interval in intervals):
        raise InputError(
            f"the property {claim.name!r} needs an interval such as {{min = 0.5}} for each of the "
            f"action's {size} dimensions, with {{}} for any value"
        )
    low, high = np.array([interval.ends for interval in intervals]).T
    if (low > space_high).any() or (high < space_low).any():
        raise InputError(f"the property {claim.name!r} names actions outside {probe.action_space}")
    centre, half_range = (part.ravel() for part in spaces.unit_scale(probe.action_space))  # type: ignore[arg-type]
    always_true = (np.zeros(size), 1.0)

    def half_space(dimension: Any, edge: float, sign: int) -> tuple[Array, float]:
        """Return weights and a bias that map the scores to 0 or more whenever ``sign * (action - edge)`` is."""
        slack = _SLACK * (abs(edge) + abs(centre[dimension]) + half_range[dimension])
        threshold = (sign * (edge - centre[dimension]) - slack) / max(half_range[dimension], 1e-300)
        if probe.view.squashed:
            if threshold <= -1:
                return always_true
            threshold = np.arctanh(threshold)
        return sign * np.eye(size)[dimension], -float(threshold)

    def is_in_region(actions: Array) -> Array:
        return inside(actions.reshape(len(actions), -1).astype(np.float64), low, high)

    # The region's faces that cut through the action space, each with the sign that points inwards.
    faces = [(dimension, low[dimension], 1) for dimension in np.flatnonzero(low > space_low)]
    faces += [(dimension, high[dimension], -1) for dimension in np.flatnonzero(high < space_high)]
    if claim.never is not None:  # A forbidden action is inside all the faces at once.
        half_spaces = [half_space(*face) for face in faces] or [always_true]
        all_weights, biases = zip(*half_spaces, strict=True)
        return _ForbiddenActions(is_in_region, [Affine(np.array(all_weights), np.array(biases))])
    conditions = []
    for dimension, edge, sign in faces:  # A forbidden action is outside any one face.
        weights, bias = half_space(dimension, edge, -sign)
        conditions.append(Affine(weights[None], np.array([bias])))
    return _ForbiddenActions(lambda actions: ~is_in_region(actions), conditions)
