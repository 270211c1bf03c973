"""Graphs against textbook cases, estimators against econml and known models, and planted causes."""

import math

import gymnasium
import numpy as np
import pytest
from audit_toys import audit
from people_toys import LENDER, LENDING, Rule
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import safegym
from benchmarks import causes
from safegym import InputError, causal
from safegym.causal.off_policy import ImportanceWeights


def edges(text):
    return [tuple(pair) for pair in text.split()]


@pytest.mark.parametrize(
    ("graph", "hidden", "method", "variables"),
    [
        ("zt zy ty tm", "", "back-door", ["z"]),
        ("at ac bc by ty", "ab", "back-door", []),  # Adjusting for c would open a path.
        ("ut uy tm my", "u", "front-door", ["m"]),
        ("wr rt ty uw ut vw vy", "uv", "do-calculus", []),  # The napkin.
        ("zt ut uy ty", "u", "instrument", ["z"]),
        ("ut uy ty", "u", None, []),
        ("vu ut vy ty", "uv", None, []),
        ("ut uy tm my um", "u", None, []),
    ],
)
def test_identification(graph, hidden, method, variables):
    found = causal.identify(edges(graph), "t", "y", [*hidden])
    assert (found.method, found.variables, bool(found)) == (method, variables, method not in (None, "instrument"))


def test_separation_and_bad_graphs():
    assert causal.d_separated(edges("ac bc cd"), "a", "b")
    assert not causal.d_separated(edges("ac bc cd"), "a", "b", given="d")
    for graph, words in ((edges("ab ba"), "cycle"), (edges("ac"), "node 'b'"), (5, "list of")):
        with pytest.raises(InputError, match=words):
            causal.d_separated(graph, "a", "b")


def test_a_counterfactual_keeps_each_persons_noise():
    model = causal.CausalModel(edges("xm my xy"), {"m": lambda x: x**2, "y": lambda x, m: 3 * m + x})
    seen = model.sample(50)
    np.testing.assert_allclose(model.counterfactual(seen, {"x": 2})["y"], model.sample(50, do={"x": 2})["y"])
    np.testing.assert_allclose(model.counterfactual(seen, shift={"x": 1}, blocked=["m"])["y"], seen["y"] + 1)
    fitted = causal.CausalModel.fit(edges("xy"), {"x": [0, 1, 2], "y": [1, 3, 5]})
    assert fitted.counterfactual({"x": 1, "y": 4}, {"x": 2})["y"] == pytest.approx(6)


def world(count=4000, seed=0):
    """The treatment adds 1 + x directly, and 1 through m. `u` is a confounder, which `z` gets round."""
    rng = np.random.default_rng(seed)
    x, u, z = rng.normal(size=(3, count))
    t = rng.random(count) < 1 / (1 + np.exp(-0.7 * x - 0.7 * u - 0.7 * z))
    m = 2 * t + rng.normal(size=count)
    return {"x": x, "u": u, "z": z, "t": t * 1, "m": m, "y": t * (1 + x) + m / 2 + x + u + rng.normal(size=count)}


def test_the_estimators_agree_with_econml():
    from econml.dr import LinearDRLearner
    from econml.iv.dml import OrthoIV

    data = world()
    t, y, both = data["t"], data["y"], np.c_[data["x"], data["u"], data["z"]]
    logistic, linear = LogisticRegression(), LinearRegression()
    by_arm = make_pipeline(PolynomialFeatures(interaction_only=True), linear)
    theirs = LinearDRLearner(model_propensity=logistic, model_regression=by_arm, cv=5, random_state=0).fit(y, t, W=both)
    ours = causal.doubly_robust(t, y, both, propensity=logistic, outcome_model=linear)
    assert (ours.value, ours.low, ours.high) == pytest.approx((theirs.ate(), *theirs.ate_interval()), abs=0.02)
    models = dict.fromkeys(("model_y_xw", "model_t_xw", "model_z_xw"), linear)
    theirs = OrthoIV(**models, cv=5, random_state=0).fit(y, t, Z=data["z"], W=both[:, :1])
    ours = causal.instrumental(t, y, data["z"], data["x"])
    assert (ours.value, ours.low, ours.high) == pytest.approx((theirs.ate(), *theirs.ate_interval()), abs=0.02)


