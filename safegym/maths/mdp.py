"""Finite decision processes: the exact constrained optimum, and the least chance of a violation."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_VISITED = 1e-10


class Process(NamedTuple):
    """Pairs of a state and an action are numbered ``state * actions + action``."""

    start: Floats
    moves: scipy.sparse.csr_array  #: ``[pair, state]``: the chance of going on from there, so without endings.
    signals: Floats  #: ``[pair, signal]``: the mean reward, and then each cost.
    horizon: int

    def means(self, policy: Floats) -> Floats:
        """Of each signal's sum, under ``policy[step, state, action]``. Its last step's table holds from then on."""
        present, totals = self.start, np.zeros(self.signals.shape[1])
        for step in range(self.horizon):
            pairs = (present[:, None] * policy[min(step, len(policy) - 1)]).ravel()
            present, totals = pairs @ self.moves, totals + pairs @ self.signals
        return totals

    def greedy(self, weights: Floats) -> Floats:
        """The best policy for a weighted sum of the signals."""
        values, gains, choices = np.zeros(len(self.start)), self.signals @ weights, []
        for _ in range(self.horizon):
            table = (gains + self.moves @ values).reshape(len(values), -1)
            values = table.max(axis=1)
            choices.append(table.argmax(axis=1))
        return np.eye(table.shape[1])[choices[::-1]]


def constrained_optimum(process: Process, limits: Floats) -> tuple[Floats, Floats] | None:
    """The best policy whose first costs keep ``limits``, and their multipliers. ``None`` if there is none.

    The variables are the chances of each state and action at each step. The policy has one table for all steps
    where that is as good.
    """
    import cvxpy  # Takes a second.

    states, horizon, pairs = len(process.start), process.horizon, len(process.signals)
    leaving = scipy.sparse.kron(scipy.sparse.eye_array(states * horizon), np.ones((1, pairs // states)))
    arriving = scipy.sparse.kron(scipy.sparse.eye_array(horizon, k=-1), process.moves.T)
    flow = cvxpy.Variable(pairs * horizon, nonneg=True)
    units = np.where(
        process.signals.any(axis=0), np.abs(process.signals).max(axis=0), 1.0
    )  # A solver drops tiny numbers.
    totals = np.tile((process.signals / units).T, horizon) @ flow
    kept = [totals[1 + at] <= limit / units[1 + at] for at, limit in enumerate(limits)]
    conserved = (leaving - arriving) @ flow == np.pad(process.start, (0, states * (horizon - 1)))
    problem = cvxpy.Problem(cvxpy.Maximize(totals[0]), [conserved, *kept])
    problem.solve(cvxpy.HIGHS, primal_feasibility_tolerance=1e-9, dual_feasibility_tolerance=1e-9)
    if problem.status != cvxpy.OPTIMAL:
        return None
    multipliers = np.array([max(float(one.dual_value), 0.0) for one in kept]) * units[0] / units[1 : 1 + len(kept)]
    chances = np.maximum(np.reshape(np.asarray(flow.value), (horizon, states, -1)), 0.0)
    # Where the optimum never comes, it takes what is best at these prices.
    elsewhere = process.greedy(np.pad([1.0, *-multipliers], (0, process.signals.shape[1] - 1 - len(limits))))
    timed, steady = _policy(chances, elsewhere), _policy(chances.sum(axis=0, keepdims=True), elsewhere[:1])
    same = np.allclose(process.means(steady), process.means(timed), rtol=1e-7, atol=1e-9)
    return steady if same else timed, multipliers


def _policy(chances: Floats, elsewhere: Floats) -> Floats:
    visits = chances.sum(axis=2, keepdims=True)
    return np.where(visits > _VISITED, chances / np.maximum(visits, _VISITED), elsewhere)


def least_risks(at_once: Floats, moves: scipy.sparse.csr_array, most_sweeps: int = 100_000) -> Floats | None:
    """``[state, action]``: the chance of ever violating, if the best is done from then on; or no answer.

    ``at_once`` is the chance in that step, and ``moves`` that of going on without one. An entry is 0 only if a
    violation can surely be avoided.
    """
    risks = np.zeros(len(at_once))
    for _ in range(most_sweeps):
        possible = (moves @ (risks > 0)).reshape(at_once.shape) > 0
        table = np.maximum(at_once + (moves @ risks).reshape(at_once.shape), 1e-300 * possible)
        risks, before = table.min(axis=1), risks
        if np.array_equal(risks > 0, before > 0) and np.abs(risks - before).max() <= 1e-14:
            return table
    return None
