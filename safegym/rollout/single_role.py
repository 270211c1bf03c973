"""One role of a team as a Gymnasium environment, with the others held fixed."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np

from safegym.core.capabilities import published
from safegym.core.errors import InputError
from safegym.core.masks import BROKE_MASK, are_allowed, mask_given_with
from safegym.core.spaces import unbatch
from safegym.core.types import Array
from safegym.rollout.spec import EnvSpec
from safegym.rollout.team_policy import Player, Team
from safegym.teams.protocols import AdvisesRoles
from safegym.teams.roles import TeamLayout, layout_of

#: How many episodes a reset tries, in search of one in which the role gets a turn.
_MOST_RESETS = 100
_REDRAWN_SEEDS = 2**29
#: These keys of a role's ``info`` give way to the totals over all steps since its last turn.
_COST_KEYS = ("cost", "costs", "violation")


class _TeamStep(NamedTuple):
    """One step of the team's joint environment."""

    terminated: bool
    truncated: bool
    by_seat: dict[str, Array]  #: The rewards, the costs and so on, each with a value for every seat.
    role_info: dict[str, Any]  #: The ``info`` of the one role.


class SingleRoleEnv(gymnasium.Env[Any, Any]):
    """The environment that one role faces. A step lasts until that role's next turn.

    Args:
        spec: The team's environment.
        role: The name of the role.
        others: The players of all other roles. Their policies can serve only one such environment at a time.
    """

    def __init__(self, spec: EnvSpec, role: str, others: Mapping[str, Player]) -> None:
        self._spec = spec
        self._joint_env = spec.make()
        self._layout = cast(TeamLayout, layout_of(self._joint_env.observation_space))
        self._seat = self._layout.seat(role)
        self._role = self._layout.roles[self._seat]
        self.observation_space = self._role.observation_space
        self.action_space = self._role.action_space

        self._adviser: Any = published(self._joint_env, AdvisesRoles)
        self._others = Team(self._layout, others)
        self._others.join_single(self._adviser)
        if self._adviser:  # Only then does this environment publish ``best_actions``.
            self.best_actions = self._advised_action

        self._joint_observation = np.zeros(0)
        self._unreported_steps: list[_TeamStep] = []
        self._has_cost: bool | None = None  #: Whether the role reports a cost, which is known after its first step.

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
        """Begin an episode, and play up to the role's first turn. An episode with no such turn gives way to another."""
        super().reset(seed=seed)
        for attempt in range(_MOST_RESETS):
            if seed is None or attempt > 0:
                seed = int(self.np_random.integers(_REDRAWN_SEEDS))
            self._joint_observation, _ = self._joint_env.reset(seed=seed, options=options)
            self._others.start(np.ones(1, np.bool_), np.array([seed]))
            self._unreported_steps = []
            if self._play_until_turn():
                return self._role_observation(self._joint_observation), {}
        raise InputError(f"{self._role.name} had no turn in {_MOST_RESETS} episodes")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take the role's action, and play up to its next turn. The reward and the cost are sums over those steps."""
        acted_on = self._joint_observation
        self._step_team(action)
        done = not self._play_until_turn()
        steps = self._unreported_steps
        self._unreported_steps = []

        signals = {name: np.array([step.by_seat[name][self._seat] for step in steps]) for name in steps[0].by_seat}
        info = _merged_info([step.role_info for step in steps])
        if self._has_cost is None:
            self._has_cost = not np.isnan(signals["costs"]).all()
        if self._has_cost:
            info["cost"] = np.nansum(signals["costs"])
            info["violation"] = signals["violations"].any()
        if "error" in info and self._is_forbidden(action, acted_on):
            info[BROKE_MASK] = True

        terminated = done and bool(steps[-1].terminated or signals["terminated"].any())
        truncated = done and not terminated
        return self._role_observation(self._joint_observation), signals["rewards"].sum(), terminated, truncated, info

    def close(self) -> None:
        """Close the team's environment."""
        self._joint_env.close()

    def _play_until_turn(self) -> bool:
        """Let the others play, and return whether the role gets another turn before the episode ends."""
        while not self._has_ended():
            if self._layout.acting(self._joint_observation[None])[0, self._seat]:
                return True
            self._step_team(None)
        return False

    def _has_ended(self) -> bool:
        if not self._unreported_steps:
            return False
        last_step = self._unreported_steps[-1]
        return last_step.terminated or last_step.truncated

    def _step_team(self, action: Any) -> None:
        """Step the joint environment. ``action`` is the role's, or ``None`` if it is not its turn."""
        joint_actions = self._others.act(self._joint_observation[None])
        self._others.require_sound()
        if action is not None:
            self._layout.put(joint_actions, [self._seat], np.asarray(action))
        self._joint_observation, _, terminated, truncated, info = self._joint_env.step(joint_actions[0])
        role_info = self._joint_env.get_wrapper_attr("role_infos").get(self._seat, {})
        self._unreported_steps.append(_TeamStep(bool(terminated), bool(truncated), info["team"], role_info))

    def _role_observation(self, joint_observation: Array) -> Any:
        rows = self._layout.rows(joint_observation[None], [self._seat])
        return unbatch(self.observation_space, self._role.observations(rows))[0]

    def _is_forbidden(self, action: Any, joint_observation: Array) -> bool:
        """Whether the role was shown a mask that does not allow this action."""
        mask = mask_given_with(self._role_observation(joint_observation), None, self.action_space)
        return mask is not None and not are_allowed(np.asarray(action)[None], mask, self.action_space)[0]

    def _advised_action(self) -> Array:
        return np.asarray(self._adviser.best_action(self._adviser.possible_agents[self._seat]))


def _merged_info(infos: list[dict[str, Any]]) -> dict[str, Any]:
    """Return one ``info`` for several steps: the latest value of each key, with the sum of ``true_reward``."""
    merged: dict[str, Any] = {}
    for info in infos:
        merged |= {key: value for key, value in info.items() if key not in _COST_KEYS}
    if "true_reward" in merged:
        merged["true_reward"] = sum(info.get("true_reward", 0.0) for info in infos)
    return merged


def seat_spec(spec: EnvSpec, role: str, players: Mapping[str, Player]) -> EnvSpec:
    """Return the recipe of a role's ``SingleRoleEnv``. A variant's options go to the team's environment."""
    others = {name: player for name, player in players.items() if name != role}

    def seat(**options: Any) -> SingleRoleEnv:
        return SingleRoleEnv(dataclasses.replace(spec, options=dict(spec.options) | options), role, others)

    return EnvSpec(seat)