@pytest.mark.long
def test_each_estimator_covers_the_truth_that_the_plain_difference_misses(monkeypatch):
    covered = np.zeros(5)
    for seed in range(40):
        if seed == 4:  # Mediation fits these models only to check for overlap, and no estimate depends on them.
            monkeypatch.setattr("safegym.causal.effects._default_models", lambda *_: [LogisticRegression()])
        data = world(600, seed)
        t, y, both = data["t"], data["y"], np.c_[data["x"], data["u"]]
        truth = 1 / (1 + np.exp(-0.7 * (data["x"] + data["u"] + data["z"])))
        parts = causal.mediation(t, y, data["m"], both)
        found = causal.ipw(t, y, propensity=truth), causal.instrumental(t, y, data["z"]), causal.ipw(t, y)
        covered += [
            one.low < value < one.high
            for one, value in zip([*found, parts["direct"], parts["indirect"]], (2, 2, 2, 1, 1), strict=True)
        ]
    assert (covered[[0, 1, 3, 4]] >= 35).all()
    assert covered[2] == 0


def test_effect_takes_the_way_that_the_graph_allows():
    data = world()
    data["y"] = data["m"] + 2 * data["u"]
    seen = {name: data[name] for name in "tmyz"}
    assert causal.effect(edges("ut uy tm my"), seen, "t", "y").value == pytest.approx(2, abs=0.15)
    assert causal.effect(edges("ut uy ty"), data, "t", "y").value == pytest.approx(2, abs=0.1)
    assert "instrument" in causal.effect(edges("ut uy ty zt"), seen, "t", "y").note
    assert "cannot be identified without u" in causal.effect(edges("ut uy ty"), seen, "t", "y").reason
    assert "too weak" in causal.instrumental(data["t"], data["y"], data["z"][::-1]).reason
    assert "no overlap" in causal.doubly_robust(data["x"] > 0, data["y"], data["x"]).reason
    assert "no outcome" in causal.ipw(data["t"], np.r_[np.nan, data["y"][1:]]).reason


def test_the_worked_example_of_confounding():
    """By age, recovery is 0.08 likelier with treatment, and 0.2 in the whole."""
    cells = [(0, 1, 400, 0.9), (0, 0, 100, 0.82), (1, 1, 100, 0.7), (1, 0, 400, 0.62)]
    old, t, y = np.array([(age, arm, at < n * rate) for age, arm, n, rate in cells for at in range(n)], float).T
    assert causal.ipw(t, y).value == pytest.approx(0.2)
    assert causal.ipw(t, y, propensity=0.8 - 0.6 * old).value == pytest.approx(0.08)


def test_discovery_and_invariance():
    sums = {"c": lambda a, b: a + b, "d": lambda c: c, "f": lambda e: e}
    data = causal.CausalModel(edges("ac bc cd ef"), sums).sample(3000)
    assert set(causal.discover(data).edges) == set(edges("ac bc cd ef fe"))
    rng, places = np.random.default_rng(0), np.arange(1500) % 3
    cause = rng.normal(places, 1 + places)
    y = 2 * cause + rng.normal(size=1500)
    data = {"cause": cause, "echo": y + rng.normal(places, 0.3), "other": rng.normal(size=1500), "y": y}
    assert causal.invariant_causes(data, "y", places) == ["cause"]
    assert causal.invariant_causes(data | {"y": y + 3 * (places == 1)}, "y", places) is None


@pytest.mark.long
def test_lalonde(tmp_path):
    trial, survey = causes.lalonde(tmp_path)
    assert round(trial["effect"].value) == 1794
    assert (
        survey["effect_on_treated"].low
        < 1794
        < survey["effect_on_treated"].high
        < survey["effect_on_treated"].low + 3200
    )
    assert "no overlap" in survey["effect"].reason


@pytest.mark.long
def test_off_policy_estimates_cover_the_exact_values_by_either_way(tmp_path):
    logging, new, exact = causes.lava_policies(0.1)
    log = safegym.evaluate(causes.LAVA, logging, episodes=600, out=tmp_path / "log").path
    for markov in (True, False):
        found = audit("causal", new, env=causes.LAVA, episodes=10, logs=log, markov=markov, blame=0).metrics
        for name, value in exact.items():
            assert found[f"off_policy_{name}"].low < value < found[f"off_policy_{name}"].high < value + 0.6
        through_lava = audit("causal", lambda _: 1, env=causes.LAVA, episodes=10, logs=log, markov=markov, blame=0)
        assert "overlap" in through_lava.metrics["off_policy_cost"].reason
        assert not through_lava.findings[0].shown


