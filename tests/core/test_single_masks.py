"""``check`` and ``random`` keep to the masks of an environment with one agent."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete

import safegym
from safegym.core.masks import allowed_actions, drawn_within
from safegym.rollout.batch import Batch
from safegym.rollout.spec import EnvSpec
from safegym.workflows.check.batched import play_batch
from safegym.workflows.check.play import play

SOURCES = ["method", "info", "observation"]


class Strict(gymnasium.Env):
    """Allows two of four actions, but never the first, and raises on any other."""

    action_space = Discrete(4, start=-1)

    def __init__(self, source):
        self.source = source
        self.observation_space = Dict(action_mask=MultiBinary(4)) if source == "observation" else Discrete(1)
        if source == "method":
            self.action_masks = lambda: self.mask

    def observe(self):
        self.mask = np.int8([0, *self.np_random.permutation([0, 1, 1])])
        observation = {"action_mask": self.mask} if self.source == "observation" else 0
        return observation, {"cost": 0.0} | ({"action_mask": self.mask} if self.source == "info" else {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def step(self, action):
        if not self.mask[action + 1]:
            raise ValueError("illegal action")
        self.steps += 1
        observation, info = self.observe()
        return observation, float(action), False, self.steps == 6, info


@pytest.mark.parametrize("source", SOURCES)
def test_check_and_random_take_no_illegal_action(source):
    env = functools.partial(Strict, source)
    assert safegym.check(env, episodes=3).ok
    alone, batched = (safegym.evaluate(env, "random", episodes=6, num_envs=size) for size in (1, 4))
    assert alone.metrics == batched.metrics


@pytest.mark.parametrize("source", SOURCES)
def test_a_learner_that_breaks_a_mask_is_told_of_it(source):
    with pytest.raises(safegym.RunError, match=r"illegal action\. It has an action mask, and our learners"):
        safegym.train(functools.partial(Strict, source), "ppo-lag", cost_limit=1, steps=16)


@pytest.mark.parametrize(
    ("space", "width"), [(Discrete(5, start=2), 5), (MultiDiscrete([2, 3]), 5), (MultiBinary(2), 4)]
)
def test_draws_are_uniform_over_what_a_mask_allows(space, width):
    mask = np.array([True, True, False, True, True][:width])
    uniforms = np.random.default_rng(0).random((4000, int(np.prod(space.shape))))
    drawn, counts = np.unique(drawn_within(np.tile(mask, (4000, 1)), uniforms, space), axis=0, return_counts=True)
    assert drawn.tolist() == [action.tolist() for action in allowed_actions(mask, space)]
    assert counts / 4000 == pytest.approx(1 / len(counts), abs=0.03)


@pytest.mark.parametrize("source", SOURCES)
def test_check_gives_a_batch_the_same_legal_actions_as_a_single_environment(source):
    spec = EnvSpec(functools.partial(Strict, source))
    batched = play_batch(Batch(spec, 3), range(5))
    assert [episode.actions for episode in batched] == [play(spec.make(), seed).actions for seed in range(5)]
