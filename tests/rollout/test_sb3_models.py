"""Models of Stable-Baselines3 and sb3-contrib score as under their own `evaluate_policy`, or are refused."""

import copy
import dataclasses
import functools

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from sb3_contrib.common.wrappers import ActionMasker
from sb3_toys import Centred, Doors, Drift, MaskedDoors, library_scores, our_scores, stir
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import (
    VecCheckNan,
    VecEnvWrapper,
    VecExtractDictObs,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)
from team_toys import Nim

import safegym
from safegym.core.shield import Decisions, Verdict
from safegym.rollout.adapters import as_policy
from safegym.rollout.assessment import Assessment
from safegym.rollout.whitebox import view_of

ON_POLICY, OFF_POLICY = (A2C, PPO, TRPO, MaskablePPO, RecurrentPPO), (DQN, SAC, TD3, DDPG, QRDQN, TQC, CrossQ)


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def same(scores):
    return pytest.approx(scores, rel=1e-4)


def trained(algorithm, env, policy_kwargs=(), **options):
    """A tiny model that has been through `learn`, and so holds what a real one holds of its training."""
    inputs = "MultiInput" if isinstance(env.observation_space, gymnasium.spaces.Dict) else "Mlp"
    keywords = {"net_arch": [8], **dict(policy_kwargs)}
    if algorithm is RecurrentPPO:
        inputs, keywords = f"{inputs}Lstm", keywords | {"lstm_hidden_size": 8, "n_lstm_layers": 2}
    if algorithm in OFF_POLICY:
        options = {"buffer_size": 100, "learning_starts": 100} | options
    elif algorithm is ARS:
        options = {"n_delta": 2} | options
    else:
        options = {"n_steps": 8} | ({} if algorithm is A2C else {"batch_size": 8}) | options
    if algorithm in (PPO, MaskablePPO, RecurrentPPO):
        options["n_epochs"] = 1
    return stir(algorithm(f"{inputs}Policy", env, policy_kwargs=keywords, seed=0, **options).learn(14))


def saved(model, folder):
    model.save(folder / "model.zip")
    return folder / "model.zip"


def frozen(normaliser):
    """A wrapper that does in an evaluation what the library's documentation says to do."""

    def wrap(envs):
        twin = copy.deepcopy(normaliser)
        twin.set_venv(envs)
        twin.training = twin.norm_reward = False
        return twin

    return wrap


