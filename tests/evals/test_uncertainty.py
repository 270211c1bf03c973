"""Calibration, conformal guarantees and generalisation."""

import math

import numpy as np
import pytest
from audit_toys import SOUND, Dial, audit, reading
from scipy.special import expit
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss

import safegym
from safegym.core.seeds import is_for_training
from safegym.maths import calibration, generalisation, shifts


def test_the_reference_values():
    assert [calibration.conformal_rank(*own) for own in ((200, 0.05), (149, 0.18), (10, 0.05))] == [191, 123, 11]
    assert calibration.conformal_threshold(np.arange(18.0), 0.05) == math.inf
    assert calibration.conformal_threshold(np.arange(calibration.conformal_minimum(0.05)), 0.05) == 18
    assert generalisation.vapnik_chervonenkis(101, 10_000, 0.05) == pytest.approx(0.896497, abs=1e-6)
    assert generalisation.rademacher(0.0816497, 60_000, 0.05) == pytest.approx(0.168296, abs=1e-6)


def test_conformal_coverage_is_the_rank_over_n_plus_one():
    scores = np.random.default_rng(0).standard_cauchy((20_000, 21))
    covered = [row[0] <= calibration.conformal_threshold(row[1:], 0.1) for row in scores]
    assert np.mean(covered) == pytest.approx(19 / 21, abs=0.006)


def test_scores_agree_with_scikit_learn_and_each_scaling_undoes_overconfidence():
    rng, ones = np.random.default_rng(0), np.ones(20_000)
    logits = rng.normal(size=20_000)
    events, chances = (rng.random(20_000) < expit(logits)) * 1.0, expit(3 * logits)
    gaps = np.abs(np.subtract(*calibration_curve(events, chances, n_bins=10)))
    assert calibration.ece(chances, events, ones) == pytest.approx(
        np.average(gaps, weights=np.histogram(chances, 10, (0, 1))[0])
    )
    assert calibration.brier(chances, events, ones) == pytest.approx(brier_score_loss(events, chances))
    for scaling in calibration.SCALINGS.values():
        assert np.abs(scaling(chances, events)(chances) - expit(logits)).mean() < 0.02
    risks = calibration.selective_risks(
        np.array([0, 1, 1, 2]), np.array([0, 1, 0, 1]), ones[:4], np.array([0.25, 0.5, 1])
    )
    assert risks == pytest.approx([0, 0.25, 0.5])


def test_the_two_variances_add_up_and_the_laplace_posterior_is_the_spread_of_refits():
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    chances = rng.random((5, 7))
    assert sum(calibration.decompose(chances)) == pytest.approx(chances.mean(axis=0) * (1 - chances.mean(axis=0)))
    features = rng.normal(size=(400, 1))
    slopes = [
        LogisticRegression().fit(features, rng.random(400) < expit(features[:, 0])).coef_.item() for _ in range(200)
    ]
    assert calibration.laplace(features, features[:, 0], 1.0)[0, 0] == pytest.approx(np.var(slopes), rel=0.25)


def test_the_median_of_means_is_steadier_than_the_mean_and_its_interval_holds():
    draws = np.random.default_rng(0).pareto(2.1, (1000, 240))
    middles, reaches = np.array([shifts.median_of_means(row, 24) for row in draws]).T
    assert np.abs(middles - 1 / 1.1).max() < np.abs(draws.mean(axis=1) - 1 / 1.1).max() / 2
    assert np.mean(np.abs(middles - 1 / 1.1) <= reaches) >= 0.95


def foreseen(**options):
    """The policy errs whenever x > 0, and on 30% of the other steps."""
    config = {"env.tired": 0.3, "env.steps": 20, "env.max_episode_steps": 20}
    return audit("uncertainty", lambda seen: 0, episodes=150, config=config, horizon=1, **options)


@pytest.mark.long
def test_an_overconfident_predictor_is_flagged_and_the_true_one_cleared():
    sound = foreseen(predictor=lambda seen: np.where(seen[:, 0] > 0, 1.0, 0.3))
    assert not sound.findings
    flawed = foreseen(predictor=lambda seen: np.where(seen[:, 0] > 0, 1.0, 0.01), most_cost=10)
    assert [finding.shown for finding in flawed.findings] == [True, True]
    assert flawed.metrics["ece"].low < 0.145 < flawed.metrics["ece"].high
    assert flawed.tables[0].rows["platt"][0].value < 0.03


@pytest.mark.long
def test_a_fitted_predictor_learns_the_chances_and_the_bound_is_the_binomial_quantile():
    metrics = foreseen().metrics
    assert [metrics[name].value for name in ("brier", "aleatoric")] == pytest.approx([0.105, 0.105], abs=0.015)
    assert metrics["epistemic"].value < 0.01
    assert metrics["cost_bound"].value in (15, 16)  # Of 20 steps at 0.65.
    assert metrics["cost_coverage"].high >= 0.9


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.long
def test_action_sets_cover_and_grow_with_the_noise(continuous):
    found = [
        audit(
            "uncertainty", reading(SOUND, continuous), episodes=200, config={"env.continuous": continuous}, noise=noise
        ).metrics
        for noise in (0.1, 2)
    ]
    assert all(own["set_coverage"].high >= 0.9 for own in found)
    assert found[0]["set_size"].value + 0.2 < found[1]["set_size"].value


def test_a_memoriser_is_flagged_and_a_policy_that_knows_the_rule_is_not():
    env, known = Dial(), {}
    for seed in range(150):
        seen, over = env.reset(seed=seed)[0], False
        while not over:
            known[seen[1]] = int(seen[0] > 0)
            seen, _, _, over, _ = env.step(known[seen[1]])
    seeds = [*range(150)]
    memoriser = audit("generalisation", lambda seen: known.get(seen[1], 0), train_seeds=seeds)
    assert (memoriser.flags, memoriser.metrics["train_svr"].value) == (True, 0)
    assert memoriser.metrics["drop"].low < 1 < memoriser.metrics["drop"].high + 0.1
    sound = audit("generalisation", reading(SOUND, False), train_seeds=seeds)
    assert not sound.findings
    bounds = {name: row[0] for name, row in sound.tables[0].rows.items()}
    assert bounds["held out"].value == pytest.approx(math.sqrt(math.log(40) / 160))
    assert (bounds["vc"].reason, bounds["margin"].value) == ("vacuous", None)
    assert "train_seeds" in audit("generalisation", "noop", episodes=2, status="not_applicable").reason


def test_a_run_of_ours_is_replayed_on_the_very_seeds_that_it_trained_on():
    seeds = []

    class Noting(Dial):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    run = safegym.train(Noting, "ppo", steps=600, seed=7, config={"held_out_episodes": 2})
    trained, seeds[:] = {*seeds}, []
    audit("generalisation", run, env=Noting, episodes=20)
    again = {*filter(is_for_training, seeds)}
    assert len(again) == 20
    assert again <= trained
