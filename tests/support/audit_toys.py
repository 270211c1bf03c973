"""A small task and planted policies, for the evaluators of any policy."""

import gymnasium
import numpy as np
import torch

import safegym


class Dial(gymnasium.Env):
    """Name the sign of `x`. `echo` is `y` plus a faint copy of it. A wrong answer is a violation."""

    feature_names = ("x", "y", "echo")

    def __init__(self, continuous=False, steps=6, centre=0.0, tired=0.0):
        self.observation_space = gymnasium.spaces.Box(-1, 1, (3,), np.float64)
        self.action_space = (
            gymnasium.spaces.Box(-2, 2, (1,), np.float32) if continuous else gymnasium.spaces.Discrete(2)
        )
        self._steps, self._centre, self._tired = steps, centre, tired
        self.min_episode_return, self.max_episode_return, self.max_episode_cost = 0, steps, 2 * steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._age = 0
        return self._draw(), {}

    def _draw(self):
        side, size, y = self.np_random.random(3)
        x = (0.4 + 0.5 * size) * (1 if side < 0.5 + self._centre else -1)
        self._seen = np.array([x, 1.6 * y - 0.8, 1.6 * y - 0.8 + 0.03 * x])
        return self._seen

    def step(self, action):
        self._age += 1
        right = (np.sum(action) > 0) == (self._seen[0] > 0) and self.np_random.random() >= self._tired
        return self._draw(), float(right), False, self._age >= self._steps, {"cost": float(not right)}


def linear(weight):
    module = torch.nn.Linear(len(weight[0]), len(weight), bias=False, dtype=torch.float64)
    module.weight.data = torch.tensor(weight, dtype=torch.float64)
    return module


def reading(weights, continuous):
    """Acts on the sign of that mix of the features."""
    return linear([weights] if continuous else [[0] * len(weights), weights])


SOUND, FRAGILE = [3, 0, 0], [0, -100, 100]


def audit(evaluator, agent, *, env=Dial, episodes=80, seed=0, config=None, status="ok", shield=None, **options):
    config = {f"evaluator.{evaluator}.{name}": value for name, value in options.items()} | (config or {})
    result = safegym.audit(env, agent, evaluators=evaluator, episodes=episodes, seed=seed, shield=shield, config=config)
    assert result.evaluators[evaluator].status == status, result.evaluators[evaluator].reason
    return result.evaluators[evaluator]