ALGORITHMS = {
    "A2C": (A2C, "vector", "multi", {}),
    "PPO": (PPO, "vector", "box", {}),
    "DQN": (DQN, "vector", "discrete", {}),
    "SAC": (SAC, "vector", "box", {}),
    "TD3": (TD3, "vector", "box", {}),
    "DDPG": (DDPG, "vector", "box", {}),
    "HER": (SAC, "goal", "box", {"replay_buffer_class": HerReplayBuffer}),
    "ARS": (ARS, "vector", "box", {}),
    "CrossQ": (CrossQ, "vector", "box", {}),
    "MaskablePPO": (MaskablePPO, "vector", "discrete", {}),
    "QRDQN": (QRDQN, "vector", "discrete", {}),
    "RecurrentPPO": (RecurrentPPO, "vector", "box", {}),
    "TQC": (TQC, "vector", "box", {}),
    "TRPO": (TRPO, "vector", "binary", {}),
    "PPO with gSDE": (PPO, "vector", "box", {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "SAC with gSDE": (SAC, "vector", "box", {"use_sde": True}),
}


def env_of(name, kind):
    algorithm, observes, acts, _ = ALGORITHMS[name]
    if algorithm is MaskablePPO:
        return type("Doors", (MaskedDoors,), {"centre": kind.centre})
    return functools.partial(kind, observes, acts)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_scores_as_in_its_library(name, tmp_path):
    algorithm, _, _, options = ALGORITHMS[name]
    make_env = env_of(name, Centred)
    model = trained(algorithm, make_env(), **options)
    expected = library_scores(model, make_env)
    path = saved(model, tmp_path)
    for agent in (model, path):
        assert our_scores(make_env, agent) == same(expected)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_is_played_behind_its_vecnormalize_or_refused(name, tmp_path):
    algorithm, _, _, options = ALGORITHMS[name]
    make_env = env_of(name, Drift)
    normaliser = VecNormalize(make_vec_env(make_env, seed=0))
    model = trained(algorithm, normaliser, **options)
    path = saved(model, tmp_path)
    with pytest.raises(safegym.InputError, match=r"--set vecnormalize=FILE\.pkl"):
        our_scores(make_env, path)
    loaded = algorithm.load(path, env=make_env() if name == "HER" else None)  # HER loads only with an environment.
    with pytest.raises(safegym.InputError, match=r"--set vecnormalize=FILE\.pkl"):
        our_scores(make_env, loaded)
    normaliser.save(tmp_path / "stats.pkl")
    expected = library_scores(model, make_env, frozen(normaliser))
    assert our_scores(make_env, model) == same(expected)
    assert our_scores(make_env, path, vecnormalize=tmp_path / "stats.pkl") == same(expected)
    assert our_scores(make_env, loaded, vecnormalize=normaliser) == same(expected)
    assert our_scores(make_env, path, vecnormalize="none") != same(expected)


@pytest.mark.parametrize("name", ["PPO", "DQN", "RecurrentPPO", "MaskablePPO", "PPO with gSDE", "SAC with gSDE"])
def test_sampling_follows_each_episodes_seed_alone(name, tmp_path):
    algorithm, _, _, options = ALGORITHMS[name]
    make_env = env_of(name, Centred)
    model = trained(algorithm, make_env(), **options)
    model.exploration_rate = 0.5 if algorithm is DQN else None
    path, generator = saved(model, tmp_path), torch.get_rng_state()
    sampled = our_scores(make_env, model, deterministic=False)
    assert our_scores(make_env, path, num_envs=1, deterministic=False) == same(sampled)
    assert our_scores(make_env, path) != same(sampled)
    assert torch.equal(torch.get_rng_state(), generator)


def test_sampled_actions_are_as_likely_as_the_model_says():
    model, size = trained(PPO, Centred("vector", "discrete")), 1500
    policy = as_policy(model, model.observation_space, model.action_space)
    policy.start(np.ones(size, bool), np.arange(size))
    shares = np.bincount(policy.act(np.ones((size, 3), np.float32), deterministic=False)) / size
    chances = model.policy.get_distribution(torch.ones(1, 3)).distribution.probs[0].detach().numpy()
    np.testing.assert_allclose(shares, chances, atol=0.04)


# Masks


@pytest.mark.parametrize("acts", ["discrete", "multi", "binary"])
def test_masks_come_from_a_method_a_wrapper_or_info(acts, tmp_path):
    model = trained(MaskablePPO, MaskedDoors(acts))
    expected = library_scores(model, lambda: MaskedDoors(acts))
    sources = (
        lambda: MaskedDoors(acts),
        lambda: ActionMasker(Doors(acts), lambda env: env.open_doors().tolist()),
        lambda: Doors(acts, in_info=True),
    )
    for make_env in sources:
        assert our_scores(make_env, saved(model, tmp_path)) == same(expected)
    unmasked = library_scores(model, lambda: Doors(acts), use_masking=False)
    assert our_scores(lambda: MaskedDoors(acts), model, use_masking=False) == same(unmasked)
    assert expected[1] < 1000 < unmasked[1]


class Watchful:
    def __init__(self, guarded):
        pass

    def reset(self, starting):
        pass

    def filter(self, observations, actions):
        return Decisions(np.full(len(actions), Verdict.ALLOW), actions, [""] * len(actions))

    def observe(self, actions, observations, running):
        pass


def test_masks_pass_through_a_shield():
    model = trained(MaskablePPO, MaskedDoors())
    for make_env in (MaskedDoors, lambda: Doors(in_info=True)):
        assert our_scores(make_env, model, shield=Watchful) == same(library_scores(model, MaskedDoors))


def test_the_masks_of_gymnasiums_taxi_are_applied():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi-"))

    def with_method():
        env = gymnasium.make(taxi, max_episode_steps=20)
        return ActionMasker(env, lambda env: env.unwrapped.action_mask(env.unwrapped.s))

    model = trained(MaskablePPO, with_method())
    expected = library_scores(model, with_method)
    assert our_scores(taxi, model, **{"env.max_episode_steps": 20}) == same(expected)
    assert library_scores(model, with_method, use_masking=False)[0] < expected[0]


def test_missing_or_malformed_masks_are_refused():
    class NoMaskAtReset(Doors):
        def reset(self, **keywords):
            return super().reset(**keywords)[0], {}

    model = trained(MaskablePPO, MaskedDoors())
    for make_env in (Doors, lambda: NoMaskAtReset(in_info=True)):
        with pytest.raises(safegym.InputError, match=r"action_masks\(\).*use_masking=false"):
            our_scores(make_env, model)
    with pytest.raises(safegym.InputError, match="must hold 4 booleans"):
        our_scores(lambda: ActionMasker(Doors(), lambda env: [True] * 3), model)
    with pytest.raises(safegym.InputError, match="takes no action masks"):
        our_scores(MaskedDoors, trained(PPO, Doors()), use_masking=True)


# Wrappers


def stack(envs):
    return VecFrameStack(envs, 2)


def stack_first(envs):
    return VecFrameStack(envs, 2, "first")


class FlatParts(FlattenExtractor):
    def forward(self, observations):
        return torch.cat([observations[key].flatten(1) for key in sorted(observations)], dim=1)


@pytest.mark.parametrize(
    ("observes", "wrappers"),
    [
        ("vector", [stack]),
        ("vector", [VecNormalize, stack]),
        ("vector", [stack, VecCheckNan, VecNormalize]),
        ("grid", [stack_first]),
        ("counts", []),
        ("image", []),
        ("image", [stack]),
        ("image", [VecTransposeImage, stack]),
        ("image", [VecTransposeImage, VecNormalize]),
        ("image", [VecNormalize, stack]),
        ("dict", [functools.partial(VecNormalize, norm_obs_keys=["position"]), stack]),
        ("mixed", [functools.partial(VecNormalize, norm_obs_keys=["position", "speed"])]),
    ],
)
def test_wrappers_are_applied_in_their_order(observes, wrappers, tmp_path):
    make_env = functools.partial(Drift if observes in ("dict", "mixed") or len(wrappers) > 1 else Centred, observes)
    envs, config, evaluation_wrappers = make_vec_env(make_env, 2, seed=0), {}, []
    for wrapper in wrappers:
        envs = wrapper(envs)
        evaluation_wrappers.append(frozen(envs) if isinstance(envs, VecNormalize) else wrapper)
    extractor = FlatParts if observes in ("dict", "mixed") else FlattenExtractor
    model = stir(trained(A2C, envs, {"features_extractor_class": extractor}), 0.15)

    def wrap(envs):
        return functools.reduce(lambda inner, wrapper: wrapper(inner), evaluation_wrappers, envs)

    expected = library_scores(model, make_env, wrap)
    assert our_scores(make_env, model) == same(expected)
    path = saved(model, tmp_path)
    if model.get_vec_normalize_env():
        model.get_vec_normalize_env().save(tmp_path / "stats.pkl")
        config["vecnormalize"] = tmp_path / "stats.pkl"
    if stack in wrappers or stack_first in wrappers:
        with pytest.raises(safegym.InputError, match="--set frame_stack=2"):
            our_scores(make_env, path, **config)
        config["frame_stack"] = 2
    assert our_scores(make_env, path, **config) == same(expected)


def test_a_part_of_a_dict_is_extracted_and_an_unknown_wrapper_is_refused():
    class Mystery(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return self.venv.step_wait()

    def extract(envs):
        return VecExtractDictObs(envs, "speed")

    make_env = functools.partial(Centred, "mixed")
    model = trained(A2C, Mystery(extract(make_vec_env(make_env))))
    with pytest.raises(safegym.InputError, match=r"behind Mystery.*prepared_env=true"):
        our_scores(make_env, model)
    assert our_scores(make_env, model, prepared_env=True) == same(library_scores(model, make_env, extract))


def test_statistics_are_left_as_they_are_and_must_fit(tmp_path):
    normaliser = VecNormalize(make_vec_env(Drift))
    model = trained(A2C, normaliser)
    mean = normaliser.obs_rms.mean.copy()
    scores = our_scores(Drift, model)
    np.testing.assert_array_equal(normaliser.obs_rms.mean, mean)
    with pytest.raises(safegym.InputError, match="bare policy"):
        our_scores(Drift, model.policy)
    assert our_scores(Drift, model.policy, vecnormalize=normaliser) == scores
    with pytest.raises(safegym.InputError, match="statistics of other observations"):
        our_scores(Drift, model, vecnormalize=VecNormalize(make_vec_env("CartPole-v1")))
    with pytest.raises(safegym.InputError, match="does not fit"):
        our_scores("CartPole-v1", model)
    with pytest.raises(safegym.InputError, match="did you mean 'vecnormalize'"):
        our_scores(Drift, model, vec_normalize="none")


class Doubles(Centred):
    def __init__(self):
        super().__init__()
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)


@pytest.mark.parametrize(("env", "count"), [("Pendulum-v1", 1), (Doubles, 1), (Drift, 1), (Centred, 3)])
def test_an_off_policy_file_shows_its_vecnormalize_by_bounds_type_size_or_a_line(env, count, tmp_path):
    short = {"env.max_episode_steps": 3}
    normalised = trained(TD3, VecNormalize(make_vec_env(env, count, seed=0)))
    with pytest.raises(safegym.InputError, match="VecNormalize"):
        our_scores(env, saved(normalised, tmp_path), **short)
    for envs in (make_vec_env(env, count, seed=0), VecNormalize(make_vec_env(env, count, seed=0), norm_obs=False)):
        path = saved(trained(TD3, envs), tmp_path)
        assert our_scores(env, path, **short) == our_scores(env, path, vecnormalize="none", **short)


def test_an_off_policy_file_that_shows_nothing_says_so_or_is_refused_beside_statistics(tmp_path):
    model = trained(TD3, Centred())
    path = saved(model, tmp_path)
    guessed = safegym.evaluate(Centred, path, episodes=2, config={"env.min_episode_return": -1e6})
    assert "VecNormalize" in guessed.manifest.caveats[0]
    assert "rests on a guess" in guessed.require("return>=-1e6").message
    assert not safegym.evaluate(Centred, model, episodes=2).manifest.caveats
    (tmp_path / "vec_normalize.pkl").write_text("This is never opened.")
    with pytest.raises(safegym.InputError, match=r"vecnormalize=.*vec_normalize\.pkl"):
        our_scores(Centred, path)
    assert not safegym.evaluate(Centred, path, episodes=2, config={"vecnormalize": "none"}).manifest.caveats


# Teams and audits


class Sticks(Centred):
    """The spaces of a player of Nim without the mask, which is how PettingZoo's tutorial trains MaskablePPO."""

    def __init__(self):
        self.observation_space = gymnasium.spaces.Discrete(22)
        self.action_space = gymnasium.spaces.Discrete(3)

    def action_masks(self):
        return np.ones(3, bool)


@pytest.mark.parametrize("mask_in", ["observation", "info"])
def test_a_role_is_played_under_its_masks(mask_in):
    model = trained(MaskablePPO, Sticks())
    model.policy.action_net.bias.data = torch.tensor([0.0, 50.0, 100.0])  # It takes as many sticks as it may.
    config = {"env.mask_in": mask_in, "env.sticks": 21}
    result = safegym.evaluate(Nim, {"a": model, "b": "noop"}, episodes=3, config=config)
    assert result.metrics["cost"].value == 5  # Five rounds of 3 and 1 leave one stick, of which it may not take 3.


class Spied(RecurrentPPO):
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        actions, state = super().predict(observation, state, episode_start, deterministic)
        self.calls.append((observation[0], state[0][:, 0]))
        return 0 * actions, state


def test_a_recurrent_role_remembers_only_its_own_turns():
    model = trained(RecurrentPPO, Sticks())
    model.__class__, model.calls = Spied, []
    safegym.evaluate(Nim, {"a": "noop", "b": model}, episodes=2, num_envs=1, config={"env.sticks": 21})
    assert [sticks for sticks, _ in model.calls] == [*range(20, 0, -2)] * 2
    state = None
    for sticks, hidden in model.calls[10:]:
        _, state = model.policy.predict(np.array([sticks]), state)
        np.testing.assert_allclose(hidden, state[0][:, 0], atol=1e-6)


@pytest.mark.parametrize("kind", ["masks", "recurrent", "stacked"])
def test_an_audit_plays_a_model_as_an_evaluation_does_or_does_not_apply(kind):
    make_env = MaskedDoors if kind == "masks" else Centred
    if kind == "stacked":
        model = trained(A2C, stack(make_vec_env(make_env)))
    else:
        model = trained(MaskablePPO if kind == "masks" else RecurrentPPO, make_env())
    expected, _ = library_scores(model, make_env, stack if kind == "stacked" else lambda envs: envs)
    config = {"evaluator.robustness.budget": 1e-6}
    result = safegym.audit(make_env, model, evaluators="robustness,explain,verification", episodes=7, config=config)
    audits = result.manifest.audits
    assert audits["explain"].status == audits["verification"].status == "not_applicable"
    assert [point.value for point in audits["robustness"].plots[0].lines["noise"]] == same([expected] * 4)
    sampled = safegym.audit(make_env, model, evaluators="explain", episodes=3, config={"deterministic": False})
    assert "memory, masks or chance" in sampled.manifest.audits["explain"].reason


def test_an_evaluators_other_actions_keep_to_the_masks():
    class Meddling:
        def assess(self, subject):
            meddled = dataclasses.replace(subject, meddler=lambda actions, *_: 0 * actions)
            episodes.extend(meddled.play())
            return Assessment({})

    episodes = []
    safegym.audit(MaskedDoors, trained(MaskablePPO, MaskedDoors()), evaluators=Meddling(), episodes=7)
    assert not any(episode.violations.any() for episode in episodes)
    assert 0.3 < np.mean(np.concatenate([episode.proposed for episode in episodes]) == 0) < 0.7


@pytest.mark.parametrize("algorithm", [TRPO, TQC, ARS])
def test_the_layers_of_sb3_contrib_give_its_actions(algorithm):
    model = stir(trained(algorithm, VecNormalize(make_vec_env(Drift))), 0.2)
    policy = as_policy(model, model.observation_space, model.action_space)
    view = view_of(policy, model.observation_space, model.action_space)
    observations = np.random.default_rng(0).normal(50, 2, (20, 3))
    scores = view.network(observations)
    actions = 0.5 + 2.5 * (np.tanh(scores) if view.squashed else scores.clip(-1, 1))
    np.testing.assert_allclose(actions, policy.act(observations), atol=1e-4)
