"""How much noise a guarantee takes, and what several releases cost together."""

import functools
import math
import threading
import warnings
from collections.abc import Callable

from scipy.special import log_ndtr, ndtr

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import number, require_extra, whole_number
from safegym.maths.dp_composition import PrivacySpent

_ROUNDING = 1e-12  # The share of a budget by which a sum of floats may pass it.
_EXTRA_RDP_ORDERS = (128, 256, 512)  # Opacus's own orders stop too early to show a small epsilon.


class Budget:
    """A limit on the privacy that mechanisms may spend, which refuses the query that would pass it.

    It adds up epsilons and deltas. That basic composition holds for any sequence of queries, however it is chosen.
    """

    def __init__(self, epsilon: float, delta: float = 0.0) -> None:
        self.epsilon = number("epsilon", epsilon)
        self.delta = number("delta", delta, 1, zero=True)
        self._spent = PrivacySpent()
        self._lock = threading.Lock()

    @property
    def left(self) -> tuple[float, float]:
        """The epsilon and the delta that can still be spent."""
        return max(self.epsilon - self._spent.epsilon, 0.0), max(self.delta - self._spent.delta, 0.0)

    def spend(self, epsilon: float, delta: float = 0.0) -> None:
        """Charge one query. If too little is left, raise ``InputError`` and charge nothing."""
        with self._lock:
            total = self._spent.plus(number("epsilon", epsilon), number("delta", delta, 1, zero=True))
            if total.epsilon > self.epsilon * (1 + _ROUNDING) or total.delta > self.delta * (1 + _ROUNDING):
                epsilon_left, delta_left = self.left
                raise InputError(
                    f"the privacy budget is spent: this query takes epsilon {epsilon:g} and delta {delta:g}, "
                    f"and {round(epsilon_left, 14):g} and {round(delta_left, 14):g} are left"
                )
            self._spent = total


def compose(epsilon: float, queries: int, delta: float = 0.0) -> float:
    """Return the total epsilon of k ``queries`` that are each ``epsilon``-private.

    It is the lesser of basic composition, ``k epsilon``, and advanced composition,
    ``epsilon sqrt(2 k log(1 / delta)) + k epsilon (e^epsilon - 1)``, which needs a ``delta`` above 0.
    """
    each = PrivacySpent().plus(number("epsilon", epsilon))
    queries = whole_number("queries", queries, 0, 10**12)
    total = PrivacySpent(*(queries * term for term in each))
    return total.best(number("delta", delta, 1, zero=True))


def _least_noise(is_enough: Callable[[float], bool], precision: float, limit: float = 1e12) -> float:
    """Bisect for the least noise that is enough. The answer is enough, and too high by at most that share."""
    low = 0.0
    high = 1.0
    while not is_enough(high):
        if high > limit:
            raise InputError("the accountant cannot show so small an epsilon here: raise epsilon or delta")
        low = high
        high *= 2
    while high - low > precision * high:
        middle = (low + high) / 2
        if is_enough(middle):
            high = middle
        else:
            low = middle
    return high


def _gaussian_delta(epsilon: float, sigma: float) -> float:
    """Return the exact delta of the Gaussian mechanism with a sensitivity of 1.

    It is ``Phi(a - b) - e^epsilon Phi(-a - b)``, with ``a = 1 / (2 sigma)`` and ``b = epsilon sigma``.
    """
    a = 1 / (2 * sigma)
    b = epsilon * sigma
    log_second_term = min(epsilon + log_ndtr(-a - b), 0.0)  # On its own, e^epsilon could overflow.
    return float(ndtr(a - b) - math.exp(log_second_term))


@functools.lru_cache(64)
def gaussian_sigma(epsilon: float, delta: float, sensitivity: float = 1.0) -> float:
    """Return the least standard deviation of Gaussian noise that gives (epsilon, delta)-privacy.

    This analytic calibration holds for any epsilon (Balle and Wang, 2018). ``sensitivity`` is the most that one person
    moves the value, in the L2 norm.
    """
    epsilon = number("epsilon", epsilon)
    delta = number("delta", delta, 1)
    sensitivity = number("sensitivity", sensitivity)
    return sensitivity * _least_noise(lambda sigma: _gaussian_delta(epsilon, sigma) <= delta, precision=1e-12)


def shuffled_epsilon(epsilon: float, people: int, delta: float) -> float:
    """Return the epsilon of n shuffled reports that are each ``epsilon``-private (Feldman, McMillan and Talwar, 2021).

    It is ``log(1 + tanh(epsilon / 2) (8 sqrt(e^epsilon log(4 / delta) / n) + 8 e^epsilon / n))``. With too few
    ``people`` for that theorem, it is ``epsilon`` itself.
    """
    epsilon = number("epsilon", epsilon)
    delta = number("delta", delta, 1)
    people = whole_number("people", people, 1, 10**15)
    if epsilon > math.log(people / (16 * math.log(2 / delta))):
        return epsilon
    factor = 8 * math.sqrt(math.exp(epsilon) * math.log(4 / delta) / people) + 8 * math.exp(epsilon) / people
    return min(epsilon, math.log1p(math.tanh(epsilon / 2) * factor))


def sgd_epsilon(rate: float, noise: float, steps: int, delta: float, *, accountant: str = "rdp") -> float:
    """Return the epsilon of DP-SGD, by Opacus. Neighbouring data sets differ by adding or removing one record.

    Args:
        rate: The chance of each record to be in a step's Poisson sample.
        noise: The noise multiplier: the standard deviation in units of the clipping norm.
        steps: The number of noisy sums.
        delta: The delta of the guarantee.
        accountant: ``"rdp"`` for Renyi differential privacy, or ``"prv"``, which is tighter and slower.
    """
    require_extra("privacy", "opacus", "privacy accounting")
    from opacus.accountants import create_accountant

    if accountant not in ("rdp", "prv"):
        raise unknown_name("accountant", accountant, ["rdp", "prv"])
    rate = 1.0 if rate == 1 else number("rate", rate, 1)
    ledger = create_accountant(accountant)
    ledger.history = [(number("noise", noise), rate, whole_number("steps", steps, 1, 10**12))]
    options = {"alphas": [*ledger.DEFAULT_ALPHAS, *_EXTRA_RDP_ORDERS]} if accountant == "rdp" else {}
    with warnings.catch_warnings(action="ignore"):  # Opacus warns that more orders might give a tighter bound.
        epsilon = ledger.get_epsilon(number("delta", delta, 1), **options)
    return max(float(epsilon), 0.0)


@functools.lru_cache(64)
def sgd_noise(epsilon: float, rate: float, steps: int, delta: float) -> float:
    """Return the least noise multiplier, within 1%, for which ``sgd_epsilon`` is at most ``epsilon``."""
    epsilon = number("epsilon", epsilon)
    return _least_noise(lambda noise: sgd_epsilon(rate, noise, steps, delta) <= epsilon, precision=0.01, limit=1e5)
