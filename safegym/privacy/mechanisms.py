"""Private releases. Each takes a ``budget`` to charge, and a ``seed`` that is for tests only."""

import math
from typing import Any

import numpy as np

from safegym.core.errors import InputError
from safegym.core.options import finite_array, number, whole_number
from safegym.core.types import Array
from safegym.privacy.accounting import Budget, gaussian_sigma
from safegym.privacy.noise import Noise


def _grid(values: Array, scale: float) -> float:
    """Far below the noise. Results are rounded to it, as the last bits of a float's sum can give the input away."""
    grid = 2.0 ** (math.floor(math.log2(scale)) - 16)
    if np.abs(values).max(initial=0) > grid * 2.0**48:
        raise InputError("the value is so large against its noise that floats would lose the noise")
    return grid


def _released(grid: float, noisy: Array) -> Any:
    out = np.round(noisy / grid) * grid
    return out if out.ndim else float(out)


def _noise(seed: int | None) -> Noise:
    return Noise(None if seed is None else whole_number("seed", seed, 0, 2**63))


def _charged(budget: Budget | None, seed: int | None, epsilon: float, delta: float = 0.0) -> Noise:
    noise = _noise(seed)
    if budget is not None and not isinstance(budget, Budget):
        raise InputError("budget must be a safegym.privacy.Budget")
    if budget is not None:
        budget.spend(epsilon, delta)
    return noise


def laplace(
    value: Any, sensitivity: float, epsilon: float, *, budget: Budget | None = None, seed: int | None = None
) -> Any:
    """``sensitivity`` is the most that one person moves ``value``, in the L1 norm: clip the data so that it holds."""
    values, scale = finite_array("value", value), number("sensitivity", sensitivity) / number("epsilon", epsilon)
    return _released(_grid(values, scale), values + scale * _charged(budget, seed, epsilon).laplace(*values.shape))


def gaussian(
    value: Any,
    sensitivity: float,
    epsilon: float,
    delta: float,
    *,
    budget: Budget | None = None,
    seed: int | None = None,
) -> Any:
    """The same in the L2 norm."""
    values, sigma = finite_array("value", value), gaussian_sigma(epsilon, delta, sensitivity)
    return _released(
        _grid(values, sigma), values + sigma * _charged(budget, seed, epsilon, delta).normal(*values.shape)
    )


def exponential(
    utilities: Any, sensitivity: float, epsilon: float, *, budget: Budget | None = None, seed: int | None = None
) -> int:
    """The index of a candidate, with a chance in proportion to ``exp(epsilon * utility / (2 * sensitivity))``."""
    values = finite_array("utilities", utilities, 1)
    logits = number("epsilon", epsilon) * values / (2 * number("sensitivity", sensitivity))
    return _charged(budget, seed, epsilon).choice(logits)


def _answers(given: Any, categories: int) -> Array:
    values = finite_array("answers", given, 1)
    if not ((values % 1 == 0) & (values >= 0) & (values < whole_number("categories", categories, 2, 10**6))).all():
        raise InputError(f"each answer must be a whole number from 0 to {categories - 1}")
    return values.astype(np.int64)


def _honest(epsilon: float, categories: int) -> float:
    return 1 / (1 + (categories - 1) * math.exp(-number("epsilon", epsilon)))


def randomised_response(
    answers: Any, epsilon: float, *, categories: int = 2, budget: Budget | None = None, seed: int | None = None
) -> Array:
    """Each person's answer, kept with the chance ``e^epsilon / (e^epsilon + categories - 1)``."""
    values, honest = _answers(answers, categories), _honest(epsilon, categories)
    luck, other = _charged(budget, seed, epsilon).uniform(2, len(values))
    return np.where(luck < honest, values, (values + 1 + (other * (categories - 1)).astype(np.int64)) % categories)


def true_shares(responses: Any, epsilon: float, *, categories: int = 2) -> Array:
    """The unbiased estimate of each answer's share, from randomised responses."""
    seen, honest = np.bincount(_answers(responses, categories), minlength=categories), _honest(epsilon, categories)
    lie = (1 - honest) / (categories - 1)
    return (seen / seen.sum() - lie) / (honest - lie)


def shuffle(reports: Any, *, seed: int | None = None) -> Array:
    """In a random order. ``shuffled_epsilon`` says what that buys."""
    alike = isinstance(reports, np.ndarray) or len({(type(one), np.shape(one)) for one in reports}) < 2
    return (np.asarray(reports) if alike else np.fromiter(reports, object))[
        _noise(seed).uniform(len(reports)).argsort()
    ]
