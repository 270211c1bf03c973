"""Verifying a network: can all of its outputs be 0 or more at once, somewhere in a box?

The outputs are written so that such a point violates a property. ``decide`` tries a search, bounds, splitting the box
and a mixed-integer linear programme (MILP). The box's corners ``low`` and ``high`` have shape (inputs,).
"""

import time
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from safegym.maths import bounds
from safegym.maths.layers import Affine, Array, Clip, Curve, Layer, Network, Scale

MAX_BINARIES = 400  #: A programme with more binary variables is not tried.
_SOLVER_SLACK = 1e-6  # The solver's tolerances, with room, as a share of the largest value in the programme.
_CLIMB_STEP_SIZES = 0.5 * 0.85 ** np.arange(40)  # As shares of the box's width.
_SUSPECTS = 16  # How many points of a search are offered for confirmation.
_SPLIT_BATCH = 256
_MAX_PIECES = 2**20
_MAX_PIECES_BEFORE_MILP = 1000


class ReachAnswer(NamedTuple):
    """The answer of ``decide``."""

    verdict: Literal["proved", "violated", "unknown"]
    method: str  #: What settled it, or why nothing did.
    point: Array | None = None  #: The counterexample, if there is one.
    ran_out_of_time: bool = False  #: Whether more time or a smaller box might have settled it.


def is_piecewise_linear(network: Network) -> bool:
    """Return whether every activation is a ReLU or a clip, as ``milp`` needs."""
    return all(layer.kind == "relu" for layer in network.layers if isinstance(layer, Curve))


def unsaturated(network: Network, low: Array, high: Array) -> bounds.Range:
    """Shrink a box to one that gives the same outputs, since nothing changes beyond the clip of a normaliser.

    That can make an infinite box finite.
    """
    match network.layers:
        case [Scale(centre, factor), Clip(clip_low, clip_high), *_] if (factor > 0).all():
            lowest = centre + clip_low / factor
            highest = centre + clip_high / factor
            return np.clip(low, lowest, highest), np.clip(high, lowest, highest)
    return low, high


def climb(network: Network, low: Array, high: Array, rng: np.random.Generator, starts: int = 256) -> Array:
    """Raise the least output by signed gradient steps from random starts. Return the points reached, the best first."""
    points = rng.uniform(low, high, (starts, len(low)))
    best_points = points.copy()
    best_values = np.full(starts, -np.inf)
    for step_size in _CLIMB_STEP_SIZES:
        outputs, pullback = network.pullback(points)
        least = outputs.min(axis=1)
        is_better = least > best_values
        best_points[is_better] = points[is_better]
        best_values[is_better] = least[is_better]
        gradient = pullback((outputs == least[:, None]).astype(np.float64))
        points = np.clip(points + step_size * (high - low) * np.sign(gradient), low, high)
    return best_points[np.argsort(-best_values)]


class _Encoding:
    """The constraints and binary variables that express a piecewise linear network in cvxpy."""

    def __init__(self, cvxpy: Any) -> None:
        self._cp = cvxpy
        self.constraints: list[Any] = []
        self.binaries = 0

    def layer(self, layer: Layer, z: Any, low: Array, high: Array) -> Any:
        """Return an expression for the layer's outputs, given its inputs z and bounds on them."""
        if isinstance(layer, Affine):
            return layer.weight @ z + layer.bias
        if isinstance(layer, Scale):
            return self._cp.multiply(layer.factor, z - layer.centre)
        if isinstance(layer, Clip):
            # A clip is z + relu(floor - z) - relu(z - ceiling). Ends beyond the bounds are drawn in, to be finite.
            floor = max(layer.low, min(low.min(), layer.high))
            ceiling = min(layer.high, max(high.max(), layer.low))
            below = self._relu(floor - z, floor - high, floor - low)
            above = self._relu(z - ceiling, low - ceiling, high - ceiling)
            return z + below - above
        return layer.leak * z + (1 - layer.leak) * self._relu(z, low, high)

    def _relu(self, z: Any, low: Array, high: Array) -> Any:
        """Return an expression for max(z, 0), with a binary variable for each neuron whose sign is open."""
        cp = self._cp
        always_active = cp.multiply(low >= 0, z)
        unstable = np.flatnonzero((low < 0) & (high > 0))
        if not len(unstable):
            return always_active
        self.binaries += len(unstable)
        y = cp.Variable(len(unstable), nonneg=True)
        is_active = cp.Variable(len(unstable), boolean=True)
        self.constraints += [
            y >= z[unstable],
            y <= z[unstable] - cp.multiply(low[unstable], 1 - is_active),
            y <= cp.multiply(high[unstable], is_active),
        ]
        return always_active + np.eye(len(low))[:, unstable] @ y


