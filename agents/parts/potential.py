"""Potential-based shaping (Ng, Harada and Russell, 1999), which changes no optimal policy."""

from typing import Any

import gymnasium
import numpy as np

from safegym.agents.parts.episodes import Transition
from safegym.core import registry, spaces
from safegym.core.errors import InputError, summarise
from safegym.core.types import Array


class Potential:
    """Shapes the reward with a user's potential.

    Args:
        function: A function, or ``module:function``, from a batch of observations to a number for each.
        space: The observation space.
    """

    def __init__(self, function: Any, space: gymnasium.Space[Any]) -> None:
        self._function = registry.function(function, "agent option potential")
        self._space = space

    def shaping(self, observations: Any, transition: Transition, gamma: float) -> Array:
        """Return ``gamma * potential(next) - potential(observations)``, which is to be added to the reward.

        The next potential is 0 after a termination, but not after a time limit.
        """
        next_potential = gamma * self._evaluate(transition.observations) * ~transition.terminated
        return next_potential - self._evaluate(observations)

    def _evaluate(self, observations: Any) -> Array:
        try:
            values = np.asarray(self._function(observations), np.float64)
        except Exception as error:
            raise InputError(f"the potential failed on a batch of observations: {summarise(error)}") from error
        rows = len(spaces.as_array(self._space, observations))
        if values.shape != (rows,) or not np.isfinite(values).all():
            raise InputError("the potential must give a finite number for each of a batch of observations")
        return values
