"""What our AEC environments share."""

from abc import abstractmethod
from typing import Any

import gymnasium
import numpy as np
from pettingzoo import AECEnv

from safegym.core.errors import unknown_name


class Said(str):
    """An observation in text. PettingZoo's checker asks every observation for its ``dtype``."""

    dtype = np.dtype(str)


class TurnBased(AECEnv[str, Any, Any]):
    """All agents stay to the end. A subclass sets ``possible_agents`` and the dicts of their spaces."""

    def __init__(self, render_mode: str | None) -> None:
        super().__init__()
        if render_mode not in (None, "ansi"):
            raise unknown_name("render_mode", str(render_mode), ["ansi"])
        self.metadata = {"name": type(self).__name__, "render_modes": ["ansi"], "is_parallelizable": False}
        self.metadata["infos_style"] = "replaced"
        self.render_mode, self._seeds = render_mode, np.random.default_rng()

    @abstractmethod
    def begin(self, seed: int) -> str:
        """Start an episode, and say whose turn it is."""

    @abstractmethod
    def take(self, agent: str, action: Any) -> str | None:
        """Write to ``rewards`` and ``infos``, and say whose turn is next, if anyone's."""

    @abstractmethod
    def describe(self) -> str: ...

    def observation_space(self, agent: str) -> gymnasium.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gymnasium.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._seeds = self._seeds if seed is None else np.random.default_rng(seed)
        self.agents = self.possible_agents[:]
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0.0), dict.fromkeys(self.agents, 0.0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos: dict[str, dict[str, Any]] = {agent: {} for agent in self.agents}
        self.agent_selection = self.begin(int(self._seeds.integers(2**29)) if seed is None else int(seed))

    def step(self, action: Any) -> None:
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[agent], self.rewards = 0.0, dict.fromkeys(self.agents, 0.0)
        self.infos = {other: info | {"cost": 0.0} for other, info in self.infos.items()}
        if (following := self.take(agent, action)) is None:
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = following or agent
        self._accumulate_rewards()

    def render(self) -> Any:
        return self.describe() if self.render_mode else None

    def close(self) -> None:
        """It holds nothing."""
