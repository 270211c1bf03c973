"""How differential privacy adds up over queries."""

import math
from typing import NamedTuple


class Spent(NamedTuple):
    """The sums over queries that composition needs."""

    epsilon: float = 0.0
    delta: float = 0.0
    squares: float = 0.0
    drift: float = 0.0

    def plus(self, epsilon: float, delta: float = 0.0) -> "Spent":
        drift = epsilon * math.expm1(epsilon) if epsilon < 700 else math.inf
        return Spent(self.epsilon + epsilon, self.delta + delta, self.squares + epsilon * epsilon, self.drift + drift)

    def advanced(self, slack: float) -> float:
        """The epsilon of advanced composition, which adds ``slack`` to delta."""
        return math.sqrt(2 * self.squares * math.log(1 / slack)) + self.drift if slack > 0 else math.inf

    def best(self, slack: float) -> float:
        """Advanced composition is worse than the plain sum for few or large queries."""
        return min(self.epsilon, self.advanced(slack))
