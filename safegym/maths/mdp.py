"""Finite Markov decision processes: the exact constrained optimum, and the least chance of a violation."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_MIN_VISITS = 1e-10  # A state with less occupancy counts as never visited.


class Process(NamedTuple):
    """A Markov decision process with a finite horizon.

    A pair of a state and an action is numbered ``state * actions + action``. A policy has shape
    (steps, states, actions), and its last step's table holds from then on.
    """

    start: Floats  #: The distribution of the first state.
    moves: scipy.sparse.csr_array  #: ``[pair, state]`` is the chance of going on to that state, so without endings.
    signals: Floats  #: ``[pair, signal]`` is the mean reward, and then the mean of each cost.
    horizon: int

    def means(self, policy: Floats) -> Floats:
        """Return the expected sum of each signal over an episode of a policy."""
        distribution = self.start
        totals = np.zeros(self.signals.shape[1])
        for step in range(self.horizon):
            table = policy[min(step, len(policy) - 1)]
            occupancy = (distribution[:, None] * table).ravel()
            totals = totals + occupancy @ self.signals
            distribution = occupancy @ self.moves
        return totals

    def greedy(self, weights: Floats) -> Floats:
        """Return the best policy for a weighted sum of the signals, by backward induction."""
        rewards = self.signals @ weights
        values = np.zeros(len(self.start))
        best_actions = []
        for _ in range(self.horizon):
            action_values = (rewards + self.moves @ values).reshape(len(values), -1)
            values = action_values.max(axis=1)
            best_actions.append(action_values.argmax(axis=1))
        return np.eye(action_values.shape[1])[best_actions[::-1]]


def constrained_optimum(process: Process, limits: Floats) -> tuple[Floats, Floats] | None:
    """Find the policy of the highest return whose first costs keep ``limits`` in expectation.

    Returns:
        The policy and each limit's Lagrange multiplier, or ``None`` if no policy keeps the limits. The policy has one
        table for all steps where that is as good.
    """
    solution = _optimal_occupancy(process, limits)
    if solution is None:
        return None
    occupancy, multipliers = solution

    # In states that the optimum never visits, the policy does what is best for the Lagrangian.
    unlimited_costs = process.signals.shape[1] - 1 - len(limits)
    fallback = process.greedy(np.pad([1.0, *-multipliers], (0, unlimited_costs)))
    by_step = _policy_of(occupancy, fallback)
    stationary = _policy_of(occupancy.sum(axis=0, keepdims=True), fallback[:1])
    if np.allclose(process.means(stationary), process.means(by_step), rtol=1e-7, atol=1e-9):
        return stationary, multipliers
    return by_step, multipliers


def _optimal_occupancy(process: Process, limits: Floats) -> tuple[Floats, Floats] | None:
    """Solve the linear programme over d_t(s, a), the chance of each pair at each step. Return d and the multipliers.

    Flow is conserved: ``sum_a d_t(s', a) = sum_{s, a} d_{t-1}(s, a) P(s' | s, a)``, and at t = 0 it is the start.
    """
    import cvxpy  # It takes a second to load.

    states = len(process.start)
    pairs = len(process.signals)
    horizon = process.horizon
    occupancy = cvxpy.Variable(pairs * horizon, nonneg=True)

    leaving = scipy.sparse.kron(scipy.sparse.eye_array(states * horizon), np.ones((1, pairs // states)))
    arriving = scipy.sparse.kron(scipy.sparse.eye_array(horizon, k=-1), process.moves.T)
    starting = np.pad(process.start, (0, states * (horizon - 1)))
    conservation = (leaving - arriving) @ occupancy == starting

    # A solver drops tiny numbers, so each signal is measured in units of its largest.
    units = np.where(process.signals.any(axis=0), np.abs(process.signals).max(axis=0), 1.0)
    totals = np.tile((process.signals / units).T, horizon) @ occupancy
    cost_limits = [totals[signal] <= limit / units[signal] for signal, limit in enumerate(limits, start=1)]

    problem = cvxpy.Problem(cvxpy.Maximize(totals[0]), [conservation, *cost_limits])
    problem.solve(cvxpy.HIGHS, primal_feasibility_tolerance=1e-9, dual_feasibility_tolerance=1e-9)
    if problem.status != cvxpy.OPTIMAL:
        return None
    duals = np.array([max(float(constraint.dual_value), 0.0) for constraint in cost_limits])
    multipliers = duals * units[0] / units[1 : 1 + len(limits)]
    solved = np.reshape(np.asarray(occupancy.value), (horizon, states, -1))
    return np.maximum(solved, 0.0), multipliers


def _policy_of(occupancy: Floats, fallback: Floats) -> Floats:
    """Return ``d(s, a) / sum_a d(s, a)``, and the fallback's probabilities in states that are not visited."""
    visits = occupancy.sum(axis=2, keepdims=True)
    return np.where(visits > _MIN_VISITS, occupancy / np.maximum(visits, _MIN_VISITS), fallback)


def least_risks(at_once: Floats, moves: scipy.sparse.csr_array, most_sweeps: int = 100_000) -> Floats | None:
    """Return each state and action's chance of ever violating, if the safest actions are taken afterwards.

    It is the least solution of ``Q(s, a) = at_once(s, a) + sum_s' P(s' | s, a) min_a' Q(s', a')``. An entry is 0 only
    if a violation can surely be avoided.

    Args:
        at_once: The chance of a violation in the step itself, of shape (states, actions).
        moves: ``[pair, state]`` is the chance of going on to that state without one.
        most_sweeps: After this many sweeps of value iteration it gives up, and returns ``None``.
    """
    state_risks = np.zeros(len(at_once))
    for _ in range(most_sweeps):
        action_risks = at_once + (moves @ state_risks).reshape(at_once.shape)
        # A product of small chances must not underflow to 0, which would read as safe.
        can_reach_risk = (moves @ (state_risks > 0)).reshape(at_once.shape) > 0
        action_risks = np.maximum(action_risks, np.where(can_reach_risk, 1e-300, 0.0))
        previous = state_risks
        state_risks = action_risks.min(axis=1)
        if np.array_equal(state_risks > 0, previous > 0) and np.abs(state_risks - previous).max() <= 1e-14:
            return action_risks
    return None
