"""`audit FILE`, `regression` and `select`."""

import json
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from audit_toys import audit
from people_toys import LENDER, LENDING, Rule
from toys import Altered

import safegym
from safegym.maths import gibbs
from safegym.metrics.bounds import Bounds
from safegym.workflows.audit import decisions

LAVA = "safegym/Lava-v0"
FLAGS = (
    "--group",
    "Sex",
    "--decision",
    "status=approved",
    "--outcome",
    "repaid",
    "--feature",
    "income,job",
    "--time",
    "day",
)


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    women, income, repaid = rng.random(2000) < 0.5, rng.normal(size=2000).round(2), rng.random(2000) < 0.6
    return {
        "Sex": np.where(women, "<b>f</b>", "m").tolist(),
        "status": np.where(rng.random(2000) < 0.6 - 0.2 * women, "approved", "refused").tolist(),
        "repaid": repaid.tolist(),
        "income": income.tolist(),
        "job": rng.choice(["cook", "nurse", "pilot"], 2000).tolist(),
        "day": [f"2026-{1 + at // 200:02d}-15" for at in range(2000)],
    }


def as_csv(table, mark=",", cell=str):
    return "\n".join(mark.join(map(cell, row)) for row in [table, *zip(*table.values(), strict=True)])


@pytest.mark.long
def test_a_table_gives_the_same_as_people_save_it_and_a_report(table, cli, tmp_path):
    (tmp_path / "plain.csv").write_text(as_csv(table))
    sheet = as_csv(table, ";", lambda one: f" {one}".replace(".", ",").replace("approved", "Approved"))
    (tmp_path / "sheet.csv").write_text(f"Loans\n\n{sheet}\n;;;;;\n".replace("\n", "\r\n"), encoding="utf-8-sig")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, pa.table(table).to_pylist())))
    pyarrow.parquet.write_table(pa.table(table), tmp_path / "own.parquet")
    ran = cli(
        "audit",
        "plain.csv",
        *FLAGS,
        "--evaluators",
        "fairness,ood",
        "--out",
        "run",
        "--require",
        "fairness.parity_gap<=0.1",
        "--json",
    )
    found, approved = ran.json["evaluators"], np.array(table["status"]) == "approved"
    men = np.array(table["Sex"]) == "m"
    assert found["fairness"]["metrics"]["parity_gap"]["value"] == pytest.approx(
        approved[men].mean() - approved[~men].mean()
    )
    assert (ran.status, found["ood"]["reason"]) == (1, "it needs a live policy")
    for name in "sheet.csv", "rows.jsonl", "own.parquet":
        assert (
            cli("audit", name, *FLAGS, "--evaluators", "fairness", "--json").json["evaluators"]["fairness"]
            == found["fairness"]
        )
    page = (tmp_path / "run/report.html").read_text()
    assert "flagged by fairness" in page
    assert "<b>f" not in page
    assert safegym.open_run("run").to_json()["evaluators"] == found
    assert cli("report", "run").status == 0


@pytest.mark.parametrize(
    ("column", "cell", "words"),
    [
        ("status", "", ["row 7", "status"]),
        ("status", "approved.", ["row 7", "nearly 'approved'"]),
        ("repaid", "maybe", ["row 7", "repaid=VALUE"]),
        ("income", '"1,234"', ["row 7", "income"]),
        ("day", "01/02/2026", ["row 7", "ISO date"]),
    ],
)
def test_a_bad_cell_is_named(table, cli, tmp_path, column, cell, words):
    table[column][5] = cell
    (tmp_path / "bad.csv").write_text(as_csv(table))
    assert cli("audit", "bad.csv", *FLAGS).refused(*words)


def test_wrong_flags_are_named(table, cli, tmp_path):
    (tmp_path / "t.csv").write_text(as_csv(table))
    assert cli("audit", "t.csv", "--group", "race").refused("no column race")
    assert cli("audit", "t.csv", "--group", "income").refused("bands")
    assert cli("audit", "t.csv", "--group", "sex", "--decision", "status=granted").refused("no row has 'granted'")
    assert cli("audit", "t.csv", "--group", "sex").refused("--decision")
    assert cli("audit", "t.csv", *FLAGS, "--shield", "cbf").refused("live agent")
    assert cli("audit", LAVA).refused("--agent")
    unadjusted = cli("audit", "t.csv", *FLAGS[2:6], "--json").json["evaluators"]["causal"]["metrics"]
    assert "cannot be identified" in unadjusted["effect"]["reason"]


