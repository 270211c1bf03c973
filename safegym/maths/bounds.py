"""Bounds on a network's outputs over boxes of inputs: intervals, zonotopes, CROWN and Lipschitz constants.

Boxes have a row each. The bounds hold in real arithmetic: ``rounding`` says what floats can add.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from safegym.maths.layers import CURVES, Affine, Array, Clip, Curve, Layer, Network, Scale

Range = tuple[Array, Array]
_GRID = np.linspace(0, 1, 17)
_MOST_NUMBERS = 2**21  # In the coefficients of one chunk of boxes.


class Lines(NamedTuple):
    """``slope * z + offset``, below and above an activation."""

    low_slope: Array
    low_offset: Array
    high_slope: Array
    high_offset: Array


def interval(layer: Layer, low: Array, high: Array) -> Range:
    if isinstance(layer, Affine):
        centre, reach = layer((low + high) / 2), (high - low) / 2 @ np.abs(layer.weight).T
        return centre - reach, centre + reach
    ends = layer(low), layer(high)
    least = np.minimum(*ends)
    if isinstance(layer, Curve) and np.isfinite(dip := CURVES[layer.kind].dip):
        least = np.minimum(least, layer(np.clip(dip, low, high)))
    return least, np.maximum(*ends)


def _offsets(layer: Clip | Curve, low: Array, high: Array, slope: Array) -> Range:
    """The least and the greatest of ``layer(z) - slope * z``, which lie at an end, a kink or a turning point."""
    slack: Array | float = 0.0
    points: list[Array | float]
    if isinstance(layer, Clip):
        points = [layer.low, layer.high]
    elif layer.kind == "relu":
        points = [0.0]
    elif layer.kind == "tanh":
        turn = np.arccosh(1 / np.sqrt(np.clip(slope, 1e-300, 1)))
        points = [turn, -turn]
    else:  # No closed form: between the points of a grid it strays from a chord by no more than this.
        points = [low + at * (high - low) for at in _GRID[1:-1]]
        slack = CURVES[layer.kind].curvature * ((high - low) * _GRID[1]) ** 2 / 8
    gaps = [layer(z) - slope * z for z in (low, high, *(np.clip(point, low, high) for point in points))]
    return np.min(gaps, axis=0) - slack, np.max(gaps, axis=0) + slack


def relax(layer: Clip | Curve, low: Array, high: Array, parallel: bool) -> Lines:
    chord = (layer(high) - layer(low)) / np.maximum(high - low, 1e-300)
    chord = np.clip(chord, -1, 2)  # Over a box a few floats wide it is noise, and any slope is sound.
    below, above = _offsets(layer, low, high, chord)
    if parallel or not (isinstance(layer, Curve) and layer.kind == "relu"):
        return Lines(chord, below, chord, above)
    return Lines(np.where(high > -low, 1.0, layer.leak), np.zeros_like(low), chord, above)


def ibp(network: Network, low: Array, high: Array) -> Range:
    for layer in network.layers:
        low, high = interval(layer, low, high)
    return low, high


def _chunked(method: Callable[[Network, Array, Array], Range]) -> Callable[[Network, Array, Array], Range]:
    def bound(network: Network, low: Array, high: Array) -> Range:
        widths = [low.shape[1], *(len(one.bias) for one in network.layers if isinstance(one, Affine))]
        size = max(_MOST_NUMBERS // (max(widths) * sum(widths)), 1)
        parts = [method(network, low[at : at + size], high[at : at + size]) for at in range(0, len(low), size)]
        return np.concatenate([one[0] for one in parts]), np.concatenate([one[1] for one in parts])

    return bound


def _diagonal(rows: Array) -> Array:
    return rows[:, :, None] * np.eye(rows.shape[1])


@_chunked
def zonotope(network: Network, low: Array, high: Array) -> Range:
    """A centre plus any mix, with weights within ±1, of generators. Each activation adds one for each neuron."""
    centre, generators = (low + high) / 2, _diagonal((high - low) / 2)
    for layer in network.layers:
        if isinstance(layer, Affine):
            centre, generators = layer(centre), generators @ layer.weight.T
        elif isinstance(layer, Scale):
            centre, generators = layer(centre), generators * layer.factor
        else:
            slope, below, _, above = relax(layer, low, high, parallel=True)
            centre, loose = slope * centre + (below + above) / 2, (above > below).any(axis=0)
            generators = np.concatenate([generators * slope[:, None], _diagonal((above - below) / 2)[:, loose]], axis=1)
        low, high = interval(layer, low, high)
        reach = np.abs(generators).sum(axis=1)
        low, high = _tighter((low, high), (centre - reach, centre + reach))
    return low, high


def _tighter(one: Range, other: Range) -> Range:
    low, high = np.maximum(one[0], other[0]), np.minimum(one[1], other[1])
    return np.minimum(low, high), np.maximum(low, high)  # Rounding can cross them.


def crown_ranges(network: Network, low: Array, high: Array) -> list[Range]:
    """The box, and then the range after each layer."""
    ranges, relaxed = [(low, high)], list[Affine | Scale | Lines]()
    for at, layer in enumerate(network.layers):
        relaxed.append(layer if isinstance(layer, Affine | Scale) else relax(layer, *ranges[-1], parallel=False))
        own = interval(layer, *ranges[-1])
        mixed = any(isinstance(one, Affine) for one in network.layers[:at])
        if mixed and (isinstance(layer, Affine) or at == len(network.layers) - 1):
            width = own[0].shape[1]
            upper = _substitute(relaxed, np.concatenate([-np.eye(width), np.eye(width)])[None], low, high)
            own = _tighter(own, (-upper[:, :width], upper[:, width:]))
        ranges.append(own)
    return ranges


def _substitute(relaxed: list[Affine | Scale | Lines], weights: Array, low: Array, high: Array) -> Array:
    """An upper bound on ``weights @ output``, from a linear one carried back to the input."""
    offset = np.zeros((len(low), weights.shape[1]))
    for layer in reversed(relaxed):
        if isinstance(layer, Affine):
            offset += weights @ layer.bias
            weights = weights @ layer.weight
        elif isinstance(layer, Scale):
            weights = weights * layer.factor
            offset -= weights @ layer.centre
        else:
            rising, falling = np.maximum(weights, 0), np.minimum(weights, 0)
            offset += (rising @ layer.high_offset[..., None] + falling @ layer.low_offset[..., None])[..., 0]
            weights = rising * layer.high_slope[:, None] + falling * layer.low_slope[:, None]
    return offset + (weights @ (low + high)[..., None] + np.abs(weights) @ (high - low)[..., None])[..., 0] / 2


@_chunked
def crown(network: Network, low: Array, high: Array) -> Range:
    """Linear bounds on every neuron, never looser than intervals."""
    return crown_ranges(network, low, high)[-1]


METHODS = {"ibp": ibp, "zonotope": zonotope, "crown": crown}


def lipschitz(network: Network) -> float:
    """A bound in the L2 norm: the product of the layers' exact spectral norms and steepest slopes."""
    bound, pending = 1.0, np.ones(1)
    for layer in network.layers:  # A scale is merged into the next matrix, past any clip.
        if isinstance(layer, Scale):
            pending = pending * layer.factor
        elif isinstance(layer, Affine):
            bound, pending = bound * np.linalg.norm(layer.weight * pending, 2), np.ones(1)
        elif isinstance(layer, Curve):
            bound *= CURVES[layer.kind].steepest
    return float(bound * np.abs(pending).max())


def rounding(network: Network, low: Array, high: Array) -> Array:
    """How far floats of the network's precision can take each output from its real value, in any order of summing."""
    unit = network.precision
    error = unit * np.maximum(-low, high)
    for layer in network.layers:
        size = np.maximum(-low, high) + error
        low, high = interval(layer, low, high)
        if isinstance(layer, Affine):
            growth = unit * (layer.weight.shape[1] + 2) / 2
            error = (error + growth * size) @ np.abs(layer.weight).T + growth * np.abs(layer.bias)
        elif isinstance(layer, Scale):
            error = np.abs(layer.factor) * (error + 2 * unit * (size + np.abs(layer.centre)))
        elif isinstance(layer, Curve):
            error = CURVES[layer.kind].steepest * error + 8 * unit * (1 + np.maximum(-low, high))
    return error
