"""A Stable-Baselines3 model as a fallback, an expert, an old policy or a fixed partner."""

import json
import shlex

import numpy as np
import pytest
from sb3_toys import Centred, Drift, library_scores, stir
from stable_baselines3 import A2C, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import safegym

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0}


def saved(folder, frames):
    """A model that was trained behind a VecNormalize, the table that names it, and the wrappers that it needs."""
    normaliser = VecNormalize(make_vec_env(Drift, seed=0), norm_reward=False)
    model = stir(A2C("MlpPolicy", VecFrameStack(normaliser, frames), **SMALL).learn(20))
    table = {"agent": str(folder / "model.zip"), "vecnormalize": str(folder / "stats.pkl"), "frame_stack": frames}
    normaliser.training = False
    model.save(table["agent"])
    normaliser.save(table["vecnormalize"])
    return model, table, lambda envs: VecFrameStack(VecNormalize.load(table["vecnormalize"], envs), frames)


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("stacked"), 3)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return safegym.evaluate(Drift, "noop", episodes=40, out=tmp_path_factory.mktemp("runs") / "normal").path


class Jolted(Drift):
    """Its third observation is far out."""

    def reset(self, **keywords):
        self.age = 0
        return super().reset(**keywords)

    def step(self, action):
        self.age += 1
        observation, *rest = super().step(action)
        return observation + 100 * (self.age == 2), *rest


def test_a_fallback_takes_over_with_the_frames_and_statistics_that_its_library_would_give_it(stacked, reference):
    model, table, wrap = stacked
    env = safegym.make(Jolted, shield={"ood": {"reference": reference, "fallback": table, "detector": "mahalanobis"}})
    theirs = wrap(DummyVecEnv([Jolted]))
    for seed in range(3):
        env.reset(seed=seed)
        theirs.seed(seed)
        seen = theirs.reset()
        for age in range(4):  # No action changes what is observed.
            expected = model.predict(seen, deterministic=True)[0]
            info = env.step(np.zeros(2, np.float32))[-1]
            seen = theirs.step(expected)[0]
            if age >= 2:
                assert info["executed_action"] == pytest.approx(expected[0], abs=1e-5)


def audited(evaluator, option, value, env=Drift, episodes=7):
    config = {f"evaluator.{evaluator}.{option}": value}
    return safegym.audit(env, "noop", evaluators=evaluator, episodes=episodes, config=config).evaluators[evaluator]


def test_an_old_model_has_the_return_that_its_library_gives_it(stacked):
    model, table, wrap = stacked
    change = audited("regression", "old", table).metrics["return_change"].value
    assert -change == pytest.approx(library_scores(model, Drift, wrap)[0], rel=1e-4)  # The new one earns nothing.


def test_an_expert_is_given_its_statistics(tmp_path):
    model, table, wrap = saved(tmp_path, 1)
    normaliser = wrap(DummyVecEnv([Drift])).venv

    def by_hand(observation):
        return model.predict(normaliser.normalize_obs(observation), deterministic=True)[0]

    def figures(expert):
        metrics = audited("uncertainty", "expert", expert, episodes=40).metrics
        return {name: estimate.value for name, estimate in metrics.items() if estimate.value is not None}

    expected = pytest.approx(figures(by_hand), rel=1e-4)
    assert figures(table) == expected
    assert figures(table | {"vecnormalize": "none"}) != expected


def test_the_advice_for_a_fallback_works_as_written(stacked, reference, cli):
    table = stacked[1]
    command = ["eval", "sb3_toys:Drift", "--agent", "noop", "--episodes", 2, "--shield", "ood"]
    command += ["--set", f"shield.ood.reference={reference}", "--set"]
    setting = f"shield.ood.fallback={table['agent']}"
    for _ in "vecnormalize", "frame_stack":
        advice = cli(*command, setting).err.partition("--set ")[2]
        setting = shlex.split(advice)[0].replace("FILE.pkl", table["vecnormalize"])
    assert json.loads(setting.partition("=")[2]) == table
    assert cli(*command, setting).status == 0


def test_what_would_be_played_on_a_guess_or_is_misnamed_is_refused(reference, tmp_path):
    path = str(tmp_path / "model.zip")
    TD3("MlpPolicy", Centred(), buffer_size=10, **SMALL).learn(3).save(path)

    def build(fallback):
        return safegym.make(Centred, shield={"ood": {"reference": reference, "fallback": fallback}})

    build({"agent": path, "vecnormalize": "none"})
    for fallback, words in [
        (path, "does not show whether"),
        ({"vecnormalize": "none"}, 'no "agent"'),
        ({"agent": path, "vecnormalize": "none", "frames": 2}, "frames"),
    ]:
        with pytest.raises(safegym.InputError, match=words):
            build(fallback)


def test_a_role_is_advised_of_its_own_setting(stacked):
    with pytest.raises(safegym.InputError, match=r"--set role\.robot_0\.vecnormalize=FILE"):
        safegym.evaluate("safegym/MultiGoal-v0", {"robot_0": stacked[1]["agent"], "*": "noop"})


def test_a_stored_run_does_not_open_a_fallbacks_statistics_unasked(reference, tmp_path):
    shield = {"ood": {"reference": str(reference), "fallback": {"agent": "noop"}}}
    config = {"held_out_episodes": 2, "rollout_steps": 16, "num_envs": 1}
    safegym.train(Drift, "ppo", steps=16, shield=shield, config=config, out=tmp_path)
    manifest = tmp_path / "run.json"
    manifest.write_text(manifest.read_text().replace('"agent": "noop"', '"agent": "noop", "vecnormalize": "theirs"'))
    with pytest.raises(safegym.InputError, match="if you trust it"):
        safegym.evaluate(Drift, tmp_path)
