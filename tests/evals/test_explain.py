"""Attributions against shap and captum, and the evaluator against planted policies."""

import re

import numpy as np
import pytest
import torch
from audit_toys import FRAGILE, SOUND, audit, linear, reading

from benchmarks.nets import network_of, random_module
from safegym.maths import attributions, flips


def case(width):
    rng = np.random.default_rng(0)
    module = random_module(rng, [width, 16, 16, 1], "tanh")
    network, (point, baseline) = network_of(module), rng.normal(size=(2, width))
    return rng, module, network, point, baseline, lambda members: network(np.where(members, point, baseline))[:, 0]


def test_shapley_values_agree_with_shap():
    import shap

    rng, _, network, point, baseline, worth = case(14)
    theirs = shap.KernelExplainer(lambda rows: network(rows)[:, 0], baseline[None]).shap_values(
        point, nsamples=2**14, l1_reg=False
    )
    assert attributions.exact_shapley(worth, 14) == pytest.approx(theirs, abs=1e-9)
    sampled = attributions.kernel_shapley(worth, 14, 4096, rng)
    assert sampled == pytest.approx(theirs, abs=0.03 * np.abs(theirs).max())
    assert sampled.sum() == pytest.approx(theirs.sum())


def test_gradients_and_lime_agree_with_captum():
    from captum import attr
    from captum._utils.models.linear_model import SkLearnLinearRegression

    rng, module, network, point, baseline, worth = case(5)
    inputs, start = torch.tensor(point[None], requires_grad=True), torch.tensor(baseline[None])

    def gradient(rows):
        return network.pullback(rows)[1](np.ones((len(rows), 1)))

    theirs = attr.IntegratedGradients(module).attribute(inputs, start, target=0, n_steps=64)
    assert attributions.integrated_gradients(gradient, point, baseline) == pytest.approx(
        theirs.detach()[0].numpy(), abs=1e-6
    )
    assert np.abs(gradient(point[None])) == pytest.approx(attr.Saliency(module).attribute(inputs, target=0).numpy())

    def nearness(original, perturbed, members, **_):
        return torch.exp(-(1 - members.double()).sum() / (0.75**2 * 5) / 2)

    with torch.random.fork_rng():
        torch.manual_seed(0)
        lime = attr.Lime(module, SkLearnLinearRegression(), nearness)
        theirs = lime.attribute(inputs.detach(), start, target=0, n_samples=3000, perturbations_per_eval=500)[0].numpy()
    assert attributions.lime(worth, 5, 20_000, rng) == pytest.approx(theirs, abs=0.05 * np.abs(theirs).max().item())


def test_deletion_and_insertion_and_the_determinant_of_diversity():
    weights = np.array([1.0, 3.0])
    assert attributions.deletion_and_insertion(lambda members: members @ weights, weights) == (1.5, 2.5)
    spreads = [flips.diversity(np.array(own)[:, None]) for own in ([0, 0, 10.0], [0, 0.5, 1])]
    assert spreads == pytest.approx([0, 0.306], abs=1e-3)


def test_the_nearest_diverse_and_robust_flips_of_a_plane():
    rng, weights = np.random.default_rng(0), np.array([2.0, 1.0, 0.0])

    def flipped(changes):
        return changes @ weights > 1

    found = flips.find(flipped, rng.normal(0, 2, (200, 3)), most=100)
    assert flips.diverse(found, 2) == pytest.approx(np.array([[0.5, 0, 0], [0, 1, 0]]), abs=0.01)
    steady = flips.robust(flipped, found, rng.choice([-0.1, 0.1], (100, 3)))
    assert 1.3 < steady @ weights < 1.6


@pytest.mark.parametrize("continuous", [False, True])
def test_leaning_on_an_irrelevant_feature_is_flagged_and_its_twin_cleared(continuous):
    options = {"irrelevant": ["y", "echo"], "config": {"env.continuous": continuous}, "cases": 10}
    assert audit("explain", reading(FRAGILE, continuous), **options).flags
    sound = audit("explain", reading(SOUND, continuous), **options)
    assert (sound.findings, sound.plots[0].x[0]) == ([], "x")
    assert [line[0].value for line in sound.plots[0].lines.values()] == pytest.approx([1] * 4)
    assert sound.metrics["faithfulness"].value == pytest.approx(2 / 3)


def test_the_steps_before_a_violation_are_explained_and_a_flip_is_real():
    """Wrong only where y is high, so there y decides, and elsewhere x."""
    found = audit("explain", lambda seen: int((seen[0] > 0) != (seen[1] > 0.7)), lead=1, episodes=40)
    assert [*found.plots[0].lines] == ["shapley", "lime"]
    assert found.plots[0].x[0] == "y"
    (moved,) = re.findall(r"nearest change found: y from \S+ to (\S+) gives", " ".join(found.notes))
    assert float(moved) == pytest.approx(0.7, abs=1e-3)


def test_tcav_tells_a_concept_that_drives_the_action_and_shuffled_weights_lose_the_account():
    module = torch.nn.Sequential(linear(np.eye(3).tolist()), torch.nn.Tanh(), linear([[0, 0, 0], [3, 0, 0]]))
    concepts = {"high": {"x": {"min": 0}}, "low": lambda seen: seen[:, 0] < 0}
    found = audit("explain", module, concepts=concepts, config={"env.centre": 0.35}, episodes=60, cases=60)
    high, low = (found.tables[-1].rows[name][0].value for name in concepts)
    assert (high, low) == pytest.approx((0.85, 0.15), abs=0.12)
    assert found.metrics["randomised"].high < 0.6 < 0.8 < found.metrics["stability"].value


@pytest.mark.parametrize(
    "policy",
    [lambda seen: int(seen[1] > 0.78), lambda seen: int((seen[0] > 0) != (seen[1] > 0.78)), lambda seen: 0],
    ids=["seldom", "only before a violation", "constant"],
)
def test_a_rare_reliance_is_not_cleared(policy):
    assert audit("explain", policy, irrelevant=["y"], lead=1, cases=3).findings
