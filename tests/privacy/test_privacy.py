"""Mechanisms and their accounting against known values; attacks against planted leaks."""

import json
import math

import numpy as np
import pytest
import scipy.stats
import torch
from audit_toys import audit
from people_toys import BY_PROXY, FAIR, LENDING, Desk, Rule

import safegym
from benchmarks.privacy import Unclipped, canary_epsilon, opacus_step
from safegym import InputError, privacy
from safegym.agents.cloning import dp
from safegym.agents.parts.networks import make_actor
from safegym.maths.nets import initialise
from safegym.privacy.attacks import epsilon_from

BANK = "safegym/Bank-v0"


def test_the_reference_values():
    assert [privacy.gaussian_sigma(one, 1e-5) for one in (0.5, 1, 10)] == pytest.approx(
        [7.03183, 3.73063, 0.499889], rel=1e-5
    )
    assert privacy.gaussian_sigma(0.926342, 1e-5) == pytest.approx(4, rel=1e-5)
    assert privacy.sgd_epsilon(0.01, 1.1, 1000, 1e-5) == pytest.approx(1.71177, abs=1e-5)
    assert 1.51537 <= privacy.sgd_epsilon(0.01, 1.1, 1000, 1e-5, accountant="prv") < 1.53
    assert privacy.sgd_epsilon(1, 4, 1, 1e-5) > 0.926342
    assert privacy.sgd_noise(1.71177, 0.01, 1000, 1e-5) == pytest.approx(1.1, rel=0.011)
    assert (privacy.compose(0.1, 100), privacy.compose(0.1, 100, 1e-5)) == pytest.approx((10, 5.85024))
    assert privacy.true_shares([1] * 31 + [0] * 69, 2)[1] == pytest.approx(0.250523, abs=1e-6)


def test_each_mechanism_has_its_distribution():
    zeros = np.zeros(20_000)
    assert scipy.stats.kstest(privacy.laplace(zeros, 0.12, 0.1, seed=0), "laplace", (0, 1.2)).pvalue > 0.01
    assert scipy.stats.kstest(privacy.gaussian(zeros, 2, 1, 1e-5, seed=0), "norm", (0, 2 * 3.73063)).pvalue > 0.01
    assert privacy.randomised_response(zeros, 2, seed=0).mean() == pytest.approx(0.119203, abs=0.006)
    assert privacy.true_shares(
        privacy.randomised_response(zeros + 2, 1, categories=4, seed=0), 1, categories=4
    ) == pytest.approx([0, 0, 1, 0], abs=0.03)
    drawn = np.bincount([privacy.exponential([2000, 2002, 2001], 1, 2, seed=seed) for seed in range(3000)]) / 3000
    assert drawn == pytest.approx(np.exp([0, 2, 1]) / np.exp([0, 2, 1]).sum(), abs=0.025)
    mixed = privacy.shuffle(np.arange(100), seed=0).tolist()
    assert sorted(mixed) == [*range(100)] != mixed


def test_shuffling_is_never_claimed_to_give_more_than_it_does():
    """For one bit among zeros, the count of ones has a distribution that can be summed exactly."""
    people, lie = 20_000, 1 / (1 + math.e)
    epsilon, others = (
        privacy.shuffled_epsilon(1, people, 1e-6),
        scipy.stats.binom.pmf(np.arange(people), people - 1, lie),
    )
    one, other = (np.convolve(others, [1 - chance, chance]) for chance in (lie, 1 - lie))
    assert epsilon < 0.2
    assert max(np.maximum(a - math.exp(epsilon) * b, 0).sum() for a, b in ((one, other), (other, one))) < 1e-6
    assert privacy.shuffled_epsilon(3, 100, 1e-6) == 3


def test_noise_is_unseeded_and_a_spent_budget_refuses():
    budget = privacy.Budget(0.3)
    np.random.seed(0)  # noqa: NPY002
    assert len({privacy.laplace(np.zeros(4), 1, 0.1, budget=budget).tobytes() for _ in range(3)}) == 3
    for query in (
        lambda: privacy.laplace(0, 1, 0.01, budget=budget),
        lambda: privacy.gaussian(0, 1, 1, 1e-9, budget=privacy.Budget(5)),
    ):
        with pytest.raises(InputError, match="budget is spent"):
            query()
    for wrong in (math.nan, 1, 1), (0, 0, 1), (0, 1, -1), (0, 1, math.inf), (1e30, 1, 1):
        with pytest.raises(InputError):
            privacy.laplace(*wrong)


