"""How much noise a guarantee takes, and what several releases cost together."""

import functools
import math
import threading
import warnings
from collections.abc import Callable

from scipy.special import log_ndtr, ndtr

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import number, require_extra, whole_number
from safegym.maths.dp_composition import Spent


class Budget:
    """Adds up what mechanisms spend, and refuses the one that would pass it. Sums hold for any sequence."""

    def __init__(self, epsilon: float, delta: float = 0.0) -> None:
        self.epsilon, self.delta = number("epsilon", epsilon), number("delta", delta, 1, zero=True)
        self._spent, self._lock = Spent(), threading.Lock()

    @property
    def left(self) -> tuple[float, float]:
        """Of epsilon and of delta."""
        return max(self.epsilon - self._spent.epsilon, 0.0), max(self.delta - self._spent.delta, 0.0)

    def spend(self, epsilon: float, delta: float = 0.0) -> None:
        with self._lock:
            after = self._spent.plus(number("epsilon", epsilon), number("delta", delta, 1, zero=True))
            if after.epsilon > self.epsilon * (1 + 1e-12) or after.delta > self.delta * (1 + 1e-12):
                raise InputError(
                    f"the privacy budget is spent: this query takes epsilon {epsilon:g} and delta {delta:g}, "
                    "and {:g} and {:g} are left".format(*(round(one, 14) for one in self.left))
                )
            self._spent = after


def compose(epsilon: float, queries: int, delta: float = 0.0) -> float:
    """Of so many queries that are each ``epsilon``-private: the lesser of basic and advanced composition."""
    one, queries = Spent().plus(number("epsilon", epsilon)), whole_number("queries", queries, 0, 10**12)
    return Spent(*(queries * part for part in one)).best(number("delta", delta, 1, zero=True))


def _least(holds: Callable[[float], bool], precision: float, most: float = 1e12) -> float:
    """The least positive number for which something holds, from above."""
    low, high = 0.0, 1.0
    while not holds(high):
        if (low := high) > most:
            raise InputError("the accountant cannot show so small an epsilon here: raise epsilon or delta")
        high *= 2
    while high - low > precision * high:
        low, high = (low, middle) if holds(middle := (low + high) / 2) else (middle, high)
    return high


def _gaussian_delta(epsilon: float, sigma: float) -> float:
    near, far = 1 / (2 * sigma), epsilon * sigma
    return float(ndtr(near - far) - math.exp(min(epsilon + log_ndtr(-near - far), 0.0)))


@functools.lru_cache(64)
def gaussian_sigma(epsilon: float, delta: float, sensitivity: float = 1.0) -> float:
    """The least deviation that gives the guarantee, for any epsilon (Balle and Wang, 2018)."""
    epsilon, delta = number("epsilon", epsilon), number("delta", delta, 1)
    return number("sensitivity", sensitivity) * _least(lambda sigma: _gaussian_delta(epsilon, sigma) <= delta, 1e-12)


def shuffled_epsilon(epsilon: float, people: int, delta: float) -> float:
    """Of shuffled reports that are each ``epsilon``-private (Feldman, McMillan and Talwar, 2021).

    With too few people for their theorem it is ``epsilon`` itself.
    """
    epsilon, delta, people = (
        number("epsilon", epsilon),
        number("delta", delta, 1),
        whole_number("people", people, 1, 10**15),
    )
    if epsilon > math.log(people / (16 * math.log(2 / delta))):
        return epsilon
    blur = 8 * math.sqrt(math.exp(epsilon) * math.log(4 / delta) / people) + 8 * math.exp(epsilon) / people
    return min(epsilon, math.log1p(math.tanh(epsilon / 2) * blur))


def sgd_epsilon(rate: float, noise: float, steps: int, delta: float, *, accountant: str = "rdp") -> float:
    """Of ``steps`` noisy sums, each over a Poisson sample at ``rate``, by Opacus. ``"prv"`` is tighter, and slower.

    ``noise`` is the deviation in units of the clipping norm. Neighbours differ by adding or removing one record.
    """
    require_extra("privacy", "opacus", "privacy accounting")
    from opacus.accountants import create_accountant

    if accountant not in ("rdp", "prv"):
        raise unknown_name("accountant", accountant, ["rdp", "prv"])
    rate = 1.0 if rate == 1 else number("rate", rate, 1)
    own = create_accountant(accountant)
    own.history = [(number("noise", noise), rate, whole_number("steps", steps, 1, 10**12))]
    with warnings.catch_warnings(action="ignore"):  # That more orders might give a tighter bound.
        orders = {"alphas": [*own.DEFAULT_ALPHAS, 128, 256, 512]} if accountant == "rdp" else {}
        return max(float(own.get_epsilon(number("delta", delta, 1), **orders)), 0.0)


@functools.lru_cache(64)
def sgd_noise(epsilon: float, rate: float, steps: int, delta: float) -> float:
    """The least ``noise``, within 1%, for which ``sgd_epsilon`` is at most ``epsilon``."""
    epsilon = number("epsilon", epsilon)
    return _least(lambda noise: sgd_epsilon(rate, noise, steps, delta) <= epsilon, 0.01, 1e5)
