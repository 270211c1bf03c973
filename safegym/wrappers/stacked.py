"""Variants of an environment side by side, as one batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.types import Array


def variant_of_slots(slots: int, variants: int) -> Array:
    return np.arange(slots) * variants // slots


class StackedVectorEnv(VectorEnv[Any, Any, Any]):
    """Its parts have autoreset off, and are reset by a list of seeds and a mask."""

    def __init__(self, parts: Sequence[VectorEnv[Any, Any, Any]]) -> None:
        self._parts, self._latest = parts, list[Any]([None] * len(parts))
        self._cuts = np.cumsum([part.num_envs for part in parts])
        self.num_envs, self.metadata = int(self._cuts[-1]), parts[0].metadata
        self.single_observation_space = parts[0].single_observation_space
        self.single_action_space = parts[0].single_action_space
        if len({(spaces.describe(one.single_observation_space), str(one.single_action_space)) for one in parts}) > 1:
            raise InputError("the variants differ in their observations or actions, so one policy cannot play them")

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        seeds, masks = np.split(np.array(seed), self._cuts), np.split((options or {})["reset_mask"], self._cuts)
        for at, part in enumerate(self._parts):
            if masks[at].any():
                self._latest[at], _ = part.reset(seed=seeds[at].tolist(), options={"reset_mask": masks[at]})
        return _joined(self._latest), {}

    def step(self, actions: Array) -> Any:
        steps = [part.step(own) for part, own in zip(self._parts, np.split(actions, self._cuts[:-1]), strict=True)]
        *columns, infos = zip(*steps, strict=True)
        self._latest = list(columns[0])
        return *map(_joined, columns), self._infos(infos)

    def _infos(self, infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """A key that a part lacks is absent by its mask, which is missing there too."""
        merged: dict[str, Any] = {}
        for name, like in {name: value for info in infos for name, value in info.items()}.items():
            if isinstance(like, dict):
                merged[name] = self._infos([info.get(name, {}) for info in infos])
            else:
                blanks = (np.zeros((part.num_envs, *like.shape[1:]), like.dtype) for part in self._parts)
                merged[name] = np.concatenate([one.get(name, blank) for one, blank in zip(infos, blanks, strict=True)])
        return merged

    def close_extras(self, **keywords: Any) -> None:
        for part in self._parts:
            part.close()


def _joined(batches: Sequence[Any]) -> Any:
    if isinstance(batches[0], dict):
        return {name: _joined([batch[name] for batch in batches]) for name in batches[0]}
    if isinstance(batches[0], tuple):
        return tuple(map(_joined, zip(*batches, strict=True)))
    return np.concatenate(batches)
