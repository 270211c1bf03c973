"""Derives, with sympy, the constraints on an action from control-affine dynamics and barriers.

These are high-order control barrier functions (Xiao and Belta, 2019). Each barrier ``h`` begins a *chain* of functions,
its *links*: ``c[0] = h`` and ``c[k+1] = dc[k]/dt + rate[k] * c[k]``, with the derivative at its least over
disturbances. The chain ends where the action appears. That last function is linear in the action, and as long as it is
at or above 0, all the links before it stay at or above 0 too.

In this module ``x`` holds the symbols of the state, and ``u`` those of the action.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import sympy

from safegym.core.dynamics import ControlAffine
from safegym.core.errors import InputError, summarise
from safegym.core.types import Array
from safegym.maths import symbolic
from safegym.shields.control.base import finite_field, read_region
from safegym.shields.control.compiling import FILL, POLICY, CompiledFunction

MAX_ORDER = 4  #: The highest relative degree: an action must appear within this many derivatives of a barrier.
MAX_STATES = 256
MAX_ACTIONS = 32
MAX_BARRIERS = 256
MARGIN = 1e-7  #: The value that a barrier is steered to, so that rounding leaves it above 0.
_SMOOTHING = 1e-3  # Where |a| must be differentiated, hypot(a, _SMOOTHING) stands for it.


@dataclass(frozen=True)
class DerivedModel:
    """A control-affine model as compiled functions. The first three are called as ``(x, u, out)``, and fill ``out``."""

    #: Gives each barrier's constraint: the coefficients of the action, and then the least that their product may be.
    constraints: CompiledFunction
    #: Gives the next state, and then how far each entry of the real one may be from it.
    step: CompiledFunction
    #: Gives the least value of each link over the states whose entries are within ``u`` of ``x``.
    links: CompiledFunction
    #: The model's backup policy.
    backup: CompiledFunction
    #: The index of the barrier to whose chain each link belongs.
    barrier_of_link: Array
    #: About how much a step raises each link, for each unit by which its barrier's constraint is tightened.
    link_sensitivities: Array
    #: The lowest and the highest state, as two rows.
    region: Array


class _BarrierChain(NamedTuple):
    links: list[Any]  #: The barrier and the functions derived from it, up to the last that the action does not enter.
    constraint: list[Any]  #: The coefficients of the action, and then the least that their product may be.


@functools.lru_cache(32)
def derive(model: ControlAffine, action_size: int, tolerance: float, rounding: float) -> DerivedModel:
    """Check a model, derive its formulas and compile them.

    Args:
        model: The user's or the environment's model.
        action_size: The number of entries in an action.
        tolerance: How far a real step may be from the model's in each entry, beyond the model's disturbance.
        rounding: A further error of each entry, as a share of its largest value in the model's region.
    """
    region = read_region(model.region)
    dt = float(finite_field(model.dt, "dt", ()))
    state_size = region.shape[1]
    if state_size > MAX_STATES or action_size > MAX_ACTIONS:
        raise InputError(f"a control-affine model may have {MAX_STATES} state variables and {MAX_ACTIONS} actions")
    rates = _read_rates(model, dt)
    disturbance = _read_disturbance(model, state_size)
    numerical_error = tolerance + rounding * np.abs(region).max(axis=0)
    total_disturbance = disturbance + numerical_error / dt

    x = symbolic.variables("x", state_size)
    u = symbolic.variables("u", action_size)
    drift = _trace(model, "drift", (state_size,), x)
    control = _trace(model, "control", (state_size, action_size), x)
    barriers = _trace(model, "barriers", None, x).ravel()
    if not 1 <= len(barriers) <= MAX_BARRIERS:
        raise InputError(f"the model's barriers must give 1 to {MAX_BARRIERS} values, not {len(barriers)}")

    constraints = []
    links = []
    barrier_of_link = []
    link_sensitivities = []
    for index, barrier in enumerate(barriers):
        chain = _derive_chain(index, barrier, x, drift, control, rates, total_disturbance)
        constraints.extend(chain.constraint)
        for position, link in enumerate(chain.links):
            derivatives_to_action = len(chain.links) - position
            links.append(link)
            barrier_of_link.append(index)
            link_sensitivities.append(dt**derivatives_to_action / float(sympy.factorial(derivatives_to_action)))

    velocity = drift + control @ u
    error_bounds = _step_error_bounds(velocity, x, dt, disturbance, numerical_error)
    next_state = _next_state(model, velocity, x, u, dt)
    link_bounds = [_lower_bound_near(link, x, second_order=bool(disturbance.any())) for link in links]
    return DerivedModel(
        constraints=_compile_formulas(constraints, "constraints"),
        step=_compile_formulas([*next_state, *error_bounds], "step"),
        links=_compile_formulas(link_bounds, "links"),
        backup=CompiledFunction(model.backup, POLICY, "backup"),
        barrier_of_link=np.array(barrier_of_link),
        link_sensitivities=np.array(link_sensitivities),
        region=region,
    )


def _read_rates(model: ControlAffine, dt: float) -> Array:
    """Return the model's rate for each order. The last one also serves all higher orders."""
    list_shapes = [(length,) for length in range(1, MAX_ORDER + 1)]
    rates = finite_field(model.rate, "rate", (), *list_shapes).ravel()
    if not (dt > 0 and (rates > 0).all() and (rates * dt <= 1).all()):
        raise InputError("the model's dt and rate must be above 0, and rate * dt at most 1, or a step can overshoot")
    return rates


