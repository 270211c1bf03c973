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


class TeamStep(NamedTuple):
    """What one step of a ``TeamSimulator`` gives. Arrays are indexed by ``[slot, agent]``, unless said otherwise.

    Attributes:
        observations: Each agent's features along a third axis, padded to the length of the longest.
        rewards: Each agent's reward.
        costs: Each agent's cost, or ``None`` if the environment was given no costs.
        terminated: For each slot, whether the episode has ended. It ends for all agents together.
        cost_parts: The costs split by name, if they have parts.
        success: Whether each agent has succeeded so far, if the task says so.
    """

    observations: Array
    rewards: Array
    costs: Array | None
    terminated: Array
    cost_parts: dict[str, Array] = {}  # noqa: RUF012
    success: Array | None = None


class TeamSimulator(StateSimulator):
    """A simulator with a team in each slot. A subclass calls ``set_roles`` when it is built, and writes ``play``."""

    def set_roles(self, roles: Sequence[Role], *, interchangeable: bool = False) -> None:
        """Declare the agents, and derive the team's joint spaces from theirs.

        Args:
            roles: The agents' names and spaces, in the order of the arrays' agent axis.
            interchangeable: Whether any agent's policy can stand in for any other's.
        """
        self.layout = TeamLayout(roles, steady=True, interchangeable=interchangeable)
        self.observation_space = self.layout.observation_space
        self.action_space = self.layout.action_space

    @abstractmethod
    def play(self, actions: Array) -> TeamStep:
        """Advance every slot by its agents' actions, which are indexed by ``[slot, agent]``."""

    @abstractmethod
    def best_actions(self) -> Array:
        """Return what the agent ``intended`` does now, indexed by ``[slot, agent]``."""

    def team_state(self) -> Array:
        """Return each slot's global state, which a centralised critic sees."""
        return self.states.astype(np.float32)

    def step(self, actions: Array) -> SimulatorStep:
        """Step each team as one agent, whose reward and cost are sums. ``info["team"]`` keeps each agent's share."""
        result = self.play(actions)
        ones = np.ones(len(self.layout.roles))  # A product with this sums over the agents.
        if result.costs is None:
            agent_costs = np.full(result.rewards.shape, np.nan)
            team_costs = np.zeros(len(agent_costs))
        else:
            agent_costs = result.costs
            team_costs = agent_costs @ ones
        by_agent = {"rewards": result.rewards, "costs": agent_costs}
        infos: dict[str, Any] = {"cost": team_costs, "team": by_agent}
        if result.cost_parts:
            infos["costs"] = {name: costs @ ones for name, costs in result.cost_parts.items()}
        if result.success is not None:
            by_agent["success"] = result.success
            infos["is_success"] = result.success.all(axis=1)
        return result.observations, result.rewards @ ones, result.terminated, infos


def unit_box(features: int, low: float = 0.0) -> gymnasium.spaces.Box:
    """Return the space of so many ``float32`` numbers from ``low`` to 1."""
    return gymnasium.spaces.Box(low, 1, (features,), np.float32)


class TeamVector(Vector):
    """A ``TeamSimulator`` as a Gymnasium vector environment, with one team in each slot.

    Observations are indexed by ``[team, agent, feature]``. Rewards and costs are sums over a team, and
    ``info["team"]`` has each agent's.
    """

    def best_actions(self) -> Array:
        return self._simulator.best_actions()

    def team_state(self) -> Array:
        return self._simulator.team_state()


def _agent_info(result: TeamStep, index: int) -> dict[str, Any]:
    """Return the info of one agent of the first slot."""
    info: dict[str, Any] = {}
    if result.costs is not None:
        info["cost"] = float(result.costs[0, index])
    if result.cost_parts:
        info["costs"] = {name: float(costs[0, index]) for name, costs in result.cost_parts.items()}
    if result.success is not None:
        info["is_success"] = bool(result.success[0, index])
    return info


class SimultaneousEnv(ParallelEnv[str, Any, Any]):
    """A ``TeamSimulator`` with one slot, as a PettingZoo parallel environment.

    Its metadata declares it ``steady``: all agents act on every step, and stay until the episode ends.

    Args:
        render_mode: ``None`` or ``"rgb_array"``.
        **options: The fields of the simulator's ``Options``.

    Attributes:
        kind: The simulator's class.
        batched_teams: The vector environment of the same task, in which learners play many teams at once.
    """

    kind: ClassVar[type[TeamSimulator]]
    batched_teams: ClassVar[type[TeamVector]]

    def __init__(self, render_mode: str | None = None, **options: Any) -> None:
        simulator = build_simulator(self.kind, 1, render_mode, options)
        self._simulator = simulator
        self._layout = simulator.layout
        self.render_mode = render_mode
        self.feature_names = simulator.feature_names
        self.possible_agents = list(self._layout.names)
        self.agents = list[str]()
        self.observation_spaces = {role.name: role.observation_space for role in self._layout.roles}
        self.action_spaces = {role.name: role.action_space for role in self._layout.roles}
        self.state_space = gymnasium.spaces.Box(-np.inf, np.inf, simulator.team_state().shape[1:], np.float32)
        self.metadata = {
            "name": type(self).__name__,
            "render_modes": ["rgb_array"],
            "render_fps": simulator.fps,
            "steady": True,
            "interchangeable": self._layout.interchangeable,
        }

    def observation_space(self, agent: str) -> gymnasium.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gymnasium.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self.agents = list(self.possible_agents)
        observations = self._simulator.empty_observations()
        self._simulator.reset(self._simulator.slots, [seed], {}, observations)
        return self._by_agent(observations), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> Any:
        agents = self.agents
        if not agents:
            raise gymnasium.error.ResetNeeded("the episode is over: call reset")
        result = self._simulator.play(self._joint_action(actions))
        terminated = bool(result.terminated[0])
        if terminated:
            self.agents = []
        rewards = dict(zip(agents, result.rewards[0].tolist(), strict=True))
        terminations = dict.fromkeys(agents, terminated)
        truncations = dict.fromkeys(agents, False)
        infos = {agent: _agent_info(result, index) for index, agent in enumerate(agents)}
        return self._by_agent(result.observations), rewards, terminations, truncations, infos

    def _joint_action(self, actions: dict[str, Any]) -> Array:
        """Check each agent's action, and pack them all into the array that the simulator takes."""
        joint = self._layout.blank_actions(1)
        for index, role in enumerate(self._layout.roles):
            if role.name not in actions:
                raise InputError(f"there is no action for {role.name}")
            action, invalid = spaces.ActionFormat(role.action_space)([actions[role.name]], 1)
            if invalid.any():
                raise InputError(f"the action of {role.name} is not in {role.action_space}")
            self._layout.put(joint, [index], action)
        return self._simulator.check_actions(joint)

    def _by_agent(self, observations: Array) -> dict[str, Array]:
        """Split the one slot's observations by agent, without their padding."""
        return {role.name: observations[0, index, : role.width].copy() for index, role in enumerate(self._layout.roles)}

    def best_action(self, agent: str) -> Any:
        """Return what ``intended`` does now as this agent."""
        return self._layout.actions(self._simulator.best_actions(), [self._layout.seat(agent)])[0]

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