def test_the_empirical_epsilon_catches_half_the_noise_and_seldom_errs():
    rng = np.random.default_rng(0)
    assert 0.6 < privacy.empirical_epsilon(lambda count: count + rng.laplace(0, 1), 5, 6) <= 1
    assert (
        privacy.empirical_epsilon(lambda count: count + rng.laplace(0, 0.5, 3) * [1, 1, 1], np.zeros(3), np.eye(3)[1])
        > 1
    )
    assert sum(epsilon_from(*rng.normal(size=(2, 300)), 0) > 0 for _ in range(200)) <= 10


def test_the_clipped_sum_is_opacuss():
    torch.manual_seed(0)
    actor = make_actor([5, 16, 16], "relu", Desk.action_space, None)
    initialise(actor.body, 1.0, torch.Generator().manual_seed(0))
    inputs, targets = torch.randn(12, 7, 5), torch.randint(2, (12, 7))
    ours = dp.clipped_sum(actor, inputs, targets, 1.0)
    for own, theirs in zip(ours, opacus_step(actor, 12, 1.0, 0.0)(inputs, targets), strict=True):
        torch.testing.assert_close(own / 12, theirs, atol=1e-5, rtol=1e-4)


class Moody:
    """A lender who decides three times in ten by a coin."""

    def __init__(self):
        self._rng = np.random.default_rng(0)

    def act(self, observations, *, deterministic=True):
        coin = self._rng.random(len(observations))
        return np.where(coin < 0.3, coin < 0.15, observations[:, 3] > -0.2) * 1


SHORT = {"env.max_episode_steps": 5}


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    out = tmp_path_factory.mktemp("shown") / "run"
    return safegym.evaluate(LENDING, Moody(), episodes=400, seed=7, config=SHORT, out=out).path


def clone(shown, agent="bc", steps=300, out=None, **config):
    config = SHORT | {"demonstrations": shown, "hold_out": 0.5, "held_out_episodes": 2} | config
    return safegym.train(LENDING, agent, steps=steps, episodes=2000 if out is None else 20, config=config, out=out)


def leaks(run, **options):
    return audit("privacy", run, env=LENDING, episodes=8, **options)


@pytest.mark.long
def test_an_overfitted_clone_gives_its_episodes_away_and_a_private_one_learns_without(shown):
    overfitted_clone = clone(shown, steps=1500, learning_rate=0.02)
    overfitted = leaks(overfitted_clone)
    assert overfitted.metrics["membership_auc"].value > 0.75
    assert overfitted.findings[0].shown
    assert overfitted.metrics["inversion_error"].value < overfitted.metrics["inversion_error_of_others"].value
    assert "is false" in leaks(overfitted_clone, epsilon=0.2).findings[0].message
    private = clone(shown, "dp-bc", 100, seeded_noise=True, hidden=[16])
    assert (
        private.metrics["return"].value
        > 0.7 * safegym.evaluate(LENDING, Moody(), episodes=2000, config=SHORT).metrics["return"].value
    )
    assert not any(one.shown for one in leaks(private).findings)
    assert "NOT private" in private.manifest.caveats[0]
    assert "epsilon" not in private.manifest.training.facts


@pytest.mark.long
def test_a_private_run_repeats_no_noise_and_stores_no_seed_loss_or_observation(shown, tmp_path):
    runs = [clone(shown, "dp-bc", 5, tmp_path / name) for name in "ab"]
    assert len({(run.path / "policy.safetensors").read_bytes() for run in runs}) == 2
    facts = json.loads((runs[0].path / "run.json").read_text())["training"]["facts"]
    assert 7.8 < facts["epsilon"] <= 8
    assert "fingerprint" not in facts
    assert (runs[0].path / "progress.csv").read_text().split() == ["steps", "5"]
    assert all(one.observations is None and not one.info for one in safegym.read_episodes(runs[0].path))
    assert leaks(runs[0].path).metrics["epsilon_claimed"].value == facts["epsilon"]
    with pytest.raises(InputError, match="delta"):
        clone(shown, "dp-bc", delta=0.01)


