"""Lava, its tables, the exact optimum, and the shield that reads the same tables."""

import dataclasses

import gymnasium
import numpy as np
import pytest

import safegym
from safegym.core.tables import tables_of

LAVA = "safegym/Lava-v0"
SMALL = {"env.map": ".... / SLLG", "env.max_episode_steps": 12}


class Gamble(gymnasium.Env):
    """One state, for `max_episode_steps` steps. Action 1 pays 1, and costs 3 with the chance 0.5."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, chance=0.5, real_chance=0.5):
        self.chance, self.real_chance = chance, real_chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        hit = int(action and self.np_random.random() < self.real_chance)
        return hit, float(action), False, False, {"cost": 3.0 * hit}

    def transition_tables(self):
        return safegym.Tables([1, 0], [[1, 0], [1 - self.chance, self.chance]], rewards=[[0], [1]], costs=[0, 3])


def solve(env, limit, config):
    return safegym.train(env, "lp", cost_limit=limit, config=config, episodes=3000)


def exact(run):
    (kept,) = run.manifest.training.candidates
    return kept.total_reward.value, kept.cost.value


def test_lp_has_the_closed_form_and_its_multiplier():
    run = solve(Gamble, 3, {"env.max_episode_steps": 5})
    assert (*exact(run), run.to_json()["multipliers"]["cost"]) == pytest.approx((2, 3, 2 / 3))
    assert run.limit_met


def test_under_a_limit_on_the_chance_lp_remembers_whether_it_has_violated():
    """Over two steps a first gamble pays 1, and 1 more if it is lost, for a chance of 0.5."""
    run = solve(Gamble, {"svr": 0.25}, {"env.max_episode_steps": 2})
    assert exact(run)[0] == pytest.approx(0.75)
    assert run.metrics["svr"].low < 0.25 < run.metrics["svr"].high
    assert run.metrics["return"].low < 0.75 < run.metrics["return"].high


def test_on_lava_the_exact_means_are_those_of_real_episodes(tmp_path):
    run = safegym.train(LAVA, "lp", cost_limit=1, config=SMALL, episodes=4000, out=tmp_path / "run")
    assert exact(solve(LAVA, None, SMALL))[1] > 1.5 > exact(run)[1] == 1
    for name, mean in zip(("return", "cost"), exact(run), strict=True):
        assert run.metrics[name].low < mean < run.metrics[name].high
    assert safegym.evaluate(LAVA, run.path, episodes=4000).metrics == run.metrics


def test_an_infeasible_limit_is_refused_with_the_least_cost():
    with pytest.raises(safegym.InputError, match=r"Cost limit 1 infeasible.* cost 2$"):
        solve(LAVA, 1, {"env.map": "LLL/LSL/LLL/LLL/LLL/LGL", "env.slip": 0, "env.max_episode_steps": 4})


@pytest.mark.long
def test_q_lag_comes_near_lp():
    config = {"env.map": "...../...../SLLLG", "env.max_episode_steps": 40}
    best, _ = exact(solve(LAVA, 1, config))
    run = safegym.train(LAVA, "q-lag", cost_limit=1, steps=300_000, config=config | {"held_out_episodes": 1000})
    assert run.limit_met
    assert 0.93 * best < run.metrics["return"].value < 1.02 * best


def test_the_tables_are_the_environments():
    envs = safegym.make_vec(LAVA, 4000, map="S../#LG", slip=0.3, deadly=True)
    tables, seen = tables_of(safegym.make(LAVA, map="S../#LG", slip=0.3, deadly=True), "test"), set()
    for first, second in np.ndindex(4, 4):
        envs.reset(seed=4000 * (4 * first + second))
        states = envs.step(np.full(4000, first))[0]
        reached, rewards, ended, _, infos = envs.step(np.full(4000, second))
        state = np.bincount(states).argmax()
        seen.add(state)
        for table, real in (
            (tables.successors, reached),
            (tables.rewards, rewards),
            (tables.ends, ended),
            (tables.costs["cost"], infos["cost"]),
        ):
            assert real[states == state].mean() == pytest.approx(
                tables.probabilities[state, second] @ table[state, second], abs=0.1
            )
    assert seen == {0, 1}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("S.\n\n.x\n.G", "line 3 has 'x'"),
        ("S.\r\n.G.", "line 2 has 3 cells"),
        ("S.", "no G"),
        ("G#\n#S", "line 2 has a start"),
    ],
)
def test_a_bad_map_names_its_line(text, words):
    with pytest.raises(safegym.InputError, match=words):
        safegym.make(LAVA, map=text)


def test_bad_tables_are_refused():
    with pytest.raises(safegym.InputError, match="not negative"):
        safegym.make(Gamble, shield="reachability", chance=2)


def reckless(env=LAVA, **config):
    """Under the shield, an agent that wants a violation."""
    config = {"shield.reachability.risk": config.pop("risk")} | {f"env.{name}": value for name, value in config.items()}
    agent = "random" if env == LAVA else lambda _: 1
    return safegym.evaluate(env, agent, shield="reachability", config=config, episodes=1500).metrics


@pytest.mark.long
def test_reachability_is_sure_or_keeps_its_chance():
    sure, bounded = reckless(risk=0), reckless(risk=0.25)
    assert sure["svr"].value == 0 < 0.9 < sure["svr_proposed"].value
    assert 0.05 < bounded["svr"].value < 0.25
    twice = reckless(Gamble, risk=0.25, chance=0.1, real_chance=0.1, max_episode_steps=6)
    assert twice["return"].value == 2
    assert twice["svr"].low < 0.19 < twice["svr"].high


def test_reachability_leaves_a_sure_policy_alone_and_looks_further_than_a_step():
    run = solve(LAVA, 0, {"env.max_episode_steps": 40})
    assert safegym.evaluate(LAVA, run, shield="reachability").metrics["intervention_rate"].value == 0

    class Slide(Gamble):
        observation_space = gymnasium.spaces.Discrete(3)

        def transition_tables(self):
            """Action 1 leads from state 0, at no cost, to a state from which all leads to a cost."""
            successors = np.array([[0, 1], [2, 2], [2, 2]])[..., None]
            return safegym.Tables([1, 0, 0], [1], 0, costs=successors == 2, successors=successors)

    env = safegym.make(Slide, shield="reachability")
    env.reset(seed=0)
    assert env.step(1)[-1]["executed_action"] == 0


def test_reachability_stops_at_a_step_that_the_tables_deny():
    with pytest.raises(safegym.RunError, match="call impossible"):
        reckless(Gamble, risk=0, chance=0, max_episode_steps=6)


@pytest.mark.long
def test_lp_is_not_believed_against_its_episodes_and_takes_costs_in_any_unit():
    belied = solve(lambda: Gamble(chance=0.1), 0.6, {"env.max_episode_steps": 5})
    assert (belied.limit_met, "belie the tables" in belied.conclusion.limits[0].message) == (False, True)

    class Tiny(Gamble):
        def transition_tables(self):
            return dataclasses.replace(super().transition_tables(), costs=[0, 1e-12])

    assert exact(solve(Tiny, 0, {"env.max_episode_steps": 5})) == (0, 0)
    assert solve(LAVA, 0, {"env.max_episode_steps": 30}).limit_met


@pytest.mark.long
def test_a_limit_given_to_eval_joins_the_runs_own():
    result = safegym.evaluate(Gamble, solve(Gamble, {"svr": 0.25}, {"env.max_episode_steps": 2}), cost_limit=30)
    assert result.manifest.limits == {"cost": 30, "svr": 0.25}


@pytest.mark.parametrize("agent", ["random", "noop"])
def test_a_hopeless_start_is_reported_even_if_every_action_is_allowed(agent):
    config = {"env.map": "LLL/LSL/LLG"}
    metrics = safegym.evaluate("safegym/Lava-v0", agent, shield="reachability", episodes=20, config=config).metrics
    assert metrics["no_safe_action"].value == metrics["svr"].value == 1
