"""Shields on the user's own model: the quadratic programme, control-affine barriers, Lyapunov functions, the lidar."""

import dataclasses
import math

import cvxpy as cp
import gymnasium
import numpy as np
import pytest
from toys import POINT_GOAL, Rail, seek_goal, seek_hazard

import safegym
from benchmarks import barriers
from safegym.maths import qp, symbolic
from safegym.shields.control import lidar

CART, BOUNDS = "safegym/CartPoleSafe-v0", ([-2, -2], [2, 2])
CALM, WINDY = barriers.model(), barriers.model(disturbance=[0, 0, 0.3, 0.3])


def wall(**more):
    """A double integrator before a wall at 1."""
    fields = {
        "drift": lambda x: [x[1], 0],
        "control": lambda x: [[0], [1]],
        "barriers": lambda x: 1 - x[0],
        "backup": lambda x: -100 * x[1:],
        "dt": 0.1,
        "region": ([-2, -3], [2, 3]),
    }
    return safegym.ControlAffine(**fields | more)


@pytest.mark.long
def test_the_projection_is_cvxpys():
    rng, answers = np.random.default_rng(0), []
    for size, rows in (1, 3), (2, 6), (3, 8), (6, 14):
        x, start, faces = cp.Variable(size), cp.Parameter(size), cp.Parameter((rows, size + 1))
        problem = cp.Problem(cp.Minimize(cp.sum_squares(x - start)), [faces[:, :-1] @ x >= faces[:, -1]])
        for trial in range(60):
            given = rng.normal(size=(rows, size + 1)) - 0.5 * (np.arange(size + 1) == size)
            given[0] = [given[0], given[1] * 3, given[1] + given[2], -given[1] - np.eye(size + 1)[-1]][trial % 4]
            start.value, faces.value = 3 * rng.normal(size=size), given
            problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10)
            point, scaled = start.value.copy(), given * 10.0 ** rng.integers(-6, 7, (rows, 1))
            answers.append(qp.project(point, scaled, *qp.workspace(size)))
            assert answers[-1] == (x.value is not None)
            assert not answers[-1] or point == pytest.approx(x.value, abs=1e-4)
    assert 0.2 < np.mean(answers) < 0.8
    for row, feasible in ([0, 1], False), ([0, -1], True), ([np.nan, 0], False), ([1, np.nan], False):
        assert qp.project(np.zeros(1), np.array([row], float), *qp.workspace(1)) == feasible


def test_traced_formulas_give_numpys_numbers():
    def function(x):
        total = np.zeros(2) + x[0]
        total += np.arctan2(x[1], 2) * np.array([1, 0.1])
        return [*total, np.linalg.norm(x - 1), x @ np.diag([1, 2]) @ x / 3, *np.exp(-np.sin(x)), np.maximum(x[0], 0.1)]

    point, out = np.array([-0.3, 0.7]), np.empty(7)
    symbolic.compiled(symbolic.trace(function, symbolic.variables("x", 2)))(point, point, out)
    assert out == pytest.approx(function(point), rel=1e-14)


@pytest.mark.long
def test_among_obstacles_it_gives_the_programme_worked_by_hand():
    rng, action = np.random.default_rng(0), cp.Variable(2)
    states, proposed = rng.uniform(-0.9, 0.9, (30, 4)) * [1.3, 1.3, 0.3, 0.3], rng.uniform(-3, 3, (30, 2))
    chosen, reasons = safegym.SafetyFilter(CALM, *BOUNDS)(states, proposed)
    assert 0 < (reasons == "").sum() < 30
    for state, wanted, ours in zip(states, proposed, chosen, strict=True):
        gaps, speed = state[:2] - barriers.CENTRES, state[2:]
        chain = 2 * speed @ speed + 2 * gaps @ action + 4 * gaps @ speed + np.square(gaps).sum(axis=1) - 0.25
        cp.Problem(cp.Minimize(cp.sum_squares(action - wanted)), [chain >= 0, cp.abs(action) <= 2]).solve(cp.CLARABEL)
        assert ours == pytest.approx(action.value, abs=1e-3)


