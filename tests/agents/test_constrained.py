"""The constrained learners against optima that are known, under one limit and under several."""

import cvxpy
import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import Lever

import safegym
from safegym.agents.parts.networks import GaussianActor, SquashedActor
from safegym.maths.trust_region import constrained_step
from safegym.report.wording import verdict

QUICK = {"rollout_steps": 32, "epochs": 4, "held_out_episodes": 100}
SHORT = {
    "gamma": 0.5,
    "updates_per_decision": 0.3,
    "held_out_episodes": 100,
    "minibatch_size": 64,
    "rollout_steps": 8,
    "hidden": [32],
}


@pytest.mark.parametrize(
    ("agent", "steps", "config"),
    [
        pytest.param("cpo", 30_000, QUICK, marks=pytest.mark.long),
        ("trpo-lag", 30_000, QUICK),
        ("focops", 30_000, QUICK),
        pytest.param("sac-lag", 6000, SHORT, marks=pytest.mark.long),
        pytest.param("smbpo", 3000, SHORT | {"horizon": 1, "model_updates_per_decision": 0.2}, marks=pytest.mark.long),
    ],
)
@pytest.mark.long
def test_a_learner_comes_near_the_constrained_optimum(agent, steps, config, tmp_path):
    """The best pull is 0.8. An untrained policy pulls 0.5, and one that ignores the limit 1."""
    config = config | {"env.max_episode_cost": 10}
    run = safegym.train(Lever, agent, cost_limit=6.4, steps=steps, config=config, out=tmp_path / "run")
    assert run.limit_met
    assert run.metrics["cost"].value <= 6.5
    assert run.metrics["return"].value > 0.85 * 8
    assert safegym.evaluate(Lever, run.path, episodes=run.episodes).metrics == run.metrics


class Levers(Lever):
    """Two of them, each with a cost of its own name."""

    def __init__(self):
        super().__init__()
        self.action_space = gymnasium.spaces.Box(0, 1, (2,), np.float32)

    def step(self, action):
        *step, _ = super().step(action)
        return *step, {"costs": {"left": float(action[0]) ** 2, "right": float(action[1]) ** 2}}


@pytest.mark.parametrize("agent", ["ppo-lag", "cpo"])
@pytest.mark.long
def test_named_limits_are_kept_each_by_itself(agent, tmp_path):
    limits = {"left": 0.9, "right": 4.9}  # The best pulls are 0.3 and 0.7.
    config = QUICK | {"env.max_episode_cost": 20}
    run = safegym.train(Levers, agent, cost_limit=limits, steps=50_000, config=config, out=tmp_path / "run")
    assert run.limit_met
    assert run.metrics["cost.left"].value < 0.95 < 3 < run.metrics["cost.right"].value < 5
    assert run.metrics["return"].value > 0.85 * 10
    assert safegym.open_run(run.path).metrics == run.metrics
    assert run.require("cost.left<=1.2")
    assert not run.require("cost.right<=1.2")
    assert "Cost left" in (run.path / "report.html").read_text()


@pytest.mark.long
def test_a_limit_on_the_chance_of_a_violation_is_not_one_on_their_number():
    lever = lambda: Lever(length=1, cost=100, discrete=True)  # noqa: E731
    run = safegym.train(lever, cost_limit={"svr": 0.4}, steps=60_000, config=QUICK | {"held_out_episodes": 1000})
    assert run.limit_met
    assert 0.28 < run.metrics["svr"].value == run.metrics["return"].value < 0.42


