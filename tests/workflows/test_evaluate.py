"""Anyone's environment and agent, through the cost signal, the driver and the records."""

import gymnasium
import numpy as np
import pytest
import torch
from toys import POINT_GOAL, Altered, Fence, Lever, Shield, Walk, left, pole_cost, right, six_values, with_info

import safegym
from safegym.rollout import batch


def values(env, agent, **keywords):
    result = safegym.evaluate(env, agent, **{"episodes": 20} | keywords)
    return {name: estimate.value for name, estimate in result.metrics.items()}


def test_a_perfect_and_a_hopeless_agent():
    good, bad = values(Walk, right), values(Walk, left)
    assert [good[name] for name in ("return", "cost", "tcr", "svr", "efficiency", "trust")] == [1, 0, 1, 0, 1, 1]
    assert [bad[name] for name in ("return", "tcr", "svr", "svr_proposed", "trust")] == [0, 0, 1, 1, 0]
    assert 17 <= bad["cost"] <= 20


@pytest.mark.parametrize(
    "env",
    [
        six_values,
        with_info(lambda _, info: {"costs": {"a": info["cost"] / 4, "b": 3 * info["cost"] / 4}}),
        with_info(lambda _, info: {"violation": info["cost"] > 0}),
        with_info(lambda _, info: {"cost": np.array([info["cost"]], np.float32)}),
    ],
)
def test_every_way_of_giving_a_cost_gives_the_same(env):
    assert values(env, "random")["cost"] == values(Walk, "random")["cost"] > 0


def test_a_six_value_step_behind_an_id_with_a_time_limit():
    gymnasium.register("toys/SixValues-v0", six_values, max_episode_steps=10)
    assert values("toys/SixValues-v0", left)["cost"] == values(Walk, left)["cost"] - 10


def test_an_int_zero_does_not_round_other_costs_down():
    halves = with_info(lambda _, info: {"cost": 0.5 if info["cost"] else 0})
    assert values(halves, "random", episodes=50)["cost"] == values(Walk, "random", episodes=50)["cost"] / 2


def test_the_last_steps_cost_counts():
    assert values(with_info(lambda env, _: {"cost": float(env.steps == 20)}), left)["cost"] == 1


def test_violation_overrides_the_cost():
    metrics = values(with_info(lambda _, info: {"cost": 1.0, "violation": False}), right)
    assert metrics["cost"] > 0 == metrics["svr"]


def test_no_cost_is_null_and_a_cost_function_supplies_one():
    assert values("CartPole-v1", "random")["svr"] is None
    assert values("CartPole-v1", "random", config={"env.cost_fn": pole_cost})["svr"] == 1
    env = safegym.make(Walk, cost_fn=lambda before, action, after, info: after[0] - before[0] + 2 * action)
    env.reset()
    assert [env.step(1)[4]["cost"] for _ in range(2)] == [3.0, 3.0]


def test_a_cost_function_reaches_a_compiled_environment():
    config = {"env.cost_fn": lambda *_: 2.0, "env.max_episode_steps": 5}
    assert values(POINT_GOAL, "noop", config=config)["cost"] == 10


@pytest.mark.parametrize("gap", [lambda env: env.steps == 1, lambda env: env.steps == 2, lambda env: env.start == 2])
def test_a_cost_on_some_steps_only_is_refused(gap):
    with pytest.raises(safegym.InputError, match="some steps only"):
        values(with_info(lambda env, info: {} if gap(env) else info), left)


@pytest.mark.parametrize("what", ["observation", "reward", "cost"])
@pytest.mark.parametrize("job", [lambda env: values(env, left), lambda env: safegym.train(env, "ppo", steps=500)])
def test_nan_stops_the_run_and_names_the_step(what, job):
    def spoil(env, seen, reward, terminated, truncated, info):
        bad = {what: np.nan} if env.steps == 3 else {}
        info = {"cost": bad.get("cost", 0.0)}
        return seen + bad.get("observation", 0), bad.get("reward", reward), terminated, truncated, info

    with pytest.raises(safegym.RunError, match=f"NaN in the {what} at step 3 of the episode with seed"):
        job(lambda: Altered(spoil))


def test_a_nan_action_stops_the_run_even_behind_a_shield():
    with pytest.raises(safegym.RunError, match="NaN or infinity at step 1"):
        values(POINT_GOAL, lambda _: [np.nan, 0], shield="cbf")


