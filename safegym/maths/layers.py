"""A feed-forward network as a list of layers, with its values and gradients in numpy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtr

Array = NDArray[Any]
#: From a gradient with respect to a function's outputs, to the one with respect to its inputs.
Pullback = Callable[[Array], Array]


class Differentiable(Protocol):
    def __call__(self, rows: Array, /) -> Array: ...

    def pullback(self, rows: Array, /) -> tuple[Array, Pullback]: ...


class _Shape(NamedTuple):
    value: Callable[[Array], Array]
    slope: Callable[[Array, Array], Array]  #: From the input and the value.
    steepest: float = 1.0
    curvature: float = 0.0  #: A bound on the second derivative.
    dip: float = -math.inf  #: Where it is least, if it is not monotone.


def _bell(z: Array) -> Array:
    return np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


CURVES = {
    "relu": _Shape(lambda z: np.maximum(z, 0), lambda z, _: z > 0),
    "tanh": _Shape(np.tanh, lambda _, value: 1 - value * value),
    "sigmoid": _Shape(expit, lambda _, value: value * (1 - value), 0.25, 0.1),
    "softplus": _Shape(lambda z: np.logaddexp(z, 0), lambda z, _: expit(z), 1.0, 0.25),
    "elu": _Shape(lambda z: np.maximum(z, np.expm1(np.minimum(z, 0))), lambda _, value: np.minimum(value + 1, 1), 1, 1),
    "silu": _Shape(lambda z: z * expit(z), lambda z, y: y + expit(z) * (1 - y), 1.1, 0.5, -1.278464542761074),
    "gelu": _Shape(lambda z: z * ndtr(z), lambda z, _: ndtr(z) + z * _bell(z), 1.13, 0.8, -0.7517915246935645),
}


@dataclass(frozen=True)
class Affine:
    weight: Array  #: A row for each output.
    bias: Array

    def __call__(self, rows: Array) -> Array:
        outputs = rows @ self.weight.T
        outputs += self.bias
        return outputs

    def back(self, gradient: Array, inputs: Array, outputs: Array) -> Array:
        return gradient @ self.weight


@dataclass(frozen=True)
class Scale:
    """``(x - centre) * factor``, feature by feature."""

    centre: Array
    factor: Array

    def __call__(self, rows: Array) -> Array:
        return (rows - self.centre) * self.factor

    def back(self, gradient: Array, inputs: Array, outputs: Array) -> Array:
        return gradient * self.factor


@dataclass(frozen=True)
class Clip:
    low: float
    high: float

    def __call__(self, rows: Array) -> Array:
        return np.minimum(np.maximum(rows, self.low), self.high)

    def back(self, gradient: Array, inputs: Array, outputs: Array) -> Array:
        return gradient * (inputs == outputs)


@dataclass(frozen=True)
class Curve:
    """An activation of ``CURVES``. A ReLU may have a ``leak`` from 0 to 1."""

    kind: str
    leak: float = 0.0

    def __call__(self, rows: Array) -> Array:
        return np.maximum(rows, self.leak * rows) if self.leak else CURVES[self.kind].value(rows)

    def back(self, gradient: Array, inputs: Array, outputs: Array) -> Array:
        slope = CURVES[self.kind].slope(inputs, outputs)
        return gradient * (np.maximum(slope, self.leak) if self.leak else slope)


Layer = Affine | Scale | Clip | Curve


@dataclass(frozen=True)
class Network:
    """``precision`` is the relative rounding error of whatever really runs it."""

    layers: Sequence[Layer]
    precision: float = 2.0**-52

    def __call__(self, rows: Array) -> Array:
        for layer in self.layers:
            rows = layer(rows)
        return rows

    def pullback(self, rows: Array) -> tuple[Array, Pullback]:
        values = [rows]
        for layer in self.layers:
            values.append(layer(values[-1]))

        def back(gradient: Array) -> Array:
            for at in reversed(range(len(self.layers))):
                gradient = self.layers[at].back(gradient, values[at], values[at + 1])
            return gradient

        return values[-1], back

    def then(self, *layers: Layer) -> "Network":
        return Network([*self.layers, *layers], self.precision)

    def after(self, *layers: Layer) -> "Network":
        return Network([*layers, *self.layers], self.precision)

    def single(self) -> "Network":
        """In float32, which is twice as fast, for searches whose results are checked."""

        def cast(layer: Layer) -> Layer:
            if isinstance(layer, Affine | Scale):
                return type(layer)(*(np.asarray(one, np.float32, order="F") for one in vars(layer).values()))
            return layer

        return Network([*map(cast, self.layers)], 2.0**-23)

    @property
    def affines(self) -> list[int]:
        return [at for at, layer in enumerate(self.layers) if isinstance(layer, Affine)]

    def split(self, affine: int = -1) -> tuple["Network", "Network"]:
        """Before and from that affine layer."""
        at = self.affines[affine]
        return Network(self.layers[:at], self.precision), Network(self.layers[at:], self.precision)

    def shuffled(self, rng: np.random.Generator) -> "Network":
        """With each layer's weights in a random order: as large as they were, and knowing nothing."""
        return Network(
            [
                Affine(rng.permuted(one.weight), rng.permuted(one.bias)) if isinstance(one, Affine) else one
                for one in self.layers
            ]
        )
