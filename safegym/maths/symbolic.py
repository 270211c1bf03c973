"""Tracing a function that is written with NumPy into SymPy formulas, and compiling formulas to machine code."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy
from numba import njit
from numpy.typing import NDArray

#: For each NumPy function that can be traced, what builds its formula.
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
    """A stand-in for a number, which records the formula of what is done to it."""

    def __init__(self, formula: Any) -> None:
        self.formula = formula

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        if ufunc.__name__.startswith(("less", "greater", "equal", "not_equal", "clip")):
            raise TypeError("it compares a variable, as `if` and clip do: use np.minimum and np.maximum on each value")
        if ufunc.__name__ not in _FUNCTIONS:
            raise TypeError(f"it uses {ufunc.__name__}, and may use only {', '.join(sorted(_FUNCTIONS))}")
        apply = np.frompyfunc(functools.partial(_apply, ufunc.__name__), len(inputs), 1)
        result = apply(*(np.array(operand, object) for operand in inputs))
        if out is not None and isinstance(out[0], np.ndarray):  # This serves operators such as +=.
            out[0][...] = result
            return out[0]
        return result

    def __getattr__(self, name: str) -> Any:  # On an array of objects, np.sin calls each one's method sin.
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
    """Return a term's formula, or a plain number as a constant."""
    if isinstance(value, _Term):
        return value.formula
    number = float(value)
    if not math.isfinite(number):
        raise ValueError(f"it holds {number}")
    if number.is_integer() and abs(number) < 2**31:
        return sympy.Integer(int(number))
    return sympy.Float(number, 20)  # With so many digits, it prints as the same float.


def variables(name: str, count: int) -> list[Any]:
    """Return the real symbols ``name[0]``, ``name[1]`` and so on, which print as code that indexes an array."""
    return [sympy.Symbol(f"{name}[{index}]", real=True) for index in range(count)]


def trace(function: Callable[..., Any], *arguments: Sequence[Any]) -> NDArray[Any]:
    """Call a function on vectors of symbols or formulas, and return an array of the formulas of its result."""
    term_vectors = [np.array([_Term(formula) for formula in argument], object) for argument in arguments]
    result = np.array(function(*term_vectors), object)
    to_formulas = np.frompyfunc(_formula, 1, 1)
    return np.array(to_formulas(result), object)


def compiled(formulas: Sequence[Any]) -> Any:
    """Compile formulas in the ``variables`` named x and u into a numba function ``(x, u, out)`` that fills ``out``."""
    subexpressions, results = sympy.cse([sympy.sympify(formula) for formula in formulas])
    to_code = functools.partial(sympy.pycode, full_prec=True)
    lines = [f"{name} = {to_code(formula)}" for name, formula in subexpressions]
    lines += [f"out[{index}] = {to_code(formula)}" for index, formula in enumerate(results)]
    source = "def function(x, u, out):\n    " + "\n    ".join(lines)
    scope: dict[str, Any] = {"math": math}
    exec(source, scope)  # It holds only what SymPy printed of the formulas.
    return njit(scope["function"], error_model="numpy")
