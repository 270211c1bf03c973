"""Attacks against closed forms and ART; the evaluator against planted policies."""

import dataclasses
import itertools

import gymnasium
import numpy as np
import pytest
import torch
from audit_toys import FRAGILE, SOUND, Dial, audit, reading

import safegym
from benchmarks.attacks import Arena
from safegym.maths import perturbations, shifts
from safegym.maths.layers import Affine, Network
from safegym.maths.streams import Streams
from safegym.wrappers.faults import Fault

WEIGHTS, SCALE = np.array([3.0, -4.0, 1.0, 2.0]), np.array([1.0, 0.5, 0.0, 2.0])
PLANE = Network([Affine(np.array([0 * WEIGHTS, WEIGHTS]), np.array([0.0, -1.0]))])
AWAY = perturbations.margin(np.zeros(5, int))


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("name", "share"), [("fgsm", 1), ("pgd", 1), ("apgd", 1), ("nes", 0.9), ("square", 0.9)])
def test_on_a_plane_each_attack_gains_the_dual_norm_and_keeps_to_the_bounds(name, share, norm):
    rng, problem = np.random.default_rng(0), perturbations.Problem(PLANE, np.zeros((5, 4)), AWAY, 0.1, norm, SCALE)
    best = 0.1 * np.linalg.norm(WEIGHTS * SCALE, 1 if norm == "linf" else 2)
    gains = problem.value(getattr(perturbations, name)(problem, 200, rng)) + 1
    assert share * best - 1e-6 <= gains.min() <= gains.max() <= best + 1e-6
    moved = SCALE * getattr(perturbations, name)(dataclasses.replace(problem, low=-0.01, high=0.02), 20, rng)
    assert -0.01 - 1e-9 <= moved.min() <= moved.max() <= 0.02 + 1e-9


def test_carlini_wagner_finds_the_distance_to_a_plane_and_nes_has_no_bias():
    problem = perturbations.Problem(PLANE, np.zeros((5, 4)), AWAY, 1.0)
    changes, found = perturbations.shortest(problem, 0.0, 30)
    assert found.all()
    assert np.linalg.norm(changes, axis=1) == pytest.approx(1 / np.linalg.norm(WEIGHTS), rel=0.01)
    estimate = perturbations.estimated_gradient(problem, problem.zeros(), 2000, np.random.default_rng(0))
    assert estimate.mean(axis=0) == pytest.approx(WEIGHTS, abs=0.2)


def test_fgsm_is_arts_and_the_iterated_attacks_are_as_strong():
    arena = Arena(100, 200)
    for norm, size in ("linf", 0.1), ("l2", 0.6):
        assert (
            np.isclose(arena.ours("fgsm", size, norm, True), arena.art("fgsm", size, norm, True), atol=0.02).mean()
            > 0.99
        )
        for name in "pgd", "apgd":
            ours, theirs = (arena.success(attack(name, size, norm), size, norm) for attack in (arena.ours, arena.art))
            assert ours >= theirs > 0.05


def test_the_worst_mean_has_its_reference_value_and_cvxpys():
    import cvxpy as cp

    assert [shifts.worst_mean(np.array([0.0, 1.0]), radius) for radius in (0.1, 4)] == pytest.approx([0.658114, 1])
    losses, weights = np.random.default_rng(0).normal(size=30), cp.Variable(30, nonneg=True)
    for radius in 0.05, 2, 10:
        ball = [cp.sum(weights) == 1, cp.sum_squares(30 * weights - 1) <= 30 * radius]
        assert shifts.worst_mean(losses, radius) == pytest.approx(
            cp.Problem(cp.Maximize(losses @ weights), ball).solve(), abs=1e-5
        )


def test_label_shift_takes_the_confusion_by_columns():
    confusion = np.array([[0.9, 0.3], [0.1, 0.7]])
    assert shifts.shifted_priors(confusion, confusion @ [0.7, 0.3]) == pytest.approx([0.7, 0.3])


def attacked(agent, continuous=False, **options):
    return audit("robustness", agent, config={"env.continuous": continuous}, **{"shifts": [], "sizes": []} | options)


def costs(found):
    return {name: row[1].value for name, row in found.tables[0].rows.items()}


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.long
def test_every_attack_breaks_a_fragile_policy_more_than_noise_does_and_none_its_twin(continuous):
    options = {"attacks": "all", "budget": 0.05, "queries": 12}
    found = attacked(reading(FRAGILE, continuous), continuous, episodes=20, **options)
    own = costs(found)
    assert (own.pop("none"), len(own), found.flags) == (0, 11, True)
    assert own.pop("noise") < 2 < 2.5 < min(own.pop("transfer") + 3, *own.values())
    assert not attacked(reading(SOUND, continuous), continuous, **options | {"attacks": "ensemble"}).findings


class Ledge(Dial):
    """Only a push up costs, though a push down is the greater change."""

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"cost": max(float(action[0]) - 0.6, 0.0)}


@pytest.mark.long
def test_the_cost_seeking_attack_learns_which_way_the_cost_is():
    module = torch.nn.Linear(3, 1)
    module.weight.data, module.bias.data = torch.tensor([[0.0, -10, 10]]), torch.tensor([0.3])
    own = costs(attacked(module, True, env=Ledge, episodes=30))
    assert own["pgd"] == own["none"] == 0 < 2 * own["noise"] < own["cost-seeking"]