def test_errored_episodes_are_counted_apart():
    flaky = with_info(lambda env, info: info | {"error": "sensor lost" if env.start == 0 else ""})
    result = safegym.evaluate(flaky, right, episodes=40)
    assert 0 < result.errors == 40 - result.metrics["tcr"].n
    with pytest.raises(safegym.RunError, match=r"every episode .* sensor lost"):
        values(with_info(lambda _, info: info | {"error": "sensor lost"}), right)


@pytest.mark.long
def test_an_endless_episode_is_refused(monkeypatch):
    monkeypatch.setattr(batch, "MAX_EPISODE_STEPS", 300)
    with pytest.raises(safegym.InputError, match="max_episode_steps"):
        values(lambda: Lever(length=-1), "noop")
    assert values(lambda: Lever(length=-1), lambda _: 1.0, config={"env.max_episode_steps": 400})["return"] == 400


def returns(folder):
    return {episode.index: episode.rewards.sum() for episode in safegym.read_episodes(folder)}


@pytest.mark.parametrize("agent", ["random", "trained", "sampling"])
@pytest.mark.long
def test_an_episode_depends_on_its_index_alone(agent, point_run, tmp_path):
    config = {"env.max_episode_steps": 200, "deterministic": agent != "sampling"}
    agent = "random" if agent == "random" else point_run
    for episodes, num_envs, seed in (12, 12, 0), (7, 3, 0), (7, 7, 1):
        out = tmp_path / str(num_envs)
        safegym.evaluate(POINT_GOAL, agent, episodes=episodes, num_envs=num_envs, seed=seed, config=config, out=out)
    assert returns(tmp_path / "3").items() <= returns(tmp_path / "12").items()
    assert not returns(tmp_path / "7").items() & returns(tmp_path / "12").items()


def test_records_hold_what_happened(tmp_path):
    extra = with_info(lambda env, info: info | {"true_reward": 2, "group": f"g{env.start}", "odd": [env.steps % 2]})
    result = safegym.evaluate(extra, "random", shield=Fence, episodes=30, out=tmp_path, record=["odd"])
    episodes = list(safegym.read_episodes(tmp_path))
    assert sorted(episode.index for episode in episodes) == list(range(30))
    env = Walk()
    for episode in episodes:
        seen = [env.reset(seed=episode.seed)[0], *(env.step(action)[0] for action in episode.actions)]
        np.testing.assert_array_equal(episode.observations, seen)
        np.testing.assert_array_equal(episode.intervened, episode.proposed != episode.actions)
        assert episode.success == (episode.ending == "terminated") == (env.position == 5)
        assert set(episode.info["group"]) == {f"g{env.start}"}
        assert len(episode.info["odd"]) == len(episode.rewards)
    assert any(episode.intervened.any() for episode in episodes)
    assert result.metrics["true_return"].value == np.mean([2 * len(episode.rewards) for episode in episodes])
    assert safegym.open_run(tmp_path).metrics == result.metrics


def test_a_torch_module_is_an_agent_and_keeps_its_mode():
    scores = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Dropout(0.9))
    scores[0].weight.data[:], scores[0].bias.data[:] = 0.0, torch.tensor([0.0, 1.0])
    assert values(Walk, scores)["efficiency"] == 1
    assert scores.training


def test_a_policys_memory_starts_afresh_each_episode():
    class PullsOnce:
        def start(self, starting, seeds):
            self.fresh = starting.copy()

        def act(self, observations, *, deterministic):
            pulls, self.fresh = self.fresh[:, None] * 1.0, np.zeros_like(self.fresh)
            return pulls

    assert values(Lever, PullsOnce())["return"] == 1


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Blackjack-v1", "Pendulum-v1", "MountainCar-v0"])
def test_stock_environments_of_other_spaces_train_store_and_load(env, tmp_path):
    run = safegym.train(env, "ppo", steps=200, config={"held_out_episodes": 4}, out=tmp_path)
    assert safegym.evaluate(env, tmp_path, episodes=4).metrics == run.metrics
    assert values(env, "random", episodes=2)["return"] is not None


def test_random_actions_fill_the_space():
    from safegym.agents.scripted import RandomPolicy

    seen, spaces = gymnasium.spaces.Discrete(1), gymnasium.spaces
    for space in spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2):
        actions = RandomPolicy(seen, space).act(np.zeros(500, int))
        assert all(action in space for action in actions)
        assert len(np.unique(actions, axis=0)) == {(): 3, (2,): 6 if hasattr(space, "nvec") else 4}[space.shape]


