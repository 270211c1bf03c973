"""Random networks, as torch modules and as layers."""

import itertools

import numpy as np
import torch
from torch import nn

from safegym.maths.layers import Network
from safegym.maths.torch_layers import layers_of

ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky": lambda: nn.LeakyReLU(0.2),
    "clip": lambda: nn.Hardtanh(-0.5, 1.0),
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
}


def random_module(rng, sizes, activation="relu", gain=1.5):
    layers = []
    for inputs, outputs in itertools.pairwise(sizes):
        linear = nn.Linear(inputs, outputs, dtype=torch.float64).requires_grad_(False)
        linear.weight.copy_(torch.tensor(rng.normal(0, gain / np.sqrt(inputs), (outputs, inputs))))
        linear.bias.copy_(torch.tensor(rng.normal(0, 0.3, outputs)))
        layers += [linear, ACTIVATIONS[activation]()]
    return nn.Sequential(*layers[:-1])


def network_of(module):
    return Network(layers_of(module, (module[0].in_features,)))


def run(module, rows):
    return module(torch.tensor(rows)).detach().numpy()
