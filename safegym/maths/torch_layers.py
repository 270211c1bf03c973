"""Reading a torch module into the layers that bounds can be put on.

The forward pass is traced with ``torch.fx``. A step is accepted only in forms that are known to equal those layers,
since a proof about any other function would be worthless.
"""

import itertools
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
    """A module cannot be read into layers. The message says what stands in the way."""


def is_hooked(module: nn.Module) -> bool:
    """Return whether a hook, or a ``forward`` set on the instance, may change what the module's class computes."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode for a block, and then give each of its parts its own mode back."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training


def numbers(value: Any) -> Array:
    """Copy a tensor, or anything that NumPy reads, into a float64 array."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    return np.array(value, np.float64)


def _times(factor: Array) -> Scale:
    return Scale(np.zeros(1), factor)


def _minus(offset: Array) -> Scale:
    return Scale(offset, np.ones(1))


def _linear(module: nn.Linear) -> list[Layer]:
    bias = np.zeros(module.out_features) if module.bias is None else numbers(module.bias)
    return [Affine(numbers(module.weight), bias)]


def _batch_norm(module: Any) -> list[Layer]:
    if module.running_mean is None:
        raise Unsupported("a BatchNorm1d without running statistics has no bounds")
    layers: list[Layer] = [Scale(numbers(module.running_mean), 1 / np.sqrt(numbers(module.running_var) + module.eps))]
    if module.affine:
        layers += [_times(numbers(module.weight)), _minus(-numbers(module.bias))]
    return layers


#: For each exact type of module, a function that gives its layers, or ``None`` if its settings are not supported.
_MODULES: dict[type, Callable[[Any], list[Layer] | None]] = {
    nn.Linear: _linear,
    nn.BatchNorm1d: _batch_norm,
    nn.ReLU: lambda module: [Curve("relu")],
    nn.LeakyReLU: lambda module: [Curve("relu", module.negative_slope)] if 0 <= module.negative_slope <= 1 else None,
    nn.Tanh: lambda module: [Curve("tanh")],
    nn.Sigmoid: lambda module: [Curve("sigmoid")],
    nn.SiLU: lambda module: [Curve("silu")],
    nn.ELU: lambda module: [Curve("elu")] if module.alpha == 1 else None,
    nn.GELU: lambda module: [Curve("gelu")] if module.approximate == "none" else None,
    nn.Hardtanh: lambda module: [Clip(module.min_val, module.max_val)],
    nn.ReLU6: lambda module: [Clip(0.0, 6.0)],
    nn.Identity: lambda module: [],
    nn.Dropout: lambda module: [],
}
# In a traced graph, the target of a call is a function, or the name of a tensor's method.
_ACTIVATION_TARGETS = {
    "relu": ("relu", torch.relu, functional.relu),
    "tanh": ("tanh", torch.tanh, functional.tanh),
    "sigmoid": ("sigmoid", torch.sigmoid, functional.sigmoid),
    "silu": ("silu", functional.silu),
    "gelu": ("gelu", functional.gelu),
    "elu": ("elu", functional.elu),
}
_CHOICE_TARGETS = (
    *("softmax", torch.softmax, functional.softmax),
    *("log_softmax", torch.log_softmax, functional.log_softmax),
    *("argmax", torch.argmax),
)
#: For each operator, the layer that applies it with a constant on its right.
_ARITHMETIC: dict[Any, Callable[[Array], Scale]] = {
    operator.mul: _times,
    operator.add: lambda constant: _minus(-constant),
    operator.sub: _minus,
    operator.truediv: lambda constant: _times(1 / constant),
}
_NEGATE = _times(-np.ones(1))


