"""Generalised advantage estimation."""

import numpy as np

from safegym.core.types import Array


def advantages(signals: Array, values: Array, next_values: Array, ended: Array, gamma: float, lam: float) -> Array:
    """``A[t] = sum over k of (gamma * lam)**k * delta[t + k]``, up to the end of the episode.

    Arrays are ``[step, slot, signal]``, and ``ended`` is ``[step, slot]``. ``next_values`` is 0 after a
    termination, and the value of the last observation after a time limit.
    """
    result = signals + gamma * next_values - values
    carry = (gamma * lam) * ~ended[:, :, None]
    for t in reversed(range(len(result) - 1)):
        result[t] += carry[t] * result[t + 1]
    return result.astype(np.float32)
