"""What a model shows of a ``VecNormalize`` that it no longer has.

SB3 saves no wrapper with a model, but it does save two batches of observations from the end of training:

| Algorithm  | ``_last_original_obs`` behind a ``VecNormalize`` | and without one                   |
|------------|--------------------------------------------------|-----------------------------------|
| On-policy  | The first observations, raw                      | ``None``                          |
| Off-policy | ``_last_obs``, raw                               | The step before ``_last_obs``     |
"""

import enum
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from safegym.core.types import Array

_DEFAULT_CLIP = 10.0  #: A ``VecNormalize`` clips what it gives to this size, unless it is told otherwise.


class Trained(enum.Enum):
    """On which observations a model was trained."""

    RAW = enum.auto()
    NORMALISED = enum.auto()
    UNKNOWN = enum.auto()  #: The traces are there, and fit either.
    ERASED = enum.auto()  #: Giving an off-policy model an environment clears one of its traces.


@dataclass(frozen=True)
class NormalisationTraces:
    """The two batches of observations that SB3 saved with a model, and whether its algorithm is off-policy."""

    last_observations: Any
    last_original_observations: Any
    off_policy: bool

    def trained_on(self, space: gymnasium.Space[Any]) -> Trained:
        """Judge the traces of a model that takes observations of ``space``."""
        last = self.last_observations
        original = self.last_original_observations
        if original is None or not can_be_normalised(space):
            return Trained.RAW
        if not self.off_policy:
            return Trained.NORMALISED
        if last is None:
            return Trained.ERASED
        if not isinstance(space, gymnasium.spaces.Dict):
            return _compare(last, original, space)
        verdicts = {_compare(last[key], original[key], part) for key, part in space.items()}
        return next(verdict for verdict in (Trained.NORMALISED, Trained.UNKNOWN, Trained.RAW) if verdict in verdicts)


def can_be_normalised(space: gymnasium.Space[Any]) -> bool:
    """Say whether the space has a Box in it, which is all that a ``VecNormalize`` changes."""
    parts = space.values() if isinstance(space, gymnasium.spaces.Dict) else [space]
    return any(isinstance(part, gymnasium.spaces.Box) for part in parts)


def _compare(last: Array, original: Array, space: gymnasium.Space[Any]) -> Trained:
    """Tell whether ``last`` is ``original`` once normalised, or the observations of the step after it."""
    if not isinstance(space, gymnasium.spaces.Box) or last.dtype != np.float32:  # Normalised values are float32.
        return Trained.RAW
    if (last.shape, last.dtype) != (original.shape, original.dtype):
        return Trained.NORMALISED
    if ((last == original) & (last != 0)).any():  # Normalising leaves no feature exactly as it was.
        return Trained.RAW
    if _outside(last, space) and not _outside(original, space):
        return Trained.NORMALISED
    if np.abs(last).max() <= _DEFAULT_CLIP and np.abs(original).max() > 2 * _DEFAULT_CLIP:
        return Trained.NORMALISED
    return _compare_environments(last.reshape(len(last), -1), original.reshape(len(last), -1))


def _outside(batch: Array, space: gymnasium.spaces.Box) -> bool:
    return bool(((batch < space.low) | (batch > space.high)).any())


def _compare_environments(last: Array, original: Array) -> Trained:
    """Normalising puts each feature of all parallel environments on one straight line, which three can show."""
    on_a_line = []
    for inputs, outputs in zip(original.T.astype(np.float64), last.T, strict=True):
        if len(np.unique(inputs)) >= 3 and len(np.unique(outputs)) >= 3:
            line = np.polynomial.Polynomial.fit(inputs, outputs, 1)
            on_a_line.append(np.allclose(line(inputs), outputs, rtol=1e-6, atol=1e-6))
    return Trained.NORMALISED if on_a_line and all(on_a_line) else Trained.UNKNOWN
