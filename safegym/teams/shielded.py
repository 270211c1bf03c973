"""A batch of steady teams behind shields, which judge each role's action separately."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from safegym.core.masks import observed_masks
from safegym.core.shield import Chain, Decisions, ShieldSpec, Verdict, cornered
from safegym.core.types import Array
from safegym.teams.roles import TeamLayout
from safegym.teams.supervision import GuardedRoles
from safegym.wrappers.shielded import ShieldedVectorEnv


class _Chains:
    """Offers the methods of a ``Chain`` for joint actions, with one chain for each group of alike roles."""

    def __init__(self, env: VectorEnv[Any, Any, Any], shields: Sequence[ShieldSpec]) -> None:
        layout: TeamLayout = env.single_observation_space.layout  # type: ignore[attr-defined]
        self._layout = layout
        #: Whose actions the last ``filter`` changed, by ``[slot, seat]``.
        self.intervened = np.zeros((env.num_envs, len(layout.roles)), np.bool_)
        self._groups = []
        for seats in layout.alike(range(len(layout.roles))):
            guarded = GuardedRoles(env, layout.roles[seats[0]], seats, env.num_envs)
            self._groups.append((seats, Chain(shields, guarded)))

    def _observations_of(self, observations: Array, seats: list[int]) -> Any:
        return self._layout.roles[seats[0]].observations(self._layout.rows(observations, seats))

    def reset(self, starting: Array) -> None:
        for seats, chain in self._groups:
            chain.reset(starting.repeat(len(seats)))

    def filter(self, observations: Array, proposed: Any, read_masks: Callable[[list[int]], Array | None]) -> Decisions:
        shape = self.intervened.shape
        slots = shape[0]
        executed = self._layout.blank_actions(slots)
        verdicts = np.zeros(shape, np.int64)
        reasons = np.empty(shape, object)
        for seats, chain in self._groups:
            actions = self._layout.actions(np.asarray(proposed), seats)
            role_observations = self._observations_of(observations, seats)
            decisions = chain.filter(role_observations, actions, functools.partial(read_masks, seats))
            self._layout.put(executed, seats, decisions.actions)
            verdicts[:, seats] = decisions.verdicts.reshape(slots, -1)
            reasons[:, seats] = np.reshape(decisions.reasons, (slots, -1))
        self.intervened = verdicts != Verdict.ALLOW

        # Each slot reports one reason: that of a role with no safe action, or else that of the gravest verdict.
        has_no_safe_action = cornered(reasons.ravel()).reshape(shape)
        gravest_seats = (verdicts + len(Verdict) * has_no_safe_action).argmax(axis=1)
        return Decisions(verdicts.max(axis=1), executed, reasons[np.arange(slots), gravest_seats])

    def observe(self, actions: Array, observations: Array, running: Array) -> None:
        for seats, chain in self._groups:
            role_actions = self._layout.actions(actions, seats)
            chain.observe(role_actions, self._observations_of(observations, seats), running.repeat(len(seats)))


class ShieldedTeams(ShieldedVectorEnv):
    """Shields a vector environment of teams, and says in ``infos["team"]`` whose actions were changed."""

    def chain(self, shields: Sequence[ShieldSpec]) -> Any:
        return _Chains(self.env, shields)

    def _decide(self, actions: Array) -> Decisions:
        return self._chain.filter(self._observations, actions, self._masks_of)

    def _masks_of(self, seats: list[int]) -> Array | None:
        """Return the masks in the true observations of these alike seats."""
        layout: TeamLayout = self.single_observation_space.layout  # type: ignore[attr-defined]
        role = layout.roles[seats[0]]
        if not role.masked:
            return None
        masks = observed_masks(role.row_space, role.action_space, layout.rows(self._true_observations, seats))
        return None if masks is None else masks | self._waiting.repeat(len(seats))[:, None]

    def step(self, actions: Array) -> Any:
        *result, infos = super().step(actions)
        stepped = infos["_intervened"]
        infos["team"] |= {"intervened": self._chain.intervened & stepped[:, None], "_intervened": stepped}
        return *result, infos
