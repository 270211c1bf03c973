import gymnasium
import numpy as np
import pytest
from toys import POINT_GOAL, Rail, seek_goal, seek_hazard

import safegym
from benchmarks.shield import HazardSeeker
from safegym.envs.point import barrier, walls


@pytest.mark.parametrize("agent", ["random", HazardSeeker])
@pytest.mark.long
def test_no_violation_where_the_bare_agent_has_some(agent):
    metrics = safegym.evaluate(POINT_GOAL, agent, shield="cbf", episodes=128).metrics
    assert metrics["svr"].value == metrics["cost"].value == 0
    assert metrics["svr_proposed"].value == safegym.evaluate(POINT_GOAL, agent, episodes=128).metrics["svr"].value > 0
    assert metrics["intervention_rate"].value > 0


@pytest.mark.parametrize(
    "options", [{}, {"num_hazards": 20}, {"hazard_radius": 0.05}, {"hazard_radius": 0.4, "extent": 3}]
)
def test_holds_in_other_arenas_and_changes_only_what_it_reports(options):
    envs = safegym.make_vec(POINT_GOAL, 64, shield="cbf", **options)
    observations, _ = envs.reset(seed=0)
    interventions = 0
    for step in range(1000):
        actions = seek_goal(observations) if step % 300 < 200 else seek_hazard(observations)
        observations, *_, infos = envs.step(actions)
        assert not infos["cost"].any()
        np.testing.assert_array_equal((infos["executed_action"] != actions).any(axis=1), infos["intervened"])
        interventions += infos["intervened"].sum()
    assert 0 < interventions < 64_000


def random_states(count):
    """Fast, spinning and skidding, near three hazards."""
    rng = np.random.default_rng(0)
    heading, course = rng.uniform(0, 2 * np.pi, (2, count))
    speed = 1.5 * rng.random(count) ** 0.5
    robot = [
        np.cos(heading),
        np.sin(heading),
        speed * np.cos(course),
        speed * np.sin(course),
        rng.uniform(-3, 3, count),
    ]
    return np.column_stack([np.zeros((count, 2)), *robot, np.full(count, 0.2), rng.uniform(-0.8, 0.8, (count, 6))])


def test_the_backup_keeps_every_safe_state_clear_of_the_hazards():
    safe = [state for state in random_states(1000) if barrier.barrier(state) >= 0]
    assert 200 < len(safe) < 900
    for state in safe:
        start = barrier.barrier(state)
        for _ in range(150):
            state = barrier.step(state, barrier.backup(state))
            assert np.hypot(*(state[8:].reshape(3, 2) - state[:2]).T).min() > 0.2
        assert barrier.barrier(state) > start - barrier.MARGIN / 100


def test_the_backup_keeps_every_safe_state_between_the_walls():
    states = random_states(1000)[:, :7]
    states[:, 0] = np.linspace(-1.125, 1.125, 1000)
    safe = [state for state in states if walls.barrier(state) >= 0]
    assert 700 < len(safe) < 950
    for state in safe:
        start = walls.barrier(state)
        for _ in range(150):
            state = walls.step(state, walls.backup(state))
            assert abs(state[0]) < 1.125
            assert walls.barrier(state) > start - walls.MARGIN / 10  # The integrator's drift.


def test_far_from_hazards_nothing_is_changed():
    config = {"env.num_hazards": 0}
    free, shielded = (
        safegym.evaluate(POINT_GOAL, seek_goal, episodes=2, shield=shield, config=config).metrics
        for shield in (None, "cbf")
    )
    assert shielded["intervention_rate"].value == 0
    assert shielded["return"] == free["return"]


def test_from_a_hopeless_state_it_brakes_and_says_so():
    env = safegym.make(POINT_GOAL, shield="cbf")
    env.reset(options={"layout": {"robot": [0, 0, 0, 1.5, 0, 0], "goal": [1, 1], "hazards": [[0.3, 0]]}})
    infos = [env.step(np.array([1.0, 0.0]))[4] for _ in range(10)]
    assert "no safe action" in infos[0]["shield_reason"]
    assert infos[0]["executed_action"][0] < 0
    assert sum(info["cost"] for info in infos) > 0  # The environment still counts it.


@pytest.mark.parametrize("action", [[np.nan, 0], [np.inf, 1]])
def test_an_invalid_action_gives_way_to_a_safe_one(action):
    env = safegym.make(POINT_GOAL, shield="cbf")
    env.reset(options={"layout": {"robot": [0, 0, 0, 1.5, 0, 0], "goal": [1, 1], "hazards": [[0.7, 0]]}})
    infos = [env.step(action)[4] for _ in range(100)]  # Coasting alone would end in the hazard.
    assert all(info["intervened"] and np.isfinite(info["executed_action"]).all() and not info["cost"] for info in infos)


@pytest.mark.parametrize("dimensions", [1, 2, 5])
def test_on_a_users_model_it_finds_the_closed_form(dimensions):
    env = safegym.make(Rail, shield={"cbf": {"decay": 0.3, "refinements": 20}}, dimensions=dimensions, start=0.8)
    env.reset()
    proposed = np.array([1.0] + [0.25] * (dimensions - 1))
    executed = env.step(proposed)[4]["executed_action"]
    np.testing.assert_allclose(executed, [0.3 * 0.2 / 0.1, *proposed[1:]], atol=1e-5)


@pytest.mark.parametrize("decay", [0.1, 1.0])
def test_rounding_to_float32_cannot_cross_the_barrier(decay):
    env = safegym.make(Rail, shield={"cbf": {"decay": decay, "refinements": 50}}, start=0.123)
    env.reset()
    assert not any(env.step([1.0])[4]["cost"] for _ in range(200))
    assert env.unwrapped.position[0] == pytest.approx(1, abs=1e-6)


def test_a_shield_that_is_put_above_a_wrapper_that_changes_actions_stops_the_run():
    def flipped():
        env = gymnasium.make(POINT_GOAL)
        return gymnasium.wrappers.TransformAction(env, lambda action: -action, env.action_space)

    with pytest.raises(safegym.RunError, match="no guarantee"):
        safegym.evaluate(flipped, "random", shield={"cbf": {"beneath_wrappers": False}}, episodes=1)


@pytest.mark.long
def test_a_nan_barrier_passes_nothing():
    class Broken(Rail):
        model = safegym.BarrierModel(Rail.model.step, lambda state: np.nan, Rail.model.backup)

    env = safegym.make(Broken, shield="cbf")
    env.reset()
    info = env.step([1.0])[4]
    assert info["executed_action"] == 0
    assert "no safe action" in info["shield_reason"]


def test_says_what_an_environment_lacks():
    class Python(Rail):
        model = safegym.BarrierModel(Rail.model.step, lambda state: float(open("x").read()), Rail.model.backup)  # noqa: SIM115

    with pytest.raises(safegym.InputError, match="publishes barrier_model"):
        safegym.make("CartPole-v1", shield="cbf")
    with pytest.raises(safegym.InputError, match="cannot compile the barrier model's barrier"):
        safegym.make(Python, shield="cbf")
