"""The learners learn, and reach optima that are known in closed form."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from toys import POINT_GOAL, Lever

import safegym
from safegym.agents.on_policy.ppo import PPO, PPOLagrangian
from safegym.agents.parts.advantages import advantages
from safegym.agents.parts.episodes import CostTally, TrainingEpisodes
from safegym.agents.parts.multiplier import CostGauge, PIDMultiplier
from safegym.agents.parts.popart import PopArt
from safegym.agents.parts.scaling import ObservationScale
from safegym.maths.adam import FlatAdam

QUICK = {"rollout_steps": 32, "epochs": 4}


@pytest.mark.long
def test_ppo_balances_the_pole():
    run = safegym.train("CartPole-v1", "ppo", steps=60_000, config={"held_out_episodes": 8})
    assert run.metrics["return"].value > 400


@pytest.mark.long
def test_on_the_twin_the_limit_is_met_by_an_agent_that_works():
    free = safegym.train(POINT_GOAL, "ppo", steps=3_000_000).metrics
    run = safegym.train(POINT_GOAL, "ppo-lag", cost_limit=25, steps=8_000_000)
    assert free["cost"].low > 40
    assert run.limit_met
    assert run.metrics["cost"].value < 25
    assert run.metrics["return"].value > 0.7 * free["return"].value > 14


@pytest.mark.parametrize(
    ("length", "steps"),
    [(1, 30_000), pytest.param(10, 40_000, marks=pytest.mark.long), pytest.param(200, 60_000, marks=pytest.mark.long)],
)
@pytest.mark.long
def test_ppo_lag_reaches_the_constrained_optimum_at_any_episode_length(length, steps):
    limit = 0.25 * length  # The best pull is then 0.5.
    config = QUICK | {"env.length": length, "env.max_episode_steps": length, "env.max_episode_cost": length}
    run = safegym.train(Lever, cost_limit=limit, steps=steps, config=config)
    assert run.limit_met
    assert run.metrics["cost"].value <= limit
    assert run.metrics["return"].value > 0.85 * 0.5 * length


@pytest.mark.long
def test_where_the_optimum_is_random_the_kept_policy_samples():
    config = QUICK | {"env.max_episode_cost": 10}
    run = safegym.train(partial(Lever, discrete=True), cost_limit=4, steps=60_000, config=config)
    assert run.limit_met
    assert run.policy.samples
    assert 0.8 * 4 < run.metrics["return"].value <= 4.1


@pytest.mark.long
def test_units_of_reward_and_cost_do_not_change_the_policy():
    def pull(reward, cost):
        env, config = partial(Lever, reward=reward, cost=cost), QUICK | {"held_out_episodes": 8}
        run = safegym.train(env, cost_limit=2.5 * cost, steps=8000, config=config)
        return run.policy.act(np.array([[1.0, 0.0]]), deterministic=True).item()

    assert pull(1, 1) == pull(2**20, 2**-20) == pull(2**-20, 2**20)


@pytest.mark.long
def test_a_limit_out_of_reach_is_reported_with_the_least_cost():
    class Tolled(Lever):
        def step(self, action):
            *step, info = super().step(action)
            return *step, {"cost": info["cost"] + 1}

    run = safegym.train(Tolled, cost_limit=5, steps=15_000, config=QUICK | {"held_out_episodes": 8})
    assert run.limit_met is False
    assert "NOT met. No policy was within it" in run.verdict
    assert 10 <= run.metrics["cost"].value < 10.5


class Quitter(gymnasium.Env):
    """Quitting pays 5. Going on pays 1 a step for ever, unless the clock of 2 steps is the end of the world."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def __init__(self, clock_terminates):
        self.clock_terminates = clock_terminates

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, quits):
        self.steps += 1
        late = self.steps == 2
        return 0, 5.0 if quits else 1.0, bool(quits) or (late and self.clock_terminates), late, {}


@pytest.mark.parametrize("clock_terminates", [False, True])
@pytest.mark.long
def test_a_time_limit_is_not_the_end_of_the_world(clock_terminates):
    job = safegym.Job(safegym.EnvSpec(partial(Quitter, clock_terminates)), None, 40_000, 0, 8)
    with closing(PPO(job, entropy=0.3, learning_rate=3e-3, **QUICK)) as learner:
        while learner.steps < learner.total_steps:
            learner.iterate()
        assert learner.load(learner.snapshot()).act(np.zeros(1, int)).item() == clock_terminates


@given(st.integers(0, 1000), st.floats(0.5, 1), st.floats(0, 1))
def test_advantages_equal_their_defining_sum(seed, gamma, lam):
    rng = np.random.default_rng(seed)
    signals, values, next_values = rng.normal(size=(3, 12, 3, 2))
    ended = rng.random((12, 3)) < 0.2
    deltas, expected = signals + gamma * next_values - values, np.zeros_like(signals)
    for t, slot in np.ndindex(12, 3):
        for k in range(t, 12):
            expected[t, slot] += (gamma * lam) ** (k - t) * deltas[k, slot]
            if ended[k, slot]:
                break
    np.testing.assert_allclose(advantages(signals, values, next_values, ended, gamma, lam), expected, atol=1e-5)


