"""Environments for federations, whose best policies are known."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import numpy as np

from safegym.envs.batched import Single, Vector
from safegym.envs.states import StateSimulator


@dataclass(frozen=True)
class DialOptions:
    reward: float = 1.0
    cost: float = 1.0
    width: int = 2


class DialSimulator(StateSimulator):
    """Ten steps that each pay `pull * reward` and cost `pull**2 * cost`. It sees noise. A huge reward is NaN."""

    Options, extent = DialOptions, 1.0

    def __init__(self, options, slots):
        self.state_size = options.width
        super().__init__(options, slots)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (self.state_size,), np.float64)
        self.action_space = gymnasium.spaces.Box(0, 1, (1,), np.float64)

    def initial_states(self, slots):
        return self.uniform(slots, self.state_size)

    def observe(self, states):
        return states.copy()

    def step(self, actions):
        self.states[:], pull = self.initial_states(self.slots), actions[:, 0].clip(0, 1)
        infos = {"cost": pull**2 * self.options.cost}
        return (
            self.states.copy(),
            pull * np.where(self.options.reward > 1e6, np.nan, self.options.reward),
            np.zeros(len(pull), np.bool_),
            infos,
        )

    def scene(self, slot):
        return []


class Dial(Single):
    kind = DialSimulator


class DialVector(Vector):
    kind = DialSimulator


gymnasium.register("party_toys/Dial-v0", Dial, vector_entry_point=DialVector, max_episode_steps=10)


class Faulty(gymnasium.wrappers.TimeLimit):
    """Ends its process, or hangs, on the first step that any copy with that `mark` takes."""

    def __init__(self, fault="none", mark=None):
        super().__init__(Dial(), 10)
        self.fault, self.mark = fault, mark

    def step(self, action):
        if self.fault != "none" and not Path(self.mark).exists():
            Path(self.mark).touch()
            os._exit(1) if self.fault == "exit" else time.sleep(600)
        return super().step(action)
