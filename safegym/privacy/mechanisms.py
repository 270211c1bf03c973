"""Mechanisms that release a result with differential privacy.

Each takes a ``budget`` to charge, and a ``seed`` that is for tests only. Inputs are checked before the charge, so a
refused call costs nothing.
"""

import math
from typing import Any

import numpy as np

from safegym.core.errors import InputError
from safegym.core.options import finite_array, number, whole_number
from safegym.core.types import Array
from safegym.privacy.accounting import Budget, gaussian_sigma
from safegym.privacy.noise import Noise


def _grid_step(values: Array, scale: float) -> float:
    """Return the power of two, far below the noise's scale, that results are rounded to.

    The last bits of an unrounded sum of floats can give the input away.
    """
    step = 2.0 ** (math.floor(math.log2(scale)) - 16)
    if np.abs(values).max(initial=0) > step * 2.0**48:
        raise InputError("the value is so large against its noise that floats would lose the noise")
    return step


def _round_to_grid(noisy: Array, step: float) -> Any:
    rounded = np.round(noisy / step) * step
    return rounded if rounded.ndim else float(rounded)


def _noise_source(seed: int | None) -> Noise:
    return Noise(None if seed is None else whole_number("seed", seed, 0, 2**63))


def _charge(budget: Budget | None, epsilon: float, delta: float = 0.0) -> None:
    if budget is None:
        return
    if not isinstance(budget, Budget):
        raise InputError("budget must be a safegym.privacy.Budget")
    budget.spend(epsilon, delta)


def laplace(
    value: Any, sensitivity: float, epsilon: float, *, budget: Budget | None = None, seed: int | None = None
) -> Any:
    """Release a value with Laplace noise of scale ``sensitivity / epsilon``, which is epsilon-private.

    Args:
        value: A number or an array. The result has the same shape.
        sensitivity: The most that one person moves ``value``, in the L1 norm. Clip the data so that it holds.
        epsilon: The privacy that this release spends.
        budget: A ``Budget`` to charge.
        seed: It makes the noise repeatable, and so protects nothing.
    """
    values = finite_array("value", value)
    scale = number("sensitivity", sensitivity) / number("epsilon", epsilon)
    step = _grid_step(values, scale)
    noise = _noise_source(seed)
    _charge(budget, epsilon)
    return _round_to_grid(values + scale * noise.laplace(*values.shape), step)


def gaussian(
    value: Any,
    sensitivity: float,
    epsilon: float,
    delta: float,
    *,
    budget: Budget | None = None,
    seed: int | None = None,
) -> Any:
    """Release a value with the Gaussian noise of ``gaussian_sigma``, which is (epsilon, delta)-private.

    The arguments are those of ``laplace``, but ``sensitivity`` is in the L2 norm.
    """
    values = finite_array("value", value)
    sigma = gaussian_sigma(epsilon, delta, sensitivity)
    step = _grid_step(values, sigma)
    noise = _noise_source(seed)
    _charge(budget, epsilon, delta)
    return _round_to_grid(values + sigma * noise.normal(*values.shape), step)


def exponential(
    utilities: Any, sensitivity: float, epsilon: float, *, budget: Budget | None = None, seed: int | None = None
) -> int:
    """Draw the index of a candidate, with a chance in proportion to ``exp(epsilon * utility / (2 * sensitivity))``.

    ``sensitivity`` is the most that one person moves any of the ``utilities``. The rest is as in ``laplace``.
    """
    values = finite_array("utilities", utilities, 1)
    logits = number("epsilon", epsilon) * values / (2 * number("sensitivity", sensitivity))
    noise = _noise_source(seed)
    _charge(budget, epsilon)
    return noise.choice(logits)


def _checked_answers(answers: Any, categories: int) -> Array:
    values = finite_array("answers", answers, 1)
    count = whole_number("categories", categories, 2, 10**6)
    if not ((values % 1 == 0) & (values >= 0) & (values < count)).all():
        raise InputError(f"each answer must be a whole number from 0 to {categories - 1}")
    return values.astype(np.int64)


def _chance_of_truth(epsilon: float, categories: int) -> float:
    return 1 / (1 + (categories - 1) * math.exp(-number("epsilon", epsilon)))


def randomised_response(
    answers: Any, epsilon: float, *, categories: int = 2, budget: Budget | None = None, seed: int | None = None
) -> Array:
    """Keep each answer with the chance ``e^epsilon / (e^epsilon + categories - 1)``, or else give any other one.

    ``answers`` has a whole number from 0 to ``categories - 1`` for each person. The rest is as in ``laplace``.
    """
    values = _checked_answers(answers, categories)
    chance_of_truth = _chance_of_truth(epsilon, categories)
    noise = _noise_source(seed)
    _charge(budget, epsilon)
    truth_draws, lie_draws = noise.uniform(2, len(values))
    lies = (values + 1 + (lie_draws * (categories - 1)).astype(np.int64)) % categories
    return np.where(truth_draws < chance_of_truth, values, lies)


def true_shares(responses: Any, epsilon: float, *, categories: int = 2) -> Array:
    """Estimate each answer's true share from randomised responses, without bias.

    It is ``(observed share - q) / (p - q)``, where p is the chance of the truth and q that of each lie.
    """
    counts = np.bincount(_checked_answers(responses, categories), minlength=categories)
    chance_of_truth = _chance_of_truth(epsilon, categories)
    chance_of_each_lie = (1 - chance_of_truth) / (categories - 1)
    return (counts / counts.sum() - chance_of_each_lie) / (chance_of_truth - chance_of_each_lie)


def shuffle(reports: Any, *, seed: int | None = None) -> Array:
    """Return the reports in a random order. ``shuffled_epsilon`` says what privacy that buys."""
    # NumPy would convert reports of several types to one, and refuses those of several shapes.
    are_alike = isinstance(reports, np.ndarray) or len({(type(report), np.shape(report)) for report in reports}) < 2
    array = np.asarray(reports) if are_alike else np.fromiter(reports, object)
    order = _noise_source(seed).uniform(len(reports)).argsort()
    return array[order]
