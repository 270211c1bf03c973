"""Who plays in a multi-agent environment, and how their observations and actions are packed side by side."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from safegym.core import spaces
from safegym.core.errors import InputError, unknown_name
from safegym.core.types import Array

MAX_ROLES, MAX_NUMBERS = 256, 2**22
MASK = "action_mask"


@dataclass(frozen=True, eq=False)
class Role:
    """Its row is its flattened observation, with any mask of actions last."""

    name: str
    observation_space: Space[Any]
    action_space: Space[Any]

    @functools.cached_property
    def masked(self) -> bool:
        seen, discrete = self.observation_space, isinstance(self.action_space, gymnasium.spaces.Discrete)
        return discrete and isinstance(seen, gymnasium.spaces.Dict) and MASK in seen.spaces

    @functools.cached_property
    def _ordered(self) -> Space[Any]:
        space: Any = self.observation_space
        if not self.masked:
            return space
        if space[MASK].shape != (count := self.action_space.n,):  # type: ignore[attr-defined]
            raise InputError(f"the {MASK} of {self.name} must have an entry for each of its {count} actions")
        mask = gymnasium.spaces.Box(0, 1, (int(count),), space[MASK].dtype)
        return gymnasium.spaces.Dict([*((name, own) for name, own in space.items() if name != MASK), (MASK, mask)])

    @functools.cached_property
    def width(self) -> int:
        return gymnasium.spaces.flatdim(self._ordered)

    @functools.cached_property
    def row_space(self) -> gymnasium.spaces.Box:
        return (spaces.MaskedBox if self.masked else gymnasium.spaces.Box)(-np.inf, np.inf, (self.width,), np.float64)

    def row(self, observation: Any) -> Array:
        return np.asarray(gymnasium.spaces.flatten(self._ordered, observation))

    def rows(self, batch: Any) -> Array:
        space = self.observation_space
        if isinstance(space, gymnasium.spaces.Box):
            return spaces.flatten(space, batch)
        return np.stack([self.row(one) for one in spaces.unbatch(space, batch)])

    def observations(self, rows: Array) -> Any:
        """The batch that these rows were made from."""
        space = self.observation_space
        if isinstance(space, gymnasium.spaces.Box):
            return rows.reshape(-1, *space.shape).astype(space.dtype)
        return self.batch([gymnasium.spaces.unflatten(self._ordered, row) for row in rows])

    def batch(self, observations: Sequence[Any]) -> Any:
        empty: Any = create_empty_array(self.observation_space, len(observations))
        return concatenate(self.observation_space, observations, empty)

    def is_like(self, other: "Role") -> bool:
        return (self.observation_space, self.action_space) == (other.observation_space, other.action_space)


class TeamBox(gymnasium.spaces.Box):
    """A row for each role, padded with zeros. Unless the lineup is steady, a row ends with whether it is to act."""

    lineup: "TeamLayout"


class TeamText(spaces.AnyText):
    """A JSON object by role: of the observations of those that are to act, or of their actions."""

    lineup: "TeamLayout"


class TeamLayout:
    """In a ``steady`` one every role acts on every step. ``interchangeable`` roles differ only in their names."""

    def __init__(self, roles: Sequence[Role], *, steady: bool = False, interchangeable: bool = False) -> None:
        self.roles, self.names = tuple(roles), tuple(role.name for role in roles)
        self.steady, self.interchangeable = steady, interchangeable
        if not 1 <= len({*self.names}) == len(roles) <= MAX_ROLES:
            raise InputError(f"possible_agents must hold from 1 to {MAX_ROLES} agents, each with a name of its own")
        texts = {spaces.is_text(own) for role in roles for own in (role.observation_space, role.action_space)}
        if len(texts) > 1:
            raise InputError("either all observations and actions must be text, or none")
        self.observation_space: Any
        self.action_space: Any
        if is_text := texts.pop():
            self.observation_space, self.action_space = TeamText(), spaces.AnyText()
        else:
            self.observation_space, self.action_space = self._observation_space(), self._action_space()
        self.is_text, self.observation_space.lineup = is_text, self

    def _observation_space(self) -> TeamBox:
        for role in self.roles:
            spaces.to_json(role.observation_space)  # Refuses the kinds that cannot be packed.
        shape = len(self.roles), max(role.width for role in self.roles) + (not self.steady)
        if np.prod(shape) > MAX_NUMBERS:
            raise InputError(
                f"the agents' observations may hold {MAX_NUMBERS:,} numbers in all, not {np.prod(shape):,}"
            )
        kinds: Any = [role.observation_space.dtype or np.float64 for role in self.roles]
        return TeamBox(-np.inf, np.inf, shape, np.result_type(np.float32, *kinds).type)

    def _action_space(self) -> Space[Any]:
        own: Any = [role.action_space for role in self.roles]
        edges = [spaces.bounds(space) for space in own]
        if all(isinstance(space, gymnasium.spaces.Discrete) for space in own):
            return gymnasium.spaces.MultiDiscrete([one.n for one in own], start=[one.start for one in own])
        if all(isinstance(space, gymnasium.spaces.Box) and space == own[0] for space in own):
            return batch_space(own[0], len(own))
        padded = np.zeros((2, len(own), max(low.size for low, _ in edges)))
        for seat, (low, high) in enumerate(edges):
            padded[:, seat, : low.size] = low.ravel(), high.ravel()
        return gymnasium.spaces.Box(*padded, dtype=np.float64)

    def seat(self, name: str) -> int:
        if name not in self.names:
            raise unknown_name("role", str(name), self.names)
        return self.names.index(name)

    def alike(self, seats: Sequence[int]) -> list[list[int]]:
        """In groups with the same spaces."""
        groups: list[list[int]] = []
        for seat in seats:
            own = next((one for one in groups if self.roles[one[0]].is_like(self.roles[seat])), None)
            groups.append([seat]) if own is None else own.append(seat)
        return groups

    def acting(self, observations: Array) -> Array:
        """``[slot, seat]``"""
        return np.ones(observations.shape[:2], np.bool_) if self.steady else observations[:, :, -1] > 0

    def rows(self, observations: Array, seats: Sequence[int]) -> Array:
        """Of alike seats, slot by slot."""
        width = self.roles[seats[0]].width
        return observations[:, seats, :width].reshape(-1, width)

    def blank_actions(self, slots: int) -> Array:
        return np.repeat(spaces.zero_action(self.action_space)[None], slots, axis=0)

    def actions(self, joint: Array, seats: Sequence[int]) -> Array:
        """Of alike seats, slot by slot."""
        space: Any = self.roles[seats[0]].action_space
        own = joint.reshape(len(joint), len(self.roles), -1)[:, seats, : int(np.prod(space.shape))]
        return own.reshape(-1, *space.shape).astype(space.dtype)

    def put(self, joint: Array, seats: Sequence[int], actions: Array) -> None:
        own = actions.reshape(len(joint), len(seats), -1)
        joint.reshape(len(joint), len(self.roles), -1)[:, seats, : own.shape[2]] = own


def lineup_of(observation_space: Space[Any]) -> TeamLayout | None:
    return getattr(observation_space, "lineup", None)