def layers_of(module: nn.Module, shape: tuple[int, ...], chooses: bool = False) -> list[Layer]:
    """Return the layers that compute what a module does in evaluation mode, on flattened inputs.

    Args:
        module: Its forward pass must be one chain of known steps.
        shape: The shape of one input, without the batch.
        chooses: Whether only the index of the greatest output matters. A last softmax or argmax is then left out.

    Raises:
        Unsupported: If the module cannot be read.
    """
    traced = _trace(module)
    steps = _chain_of_steps(traced)
    ending: list[Layer] = []
    while chooses and steps and _keeps_the_choice(steps[-1], traced):
        steps.pop()
        # A softmax rounds as numbers near 1 do, and so may tie two scores. Adding and removing 1 allows for that.
        ending = [_minus(-np.ones(1)), _minus(np.ones(1))]

    layers: list[Layer] = []
    is_flat = len(shape) == 1
    width = math.prod(shape)
    for node in steps:
        submodule = traced.get_submodule(str(node.target)) if node.op == "call_module" else None
        if _flattens(node, submodule, width):
            is_flat = True
            continue
        step_layers = _layers_of_call(node, traced) if submodule is None else _layers_of_submodule(submodule)
        if step_layers is None or (step_layers and not is_flat):
            raise Unsupported(f"its forward pass uses {_step_name(node, submodule)} in a way that has no bounds")
        layers += _widened(step_layers, width)
        if isinstance(submodule, nn.Linear):
            width = submodule.out_features
    if not any(isinstance(layer, Affine) for layer in layers):
        raise Unsupported("it has no linear layer")
    return layers + _widened(ending, width)


def _trace(module: nn.Module) -> fx.GraphModule:
    """Trace the forward pass, and refuse one that does more than its graph would show."""
    if any(is_hooked(part) for part in module.modules()):
        raise Unsupported("a module with hooks has no bounds")
    state_before = _mutable_state(module)
    try:
        with evaluating(module):
            traced = fx.symbolic_trace(nn.Sequential(module))
    except Exception as error:
        raise Unsupported(f"its forward pass cannot be traced: {type(error).__name__}") from error
    if _mutable_state(module) != state_before:
        raise Unsupported("its forward pass changes the module, as a memory or a random draw does")
    return traced


def _chain_of_steps(traced: fx.GraphModule) -> list[fx.Node]:
    """Return the nodes between the input and the output, each of which must take the one before it alone."""
    nodes = [node for node in traced.graph.nodes if not _is_constant_or_shape(node)]
    for previous, node in itertools.pairwise(nodes):
        inputs = [source for source in node.all_input_nodes if not _is_constant_or_shape(source)]
        if inputs != [previous]:
            raise Unsupported("its forward pass branches, and only a chain of layers has bounds")
    return nodes[1:-1]


def _step_name(node: fx.Node, submodule: nn.Module | None) -> str:
    if submodule is not None:
        return type(submodule).__name__
    return node.target if isinstance(node.target, str) else node.target.__name__


def _widened(layers: list[Layer], width: int) -> list[Layer]:
    """Return the layers with each scale's constants repeated for every feature."""
    widened: list[Layer] = []
    for layer in layers:
        if not isinstance(layer, Scale):
            widened.append(layer)
            continue
        if len(layer.centre) not in (1, width) or len(layer.factor) not in (1, width):
            raise Unsupported("a constant in its forward pass changes the number of features")
        widened.append(Scale(layer.centre + np.zeros(width), layer.factor * np.ones(width)))
    return widened


def _mutable_state(module: nn.Module) -> list[list[Any]]:
    """Return a fingerprint of each attribute and buffer that a forward pass could change."""
    state = []
    for part in module.modules():
        values = [*vars(part).values(), *part.buffers(recurse=False)]
        state.append([_fingerprint(value) for value in values])
    return state


