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


class Square(nn.Module):
    """An activation that can be computed under encryption."""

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
    """Sums depend on how they are split over threads, so repeatable results need a fixed number."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def mlp(sizes: Sequence[int], activation: Activation) -> nn.Sequential:
    """A network with weights still to be set. Building it leaves torch's global random state alone."""
    layers: list[nn.Module] = []
    with torch.random.fork_rng(devices=[]):
        for inputs, outputs in itertools.pairwise(sizes):
            layers += [nn.Linear(inputs, outputs), _ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


def initialise(network: nn.Sequential, last_gain: float, generator: torch.Generator) -> None:
    layers = [layer for layer in network if isinstance(layer, nn.Linear)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else 1.0, generator)
        # An observation that never changes is standardised to 0, where a ReLU with no bias would be dead.
        nn.init.constant_(layer.bias, 0.0 if layer is layers[-1] else 0.1)


class Ensemble(nn.Module):
    """Networks of one shape, run in one product. Outputs, and inputs that differ by member, have that axis first."""

    def __init__(self, members: int, sizes: Sequence[int], activation: Activation, generator: torch.Generator) -> None:
        super().__init__()
        networks = [mlp(sizes, activation) for _ in range(members)]
        for network in networks:
            initialise(network, 0.1, generator)
        layers: Any = [[network[at] for network in networks] for at in range(0, len(networks[0]), 2)]
        self.layers = nn.ParameterList()  # Each layer's weights, and then its biases.
        for own in layers:
            self.layers.append(nn.Parameter(torch.stack([one.weight.T for one in own])))
            self.layers.append(nn.Parameter(torch.stack([one.bias[None] for one in own])))
        self.activation = _ACTIVATIONS[activation]()

    def forward(self, inputs: Tensor, kept: Tensor | None = None) -> Tensor:
        """``kept`` multiplies the last hidden layer."""
        layers = list(self.layers)
        values = inputs.expand(len(layers[0]), -1, -1)
        for at in range(0, len(layers), 2):
            values = self.activation(values) if at else values
            values = values * kept if kept is not None and at == len(layers) - 2 else values
            values = torch.baddbmm(layers[at + 1], values, layers[at])
        return values

    def member(self, at: int) -> Network:
        numbers = [one[at].detach().double().numpy() for one in self.layers]
        curve = Curve(type(self.activation).__name__.lower())
        pairs = zip(numbers[::2], numbers[1::2], strict=True)
        return Network([layer for weight, bias in pairs for layer in (Affine(weight.T, bias[0]), curve)][:-1])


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
    """ReLU networks with two hidden layers. With ``groups``, each learns from its own resample of those.

    Inputs should be standardised. ``dropout`` acts on the last hidden layer.
    """
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    pools = [np.arange(len(inputs))] * members
    if groups is not None:
        _, labels = np.unique(groups, return_inverse=True)
        draws = (rng.integers(labels.max() + 1, size=labels.max() + 1) for _ in pools)
        pools = [np.repeat(pools[0], np.bincount(draw, minlength=len(draw))[labels]) for draw in draws]
    x, y = (torch.from_numpy(np.asarray(one, np.float32)) for one in (inputs, targets))
    with torch_threads(1), torch.enable_grad():
        ensemble = Ensemble(members, [x.shape[1], 64, 64, outputs], "relu", generator)
        optimiser = FlatAdam([ensemble])
        for update in range(updates):
            rows = torch.from_numpy(np.stack([rng.choice(pool, 256) for pool in pools]))
            kept = (torch.rand(members, 256, 64, generator=generator) >= dropout) / (1 - dropout) if dropout else None
            loss(ensemble(x[rows], kept), y[rows]).backward()
            optimiser.step(5e-3 * (1 - update / updates), 10.0)
    return [ensemble.member(at) for at in range(members)]
