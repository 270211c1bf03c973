"""A feed-forward network as a list of layers, with its values and gradients in NumPy.

Every layer is called on an array of shape (rows, features). Its ``back`` takes the gradient with respect to its
outputs, and the inputs and outputs of that call, and returns the gradient with respect to its inputs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtr

Array = NDArray[Any]
#: A vector-Jacobian product: from a gradient with respect to a function's outputs, to that with respect to its inputs.
Pullback = Callable[[Array], Array]


class Differentiable(Protocol):
    """A function of rows, whose ``pullback`` returns its outputs and their vector-Jacobian product."""

    def __call__(self, rows: Array, /) -> Array: ...

    def pullback(self, rows: Array, /) -> tuple[Array, Pullback]: ...


class _CurveFacts(NamedTuple):
    """An activation function, and what bounds need to know of it."""

    value: Callable[[Array], Array]
    slope: Callable[[Array, Array], Array]  #: The derivative, from the input z and the value y.
    steepest: float = 1.0  #: A bound on the size of the derivative.
    curvature: float = 0.0  #: A bound on the size of the second derivative. ReLU and tanh are relaxed without one.
    minimiser: float = -math.inf  #: Where it is least, if it is not monotone.


def _normal_density(z: Array) -> Array:
    return np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


CURVES = {
    "relu": _CurveFacts(value=lambda z: np.maximum(z, 0), slope=lambda z, y: z > 0),
    "tanh": _CurveFacts(value=np.tanh, slope=lambda z, y: 1 - y * y),
    "sigmoid": _CurveFacts(value=expit, slope=lambda z, y: y * (1 - y), steepest=0.25, curvature=0.1),
    "softplus": _CurveFacts(value=lambda z: np.logaddexp(z, 0), slope=lambda z, y: expit(z), curvature=0.25),
    "elu": _CurveFacts(
        value=lambda z: np.maximum(z, np.expm1(np.minimum(z, 0))),
        slope=lambda z, y: np.minimum(y + 1, 1),
        curvature=1.0,
    ),
    "silu": _CurveFacts(
        value=lambda z: z * expit(z),
        slope=lambda z, y: y + expit(z) * (1 - y),
        steepest=1.1,
        curvature=0.5,
        minimiser=-1.278464542761074,
    ),
    "gelu": _CurveFacts(
        value=lambda z: z * ndtr(z),
        slope=lambda z, y: ndtr(z) + z * _normal_density(z),
        steepest=1.13,
        curvature=0.8,
        minimiser=-0.7517915246935645,
    ),
}


@dataclass(frozen=True)
class Affine:
    """The layer ``x @ weight.T + bias``."""

    weight: Array  #: Of shape (outputs, inputs).
    bias: Array

    def __call__(self, rows: Array) -> Array:
        outputs = rows @ self.weight.T
        outputs += self.bias
        return outputs

    def back(self, gradient: Array, inputs: Array, outputs: Array) -> Array:
        return gradient @ self.weight


@dataclass(frozen=True)
class Scale:
    """The layer ``(x - centre) * factor``, feature by feature."""

    centre: Array
    factor: Array

    def __call__(self, rows: Array) -> Array:
        return (rows - self.centre) * self.factor

    def back(self, gradient: Array, inputs: Array, outputs: Array) -> Array:
        return gradient * self.factor


@dataclass(frozen=True)
class Clip:
    """The layer that holds each feature between ``low`` and ``high``."""

    low: float
    high: float

    def __call__(self, rows: Array) -> Array:
        return np.minimum(np.maximum(rows, self.low), self.high)

    def back(self, gradient: Array, inputs: Array, outputs: Array) -> Array:
        return gradient * (inputs == outputs)


@dataclass(frozen=True)
class Curve:
    """An activation, by its name in ``CURVES``. A ReLU may have a ``leak``, its slope below 0, from 0 to 1."""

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
    """A chain of layers. ``precision`` is the relative rounding error of whatever really runs it."""

    layers: Sequence[Layer]
    precision: float = 2.0**-52

    def __call__(self, rows: Array) -> Array:
        for layer in self.layers:
            rows = layer(rows)
        return rows

    def pullback(self, rows: Array) -> tuple[Array, Pullback]:
        """Return the outputs, and a function that carries a gradient with respect to them back to the rows."""
        values = [rows]
        for layer in self.layers:
            values.append(layer(values[-1]))

        def back(gradient: Array) -> Array:
            for index in reversed(range(len(self.layers))):
                gradient = self.layers[index].back(gradient, values[index], values[index + 1])
            return gradient

        return values[-1], back

    def then(self, *layers: Layer) -> "Network":
        """Return this network with more layers at its end."""
        return Network([*self.layers, *layers], self.precision)

    def after(self, *layers: Layer) -> "Network":
        """Return this network with more layers at its start."""
        return Network([*layers, *self.layers], self.precision)

    def single(self) -> "Network":
        """Return a copy in float32, which is twice as fast, for searches whose results are checked."""

        def cast(array: Array) -> Array:
            return np.asarray(array, np.float32, order="F")

        layers: list[Layer] = []
        for layer in self.layers:
            if isinstance(layer, Affine):
                layers.append(Affine(cast(layer.weight), cast(layer.bias)))
            elif isinstance(layer, Scale):
                layers.append(Scale(cast(layer.centre), cast(layer.factor)))
            else:
                layers.append(layer)
        return Network(layers, precision=2.0**-23)

    @property
    def affines(self) -> list[int]:
        """The positions of the affine layers."""
        return [index for index, layer in enumerate(self.layers) if isinstance(layer, Affine)]

    def split(self, affine: int = -1) -> tuple["Network", "Network"]:
        """Return the network before an affine layer, by default the last, and the network from that layer on."""
        index = self.affines[affine]
        return Network(self.layers[:index], self.precision), Network(self.layers[index:], self.precision)

    def shuffled(self, rng: np.random.Generator) -> "Network":
        """Return a copy with each layer's weights in a random order: as large as they were, and knowing nothing."""
        layers = list(self.layers)
        for index, layer in enumerate(layers):
            if isinstance(layer, Affine):
                layers[index] = Affine(rng.permuted(layer.weight), rng.permuted(layer.bias))
        return Network(layers)
