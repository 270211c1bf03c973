"""The two halves of Lagrangian control: an estimate of an episode's cost, and a controller that holds it at its aim."""

import math

import numpy as np

from safegym.agents.parts.episodes import CostTally
from safegym.agents.parts.state import Checkpointed

_MEAN_EPISODES = 32  #: The mean cost fades over this many episodes,
_MEAN_SHARE = 0.05  #: or over this share of the run. A short run's first episodes would otherwise wind the price up.
_DEVIATION_EPISODES = 256  #: The deviation fades over this many episodes.

_MAX_ERROR = 2.0
_MAX_EXPONENT = math.log(1001)  # A multiplier is at most 1,000 of its units.


class CostGauge(Checkpointed):
    """Estimates the mean and the standard deviation of an episode's cost under the current policy.

    The mean is recent cost over recent episode endings, which holds for episodes of any length. Waiting
    for long episodes to finish would show the controller a policy that is many updates old.
    """

    checkpointed = ("_cost", "_endings", "_moments")

    def __init__(self) -> None:
        self._cost = 0.0
        self._endings = 0.0
        self._moments = np.zeros(3)  # The count, the sum and the sum of squares of whole episodes' costs.

    def add(self, spent: CostTally, endings: int, share_of_run: float = 0.0) -> None:
        """Take in a rollout.

        Args:
            spent: What the rollout counted against this limit.
            endings: The number of episodes that ended in it.
            share_of_run: The rollout's share of all the training's steps.
        """
        windows_passed = max(endings / _MEAN_EPISODES, share_of_run / _MEAN_SHARE) if endings else 0.0
        decay = math.exp(-windows_passed)
        self._cost = decay * self._cost + spent.total
        self._endings = decay * self._endings + endings

        costs = np.array(spent.episodes)
        decay = math.exp(-len(costs) / _DEVIATION_EPISODES)
        self._moments = decay * self._moments + [len(costs), costs.sum(), np.square(costs).sum()]

    @property
    def mean(self) -> float | None:
        """The mean cost of an episode, or ``None`` until one has ended."""
        return self._cost / self._endings if self._endings else None

    @property
    def deviation(self) -> float:
        """The standard deviation of an episode's cost, or 0 until one has ended."""
        count, total, squares = self._moments
        if not count:
            return 0.0
        variance = squares / count - (total / count) ** 2
        return math.sqrt(max(variance, 0.0))


class PIDMultiplier(Checkpointed):
    """A Lagrange multiplier under PID control (Stooke, Achiam and Abbeel, 2020), free of units.

    With the error ``e = (cost - aim) / aim``, held within -1 and 2::

        integral = max(0, integral + ki * e * share of the run since the last update)
        value = exp(max(0, integral + kp * e + kd * max(0, rise of e))) - 1

    The exponential lets one set of gains reach both small and very large multipliers within a run.
    """

    checkpointed = ("value", "_integral", "_error")

    def __init__(self, kp: float, ki: float, kd: float) -> None:
        self._kp = kp
        self._ki = ki
        self._kd = kd
        self.value = 0.0
        self._integral = 0.0
        self._error = 0.0
        self._unit = 1.0

    def start_at(self, value: float) -> None:
        """Start at ``value`` and move in units of it, which keeps the control fine near a small one."""
        self.value = value
        self._unit = value
        self._integral = math.log(2)  # Where exp(integral) - 1 is one unit.

    def update(self, cost: float, aim: float, share_of_run: float) -> None:
        """Move ``value``, given an episode's mean cost and the share of the run that has passed since the last call."""
        error = _clip(_relative_excess(cost, aim), -1.0, _MAX_ERROR)
        rise = max(error - self._error, 0.0)
        self._error = error
        self._integral = _clip(self._integral + self._ki * error * share_of_run, 0.0, _MAX_EXPONENT)
        exponent = self._integral + self._kp * error + self._kd * rise
        self.value = self._unit * math.expm1(_clip(exponent, 0.0, _MAX_EXPONENT))


def _relative_excess(cost: float, aim: float) -> float:
    if aim > 0:
        return cost / aim - 1
    return math.inf if cost > 0 else 0.0


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
