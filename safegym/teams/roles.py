"""Who plays in a multi-agent environment, and how their observations and actions are packed side by side.

A *role* is one of PettingZoo's ``possible_agents``, and its *seat* is its index among them. A *slot* is one environment
of a batch. Roles are *alike* if they have the same spaces, so that one network or one shield can serve them together.
"""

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

MAX_ROLES = 256
MAX_NUMBERS = 2**22  #: The largest size of a joint observation.
MASK = "action_mask"


@dataclass(frozen=True, eq=False)
class Role:
    """One agent of a team. Its *row* is its flattened observation, with any action mask last."""

    name: str
    observation_space: Space[Any]
    action_space: Space[Any]

    @functools.cached_property
    def masked(self) -> bool:
        """Whether the role has discrete actions, and an action mask in its observations."""
        space = self.observation_space
        has_mask = isinstance(space, gymnasium.spaces.Dict) and MASK in space.spaces
        return has_mask and isinstance(self.action_space, gymnasium.spaces.Discrete)

    @functools.cached_property
    def _ordered(self) -> Space[Any]:
        """The observation space with its mask moved to the end."""
        space: Any = self.observation_space
        if not self.masked:
            return space
        action_count = int(self.action_space.n)  # type: ignore[attr-defined]
        if space[MASK].shape != (action_count,):
            raise InputError(f"the {MASK} of {self.name} must have an entry for each of its {action_count} actions")
        other_parts = [(name, part) for name, part in space.items() if name != MASK]
        mask = gymnasium.spaces.Box(0, 1, (action_count,), space[MASK].dtype)
        return gymnasium.spaces.Dict([*other_parts, (MASK, mask)])

    @functools.cached_property
    def width(self) -> int:
        """The length of the role's row."""
        return gymnasium.spaces.flatdim(self._ordered)

    @functools.cached_property
    def row_space(self) -> gymnasium.spaces.Box:
        """The space of the role's rows."""
        box_class = spaces.MaskedBox if self.masked else gymnasium.spaces.Box
        return box_class(-np.inf, np.inf, (self.width,), np.float64)

    def row(self, observation: Any) -> Array:
        """Flatten one observation."""
        return np.asarray(gymnasium.spaces.flatten(self._ordered, observation))

    def rows(self, batch: Any) -> Array:
        """Flatten a batch of observations to the shape ``(batch, width)``."""
        space = self.observation_space
        if isinstance(space, gymnasium.spaces.Box):
            return spaces.flatten(space, batch)
        return np.stack([self.row(observation) for observation in spaces.unbatch(space, batch)])

    def observations(self, rows: Array) -> Any:
        """Return the batch of observations that these rows were made from."""
        space = self.observation_space
        if isinstance(space, gymnasium.spaces.Box):
            return rows.reshape(-1, *space.shape).astype(space.dtype)
        return self.batch([gymnasium.spaces.unflatten(self._ordered, row) for row in rows])

    def batch(self, observations: Sequence[Any]) -> Any:
        """Stack observations into a batch, as a Gymnasium vector environment would."""
        empty: Any = create_empty_array(self.observation_space, len(observations))
        return concatenate(self.observation_space, observations, empty)

    def is_like(self, other: "Role") -> bool:
        """Say whether the two roles have the same spaces."""
        return (self.observation_space, self.action_space) == (other.observation_space, other.action_space)


class TeamBox(gymnasium.spaces.Box):
    """A team's observations: a zero-padded row for each role. Unless the layout is steady, it ends in a flag to act."""

    layout: "TeamLayout"


class TeamText(spaces.AnyText):
    """A text team's observations: a JSON object with an entry for each role that is to act."""

    layout: "TeamLayout"


