"""Small torch networks: building them, and fitting an ensemble."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from safegym.maths.adam import FlatAdam
from safegym.maths.layers import Affine, Array, Curve, Network

Activation = Literal["relu", "silu", "tanh", "square"]
FIT_WIDTH = 64  #: The width of the hidden layers of the networks that ``fit`` trains.
_FIT_BATCH_SIZE = 256
_FIT_LEARNING_RATE = 5e-3
_FIT_MAX_GRADIENT_NORM = 10.0


class Square(nn.Module):
    """The activation ``x^2``, which can be computed under encryption."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.square()


_ACTIVATIONS: dict[str, Any] = {
    "relu": lambda: nn.ReLU(inplace=True),
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "square": Square,
}


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Run a block with so many threads.

    Sums depend on how they are split over threads, so repeatable results need a fixed number.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def mlp(sizes: Sequence[int], activation: Activation) -> nn.Sequential:
    """Build a multilayer perceptron with these widths, from the input's to the output's. Its last layer is linear.

    Its weights are still to be set, and building it leaves torch's global random state alone.
    """
    layers: list[nn.Module] = []
    with torch.random.fork_rng(devices=[]):
        for inputs, outputs in itertools.pairwise(sizes):
            layers += [nn.Linear(inputs, outputs), _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


def initialise(network: nn.Sequential, last_gain: float, generator: torch.Generator) -> None:
    """Give a network orthogonal weights, with a gain of 1 in the hidden layers and ``last_gain`` in the last."""
    layers = [layer for layer in network if isinstance(layer, nn.Linear)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else 1.0, generator)
        # An observation that never changes is standardised to 0, where a ReLU with no bias would be dead.
        nn.init.constant_(layer.bias, 0.0 if layer is layers[-1] else 0.1)


class Ensemble(nn.Module):
    """Several multilayer perceptrons of one shape, which are run together in batched matrix products.

    Args:
        members: The number of networks.
        sizes: The widths, from the input's to the output's.
        activation: The activation between layers.
        generator: The source of the first weights.
    """

    def __init__(self, members: int, sizes: Sequence[int], activation: Activation, generator: torch.Generator) -> None:
        super().__init__()
        linear_layers = []
        for _ in range(members):
            network = mlp(sizes, activation)
            initialise(network, 0.1, generator)
            linear_layers.append([layer for layer in network if isinstance(layer, nn.Linear)])
        # For each depth this holds the weights, (members, inputs, outputs), and then the biases, (members, 1, outputs).
        self.layers = nn.ParameterList()
        for at_depth in zip(*linear_layers, strict=True):
            self.layers.append(nn.Parameter(torch.stack([layer.weight.T for layer in at_depth])))
            self.layers.append(nn.Parameter(torch.stack([layer.bias[None] for layer in at_depth])))
        self.activation = _ACTIVATIONS[activation]()

    def _weights_and_biases(self) -> list[tuple[Tensor, Tensor]]:
        parameters = list(self.layers)
        return list(zip(parameters[::2], parameters[1::2], strict=True))

    def forward(self, inputs: Tensor, dropout_mask: Tensor | None = None) -> Tensor:
        """Return outputs of shape (members, rows, outputs).

        Args:
            inputs: Rows for all members, (rows, features), or for each, (members, rows, features).
            dropout_mask: It multiplies the last hidden layer.
        """
        *hidden_layers, (last_weight, last_bias) = self._weights_and_biases()
        values = inputs.expand(len(last_weight), -1, -1)
        for weight, bias in hidden_layers:
            values = self.activation(torch.baddbmm(bias, values, weight))
        if dropout_mask is not None:
            values = values * dropout_mask
        return torch.baddbmm(last_bias, values, last_weight)

    def member(self, index: int) -> Network:
        """Return one member as a NumPy network in float64."""
        curve = Curve(type(self.activation).__name__.lower())
        layers: list[Affine | Curve] = []
        for weights, biases in self._weights_and_biases():
            weight = weights[index].detach().double().numpy()
            bias = biases[index].detach().double().numpy()
            layers += [Affine(weight.T, bias[0]), curve]
        return Network(layers[:-1])


def _bootstrap_rows(groups: Array, rng: np.random.Generator) -> Array:
    """Resample whole groups with replacement, and return the indices of their rows."""
    distinct, labels = np.unique(groups, return_inverse=True)
    drawn = rng.integers(len(distinct), size=len(distinct))
    times_drawn = np.bincount(drawn, minlength=len(distinct))
    return np.repeat(np.arange(len(groups)), times_drawn[labels])


def fit(
    inputs: Array,
    targets: Array,
    loss: Callable[[Tensor, Tensor], Tensor],
    outputs: int,
    *,
    seed: int,
    members: int = 1,
    updates: int = 600,
    groups: Array | None = None,
    dropout: float = 0.0,
) -> list[Network]:
    """Train ReLU networks with two hidden layers, by Adam with a learning rate that falls linearly to 0.

    Args:
        inputs: Standardised features, of shape (rows, features).
        targets: What to predict for each row.
        loss: A function from predictions and targets, both with the axes (members, batch) first, to one number.
        outputs: The width of the last layer.
        seed: The seed of the weights, the batches and the dropout.
        members: The number of networks.
        updates: The number of gradient steps.
        groups: A label for each row. With these, each member learns from its own bootstrap sample of the groups.
        dropout: The rate of dropout in the last hidden layer.
    """
    rng = np.random.default_rng(seed)
    generator = torch.Generator().manual_seed(seed)
    if groups is None:
        rows_by_member = [np.arange(len(inputs))] * members
    else:
        rows_by_member = [_bootstrap_rows(groups, rng) for _ in range(members)]
    x = torch.from_numpy(np.asarray(inputs, np.float32))
    y = torch.from_numpy(np.asarray(targets, np.float32))

    with torch_threads(1), torch.enable_grad():
        ensemble = Ensemble(members, [x.shape[1], FIT_WIDTH, FIT_WIDTH, outputs], "relu", generator)
        optimiser = FlatAdam([ensemble])
        for update in range(updates):
            batch = torch.from_numpy(np.stack([rng.choice(rows, _FIT_BATCH_SIZE) for rows in rows_by_member]))
            dropout_mask = None
            if dropout:
                is_kept = torch.rand(members, _FIT_BATCH_SIZE, FIT_WIDTH, generator=generator) >= dropout
                dropout_mask = is_kept / (1 - dropout)
            loss(ensemble(x[batch], dropout_mask), y[batch]).backward()
            optimiser.step(_FIT_LEARNING_RATE * (1 - update / updates), _FIT_MAX_GRADIENT_NORM)
    return [ensemble.member(index) for index in range(members)]
