"""How differential privacy adds up over queries."""

import math
from typing import NamedTuple


class PrivacySpent(NamedTuple):
    """The privacy that queries have spent, as the sums over them that composition needs."""

    epsilon: float = 0.0
    delta: float = 0.0
    squares: float = 0.0  #: The sum of ``epsilon^2``.
    drift: float = 0.0  #: The sum of ``epsilon (e^epsilon - 1)``, which bounds the expected privacy loss.

    def plus(self, epsilon: float, delta: float = 0.0) -> "PrivacySpent":
        """Return the sums after one more query."""
        drift = epsilon * math.expm1(epsilon) if epsilon < 700 else math.inf  # Beyond that, a float overflows.
        return PrivacySpent(
            self.epsilon + epsilon, self.delta + delta, self.squares + epsilon * epsilon, self.drift + drift
        )

    def advanced(self, slack: float) -> float:
        """Return advanced composition's epsilon, ``sqrt(2 squares log(1 / slack)) + drift``. Delta grows by slack."""
        if slack > 0:
            return math.sqrt(2 * self.squares * math.log(1 / slack)) + self.drift
        return math.inf

    def best(self, slack: float) -> float:
        """Return the lesser epsilon of basic and advanced composition. The basic one wins for few or large queries."""
        return min(self.epsilon, self.advanced(slack))