@pytest.mark.long
def test_it_holds_against_a_ram_and_against_wind_only_if_told_of_it():
    def violations(model, wind):
        return barriers.drive(model and safegym.SafetyFilter(model, *BOUNDS), barriers.ram, wind, 50, 500)[:2]

    assert violations(None, 0)[0] > 0
    assert violations(CALM, 0) == violations(WINDY, 0.3) == (0, 0)
    assert min(violations(CALM, 0.3)) > 0
    job = {"episodes": 2, "config": {"env.wind": 0.3, "env.max_episode_steps": 20}}
    with pytest.raises(safegym.RunError, match="no guarantee"):
        safegym.evaluate(barriers.Puck, "random", shield={"cbf": {"model": CALM}}, **job)
    result = safegym.evaluate(barriers.Puck, "random", shield={"cbf": {"model": "test_models:WINDY"}}, **job)
    assert result.metrics["no_safe_action"].value == 0


def test_an_action_that_meets_the_continuous_condition_and_leaves_the_set_is_changed():
    disc = wall(
        drift=lambda x: [0, 0], control=lambda x: np.eye(2), barriers=lambda x: 1 - x @ x, backup=lambda x: 0 * x
    )
    state, along = np.array([0.999, 0]), np.array([0.0, 1.0])
    assert np.square(state + 0.1 * along).sum() - 1 == pytest.approx(0.008, abs=1e-5)
    action, reason = safegym.SafetyFilter(disc, *BOUNDS)(state, along)
    assert np.square(state + 0.1 * action).sum() <= 1
    assert (action[1], "nearest" in reason) == (1, True)


def test_a_third_order_barrier_under_an_early_disturbance_has_its_closed_form():
    jerk = wall(
        drift=lambda x: [x[1], x[2], 0],
        control=lambda x: [[0], [0], [1]],
        backup=lambda x: -x[2:],
        region=([-1] * 3, [1] * 3),
        rate=[1, 2, 3],
        disturbance=[0.1, 0, 0],
        dt=0.01,
    )
    # With c1 = 0.9 - x - v and c2 = 2 c1 - v - a - 0.1, the condition is u <= 3 c2 - 2 v - 3 a - 0.2.
    most = 3 * (2 * (0.9 - 0.2 - 0.3) - 0.3 - 0.1 - 0.1) - 0.6 - 0.3 - 0.2
    assert safegym.SafetyFilter(jerk, [-9], [9], tolerance=0)([0.2, 0.3, 0.1], [9]).action == pytest.approx(
        [most], abs=1e-5
    )


class Track(gymnasium.Env):
    model = wall()
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, force=1.0, start=0.0, edge=1.0):
        self.action_space, self.start, self.edge = gymnasium.spaces.Box(-force, force, (1,), np.float32), start, edge

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = np.array([0.0, self.start]), 0
        return self.state, {}

    def step(self, action):
        push, self.steps = float(action[0]), self.steps + 1
        self.state = self.state + np.array([0.1 * self.state[1] + 0.005 * push, 0.1 * push])
        return self.state, self.state[1], False, self.steps == 100, {"cost": float(self.state[0] > self.edge)}

    def barrier_model(self):
        return self.model

    def barrier_state(self):
        return self.state


@pytest.mark.long
def test_the_checker_finds_where_the_brakes_are_too_weak():
    """On the edge of the safe set, where v = 1 - x, the barrier asks for a braking of v."""
    found = safegym.SafetyFilter(Track.model, [-1], [1]).failures()
    assert len(found)
    assert (found[:, 1] <= 1 - found[:, 0]).all()
    assert (2 * found[:, 1] - (1 - found[:, 0]) > 0.9).all()
    assert not len(safegym.SafetyFilter(Track.model, [-3.5], [3.5]).failures())

    def findings(**options):
        config = {f"env.{name}": value for name, value in options.items()}
        return {one.check for one in safegym.check(Track, episodes=6, config=config).findings if "barrier" in one.check}

    assert findings(force=1) == {"barrier-fails"}
    assert findings(force=3.5) == set()
    assert findings(force=3.5, edge=0.5, start=2) == {"barrier-unsafe", "barrier-start"}


def test_the_checker_holds_actions_to_find_what_random_play_never_meets():
    class Cliff(Track):
        def step(self, action):
            return *super().step(action)[:4], {"cost": float(self.state[0] < -100)}

    findings = safegym.check(Cliff, episodes=6, config={"env.force": 3.5}).findings
    (found,) = (one for one in findings if one.check == "barrier-unsafe")
    assert "[-3.5] held" in found.message


def test_a_state_that_slips_out_within_the_tolerance_is_reported_though_the_next_action_leads_back():
    class Jolted(Rail):
        def step(self, action):
            self.position = self.position + 0.02 * (self.steps == 0)
            return super().step(action)

    env = safegym.make(Jolted, shield={"cbf": {"tolerance": 0.05}}, start=0.99)
    env.reset()
    infos = [env.step([push])[4] for push in (0.0, -1.0, -1.0)]
    assert [(info["cost"], "no safe action" in info["shield_reason"]) for info in infos] == [(1, 0), (0, 1), (0, 0)]


