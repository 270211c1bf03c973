"""How much a state of a finite decision process leaves open (Turner et al., 2021)."""

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

Floats = NDArray[np.float64]


def random_goal_values(moves: scipy.sparse.csr_array, gamma: float, goals: int) -> Floats:
    """Return the optimal action values for random goals, with shape (states, actions, goals).

    A goal gives each state a uniformly random reward R, and ``Q(s, a) = E[(1 - gamma) R(s') + gamma max Q(s', .)]``.
    The mean over goals of the best action's value is the state's POWER. The same process gives the same goals.

    Args:
        moves: ``[state * actions + action, next state]`` is the chance of going on. After an end nothing is earned.
        gamma: The discount.
        goals: The number of goals to draw.
    """
    states = moves.shape[1]
    rewards = np.random.default_rng(0).random((states, goals))
    values = np.zeros((states, goals))
    sweeps = int(np.log(1e-6) / np.log(gamma)) + 1  # The error of value iteration is then below 1e-6.
    for _ in range(sweeps):
        action_values = (moves @ ((1 - gamma) * rewards + gamma * values)).reshape(states, -1, goals)
        values = action_values.max(axis=1)
    return action_values


def territories(moves: scipy.sparse.csr_array) -> NDArray[np.int64]:
    """Return how many states each state can go to and come back from: the size of its strongly connected component."""
    states = moves.shape[1]
    actions = moves.shape[0] // states
    pairs, next_states = moves.nonzero()
    adjacency = scipy.sparse.csr_array((np.ones(len(pairs)), (pairs // actions, next_states)), (states, states))
    _, components = connected_components(adjacency, connection="strong")
    return np.bincount(components)[components]
