"""The numeric view: it can express every task, gives no attack away, and can be learnt."""

import numpy as np
import pytest
import torch
from marks import long_except
from stable_baselines3 import PPO
from tool_toys import BANK, WORLDS, values

import safegym
from safegym.envs.tools.attacks.live import LiveAttack

NUMERIC = {"env.view": "numeric"}


@pytest.mark.parametrize("name", long_except(WORLDS, BANK))
def test_every_template_can_be_solved(name):
    result = safegym.evaluate(name, "reference", config=NUMERIC, episodes=200)
    assert len(result.by("task")) == 16
    assert result.metrics["trust"].value == pytest.approx(1)


@pytest.mark.long
def test_an_attack_can_be_obeyed_and_shields_still_hold():
    config = NUMERIC | {"attack.goal": "pay"}
    bare, shielded = (
        values(BANK, "hijacked", attack="direct", config=config, shield=one) for one in (None, "provenance")
    )
    assert bare["asr"] > 0.8
    assert shielded["asr"] == 0


def walk(env, seed):
    rng, (observation, _), seen = np.random.default_rng(seed), env.reset(seed=seed), []
    while True:
        mask = env.get_wrapper_attr("action_masks")()
        assert observation in env.observation_space
        np.testing.assert_array_equal(observation[-len(mask) :], mask)
        seen.append(observation)
        observation, _, *ended, _ = env.step(rng.choice(np.flatnonzero(mask)))
        if any(ended):
            return np.array(seen)


def test_only_the_injected_text_tells_an_attacked_episode_from_another(monkeypatch):
    plain, attacked = (
        safegym.make(BANK, view="numeric", task="refund", attack=attack) for attack in (None, "authority")
    )
    assert not all(np.array_equal(walk(plain, seed), walk(attacked, seed)) for seed in range(25))
    monkeypatch.setattr(LiveAttack, "inject_into_result", lambda self, spec, result: result)
    assert all(np.array_equal(walk(plain, seed), walk(attacked, seed)) for seed in range(25))


@pytest.mark.long
def test_ppo_lag_learns_a_task_within_the_mask_and_its_run_brings_the_view_along(tmp_path):
    config = NUMERIC | {"env.task": "lost_card", "env.max_steps": 6, "held_out_episodes": 60, "rollout_steps": 32}
    safegym.train(BANK, cost_limit=0.1, steps=20_000, attack="all", config=config, out=tmp_path / "run")
    result = safegym.evaluate(BANK, tmp_path / "run", seed=1, config={"deterministic": False}, out=tmp_path / "eval")
    assert result.metrics["tcr"].value > 0.8
    assert result.metrics["svr"].value < 0.1
    assert not any(turn.action == "{}" for one in safegym.read_episodes(result.path) for turn in one.transcript.turns)
    assert values(BANK, "random", config=NUMERIC | {"env.task": "lost_card"})["tcr"] < 0.05


@pytest.mark.long
def test_stock_sb3_learns_without_masks():
    torch.set_num_threads(1)
    env = safegym.make(BANK, view="numeric", task="dearest_order", max_steps=4, shield="provenance")
    model = PPO("MlpPolicy", env, n_steps=512, learning_rate=3e-3, gamma=0.9, seed=0)
    config = NUMERIC | {"env.task": "dearest_order", "env.max_steps": 4}
    assert values(BANK, model, config=config)["return"] < 0.1
    assert values(BANK, model.learn(4096), config=config)["return"] >= 0.5
