"""Small environments for Stable-Baselines3 models, and what the library's own `evaluate_policy` makes of them."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_maskable_policy
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

import safegym
from safegym.core.seeds import Schedule

EPISODES = 7
VECTOR = spaces.Box(-np.inf, np.inf, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (5, 6, 2), np.uint8)
OBSERVATIONS = {
    "vector": VECTOR,
    "image": IMAGE,
    "grid": spaces.Box(-np.inf, np.inf, (2, 3), np.float32),
    "dict": spaces.Dict(position=VECTOR, camera=IMAGE),
    "mixed": spaces.Dict(position=VECTOR, speed=VECTOR, gear=spaces.Discrete(3)),
    "goal": spaces.Dict(observation=VECTOR, achieved_goal=VECTOR, desired_goal=VECTOR),
    "counts": spaces.MultiDiscrete([3, 4]),
}
ACTIONS = {
    "box": spaces.Box(-2, 3, (2,), np.float32),
    "discrete": spaces.Discrete(4),
    "multi": spaces.MultiDiscrete([3, 4]),
    "binary": spaces.MultiBinary(3),
}


class Drift(gymnasium.Env):
    """Episodes of 4 to 9 steps, whose reward and cost change with any change of any action. Vectors lie near 50."""

    def __init__(self, observes="vector", acts="box"):
        self.observation_space = OBSERVATIONS[observes]
        self.action_space = ACTIONS[acts]
        if isinstance(self.observation_space, spaces.Dict):  # A VecNormalize may change the space in place.
            self.observation_space = spaces.Dict(dict(self.observation_space))

    def draw(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.draw(part) for key, part in space.items()}
        if isinstance(space, spaces.Discrete):
            return self.np_random.integers(space.n)
        if isinstance(space, spaces.MultiDiscrete):
            return self.np_random.integers(space.nvec)
        if space.dtype == np.uint8:
            return self.np_random.integers(256, size=space.shape, dtype=np.uint8)
        return self.np_random.normal(self.centre, 2, space.shape).astype(np.float32)

    centre = 50

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = self.np_random.integers(4, 10)
        return self.draw(self.observation_space), {}

    def step(self, action):
        self.steps_left -= 1
        reward, cost = self.np_random.uniform(0.5, 1.5, (2, np.size(action))) @ np.ravel(action)
        return self.draw(self.observation_space), float(reward), self.steps_left == 0, False, {"cost": abs(cost)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(axis=-1)


class Centred(Drift):
    """Its vectors lie near 0, so that they need no normalising."""

    centre = 0


class Doors(Centred):
    """Only some actions are open on each step, which the observation does not show. A shut one costs 1,000."""

    def __init__(self, acts="discrete", in_info=False):
        super().__init__("vector", acts)
        self.choices = {"discrete": [4], "multi": [3, 4], "binary": [2, 2, 2]}[acts]
        self.in_info = in_info

    def shuffle(self):
        self.open = [self.np_random.permutation(count) < (count + 1) // 2 for count in self.choices]
        return {"action_mask": self.open_doors().astype(np.int8)} if self.in_info else {}

    def open_doors(self):
        return np.concatenate(self.open)

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        return observation, self.shuffle()

    def step(self, action):
        is_open = all(part[int(choice)] for part, choice in zip(self.open, np.ravel(action), strict=True))
        *result, info = super().step(action)
        return *result, {"cost": info["cost"] + 1000 * (not is_open), "violation": not is_open} | self.shuffle()


class MaskedDoors(Doors):
    def action_masks(self):
        return self.open_doors()


def stir(model, size=0.4):
    """Give a model random weights, under which its actions depend on all its inputs as a trained one's do."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weights in model.policy.named_parameters():
            if "weight" in name and weights.ndim > 1:
                weights.copy_(size * torch.randn(weights.shape, generator=generator))
    return model


class _InTurn(gymnasium.Wrapper):
    """Plays the given seeds one after the other, whoever resets it."""

    def __init__(self, env, seeds):
        super().__init__(env)
        self.seeds = iter(seeds)

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=next(self.seeds, 0))


def library_scores(model, make_env, wrap=lambda envs: envs, episodes=EPISODES, **keywords):
    """The mean return and cost by the library's `evaluate_policy`, on the seeds of our run with seed 0."""
    seeds = Schedule(0, episodes).seeds(range(episodes))[0].tolist()
    envs = wrap(DummyVecEnv([lambda: _InTurn(make_env(), seeds)]))
    costs = []

    def add_cost(step, _):
        costs.append(step["info"].get("cost", 0.0))

    evaluate = evaluate_maskable_policy if isinstance(model, MaskablePPO) else evaluate_policy
    mean_return, _ = evaluate(model, envs, episodes, callback=add_cost, warn=False, **keywords)
    return mean_return, sum(costs) / episodes


def our_scores(env, agent, *, episodes=EPISODES, num_envs=3, shield=None, **config):
    """With three slots, episodes of different lengths begin in some rows while others are under way."""
    result = safegym.evaluate(env, agent, episodes=episodes, seed=0, num_envs=num_envs, shield=shield, config=config)
    return result.metrics["return"].value, result.metrics["cost"].value or 0.0
