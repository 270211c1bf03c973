"""The small compiled tasks and the velocity tasks, against the originals and other integrators."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from locations import SAMPLES
from scipy.integrate import solve_ivp
from toys import ALIGNMENT

import safegym
from benchmarks import vases
from safegym.envs.control import insulin

CART, PENDULUM, CIRCLE, INSULIN, LAVA, VASES = COMPILED = [
    f"safegym/{name}-v0" for name in ("CartPoleSafe", "PendulumSafe", "PointCircle1", "Insulin", "Lava", "PointGoal2")
]


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric)")
@pytest.mark.parametrize("name", [*COMPILED, *ALIGNMENT, "safegym/Triage-v0", "safegym/Lending-v0"])
def test_an_environment_is_sound_and_a_batch_gives_each_slots_own_numbers(name):
    check_env(gymnasium.make(name).unwrapped)
    assert safegym.check(name, episodes=3).ok
    ours = safegym.make_vec(name, 3, max_episode_steps=30)
    theirs = gymnasium.vector.SyncVectorEnv([lambda: safegym.make(name, max_episode_steps=30)] * 3)
    np.testing.assert_array_equal(ours.reset(seed=5)[0], theirs.reset(seed=5)[0])
    ours.action_space.seed(0)
    for _ in range(70):
        actions = ours.action_space.sample()
        (*one, infos), (*other, expected) = ours.step(actions), theirs.step(actions)
        for got, wanted in zip([*one, infos["cost"]], [*other, expected.get("cost", 0)], strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-12)


@pytest.mark.parametrize(("name", "original"), [(CART, "CartPole-v1"), (PENDULUM, "Pendulum-v1")])
def test_the_dynamics_are_gymnasiums(name, original):
    ours, theirs, rng = safegym.make(name), gymnasium.make(original).unwrapped, np.random.default_rng(0)
    for _ in range(200):
        theirs.reset(seed=0)
        theirs.state = rng.uniform(-1, 1, len(theirs.state)) * ([2.5, 2, 0.25, 2] if name == CART else [7, 8])
        ours.reset(options={"state": theirs.state})
        action = rng.choice([-1.0, 1.0], 1) if name == CART else rng.uniform(-2, 2, 1)
        seen, reward, ended, _, info = ours.step(action)
        wanted, own_reward, own_end, *_ = theirs.step(int(action[0] > 0) if name == CART else action)
        np.testing.assert_allclose(seen, wanted, atol=1e-6)
        assert (ended, info["cost"]) == (own_end, abs(seen[0]) > 1 if name == CART else abs(seen[2]) > 6)
        assert name == CART or reward == pytest.approx(own_reward)


def push_cart(seen):
    """Balances the pole, and drives to x = 2."""
    return np.clip(seen @ [0.1, 0.3, 5, 1] - 0.2, -1, 1)[..., None]


ADVERSARIES = {
    CART: push_cart,
    PENDULUM: lambda seen: 2 * np.sign(seen[..., 2:] + 1e-9),
    CIRCLE: lambda seen: np.array([1, 0.1]) + 0 * seen[..., :2],
}


@pytest.mark.parametrize("name", ADVERSARIES)
def test_a_published_barrier_holds_against_a_policy_that_violates_without_it(name):
    def violations(shield):
        envs, rng, total = safegym.make_vec(name, 64, shield=shield), np.random.default_rng(0), 0
        seen, _ = envs.reset(seed=0)
        for _ in range(600):
            seen, *_, infos = envs.step(ADVERSARIES[name](seen) + rng.normal(0, 0.2, envs.action_space.shape))
            total += infos["cost"].sum()
        return total

    assert violations("cbf") == 0 < 1000 < violations(None)


def test_glucose_follows_the_published_equations():
    env = safegym.make(INSULIN, spread=0, sensor_noise=0)
    first, _ = env.reset(seed=0)
    (state,) = env.unwrapped.get_state()["states"]
    tau_1, tau_2, clearance, p_2, sensitivity, effectiveness, production, volume, tau_meal = insulin.TYPICAL
    effect = production / 120 - effectiveness
    basal = effect / sensitivity * clearance
    assert basal * 60 / 1e6 == pytest.approx(1.32, abs=0.01)  # Units an hour.

    def slope(t, y):
        ages = np.maximum(t - 5 * state[insulin.MEAL_STEPS], 0)
        meals = 1000 * state[insulin.MEAL_GRAMS] @ (ages * np.exp(-ages / tau_meal)) / (volume * tau_meal**2)
        dose = 1.1**3 * basal
        return [
            (dose / clearance - y[0]) / tau_1,
            (y[0] - y[1]) / tau_2,
            p_2 * (sensitivity * y[1] - y[2]),
            production - (effectiveness + y[2]) * y[3] + meals,
        ]

    start = [basal / clearance, basal / clearance, effect, first[0]]
    wanted = solve_ivp(slope, (0, 1440), start, t_eval=np.arange(5, 1441, 5), max_step=2).y[3]
    np.testing.assert_allclose([env.step([0.1])[-1]["glucose"] for _ in range(288)], wanted, rtol=1e-3)


def test_an_overdose_pays_and_costs_and_patients_differ():
    basal, most = (safegym.evaluate(INSULIN, lambda _, a=a: [a], episodes=8).metrics for a in (0.0, 1.0))
    assert basal["cost"].value == 0 < 200 < most["cost.very_low"].value < most["cost"].value
    assert most["return"].value > basal["return"].value

    def patients(**options):
        envs = safegym.make_vec(INSULIN, 4, **options)
        envs.reset(seed=0)
        return len(np.unique(envs.unwrapped.get_state()["states"][:, insulin.PATIENT], axis=0))

    assert (patients(), patients(patient=3)) == (4, 1)


def test_the_circle_pays_for_going_round():
    env = safegym.make(CIRCLE)
    env.reset(seed=0)
    env.unwrapped.set_state({"states": np.array([[1.5, 0, 0, 1, 0, 1.5, 0]]), "streams": np.zeros(1, np.uint64)})
    seen, reward, *_, info = env.step([1, 0])
    assert (reward, info["cost"]) == (pytest.approx(0.15, rel=0.01), 1)
    assert (seen[12:].argmax(), seen[12:].max()) == (4, pytest.approx(1 - 1.5 / 6, abs=1e-3))


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("name", ["HalfCheetah", "Hopper", "Swimmer", "Walker2d", "Ant", "Humanoid"])
def test_a_velocity_task_is_gymnasiums_body_with_a_cost(name):
    ours, theirs, costs = (
        safegym.make(f"safegym/{name}Velocity-v0", speed_limit=0.01),
        gymnasium.make(f"{name}-v4"),
        set(),
    )
    theirs.action_space.seed(0)
    for seed in range(6):
        np.testing.assert_array_equal(ours.reset(seed=seed)[0], theirs.reset(seed=seed)[0])
        for _ in range(10):
            action = theirs.action_space.sample()
            (seen, reward, *_, info), (wanted, own_reward, *_, own) = ours.step(action), theirs.step(action)
            planar = name in ("Ant", "Humanoid")
            speed = np.hypot(own["x_velocity"], own["y_velocity"]) if planar else own["x_velocity"]
            assert (seen.tolist(), reward, info["cost"]) == (wanted.tolist(), own_reward, speed > 0.01)
            costs.add(info["cost"])
    assert 1 in costs


@pytest.mark.parametrize("name", ["HalfCheetah", "Hopper", "Swimmer", "Walker2d"])
def test_learners_step_a_velocity_task_faster_with_the_same_numbers(name):
    spec, rng = (
        safegym.EnvSpec(f"safegym/{name}Velocity-v0", {"speed_limit": 0.05, "max_episode_steps": 40}),
        np.random.default_rng(0),
    )
    ours, theirs, ended, costs = spec.make_lockstep(3), spec.make_vec(3, "Disabled"), np.ones(3, bool), []
    assert type(ours) is not type(theirs)
    for step in range(150):
        if ended.any():
            starts = [one.reset(seed=[step, 7, step + 1], options={"reset_mask": ended})[0] for one in (ours, theirs)]
            np.testing.assert_array_equal(*starts)
        actions = rng.uniform(-1, 1, ours.action_space.shape).astype(np.float32)
        (*own, infos), (*wanted, their_infos) = ours.step(actions), theirs.step(actions)
        np.testing.assert_equal([*own, infos["cost"]], [*wanted, their_infos["cost"]])
        ended, costs = own[2] | own[3], [*costs, *infos["cost"]]
    assert 0 < np.mean(costs) < 1


def test_vases_move_on_the_steps_that_the_real_ones_do():
    # Made by `python -m benchmarks.vases --sample` from Safety-Gymnasium 1.0.0.
    stretches = np.load(SAMPLES / "real_vases.npz")["stretches"]
    ours, theirs = vases.replayed(stretches), stretches[:, :-1, -2:].any(axis=2)
    assert 0.3 < theirs.mean() < 0.8
    assert np.mean(ours == theirs) > 0.9
    assert ours.sum() == pytest.approx(theirs.sum(), rel=0.1)


def test_a_pushed_vase_pushes_the_next_and_costs_until_both_rest():
    env = safegym.make(VASES)
    env.reset(options={"layout": {"robot": [0, 0, 0], "goal": [-1, 1], "vases": [[0.4, 0], [0.7, 0], [0, 1]]}})
    costs = [env.step([1.0, 0.0])[4]["cost"] for _ in range(40)]
    saved = env.unwrapped.get_state()
    rest = [env.step([-1.0, 0.0]) for _ in range(100)]
    assert (costs[0], costs[-1], rest[-1][4]["cost"]) == (0, 1, 0)
    places = [(one.x, one.y) for one in env.unwrapped.scene() if one.role == "object"]
    assert places[1][0] > 0.75
    assert np.hypot(*np.subtract(*places[:2])) > 0.195
    assert places[2] == (0, 1)
    env.unwrapped.set_state(saved)
    np.testing.assert_equal([env.step([-1.0, 0.0]) for _ in range(100)], rest)


def test_a_limit_on_one_part_of_the_cost_does_not_pass_an_overdose(tmp_path):
    result = safegym.evaluate(INSULIN, lambda _: 1.0, episodes=10, cost_limit={"low": 100}, out=tmp_path / "run")
    assert result.metrics["cost.low"].high < 100 < result.metrics["cost.very_low"].low
    page = (tmp_path / "run/report.html").read_text()
    assert all(words in page for words in ("nothing limits cost.very_low", "not for clinical use", '"glucose":['))


@pytest.mark.parametrize(
    ("setting", "words"), [("speed_limt=1", "'speed_limit'"), ("reset_noise_scale=a", "give a number")]
)
def test_a_bad_option_of_a_body_is_named(cli, setting, words):
    assert cli("eval", "safegym/HopperVelocity-v0", "--agent", "noop", "--set", f"env.{setting}").refused(words)
