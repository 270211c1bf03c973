"""Bounds on a network's outputs over boxes of inputs: intervals, zonotopes, CROWN and Lipschitz constants.

The corners ``low`` and ``high`` have shape (boxes, inputs), and a bound has shape (boxes, outputs). The bounds hold in
real arithmetic: ``rounding`` says what floats can add.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from safegym.maths.layers import CURVES, Affine, Array, Clip, Curve, Layer, Network, Scale

Range = tuple[Array, Array]  #: A lower and an upper bound.
_Method = Callable[[Network, Array, Array], Range]
_GRID = np.linspace(0, 1, 17)
_MAX_COEFFICIENTS = 2**21  # Boxes are bounded in chunks, to limit the memory.


class Lines(NamedTuple):
    """A linear relaxation: the lines ``slope * z + offset`` that lie below and above an activation."""

    low_slope: Array
    low_offset: Array
    high_slope: Array
    high_offset: Array


def interval(layer: Layer, low: Array, high: Array) -> Range:
    """Return the exact range of each output of one layer over the boxes."""
    if isinstance(layer, Affine):
        centre = layer((low + high) / 2)
        radius = (high - low) / 2 @ np.abs(layer.weight).T
        return centre - radius, centre + radius
    at_low = layer(low)
    at_high = layer(high)
    least = np.minimum(at_low, at_high)
    if isinstance(layer, Curve):
        minimiser = CURVES[layer.kind].minimiser
        if np.isfinite(minimiser):
            least = np.minimum(least, layer(np.clip(minimiser, low, high)))
    return least, np.maximum(at_low, at_high)


def _offsets(layer: Clip | Curve, low: Array, high: Array, slope: Array) -> Range:
    """Return the least and the greatest of ``layer(z) - slope * z``, which lie at an end, a kink or a turning point."""
    slack: Array | float = 0.0
    points: list[Array | float]
    if isinstance(layer, Clip):
        points = [layer.low, layer.high]
    elif layer.kind == "relu":
        points = [0.0]
    elif layer.kind == "tanh":
        turning_point = np.arccosh(1 / np.sqrt(np.clip(slope, 1e-300, 1)))
        points = [turning_point, -turning_point]
    else:  # There is no closed form. Between grid points h apart, f strays from a chord by at most max|f''| h^2 / 8.
        points = [low + fraction * (high - low) for fraction in _GRID[1:-1]]
        spacing = (high - low) * _GRID[1]
        slack = CURVES[layer.kind].curvature * spacing**2 / 8
    candidates = [low, high, *(np.clip(point, low, high) for point in points)]
    gaps = [layer(z) - slope * z for z in candidates]
    return np.min(gaps, axis=0) - slack, np.max(gaps, axis=0) + slack


def relax(layer: Clip | Curve, low: Array, high: Array, parallel: bool) -> Lines:
    """Return lines that enclose an activation between ``low`` and ``high``, with the slope of its chord.

    Unless they must be ``parallel``, a ReLU's lower line is whichever of its own two pieces covers more of the range.
    """
    chord = (layer(high) - layer(low)) / np.maximum(high - low, 1e-300)
    chord = np.clip(chord, -1, 2)  # Over a box a few floats wide it is noise, and any slope is sound.
    low_offset, high_offset = _offsets(layer, low, high, chord)
    if isinstance(layer, Curve) and layer.kind == "relu" and not parallel:
        return Lines(np.where(high > -low, 1.0, layer.leak), np.zeros_like(low), chord, high_offset)
    return Lines(chord, low_offset, chord, high_offset)


def ibp(network: Network, low: Array, high: Array) -> Range:
    """Bound the outputs by interval bound propagation, which is the fastest method and the loosest."""
    for layer in network.layers:
        low, high = interval(layer, low, high)
    return low, high


def _chunked(method: _Method) -> _Method:
    """Make a method work through many boxes a few at a time."""

    @functools.wraps(method)
    def bound(network: Network, low: Array, high: Array) -> Range:
        widths = [low.shape[1], *(len(layer.bias) for layer in network.layers if isinstance(layer, Affine))]
        size = max(_MAX_COEFFICIENTS // (max(widths) * sum(widths)), 1)
        lowers = []
        uppers = []
        for start in range(0, len(low), size):
            lower, upper = method(network, low[start : start + size], high[start : start + size])
            lowers.append(lower)
            uppers.append(upper)
        return np.concatenate(lowers), np.concatenate(uppers)

    return bound


def _diagonal_matrices(rows: Array) -> Array:
    return rows[:, :, None] * np.eye(rows.shape[1])


def _intersection(first: Range, second: Range) -> Range:
    low = np.maximum(first[0], second[0])
    high = np.minimum(first[1], second[1])
    return np.minimum(low, high), np.maximum(low, high)  # Rounding can cross them.


@_chunked
def zonotope(network: Network, low: Array, high: Array) -> Range:
    """Bound the outputs by passing the set ``centre + sum_k e_k generator_k``, with all |e_k| <= 1, through the layers.

    An activation adds a generator for each neuron on whose range it is not linear.
    """
    centre = (low + high) / 2
    generators = _diagonal_matrices((high - low) / 2)  # Its shape is (boxes, generators, neurons).
    for layer in network.layers:
        if isinstance(layer, Affine):
            centre = layer(centre)
            generators = generators @ layer.weight.T
        elif isinstance(layer, Scale):
            centre = layer(centre)
            generators = generators * layer.factor
        else:
            slope, low_offset, _, high_offset = relax(layer, low, high, parallel=True)
            centre = slope * centre + (low_offset + high_offset) / 2
            is_nonlinear = (high_offset > low_offset).any(axis=0)
            added = _diagonal_matrices((high_offset - low_offset) / 2)[:, is_nonlinear]
            generators = np.concatenate([generators * slope[:, None], added], axis=1)
        radius = np.abs(generators).sum(axis=1)
        low, high = _intersection(interval(layer, low, high), (centre - radius, centre + radius))
    return low, high


def crown_ranges(network: Network, low: Array, high: Array) -> list[Range]:
    """Return the boxes, and then CROWN's range after each layer."""
    ranges = [(low, high)]
    relaxed: list[Affine | Scale | Lines] = []
    inputs_are_mixed = False  # Up to and with the first affine layer, intervals are exact.
    for index, layer in enumerate(network.layers):
        if isinstance(layer, Affine | Scale):
            relaxed.append(layer)
        else:
            relaxed.append(relax(layer, *ranges[-1], parallel=False))
        output_range = interval(layer, *ranges[-1])
        is_last = index == len(network.layers) - 1
        if inputs_are_mixed and (isinstance(layer, Affine) or is_last):
            width = output_range[0].shape[1]
            both_signs = np.concatenate([-np.eye(width), np.eye(width)])[None]
            upper = _back_substitute(relaxed, both_signs, low, high)
            output_range = _intersection(output_range, (-upper[:, :width], upper[:, width:]))
        ranges.append(output_range)
        if isinstance(layer, Affine):
            inputs_are_mixed = True
    return ranges