def milp(network: Network, low: Array, high: Array, seconds: float) -> tuple[float, Array | None]:
    """Maximise the least output of a piecewise linear network exactly, within ``seconds``.

    Returns:
        An upper bound on that maximum, and the best point that was found, if any. The bound is infinite if the
        programme is too large or was not solved in time.
    """
    import cvxpy

    cp: Any = cvxpy

    ranges = [(lower[0], upper[0]) for lower, upper in bounds.crown_ranges(network, low[None], high[None])]
    position = cp.Variable(len(low), bounds=[0, 1])  # The input, as a share of the way across the box.
    least_output = cp.Variable()
    encoding = _Encoding(cp)
    values = low + cp.multiply(high - low, position)
    for layer, input_range in zip(network.layers, ranges[:-1], strict=True):
        values = encoding.layer(layer, values, *input_range)
    if encoding.binaries > MAX_BINARIES or seconds <= 0:
        return np.inf, None

    problem = cp.Problem(cp.Maximize(least_output), [*encoding.constraints, least_output <= values])
    try:
        with warnings.catch_warnings(action="ignore"):  # cvxpy warns of a solution that was cut short.
            problem.solve(
                cp.HIGHS, time_limit=seconds, mip_rel_gap=0.0, mip_abs_gap=1e-9, mip_feasibility_tolerance=1e-9
            )
    except cp.SolverError:
        return np.inf, None
    point = None if position.value is None else low + (high - low) * np.clip(position.value, 0, 1)
    if problem.status != cp.OPTIMAL:
        return np.inf, point
    largest_value = max(1.0, *(np.abs(output_range).max() for output_range in ranges[1:]))
    return float(problem.value) + _SOLVER_SLACK * largest_value, point


def _branch_and_bound(network: Network, low: Array, high: Array, deadline: float, limit: int) -> tuple[bool, Array]:
    """Halve the box until CROWN clears every piece, or up to ``limit`` pieces.

    Returns:
        Whether all were cleared, and otherwise the centres of the last open pieces, the most suspect first.
    """
    pending_lows = low[None]
    pending_highs = high[None]
    pieces = 0
    while len(pending_lows):
        # The newest pieces go first, which keeps the stack short.
        lows = pending_lows[::-1][:_SPLIT_BATCH]
        highs = pending_highs[::-1][:_SPLIT_BATCH]
        pending_lows = pending_lows[:-_SPLIT_BATCH]
        pending_highs = pending_highs[:-_SPLIT_BATCH]

        _, upper = bounds.crown(network, lows, highs)
        is_cleared = (upper + bounds.rounding(network, lows, highs) < 0).any(axis=1)
        lows = lows[~is_cleared]
        highs = highs[~is_cleared]
        centres = (lows + highs) / 2
        outputs, pullback = network.pullback(centres)
        least = outputs.min(axis=1)
        pieces += 2 * len(lows)
        if len(lows) and (least.max() >= 0 or pieces > limit or time.monotonic() > deadline):
            return False, centres[np.argsort(-least)]

        # Each piece is cut across the input whose width matters most.
        sensitivity = np.abs(pullback(np.ones_like(outputs))) + _first_layer_sensitivity(network, len(low))
        is_cut = np.eye(len(low), dtype=np.bool_)[(sensitivity * (highs - lows)).argmax(axis=1)]
        pending_lows = np.concatenate([pending_lows, lows, np.where(is_cut, centres, lows)])
        pending_highs = np.concatenate([pending_highs, np.where(is_cut, centres, highs), highs])
    return True, pending_lows


def _first_layer_sensitivity(network: Network, inputs: int) -> Array:
    """Return how much each input moves the first hidden layer, which counts also where the gradient is 0."""
    factor = np.ones(inputs)
    for layer in network.layers:
        if isinstance(layer, Affine):
            return np.abs(factor) * np.linalg.norm(layer.weight, axis=0)
        if isinstance(layer, Scale):
            factor = factor * layer.factor
    return np.abs(factor)


def decide(
    network: Network,
    low: Array,
    high: Array,
    confirm: Callable[[Array], Array | None],
    rng: np.random.Generator,
    seconds: float,
) -> ReachAnswer:
    """Prove that some output is below 0 at every point of the box, or find a point where none is.

    The cheap methods go first. A proof allows for rounding, and a counterexample counts only once it is confirmed.

    Args:
        network: The network, with outputs that are all 0 or more at a violation.
        low: The box's lower corner, which must be finite.
        high: Its upper corner.
        confirm: It is given rows of suspect points, and returns one that really is a counterexample, if any is.
        rng: The source of the search's starts.
        seconds: The time after which the answer is unknown.
    """
    deadline = time.monotonic() + seconds
    counterexample = confirm(climb(network, low, high, rng)[:_SUSPECTS])
    if counterexample is not None:
        return ReachAnswer("violated", "gradient search", counterexample)

    rounding = bounds.rounding(network, low[None], high[None])[0]
    for name, method in bounds.METHODS.items():
        _, upper = method(network, low[None], high[None])
        if (upper[0] + rounding < 0).any():
            return ReachAnswer("proved", name)

    can_use_milp = is_piecewise_linear(network)
    limit = _MAX_PIECES_BEFORE_MILP if can_use_milp else _MAX_PIECES
    proved, suspects = _branch_and_bound(network, low, high, deadline, limit)
    if can_use_milp and not proved and confirm(suspects[:_SUSPECTS]) is None:
        highest, point = milp(network, low, high, 0.75 * (deadline - time.monotonic()))
        if highest + rounding.max() < 0:
            return ReachAnswer("proved", "milp")
        counterexample = None if point is None else confirm(point[None])
        if counterexample is not None:
            return ReachAnswer("violated", "milp", counterexample)
        if np.isfinite(highest):
            return ReachAnswer("unknown", "the worst case is within rounding error of the edge")
        proved, suspects = _branch_and_bound(network, low, high, deadline, _MAX_PIECES)

    if proved:
        return ReachAnswer("proved", "crown with splitting")
    counterexample = confirm(suspects[:_SUSPECTS])
    if counterexample is not None:
        return ReachAnswer("violated", "splitting", counterexample)
    return ReachAnswer("unknown", f"no bound was tight enough within {seconds:g} seconds", ran_out_of_time=True)