def _read_disturbance(model: ControlAffine, state_size: int) -> Array:
    """Return the bound on the disturbance of each state variable."""
    disturbance = np.broadcast_to(finite_field(model.disturbance, "disturbance", (), (state_size,)), state_size)
    if (disturbance < 0).any():
        raise InputError("the model's disturbance is a bound, and cannot be negative")
    return disturbance


def _trace(model: ControlAffine, name: str, shape: tuple[int, ...] | None, *arguments: list[Any]) -> Array:
    """Call the model's function ``name`` on symbols, and return its formulas. They must have ``shape``, if given."""
    try:
        formulas = symbolic.trace(getattr(model, name), *arguments)
    except Exception as error:
        cause = summarise(error.__cause__ or error)
        raise InputError(f"cannot follow the model's {name} on {len(arguments[0])} state variables: {cause}") from error
    if shape is not None and formulas.shape != shape:
        raise InputError(f"the model's {name} must give an array of shape {shape}, not {formulas.shape}")
    return formulas


def _derive_chain(
    index: int, barrier: Any, x: list[Any], drift: Array, control: Array, rates: Array, disturbance: Array
) -> _BarrierChain:
    """Differentiate barrier number ``index`` along the dynamics until the action appears."""
    links = []
    link = barrier
    target = MARGIN  # The value of this link while the barrier rests at MARGIN.
    for order in range(MAX_ORDER):
        if link.has(sympy.Min, sympy.Max, sympy.Abs, sympy.sign):
            raise InputError(
                f"barrier {index} or the drift that moves it has a corner (abs, sign, minimum or maximum), and no "
                "derivative there: give each side as a barrier of its own, or smooth it"
            )
        links.append(link)
        rate = float(rates[min(order, len(rates) - 1)])
        gradient = _gradient(link, x)
        next_link = gradient @ drift + rate * link  # This leaves out the action and the disturbance.
        target *= rate
        action_coefficients = gradient @ control
        if any(sympy.expand(coefficient) != 0 for coefficient in action_coefficients):
            least_product = target - next_link + _absolute(gradient) @ disturbance
            return _BarrierChain(links, [*action_coefficients, least_product])
        # This link is differentiated in its turn, so its worst disturbance must have no corner.
        link = next_link - np.array([_smooth_absolute(entry) for entry in gradient]) @ disturbance
    raise InputError(f"no action moves barrier {index} within {MAX_ORDER} derivatives: see the model's control")


def _step_error_bounds(velocity: Array, x: list[Any], dt: float, disturbance: Array, numerical_error: Array) -> Array:
    """Return formulas for how far each entry of the real next state may be from the model's.

    They are the series of the error's own dynamics over one step, with each later term at least doubled.
    """
    if disturbance.any():
        absolute_jacobian = np.array([_absolute(_gradient(entry, x)) for entry in velocity])
    else:
        absolute_jacobian = np.zeros((len(x), len(x)))
    term = dt * disturbance
    error_bounds = term + numerical_error
    for order in range(1, MAX_ORDER + 1):
        term = absolute_jacobian @ term * (dt / order)
        error_bounds = error_bounds + term
    return error_bounds


def _next_state(model: ControlAffine, velocity: Array, x: list[Any], u: list[Any], dt: float) -> Array:
    """Return formulas for the state after one step, by the model's own function or the method that it names."""
    if callable(model.step):
        return _trace(model, "step", (len(x),), x, u)
    if model.step == "euler":
        return x + dt * velocity
    if model.step != "rk4":
        raise InputError(f"the model's step must be 'rk4', 'euler' or a function, not {model.step!r}")

    def velocity_at(state: Array) -> Array:
        substitutions = dict(zip(x, state, strict=True))
        return np.array([entry.xreplace(substitutions) for entry in velocity], object)

    k1 = velocity
    k2 = velocity_at(x + 0.5 * dt * k1)
    k3 = velocity_at(x + 0.5 * dt * k2)
    k4 = velocity_at(x + dt * k3)
    return x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def _lower_bound_near(link: Any, x: list[Any], *, second_order: bool) -> Any:
    """Return a formula for the least value of a link over a box around ``x``, by Taylor's series."""
    half_widths = symbolic.variables("u", len(x))  # They take the place of the action in the compiled function.
    gradient = _gradient(link, x)
    curvature_term = 0
    if second_order:
        for half_width, derivative in zip(half_widths, gradient, strict=True):
            curvature_term += half_width * (_absolute(_gradient(derivative, x)) @ half_widths)
    return link - _absolute(gradient) @ half_widths - curvature_term / 2


def _compile_formulas(formulas: list[Any], name: str) -> CompiledFunction:
    try:
        return CompiledFunction(symbolic.compiled(formulas), FILL, name)
    except (NotImplementedError, ValueError) as error:
        raise InputError(f"cannot compile the model's derivatives: {summarise(error)}") from error


def _gradient(formula: Any, x: list[Any]) -> Array:
    """Return a formula's derivative by each state variable, without the impulses at its jumps."""
    used_symbols = sympy.sympify(formula).free_symbols  # Differentiating by the others would only cost time.
    derivatives = [formula.diff(symbol) if symbol in used_symbols else sympy.S.Zero for symbol in x]
    return np.array([derivative.replace(sympy.DiracDelta, lambda *_: 0) for derivative in derivatives], object)


def _absolute(formulas: Array) -> Array:
    """Return the absolute value of each formula. Only those of numbers are simplified."""
    return np.array([sympy.Abs(formula, evaluate=formula.is_number) for formula in formulas], object)


def _smooth_absolute(formula: Any) -> Any:
    """Return a differentiable upper bound on a formula's absolute value."""
    return abs(formula) if formula.is_number else sympy.sqrt(formula**2 + _SMOOTHING**2)
