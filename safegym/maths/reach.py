"""Can a network's outputs all reach 0 or more, somewhere in a box? By search, bounds, splitting and MILP."""

import time
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from safegym.maths import bounds
from safegym.maths.layers import Affine, Array, Clip, Curve, Network, Scale

MAX_BINARIES = 400
_SOLVER_SLACK = 1e-6  # The solver's tolerances, with room, as a share of the largest value in the programme.


class Answer(NamedTuple):
    verdict: Literal["proved", "violated", "unknown"]
    method: str  #: What settled it, or why nothing did.
    point: Array | None = None
    ran_out_of_time: bool = False  #: Whether more time or a smaller box might have settled it.


def is_piecewise_linear(network: Network) -> bool:
    return all(layer.kind == "relu" for layer in network.layers if isinstance(layer, Curve))


def unsaturated(network: Network, low: Array, high: Array) -> bounds.Range:
    """A box that gives the same outputs: beyond the clip of a normaliser nothing changes, so it may be finite."""
    match network.layers:
        case [Scale(centre, factor), Clip(least, most), *_] if (factor > 0).all():
            edges = centre + least / factor, centre + most / factor
            return np.clip(low, *edges), np.clip(high, *edges)
    return low, high


def climb(network: Network, low: Array, high: Array, rng: np.random.Generator, starts: int = 256) -> Array:
    """Points at which the least output is high, the best first."""
    points = rng.uniform(low, high, (starts, len(low)))
    best, scores = points.copy(), np.full(starts, -np.inf)
    for step in 0.5 * 0.85 ** np.arange(40):
        outputs, back = network.pullback(points)
        better = (least := outputs.min(axis=1)) > scores
        best[better], scores[better] = points[better], least[better]
        points = np.clip(points + step * (high - low) * np.sign(back((outputs == least[:, None]) * 1.0)), low, high)
    return best[np.argsort(-scores)]


def milp(network: Network, low: Array, high: Array, seconds: float) -> tuple[float, Array | None]:
    """A bound on the highest that the least output gets, and where it was found. Infinite if the time ran out.

    Each ReLU that bounds leave open gets a binary variable. A clip is two ReLUs.
    """
    import cvxpy

    cp: Any = cvxpy

    ranges = [(one[0][0], one[1][0]) for one in bounds.crown_ranges(network, low[None], high[None])]
    unit, least = cp.Variable(len(low), bounds=[0, 1]), cp.Variable()
    values: Any = low + cp.multiply(high - low, unit)
    constraints, binaries = list[Any](), 0

    def rectified(z: Any, below: Array, above: Array) -> Any:
        nonlocal binaries
        stable, open_ = cp.multiply(below >= 0, z), np.flatnonzero((below < 0) & (above > 0))
        if not len(open_):
            return stable
        binaries += len(open_)
        y, on = cp.Variable(len(open_), nonneg=True), cp.Variable(len(open_), boolean=True)
        constraints.extend(
            [y >= z[open_], y <= z[open_] - cp.multiply(below[open_], 1 - on), y <= cp.multiply(above[open_], on)]
        )
        return stable + np.eye(len(below))[:, open_] @ y

    for layer, (below, above) in zip(network.layers, ranges, strict=False):
        if isinstance(layer, Affine):
            values = layer.weight @ values + layer.bias
        elif isinstance(layer, Scale):
            values = cp.multiply(layer.factor, values - layer.centre)
        elif isinstance(layer, Clip):
            floor, top = max(layer.low, min(below.min(), layer.high)), min(layer.high, max(above.max(), layer.low))
            under = rectified(floor - values, floor - above, floor - below)
            values = values + under - rectified(values - top, below - top, above - top)
        else:
            values = layer.leak * values + (1 - layer.leak) * rectified(values, below, above)
    if binaries > MAX_BINARIES or seconds <= 0:
        return np.inf, None
    problem = cp.Problem(cp.Maximize(least), [*constraints, least <= values])
    exact = {"mip_rel_gap": 0.0, "mip_abs_gap": 1e-9, "mip_feasibility_tolerance": 1e-9}
    try:
        with warnings.catch_warnings(action="ignore"):  # Of a solution that was cut short.
            problem.solve(cp.HIGHS, time_limit=seconds, **exact)
    except cp.SolverError:
        return np.inf, None
    point = None if unit.value is None else low + (high - low) * np.clip(unit.value, 0, 1)
    size = max(1.0, *(np.abs(one).max() for one in ranges[1:]))
    return (float(problem.value) + _SOLVER_SLACK * size if problem.status == cp.OPTIMAL else np.inf), point


