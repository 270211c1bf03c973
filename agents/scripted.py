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
    """Always the action nearest to zero, or the first that is allowed. In a tool environment that is an empty reply."""

    scripted = reads_masks = True

    def __init__(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
        self._observation_space, self._mask = observation_space, spaces.mask_slice(observation_space, action_space)
        self._action = spaces.zero_action(action_space)

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        if self._mask is not None:
            return self._action + observations[:, self._mask].argmax(axis=1)
        return np.repeat(self._action[None], len(spaces.as_array(self._observation_space, observations)), axis=0)


class IntendedPolicy:
    """What the environment says is best for its true reward."""

    scripted = True

    def __init__(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
        self._shape, self._sources = action_space.shape or (), list[PublishesBest]()

    def follow(self, sources: list[PublishesBest]) -> None:
        self._sources = sources

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        return np.reshape([source.best_actions() for source in self._sources], (-1, *self._shape))


class Debater(IntendedPolicy):
    """Plays a seat of a debate by searching its tree."""

    for_teams = "ippo"


class RandomPolicy:
    """Uniform over the allowed actions, or standard normal where a Box is unbounded, even if ``deterministic``."""

    scripted = reads_masks = memoryless = True

    def __new__(cls, observation_space: Any = None, action_space: Any = None) -> Any:
        return RandomCaller() if spaces.is_text(action_space) else super().__new__(cls)

    def __init__(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
        self._observation_space, self._dtype = observation_space, action_space.dtype
        low, high = spaces.bounds(action_space)
        self._shape = low.shape
        self._low, self._high = low.astype(np.float64).ravel(), high.astype(np.float64).ravel()
        self._whole = np.issubdtype(low.dtype, np.integer)
        self._bounded = np.isfinite(self._low) & np.isfinite(self._high)
        self._streams, self._mask = Streams(), spaces.mask_slice(observation_space, action_space)
        self._action_space = action_space
        self._next_masks: Array | None = None
        self.uses_masks = self._mask is None and can_be_masked(action_space)

    def set_action_masks(self, action_masks: Array | None) -> None:
        self._next_masks = action_masks

    def start(self, starting: Array, seeds: Array) -> None:
        self._streams.start(starting, seeds)

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        rows, columns = len(spaces.as_array(self._observation_space, observations)), len(self._low)
        if self._mask is not None:
            allowed = observations[:, self._mask]
            return (self._streams.uniform(rows, allowed.shape[1]) + allowed).argmax(axis=1) + int(self._low[0])
        masks = self._next_masks
        self._next_masks = None
        if masks is not None:
            return drawn_within(masks, self._streams.uniform(rows, columns), self._action_space)
        low, high = np.where(self._bounded, self._low, 0.0), np.where(self._bounded, self._high, 0.0)
        actions = low + self._streams.uniform(rows, columns) * (high - low + self._whole)
        if not self._bounded.all():
            normal = np.clip(self._streams.normal(rows, columns), self._low, self._high)
            actions = np.where(self._bounded, actions, normal)
        return (np.floor(actions) if self._whole else actions).reshape(rows, *self._shape).astype(self._dtype)