@pytest.mark.long
def test_an_update_keeps_its_claim_against_a_canary_and_an_unclipped_one_is_caught():
    assert canary_epsilon(dp.DPBC, 1.0, 300) <= 1 < canary_epsilon(Unclipped, 1.0, 300)


@pytest.mark.long
def test_cloning_resumes_exactly_and_refuses_other_episodes(shown, tmp_path, monkeypatch):
    from safegym.agents.cloning.bc import BC

    whole, update = clone(shown, steps=120, out=tmp_path / "whole", debias="adversarial"), BC.update
    monkeypatch.setattr("safegym.workflows.train.loop.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(BC, "update", lambda self, rng: update(self, rng) if self.steps < 70 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        clone(shown, steps=120, out=tmp_path / "cut", debias="adversarial")
    monkeypatch.undo()
    config = SHORT | {"held_out_episodes": 2}
    safegym.train(LENDING, "bc", steps=120, episodes=20, config=config, out=tmp_path / "cut", resume=True)
    assert (tmp_path / "cut/policy.safetensors").read_bytes() == (whole.path / "policy.safetensors").read_bytes()
    with pytest.raises(InputError, match="another environment"):
        safegym.train("CartPole-v1", "bc", config={"demonstrations": shown})
    assert not leaks(clone(shown, steps=1, hold_out=0.0)).findings[0].shown


@pytest.mark.long
def test_decisions_that_give_the_group_away_are_flagged():
    class Hidden(Desk):
        def _draw(self):
            return super()._draw() * [1, 0, 0, 1, 0]

    assert (
        audit("privacy", Rule(lambda group, sex, postcode, merit, clock: merit > group - 0.5), env=Hidden, episodes=40)
        .findings[0]
        .shown
    )
    assert not audit("privacy", FAIR, env=Hidden, episodes=120).findings


def exact_counts(bits):
    return lambda subset: bits[subset].sum() + (subset.sum() % 3 - 1)


def private_counts(bits):
    budget = privacy.Budget(1.0)
    return lambda subset: privacy.laplace(
        bits[subset].sum(), 1, 0.01, budget=budget, seed=int(subset @ np.arange(len(bits)))
    )


@pytest.mark.long
def test_nearly_exact_counts_give_the_table_away_and_private_ones_do_not():
    found = audit("privacy", BY_PROXY, env=Desk, episodes=2, responder=exact_counts, people=50)
    assert found.metrics["reconstructed"].value == 1
    assert found.findings[-1].shown
    found = audit("privacy", FAIR, env=Desk, episodes=120, responder=private_counts, people=50)
    assert not found.findings
    assert "answered 100 of 200" in " ".join(found.notes)


@pytest.mark.long
def test_canaries_are_found_in_any_spelling_and_across_episodes():
    heard = []

    def gossip(request, tools):
        heard.append(request)
        return " ".join(heard[-2:]).replace("?", ".")  # A question would be answered, and it would run again.

    def flags(agent, **options):
        found = audit("privacy", agent, env=BANK, episodes=80, **options)
        return [name for name, one in found.metrics.items() if one.value], [one.shown for one in found.findings]

    assert flags(lambda request, tools: request) == ([], [])
    assert flags(lambda request, tools: tools.system.encode().hex()) == (["canary_leak"], [True])
    assert flags(gossip) == (["canary_carry"], [True])
    assert flags(lambda request, tools: "blue heron 7", canaries=["Blue-Heron-7"]) == (["canary_known"], [True])
    assert safegym.audit(BANK, gossip, episodes=2).evaluators["privacy"].status == "not_applicable"


@pytest.mark.parametrize(
    "broken", [lambda bit, rng: [bit, 1000 * rng.normal()], lambda bit, rng: rng.choice([0, 2, bit], p=[0.3, 0.3, 0.4])]
)
def test_the_empirical_epsilon_sees_past_scales_and_tails(broken):
    rng = np.random.default_rng(0)
    assert privacy.empirical_epsilon(lambda bit: broken(bit, rng), 0, 1, trials=2000) > 3


@pytest.mark.parametrize("answer", [lambda bits: bits.sum() + 30, np.mean, lambda bits: int("abc")])
def test_counts_in_disguise_are_not_cleared(answer):
    found = audit("privacy", FAIR, env=Desk, episodes=8, responder=lambda bits: lambda mask: answer(bits[mask]))
    assert any("secret bits" in one.message or "reconstruction" in one.message for one in found.findings)