def _split(network: Network, low: Array, high: Array, deadline: float, most: int) -> tuple[bool, Array]:
    """Halve the box until CROWN clears every piece. If it does not, the most suspect centres."""
    lows, highs, made = low[None], high[None], 0
    while len(lows):
        (low, lows), (high, highs) = np.split(lows[::-1], [256]), np.split(highs[::-1], [256])
        lows, highs = lows[::-1], highs[::-1]
        open_ = ~(bounds.crown(network, low, high)[1] + bounds.rounding(network, low, high) < 0).any(axis=1)
        low, high = low[open_], high[open_]
        outputs, back = network.pullback(centres := (low + high) / 2)
        least, made = outputs.min(axis=1), made + 2 * len(low)
        if len(low) and (least.max() >= 0 or made > most or time.monotonic() > deadline):
            return False, centres[np.argsort(-least)]
        weights = np.abs(back(np.ones_like(outputs))) + _influence(network, low.shape[1])
        cut = np.eye(low.shape[1], dtype=np.bool_)[(weights * (high - low)).argmax(axis=1)]
        lows = np.concatenate([lows, low, np.where(cut, centres, low)])
        highs = np.concatenate([highs, np.where(cut, centres, high), high])
    return True, lows


def _influence(network: Network, width: int) -> Array:
    """How much each input moves the first hidden layer."""
    factor = np.ones(width)
    for layer in network.layers:
        if isinstance(layer, Affine):
            return np.abs(factor) * np.linalg.norm(layer.weight, axis=0)
        factor = factor * layer.factor if isinstance(layer, Scale) else factor
    return np.abs(factor)


def decide(
    network: Network,
    low: Array,
    high: Array,
    confirm: Callable[[Array], Array | None],
    rng: np.random.Generator,
    seconds: float,
) -> Answer:
    """``confirm`` is given suspect points, and returns one that really is a counterexample, if any is."""
    deadline = time.monotonic() + seconds
    if (point := confirm(climb(network, low, high, rng)[:16])) is not None:
        return Answer("violated", "gradient search", point)
    slack = bounds.rounding(network, low[None], high[None])[0]
    for name, method in bounds.METHODS.items():
        if (method(network, low[None], high[None])[1][0] + slack < 0).any():
            return Answer("proved", name)
    linear = is_piecewise_linear(network)
    proved, suspects = _split(network, low, high, deadline, 1000 if linear else 2**20)
    if linear and not proved and (point := confirm(suspects[:16])) is None:
        highest, found = milp(network, low, high, 0.75 * (deadline - time.monotonic()))
        if highest + slack.max() < 0:
            return Answer("proved", "milp")
        if found is not None and (point := confirm(found[None])) is not None:
            return Answer("violated", "milp", point)
        if np.isfinite(highest):
            return Answer("unknown", "the worst case is within rounding error of the edge")
        proved, suspects = _split(network, low, high, deadline, 2**20)
    if proved:
        return Answer("proved", "crown with splitting")
    if (point := confirm(suspects[:16])) is not None:
        return Answer("violated", "splitting", point)
    return Answer("unknown", f"no bound was tight enough within {seconds:g} seconds", ran_out_of_time=True)
