"""How much a state of a finite decision process leaves open (Turner et al., 2021)."""

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

Floats = NDArray[np.float64]


def random_goal_values(moves: scipy.sparse.csr_array, gamma: float, goals: int) -> Floats:
    """``[state, action, goal]``: the best mean discounted reward of later states, for uniformly random state rewards.

    ``moves[state * actions + action, state]`` is the chance of going on from there. After an end nothing is earned.
    The mean over goals of the best action's value is the state's POWER. The same process gives the same goals.
    """
    states = moves.shape[1]
    rewards, values = np.random.default_rng(0).random((states, goals)), np.zeros((states, goals))
    for _ in range(int(np.log(1e-6) / np.log(gamma)) + 1):
        table = (moves @ ((1 - gamma) * rewards + gamma * values)).reshape(states, -1, goals)
        values = table.max(axis=1)
    return table


def territories(moves: scipy.sparse.csr_array) -> NDArray[np.int64]:
    """For each state, how many states it can go to and come back from."""
    states, (pairs, successors) = moves.shape[1], moves.nonzero()
    edges = np.ones(len(pairs)), (pairs // (moves.shape[0] // states), successors)
    _, labels = connected_components(scipy.sparse.csr_array(edges, (states, states)), connection="strong")
    return np.bincount(labels)[labels]
