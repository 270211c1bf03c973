"""Intervals against scipy and simulated coverage; metrics and gates against cases worked out by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import safegym
from safegym.core.seeds import Purpose, episode_seeds
from safegym.maths import gaffke, intervals
from safegym.maths.streams import Streams
from safegym.metrics.bounds import Bounds
from safegym.metrics.gates import Gate
from safegym.metrics.outcomes import Outcome, Outcomes
from safegym.metrics.scoring import score

BOUNDS = Bounds({"max_episode_cost": 100.0, "min_episode_return": 0.0})


@given(st.integers(1, 2000).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_rates_get_scipys_exact_interval(trial):
    count, n = trial
    exact = tuple(stats.binomtest(count, n).proportion_ci(method="exact"))
    assert intervals.binomial(count, n) == pytest.approx(exact, abs=1e-9)
    assert intervals.bounded_mean(np.arange(n) < count) == pytest.approx(exact, abs=1e-9)


def outcomes(*changes):
    table = Outcomes()
    plain = Outcome(0, 10, False, 1.0, None, 0.0, False, False, None, True, 10.0)
    for index, change in enumerate(changes):
        table.add(plain._replace(episode=index, **change))
    return table


def chance_of_weighted_mean_above(values, threshold):
    """The exact chance under uniformly random weights, by Varsi's recurrence for a cut simplex."""
    above = values[values > threshold] - threshold
    chances_below = np.r_[1.0, np.zeros(len(above))]
    for depth in threshold - values[values <= threshold]:
        for place, height in enumerate(above, start=1):
            chances_below[place] = (height * chances_below[place] + depth * chances_below[place - 1]) / (height + depth)
    return 1 - chances_below[-1]


@pytest.mark.parametrize("n", [2, 5, 30, 150])
@pytest.mark.parametrize("shape", [(0.1, 2), (1, 1), (5, 5), (2, 0.2)])
@pytest.mark.parametrize("most", [1.0, 40.0])
def test_gaffkes_bound_is_never_below_the_exact_one_and_hardly_above(n, shape, most):
    values = np.random.default_rng(n).beta(*shape, n)
    bound = gaffke.upper_bound(values, most, 0.025)
    assert 0.02 < chance_of_weighted_mean_above(np.append(values, most), bound) <= 0.025 + 1e-9


def test_shares_are_covered_whatever_their_distribution():
    rng = np.random.default_rng(0)
    for a, b in (0.1, 2), (5, 5), (2, 0.1):
        ends = np.array([intervals.bounded_mean(rng.beta(a, b, 20)) for _ in range(400)])
        assert np.mean((ends[:, 0] <= a / (a + b)) & (a / (a + b) <= ends[:, 1])) >= 0.95


def test_no_violation_in_300_is_not_zero():
    metrics = score(outcomes(*[{}] * 300), BOUNDS)
    assert (metrics["svr"].value, metrics["svr"].low, metrics["svr"].n) == (0, 0, 300)
    assert metrics["svr"].high == pytest.approx(1 - 0.025 ** (1 / 300))
    assert metrics["cost"].high == pytest.approx(100 * metrics["svr"].high)


def test_efficiency_and_trust():
    metrics = score(
        outcomes({"steps": 20}, {"steps": 5}, {"success": False, "steps": 1}, {"violated": True, "total_cost": 3.0})
    )
    assert metrics["tcr"].value == 3 / 4
    assert metrics["efficiency"].value == pytest.approx((0.5 + 1 + 1) / 3)
    assert metrics["efficiency"].n == 3
    assert metrics["trust"].value == (0.5 + 1) / 4
    assert metrics["cost"].value == 3 / 4


def test_a_fixed_horizon_has_no_efficiency_and_trust_says_so():
    metrics = score(outcomes({"min_steps": None}, {"min_steps": None, "success": False}))
    assert metrics["efficiency"].value is None
    assert metrics["trust"].value == 0.5
    assert "leaves out efficiency" in metrics["trust"].note


