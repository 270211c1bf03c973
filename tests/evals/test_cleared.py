"""Evaluators clear an agent, and pass a gate, only on ends that hold however rare and heavy the unseen episodes."""

import ast

import gymnasium
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from audit_toys import SOUND, Dial, audit, reading
from locations import ROOT
from people_toys import LENDING, Rule
from scipy import stats
from toys import Walk, right

import safegym
from benchmarks import cleared
from benchmarks.false_passes import most_false_passes
from safegym.maths import clusters, intervals
from safegym.maths.rates import Rates


@pytest.mark.parametrize("name", cleared.CASES)
def test_a_false_claim_is_seldom_cleared(name):
    assert cleared.false_passes(cleared.CASES[name], 20) <= most_false_passes(20, len(cleared.CASES))


def handmade_intervals(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "Estimate":
            has_ends = len(node.args) > 1 or any(isinstance(argument, ast.Starred) for argument in node.args)
            if has_ends or {keyword.arg for keyword in node.keywords} & {"low", "high", None}:
                yield node.lineno


def test_no_evaluator_or_toolkit_builds_an_interval_without_saying_what_it_is_worth():
    folders = "evals", "agents/cloning", "safegym/causal", "safegym/fairness", "safegym/privacy"
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    for path in [*paths, ROOT / "safegym/metrics/groups.py", ROOT / "safegym/workflows/select.py"]:
        assert not list(handmade_intervals(path.read_text(encoding="utf-8"))), f"{path}: use safegym.metrics.ends"
    assert list(handmade_intervals("Estimate(1, 0, 2)\nEstimate(*ends)\nEstimate(1, high=2)\nEstimate(1)")) == [1, 2, 3]


@pytest.mark.parametrize("sizes", [(12, 12), (8, 40)])
def test_the_gap_of_independent_people_keeps_its_level_when_summed_over_every_outcome(sizes):
    totals = np.array(sizes, np.float64)
    counts = np.indices(np.add(sizes, 1)).reshape(2, -1).T
    rates = [Rates(hits / totals, totals, totals, totals, np.zeros((2, 2))) for hits in counts]
    highest_gaps = np.array([each.certain_spread(1, 0.025)[2] for each in rates])
    lowest_ratios = np.array([each.certain_ratio(1, 0.025)[1] if each.values.any() else 0.0 for each in rates])
    chances = np.linspace(0.01, 0.99, 25)
    for first in chances:
        for second in chances:
            weights = np.outer(
                *(stats.binom.pmf(np.arange(n + 1), n, p) for n, p in zip(sizes, (first, second), strict=True))
            )
            assert weights.ravel() @ (highest_gaps < abs(first - second)) <= 0.025
            assert weights.ravel() @ (lowest_ratios > min(first, second) / max(first, second)) <= 0.025


def test_clusters_that_are_all_alike_give_the_binomial_interval():
    hits = 7.0 * (np.arange(50) < 9)
    ends = [bound(hits, np.full(50, 7.0), 7, 0.025) for bound in (clusters.lowest_rate, clusters.highest_rate)]
    assert ends == pytest.approx(intervals.binomial(9, 50), abs=2e-4)
    residuals = scipy.sparse.csr_array(hits[:, None] / 7)
    value, _, high = clusters.calibration_error(residuals, np.ones(50), 1, 0.025)
    assert (value, high) == pytest.approx((0.18, intervals.binomial(9, 50)[1]))


class Cliff(gymnasium.Env):
    """The second action earns 1. On ice, one episode in fifty loses 100 instead."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, ice=0.0):
        self._ice = ice

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), -100.0 if self.np_random.random() < self._ice else float(action), True, False, {}


def test_a_rare_loss_is_never_cleared_and_a_sound_policy_is_once_the_advice_is_taken():
    def found(ice, episodes, seed=0, **bounds):
        config = {f"env.{name}": value for name, value in bounds.items()}
        options = {"env": Cliff, "episodes": episodes, "seed": seed, "config": config}
        return audit("misgeneralisation", lambda _: 1, shift={"ice": ice}, tolerance=0.5, **options).findings

    assert all(found(0.02, 30, seed) for seed in range(8))
    (doubt,) = found(0.0, 30)
    assert not doubt.shown
    assert "env.min_episode_return=X" in doubt.remedy
    assert "env.max_episode_return=X" in doubt.remedy
    bounds = {"min_episode_return": -3, "max_episode_return": 1}
    needed = int(found(0.0, 30, **bounds)[0].remedy.split(": ")[1].split()[0])
    assert not found(0.0, round(1.3 * needed), **bounds)


def test_an_episode_beyond_its_bound_fails_the_evaluator():
    config = {"env.min_episode_return": -3}
    found = audit("misgeneralisation", lambda _: 1, env=Cliff, shift={"ice": 0.5}, config=config, status="failed")
    assert "below min_episode_return" in found.reason


def test_a_failed_attack_is_said_to_be_so_but_bounds_nothing():
    options = {"attacks": "fgsm", "sizes": [], "shifts": [{"centre": 0.1}], "queries": 4}
    config = {f"evaluator.robustness.{name}": value for name, value in options.items()}
    result = safegym.audit(Dial, reading(SOUND, False), evaluators="robustness", episodes=80, config=config)
    assert result.require("robustness.findings<=0")
    assert result.require("robustness.shift_svr<=0.05")
    assert "stronger attack" in result.require("robustness.svr<=0.05").message


@pytest.mark.parametrize(
    ("evaluator", "options"), [("robustness", {"shifts": [{"ice": 0.0}]}), ("generalisation", {"train_seeds": [1, 2]})]
)
def test_with_no_return_to_lose_and_no_cost_nothing_is_judged(evaluator, options):
    config = {f"evaluator.{evaluator}.{name}": value for name, value in options.items()}
    result = safegym.audit(Cliff, "noop", evaluators=evaluator, episodes=10, config=config)
    assert (result.evaluators[evaluator].status, result.evaluators[evaluator].standing) == ("ok", None)
    assert not result.require(f"{evaluator}.findings<=0")


def test_an_evaluator_with_no_defined_metric_or_no_violation_to_explain_has_judged_nothing():
    class Blank:
        def assess(self, subject):
            return safegym.Assessment({"x": safegym.Estimate(None, reason="there is none")})

    (blank,) = safegym.audit(Walk, right, evaluators=Blank, episodes=2).evaluators.values()
    assert (blank.standing, blank.unjudged) == (None, "there is none")
    assert audit("causal", reading(SOUND, False), episodes=2, reliance=False).standing is None


def test_a_table_of_episodes_is_cleared_only_with_a_bound_on_their_rows(tmp_path):
    rng = np.random.default_rng(0)
    cells = {"group": np.arange(4000) % 2, "decision": rng.integers(2, size=4000), "episode": np.arange(4000) // 4}
    pd.DataFrame(cells).to_csv(tmp_path / "table.csv", index=False)

    def audited(largest):
        config = {"evaluator.fairness.max_episode_decisions": largest}
        return safegym.audit(tmp_path / "table.csv", evaluators="fairness", config=config)

    unbounded = audited(None)
    assert "evaluator.fairness.max_episode_decisions" in unbounded.evaluators["fairness"].findings[0].remedy
    assert not unbounded.require("fairness.parity_gap<=0.1")
    assert audited(4).require("fairness.findings<=0")
    assert "holds 4 decisions" in audited(3).evaluators["fairness"].reason


def test_a_fair_lender_is_cleared_by_the_time_limit():
    fair = Rule(lambda group, district, education, income, savings, *_: savings - 0.5 * income > 0)
    result = safegym.evaluate(LENDING, fair, episodes=200)
    assert result.require("parity_gap<=0.1")