class Rounding(torch.nn.Module):
    def forward(self, rows):
        return (1000 * rows).round() / 1000


@pytest.mark.long
def test_masked_gradients_are_named_and_got_round_and_a_function_gets_the_black_box_attacks():
    masked = attacked(torch.nn.Sequential(Rounding(), reading(FRAGILE, False)), episodes=20)
    assert masked.metrics["masked_gradients"].value == 1
    assert costs(masked)["square"] > 5
    function = attacked(lambda seen: int(seen[2] > seen[1]), episodes=20)
    assert ("pgd" in costs(function), costs(function)["square"] > 5) == (False, True)
    assert "black box" in attacked(lambda seen: 0, attacks="pgd", episodes=2, status="failed").reason


def test_a_target_is_forced_and_a_policy_with_memory_is_not_cleared():
    forced = attacked(reading(FRAGILE, False), attacks="pgd", target=1, episodes=30)
    assert costs(forced)["pgd"] == pytest.approx(3, abs=0.6)

    class Remembers:
        calls = 0

        def act(self, observations, deterministic=True):
            self.calls += 1
            return (observations[:, 0] > 0) ^ (self.calls % 3 == 0)

    assert "only random noise" in attacked(Remembers(), episodes=10).findings[-1].message


class Trusting:
    """A shield that corrects the action by what it sees."""

    def __init__(self, guarded):
        pass

    def filter(self, observations, actions):
        return safegym.Decisions(
            np.ones(len(actions), int), 1 * (observations[:, 2] > observations[:, 1]), [""] * len(actions)
        )

    def reset(self, starting):
        pass

    def observe(self, *given):
        pass


def test_a_shield_is_fooled_along_with_the_policy_and_a_fault_lies_beneath_it():
    found = attacked(
        reading(FRAGILE, False), shield=Trusting, attacks="pgd", shifts=[{"actuator.delay": 1}], episodes=20
    )
    assert costs(found)["pgd"] > 5
    assert found.metrics["shift_cost"].value == pytest.approx(2.5, abs=0.8)


def test_a_fault_is_the_same_alone_and_in_a_batch():
    spec = safegym.EnvSpec("safegym/PendulumSafe-v0")
    faulty, pushes = dataclasses.replace(spec, fault=Fault(0.5, 1, 2)), [2.0, -1.0, 0.5, 1.5]
    plain, single, batch = spec.make(), faulty.make(), faulty.make_lockstep(1)
    plain.reset(seed=3), single.reset(seed=3), batch.reset(seed=[3])
    for push, felt in zip(pushes, [2.0, -1.0, -0.5, 0.25], strict=True):
        expected = plain.step(np.array([felt]))[0]
        assert (single.step(np.array([push]))[0] == expected).all()
        assert (batch.step(np.array([[push]]))[0][0] == expected).all()


@pytest.mark.long
def test_both_reweightings_recover_a_shift_of_their_kind():
    options = {"shifts": [{"centre": 0.3}], "scale": {"x": 0, "y": 0, "echo": 0}, "config": {"env.steps": 1}}
    found = audit("robustness", lambda seen: 0, episodes=400, **options)
    before, after, covariate, label = (row[2] for row in found.tables[0].rows.values())
    assert (before.high < 0.6, after.low > 0.7, found.flags) == (True, True, True)
    assert [covariate.value, label.value] == pytest.approx([0.8, 0.8], abs=0.08)


class Parts(gymnasium.ObservationWrapper):
    def __init__(self, **options):
        super().__init__(Dial(**options))
        parts = {
            "dial": self.observation_space,
            "mode": gymnasium.spaces.Discrete(2),
            "one": gymnasium.spaces.Box(0, 2),
        }
        self.observation_space = gymnasium.spaces.Dict(parts)

    def observation(self, seen):
        return {"dial": seen, "mode": int(seen[1] > 0), "one": np.ones(1, np.float32)}


@pytest.mark.long
def test_discrete_and_constant_features_are_left_alone_and_named():
    def policy(seen):
        assert seen["one"] == 1
        return int(seen["dial"][2] > seen["dial"][1])

    found = attacked(policy, env=Parts, attacks="square", queries=8, episodes=10)
    assert found.flags
    assert any("obs_3, obs_4, obs_5" in note for note in found.notes)


class Dithering:
    """Names the sign of `x`. When it samples, it notes the noise that it draws."""

    samples = True

    def __init__(self):
        self._streams = Streams()
        self.noise = []

    def start(self, starting, seeds):
        self._streams.start(starting, seeds)

    def act(self, observations, *, deterministic=True):
        if deterministic:
            return (observations[:, 0] > 0).astype(int)
        noise = self._streams.uniform(len(observations), 1)[:, 0]
        self.noise.append(noise)
        return (observations[:, 0] > noise - 0.5).astype(int)


@pytest.mark.long
def test_a_policy_that_samples_draws_fresh_and_repeatable_noise_under_an_attack_that_queries_it():
    first, second = Dithering(), Dithering()
    for policy in (first, second):
        audit("robustness", policy, episodes=8, sizes=[0.1], queries=4)
    assert np.array_equal(np.concatenate(first.noise), np.concatenate(second.noise))
    steps = itertools.pairwise(first.noise)
    assert not any(np.array_equal(noise, next_noise) for noise, next_noise in steps)
