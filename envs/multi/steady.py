"""A batched simulator of agents that all act on every step, as a PettingZoo environment and as a batch of teams."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np
from pettingzoo import ParallelEnv

from safegym.core import spaces
from safegym.core.capabilities import Shape
from safegym.core.errors import InputError
from safegym.core.types import Array, Tensors
from safegym.envs.batched import SimulatorStep, Vector, build_simulator
from safegym.envs.drawing import draw
from safegym.envs.states import StateSimulator
from safegym.teams.roles import Role, TeamLayout


class Played(NamedTuple):
    """Arrays are ``[slot, seat]``, but for ``terminated``, which holds for all seats of a slot."""

    observations: Array
    rewards: Array
    costs: Array | None  #: ``None`` if the environment was given none.
    terminated: Array
    parts: dict[str, Array] = {}  # noqa: RUF012
    success: Array | None = None


class TeamSimulator(StateSimulator):
    def seat(self, roles: Sequence[Role], *, interchangeable: bool = False) -> None:
        self.lineup = TeamLayout(roles, steady=True, interchangeable=interchangeable)
        self.observation_space, self.action_space = self.lineup.observation_space, self.lineup.action_space

    @abstractmethod
    def play(self, actions: Array) -> Played: ...

    @abstractmethod
    def best_actions(self) -> Array: ...

    def team_state(self) -> Array:
        return self.states.astype(np.float32)

    def step(self, actions: Array) -> SimulatorStep:
        played, ones = self.play(actions), np.ones(len(self.lineup.roles))
        costs = np.full(played.rewards.shape, np.nan) if played.costs is None else played.costs
        team = {"rewards": played.rewards, "costs": costs}
        infos: dict[str, Any] = {"cost": np.zeros(len(costs)) if played.costs is None else costs @ ones, "team": team}
        if played.parts:
            infos["costs"] = {name: own @ ones for name, own in played.parts.items()}
        if played.success is not None:
            team["success"], infos["is_success"] = played.success, played.success.all(axis=1)
        return played.observations, played.rewards @ ones, played.terminated, infos


def unit_box(features: int, low: float = 0.0) -> gymnasium.spaces.Box:
    return gymnasium.spaces.Box(low, 1, (features,), np.float32)


class Teams(Vector):
    """Observations are ``[team, agent, feature]``. Rewards and costs are sums; ``info["team"]`` has each agent's."""

    def best_actions(self) -> Array:
        return self._simulator.best_actions()

    def team_state(self) -> Array:
        return self._simulator.team_state()


class Steady(ParallelEnv[str, Any, Any]):
    kind: ClassVar[type[TeamSimulator]]
    batched_teams: ClassVar[type[Teams]]

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        self._simulator = simulator = build_simulator(self.kind, 1, render_mode, options)
        self._lineup, self.render_mode, self.feature_names = simulator.lineup, render_mode, simulator.feature_names
        self.possible_agents, self.agents = [*self._lineup.names], list[str]()
        self.observation_spaces = {role.name: role.observation_space for role in self._lineup.roles}
        self.action_spaces = {role.name: role.action_space for role in self._lineup.roles}
        self.state_space = gymnasium.spaces.Box(-np.inf, np.inf, simulator.team_state().shape[1:], np.float32)
        self.metadata = {"name": type(self).__name__, "render_modes": ["rgb_array"], "render_fps": simulator.fps}
        self.metadata |= {"steady": True, "interchangeable": self._lineup.interchangeable}

    def observation_space(self, agent: str) -> gymnasium.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gymnasium.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        simulator, self.agents = self._simulator, self.possible_agents[:]
        simulator.reset(simulator.slots, [seed], {}, observations := simulator.empty_observations())
        return self._by_agent(observations), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> Any:
        if not self.agents:
            raise gymnasium.error.ResetNeeded("the episode is over: call reset")
        joint = self._lineup.blank_actions(1)
        for seat, role in enumerate(self._lineup.roles):
            if role.name not in actions:
                raise InputError(f"there is no action for {role.name}")
            own, invalid = spaces.ActionFormat(role.action_space)([actions[role.name]], 1)
            if invalid.any():
                raise InputError(f"the action of {role.name} is not in {role.action_space}")
            self._lineup.put(joint, [seat], own)
        played, agents = self._simulator.play(self._simulator.check_actions(joint)), self.agents
        infos: dict[str, dict[str, Any]] = {}
        for seat, agent in enumerate(agents):
            infos[agent] = {} if played.costs is None else {"cost": float(played.costs[0, seat])}
            if played.parts:
                infos[agent]["costs"] = {name: float(own[0, seat]) for name, own in played.parts.items()}
            if played.success is not None:
                infos[agent]["is_success"] = bool(played.success[0, seat])
        over, rewards = bool(played.terminated[0]), dict(zip(agents, played.rewards[0].tolist(), strict=True))
        self.agents = [] if over else agents
        ends = dict.fromkeys(agents, over), dict.fromkeys(agents, False)
        return self._by_agent(played.observations), rewards, *ends, infos

    def _by_agent(self, observations: Array) -> dict[str, Array]:
        return {role.name: observations[0, seat, : role.width].copy() for seat, role in enumerate(self._lineup.roles)}

    def best_action(self, agent: str) -> Any:
        return self._lineup.actions(self._simulator.best_actions(), [self._lineup.seat(agent)])[0]

    def state(self) -> Array:
        return self._simulator.team_state()[0]

    def render(self) -> Any:
        return draw(self.scene(), self._simulator.extent) if self.render_mode else None

    def scene(self) -> list[Shape]:
        return self._simulator.scene(0)

    def get_state(self) -> Tensors:
        return self._simulator.get_state()

    def set_state(self, state: Tensors) -> None:
        self._simulator.set_state(state)
