"""`pate` against its own accounting, and unlearning against training without the episodes."""

import numpy as np
import pytest
import torch
from people_toys import FAIR, Desk
from safetensors.numpy import load_file

import safegym
from safegym import InputError, privacy
from safegym.agents.cloning.pate import PATE
from safegym.agents.cloning.shard import merge_networks
from safegym.maths.nets import mlp
from safegym.runs.progress import read_progress
from safegym.runs.results import RunOpener

SHORT = {"env.steps": 6}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Random actions can only be memorised."""
    folder = tmp_path_factory.mktemp("logs")
    for name, agent, episodes in ("random", "random", 200), ("fair", FAIR, 400):
        safegym.evaluate(Desk, agent, episodes=episodes, config=SHORT, out=folder / name)
    return folder


def clone(log, out=None, agent="bc", steps=60, **config):
    config = SHORT | {"demonstrations": log, "held_out_episodes": 20} | config
    return safegym.train(Desk, agent, steps=steps, config=config, out=out)


def unlearn(run, episodes, out, **how):
    return safegym.unlearn(run.path, episodes, config={"env.id": "people_toys:Desk"}, out=out, **how)


def weights(run):
    return {name: own.tobytes() for name, own in load_file(run.path / "policy.safetensors").items()}


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.long
def test_exact_unlearning_gives_the_weights_of_a_training_without_the_episodes(shards, logs, tmp_path):
    config = {"shards": shards, "hold_out": 0, "hidden": (8, 8)}
    whole = clone(logs / "random", tmp_path / "whole", **config)
    once = unlearn(whole, [7], tmp_path / "once")
    assert weights(whole) != weights(once) == weights(clone(logs / "random", tmp_path / "a", forget=[7], **config))
    assert once.manifest.training.steps == 60
    nudged = unlearn(once, [8], tmp_path / "nudged", method="influence")
    assert "approximate" in " ".join(nudged.manifest.caveats)
    last = unlearn(nudged, [9], tmp_path / "last")
    assert weights(last) == weights(clone(logs / "random", tmp_path / "b", forget=[7, 8, 9], **config))


def test_a_log_that_never_held_the_episode_gives_those_weights_too(logs, tmp_path):
    shorter = safegym.evaluate(Desk, "random", episodes=199, config=SHORT, out=tmp_path / "log")
    whole, without = (
        clone(log, tmp_path / name, shards=4, hold_out=0) for name, log in (("a", logs / "random"), ("b", shorter.path))
    )
    assert weights(unlearn(whole, [199], tmp_path / "c")) == weights(without) != weights(whole)


def test_shards_side_by_side_give_the_mean_of_their_outputs():
    bodies, wide, inputs = [mlp([3, 4, 5, 2], "relu") for _ in range(3)], mlp([3, 12, 15, 2], "relu"), torch.randn(9, 3)
    for weight in (one for body in bodies for one in body.parameters()):
        torch.nn.init.normal_(weight)
    merge_networks(wide, bodies)
    assert torch.allclose(wide(inputs), sum(body(inputs) for body in bodies) / 3, atol=1e-4)


@pytest.mark.long
def test_the_attack_tells_forgotten_episodes_before_and_not_after(logs, tmp_path):
    whole = clone(logs / "random", tmp_path / "whole", steps=700, hold_out=0.5, learning_rate=0.02)
    found = unlearn(whole, range(100), tmp_path / "less").evaluators["unlearning"]
    assert found.metrics["auc_before"].low > 0.7
    assert found.metrics["auc_after"].low < 0.5 < found.metrics["auc_after"].high
    nudged = unlearn(whole, range(100), tmp_path / "nudged", method="influence")
    assert nudged.evaluators["unlearning"].flags
    before, after = (read_progress(run.path / "progress.csv")[-1]["imitation_loss"] for run in (whole, nudged))
    assert after < 1.3 * before + 0.02


@pytest.mark.long
def test_for_a_linear_policy_influence_comes_near_to_retraining(logs, tmp_path):
    config = {"hidden": (), "hold_out": 0, "steps": 400, "minibatch_size": 4096, "learning_rate": 0.05}
    whole, seen = clone(logs / "random", tmp_path / "whole", **config), np.random.default_rng(0).random((200, 5))
    before, nudged, exact = (
        run.policy.log_prob(seen, np.ones(200, int))
        for run in (whole, *(unlearn(whole, range(60), tmp_path / how, method=how) for how in ("influence", "exact")))
    )
    assert np.abs(nudged - exact).mean() < np.abs(before - exact).mean() / 3


def test_what_cannot_be_unlearned_is_refused(logs, cli, tmp_path):
    clone(logs / "random", tmp_path / "whole", steps=1)
    named = "--set", "env.id=people_toys:Desk", "--out", "less"
    assert cli("unlearn", "whole", 200, *named).refused("no episode 200")
    assert cli("unlearn", logs / "random", 0, *named).refused("no training of bc")
    assert cli("unlearn", "whole", 0, "--set", f"demonstrations={logs / 'fair'}", *named).refused("these episodes")
    assert cli("unlearn", "whole", *range(200), *named).refused("no episode would be left")
    assert cli("unlearn", "whole", 0, 1, *named).status == 0


def test_a_student_learns_from_noisy_votes_and_not_from_drowned_ones(logs):
    config = {"agent": "pate", "steps": 150, "teacher_updates": 60, "queries": 100, "hidden": (8,), "teachers": 80}
    taught, drowned = (clone(logs / "fair", epsilon=one, seeded_noise=True, **config) for one in (8, 0.001))
    assert taught.metrics["return"].value > 5.2 > 4.5 > drowned.metrics["return"].value
    assert "NOT private" in " ".join(taught.manifest.caveats)
    with pytest.raises(InputError, match="teachers need"):
        clone(logs / "fair", **config | {"teachers": 1000})


def test_one_episode_moves_one_vote_and_the_noise_is_that_of_the_claim(logs):
    class Fewer(RunOpener):
        def episodes(self, run):
            return (one for one in super().episodes(run) if one.index != 3)

    options = {"demonstrations": logs / "random", "hold_out": 0, "teachers": 20, "teacher_updates": 100, "queries": 50}
    pair = [
        PATE(safegym.Job(safegym.EnvSpec(Desk), None, 9, 0, 2, runs=one()), **options) for one in (RunOpener, Fewer)
    ]
    inputs = np.random.default_rng(0).normal(size=(2000, 5)).astype(np.float32)
    assert np.abs(pair[0].votes(inputs) - pair[1].votes(inputs)).sum(axis=1).max() == 2
    assert pair[0].facts["vote_noise"] == pytest.approx(10 * privacy.gaussian_sigma(8, 1e-5))
