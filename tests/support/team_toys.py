"""Multi-agent environments as users write them."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Relay(ParallelEnv):
    """`left` picks 0 to 2, which is its reward and its cost, and leaves after 2 steps. `right` comes in at step 1,
    is paid for a number near 0.5, and stays to step 4."""

    metadata = {"name": "relay"}  # noqa: RUF012
    possible_agents = ("left", "right")

    def __init__(self, costs=True):
        self.costs = costs

    def observation_space(self, agent):
        return spaces.Discrete(5) if agent == "left" else spaces.Box(0, 4, (2,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(3) if agent == "left" else spaces.Box(-1, 1, (1,), np.float32)

    def _seen(self, agents):
        return {agent: self.age if agent == "left" else np.full(2, self.age / 3) for agent in agents}

    def reset(self, seed=None, options=None):
        self.age, self.agents = 0, ["left"]
        return self._seen(self.agents), {"left": {}}

    def step(self, actions):
        assert [*actions] == self.agents
        self.age += 1
        present = [*self.agents, *["right"] * (self.age == 1)]
        gone = {agent: self.age == (2 if agent == "left" else 4) for agent in present}
        rewards = {agent: float(one) if agent == "left" else -abs(one[0] - 0.5) for agent, one in actions.items()}
        infos = {agent: {} for agent in present}
        if "left" in actions and (self.costs is True or self.costs == self.age):
            infos["left"]["cost"] = actions["left"]
        self.agents = [agent for agent in present if not gone[agent]]
        return self._seen(present), rewards, gone, dict.fromkeys(present, False), infos


class Nim(AECEnv):
    """Take 1 to 3 of 5 sticks, and win with the last: the first player wins by taking 1. Taking 3 costs the taker 1,
    and taking 2 costs the other 10. Nothing clears a cost but its agent's next move."""

    metadata = {"name": "nim"}  # noqa: RUF012
    possible_agents = ("a", "b")

    def __init__(self, mask_in="observation", sticks=5):
        self.in_info, self.first = mask_in == "info", sticks

    def observation_space(self, agent):
        count = spaces.Discrete(self.first + 1)
        return count if self.in_info else spaces.Dict(observation=count, action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def _mask(self):
        return (np.arange(3) < self.sticks).astype(np.int8)

    def observe(self, agent):
        return self.sticks if self.in_info else {"observation": self.sticks, "action_mask": self._mask()}

    def state(self):
        return np.array([self.sticks])

    def reset(self, seed=None, options=None):
        self.sticks, self.agents, self.agent_selection = self.first, ["a", "b"], "a"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = ({"a": 0, "b": 0} for _ in "1234")
        self.infos = {agent: {"action_mask": self._mask()} if self.in_info else {} for agent in "ab"}

    def step(self, action):
        if self.terminations[own := self.agent_selection] or self.truncations[own]:
            return self._was_dead_step(action)
        assert action < self.sticks
        other = self.agent_selection = "b" if own == "a" else "a"
        self.sticks -= int(action) + 1
        self.infos[own]["cost"] = float(action == 2)
        if action == 1:
            self.infos[other]["cost"] = 10.0
        for info in self.infos.values() if self.in_info else ():
            info["action_mask"] = self._mask()
        self.terminations = dict.fromkeys("ab", not self.sticks)
        self.rewards = {own: float(not self.sticks), other: -float(not self.sticks)}
        return self._accumulate_rewards()
