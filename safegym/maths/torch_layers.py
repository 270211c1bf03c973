"""From a torch module to the layers that bounds can be put on."""

import math
import operator
import pickle
import random
from collections import deque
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
    nn.ReLU6: lambda one: [Clip(0.0, 6.0)],
    nn.BatchNorm1d: _batch_norm,
    **{kind: lambda one: [] for kind in (nn.Identity, nn.Dropout)},
}
_CURVES: dict[Any, str] = {
    target: name
    for name in ("relu", "tanh", "sigmoid", "silu", "gelu", "elu")
    for target in (name, getattr(torch, name, name), getattr(functional, name))
}
_NEGATE = Scale(np.zeros(1), -np.ones(1))
_ARITHMETIC: dict[Any, Callable[[Array], Scale]] = {
    operator.mul: lambda by: Scale(np.zeros(1), by),
    operator.add: lambda by: Scale(-by, np.ones(1)),
    operator.sub: lambda by: Scale(by, np.ones(1)),
    operator.truediv: lambda by: Scale(np.zeros(1), 1 / by),
}


def layers_of(module: nn.Module, shape: tuple[int, ...], chooses: bool = False) -> list[Layer]:
    """If its forward pass is one chain of steps that are all known. Otherwise it raises ``Unsupported``.

    If it ``chooses`` its greatest output, a last softmax or argmax changes nothing, and is left out.
    """
    if any(map(is_hooked, module.modules())):
        raise Unsupported("a module with hooks has no bounds")
    before = _memory(module)
    try:
        with evaluating(module):
            traced = fx.symbolic_trace(nn.Sequential(module))
    except Exception as error:
        raise Unsupported(f"its forward pass cannot be traced: {type(error).__name__}") from error
    if _memory(module) != before:
        raise Unsupported("its forward pass changes the module, as a memory or a random draw does")
    first, *nodes, last = (node for node in traced.graph.nodes if not _is_aside(node))
    for earlier, node in zip([first, *nodes], [*nodes, last], strict=True):
        if [one for one in node.all_input_nodes if not _is_aside(one)] != [earlier]:
            raise Unsupported("its forward pass branches, and only a chain of layers has bounds")
    ending = list[Layer]()
    while chooses and nodes and _keeps_the_choice(nodes[-1], traced):
        # It rounds as numbers near 1 do, and so may tie two scores.
        nodes, ending = nodes[:-1], [Scale(-np.ones(1), np.ones(1)), Scale(np.ones(1), np.ones(1))]
    layers, flat, width = list[Layer](), len(shape) == 1, math.prod(shape)
    for node in nodes:
        inner = traced.get_submodule(node.target) if node.op == "call_module" else None
        if _flattens(node, inner, width):
            flat = True
            continue
        own = _MODULES.get(type(inner), lambda _: None)(inner) if inner is not None else _of_call(node, traced)
        if own is None or (own and not flat):
            name = type(inner).__name__ if inner is not None else getattr(node.target, "__name__", node.target)
            raise Unsupported(f"its forward pass uses {name} in a way that has no bounds")
        layers, width = layers + _widened(own, width), getattr(inner, "out_features", width)
    if not any(isinstance(layer, Affine) for layer in layers):
        raise Unsupported("it has no linear layer")
    return layers + _widened(ending, width)


def _widened(layers: list[Layer], width: int) -> list[Layer]:
    """With a constant for each feature."""
    if any(len(own) not in (1, width) for one in layers if isinstance(one, Scale) for own in vars(one).values()):
        raise Unsupported("a constant in its forward pass changes the number of features")
    return [
        Scale(one.centre + np.zeros(width), one.factor * np.ones(width)) if isinstance(one, Scale) else one
        for one in layers
    ]


def _memory(module: nn.Module) -> list[Any]:
    """What a forward pass could change, beside the weights."""

    def state(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return id(value), value._version
        if isinstance(value, torch.Generator):
            return value.get_state().tolist()
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            return pickle.dumps(value)
        return len(value) if isinstance(value, list | deque) else value if isinstance(value, int | float) else id(value)

    return [[state(value) for value in (*vars(one).values(), *one.buffers(recurse=False))] for one in module.modules()]


def _is_aside(node: fx.Node) -> bool:
    """A constant, or a tensor's shape."""
    if node.target is operator.getitem:
        return isinstance(whole := node.args[0], fx.Node) and whole.op != "get_attr" and _is_aside(whole)
    return node.op == "get_attr" or node.target == "size" or (node.target is getattr and node.args[1] == "shape")


def _flattens(node: fx.Node, inner: nn.Module | None, width: int) -> bool:
    if inner is not None:
        return type(inner) is nn.Flatten and (inner.start_dim, inner.end_dim) == (1, -1)
    rest = (*node.args[1:], *node.kwargs.values())
    if node.target in ("flatten", torch.flatten):
        return rest == (1,) and "end_dim" not in node.kwargs
    is_pair = node.target in ("view", "reshape") and len(rest) == 2
    return is_pair and (rest == (-1, width) or (_is_batch_size(rest[0]) and rest[1] in (-1, width)))


def _is_batch_size(value: Any) -> bool:
    return isinstance(value, fx.Node) and _is_aside(value) and value.args[1:] == (0,)


def _keeps_the_choice(node: fx.Node, traced: fx.GraphModule) -> bool:
    if node.op == "call_module":
        inner = traced.get_submodule(str(node.target))
        return type(inner) in (nn.Softmax, nn.LogSoftmax) and inner.dim in (1, -1)
    axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    names = "softmax", "log_softmax", "argmax"
    known = [*names, *(getattr(torch, name) for name in names), functional.softmax, functional.log_softmax]
    return node.target in known and axis in (1, -1) and node.kwargs.get("dtype") is None


def _of_call(node: fx.Node, traced: fx.GraphModule) -> list[Layer] | None:
    plain = {"inplace": node.kwargs.get("inplace"), "alpha": 1.0}
    if node.target in _CURVES and len(node.args) == 1 and node.kwargs.items() <= plain.items():
        return [Curve(_CURVES[node.target])]
    if node.target in ("float", "double"):
        return []
    if node.target is operator.neg:
        return [_NEGATE]
    if node.target in ("clamp", "clip", torch.clamp, torch.clip):
        ends: dict[str, Any] = (
            {"min": -math.inf, "max": math.inf}
            | dict(zip(("min", "max"), node.args[1:], strict=False))
            | dict(node.kwargs)
        )
        low, high, *more = ends.values()
        known = not more and isinstance(low, int | float) and isinstance(high, int | float) and low <= high
        return [Clip(float(low), float(high))] if known else None
    if node.target not in _ARITHMETIC:
        return None
    left, right = (
        operator.attrgetter(str(one.target))(traced) if isinstance(one, fx.Node) and one.op == "get_attr" else one
        for one in node.args
    )
    swapped = isinstance(right, fx.Node) and node.target is not operator.truediv
    left, right = (right, left) if swapped else (left, right)
    if isinstance(right, fx.Node) or not isinstance(left, fx.Node) or _is_aside(left) or numbers(right).ndim > 1:
        return None
    return [
        _ARITHMETIC[node.target](np.atleast_1d(numbers(right))),
        *[_NEGATE] * (swapped and node.target is operator.sub),
    ]