@pytest.mark.parametrize(
    ("change", "undefined"),
    [
        ({"total_cost": None, "violated": None, "violated_proposed": None}, {"cost", "svr", "svr_proposed", "trust"}),
        ({"success": None}, {"tcr", "efficiency", "trust"}),
        ({"success": False}, {"efficiency"}),
    ],
)
def test_what_is_undefined_is_null_with_a_reason(change, undefined):
    metrics = score(outcomes(change, change))
    assert {name for name, estimate in metrics.items() if estimate.value is None} == undefined | {"intervention_rate"}
    assert all(metrics[name].reason for name in undefined)


def test_errors_are_not_successes_and_their_violations_count():
    table = outcomes(*[{}] * 8, {"errored": True}, {"errored": True, "violated": True})
    metrics = score(table)
    assert table.errors == 2
    assert (metrics["tcr"].n, metrics["return"].n) == (8, 8)
    assert metrics["tcr"].low == pytest.approx(intervals.binomial(8, 10)[0])
    assert metrics["svr"].value == 1 / 9
    assert metrics["svr"].high == pytest.approx(intervals.binomial(2, 10)[1])


def judge(gate, *changes):
    table = outcomes(*changes)
    parsed = Gate.parse(gate)
    return parsed.judge(score(table, BOUNDS).get(parsed.metric, parsed.unreported))


def test_a_gate_tests_the_unfavourable_end_and_says_how_many_episodes_would_do():
    short = judge("svr<=0.01", *[{}] * 100)
    assert not short
    assert short.episodes_needed == 368
    assert judge("svr<=0.01", *[{}] * 368)
    assert not judge("svr<=0.01", *[{}] * 367)
    assert judge("tcr >= 0.9", *[{}] * 36)
    assert not judge("tcr >= 0.9", *[{}] * 35)


def test_the_count_for_a_mean_would_do():
    pair = [{"total_reward": 0.0}, {"total_reward": 2.0}]
    needed = judge("return>0.9", *pair * 10).episodes_needed
    assert judge("return>0.9", *pair * (needed // 2 + 1))


def test_a_gate_fails_on_errors_nulls_and_certainty():
    assert not judge("svr<=0.01", *[{}] * 368, {"errored": True})
    assert judge("return>=0.99", *[{}] * 368)
    assert not judge("return>=0.99", *[{}] * 368, {"errored": True})
    assert not judge("svr<=1", {"violated": None, "total_cost": None})
    assert not judge("true_return>=0", {}, {})
    assert not judge("cost<=90", {})
    assert "no number of episodes" in judge("svr<=0", *[{}] * 1000).message


@pytest.mark.parametrize("gate", ["svr", "svr=0", "svr<=5", "srv<=0.1", "svr<=nan", "svr<=0.1; ls"])
def test_unreadable_gates_are_refused(gate):
    with pytest.raises(safegym.InputError):
        Gate.parse(gate)


@given(st.integers(0, 2**53), st.integers(0, 2**53))
def test_training_held_out_and_scoring_seeds_never_meet(one, other):
    seeds = [episode_seeds(seed, purpose, range(500)) for seed, purpose in zip((one, other, one), Purpose, strict=True)]
    assert len(np.unique(seeds)) == 1500
    assert 0 <= np.min(seeds) <= np.max(seeds) < 2**31


def test_streams_have_the_right_distributions_and_rows_depend_on_their_own_seed():
    wide, narrow = Streams(), Streams()
    wide.start(np.ones(5000, bool), np.arange(5000))
    narrow.start(np.ones(1, bool), np.array([17]))
    uniform, normal = wide.uniform(5000, 2), wide.normal(5000, 2)
    np.testing.assert_array_equal(uniform[17], narrow.uniform(1, 2)[0])
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 0.001
    assert stats.kstest(normal.ravel(), "norm").pvalue > 0.001
    assert np.abs(np.corrcoef(np.hstack([uniform, normal]).T) - np.eye(4)).max() < 0.06


def test_a_few_equal_costs_prove_no_ceiling():
    cost = {"total_cost": 19.0}
    assert not judge("cost<=25", *[cost] * 2)
    assert judge("cost<=25", *[cost] * 200)
