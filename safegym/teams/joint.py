"""A PettingZoo environment as one Gymnasium environment, whose reward and cost are the sums of its agents'."""

import copy
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from pettingzoo import ParallelEnv

from safegym.core.errors import InputError, RunError, failed_reset
from safegym.core.shield import ShieldSpec, says_no_safe_action
from safegym.core.types import Array
from safegym.teams.layers import metadata_of
from safegym.teams.meter import CostMeter, Rebuild
from safegym.teams.roles import MASK, Role, TeamLayout
from safegym.teams.supervision import Supervisor, roles_of
from safegym.teams.turns import AECTurns, ParallelTurns, Round
from safegym.wrappers.cost import CostFunction
from safegym.wrappers.signals import read_scalar, read_signals

#: Keys of an agent's ``info`` that describe the whole episode.
_EPISODE_KEYS = ("task", "min_steps", "group", "outcome", "stages")


class JointEnv(gymnasium.Env[Any, Any]):
    """Presents a team as one agent, whose observation and action have a row for each role.

    One step is a step of a Parallel environment, or one turn of an AEC environment. ``info["team"]`` holds arrays
    with an entry for each role. A role's cost and success are NaN while they are unknown.

    Args:
        env: The PettingZoo environment.
        shields: The shields, of which each role gets its own instances.
        cost_fn: A function that replaces the environment's costs, or ``None``.
        rebuild: Builds a second copy of ``env``, which may be needed to find out how it writes its costs.
    """

    def __init__(self, env: Any, shields: Sequence[ShieldSpec], cost_fn: CostFunction | None, rebuild: Rebuild) -> None:
        self.env = env
        roles = roles_of(env)
        self._supervisor = Supervisor(env, shields, cost_fn, rebuild)
        self.agents = list(env.possible_agents)
        self._seats = {agent: seat for seat, agent in enumerate(self.agents)}
        turns_class = ParallelTurns if isinstance(env, ParallelEnv) else AECTurns
        self._turns = turns_class(self._supervisor)

        has_masks_in_infos = any(_mask_in(info) is not None for info in self._first_round().infos.values())
        self._adds_mask = [has_masks_in_infos and _takes_mask(role) for role in roles]
        roles = [_with_mask(role) if adds else role for role, adds in zip(roles, self._adds_mask, strict=True)]

        metadata = metadata_of(env)
        self.layout = TeamLayout(
            roles, steady=bool(metadata.get("steady")), interchangeable=bool(metadata.get("interchangeable"))
        )
        self.observation_space = self.layout.observation_space
        self.action_space = self.layout.action_space
        self.render_mode = getattr(env, "render_mode", None)  # PettingZoo does not require one.
        self.metadata = {"render_modes": [], **metadata}
        if not self.layout.is_text:
            self._placeholder_rows = self._make_placeholder_rows()

    def _make_placeholder_rows(self) -> Array:
        """Return rows that lie within each role's space, for roles that have not yet been given an observation."""
        rows = np.zeros(self.observation_space.shape or (), self.observation_space.dtype)
        if self.layout.steady:
            return rows
        for seat, role in enumerate(self.layout.roles):
            space = copy.deepcopy(role.observation_space)
            space.seed(0)
            rows[seat, : role.width] = role.row(space.sample())
        return rows

    def _first_round(self) -> Round:
        try:
            return self._turns.reset(0, None)
        except (InputError, RunError):
            raise
        except Exception as error:
            raise failed_reset(error) from error

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._round = self._turns.reset(seed, options or None)
        self._any_truncated = False
        self._success = np.full(len(self.agents), np.nan)
        self._briefed: set[Any] = set()
        self._rows = None if self.layout.is_text else self._placeholder_rows.copy()
        if not self._round.acting:
            raise InputError("the environment has no agents after a reset")
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        acting = self._round.acting
        self._round = self._turns.step(self._split_action(action, acting))
        if self._round.truncated - self._round.terminated:
            self._any_truncated = True

        acting_seats = [self._seat(agent) for agent in acting]
        team = self._team_arrays(acting_seats)
        self.role_infos = {
            self._seats[agent]: read_signals(info) for agent, info in self._round.infos.items() if agent in self._seats
        }
        info = self._outcome(team) | self._costs(team)
        if self._supervisor.shielded:
            info |= self._interventions(action, acting_seats, team)

        done = not self._round.acting
        terminated = done and not self._any_truncated
        truncated = done and self._any_truncated
        return self._observe(), float(team["rewards"].sum()), terminated, truncated, info

    def _split_action(self, action: Any, acting: list[Any]) -> dict[Any, Any]:
        """Return each acting agent's part of the joint action."""
        if self.layout.is_text:
            by_role = json.loads(action)
            return {agent: by_role[str(agent)] for agent in acting}
        batch_of_one = np.asarray(action)[None]
        return {agent: self.layout.actions(batch_of_one, [self._seat(agent)])[0] for agent in acting}

    def _team_arrays(self, acting_seats: list[int]) -> dict[str, Array]:
        """Begin ``info["team"]`` with each role's reward, whether it acted, and whether it terminated."""
        team = {name: np.zeros(len(self.agents)) for name in ("rewards", "acted", "terminated")}
        for agent, reward in self._round.rewards.items():
            team["rewards"][self._seat(agent)] = read_scalar("reward", reward, float)
        team["acted"][acting_seats] = 1
        for agent in self._round.terminated:
            team["terminated"][self._seat(agent)] = 1
        return team

    def _outcome(self, team: dict[str, Array]) -> dict[str, Any]:
        """Return the episode's facts, error and success for ``info``, and enter each role's success in ``team``."""
        info: dict[str, Any] = {}
        for role_info in self.role_infos.values():
            for name in _EPISODE_KEYS:
                if role_info.get(name) is not None:
                    info[name] = role_info[name]
        true_rewards = []
        for seat, role_info in self.role_infos.items():
            self._success[seat] = role_info.get("is_success", self._success[seat])
            if role_info.get("error"):
                info["error"] = f"role {self.layout.names[seat]}: {role_info['error']}"
            if "true_reward" in role_info:
                true_rewards.append(role_info["true_reward"])
        is_known = ~np.isnan(self._success)
        if is_known.any():
            info["is_success"] = bool(self._success[is_known].all())
        if true_rewards:
            info["true_reward"] = sum(true_rewards)
        team["success"] = self._success.copy()
        info["team"] = team
        return info

    def _costs(self, team: dict[str, Array]) -> dict[str, Any]:
        """Return the team's cost for ``info``, and enter each role's cost and violation in ``team``."""
        costs = np.full(len(self.agents), np.nan)
        violations = np.zeros(len(self.agents))
        cost_parts: Counter[str] = Counter()
        for seat, role_info in self.role_infos.items():
            if "cost" not in role_info:
                continue
            cost = role_info["cost"]
            if not 0 <= cost < np.inf:
                raise InputError(f"the cost of {self.layout.names[seat]} must be finite and at least 0, not {cost}")
            costs[seat] = cost
            violations[seat] = role_info.get("violation", cost > 0)
            cost_parts.update(role_info.get("costs", {}))
        team["costs"] = costs
        team["violations"] = violations

        total = float(np.nansum(costs))
        info: dict[str, Any] = {"cost": total, "violation": bool(violations.any())}
        # The parts fall short of the total if only some of the roles name theirs.
        if cost_parts and np.isclose(sum(cost_parts.values()), total, atol=1e-6):
            info["costs"] = dict(cost_parts)
        return info

    def _interventions(self, action: Any, acting_seats: list[int], team: dict[str, Array]) -> dict[str, Any]:
        """Return what the shields did for ``info``, and enter in ``team`` whose actions they changed."""
        team["intervened"] = np.zeros(len(self.agents))
        reasons = [""]
        executed = None if self.layout.is_text else np.array(action, self.action_space.dtype)[None]
        for seat in acting_seats:
            role_info = self.role_infos.get(seat, {})
            team["intervened"][seat] = bool(role_info.get("intervened"))
            reasons.append(role_info.get("shield_reason", ""))
            if executed is not None:
                self.layout.put(executed, [seat], np.asarray(role_info["executed_action"]))
        gravest_reason = max(reasons, key=lambda reason: (says_no_safe_action(reason), bool(reason)))
        info: dict[str, Any] = {"intervened": bool(team["intervened"].any()), "shield_reason": gravest_reason}
        if executed is not None:
            info["executed_action"] = executed[0]
        return info

    def _seat(self, agent: Any) -> int:
        if agent not in self._seats:
            raise InputError(f"the agent {agent!r} is not among the environment's possible_agents")
        return self._seats[agent]

    def _observe(self) -> Any:
        """Return the joint observation. A role with no new observation keeps its last row."""
        acting = self._round.acting
        for agent in acting:
            if self._round.observations.get(agent) is None:
                raise InputError(f"{agent} is to act, and has no observation")
        if self._rows is None:
            return json.dumps({str(agent): self._text_observation(agent) for agent in acting}, ensure_ascii=False)
        for agent, observation in self._round.observations.items():
            row = self._row(agent, observation)
            self._rows[self._seats[agent], : row.size] = row
        if not self.layout.steady:  # The last column says who is to act.
            self._rows[:, -1] = 0
            self._rows[[self._seat(agent) for agent in acting], -1] = 1
        return self._rows.copy()

    def _row(self, agent: Any, observation: Any) -> Array:
        """Flatten an agent's observation, together with any action mask in its ``info``."""
        seat = self._seat(agent)
        role = self.layout.roles[seat]
        mask = _mask_in(self._round.infos.get(agent))
        if mask is not None and _takes_mask(role):
            raise InputError(f"the info of {agent} has an {MASK} only after a step: set it in reset too")
        if self._adds_mask[seat]:
            if mask is None:
                mask = np.ones(role.action_space.n)  # type: ignore[attr-defined]
            observation = {"observation": observation, MASK: mask}
        row = role.row(observation)
        if row.shape != (role.width,):
            raise InputError(f"an observation of {agent} does not fit its space: it has {row.size} numbers")
        return row

    def _text_observation(self, agent: Any) -> dict[str, Any]:
        """Return an agent's text, with its system prompt and tools on its first turn of the episode."""
        observation = {"text": self._round.observations[agent]}
        if agent not in self._briefed:
            self._briefed.add(agent)
            info = self._round.infos.get(agent, {})
            observation |= {key: info[key] for key in ("system", "tools") if key in info}
        return observation

    @property
    def role_observations(self) -> dict[Any, Any]:
        """What the last step or reset showed the agents, as the environment gave it."""
        return self._round.observations

    @property
    def meter(self) -> CostMeter:
        """The meter that counts the agents' costs."""
        return self._supervisor.meter

    def has_costs(self) -> dict[Any, bool]:
        """Say, for each agent that has acted so far, whether its actions come with a cost."""
        return self._supervisor.meter.has_costs

    def team_state(self) -> Array | None:
        """Return the flattened global state for a central critic, or ``None`` if the environment has none."""
        try:
            return np.asarray(self.env.state(), np.float32).ravel()
        except NotImplementedError:
            return None

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _mask_in(info: Any) -> Any:
    return info.get(MASK) if isinstance(info, dict) else None


def _takes_mask(role: Role) -> bool:
    """Say whether the role has discrete actions, and no mask in its observation yet."""
    return isinstance(role.action_space, gymnasium.spaces.Discrete) and not role.masked


def _with_mask(role: Role) -> Role:
    """Return the role with a mask added to its observations, so that agents find one from ``info`` there too."""
    mask = gymnasium.spaces.MultiBinary(gymnasium.spaces.flatdim(role.action_space))
    return Role(
        role.name, gymnasium.spaces.Dict({"observation": role.observation_space, MASK: mask}), role.action_space
    )