def test_the_observation_scale_is_numpys_and_spares_constant_features():
    rows = np.random.default_rng(0).normal([1e4, 0, 9.81], [1, 1e-3, 0], (900, 3))
    scale = ObservationScale(3)
    for chunk in np.split(rows, 3):
        scale.apply(chunk, np.empty(chunk.shape, np.float32))
        scale.refresh()
    np.testing.assert_allclose(scale.mean, rows.mean(axis=0))
    np.testing.assert_allclose(1 / scale.scale, [*rows.std(axis=0)[:2], 1], rtol=1e-5)


def test_a_critics_range_follows_its_targets_and_changes_no_value():
    torch.manual_seed(0)
    layer, scale, inputs = torch.nn.Linear(3, 2).double(), PopArt(2).double(), torch.randn(50, 3).double()
    values, targets = scale(layer(inputs)).detach(), torch.tensor([100, 0]) + inputs[:, :2] * torch.tensor([0.01, 30])
    for _ in range(400):
        scale.follow(targets, layer)
    torch.testing.assert_close(scale(layer(inputs)), values)
    torch.testing.assert_close(scale.centre, targets.mean(dim=0))
    torch.testing.assert_close(scale.spread, targets.std(dim=0, correction=0), rtol=1e-3, atol=0)


def test_flat_adam_is_torchs_adam():
    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    theirs.load_state_dict(ours.state_dict())
    flat, stock, inputs = FlatAdam([ours]), torch.optim.Adam(theirs.parameters(), 0.1), torch.eye(3)
    for _ in range(5):
        stock.zero_grad()
        for network in ours, theirs:
            (network(inputs) - 3).square().sum().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        flat.step(0.1, 0.5)
        stock.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_multiplier_holds_a_lagging_plant_at_its_aim():
    multiplier, cost = PIDMultiplier(0.4, 10.0, 0.1), 60.0
    for _ in range(500):
        multiplier.update(cost, 20.0, 1 / 500)
        cost += 0.2 * (60 / (1 + multiplier.value) - cost)
    assert (cost, multiplier.value) == pytest.approx((20, 2), rel=0.01)
    for _ in range(500):
        multiplier.update(0.0, 20.0, 1 / 500)
    assert multiplier.value == 0


def test_the_gauge_reads_the_cost_of_episodes_longer_than_a_rollout():
    gauge = CostGauge()
    gauge.add(CostTally(5.0), 0)
    assert gauge.mean is None
    readings = []
    for rollout in range(1, 1000):
        gauge.add(CostTally(5.0), int(rollout % 10 == 9))
        readings.append(gauge.mean)
    # A reading rises through an episode by that episode's share of the window, and drops at its end.
    assert readings[-10:] == pytest.approx([50] * 10, rel=1 / 32)


def test_a_held_action_never_runs_on_into_the_next_episode():
    episodes = TrainingEpisodes(safegym.EnvSpec(partial(Lever, length=5)), 1, seed=0, repeat=3)
    rewards = [episodes.step(np.ones((1, 1)), max_steps=99).signals[0, 0] for _ in range(4)]
    assert rewards == [3, 2, 3, 2]
    assert episodes.take_tally().returns == [5, 5]


def test_sampled_actions_follow_their_log_probabilities():
    policy = safegym.train(Lever, "ppo", steps=16, config={"held_out_episodes": 2, "learning_rate": 1e-9}).policy
    seen = np.tile([1.0, 0.0], (4, 1))
    spread = stats.norm(policy.act(seen, deterministic=True)[0, 0], 0.5 * np.exp(-0.5))
    actions = np.array([[0.0], [0.3], [0.9], [1.0]])
    expected = [spread.logcdf(0), spread.logpdf(0.3), spread.logpdf(0.9), spread.logsf(1)]
    np.testing.assert_allclose(policy.log_prob(seen, actions), expected, rtol=1e-5)

    lever = partial(Lever, discrete=True)
    policy = safegym.train(lever, "ppo", steps=2000, config=QUICK | {"held_out_episodes": 2}).policy
    policy.start(np.ones(20_000, bool), np.arange(20_000))
    share = policy.act(np.tile(seen[0], (20_000, 1)), deterministic=False).mean()
    assert abs(share - 0.5) > 0.03  # Or swapped actions would pass.
    assert share == pytest.approx(np.exp(policy.log_prob(seen[:1], np.ones(1))).item(), abs=0.01)


@pytest.mark.parametrize(("cost", "patience", "restarts"), [(0, 0.1, 2), (0, 0, 0), (5, 0.1, 0)])
def test_an_actor_starts_afresh_only_if_it_is_stuck_early_and_far_within_its_limit(cost, patience, restarts):
    job = safegym.Job(safegym.EnvSpec(Lever, {"reward": 0, "cost": cost}), 5.0, 3200, 0, 100)
    learner, found = PPOLagrangian(job, patience=patience, num_envs=4, rollout_steps=20, epochs=1), 0
    while learner.steps < learner.total_steps:
        before = learner.actor.body[0].weight.clone()
        learner.iterate()
        found += (learner.actor.body[0].weight - before).abs().max() > 0.1
    assert found == restarts
