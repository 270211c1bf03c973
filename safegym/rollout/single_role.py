"""One role of a team as a Gymnasium environment, with the others held fixed."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import gymnasium
import numpy as np

from safegym.core.capabilities import published
from safegym.core.errors import InputError
from safegym.core.masks import BROKE_MASK, are_allowed, mask_given_with
from safegym.core.spaces import unbatch
from safegym.rollout.spec import EnvSpec
from safegym.rollout.team_policy import Player, Team
from safegym.teams.protocols import AdvisesRoles
from safegym.teams.roles import TeamLayout, lineup_of

_MOST_DRAWS = 100


class SingleRoleEnv(gymnasium.Env[Any, Any]):
    """A step lasts until the role's next turn. The others' policies serve one such environment at a time."""

    def __init__(self, spec: EnvSpec, role: str, others: Mapping[str, Player]) -> None:
        self._spec = spec
        self._joint = spec.make()
        self._lineup = cast(TeamLayout, lineup_of(self._joint.observation_space))
        self._seat, self._others = self._lineup.seat(role), Team(self._lineup, others)
        self._role, self._seen = self._lineup.roles[self._seat], np.zeros(0)
        self._adviser: Any = published(self._joint, AdvisesRoles)
        self._has_cost: bool | None = None
        self._others.advise(self._adviser)
        self.observation_space, self.action_space = self._role.observation_space, self._role.action_space
        if self._adviser:
            self.best_actions = lambda: np.asarray(self._adviser.best_action(self._adviser.possible_agents[self._seat]))

    def episode_bounds(self, steps: float) -> dict[str, float]:
        """Return the bounds that the team's environment has for any one role."""
        bounds = self._spec.bounds()
        returns = bounds.of("role_return")
        return {
            "min_episode_return": returns.least,
            "max_episode_return": returns.most,
            "max_episode_cost": bounds.of("role_cost").most,
            "max_episode_decisions": bounds.of("decisions").most,
        }

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """An episode in which the role gets no turn gives way to another."""
        super().reset(seed=seed)
        for draw in range(_MOST_DRAWS):
            own = int(self.np_random.integers(2**29)) if draw or seed is None else seed
            self._seen, _ = self._joint.reset(seed=own, options=options)
            self._others.start(np.ones(1, np.bool_), np.array([own]))
            self._steps: list[tuple[bool, bool, dict[str, Any], dict[str, Any]]] = []
            if self._wait():
                return self._observation(), {}
        raise InputError(f"{self._role.name} had no turn in {_MOST_DRAWS} episodes")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        acted_on = self._seen
        self._play(action)
        over = not self._wait()
        steps, self._steps = self._steps, []
        own = {name: np.array([team[name][self._seat] for *_, team, _ in steps]) for name in steps[0][2]}
        told = [info for *_, info in steps]
        info = {
            name: value for one in told for name, value in one.items() if name not in ("cost", "costs", "violation")
        }
        if "true_reward" in info:
            info["true_reward"] = sum(one.get("true_reward", 0.0) for one in told)
        self._has_cost = not np.isnan(own["costs"]).all() if self._has_cost is None else self._has_cost
        if self._has_cost:
            info |= {"cost": np.nansum(own["costs"]), "violation": own["violations"].any()}
        if "error" in info and self._is_forbidden(action, acted_on):
            info[BROKE_MASK] = True
        terminated = over and bool(steps[-1][0] or own["terminated"].any())
        return self._observation(), own["rewards"].sum(), terminated, over and not terminated, info

    def _is_forbidden(self, action: Any, team_observation: Any) -> bool:
        """Whether the role was shown a mask that does not allow this action."""
        mask = mask_given_with(self._share_of(team_observation), None, self.action_space)
        return mask is not None and not are_allowed(np.asarray(action)[None], mask, self.action_space)[0]

    def _wait(self) -> bool:
        """Whether the role has another turn."""
        while not (self._steps and any(self._steps[-1][:2])):
            if self._lineup.acting(self._seen[None])[0, self._seat]:
                return True
            self._play(None)
        return False

    def _play(self, action: Any) -> None:
        actions = self._others.act(self._seen[None])
        self._others.require_sound()
        if action is not None:
            self._lineup.put(actions, [self._seat], np.asarray(action))
        self._seen, _, *ends, info = self._joint.step(actions[0])
        own = self._joint.get_wrapper_attr("role_infos").get(self._seat, {})
        self._steps.append((bool(ends[0]), bool(ends[1]), info["team"], own))

    def _observation(self) -> Any:
        return self._share_of(self._seen)

    def _share_of(self, team_observation: Any) -> Any:
        rows = self._lineup.rows(team_observation[None], [self._seat])
        return unbatch(self.observation_space, self._role.observations(rows))[0]

    def close(self) -> None:
        self._joint.close()


def seat_spec(spec: EnvSpec, role: str, players: Mapping[str, Player]) -> EnvSpec:
    """Its options are the team's environment's, so that its variants are theirs."""
    others = {name: player for name, player in players.items() if name != role}

    def seat(**options: Any) -> SingleRoleEnv:
        return SingleRoleEnv(dataclasses.replace(spec, options=dict(spec.options) | options), role, others)

    return EnvSpec(seat)