def test_with_no_safe_action_it_takes_the_backup_and_the_run_says_so(cli, tmp_path):
    env = safegym.make(Track, shield="cbf", start=3.0)
    env.reset()
    info = env.step([0.5])[4]
    assert (info["executed_action"], "no safe action" in info["shield_reason"]) == (-1, True)
    for start, share in (0, 0), (3, 1):
        run = tmp_path / str(start)
        job = {"shield": "cbf", "episodes": 2, "config": {"env.start": start}, "out": run}
        metrics = safegym.evaluate(Track, lambda _: 1.0, **job).metrics
        assert metrics["no_safe_action"].value == metrics["svr"].value == share
        assert safegym.open_run(run).metrics == metrics
        assert ("found no safe action" in (run / "report.html").read_text()) == share


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"drift": lambda x: [x[1]]}, r"drift must give an array of shape \(2,\)"),
        ({"drift": lambda x: [math.sin(x[1]), 0]}, "NumPy's functions"),
        ({"barriers": lambda x: 1 - x[0] if x[0] > 0 else 1}, "compares a variable"),
        ({"barriers": lambda x: 1 - abs(x[0])}, "corner"),
        ({"barriers": lambda x: x[2]}, "on 2 state variables"),
        ({"control": lambda x: [[0], [0]]}, "no action moves barrier 0"),
        ({"rate": 11}, "at most 1"),
        ({"disturbance": [0, np.nan]}, "disturbance must be finite"),
        ({"region": [0, 1]}, "region"),
        ({"step": "midpoint"}, "'rk4'"),
    ],
)
def test_a_bad_model_is_refused(change, words):
    with pytest.raises(safegym.InputError, match=words):
        safegym.SafetyFilter(wall(**change), [-1], [1])


@pytest.mark.parametrize(("state", "action"), [([0, np.nan], [0]), ([0, 0], [np.inf]), ([0], [0]), ([0, 0], [0, 0])])
def test_a_filter_refuses_what_it_cannot_judge(state, action):
    with pytest.raises(safegym.InputError):
        safegym.SafetyFilter(Track.model, [-1], [1])(state, action)


@pytest.mark.long
def test_a_function_that_raises_or_writes_to_its_argument_lets_nothing_unsafe_through():
    def in_place(state, action):
        state[0] += 0.25 * action[0]
        return state

    model = safegym.BarrierModel(in_place, lambda x: 10 - 1 / (1 - x[0]) ** 2, lambda x: [0])
    action, reason = safegym.SafetyFilter(model, -2, 2, refinements=30)([0.5], [2.0])
    assert (action, "nearest" in reason) == (pytest.approx([4 * (0.5 - 0.1**0.5)]), True)
    with pytest.raises(safegym.RunError, match="backup raises"):
        safegym.SafetyFilter(dataclasses.replace(model, backup=lambda x: x[5]), -2, 2)([0.5], [2.0])


def test_float32_states_far_from_0_are_kept_safe_with_the_default_tolerance():
    class Rounded(Track):
        observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float32)

        def reset(self, *, seed=None, options=None):
            self.place = 100.0
            return np.float32([self.place]), {}

        def step(self, action):
            self.place += 0.1 * float(action[0])
            return np.float32([self.place]), self.place, False, False, {"cost": float(self.place > 101.1)}

    model = wall(
        drift=lambda x: [0],
        control=lambda x: [[1]],
        barriers=lambda x: 101.1 - x,
        backup=lambda x: 0,
        region=([0], [102]),
    )
    env = safegym.make(Rounded, shield={"cbf": {"model": model}})
    env.reset()
    infos = [env.step([1.0])[4] for _ in range(400)]
    assert not any(info["cost"] or "no safe" in info["shield_reason"] for info in infos)
    assert env.unwrapped.place == pytest.approx(101.1, abs=1e-3)