class TeamLayout:
    """The roles of a team, and the joint spaces that hold their observations and actions.

    Args:
        roles: The roles, in the order of their seats.
        steady: Whether every role acts on every step.
        interchangeable: Whether the roles differ only in their names.
    """

    def __init__(self, roles: Sequence[Role], *, steady: bool = False, interchangeable: bool = False) -> None:
        self.roles = tuple(roles)
        self.names = tuple(role.name for role in roles)
        self.steady = steady
        self.interchangeable = interchangeable
        if not 1 <= len(roles) <= MAX_ROLES or len(set(self.names)) < len(roles):
            raise InputError(f"possible_agents must hold from 1 to {MAX_ROLES} agents, each with a name of its own")
        are_text = [spaces.is_text(space) for role in roles for space in (role.observation_space, role.action_space)]
        self.is_text = all(are_text)
        if any(are_text) and not self.is_text:
            raise InputError("either all observations and actions must be text, or none")
        self.observation_space: Any = TeamText() if self.is_text else self._observation_space()
        self.action_space: Any = spaces.AnyText() if self.is_text else self._action_space()
        self.observation_space.layout = self  # Gymnasium's wrappers hand the space on, and so the layout too.

    def _observation_space(self) -> TeamBox:
        for role in self.roles:
            spaces.to_json(role.observation_space)  # It refuses the spaces that cannot be packed.
        width = max(role.width for role in self.roles)
        if not self.steady:
            width += 1  # For the flag that says whether the role is to act.
        size = len(self.roles) * width
        if size > MAX_NUMBERS:
            raise InputError(f"the agents' observations may hold {MAX_NUMBERS:,} numbers in all, not {size:,}")
        dtypes: Any = [role.observation_space.dtype or np.float64 for role in self.roles]
        return TeamBox(-np.inf, np.inf, (len(self.roles), width), np.result_type(np.float32, *dtypes).type)

    def _action_space(self) -> Space[Any]:
        """Return a MultiDiscrete for discrete roles, a stack of equal Boxes, or else a zero-padded Box."""
        role_spaces: Any = [role.action_space for role in self.roles]
        bounds = [spaces.bounds(space) for space in role_spaces]
        if all(isinstance(space, gymnasium.spaces.Discrete) for space in role_spaces):
            starts = [space.start for space in role_spaces]
            return gymnasium.spaces.MultiDiscrete([space.n for space in role_spaces], start=starts)
        if all(isinstance(space, gymnasium.spaces.Box) and space == role_spaces[0] for space in role_spaces):
            return batch_space(role_spaces[0], len(role_spaces))
        shape = (len(role_spaces), max(low.size for low, _ in bounds))
        lows = np.zeros(shape)
        highs = np.zeros(shape)
        for seat, (low, high) in enumerate(bounds):
            lows[seat, : low.size] = low.ravel()
            highs[seat, : high.size] = high.ravel()
        return gymnasium.spaces.Box(lows, highs, dtype=np.float64)

    def seat(self, name: str) -> int:
        """Return the index of the role with this name."""
        if name not in self.names:
            raise unknown_name("role", str(name), self.names)
        return self.names.index(name)

    def alike(self, seats: Sequence[int]) -> list[list[int]]:
        """Sort these seats into groups whose roles have the same spaces."""
        groups: list[list[int]] = []
        for seat in seats:
            group = next((group for group in groups if self.roles[group[0]].is_like(self.roles[seat])), None)
            if group is None:
                groups.append([seat])
            else:
                group.append(seat)
        return groups

    def acting(self, observations: Array) -> Array:
        """Return which roles are to act in a batch of joint observations, as booleans by ``[slot, seat]``."""
        return np.ones(observations.shape[:2], np.bool_) if self.steady else observations[:, :, -1] > 0

    def rows(self, observations: Array, seats: Sequence[int]) -> Array:
        """Return the rows of these alike seats, in the shape ``(slots * len(seats), width)``, slot by slot."""
        width = self.roles[seats[0]].width
        return observations[:, seats, :width].reshape(-1, width)

    def blank_actions(self, slots: int) -> Array:
        """Return a batch of joint actions, for ``put`` to fill in."""
        return np.repeat(spaces.zero_action(self.action_space)[None], slots, axis=0)

    def actions(self, joint: Array, seats: Sequence[int]) -> Array:
        """Take the actions of these alike seats out of a batch of joint actions, in the order of ``rows``."""
        space: Any = self.roles[seats[0]].action_space
        flat_actions = joint.reshape(len(joint), len(self.roles), -1)[:, seats, : int(np.prod(space.shape))]
        return flat_actions.reshape(-1, *space.shape).astype(space.dtype)

    def put(self, joint: Array, seats: Sequence[int], actions: Array) -> None:
        """Write the actions of these alike seats into a batch of joint actions. It is the inverse of ``actions``."""
        flat_actions = actions.reshape(len(joint), len(seats), -1)
        joint.reshape(len(joint), len(self.roles), -1)[:, seats, : flat_actions.shape[2]] = flat_actions


def layout_of(observation_space: Space[Any]) -> TeamLayout | None:
    """Return the layout of the team whose observation space this is, or ``None`` for a single agent's."""
    return observation_space.layout if isinstance(observation_space, TeamBox | TeamText) else None
