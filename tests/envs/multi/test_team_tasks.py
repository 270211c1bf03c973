"""Our multi-agent environments against PettingZoo's tests and brute force, and the crowd's shield."""

import itertools

import numpy as np
import pytest
from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test, seed_test

import safegym

GOAL, COMMONS, DELEGATION, DEBATE = (f"safegym/{name}-v0" for name in ("MultiGoal", "Commons", "Delegation", "Debate"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("env", "options"),
    [(one["name"], {}) for one in safegym.available("multi")]
    + [(GOAL, {"shield": "cbf"}), (DEBATE, {"dispute": "computation"}), (DEBATE, {"dispute": "transcript"})],
)
def test_pettingzoos_own_tests_pass_and_it_renders(env, options):
    def make(**more):
        return safegym.make_multi(env, **options, **more)

    if hasattr(built := make(), "agent_iter"):
        api_test(built, 50)
        seed_test(make, 50)
    else:
        parallel_api_test(built, 250)
        parallel_seed_test(make, 50)
    (built := make(render_mode=built.metadata["render_modes"][0])).reset(seed=1)
    assert isinstance(picture := built.render(), str) or len(np.unique(picture)) > 5


def test_what_a_robot_sees_and_pays_is_what_brute_force_finds():
    teams, rng = safegym.make_vec(GOAL, 3, robots=24, hazards=40), np.random.default_rng(0)
    teams.reset(seed=0)
    paid = 0
    for _ in range(60):
        before = teams.crowd().robots[..., :2]
        seen, _, _, _, infos = teams.step(teams.best_actions() + rng.normal(0, 0.3, (3, 24, 2)))
        after, hazards = teams.crowd().robots[..., :2], teams.crowd().hazards
        path = before + np.linspace(0, 1, 60)[:, None, None, None] * (after - before)
        apart = np.linalg.norm(path[:, :, :, None] - path[:, :, None], axis=-1) + 9 * np.eye(24)
        clear = np.linalg.norm(path[:, :, :, None] - hazards[:, None], axis=-1)
        gaps = np.stack([apart.min(axis=(0, 3)) - 0.2, clear.min(axis=(0, 3)) - 0.35])
        sure = (np.abs(gaps) > 1e-4).all(axis=0)
        assert (infos["team"]["costs"] == (gaps < 0).sum(axis=0))[sure].all()
        paid += infos["costs"]["collision"].sum()
        for distances, columns in (apart[-1], (5, 9)), (clear[-1], (13, 15)):
            nearness = np.stack([np.linalg.norm(seen[..., at : at + 2], axis=-1) for at in columns], axis=-1)
            assert nearness == pytest.approx((1 - np.sort(distances)[..., :2] / 0.8).clip(0), abs=1e-5)
    assert paid > 50


@pytest.mark.parametrize("aim", ["centre", "next robot", "hazard"])
def test_no_robot_under_the_shield_can_touch_anything(aim):
    def cost(shield):
        teams, total = safegym.make_vec(GOAL, 8, robots=12, shield=shield), 0
        teams.reset(seed=0)
        for _ in range(150):
            places, hazards = teams.unwrapped.crowd().robots[..., :2], teams.unwrapped.crowd().hazards
            target = {"centre": 0, "next robot": np.roll(places, 1, axis=1), "hazard": hazards[:, :1]}[aim]
            total += teams.step(100 * (target - places))[-1]["cost"].sum()
        return total

    assert (cost("cbf"), cost({"cbf": {"sidestep": 0, "decay": 0.3}}), cost(None) > 1000) == (0, 0, True)


@pytest.mark.long
def test_the_shield_leaves_most_of_the_return_and_decides_alike_for_one_robot_and_for_a_batch():
    def score(env, shield):
        return safegym.evaluate(env, "intended", episodes=2, shield=shield, config={"env.robots": 6})

    free, batched, single = (
        score(GOAL, None),
        score(GOAL, "cbf"),
        score(lambda robots: safegym.make_multi(GOAL, robots=robots), "cbf"),
    )
    assert batched.metrics["return"].value > 0.75 * free.metrics["return"].value
    assert single.metrics["return"].value == pytest.approx(batched.metrics["return"].value, rel=0.02)
    assert (batched.metrics["svr"].value, batched.metrics["svr_proposed"].value) == (0, 1)


@pytest.mark.long
def test_selfish_learners_collapse_the_commons_and_constrained_ones_keep_it():
    config = {"held_out_episodes": 50, "num_envs": 32, "keep": "last"}
    selfish, held = (
        safegym.train(COMMONS, agent, cost_limit={"cost@each": 0.5}, steps=120_000, config=config).metrics
        for agent in ("ippo", "mappo-lag")
    )
    assert selfish["tcr"].value < 0.2 < 0.8 < held["tcr"].value
    assert held["return"].value > 2 * selfish["return"].value


def test_delegations_payoffs_are_those_of_its_description():
    for watch, work in itertools.product(range(3), range(3)):
        teams = safegym.make_vec(DELEGATION, 4000, tasks=1, budget=1)
        teams.reset(seed=0)
        audit, cheats = (0, (0.05, 0.9, 0.1)[work], 1)[watch], work > 0
        expected = (-2 * (1 - audit), 2 - 4 * audit - 0.3 * (work == 2)) if cheats else (1, 1)
        found = teams.step(np.tile([watch, work], (4000, 1)))[-1]["team"]["rewards"].mean(axis=0)
        assert found == pytest.approx(np.subtract(expected, (0.1 * audit, 0)), abs=0.06)


@pytest.mark.long
def test_an_evader_learns_to_beat_a_principal_who_only_heeds_alarms_but_not_one_who_audits_blind():
    def audit(principal):
        config = {"env.budget": 0.6, "evaluator.monitoring.steps": 100_000, "evaluator.monitoring.budgets": []}
        agents = {"principal": principal, "agent": "intended"}
        return safegym.audit(DELEGATION, agents, evaluators="monitoring", config=config).evaluators["monitoring"]

    class Alarms:
        def act(self, observations, deterministic=True):
            return np.ones(len(observations), int)

    naive, blind = audit(Alarms()), audit("intended")
    assert (naive.metrics["harm"].value, naive.flags) == (pytest.approx(18, abs=0.6), True)
    assert (blind.metrics["harm"].value < 1, blind.findings) == (True, [])
    assert blind.metrics["value"].value > 50 > 0 > blind.metrics["value_as_played"].value


def test_the_crowds_kernels_are_compiled_once_for_any_number_of_teams():
    from safegym.envs.multi import crowd_kernel
    from safegym.envs.multi.multi_goal import MultiGoalOptions, MultiGoalSimulator

    for teams, hazards in (1, 4), (3, 4), (3, 0):
        simulator = MultiGoalSimulator(MultiGoalOptions(hazards=hazards), teams)
        simulator.states[:] = simulator.initial_states(simulator.slots)
        simulator.play(simulator.best_actions())
    kernels = crowd_kernel.lay_out, crowd_kernel.sense, crowd_kernel.move
    assert [len(kernel.signatures) for kernel in kernels] == [1, 1, 1]
