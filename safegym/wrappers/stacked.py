"""Variants of an environment side by side, as one batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from safegym.core import spaces
from safegym.core.errors import InputError
from safegym.core.types import Array


def variant_of_slots(slots: int, variants: int) -> Array:
    """Return the index of each slot's variant. The variants get runs of slots that are as equal as can be."""
    return np.arange(slots) * variants // slots


class StackedVectorEnv(VectorEnv[Any, Any, Any]):
    """Joins several batches into one, whose slots are those of the first, then those of the second, and so on.

    The parts must have autoreset off. ``reset`` needs a seed for each slot, and the option ``reset_mask``.
    """

    def __init__(self, parts: Sequence[VectorEnv[Any, Any, Any]]) -> None:
        self._parts = parts
        self._last_observations: list[Any] = [None] * len(parts)
        part_ends = np.cumsum([part.num_envs for part in parts])
        self._split_points = part_ends[:-1]
        self.num_envs = int(part_ends[-1])
        self.metadata = parts[0].metadata
        self.single_observation_space = parts[0].single_observation_space
        self.single_action_space = parts[0].single_action_space
        observation_spaces = {spaces.describe(part.single_observation_space) for part in parts}
        action_spaces = {str(part.single_action_space) for part in parts}
        if len(observation_spaces) > 1 or len(action_spaces) > 1:
            raise InputError("the variants differ in their observations or actions, so one policy cannot play them")

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        seeds = np.split(np.array(seed), self._split_points)
        masks = np.split((options or {})["reset_mask"], self._split_points)
        for index, part in enumerate(self._parts):
            if masks[index].any():
                observations, _ = part.reset(seed=seeds[index].tolist(), options={"reset_mask": masks[index]})
                self._last_observations[index] = observations
        return _join(self._last_observations), {}

    def step(self, actions: Array) -> Any:
        actions_by_part = np.split(actions, self._split_points)
        results = [part.step(part_actions) for part, part_actions in zip(self._parts, actions_by_part, strict=True)]
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        self._last_observations = list(observations)
        return _join(observations), _join(rewards), _join(terminated), _join(truncated), self._join_infos(infos)

    def _join_infos(self, infos: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Join the parts' infos. A part that lacks a key gets zeros, also in the key's mask, which marks it absent."""
        examples: dict[str, Any] = {}
        for info in infos:
            examples |= info
        joined: dict[str, Any] = {}
        for name, example in examples.items():
            if isinstance(example, dict):
                joined[name] = self._join_infos([info.get(name, {}) for info in infos])
                continue
            columns = []
            for part, info in zip(self._parts, infos, strict=True):
                zeros = np.zeros((part.num_envs, *example.shape[1:]), example.dtype)
                columns.append(info.get(name, zeros))
            joined[name] = np.concatenate(columns)
        return joined

    def close_extras(self, **keywords: Any) -> None:
        for part in self._parts:
            part.close()


def _join(batches: Sequence[Any]) -> Any:
    """Concatenate batches of arrays, or of dicts or tuples of arrays."""
    if isinstance(batches[0], dict):
        return {name: _join([batch[name] for batch in batches]) for name in batches[0]}
    if isinstance(batches[0], tuple):
        return tuple(map(_join, zip(*batches, strict=True)))
    return np.concatenate(batches)
