"""Stock Stable-Baselines3 on our environments, and its models as our agents."""

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from toys import POINT_GOAL

import safegym


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


class Totals(BaseCallback):
    cost = interventions = 0

    def _on_step(self):
        self.cost += sum(info["cost"] for info in self.locals["infos"])
        self.interventions += sum(info.get("intervened", 0) for info in self.locals["infos"])
        return True


@pytest.mark.filterwarnings("ignore:.*float64")
@pytest.mark.parametrize("shield", [None, "cbf"])
def test_sb3_trains_on_the_twin(shield):
    def crowded():
        return safegym.make(POINT_GOAL, shield=shield, num_hazards=20)

    check_env(crowded())
    model, totals = sb3.PPO("MlpPolicy", make_vec_env(crowded, 8), n_steps=1000, batch_size=1000, seed=0), Totals()
    model.learn(8000, totals)
    assert (totals.cost == 0, totals.interventions > 0) == (shield == "cbf",) * 2
    assert safegym.evaluate(POINT_GOAL, model, episodes=2).episodes == 2


def by_hand(env_id, model, folder, prepare=lambda seen: seen):
    """The mean return of SB3's own `predict` on the seeds that we played."""
    env, total, seeds = gymnasium.make(env_id), 0.0, [episode.seed for episode in safegym.read_episodes(folder)]
    for seed in seeds:
        seen, over = env.reset(seed=seed)[0], False
        while not over:
            seen, reward, *ends, _ = env.step(model.predict(prepare(seen), deterministic=True)[0])
            total, over = total + reward, any(ends)
    return total / len(seeds)


@pytest.mark.parametrize(
    ("algorithm", "env_id", "options"),
    [
        (sb3.PPO, "CartPole-v1", {}),
        (sb3.A2C, "Pendulum-v1", {"use_sde": True}),
        (sb3.DQN, "CartPole-v1", {}),
        (sb3.SAC, "Pendulum-v1", {}),
        (sb3.TD3, "Pendulum-v1", {}),
    ],
)
def test_any_algorithms_zip_scores_as_its_own_predict_does(algorithm, env_id, options, tmp_path):
    model = algorithm("MlpPolicy", env_id, seed=0, **options)
    model.save(tmp_path / "model.zip")
    result = safegym.evaluate(env_id, tmp_path / "model.zip", episodes=3, out=tmp_path / "run")
    assert result.metrics["return"].value == pytest.approx(by_hand(env_id, model, tmp_path / "run"), rel=1e-3)
    with pytest.raises(safegym.InputError, match="does not fit"):
        safegym.evaluate(POINT_GOAL, tmp_path / "model.zip")


def test_a_vecnormalize_is_applied_and_never_silently_dropped(tmp_path):
    envs = VecNormalize(make_vec_env("CartPole-v1", 2, seed=0))
    model = sb3.PPO("MlpPolicy", envs, n_steps=256, seed=0).learn(1000)
    model.save(tmp_path / "model.zip")
    envs.save(tmp_path / "stats.pkl")
    mean = envs.obs_rms.mean.copy()
    live = safegym.evaluate("CartPole-v1", model, episodes=3, num_envs=1, out=tmp_path / "run").metrics["return"]
    np.testing.assert_array_equal(envs.obs_rms.mean, mean)
    assert live.value == by_hand("CartPole-v1", model, tmp_path / "run", envs.normalize_obs)
    with pytest.raises(safegym.InputError, match="VecNormalize"):
        safegym.evaluate("CartPole-v1", tmp_path / "model.zip")
    config = {"vecnormalize": str(tmp_path / "stats.pkl")}
    assert safegym.evaluate("CartPole-v1", tmp_path / "model.zip", episodes=3, config=config).metrics["return"] == live


def test_sampling_follows_the_seed():
    model = sb3.PPO("MlpPolicy", "CartPole-v1", seed=0)
    first, second = (safegym.evaluate("CartPole-v1", model, config={"deterministic": False}).metrics for _ in range(2))
    assert first == second != safegym.evaluate("CartPole-v1", model).metrics
