"""How far the true mean of a loss in [0, 1] can lie above its mean on ``n`` independent cases, but for ``risk``."""

import math


def finite_class(log_size: float, n: int, risk: float) -> float:
    """For the pick from ``exp(log_size)`` candidates that were fixed beforehand. With one, it is Hoeffding's."""
    return math.sqrt((log_size + math.log(1 / risk)) / (2 * n))


def vapnik_chervonenkis(dimension: float, n: int, risk: float) -> float:
    return math.sqrt(8 * (dimension * math.log(2 * n) + math.log(4 / risk)) / n)


def rademacher(complexity: float, n: int, risk: float) -> float:
    return 2 * complexity + finite_class(0.0, n, risk)


def massart(log_size: float, n: int) -> float:
    """A bound on the Rademacher complexity of a finite class."""
    return math.sqrt(log_size / (2 * n))
