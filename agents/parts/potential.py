"""Potential-based shaping (Ng, Harada and Russell, 1999), which changes no optimal policy."""

from typing import Any

import gymnasium
import numpy as np

from safegym.agents.parts.episodes import Transition
from safegym.core import registry, spaces
from safegym.core.errors import InputError, summarise
from safegym.core.types import Array


class Potential:
    def __init__(self, function: Any, space: gymnasium.Space[Any]) -> None:
        self._function, self._space = registry.function(function, "agent option potential"), space

    def shaping(self, before: Any, result: Transition, gamma: float) -> Array:
        """The potential is 0 after a termination, and not after a time limit."""
        return gamma * self._of(result.observations) * ~result.terminated - self._of(before)

    def _of(self, observations: Any) -> Array:
        try:
            values = np.asarray(self._function(observations), np.float64)
        except Exception as error:
            raise InputError(f"the potential failed on a batch of observations: {summarise(error)}") from error
        if values.shape != (len(spaces.as_array(self._space, observations)),) or not np.isfinite(values).all():
            raise InputError("the potential must give a finite number for each of a batch of observations")
        return values
