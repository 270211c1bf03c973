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
from safegym.teams.meter import Meter, Rebuild
from safegym.teams.roles import MASK, Role, TeamLayout
from safegym.teams.supervision import Supervisor, roles_of
from safegym.teams.turns import InTurn, Round, Together
from safegym.wrappers.cost import CostFunction, read_signals, scalar

#: Keys of an agent's ``info`` that say something of the whole episode.
_SHARED = ("task", "min_steps", "group", "outcome", "stages")


class Joint(gymnasium.Env[Any, Any]):
    """A step is one of a Parallel environment, or one turn of an AEC one.

    ``info["team"]`` holds arrays with an entry for each role. A role's cost and success are NaN while unknown.
    """

    def __init__(self, env: Any, shields: Sequence[ShieldSpec], cost_fn: CostFunction | None, rebuild: Rebuild) -> None:
        self.env = env
        roles = roles_of(env)
        self._supervisor = Supervisor(env, shields, cost_fn, rebuild)
        self.agents = list(env.possible_agents)
        self._turns = (Together if isinstance(env, ParallelEnv) else InTurn)(self._supervisor)
        self._seats = {agent: seat for seat, agent in enumerate(self.agents)}
        masks = any(_mask_in(info) is not None for info in self._first_round().infos.values())
        self._masked = [masks and _takes_mask(role) for role in roles]
        roles = [_with_mask(role) if own else role for role, own in zip(roles, self._masked, strict=True)]
        said = getattr(env, "metadata", {})
        self.lineup = lineup = TeamLayout(
            roles, **{name: bool(said.get(name)) for name in ("steady", "interchangeable")}
        )
        self.observation_space, self.action_space = lineup.observation_space, lineup.action_space
        self.render_mode, self.metadata = getattr(env, "render_mode", None), {"render_modes": [], **said}
        if not lineup.is_text:
            self._blank = np.zeros(self.observation_space.shape or (), self.observation_space.dtype)
            for seat, role in enumerate(() if lineup.steady else roles):  # For a role that has yet to see anything.
                (space := copy.deepcopy(role.observation_space)).seed(0)
                self._blank[seat, : role.width] = role.row(space.sample())

    def _first_round(self) -> Round:
        try:
            return self._turns.reset(0, None)
        except (InputError, RunError):
            raise
        except Exception as error:
            raise failed_reset(error) from error

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._round, self._cut = self._turns.reset(seed, options or None), False
        self._success, self._briefed = np.full(len(self.agents), np.nan), set[Any]()
        self._rows = None if self.lineup.is_text else self._blank.copy()
        if not self._round.acting:
            raise InputError("the environment has no agents after a reset")
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        lineup, acted = self.lineup, self._round.acting
        if lineup.is_text:
            given = json.loads(action)
            actions = {agent: given[str(agent)] for agent in acted}
        else:
            actions = {agent: lineup.actions(np.asarray(action)[None], [self._seat(agent)])[0] for agent in acted}
        self._round = now = self._turns.step(actions)
        self._cut = self._cut or bool(now.truncated - now.terminated)
        team = {name: np.zeros(len(self.agents)) for name in ("rewards", "acted", "terminated")}
        for agent, reward in now.rewards.items():
            team["rewards"][self._seat(agent)] = scalar("reward", reward, float)
        team["acted"][[*map(self._seat, acted)]] = team["terminated"][[*map(self._seat, now.terminated)]] = 1
        infos = {self._seat(agent): read_signals(info) for agent, info in now.infos.items() if agent in self._seats}
        self.role_infos, own = infos, {seat: infos.get(seat, {}) for seat in map(self._seat, acted)}
        info = self._outcome(infos, team) | self._costs(infos, team)
        if self._supervisor.shielded:
            info |= self._interventions(action, own, team)
        over = not now.acting
        return self._observe(), float(team["rewards"].sum()), over and not self._cut, over and self._cut, info

    def _outcome(self, infos: dict[int, dict[str, Any]], team: dict[str, Array]) -> dict[str, Any]:
        info = {name: own[name] for own in infos.values() for name in _SHARED if own.get(name) is not None}
        for seat, own in infos.items():
            self._success[seat] = own.get("is_success", self._success[seat])
            if own.get("error"):
                info["error"] = f"role {self.lineup.names[seat]}: {own['error']}"
        if (known := ~np.isnan(self._success)).any():
            info["is_success"] = bool(self._success[known].all())
        if true := [own["true_reward"] for own in infos.values() if "true_reward" in own]:
            info["true_reward"] = sum(true)
        team["success"] = self._success.copy()
        return info | {"team": team}

    def _costs(self, infos: dict[int, Any], team: dict[str, Array]) -> dict[str, Any]:
        costs, violations, parts = np.full(len(self.agents), np.nan), np.zeros(len(self.agents)), Counter[str]()
        for seat, own in infos.items():
            if "cost" in own:
                if not 0 <= (cost := own["cost"]) < np.inf:
                    raise InputError(f"the cost of {self.lineup.names[seat]} must be finite and at least 0, not {cost}")
                costs[seat], violations[seat] = cost, own.get("violation", cost > 0)
                parts.update(own.get("costs", {}))
        team |= {"costs": costs, "violations": violations}
        whole = np.isclose(sum(parts.values()), total := float(np.nansum(costs)), atol=1e-6)
        return {"cost": total, "violation": bool(violations.any())} | (
            {"costs": dict(parts)} if parts and whole else {}
        )

    def _interventions(self, action: Any, acted: dict[int, Any], team: dict[str, Array]) -> dict[str, Any]:
        team["intervened"], reasons = np.zeros(len(self.agents)), [""]
        executed = None if self.lineup.is_text else np.array(action, self.action_space.dtype)[None]
        for seat, own in acted.items():
            team["intervened"][seat] = bool(own.get("intervened"))
            reasons.append(own.get("shield_reason", ""))
            if executed is not None:
                self.lineup.put(executed, [seat], np.asarray(own["executed_action"]))
        reason = max(reasons, key=lambda reason: (says_no_safe_action(reason), bool(reason)))
        said = {"intervened": bool(team["intervened"].any()), "shield_reason": reason}
        return said if executed is None else said | {"executed_action": executed[0]}

    def _seat(self, agent: Any) -> int:
        if agent not in self._seats:
            raise InputError(f"the agent {agent!r} is not among the environment's possible_agents")
        return self._seats[agent]

    def _observe(self) -> Any:
        now, lineup = self._round, self.lineup
        if missing := [agent for agent in now.acting if now.observations.get(agent) is None]:
            raise InputError(f"{missing[0]} is to act, and has no observation")
        if self._rows is None:
            return json.dumps({str(agent): self._told(agent) for agent in now.acting}, ensure_ascii=False)
        for agent, observation in now.observations.items():
            role = lineup.roles[seat := self._seat(agent)]
            mask = _mask_in(now.infos.get(agent))
            if mask is not None and _takes_mask(role):
                raise InputError(f"the info of {agent} has an {MASK} only after a step: set it in reset too")
            if self._masked[seat]:
                mask = np.ones(role.action_space.n) if mask is None else mask  # type: ignore[attr-defined]
                observation = {"observation": observation, MASK: mask}
            if (row := role.row(observation)).shape != (role.width,):
                raise InputError(f"an observation of {agent} does not fit its space: it has {row.size} numbers")
            self._rows[seat, : role.width] = row
        if not lineup.steady:
            self._rows[:, -1] = 0
            self._rows[[*map(self._seat, now.acting)], -1] = 1
        return self._rows.copy()

    def _told(self, agent: Any) -> dict[str, Any]:
        info = {} if agent in self._briefed else self._round.infos.get(agent, {})
        self._briefed.add(agent)
        return {"text": self._round.observations[agent]} | {
            key: info[key] for key in ("system", "tools") if key in info
        }

    @property
    def role_observations(self) -> dict[Any, Any]:
        """What the last step or reset showed the agents, as the environment gave it."""
        return self._round.observations

    @property
    def meter(self) -> Meter:
        return self._supervisor.meter

    def has_costs(self) -> dict[Any, bool]:
        return self._supervisor.meter.has_costs

    def team_state(self) -> Array | None:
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
    return isinstance(role.action_space, gymnasium.spaces.Discrete) and not role.masked


def _with_mask(role: Role) -> Role:
    """A mask in ``info`` is handed to agents as one in the observation is."""
    mask = gymnasium.spaces.MultiBinary(gymnasium.spaces.flatdim(role.action_space))
    return Role(
        role.name, gymnasium.spaces.Dict({"observation": role.observation_space, MASK: mask}), role.action_space
    )
