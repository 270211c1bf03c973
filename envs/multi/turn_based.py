"""The base class of our environments in which agents take turns (PettingZoo's AEC API)."""

from abc import abstractmethod
from typing import Any

import gymnasium
import numpy as np
from pettingzoo import AECEnv

from safegym.core.errors import unknown_name


class TextObservation(str):
    """An observation in text. PettingZoo's checker asks every observation for its ``dtype``."""

    dtype = np.dtype(str)


class TurnBased(AECEnv[str, Any, Any]):
    """An AEC environment in which all agents stay until the episode ends.

    A subclass sets ``possible_agents``, ``observation_spaces`` and ``action_spaces``, and writes ``begin``,
    ``take_turn``, ``observe`` and ``describe``.

    Args:
        render_mode: ``None`` or ``"ansi"``.
    """

    def __init__(self, render_mode: str | None) -> None:
        super().__init__()
        if render_mode not in (None, "ansi"):
            raise unknown_name("render_mode", str(render_mode), ["ansi"])
        self.metadata = {
            "name": type(self).__name__,
            "render_modes": ["ansi"],
            "is_parallelizable": False,
            "infos_style": "replaced",
        }
        self.render_mode = render_mode
        self._seed_rng = np.random.default_rng()

    @abstractmethod
    def begin(self, seed: int) -> str:
        """Start an episode, and return the agent whose turn it is."""

    @abstractmethod
    def take_turn(self, agent: str, action: Any) -> str | None:
        """Apply an action, write to ``rewards`` and ``infos``, and return the next agent, or ``None`` at the end."""

    @abstractmethod
    def describe(self) -> str:
        """Return the present state as the text that ``render`` gives."""

    def observation_space(self, agent: str) -> gymnasium.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gymnasium.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        if seed is None:
            seed = int(self._seed_rng.integers(2**29))
        else:
            self._seed_rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: dict[str, dict[str, Any]] = {agent: {} for agent in self.agents}
        self.agent_selection = self.begin(int(seed))

    def step(self, action: Any) -> None:
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[agent] = 0.0
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self.infos = {other: info | {"cost": 0.0} for other, info in self.infos.items()}
        next_agent = self.take_turn(agent, action)
        if next_agent is None:
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = next_agent or agent
        self._accumulate_rewards()

    def render(self) -> Any:
        return self.describe() if self.render_mode else None

    def close(self) -> None:
        """Do nothing, as there is nothing to release."""
