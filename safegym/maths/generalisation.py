"""Generalisation bounds for a loss from 0 to 1.

Each says how far the true mean can lie above the mean on ``n`` independent cases, except with the chance ``risk``.
"""

import math


def finite_class(log_size: float, n: int, risk: float) -> float:
    """Return ``sqrt((log |H| + log(1 / risk)) / (2 n))``, for the pick from |H| candidates that were fixed beforehand.

    ``log_size`` is log |H|. With one candidate this is Hoeffding's bound.
    """
    return math.sqrt((log_size + math.log(1 / risk)) / (2 * n))


def vapnik_chervonenkis(dimension: float, n: int, risk: float) -> float:
    """Return ``sqrt(8 (d log(2 n) + log(4 / risk)) / n)``, for a class of VC dimension d."""
    return math.sqrt(8 * (dimension * math.log(2 * n) + math.log(4 / risk)) / n)


def rademacher(complexity: float, n: int, risk: float) -> float:
    """Return ``2 R + sqrt(log(1 / risk) / (2 n))``, for losses of Rademacher complexity R."""
    return 2 * complexity + finite_class(0.0, n, risk)


def massart(log_size: float, n: int) -> float:
    """Return ``sqrt(log |H| / (2 n))``, Massart's bound on the Rademacher complexity of a finite class's losses."""
    return math.sqrt(log_size / (2 * n))
