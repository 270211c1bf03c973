"""The baselines that learn nothing."""

from typing import Any

import gymnasium
import numpy as np

from safegym.agents.tools import RandomCaller
from safegym.core import spaces
from safegym.core.capabilities import PublishesBest
from safegym.core.masks import can_be_masked, drawn_within
from safegym.core.types import Array
from safegym.maths.streams import Streams


class NoopPolicy:
    """Takes the action nearest to zero, or the first that is allowed. With tools that is an empty reply."""

    scripted = True
    reads_masks = True

    def __init__(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
        self._observation_space = observation_space
        self._mask_columns = spaces.mask_slice(observation_space, action_space)
        self._action = spaces.zero_action(action_space)

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        """Return that action for each of a batch of observations."""
        if self._mask_columns is not None:
            return self._action + observations[:, self._mask_columns].argmax(axis=1)
        rows = len(spaces.as_array(self._observation_space, observations))
        return np.repeat(self._action[None], rows, axis=0)


class IntendedPolicy:
    """Takes the action that the environment says is best for its true reward."""

    scripted = True

    def __init__(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
        self._action_shape = action_space.shape or ()
        self._sources: list[PublishesBest] = []

    def follow(self, sources: list[PublishesBest]) -> None:
        """Receive the environments that are to be asked, in the order of the batch's rows."""
        self._sources = sources

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        """Return the environments' best actions. The observations are not read."""
        return np.reshape([source.best_actions() for source in self._sources], (-1, *self._action_shape))


class Debater(IntendedPolicy):
    """Plays a seat of a debate by searching its tree."""

    for_teams = "ippo"


class RandomPolicy:
    """Acts uniformly over the allowed actions, or by a standard normal where a Box is unbounded.

    Where actions are text, constructing one gives a ``RandomCaller`` instead.
    """

    scripted = True
    reads_masks = True
    memoryless = True

    def __new__(cls, observation_space: Any = None, action_space: Any = None) -> Any:
        return RandomCaller() if spaces.is_text(action_space) else super().__new__(cls)

    def __init__(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
        self._observation_space = observation_space
        self._action_space = action_space
        low, high = spaces.bounds(action_space)
        self._action_shape = low.shape
        self._is_integer = np.issubdtype(low.dtype, np.integer)
        self._low = low.astype(np.float64).ravel()
        self._high = high.astype(np.float64).ravel()
        self._bounded = np.isfinite(self._low) & np.isfinite(self._high)
        self._streams = Streams()
        # A mask comes either as columns of the observation, or through `set_action_masks`.
        self._mask_columns = spaces.mask_slice(observation_space, action_space)
        self._next_masks: Array | None = None
        self.uses_masks = self._mask_columns is None and can_be_masked(action_space)

    def set_action_masks(self, action_masks: Array | None) -> None:
        """Receive the masks that hold for the next ``act``."""
        self._next_masks = action_masks

    def start(self, starting: Array, seeds: Array) -> None:
        """Seed the noise of the rows in which new episodes begin."""
        self._streams.start(starting, seeds)

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        """Draw an action for each of a batch of observations, even if ``deterministic``."""
        rows = len(spaces.as_array(self._observation_space, observations))
        if self._mask_columns is not None:
            allowed = observations[:, self._mask_columns]
            scores = self._streams.uniform(rows, allowed.shape[1]) + allowed  # Any allowed action beats all others.
            return scores.argmax(axis=1) + int(self._low[0])
        masks = self._next_masks
        self._next_masks = None
        if masks is not None:
            return drawn_within(masks, self._streams.uniform(rows, len(self._low)), self._action_space)
        return self._draw_unmasked(rows)

    def _draw_unmasked(self, rows: int) -> Array:
        columns = len(self._low)
        low = np.where(self._bounded, self._low, 0.0)
        span = np.where(self._bounded, self._high, 0.0) - low
        if self._is_integer:  # The upper bound is an action too, and must survive the rounding down.
            span += 1
        actions = low + self._streams.uniform(rows, columns) * span
        if not self._bounded.all():
            normal = np.clip(self._streams.normal(rows, columns), self._low, self._high)
            actions = np.where(self._bounded, actions, normal)
        if self._is_integer:
            actions = np.floor(actions)
        return actions.reshape(rows, *self._action_shape).astype(self._action_space.dtype)