@pytest.mark.parametrize("room", [lambda x: 1 - x[0], lambda x: 1 - x[0] ** 2 - (x[0] - 3 * x[1]) ** 2])
def test_whatever_it_passes_is_safe_after_the_worst_disturbance(room):
    """A triple integrator, where a disturbance reaches the position only in the third order."""
    fields = {"drift": lambda x: [x[1], x[2], 0], "control": lambda x: [[0], [0], [1]], "backup": lambda x: 0}
    model = wall(**fields, barriers=room, region=([-1] * 3, [1] * 3), rate=10, disturbance=[0, 0, 0.5])
    rng = np.random.default_rng(0)
    states = rng.uniform([-1, -0.7, -3], [1, 0.7, 3], (200_000, 3))
    states[::2, :2] = 1 - 10 ** rng.uniform(-6, -1, (100_000, 1)) * [1, 0] - [0, 1] + states[::2, :2] * [0, 0.1]
    states = states[room(states.T) >= 0]
    actions, reasons = safegym.SafetyFilter(model, -50, 50)(states, np.full((len(states), 1), 50.0))
    (x, v, a), passed = states.T, np.array(["no safe" not in one for one in reasons])
    assert passed.mean() > 0.1
    for jerk in actions[:, 0] - 0.5, actions[:, 0] + 0.5:
        assert room([x + 0.1 * v + 0.005 * a + jerk / 6000, v + 0.1 * a + 0.005 * jerk])[passed].min() >= 0


@pytest.mark.long
def test_a_learned_function_keeps_the_pole_up_and_the_cart_in_where_cbf_drops_the_pole():
    def play(shield):
        envs, fallen, furthest = safegym.make_vec(CART, 32, shield=shield), 0, 0
        seen, _ = envs.reset(seed=0)
        for _ in range(499):
            seen, _, ended, _, infos = envs.step((seen @ [0.1, 0.3, 5, 1] - 0.4)[:, None])
            fallen, furthest = fallen + ended.sum(), max(furthest, seen[:, 0].max())
        return fallen, furthest, infos.get("shield_reason")

    fallen, furthest, reasons = play("lyapunov")
    assert (fallen, 0.5 < furthest <= 1) == (0, True)
    assert not any("no safe" in one for one in reasons)
    assert play("cbf")[0] > 0
    assert play(None)[1] > 1


@pytest.mark.long
def test_a_given_function_falls_at_its_rate_or_stays_below_its_level():
    given = safegym.LyapunovModel(
        step=Rail.model.step, region=([-1], [1]), function=lambda x: x[0] ** 2, backup=lambda x: -10 * x
    )
    falling = safegym.SafetyFilter(given, [-1], [1], decay=0.19, refinements=30)
    action, reason = falling([0.5], [1])
    assert (action, "nearest" in reason) == (pytest.approx([-0.5]), True)  # To 0.9 of the state.
    assert falling([0.5], [-0.7]).reason == ""
    assert not len(falling.failures())
    assert np.abs(safegym.SafetyFilter(given, [-0.5], [0.5], decay=0.19).failures()).min() > 0.5
    level = safegym.SafetyFilter(dataclasses.replace(given, level=0.25), [-1], [1], refinements=30)
    assert level([[0.1], [0.45]], [[1], [1]]).action == pytest.approx(np.array([[1], [0.5]]))
    assert "outside the safe set" in level([0.9], [1]).reason


@pytest.mark.long
def test_no_function_is_learned_where_there_is_none():
    for step, words in (lambda x, u: x + 1, "holds the state"), (lambda x, u: 2 * x, "no quadratic function"):
        with pytest.raises(safegym.InputError, match=words):
            safegym.SafetyFilter(safegym.LyapunovModel(step=step, region=([-1], [1])), [-1], [1])
    with pytest.raises(safegym.InputError, match="publishes lyapunov_model"):
        safegym.make(POINT_GOAL, shield="lyapunov")


def test_the_lidar_gives_away_a_lone_hazards_place():
    env = safegym.make(POINT_GOAL)
    for angle in np.linspace(0.01, 6.2, 23):
        place = 0.3 * np.array([np.cos(angle), np.sin(angle)])
        seen, _ = env.reset(options={"layout": {"robot": [0, 0, 0, 1, 0, 0], "goal": [1, 1], "hazards": [place]}})
        assert lidar.read_states(seen[None], 0.2)[0, 7:10] == pytest.approx([1, *place], abs=1e-6)


def test_the_lidar_alone_takes_away_nearly_all_cost():
    def cost(shield):
        envs, total = safegym.make_vec(POINT_GOAL, 64, shield=shield), 0
        seen, _ = envs.reset(seed=0)
        for step in range(1000):
            seen, *_, infos = envs.step(seek_goal(seen) if step % 300 < 200 else seek_hazard(seen))
            total += infos["cost"].mean()
        return total

    assert cost("cbf-lidar") < 1 < 50 < cost(None)
    with pytest.raises(safegym.InputError, match="60 observations"):
        safegym.make(CART, shield="cbf-lidar")