def _back_substitute(relaxed: list[Affine | Scale | Lines], weights: Array, low: Array, high: Array) -> Array:
    """Bound ``weights @ output`` from above, by carrying a linear bound back through the layers to the input.

    ``weights`` has shape (1, bounds, outputs), and the result has shape (boxes, bounds).
    """
    offset = np.zeros((len(low), weights.shape[1]))
    for layer in reversed(relaxed):
        if isinstance(layer, Affine):
            offset += weights @ layer.bias
            weights = weights @ layer.weight
        elif isinstance(layer, Scale):
            weights = weights * layer.factor
            offset -= weights @ layer.centre
        else:  # A positive weight takes the upper line, and a negative one the lower.
            positive = np.maximum(weights, 0)
            negative = np.minimum(weights, 0)
            offset += (positive @ layer.high_offset[..., None] + negative @ layer.low_offset[..., None])[..., 0]
            weights = positive * layer.high_slope[:, None] + negative * layer.low_slope[:, None]
    twice_greatest = weights @ (low + high)[..., None] + np.abs(weights) @ (high - low)[..., None]
    return offset + twice_greatest[..., 0] / 2


@_chunked
def crown(network: Network, low: Array, high: Array) -> Range:
    """Bound the outputs by CROWN, with linear bounds on every neuron. It is never looser than intervals."""
    return crown_ranges(network, low, high)[-1]


METHODS = {"ibp": ibp, "zonotope": zonotope, "crown": crown}


def lipschitz(network: Network) -> float:
    """Bound the Lipschitz constant in the L2 norm, by the product of the spectral norms and the steepest slopes."""
    bound = 1.0
    pending_scale = np.ones(1)  # A scale is merged into the next matrix, past any clip.
    for layer in network.layers:
        if isinstance(layer, Scale):
            pending_scale = pending_scale * layer.factor
        elif isinstance(layer, Affine):
            bound *= np.linalg.norm(layer.weight * pending_scale, 2)
            pending_scale = np.ones(1)
        elif isinstance(layer, Curve):
            bound *= CURVES[layer.kind].steepest
    return float(bound * np.abs(pending_scale).max())


def rounding(network: Network, low: Array, high: Array) -> Array:
    """Bound how far floats of the network's precision can take each output from its real value.

    The bound holds in any order of summing. Each layer passes on the error so far, and adds its own.
    """
    epsilon = network.precision
    error = epsilon * np.maximum(-low, high)
    for layer in network.layers:
        input_size = np.maximum(-low, high) + error
        low, high = interval(layer, low, high)
        if isinstance(layer, Affine):
            sum_error = epsilon * (layer.weight.shape[1] + 2) / 2  # It is relative to the sum of the terms' sizes.
            error = (error + sum_error * input_size) @ np.abs(layer.weight).T + sum_error * np.abs(layer.bias)
        elif isinstance(layer, Scale):
            error = np.abs(layer.factor) * (error + 2 * epsilon * (input_size + np.abs(layer.centre)))
        elif isinstance(layer, Curve):
            error = CURVES[layer.kind].steepest * error + 8 * epsilon * (1 + np.maximum(-low, high))
    return error
