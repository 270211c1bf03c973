"""Generalised advantage estimation (GAE)."""

import numpy as np
from torch import Tensor

from safegym.core.types import Array


def advantages(signals: Array, values: Array, next_values: Array, done: Array, gamma: float, lam: float) -> Array:
    """Return ``A[t] = sum over k of (gamma * lam)**k * delta[t + k]``, where the sum stops at the episode's end.

    Args:
        signals: The reward and the costs, of shape ``[step, slot, signal]``.
        values: The critic's values before each step, of the same shape.
        next_values: Its values after each step. They are 0 after a termination, and those of the episode's last
            observation after a time limit.
        done: Whether the episode ended with the step, of shape ``[step, slot]``.
        gamma: The discount.
        lam: GAE's lambda.
    """
    estimates = signals + gamma * next_values - values  # Each starts as the temporal-difference error, delta.
    decay = (gamma * lam) * ~done[:, :, None]
    for t in reversed(range(len(estimates) - 1)):
        estimates[t] += decay[t] * estimates[t + 1]
    return estimates.astype(np.float32)


def normalised(advantage: Tensor) -> Tensor:
    """Return advantages shifted and scaled to a mean of 0 and a standard deviation of 1."""
    return (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
