"""Learning a quadratic Lyapunov function, and a linear controller that it certifies, from sampled steps."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from safegym.maths.layers import Array

#: The factors by which the root of V must shrink in a step of the linear model, in the order that they are tried.
#: What each falls short of 1 is the room that is left for what is not linear.
_CONTRACTIONS = 1 - (1 - 0.99) * np.array([1, 0.1, 0.01])
_SAMPLES = 200_000
_SHRINK = 0.9
_MAX_SHRINKS = 40

_StepFunction = Callable[[Array, Array], Array]


class Certificate(NamedTuple):
    """``V(x) = x @ shape @ x`` stays at or below 1 under the action ``gain @ x``, with state and action within ±1."""

    shape: Array  #: Of shape (states, states).
    gain: Array  #: Of shape (actions, states).


def learn(step: _StepFunction, states: int, actions: int) -> Certificate | None:
    """Find an ellipsoid around the origin that a linear controller keeps the state in.

    It starts from the largest one that is invariant for a fitted linear model. That is shrunk until no sampled state
    inside it, half of them on its edge, leaves it under ``step`` itself.

    Args:
        step: A function from rows of states and of actions to the next states. It must be at rest at 0.
        states: The size of a state.
        actions: The size of an action.

    Returns:
        The certificate, or ``None`` if none was found.
    """
    rng = np.random.default_rng(0)
    a, b = _linearise(step, states, actions, rng)
    for contraction in _CONTRACTIONS:
        solution = _largest_invariant_ellipsoid(a, b, contraction)
        if solution is not None:
            break
    else:
        return None
    q, gain = solution
    q = q / max(1.0, q.diagonal().max()) * (1 - 1e-6)  # The solver may leave it slightly outside the box.

    for _ in range(_MAX_SHRINKS):
        shape = np.linalg.inv(q)
        sampled = _sample_ellipsoid(q, rng)
        next_states = step(sampled, (sampled @ gain.T).clip(-1, 1))
        next_values = ((next_states @ shape) * next_states).sum(axis=1)
        if (next_values <= (1 + contraction) / 2).all():
            return Certificate(shape, gain)
        q = q * _SHRINK
    return None


def _linearise(step: _StepFunction, states: int, actions: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return A and B of ``x' = A x + B u``, fitted to steps near the origin."""
    width = states + actions
    inputs = rng.uniform(-1e-3, 1e-3, (50 * width, width))
    next_states = step(inputs[:, :states], inputs[:, states:])
    model = np.linalg.lstsq(inputs, next_states, rcond=None)[0].T
    return model[:, :states], model[:, states:]


def _largest_invariant_ellipsoid(a: Array, b: Array, contraction: float) -> tuple[Array, Array] | None:
    """Return Q of the ellipsoid ``x^T Q^-1 x <= 1`` of greatest volume, and the gain K under which it contracts.

    With Y = K Q the conditions are linear matrix inequalities, so this is a semidefinite programme.
    """
    cp: Any = importlib.import_module("cvxpy")  # It is slow to load.

    states, actions = b.shape
    q = cp.Variable((states, states), PSD=True)
    y = cp.Variable((actions, states))
    action_bound = cp.Variable((actions, actions), PSD=True)
    closed_loop = a @ q + b @ y
    constraints = [
        cp.bmat([[contraction**2 * q, closed_loop.T], [closed_loop, q]]) >> 0,  # V shrinks in each step.
        cp.bmat([[action_bound, y], [y.T, q]]) >> 0,  # With the next line, actions stay within ±1.
        cp.diag(action_bound) <= 1,
        cp.diag(q) <= 1,  # States stay within ±1.
    ]
    problem = cp.Problem(cp.Maximize(cp.log_det(q)), constraints)
    try:
        problem.solve(cp.CLARABEL)
    except cp.SolverError:
        return None
    if problem.status != cp.OPTIMAL:
        return None
    solution = np.array(q.value)
    has_volume = np.linalg.eigvalsh(solution)[0] > 1e-6
    return (solution, y.value @ np.linalg.inv(solution)) if has_volume else None


def _sample_ellipsoid(q: Array, rng: np.random.Generator) -> Array:
    """Draw states with ``x^T Q^-1 x <= 1``, half of them on the edge."""
    points = rng.standard_normal((_SAMPLES, len(q)))
    radii = np.minimum(2 * rng.random((_SAMPLES, 1)), 1)
    points *= radii / np.linalg.norm(points, axis=1, keepdims=True)
    return points @ np.linalg.cholesky(q).T
