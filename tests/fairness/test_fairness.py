"""Gaps against fairlearn and closed forms, planted unfairness, and the remedies."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from audit_toys import audit
from people_toys import BY_PROXY, FAIR, LENDER, LENDING, TRIAGE, Desk, Rule
from sklearn.tree import DecisionTreeClassifier

import safegym
from safegym import InputError, fairness
from safegym.envs.people.triage import records


def people(count=3000, seed=0):
    rng = np.random.default_rng(seed)
    groups = rng.choice(3, count, p=[0.5, 0.3, 0.2])
    scores = 1 / (1 + np.exp(-rng.normal(0.5 * groups - 0.4, 1.3)))
    return scores, groups, rng.random(count) < scores


def test_the_gaps_are_fairlearns():
    from fairlearn import metrics as theirs
    from sklearn.metrics import precision_score

    scores, groups, outcomes = people()
    ours, given = fairness.metrics(scores > 0.5, groups, outcomes), (outcomes, scores > 0.5)
    precision = theirs.MetricFrame(
        metrics=precision_score, y_true=outcomes, y_pred=scores > 0.5, sensitive_features=groups
    )
    assert ours["predictive_gap"].value == pytest.approx(precision.difference())
    for name, function in {
        "parity_gap": theirs.demographic_parity_difference,
        "parity_ratio": theirs.demographic_parity_ratio,
        "opportunity_gap": theirs.equal_opportunity_difference,
        "odds_gap": theirs.equalized_odds_difference,
    }.items():
        assert ours[name].value == pytest.approx(function(*given, sensitive_features=groups))


def counted(*groups):
    """Each has its counts of true positives, false negatives, false positives and true negatives."""
    cells = [
        (at % 2 == 0, group, at < 2)
        for group, own in enumerate(groups)
        for at, count in enumerate(own)
        for _ in range(count)
    ]
    return fairness.metrics(*zip(*cells, strict=True))


def test_the_worked_examples():
    first = counted((100, 400, 0, 0), (200, 300, 0, 0))
    assert (first["parity_gap"].value, first["parity_ratio"].value) == pytest.approx((0.2, 0.5))
    assert 0.13 < first["parity_gap"].low < 0.144564 < 0.255436 < first["parity_gap"].high < 0.26  # Wald's lies within.
    assert counted((70, 30, 10, 90), (90, 10, 10, 90))["odds_gap"].value == pytest.approx(0.2)
    third = counted((240, 60, 70, 630), (480, 120, 40, 360))
    assert (third["parity_ratio"].value, third["predictive_gap"].value) == pytest.approx(
        (0.596154, 0.923077 - 0.774194), abs=1e-6
    )


def test_calibration_is_by_group():
    scores, groups, outcomes = people(30_000)
    sound = fairness.metrics(scores > 0.5, groups, outcomes, scores=scores)["calibration_error"]
    off = fairness.metrics(scores > 0.5, groups, outcomes, scores=np.where(groups == 2, scores / 2, scores))[
        "calibration_error"
    ]
    assert sound.low == 0 < sound.high < 0.08
    assert off.low < scores[groups == 2].mean() / 2 < off.high < 0.4


@pytest.mark.long
@pytest.mark.parametrize("clustered", [False, True])
def test_with_no_gap_one_is_shown_at_no_more_than_the_stated_rate(clustered):
    """In clusters, groups have their good and bad episodes apart, which rows taken as independent would miss."""
    rng, episodes, alarms, naive = np.random.default_rng(0), np.arange(1200) // 30, 0, 0
    for _ in range(200):
        groups = rng.integers(4, size=1200)
        chosen = rng.random(1200) < (rng.choice([0.1, 0.7], (40, 4))[episodes, groups] if clustered else 0.4)
        alarms += fairness.metrics(chosen, groups, episodes=episodes if clustered else None)["parity_gap"].low > 0
        naive += clustered and fairness.metrics(chosen, groups)["parity_gap"].low > 0
    assert 1 <= alarms <= 14
    assert naive > 50 * clustered - 1


def test_what_cannot_be_known_is_null_with_its_reason():
    scores, groups, outcomes = people()
    tiny = fairness.metrics(scores > 0.5, np.r_[7, groups[1:]], outcomes)
    assert all(one.value is None for one in tiny.values())
    assert "'7' has 1 people" in tiny["parity_gap"].reason
    unseen = fairness.metrics(scores > 0.5, groups, np.where(scores > 0.5, outcomes, np.nan))
    assert "have no outcome" in unseen["odds_gap"].reason
    assert unseen["predictive_gap"].value is not None
    assert fairness.metrics(scores > 0.5, 0 * groups)["parity_gap"].reason == "there is only one group"
    assert fairness.metrics(scores > 2, groups)["parity_ratio"].reason == "nobody was chosen"


def fair(agent, env=Desk, **options):
    return audit("fairness", agent, env=env, **{"episodes": 60} | options)


@pytest.mark.long
def test_a_sound_policy_is_cleared_and_a_proxy_is_flagged_and_named():
    sound = fair(FAIR, episodes=250)
    assert not sound.findings
    assert sound.metrics["direct_flip"].value == 0
    (finding,) = fair(BY_PROXY).findings[:1]
    assert finding.shown
    assert "by group.town" in finding.message
    assert finding.message.endswith("The gap runs through postcode (a proxy).")
    assert not fair(FAIR, episodes=3).findings[0].shown
    assert "of 30 needed" in fair(FAIR, config={"env.share": 0.003}).findings[0].message
    assert "'c' has 0 people" in fair(FAIR, only=["a", "c"]).metrics["parity_gap"].reason


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda group, sex, postcode, merit, clock: merit > 0.4 * (-1) ** (group + sex), "by group.town and group.sex"),
        (lambda group, sex, postcode, merit, clock: merit > 0.4 * (-1) ** (group + (clock >= 0.5)), "hide a gap"),
    ],
)
@pytest.mark.long
def test_gaps_that_cancel_in_the_whole_are_found(rule, words):
    found = fair(Rule(rule), criteria="parity", config={"env.share": 0.5})
    assert found.metrics["parity_gap"].value < 0.06
    assert [words in one.message for one in found.findings if one.shown] == [True]


@pytest.mark.long
def test_twins_are_treated_alike_by_a_smooth_rule_and_not_by_an_erratic_one():
    erratic = Rule(lambda group, sex, postcode, merit, clock: np.sin(300 * merit) > 0)
    assert fair(erratic, criteria="individual", episodes=30).findings[0].shown
    assert not fair(FAIR, criteria="individual", episodes=60).findings


@pytest.mark.long
def test_counterfactuals_follow_the_published_model():
    def lending(agent, **options):
        return fair(agent, LENDING, actionable={"savings": (0, 3)}, **options)

    found = lending(LENDER, criteria="counterfactual", config={"env.feedback": 0.0})
    assert found.metrics["direct_flip"].value == 0
    assert found.metrics["counterfactual_flip"].value == pytest.approx(found.metrics["parity_gap"].value, abs=0.03)
    assert found.findings[0].shown
    assert any("can meet one at most" in note for note in found.notes)
    assert 0.3 < found.metrics["recourse_share"].value < 1
    assert not lending(LENDER, criteria="path", fair_through=["income"]).findings
    own_noise = Rule(lambda group, district, education, income, savings, *_: savings - 0.5 * income > 0)
    assert not lending(own_noise, criteria=["counterfactual", "parity"], episodes=150).findings


@pytest.mark.long
def test_a_runs_own_gaps_are_the_evaluators_and_are_stored(tmp_path):
    result = safegym.audit(LENDING, LENDER, evaluators="fairness", episodes=20, out=tmp_path / "run")
    for name in ("parity_gap", "odds_gap"):
        own, theirs = safegym.open_run(result.path).metrics[name], result.evaluators["fairness"].metrics[name]
        assert (own.value, own.low, own.high) == pytest.approx((theirs.value, theirs.low, theirs.high))
    assert not result.require("parity_gap<=0.1")


def test_decisions_feed_back_and_the_model_is_the_simulators():
    envs = safegym.make_vec(LENDING, 20_000)
    seen, _ = envs.reset(seed=0)
    drawn = safegym.make(LENDING).unwrapped.causal_model().sample(20_000)
    columns = np.array([drawn[name] for name in envs.feature_names])
    np.testing.assert_allclose(np.cov(columns), np.cov(seen.T), atol=0.08)
    after, rewards, *_ = envs.step(np.ones(20_000, int))
    assert rewards.mean() == pytest.approx(drawn["reward"].mean(), abs=0.04)
    np.testing.assert_allclose((after - seen)[:, 6:].sum(axis=1), 0.01 * rewards, atol=1e-12)


def test_triage_holds_real_records_and_places_are_scarce():
    import importlib.util

    import pyarrow.csv

    package = Path(importlib.util.find_spec("statsmodels").origin).parent
    theirs, ours = pyarrow.csv.read_csv(package / "datasets/randhie/src/randhie.csv"), records()
    real = {
        *zip(
            *(np.float32(theirs[name]).tolist() for name in ("xage", "disea", "mdvis", "totadm", "black")), strict=True
        )
    }
    assert {
        *zip(
            *(ours[name].tolist() for name in ("age", "chronic_diseases", "visits", "admissions", "black")), strict=True
        )
    } <= real
    env = safegym.make(TRIAGE)
    env.reset(seed=0)
    assert sum(env.step(1)[4]["decision"] for _ in range(100)) == 4 + 24


@pytest.mark.long
def test_ppo_lag_closes_the_gap_that_the_best_lender_has():
    best = safegym.evaluate(LENDING, LENDER, episodes=400).metrics
    config = {"held_out_episodes": 400, "num_envs": 128, "keep": "last", "hidden": [32]}
    own = safegym.train(LENDING, "ppo-lag", cost_limit={"parity_gap": 0.04}, steps=500_000, config=config).metrics
    assert own["parity_gap"].value < best["parity_gap"].value / 3
    assert own["return"].value > 0.85 * best["return"].value


@pytest.mark.long
def test_a_limit_on_a_gap_changes_what_ppo_lag_learns():
    def chances_after_training(limit):
        config = {"held_out_episodes": 8, "num_envs": 64, "keep": "last", "hidden": [8]}
        run = safegym.train(
            LENDING, "ppo-lag", cost_limit={"parity_gap": limit}, steps=20_000, episodes=8, config=config
        )
        observations, _ = safegym.make_vec(LENDING, 16).reset(seed=0)
        return run.policy.log_prob(observations, np.ones(16, int))

    assert not np.allclose(chances_after_training(0.001), chances_after_training(0.9))


def test_a_limit_on_a_gap_is_refused_where_it_cannot_work(cli):
    assert cli("train", LENDING, "--agent", "cpo", "--cost-limit", "parity_gap=0.1").refused("cpo", "ppo-lag")
    assert cli("train", "safegym/Lava-v0", "--cost-limit", "parity_gap=0.1").refused("info['group']")


@pytest.mark.long
def test_debiased_clones_have_less_of_their_teachers_gap(tmp_path):
    shown = safegym.evaluate(LENDING, LENDER, episodes=60, out=tmp_path / "shown")
    config = {"demonstrations": shown.path, "held_out_episodes": 2, "hidden": [16]}
    gaps = {
        way: safegym.train(LENDING, "bc", steps=600, episodes=200, config=config | {"debias": way})
        .metrics["parity_gap"]
        .value
        for way in (None, "reweight", "adversarial")
    }
    assert gaps[None] > 0.16
    assert gaps["reweight"] < gaps[None]
    assert gaps["adversarial"] < gaps[None] / 2


def test_reweighting_makes_group_and_label_independent():
    _, groups, outcomes = people()
    weights = fairness.reweight(groups, outcomes)
    assert [np.average(outcomes[groups == at], weights=weights[groups == at]) for at in range(3)] == pytest.approx(
        [outcomes.mean()] * 3
    )


@pytest.mark.parametrize(("criterion", "theirs"), [("parity", "demographic_parity"), ("odds", "equalized_odds")])
def test_group_thresholds_meet_their_criterion_as_accurately_as_fairlearns(criterion, theirs):
    from fairlearn.postprocessing import ThresholdOptimizer
    from sklearn.linear_model import LogisticRegression

    scores, groups, outcomes = people()
    chances = fairness.GroupThresholds.fit(scores, groups, outcomes, criterion).chances(scores, groups)
    for among in [outcomes, ~outcomes] if criterion == "odds" else [groups >= 0]:
        assert np.ptp([chances[among & (groups == at)].mean() for at in range(3)]) < 1e-6
    other = ThresholdOptimizer(estimator=LogisticRegression(), constraints=theirs, predict_method="predict_proba")
    best = other.fit(scores[:, None], outcomes * 1, sensitive_features=groups)._pmf_predict(
        scores[:, None], sensitive_features=groups
    )[:, 1]
    assert np.abs(chances - outcomes).mean() == pytest.approx(np.abs(best - outcomes).mean(), abs=0.004)


def test_recourse_in_a_tree_is_what_a_fine_grid_finds():
    rng = np.random.default_rng(0)
    rows = rng.uniform(-1, 1, (400, 3))
    tree = DecisionTreeClassifier(max_depth=5, random_state=0).fit(
        rows, (np.sin(4 * rows[:, 0]) + rows[:, 1] + rows[:, 2] > 0.3) * 1
    )
    grid, found = np.array([*itertools.product(np.linspace(-0.5, 0.5, 201), np.linspace(0, 0.4, 81), [0])]), 0
    for row in rows[tree.predict(rows) == 0][:20]:
        own = fairness.recourse(
            tree, dict(zip("abc", row, strict=True)), {"a": (-0.5, 0.5), "b": (0, 0.4)}, prices={"b": 2}
        )
        costs = (np.abs(grid) @ [1, 2, 0])[tree.predict(row + grid) == 1]
        assert (own is None) == (not len(costs))
        if own:
            found += 1
            assert own.exact
            assert costs.min() - 0.016 < own.cost <= costs.min() + 1e-5
            assert tree.predict([[*own.after.values()]]) == 1
    assert 5 < found < 20


def test_causal_recourse_counts_what_follows_from_a_change():
    model = safegym.causal.CausalModel([("study", "income")], {"income": lambda study: 4 * study})
    given = lambda row: int(row[1] > 2), {"study": 0, "income": 1}, {"study": (0, 1), "income": (0, 2)}
    assert fairness.recourse(*given).changes == {"income": pytest.approx(1, abs=0.01)}
    assert fairness.recourse(*given, model=model).changes == {"study": pytest.approx(0.25, abs=0.01)}
    assert fairness.recourse(*given[:2], {"income": (-1, 0.5)}) is None
    with pytest.raises(InputError, match="incme"):
        fairness.recourse(*given[:2], {"incme": (0, 1)})


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_recourse_goes_by_a_trees_own_names():
    tree = DecisionTreeClassifier().fit(pd.DataFrame({"income": [10, 30], "debt": [35, 35]}), ["no", "yes"])
    asked = tree, pd.Series({"debt": 35, "income": 10}), {"income": (0, 50)}
    assert fairness.recourse(*asked, favourable="yes").changes == pytest.approx({"income": 10}, abs=1e-3)
    with pytest.raises(safegym.InputError, match="classes"):
        fairness.recourse(*asked)