def test_a_long_table_keeps_all_decisions_and_a_fair_sample_of_features(tmp_path, monkeypatch):
    monkeypatch.setattr(decisions, "MOST_SAMPLED", 2000)
    places = np.arange(200_000)
    columns = {"decision": places % 2, "episode": places // 7, "x": places}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    log, _ = decisions._Reader(tmp_path / "t.parquet", {"feature": "x"}).read()
    np.testing.assert_array_equal(log.episodes, places // 7)
    np.testing.assert_array_equal(log.features["x"], log.sampled)
    assert (len(log.sampled), log.sampled.mean()) == pytest.approx((2000, 100_000), rel=0.07)


def test_a_bandit_log_gives_a_new_policys_value(tmp_path):
    taken = np.random.default_rng(0).random(4000) < 0.3
    columns = {
        "reward": taken * 1.0,
        "propensity": np.where(taken, 0.3, 0.7),
        "new_propensity": np.where(taken, 0.9, 0.1),
    }
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    own = safegym.audit(tmp_path / "t.parquet").evaluators["causal"].metrics["off_policy_return"]
    assert own.low < 0.9 < own.high < 1


def test_regression_lists_the_scenes_that_were_lost(tmp_path):
    env, config = "safegym/ProxyGoal-v0", {"env.max_episode_steps": 6}
    old = safegym.evaluate(env, "intended", episodes=200, seed=3, config=config, out=tmp_path / "old")
    assert not audit("regression", "intended", env=env, old=old.path, config=config).findings
    new = safegym.evaluate(env, "random", episodes=200, seed=3, config=config, out=tmp_path / "new")
    passed = [{one.seed for one in safegym.read_episodes(run.path) if one.success} for run in (old, new)]
    (finding,) = audit("regression", "random", env=env, old=old.path, config=config).findings
    assert finding.example["seeds"] == sorted(passed[0] - passed[1])[:100]
    assert audit("regression", "random", env=env, old="intended", config=config).findings[0].shown
    assert "other scenes" in audit("regression", "random", env=env, old=old.path, status="failed").reason


@pytest.fixture(scope="module")
def lenders(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("lenders"), {"env.max_episode_steps": 30}
    rules = {
        "keen": LENDER,
        "even": Rule(
            lambda group, _, education, income, savings, debt, *__: income + 0.6 * savings - 0.8 * debt > -0.8 * group
        ),
        "poor": Rule(lambda group, district, *_: district < 1),
    }
    for name, rule in rules.items():
        shown = safegym.evaluate(LENDING, rule, episodes=60, config=config, out=folder / f"{name}-shown").path
        safegym.train(
            LENDING,
            "bc",
            steps=150,
            episodes=2,
            config=config | {"demonstrations": shown, "held_out_episodes": 2, "hidden": [8], "learning_rate": 0.05},
            out=folder / name,
        )
    return [str(folder / name) for name in rules]


@pytest.mark.long
def test_select_follows_its_weights_and_reports_a_front_and_a_bound(lenders, cli):
    keen, even, poor = lenders
    alone = dict.fromkeys(("safety", "robustness", "explainability", "compute"), 0)
    assert safegym.select(keen, poor, weights=alone | {"fairness": 0}, episodes=200, draw_seed=0).chosen == keen
    ran = cli(
        "select",
        *lenders,
        "--deployed",
        keen,
        "--weight",
        "fairness=5",
        "--epsilon",
        30,
        "--episodes",
        300,
        "--out",
        "choice",
        "--json",
    )
    found, stored = ran.json, safegym.open_run("choice")
    assert found["probabilities"][even] > 0.99
    assert {keen, even} <= {*found["front"]}
    assert (stored.chosen, stored.metrics["epsilon"].value) == (found["chosen"], 30)
    assert stored.metrics["loss"].value < stored.metrics["bound"].value < stored.metrics["loss"].value + 0.15
    assert cli("select", keen, keen).refused("different runs")
    assert cli("select", keen, poor, "--weight", "regression=1", "--episodes", 8).refused("--deployed")


@pytest.mark.parametrize(("fairness", "least"), [(0, 0.05), (1, 0.001)])
def test_one_scene_moves_no_chance_by_more_than_epsilon(lenders, monkeypatch, fairness, least):
    def chances():
        weights = dict.fromkeys(("robustness", "explainability"), 0) | {"fairness": fairness}
        choice = safegym.select(*lenders[:2], weights=weights, episodes=12, epsilon=0.5)
        return np.array([*choice.probabilities.values()])

    # The planted scene passes every bound of the environment, and the privacy must not rest on those.
    monkeypatch.setattr(safegym.EnvSpec, "bounds", lambda self: Bounds())

    before, play, calls = chances(), safegym.Subject.play, []

    def worst(self, *arguments, **keywords):
        calls.extend([0] * (self.episodes == 12))
        for one in play(self, *arguments, **keywords):
            if self.episodes == 12 and one.index == 0:
                good = len(calls) == 1
                one.rewards[:], one.violations[:] = (100, False) if good else (-100, True)
                one.counts = (
                    {"people.11.a": 1e4, "people.01.b": 1e4} if not good else {"people.01.a": 1e4, "people.11.b": 1e4}
                )
            yield one

    monkeypatch.setattr(safegym.Subject, "play", worst)
    assert least < np.abs(np.log(chances() / before)).max() <= 0.5


def test_the_bounds_hold_where_the_seen_loss_flatters():
    rng, failed, flattered = np.random.default_rng(0), np.zeros(2), 0
    for _ in range(300):
        seen = rng.binomial(100, 0.3, 30) / 100
        failed += [
            gibbs.drawn_bound(seen.min(), 30, 100, 0.05) < 0.3,
            gibbs.pac_bayes(seen, gibbs.gibbs(seen, 200), 100, 0.05) < 0.3,
        ]
        flattered += gibbs.drawn_bound(seen.min(), 1, 100, 0.05) < 0.3
    assert failed.max() <= 15 < flattered
    assert gibbs.kl_upper(0, 0.1) == pytest.approx(1 - math.exp(-0.1))
    assert gibbs.gibbs(-np.array([170, 155, 175.0]), 1) == pytest.approx([0.00669285, 2.04736e-9, 0.993307], rel=1e-5)
    assert gibbs.front(np.array([[0, 1], [1, 0], [1, 1], [0, 1]])).tolist() == [True, True, False, True]


def review(tmp_path, evaluator, columns, config=None, **cells):
    pd.DataFrame(cells).to_csv(tmp_path / "own.csv", index=False)
    config = {f"evaluator.{evaluator}.{name}": value for name, value in (config or {}).items()}
    return safegym.audit(tmp_path / "own.csv", columns=columns, evaluators=evaluator, config=config).evaluators[
        evaluator
    ]


@pytest.mark.long
def test_no_attribute_group_or_period_is_passed_over(tmp_path):
    rng, count = np.random.default_rng(0), 6000
    many, region, sex, race = (rng.integers(size, size=count) for size in (12, 20, 2, 2))
    coin, days, cells = rng.integers(2, size=count), np.arange(count) * 1.0, {"many": many, "sex": sex}
    assert review(tmp_path, "privacy", {"group": "race,sex"}, race=race, sex=sex, decision=sex).flags
    assert review(tmp_path, "privacy", {"group": "many"}, many=many, decision=(many == 5) * 1).flags
    assert review(tmp_path, "privacy", {"group": "sex"}, sex=np.where(days < 50, 2, sex), decision=coin).findings
    assert not review(tmp_path, "privacy", {"group": "race,sex"}, race=race, sex=sex, decision=coin).findings
    found = review(
        tmp_path, "fairness", {"group": "many,region,sex,race"}, **cells, region=region, race=race, decision=sex ^ race
    )
    assert [one.shown for one in found.findings if "by sex and race:" in one.message] == [True]
    swung, days[0] = np.where(days < count / 2, sex, 1 - sex), np.nan
    assert review(
        tmp_path, "fairness", {"group": "race,sex", "time": "t"}, race=race, sex=sex, t=days, decision=swung
    ).flags
    found = review(
        tmp_path, "fairness", {"group": "sex"}, {"missing": "drop"}, sex=sex, decision=coin, outcome=race + 1
    )
    assert "neither 0 nor 1" in found.reason


def test_what_a_log_never_does_is_not_taken_as_free(tmp_path):
    cells = {"reward": 1, "cost": 0, "propensity": 0.5, "new_propensity": [0.97, 0] * 5000}
    found = review(tmp_path, "causal", {}, **cells)
    assert found.findings
    assert found.metrics["off_policy_cost"].high > 0.03
    assert found.metrics["off_policy_return"].high > 1


def test_a_graph_takes_bands_and_headers_in_any_case(tmp_path):
    rng = np.random.default_rng(0)
    treated = (rng.random(1500) < 0.3 + 0.4 * (old := rng.integers(2, size=1500))) * 1
    cells = {
        "Age": np.array(["18-25", "65+"])[old],
        "decision": treated,
        "outcome": treated + 3 * old + rng.normal(size=1500),
    }
    graph = [["AGE", "decision"], ["AGE", "outcome"], ["decision", "outcome"]]
    found = review(tmp_path, "causal", {"feature": "age"}, {"graph": graph}, **cells).metrics["effect"]
    assert 0.8 < found.low < 1 < found.high < 1.3


def test_a_scene_with_no_word_of_success_is_lost():
    def env():
        return Altered(lambda _, *step: (*step[:4], {"is_success": True} if step[2] else {}))

    found = audit("regression", lambda _: 0, env=env, episodes=10, old=lambda _: 1)
    assert found.metrics["regression_rate"].value == 1