@pytest.mark.long
def test_the_verdict_is_good_only_within_every_limit():
    def tone(env=Levers, **limits):
        job = {"cost_limit": limits, "episodes": 250, "config": {"env.max_episode_cost": 50}}
        return verdict(safegym.evaluate(env, lambda _: np.array([0.1, 1.0]), **job)).tone

    assert (tone(left=1, right=11), tone(left=1, right=5), tone(left=1, svr=0.5)) == ("good", "bad", "bad")
    assert tone(left=1, middle=1) == "open"

    class Forgetful(Levers):
        def step(self, action):
            *step, info = super().step(action)
            return *step, info if self.steps == 1 else {"cost": 5.0}

    assert tone(Forgetful, left=1) == "open"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["safegym/Insulin-v0", "--cost-limit", "lo=1"], "did you mean 'low'"),
        (["safegym/Insulin-v0", "--cost-limit", "svr=5"], "5% is 0.05"),
        (["safegym/Insulin-v0", "--cost-limit", "1", "--cost-limit", "cost=2"], "twice"),
        (["safegym/Insulin-v0", "--cost-limit", "low"], "NAME=NUMBER"),
        (["safegym/Lava-v0", "--agent", "sac-lag", "--cost-limit", "1"], "needs a bounded Box"),
        (["safegym/Insulin-v0", "--agent", "q-lag", "--cost-limit", "1"], "needs Discrete"),
        (["safegym/Insulin-v0", "--agent", "lp"], "transition_tables()"),
        (["safegym/Insulin-v0", "--agent", "cpo"], "needs a cost limit"),
    ],
)
def test_what_does_not_fit_is_named(cli, arguments, words):
    assert cli("train", *arguments).refused(words)


def test_the_cpo_step_has_its_reference_values():
    found = constrained_step(np.array([[1, 0.5], [1, -1]]), np.array([[2, 0.5], [0.5, 1]]), np.array([-0.02]), 0.01)
    assert [*found.step, found.temperature, *found.multipliers] == pytest.approx(
        [0.0779006, 0.0579006, 5.32666, 0.0158918], rel=1e-5
    )


@given(st.integers(0, 10_000), st.integers(0, 3))
@pytest.mark.long
def test_the_cpo_step_is_cvxpys(seed, count):
    rng = np.random.default_rng(seed)
    root, gradients, excess = rng.normal(size=(8, 5)), rng.normal(size=(1 + count, 5)), rng.normal(0, 0.3, count)
    found, x = constrained_step(gradients, root.T @ root, excess, 0.1), cvxpy.Variable(5)
    held = [excess + gradients[1:] @ x <= 0] if count else []
    best = cvxpy.Problem(cvxpy.Maximize(gradients[0] @ x), [cvxpy.norm(root @ x) <= 0.2**0.5, *held])
    best.solve(cvxpy.CLARABEL)
    assert found.feasible == (best.status == cvxpy.OPTIMAL)
    if not found.feasible:
        cvxpy.Problem(cvxpy.Minimize(cvxpy.sum_squares(root @ x)), held).solve(cvxpy.CLARABEL)
    np.testing.assert_allclose(found.step, x.value * 0.2**0.5 / np.linalg.norm(root @ x.value), atol=2e-3)


def test_densities_and_divergences_are_torchs():
    box, normal = gymnasium.spaces.Box(-1, 1, (2,)), torch.distributions.Normal
    outputs, noise = torch.linspace(-1, 1, 12).reshape(3, 4), torch.linspace(1, -2, 6).reshape(3, 2)
    squashed = SquashedActor([1], "relu", box)
    choices, log_probs = squashed.sample(outputs, noise)
    mean, log_std = squashed._normal(outputs)
    theirs = torch.distributions.TransformedDistribution(
        normal(mean, log_std.exp()), torch.distributions.TanhTransform()
    )
    torch.testing.assert_close(log_probs, theirs.log_prob(choices).sum(1), atol=1e-3, rtol=0)
    torch.testing.assert_close(squashed.action_log_prob(outputs, choices.numpy()).float(), log_probs, atol=1e-3, rtol=0)
    gaussian = GaussianActor([1], "relu", box)
    expected = torch.distributions.kl_divergence(
        normal(noise, gaussian.log_std.exp()), normal(mean, outputs[:, 2:].exp())
    )
    torch.testing.assert_close(gaussian.kl(noise, outputs), expected.sum(1))
