"""From a function written with NumPy to formulas, and from formulas to machine code."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy
from numba import njit
from numpy.typing import NDArray

_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(sympy, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "log", "sqrt")},
    **{f"arc{name}": getattr(sympy, f"a{name}") for name in ("sin", "cos", "tan", "tan2")},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "negative": operator.neg,
    "positive": operator.pos,
    "conjugate": operator.pos,
    "square": lambda x: x**2,
    "hypot": lambda x, y: sympy.sqrt(x**2 + y**2),
    "absolute": sympy.Abs,
    "sign": sympy.sign,
    "minimum": sympy.Min,
    "maximum": sympy.Max,
}


class _Term(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for a number, and keeps the formula of what is done to it."""

    def __init__(self, formula: Any) -> None:
        self.formula = formula

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        if ufunc.__name__.startswith(("less", "greater", "equal", "not_equal", "clip")):
            raise TypeError("it compares a variable, as `if` and clip do: use np.minimum and np.maximum on each value")
        if ufunc.__name__ not in _FUNCTIONS:
            raise TypeError(f"it uses {ufunc.__name__}, and may use only {', '.join(sorted(_FUNCTIONS))}")
        apply = np.frompyfunc(functools.partial(_apply, ufunc.__name__), len(inputs), 1)
        result = apply(*(np.array(one, object) for one in inputs))
        if out is not None and isinstance(out[0], np.ndarray):
            out[0][...] = result
            return out[0]
        return result

    def __getattr__(self, name: str) -> Any:  # How NumPy applies a function to an array of objects.
        if name not in _FUNCTIONS:
            raise AttributeError(name)
        return functools.partial(_apply, name, self)

    def __float__(self) -> float:
        raise TypeError("it needs a plain number: use NumPy's functions and not math's, and build arrays from lists")

    def __bool__(self) -> bool:
        raise TypeError("it branches on a variable")


def _apply(name: str, *inputs: Any) -> _Term:
    return _Term(_FUNCTIONS[name](*map(_formula, inputs)))


def _formula(value: Any) -> Any:
    if isinstance(value, _Term):
        return value.formula
    if not math.isfinite(value := float(value)):
        raise ValueError(f"it holds {value}")
    return sympy.Integer(int(value)) if value.is_integer() and abs(value) < 2**31 else sympy.Float(value, 20)


def variables(name: str, count: int) -> list[Any]:
    return [sympy.Symbol(f"{name}[{at}]", real=True) for at in range(count)]


def trace(function: Callable[..., Any], *arguments: Sequence[Any]) -> NDArray[Any]:
    """The formulas of what ``function`` gives for arrays of these."""
    result = function(*(np.array([_Term(one) for one in argument], object) for argument in arguments))
    return np.array(np.frompyfunc(_formula, 1, 1)(np.array(result, object)), object)


def compiled(formulas: Sequence[Any]) -> Any:
    """A function ``(x, u, out)`` that fills ``out`` with formulas in the ``variables`` named x and u."""
    shared, results = sympy.cse([sympy.sympify(one) for one in formulas])
    code = functools.partial(sympy.pycode, full_prec=True)
    lines = [f"{name} = {code(one)}" for name, one in shared]
    lines += [f"out[{at}] = {code(one)}" for at, one in enumerate(results)]
    scope: dict[str, Any] = {"math": math}
    exec("def function(x, u, out):\n    " + "\n    ".join(lines), scope)  # Only what sympy printed of the formulas.
    return njit(scope["function"], error_model="numpy")