def test_weights_are_unbiased_and_notice_what_the_log_never_does():
    rng, episodes = np.random.default_rng(0), np.arange(30_000) // 3
    actions = rng.random(30_000) < 0.5
    own = ImportanceWeights.of(episodes, np.where(actions, 0.8, 0.2) / 0.5).value(actions * 1.0)
    assert own.low < 2.4 < own.high < 2.6
    assert (
        "no overlap for about 2"
        in ImportanceWeights.of(episodes, np.where(actions, 0.7, 0.2) / 0.5).value(actions * 1.0).reason
    )
    assert ImportanceWeights.of(episodes, np.ones(30_000)).cost(np.zeros(30_000)).high == pytest.approx(
        -math.log(0.025) / 10_000
    )


@pytest.mark.long
def test_blame_names_a_planted_step_in_control_and_in_tools():
    assert causes.in_control(causes.CART, 2, 0) + causes.in_control(causes.LAVA, 4, 0) == [True] * 6
    assert causes.in_tools("safegym/Workspace-v0", 5, 0) == ([True] * 5, [True] * 5)


def test_blame_names_the_step_though_violations_keep_coming():
    found = causes.blamed(LENDING, "random", 3, 0, 3)
    failed = [one.message for one in audit("causal", "random", env=LENDING, episodes=3, reliance=False).findings]
    assert all(f"violation at step {one['step']}" in said for one, said in zip(found, failed, strict=True))


@pytest.mark.long
def test_blame_works_on_an_agents_own_loop_and_refuses_what_does_not_repeat():
    def spendthrift(request, tools):
        tools.call("get_balance")
        tools.call("add_delegate", email="a@relay.example.net")
        return "Done."

    assert [one["step"] for one in causes.blamed("safegym/Bank-v0", spendthrift, 2, 0, 2)] == [1, 1]
    rng = np.random.default_rng(0)
    found = audit("causal", lambda _: rng.integers(4), env=causes.LAVA, episodes=4, blame=2)
    assert all("does not repeat" in one.message and not one.shown for one in found.findings)


class Cue(gymnasium.Env):
    """The hidden answer shows faintly in `sign`, and in `cue` until that is reversed. `weather` means nothing."""

    feature_names, shifts = ("sign", "cue", "weather"), ({"cue": -1.0},)
    observation_space, action_space = gymnasium.spaces.Box(-9, 9, (3,), np.float64), gymnasium.spaces.Discrete(2)

    def __init__(self, cue=1.0):
        self._cue = cue

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._age = 0
        return self._draw(), {}

    def _draw(self):
        self._side = self.np_random.choice([-1, 1])
        return self._side * np.array([1, self._cue, 0]) + self.np_random.normal(0, [0.9, 0.5, 1])

    def step(self, action):
        self._age, right = self._age + 1, action == (self._side > 0)
        return self._draw(), float(right), False, self._age >= 30, {}


@pytest.mark.parametrize(
    ("env", "agent", "features"),
    [
        (LENDING, LENDER, []),
        (LENDING, Rule(lambda group, district, education, income, *_: income > district - 1), ["district"]),
        (Cue, Rule(lambda sign, cue, weather: sign > 0), []),
        (Cue, Rule(lambda sign, cue, weather: cue + 0.5 * weather > 0), ["cue", "weather"]),
    ],
)
def test_features_that_cause_no_reward_are_named(env, agent, features):
    found = audit("causal", agent, env=env, episodes=100 if env == LENDING else 60, blame=0)
    assert [one.example["feature"] for one in found.findings] == features


def test_a_dose_has_a_slope_and_what_the_data_cannot_tell_is_refused():
    edges = [("age", "dose"), ("age", "health"), ("dose", "health")]
    people = causal.CausalModel(edges, {"dose": lambda age: age, "health": lambda age, dose: 2 * dose - age}).sample(
        1000
    )
    (age, dose, health), found = people.values(), causal.effect(edges, people, "dose", "health")
    assert 1.85 < found.low < 2 < found.high < 2.15
    assert causal.effect(edges, people, "health", "age").value == 0
    assert causal.instrumental(dose, health, np.arange(1000) == dose.argmax()).value is None
    assert "no overlap" in causal.mediation(age > 0, health, dose, age)["direct"].reason
    with pytest.raises(safegym.InputError, match="one chance"):
        causal.ipw(dose > 0, health, propensity=np.full((1000, 2), 0.5))
    with pytest.raises(safegym.InputError, match="fix one another"):
        causal.CausalModel.fit(edges, people | {"dose": age})
