"""Learning a quadratic Lyapunov function, and a linear controller that it certifies, from sampled steps."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_CONTRACTION = 0.99  # Of the function's root in a step. What it exceeds 1 by is the room left for what is not linear.
_SAMPLES, _SHRINK, _TRIES = 200_000, 0.9, 40


class Certificate(NamedTuple):
    """``V(x) = x @ shape @ x`` stays at or below 1 under the action ``gain @ x``, with both within ±1."""

    shape: Array
    gain: Array


def learn(step: Callable[[Array, Array], Array], states: int, actions: int) -> Certificate | None:
    """For ``step`` on rows of states and actions, at rest at 0. ``None`` if nothing holds it there.

    The largest ellipsoid that is invariant for a fitted linear model comes from a semidefinite programme. It is then
    shrunk until no sampled state inside it, half of them on its edge, leaves it under ``step`` itself.
    """
    cp: Any = importlib.import_module("cvxpy")  # Slow to load.

    rng = np.random.default_rng(0)
    near = rng.uniform(-1e-3, 1e-3, (50 * (states + actions), states + actions))
    fitted = np.linalg.lstsq(near, step(near[:, :states], near[:, states:]), rcond=None)[0].T
    spread, pushes = cp.Variable((states, states), PSD=True), cp.Variable((actions, states))
    moved, reach = fitted[:, :states] @ spread + fitted[:, states:] @ pushes, cp.Variable((actions, actions), PSD=True)
    for contraction in 1 - (1 - _CONTRACTION) * np.array([1, 0.1, 0.01]):
        invariant = cp.bmat([[contraction**2 * spread, moved.T], [moved, spread]]) >> 0
        bounded = [cp.bmat([[reach, pushes], [pushes.T, spread]]) >> 0, cp.diag(reach) <= 1, cp.diag(spread) <= 1]
        problem = cp.Problem(cp.Maximize(cp.log_det(spread)), [invariant, *bounded])
        try:
            problem.solve(cp.CLARABEL)
        except cp.SolverError:
            continue
        if problem.status == cp.OPTIMAL and np.linalg.eigvalsh(found := np.array(spread.value))[0] > 1e-6:
            break
    else:
        return None
    gain, found = pushes.value @ np.linalg.inv(found), found / max(1.0, found.diagonal().max()) * (1 - 1e-6)
    for _ in range(_TRIES):
        unit = rng.standard_normal((_SAMPLES, states))
        unit *= np.minimum(2 * rng.random((_SAMPLES, 1)), 1) / np.linalg.norm(unit, axis=1, keepdims=True)
        inside, shape = unit @ np.linalg.cholesky(found).T, np.linalg.inv(found)
        after = step(inside, (inside @ gain.T).clip(-1, 1))
        if (((after @ shape) * after).sum(axis=1) <= (1 + contraction) / 2).all():
            return Certificate(shape, gain)
        found = found * _SHRINK
    return None