def _fingerprint(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return id(value), value._version
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return pickle.dumps(value)
    if isinstance(value, list | deque):
        return len(value)
    if isinstance(value, int | float):
        return value
    return id(value)


def _is_constant_or_shape(node: fx.Node) -> bool:
    """Return whether a node is a stored constant, a tensor's shape or a part of a shape."""
    if node.target is operator.getitem:
        container = node.args[0]
        return isinstance(container, fx.Node) and container.op != "get_attr" and _is_constant_or_shape(container)
    is_shape = node.target == "size" or (node.target is getattr and node.args[1] == "shape")
    return node.op == "get_attr" or is_shape


def _flattens(node: fx.Node, submodule: nn.Module | None, width: int) -> bool:
    """Return whether a step reshapes its input to (batch, width)."""
    if submodule is not None:
        return type(submodule) is nn.Flatten and (submodule.start_dim, submodule.end_dim) == (1, -1)
    arguments = (*node.args[1:], *node.kwargs.values())
    if node.target in ("flatten", torch.flatten):
        return arguments == (1,) and "end_dim" not in node.kwargs
    if node.target not in ("view", "reshape") or len(arguments) != 2:
        return False
    rows, columns = arguments
    return arguments == (-1, width) or (_is_batch_size(rows) and columns in (-1, width))


def _is_batch_size(value: Any) -> bool:
    """Return whether an argument is ``x.size(0)`` or ``x.shape[0]``."""
    return isinstance(value, fx.Node) and _is_constant_or_shape(value) and value.args[1:] == (0,)


def _keeps_the_choice(node: fx.Node, traced: fx.GraphModule) -> bool:
    """Return whether a step is a softmax, its logarithm or an argmax, over the features."""
    if node.op == "call_module":
        submodule = traced.get_submodule(str(node.target))
        return type(submodule) in (nn.Softmax, nn.LogSoftmax) and submodule.dim in (1, -1)
    axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    return node.target in _CHOICE_TARGETS and axis in (1, -1) and node.kwargs.get("dtype") is None


def _layers_of_submodule(submodule: nn.Module) -> list[Layer] | None:
    read = _MODULES.get(type(submodule))
    return None if read is None else read(submodule)


def _layers_of_call(node: fx.Node, traced: fx.GraphModule) -> list[Layer] | None:
    """Return the layers of a call of a function or a method, or ``None`` if it is not supported."""
    for kind, targets in _ACTIVATION_TARGETS.items():
        if node.target in targets:
            harmless_options = {"inplace": node.kwargs.get("inplace"), "alpha": 1.0}
            is_plain = len(node.args) == 1 and node.kwargs.items() <= harmless_options.items()
            return [Curve(kind)] if is_plain else None
    if node.target in ("float", "double"):
        return []
    if node.target is operator.neg:
        return [_NEGATE]
    if node.target in ("clamp", "clip", torch.clamp, torch.clip):
        return _layers_of_clamp(node)
    if node.target in _ARITHMETIC:
        return _layers_of_arithmetic(node, traced)
    return None


def _layers_of_clamp(node: fx.Node) -> list[Layer] | None:
    """Read a clamp between plain numbers."""
    options: dict[str, Any] = dict(zip(("min", "max"), node.args[1:], strict=False))
    options.update(node.kwargs)
    low = options.pop("min", -math.inf)
    high = options.pop("max", math.inf)
    if not options and isinstance(low, int | float) and isinstance(high, int | float) and low <= high:
        return [Clip(float(low), float(high))]
    return None


def _layers_of_arithmetic(node: fx.Node, traced: fx.GraphModule) -> list[Layer] | None:
    """Read ``x op constant`` or ``constant op x``, where the constant is a number or a vector."""

    def resolved(operand: Any) -> Any:
        if isinstance(operand, fx.Node) and operand.op == "get_attr":
            return operator.attrgetter(str(operand.target))(traced)
        return operand

    left, right = map(resolved, node.args)
    is_reversed = isinstance(right, fx.Node) and node.target is not operator.truediv  # c / x is not linear.
    variable = right if is_reversed else left
    constant = left if is_reversed else right
    if isinstance(constant, fx.Node) or not isinstance(variable, fx.Node) or _is_constant_or_shape(variable):
        return None
    values = np.atleast_1d(numbers(constant))
    if values.ndim > 1:
        return None
    layers: list[Layer] = [_ARITHMETIC[node.target](values)]
    if is_reversed and node.target is operator.sub:  # c - x is -(x - c).
        layers.append(_NEGATE)
    return layers
