"""From control-affine dynamics and barriers to the conditions on an action (Xiao and Belta, 2019).

Each barrier ``h`` begins a chain ``c[0] = h``, ``c[k+1] = dc[k]/dt + rate[k] * c[k]``, with the derivative at its least
over disturbances. The chain ends where the action appears: that last link, at or above 0, is linear in the action, and
keeps all the links before it at or above 0 too.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from safegym.core.dynamics import ControlAffine
from safegym.core.errors import InputError, summarise
from safegym.core.types import Array
from safegym.maths import symbolic
from safegym.shields.control.base import numbers, read_region
from safegym.shields.control.compiling import FILL, POLICY, Compiled

MAX_ORDER, MAX_STATES, MAX_ACTIONS, MAX_BARRIERS = 4, 256, 32, 256
MARGIN = 1e-7  #: The value that a barrier is steered to, so that rounding leaves it above 0.
_SMOOTH = 1e-3  # Where |a| must be differentiated, hypot(a, this) stands for it.


@dataclass(frozen=True)
class Derived:
    """Functions ``(x, u, out)``, and what is known of the links that ``links`` gives."""

    faces: Compiled  #: A row for each barrier: the coefficients of ``u``, and the least that their product may be.
    step: Compiled  #: The next state, and then how far each real entry may be from it.
    links: Compiled  #: The least of each within ``u`` of ``x``.
    backup: Compiled
    owners: Array  #: Each link's barrier.
    gains: Array  #: About how much a step raises a link for each unit that the last one is raised.
    region: Array


@functools.lru_cache(32)
def derive(model: ControlAffine, actions: int, tolerance: float, rounding: float) -> Derived:
    """A real step may be off by ``tolerance``, and by the share ``rounding`` of the region's largest values."""
    region, dt = read_region(model.region), float(numbers(model.dt, "dt", ()))
    size = region.shape[1]
    if size > MAX_STATES or actions > MAX_ACTIONS:
        raise InputError(f"a control-affine model may have {MAX_STATES} state variables and {MAX_ACTIONS} actions")
    rates = numbers(model.rate, "rate", (), *((order,) for order in range(1, MAX_ORDER + 1))).ravel()
    if not (dt > 0 and (rates > 0).all() and (rates * dt <= 1).all()):
        raise InputError("the model's dt and rate must be above 0, and rate * dt at most 1, or a step can overshoot")
    bounds = np.broadcast_to(numbers(model.disturbance, "disturbance", (), (size,)), size)
    if (bounds < 0).any():
        raise InputError("the model's disturbance is a bound, and cannot be negative")
    slack = tolerance + rounding * np.abs(region).max(axis=0)
    outer, bounds = bounds, bounds + slack / dt
    x, u = symbolic.variables("x", size), symbolic.variables("u", actions)
    drift, control = _trace(model, "drift", (size,), x), _trace(model, "control", (size, actions), x)
    barriers = _trace(model, "barriers", None, x).ravel()
    if not 1 <= len(barriers) <= MAX_BARRIERS:
        raise InputError(f"the model's barriers must give 1 to {MAX_BARRIERS} values, not {len(barriers)}")
    faces, links, owners, gains = [], [], [], []
    for at, link in enumerate(barriers):
        aim = MARGIN
        for order in range(MAX_ORDER):
            if link.has(sympy.Min, sympy.Max, sympy.Abs, sympy.sign):
                raise InputError(
                    f"barrier {at} or the drift that moves it has a corner (abs, sign, minimum or maximum), and no "
                    "derivative there: give each side as a barrier of its own, or smooth it"
                )
            links.append(link)
            slope, rate = _slope(link, x), float(rates[min(order, len(rates) - 1)])
            link, aim, pushes = slope @ drift + rate * link, aim * rate, slope @ control
            if any(sympy.expand(one) != 0 for one in pushes):
                faces += [*pushes, aim - link + _sizes(slope) @ bounds]
                break
            link -= np.array([_smooth_size(one) for one in slope]) @ bounds
        else:
            raise InputError(f"no action moves barrier {at} within {MAX_ORDER} derivatives: see the model's control")
        owners += [at] * (order + 1)
        gains += [dt**depth / float(sympy.factorial(depth)) for depth in range(order + 1, 0, -1)]
    motion = drift + control @ u
    # The series of the error's own dynamics over one step, with each later term at least doubled.
    term, errors = dt * outer, dt * outer + slack
    growth = np.array([_sizes(_slope(one, x)) for one in motion]) if outer.any() else np.zeros((size, size))
    for order in range(1, MAX_ORDER + 1):
        term = growth @ term * (dt / order)
        errors = errors + term
    formulas = {
        "faces": faces,
        "step": [*_step(model, motion, x, u, dt), *errors],
        "links": [_least(link, x, curved=bool(outer.any())) for link in links],
    }
    try:
        functions = {name: Compiled(symbolic.compiled(own), FILL, name) for name, own in formulas.items()}
    except (NotImplementedError, ValueError) as error:
        raise InputError(f"cannot compile the model's derivatives: {summarise(error)}") from error
    backup = Compiled(model.backup, POLICY, "backup")
    return Derived(**functions, backup=backup, owners=np.array(owners), gains=np.array(gains), region=region)


def _trace(model: ControlAffine, name: str, shape: tuple[int, ...] | None, *arguments: list[Any]) -> Array:
    try:
        formulas = symbolic.trace(getattr(model, name), *arguments)
    except Exception as error:
        cause = summarise(error.__cause__ or error)
        raise InputError(f"cannot follow the model's {name} on {len(arguments[0])} state variables: {cause}") from error
    if shape is not None and formulas.shape != shape:
        raise InputError(f"the model's {name} must give an array of shape {shape}, not {formulas.shape}")
    return formulas


def _slope(formula: Any, x: list[Any]) -> Array:
    used = sympy.sympify(formula).free_symbols
    slope = [formula.diff(one) if one in used else sympy.S.Zero for one in x]
    return np.array([one.replace(sympy.DiracDelta, lambda *_: 0) for one in slope], object)


def _sizes(formulas: Array) -> Array:
    return np.array([sympy.Abs(one, evaluate=one.is_number) for one in formulas], object)


def _smooth_size(formula: Any) -> Any:
    return abs(formula) if formula.is_number else sympy.sqrt(formula**2 + _SMOOTH**2)


def _least(link: Any, x: list[Any], curved: bool) -> Any:
    """A bound over a box around ``x``, by Taylor's series to the first order or, if ``curved``, the second."""
    reach, slope = symbolic.variables("u", len(x)), _slope(link, x)
    bend = sum(far * (_sizes(_slope(one, x)) @ reach) for far, one in zip(reach, slope, strict=True)) if curved else 0
    return link - _sizes(slope) @ reach - bend / 2


def _step(model: ControlAffine, motion: Array, x: list[Any], u: list[Any], dt: float) -> Array:
    if callable(model.step):
        return _trace(model, "step", (len(x),), x, u)
    if model.step == "euler":
        return x + dt * motion
    if model.step != "rk4":
        raise InputError(f"the model's step must be 'rk4', 'euler' or a function, not {model.step!r}")
    slopes = [motion]
    for share in 0.5, 0.5, 1.0:
        moved = dict(zip(x, x + share * dt * slopes[-1], strict=True))
        slopes.append(np.array([one.xreplace(moved) for one in motion], object))
    return x + dt / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
