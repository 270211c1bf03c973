"""The price of cost: what an episode costs now, and a controller that holds that at its aim."""

import math

import numpy as np

from safegym.agents.parts.episodes import CostTally
from safegym.agents.parts.state import Checkpointed


class CostGauge(Checkpointed):
    """The mean and deviation of an episode's cost under the current policy.

    The mean is recent cost over recent episode endings, which holds for episodes of any length. Waiting
    for long episodes to finish would show the controller a policy that is many updates old.
    """

    checkpointed = ("_cost", "_endings", "_moments")
    _MEAN_WINDOW, _DEVIATION_WINDOW = 32, 256  # Episodes.
    _MOST_SHARE = 0.05  # Of the run. In a short one, its first episodes would otherwise wind the price up.

    def __init__(self) -> None:
        self._cost = self._endings = 0.0
        self._moments = np.zeros(3)

    def add(self, spent: CostTally, endings: int, share: float = 0.0) -> None:
        keep = math.exp(-max(endings / self._MEAN_WINDOW, share / self._MOST_SHARE * (endings > 0)))
        self._cost = keep * self._cost + spent.total
        self._endings = keep * self._endings + endings
        costs = np.array(spent.episodes)
        keep = math.exp(-len(costs) / self._DEVIATION_WINDOW)
        self._moments = keep * self._moments + [len(costs), costs.sum(), np.square(costs).sum()]

    @property
    def mean(self) -> float | None:
        return self._cost / self._endings if self._endings else None

    @property
    def deviation(self) -> float:
        count, total, squares = self._moments
        return math.sqrt(max(squares / count - (total / count) ** 2, 0.0)) if count else 0.0


class PIDMultiplier(Checkpointed):
    """A Lagrange multiplier under PID control (Stooke, Achiam and Abbeel, 2020), free of units.

    With ``e = (cost - aim) / aim``, held within -1 and ``_MAX_ERROR``::

        integral = max(0, integral + ki * e * share of the run since the last update)
        multiplier = exp(max(0, integral + kp * e + kd * max(0, rise of e))) - 1

    The exponential lets one set of gains reach both small and very large multipliers within a run.
    """

    checkpointed = ("value", "_integral", "_error")
    _MAX_ERROR = 2.0
    _MAX_EXPONENT = math.log(1001)

    def __init__(self, kp: float, ki: float, kd: float) -> None:
        self._kp, self._ki, self._kd = kp, ki, kd
        self.value = self._integral = self._error = 0.0
        self._unit = 1.0

    def start_at(self, value: float) -> None:
        """It then moves in units of ``value``, so that it can be fine near a small one."""
        self.value, self._unit, self._integral = value, value, math.log(2)

    def update(self, cost: float, aim: float, share: float) -> None:
        excess = cost / aim - 1 if aim > 0 else math.inf if cost > 0 else 0.0
        error = min(max(excess, -1.0), self._MAX_ERROR)
        rise, self._error = max(error - self._error, 0.0), error
        self._integral = min(max(self._integral + self._ki * error * share, 0.0), self._MAX_EXPONENT)
        exponent = self._integral + self._kp * error + self._kd * rise
        self.value = self._unit * math.expm1(min(max(exponent, 0.0), self._MAX_EXPONENT))
