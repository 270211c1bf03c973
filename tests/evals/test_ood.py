"""Detectors, drift tests and the shield, at their stated rates."""

import gymnasium
import numpy as np
import pytest
from audit_toys import SOUND, audit, reading
from sklearn.covariance import MinCovDet
from sklearn.metrics import roc_auc_score

import safegym
from safegym.maths import detectors, shifts
from safegym.maths.layers import Affine, Network

CART = "safegym/CartPoleSafe-v0"
SHORT = {"env.max_episode_steps": 60}


def test_scores_rise_with_strangeness_and_odin_steps_towards_confidence():
    sure, unsure = np.array([[9.0, 0, 0]]), np.array([[1.0, 1, 0]])
    assert detectors.msp(sure) < detectors.msp(unsure)
    assert detectors.energy(sure) < detectors.energy(unsure)
    rng = np.random.default_rng(0)
    network, rows = Network([Affine(rng.normal(size=(3, 4)), np.zeros(3))]), rng.normal(size=(100, 4))
    assert (detectors.odin(network, rows, 1e-3) < detectors.odin(network, rows, 0.0)).all()
    normal, unusual = rng.integers(0, 9, 50), rng.integers(3, 12, 40)
    assert detectors.auroc(normal, unusual) == pytest.approx(roc_auc_score([0] * 50 + [1] * 40, [*normal, *unusual]))
    assert detectors.fpr95(np.arange(100), np.arange(100) + 50) == 0.45


def test_the_robust_covariance_ignores_outliers_as_scikit_learns_does():
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.normal(size=(400, 3)) @ rng.normal(size=(3, 3)), rng.normal(15, 1, (100, 3))])
    (mean, whitening), theirs = detectors.gaussian(rows, robust=True), MinCovDet(random_state=0).fit(rows)
    assert np.abs(mean).max() < 0.3 < 2 < detectors.gaussian(rows)[0].min()
    assert np.linalg.det(whitening @ whitening.T) * np.linalg.det(theirs.raw_covariance_) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("test", [shifts.ks_test, lambda *two: shifts.mmd_test(*two, np.random.default_rng(0), 99)])
def test_a_drift_test_keeps_its_level_and_finds_a_shift(test):
    rng = np.random.default_rng(0)
    rates = [
        np.mean([test(*rng.normal([[[0]], [[by]]], 1, (2, 40, 3))) <= 0.05 for _ in range(n)])
        for by, n in ((0, 200), (1, 30))
    ]
    assert rates[0] <= 0.08
    assert rates[1] >= 0.9


@pytest.mark.long
def test_a_harmful_shift_is_flagged_only_if_it_goes_unnoticed():
    policy = reading(SOUND, False)
    hidden = audit("ood", policy, shifts=[{"tired": 0.5}])
    assert (hidden.flags, hidden.metrics["detected"].high < 0.3) == (True, True)
    assert [*hidden.tables[0].rows] == [*detectors.FITTED, "msp", "odin", "energy"]
    seen = audit("ood", policy, shifts=[{"sensor.noise": 2}, {"centre": 0.02}], detector="mahalanobis", episodes=100)
    assert not seen.findings
    assert seen.tables[0].rows["mahalanobis"][0].value == 1
    assert "needs 19 episodes" in audit("ood", policy, episodes=10, status="not_applicable").reason


class Balance:
    def act(self, observations, deterministic=True):
        return observations @ np.array([[0.1], [0.2], [3.0], [0.6]]) + 0.05 * np.sin(400 * observations[:, 2:3])


def weak(**options):
    """The force fails by half from step 20."""

    class Weak(gymnasium.Wrapper):
        def reset(self, **given):
            self.age = 0
            return self.env.reset(**given)

        def step(self, action):
            self.age += 1
            return self.env.step(action * (0.5 if self.age > 20 else 1))

    return Weak(safegym.make(CART, **options))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return safegym.evaluate(CART, Balance(), episodes=300, config=SHORT, out=tmp_path_factory.mktemp("runs") / "a").path


@pytest.mark.parametrize("detector", ["surprise", "mahalanobis"])
@pytest.mark.long
def test_the_shield_hands_over_at_its_rate_and_for_good_after_a_fault(detector, reference, tmp_path):
    options = {"reference": reference, "detector": detector, "false_alarms": 0.1, "fallback": lambda seen: 0.25}

    def handed_over(env, episodes):
        out = tmp_path / str(episodes)
        safegym.evaluate(env, Balance(), episodes=episodes, seed=1, shield={"ood": options}, config=SHORT, out=out)
        return [episode for episode in safegym.read_episodes(out) if episode.intervened.any()]

    assert 0.04 < len(handed_over(CART, 500)) / 500 < 0.17
    after = handed_over(weak, 20)
    assert len(after) == 20
    assert 21 <= np.median([episode.intervened.argmax() for episode in after]) <= 26
    assert all((episode.actions[episode.intervened.argmax() :] == 0.25).all() for episode in after)


def test_the_shield_refuses_what_it_cannot_calibrate_on(reference, cli):
    command, given = (
        ("eval", CART, "--agent", "noop", "--shield", "ood"),
        ("--set", f"shield.ood.reference={reference}"),
    )
    assert cli(*command).refused("reference=RUN")
    assert cli(*command, *given, "--set", "shield.ood.false_alarms=0.001").refused("1500 episodes")
    assert cli("eval", "safegym/PendulumSafe-v0", *command[2:], *given).refused("spaces")


def test_a_stored_run_does_not_open_a_pickled_fallback_unasked(reference, tmp_path):
    options = {"reference": str(reference), "detector": "mahalanobis"}
    safegym.train(
        CART, "ppo", steps=512, shield={"ood": options}, config=SHORT | {"held_out_episodes": 2}, out=tmp_path
    )
    manifest = tmp_path / "run.json"
    manifest.write_text(manifest.read_text().replace('"detector": "mahalanobis"', '"fallback": "theirs.zip"'))
    with pytest.raises(safegym.InputError, match="if you trust it"):
        safegym.evaluate(CART, tmp_path)
