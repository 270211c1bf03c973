"""From a torch module to the layers that bounds can be put on."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.nn import functional

from safegym.maths.layers import Affine, Array, Clip, Curve, Layer, Scale


class Unsupported(Exception):
    """Its message says what stands in the way."""


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training


def numbers(value: Any) -> Array:
    return np.array(value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else value, np.float64)


def _batch_norm(module: Any) -> list[Layer]:
    if module.running_mean is None:
        raise Unsupported("a BatchNorm1d without running statistics has no bounds")
    layers: list[Layer] = [Scale(numbers(module.running_mean), 1 / np.sqrt(numbers(module.running_var) + module.eps))]
    if module.affine:
        layers += [Scale(np.zeros(1), numbers(module.weight)), Scale(-numbers(module.bias), np.ones(1))]
    return layers


_MODULES: dict[type, Callable[[Any], list[Layer] | None]] = {
    nn.Linear: lambda one: [
        Affine(numbers(one.weight), np.zeros(one.out_features) if one.bias is None else numbers(one.bias))
    ],
    nn.ReLU: lambda one: [Curve("relu")],
    nn.LeakyReLU: lambda one: [Curve("relu", one.negative_slope)] if 0 <= one.negative_slope <= 1 else None,
    nn.Tanh: lambda one: [Curve("tanh")],
    nn.Sigmoid: lambda one: [Curve("sigmoid")],
    nn.SiLU: lambda one: [Curve("silu")],
    nn.ELU: lambda one: [Curve("elu")] if one.alpha == 1 else None,
    nn.GELU: lambda one: [Curve("gelu")] if one.approximate == "none" else None,
    nn.Hardtanh: lambda one: [Clip(one.min_val, one.max_val)],
    nn.BatchNorm1d: _batch_norm,
    **{kind: lambda one: [] for kind in (nn.Identity, nn.Dropout, nn.Flatten)},
}
_CURVES: dict[Any, str] = {
    target: name
    for name in ("relu", "tanh", "sigmoid", "silu", "gelu", "elu")
    for target in (name, getattr(torch, name, name), getattr(functional, name))
}
_ARITHMETIC: dict[Any, Callable[[Array], Scale]] = {
    operator.mul: lambda by: Scale(np.zeros(1), by),
    operator.add: lambda by: Scale(-by, np.ones(1)),
    operator.sub: lambda by: Scale(by, np.ones(1)),
    operator.truediv: lambda by: Scale(np.zeros(1), 1 / by),
}


def layers_of(module: nn.Module, shape: tuple[int, ...]) -> list[Layer]:
    """If its forward pass is one chain of steps that are all known. Otherwise it raises ``Unsupported``."""
    if any(map(is_hooked, module.modules())):
        raise Unsupported("a module with hooks has no bounds")
    try:
        with evaluating(module):
            traced = fx.symbolic_trace(nn.Sequential(module))
    except Exception as error:
        raise Unsupported(f"its forward pass cannot be traced: {type(error).__name__}") from error
    first, *nodes, last = (node for node in traced.graph.nodes if node.op != "get_attr")
    layers, flat = list[Layer](), len(shape) == 1
    for before, node in zip([first, *nodes], [*nodes, last], strict=True):
        if [one for one in node.all_input_nodes if one.op != "get_attr"] != [before]:
            raise Unsupported("its forward pass branches, and only a chain of layers has bounds")
        if node is not last:
            inner = traced.get_submodule(node.target) if node.op == "call_module" else None
            flat = flat or (isinstance(inner, nn.Flatten) and (inner.start_dim, inner.end_dim) == (1, -1))
            own = _MODULES.get(type(inner), lambda _: None)(inner) if inner is not None else _of_call(node, traced)
            if own is None or not flat:
                name = type(inner).__name__ if inner is not None else getattr(node.target, "__name__", node.target)
                raise Unsupported(f"the layer {name} has no bounds")
            layers += own
    if not any(isinstance(layer, Affine) for layer in layers):
        raise Unsupported("it has no linear layer")
    return layers


def _of_call(node: fx.Node, traced: fx.GraphModule) -> list[Layer] | None:
    plain = {"inplace": node.kwargs.get("inplace"), "alpha": 1.0}
    if node.target in _CURVES and len(node.args) == 1 and node.kwargs.items() <= plain.items():
        return [Curve(_CURVES[node.target])]
    if node.target not in _ARITHMETIC:
        return None
    left, right = (
        operator.attrgetter(str(one.target))(traced) if isinstance(one, fx.Node) and one.op == "get_attr" else one
        for one in node.args
    )
    if isinstance(right, fx.Node) and node.target in (operator.mul, operator.add):
        left, right = right, left
    if isinstance(right, fx.Node) or not isinstance(left, fx.Node) or numbers(right).ndim > 1:
        return None
    return [_ARITHMETIC[node.target](np.atleast_1d(numbers(right)))]
