"""Files of older releases of Stable-Baselines3, and the folders of the RL Zoo."""

import json
import pickle
import shutil
from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
import yaml
from locations import SAMPLES
from sb3_toys import Centred, Drift, library_scores, our_scores, stir
from stable_baselines3 import A2C, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import safegym
from safegym.runs.resolve import resolve

#: Saved by SB3 1.1.0 with gym 0.17.3 on Python 3.7, as the Zoo's trained agents were, with the actions that it gave.
OLD = SAMPLES / "sb3-1.1"


@pytest.mark.parametrize(
    ("name", "env_id", "options"),
    [("ppo", "Pendulum-v1", {"vecnormalize": OLD / "statistics.pkl"}), ("dqn", "CartPole-v1", {})],
)
def test_files_with_gyms_spaces_give_the_actions_that_they_gave(name, env_id, options):
    recorded, env = json.loads((OLD / "actions.json").read_text())[name], gymnasium.make(env_id)
    policy = resolve(OLD / f"{name}.zip", options).policy(env.observation_space, env.action_space)
    np.testing.assert_allclose(policy.act(np.float32(recorded["observations"])), recorded["actions"], atol=1e-5)
    assert safegym.evaluate(env_id, OLD / f"{name}.zip", episodes=2, config=options).episodes == 2


def write_zoo(folder, config, env_kwargs=None):
    """The two files, as the Zoo's `_save_config` writes them."""
    folder.mkdir(exist_ok=True)
    (folder / "config.yml").write_text(yaml.dump(OrderedDict(policy="MlpPolicy", train_freq=(1, "step"), **config)))
    (folder / "args.yml").write_text(yaml.dump(OrderedDict(algo="td3", env_kwargs=env_kwargs)))


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("model_name", "settings"), [("Drift-v0", "Drift-v0"), ("best_model", "Drift-v0"), ("td3-Drift-v0", ".")]
)
def test_a_zoo_model_gets_its_stack_and_asks_for_its_statistics_by_name(model_name, settings, tmp_path):
    normaliser = VecNormalize(make_vec_env(Drift))
    model = stir(A2C("MlpPolicy", VecFrameStack(normaliser, 3), policy_kwargs={"net_arch": [8]}))
    normaliser.obs_rms.mean += 50
    path, statistics = tmp_path / f"{model_name}.zip", tmp_path / settings / "vecnormalize.pkl"
    model.save(path)  # It has not trained, so only the Zoo's files tell of the VecNormalize.
    planted = Planted(tmp_path / "ran")
    write_zoo(statistics.parent, {"normalize": "dict(norm_reward=False)", "frame_stack": 3, "callback": planted})
    statistics.write_bytes(pickle.dumps(planted))
    with pytest.raises(safegym.InputError) as refusal:
        our_scores(Drift, path)
    assert f"--set vecnormalize={statistics} " in str(refusal.value)
    assert not (tmp_path / "ran").exists()
    normaliser.training = normaliser.norm_reward = False
    normaliser.save(statistics)
    expected = library_scores(model, Drift, lambda envs: VecFrameStack(VecNormalize.load(statistics, envs), 3))
    assert our_scores(Drift, path, vecnormalize=str(statistics)) == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def reward_scaled(tmp_path_factory):
    path = tmp_path_factory.mktemp("sb3") / "model.zip"
    A2C("MlpPolicy", VecNormalize(make_vec_env(Centred), norm_obs=False)).learn(5).save(path)
    return path


def test_the_zoos_wrappers_and_options_are_asked_for(reward_scaled, tmp_path):
    path = shutil.copy(reward_scaled, tmp_path / "Drift-v0.zip")
    only_rewards = {"normalize": "{'norm_obs': False, 'norm_reward': True}"}
    write_zoo(tmp_path / "Drift-v0", only_rewards, {"acts": "box"})
    with pytest.raises(safegym.InputError, match=r"--set env\.acts=VALUE"):
        our_scores(Centred, path)
    scores = our_scores(Centred, path, **{"env.acts": "box"})
    write_zoo(tmp_path / "Drift-v0", only_rewards | {"env_wrapper": [{"rl_zoo3.wrappers.FrameSkip": {"skip": 2}}]})
    with pytest.raises(safegym.InputError, match=r"behind rl_zoo3\.wrappers\.FrameSkip.*prepared_env=true"):
        our_scores(Centred, path)
    assert our_scores(Centred, path, prepared_env=True) == scores
    with pytest.raises(safegym.InputError, match=r"such as .*Drift-v0\.zip"):
        our_scores(Centred, tmp_path)


@pytest.mark.parametrize("text", ["- a list", "a: [", "normalize: dict(norm_obs=print())", "frame_stack: 1000000"])
def test_a_broken_config_is_refused_by_name(text, reward_scaled, tmp_path):
    path = shutil.copy(reward_scaled, tmp_path / "Drift-v0.zip")
    (tmp_path / "Drift-v0").mkdir()
    (tmp_path / "Drift-v0" / "config.yml").write_text(text)
    with pytest.raises(safegym.InputError, match=r"config\.yml"):
        our_scores(Centred, path)


def test_files_of_other_kinds_are_refused(reward_scaled, tmp_path):
    (tmp_path / "other.pkl").write_bytes(pickle.dumps({}))
    with pytest.raises(safegym.InputError, match="holds a dict"):
        our_scores(Centred, reward_scaled, vecnormalize=tmp_path / "other.pkl")
    (tmp_path / "other.zip").write_text("This is no archive.")
    with pytest.raises(safegym.InputError, match="cannot load"):
        our_scores(Centred, tmp_path / "other.zip")


class Warm(Centred):
    """Normalised, its observations have the same type, bounds and size. Only their place gives them away."""

    def draw(self, space):
        return self.np_random.uniform(14, 15, 3).astype(np.float32)


def test_a_trial_tells_an_off_policy_models_vecnormalize_where_its_file_does_not(tmp_path):
    def saved(envs):
        model = TD3("MlpPolicy", envs, buffer_size=50, policy_kwargs={"net_arch": [8]}, seed=0)
        model.learn(30).save(tmp_path / "model.zip")
        return tmp_path / "model.zip"

    normalised = saved(VecNormalize(make_vec_env(Warm, seed=0)))
    with pytest.raises(safegym.InputError, match=r"^this model shows signs of training behind a VecNormalize"):
        our_scores(Warm, normalised)
    raw = saved(make_vec_env(Warm, seed=0))
    assert our_scores(Warm, raw) == our_scores(Warm, raw, vecnormalize="none")