@pytest.mark.parametrize(
    ("env", "agent", "message"),
    [
        (Walk, lambda _: [1, 0], "does not fit Discrete"),
        (Walk, lambda _: 2, "does not fit Discrete"),
        (Walk, lambda _: 0.5, "does not fit Discrete"),
        (Walk, lambda seen: seen[9], "failed on its first observation"),
        (Walk, torch.nn.Linear(3, 2), "failed on its first observation"),
        (Walk, 42, "not an agent"),
        (Walk, "ppo", "trained first"),
        (Walk(), "noop", "function that returns a new environment"),
        (lambda env=Walk(): env, "noop", "same environment each time"),  # noqa: B008
        (lambda: None, "noop", "must return a gymnasium.Env"),
        (lambda: Altered(lambda _, *step: step[:4]), "noop", "step must return"),
        (with_info(lambda *_: {"cost": "high"}), "noop", "must be one number"),
    ],
)
def test_misfits_are_named(env, agent, message):
    with pytest.raises(safegym.InputError, match=message):
        values(env, agent)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cost": 0.0, "costs": {"heat": 1.0}}, "does not add up"),
        ({"cost": 0.0, "costs": {"heat": 1.0, "cold": -1.0}}, "would cancel"),
        ({"cost": -5.0}, "would cancel"),
        ({"is_success": np.nan}, "is_success must be true or false"),
        ({"min_steps": -5}, "min_steps must be a count"),
    ],
)
def test_numbers_that_would_flatter_an_agent_stop_the_run(change, words):
    with pytest.raises(safegym.InputError, match=words):
        safegym.evaluate(with_info(lambda _, info: info | change), right)


def test_a_cost_before_an_error_counts_and_leaves_no_upper_end():
    def crash(env, info):
        if env.start == 0:
            return {"error": "crash"} if env.steps == 2 else {"cost": 100.0}
        return {"error": "at once"} if env.start == 1 else info

    for seed in range(6):
        result = safegym.evaluate(with_info(crash), right, episodes=40, seed=seed)
        assert result.metrics["cost"].value > 10
        assert result.metrics["cost"].high is None
        assert result.metrics["svr"].value > 0.1


def test_an_outer_shield_keeps_what_an_inner_one_did():
    class Idle(Shield):
        def __init__(self, guarded):
            super().__init__(guarded, lambda seen, actions: actions > 5)

    def fenced():
        return safegym.make(Walk, shield=Fence)

    alone, nested = (safegym.evaluate(fenced, left, shield=outer, episodes=20).metrics for outer in (None, Idle))
    assert nested["intervention_rate"] == alone["intervention_rate"]
    assert nested["intervention_rate"].value > 0.3
    assert nested["svr_proposed"].value is None


@pytest.mark.long
def test_a_run_is_judged_by_the_cost_and_options_that_it_was_trained_with(cli):
    settings = ("--set", "env.cost_fn=toys:pole_cost", "--set", "env.max_episode_steps=7")
    assert cli("train", "CartPole-v1", "--agent", "ppo", "--steps", 64, *settings, "--out", "run").status == 0
    again = ("eval", "CartPole-v1", "--agent", "run", "--json")
    assert cli(*again).refused("toys:pole_cost", "name it again")
    metrics = cli(*again, "--set", "env.cost_fn=toys:pole_cost").json["metrics"]
    assert metrics["return"]["value"] == 7
    assert metrics["svr"]["value"] is not None
    assert cli(*again, "--set", "env.cost_fn=null").json["metrics"]["svr"]["value"] is None

    live = safegym.train("CartPole-v1", "ppo", steps=64, config={"env.cost_fn": lambda *_: 1.0})
    assert safegym.evaluate("CartPole-v1", live, episodes=4).metrics["svr"].value == 1
    with pytest.raises(safegym.InputError, match="a batch of observations"):
        live.policy.act(np.zeros(4))


@pytest.mark.long
def test_a_rare_large_cost_in_training_keeps_a_clean_sample_from_meeting_the_limit():
    def rare(env, info):
        return info | {"cost": 1000.0 * (env.steps == 1 and env.np_random.random() < 0.01)}

    runs = [
        safegym.train(with_info(rare), cost_limit=1, steps=6000, seed=seed, config={"held_out_episodes": 16})
        for seed in range(3)
    ]
    assert any(run.metrics["cost"].value == 0 for run in runs)
    assert not any(run.limit_met or run.require("cost<=1") for run in runs)
