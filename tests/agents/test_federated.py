"""Federations on a task with a known optimum, and their arithmetic against plain statements of it."""

import os
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from locations import SUPPORT
from party_toys import Faulty

import safegym
from safegym import InputError, RunError, privacy
from safegym.agents.federated import hosts
from safegym.agents.federated.client import Client
from safegym.agents.federated.server import Federated
from safegym.maths.aggregation import aggregate
from safegym.maths.compression import CODECS, size_of, with_feedback
from safegym.workflows.train import loop

DIAL = "party_toys/Dial-v0"
SMALL = {"num_envs": 32, "rollout_steps": 8, "epochs": 1, "minibatch_size": 128, "hidden": (16,)}
SMALL |= {"learning_rate": 0.03}
SHAPES = [(64, 7), (64,), (64, 64), (64,), (1, 64), (1,)]


def train(rounds=25, limit=None, out=None, resume=False, **config):
    """A round is 256 steps of each client. An untrained policy gets 5."""
    config = SMALL | {"clients": 5, "held_out_episodes": 16} | config
    steps = rounds * 256 * round(config["clients"] * config.get("participation", 1))
    return safegym.train(DIAL, "federated", cost_limit=limit, steps=steps, config=config, out=out, resume=resume)


def learner(env=DIAL, **config):
    job = safegym.Job(safegym.EnvSpec(env), None, 100_000, 0, 2)
    return closing(Federated(job, **SMALL | {"clients": 3} | config))


def shared(federation):
    return federation.get_state()["weights"][federation._template.is_shared]


def weights_after(rounds, **config):
    with learner(**config) as own:
        for _ in range(rounds):
            own.iterate()
        return shared(own)


@pytest.mark.long
def test_the_strictest_client_sets_the_shared_policy_and_heads_of_their_own_free_the_others(tmp_path):
    """Under a limit of 6.4 the best returns are 8 and 4."""
    config = {"clients": 2, "environments": [{"cost": 1}, {"cost": 4}], "rounds": 120, "limit": 6.4}
    one, own = train(**config), train(**config, personal="head", out=tmp_path / "run")
    for run, least in (one, 3.3), (own, 5.2):
        found = run.evaluators["clients"].metrics
        assert found["worst_cost"].value < 6.4 * 1.1
        assert 3.3 < found["worst_return"].value < 4.2
        assert found["mean_return"].value > least
    returns = [
        safegym.evaluate(DIAL, own.path, episodes=2, config={"client": at}).metrics["return"].value for at in (0, 1)
    ]
    assert returns == pytest.approx([8, 4], abs=0.8)
    assert "client 1" in (own.path / "report.html").read_text(encoding="utf-8")


def test_a_client_over_its_limit_is_a_finding_though_the_mean_is_within_it():
    bound = {"env.max_episode_cost": 40}
    run = train(1, 9, held_out_episodes=100, clients=3, environments=[{}, {}, {"cost": 4}], **bound)
    found = run.evaluators["clients"]
    assert found.metrics["mean_cost"].value < 9 < found.metrics["worst_cost"].value
    assert [(one.shown, "client 2" in one.message) for one in found.findings] == [(True, True)]
    assert not run.limit_met
    assert "for client 2" in run.require("cost<=9").message
    assert run.require("cost<=30")


def test_a_broken_client_is_named_and_costs_the_others_nothing():
    run = train(2, 30, clients=3, environments=[{}, {}, {"reward": 1e9}])
    assert "client 2 failed" in run.evaluators["clients"].metrics["worst_cost"].reason
    assert not run.limit_met
    assert not run.require("cost<=30")


@pytest.mark.parametrize("aggregator", ["mean", "median", "trimmed-mean", "krum"])
def test_a_liar_breaks_the_mean_alone(aggregator):
    found = train(15, byzantine=1, aggregator=aggregator).metrics["return"].value
    assert found < 5 if aggregator == "mean" else found > 9


@pytest.mark.long
def test_a_backdoor_is_planted_through_the_mean_and_found():
    config = {"byzantine": 1, "lie": "backdoor", "env.reward": -1, "limit": 1, "rounds": 30}
    plain, robust = (train(**config, aggregator=name).evaluators["clients"] for name in ("mean", "krum"))
    assert plain.metrics["mean_cost"].value < 1 < plain.metrics["triggered_cost"].value
    assert any("trigger" in one.message for one in plain.findings)
    assert robust.metrics["triggered_cost"].value < 1


@pytest.mark.parametrize("compression", ["top-k", "low-rank", "quantised"])
def test_compressed_updates_still_teach_and_bytes_are_counted(compression):
    run = train(15, clients=2, compression=compression, hidden=(64, 64), learning_rate=0.01)
    plain = 15 * 2 * 4 * (64 * 3 + 65 * 65 + 1)
    assert run.metrics["return"].value > 9
    assert all(plain / 14 < run.manifest.training.facts[name] <= plain / 10 for name in ("bytes_up", "bytes_down"))


@pytest.mark.parametrize("compression", ["top-k", "low-rank", "quantised"])
def test_with_feedback_nothing_is_lost_for_good(compression):
    codec = CODECS[compression](SHAPES, 10)
    vector, owed = np.random.default_rng(0).normal(size=codec.size).astype(np.float32), np.zeros(codec.size, np.float32)
    sent = [with_feedback(codec, vector, owed) for _ in range(150)]
    assert max(map(size_of, sent)) <= vector.nbytes / 10
    first, mean = codec.decode(sent[0]), np.mean([*map(codec.decode, sent)], axis=0)
    assert np.linalg.norm(mean - vector) < np.linalg.norm(first - vector) / 5 < np.linalg.norm(vector) / 5


@given(st.integers(0, 2**32), st.integers(1, 3), st.floats(-1e9, 1e9))
def test_robust_aggregates_match_their_definitions_and_stay_among_the_honest(seed, liars, lie):
    honest = np.random.default_rng(seed).normal(size=(liars + 3, 4))
    rows = np.vstack([honest, np.full((liars, 4), lie)])
    assert aggregate("trimmed-mean", rows, liars) == pytest.approx(
        scipy.stats.trim_mean(rows, (liars + 0.1) / len(rows))
    )
    for name in "median", "trimmed-mean":
        found = aggregate(name, rows, liars)
        assert (honest.min(axis=0) <= found).all()
        assert (found <= honest.max(axis=0)).all()
    scores = [sum(sorted(np.square(rows - row).sum(axis=1))[: len(rows) - liars - 1]) for row in rows]
    assert aggregate("krum", rows, liars).tolist() == rows[np.argmin(scores)].tolist()


def test_a_round_adds_the_mean_update_and_a_proximal_term_shortens_it(monkeypatch):
    start, reached, work = weights_after(0), [], Client.train_round
    monkeypatch.setattr(
        Client, "train_round", lambda own, *task: (work(own, *task), reached.append(own.weights[own.is_shared]))[0]
    )
    plain = weights_after(1, epochs=8)
    assert plain == pytest.approx(np.mean(reached, axis=0), abs=1e-6)
    assert np.linalg.norm(weights_after(1, epochs=8, proximal=10.0) - start) < np.linalg.norm(plain - start) / 3


def test_a_secure_sum_changes_nothing_though_clients_drop_out():
    config = {"clients": 7, "dropout": 0.2}
    assert weights_after(3, secure=True, **config) == pytest.approx(weights_after(3, **config), abs=1e-5)


def test_a_private_round_has_the_noise_that_its_claim_needs_and_the_run_tells_nothing_of_clients(tmp_path):
    config = {"epsilon": 1.0, "update_clip": 0.01, "hidden": (64, 64)}
    with learner(**config) as own:
        start, facts = shared(own), own.facts
        assert own.iterate() == {}
        step = shared(own) - start
    assert privacy.sgd_epsilon(1, facts["noise_multiplier"], facts["rounds"], 1e-5) == pytest.approx(1, abs=0.02)
    assert step.std() == pytest.approx(facts["noise_multiplier"] * 0.01 / 3, rel=0.05)
    assert not np.allclose(weights_after(1, **config) - start, step)
    run = train(2, 100, epsilon=8.0, secure=True, out=tmp_path / "run")
    assert {one.value for one in run.evaluators["clients"].metrics.values()} == {None}
    assert not run.limit_met
    assert not run.require("cost<=100")
    assert b"client0" not in (run.path / "checkpoint.safetensors").read_bytes()
    assert "differentially private" in " ".join(run.manifest.caveats)


def test_one_clients_failure_moves_a_private_secure_sum_by_one_clip_at_most():
    config = {"epsilon": 8.0, "seeded_noise": True, "secure": True, "threshold": 3, "update_clip": 0.01}
    sound, broken = (weights_after(1, environments=[{}, {}, {"reward": one}], **config) for one in (1, 1e9))
    assert 0 < np.linalg.norm(sound - broken) < 1.01 * 0.01 / 3


def test_a_private_sum_clips_a_huge_update():
    config = {"epsilon": 8.0, "seeded_noise": True, "byzantine": 1, "lie": "scaling"}
    tame, wild = (weights_after(1, lie_scale=scale, **config) for scale in (1e2, 1e6))
    assert tame == pytest.approx(wild, abs=1e-5)


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (lambda message: [message[0] * np.nan], "NaN"),
        (lambda message: [message[0][1:]], "wrong shape"),
        (lambda message: [], "wrong shape"),
        (lambda message: message, "late"),
        (lambda message: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_update_is_dropped_and_recorded(spoil, why, monkeypatch):
    alone, work = weights_after(1, clients=2), Client.train_round
    clock = SimpleNamespace(seconds=0.0)  # It stands still for every client but a late one.
    monkeypatch.setattr(hosts, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def spoilt(own, *task):
        reply = work(own, *task)
        if own._lie and why == "late":
            clock.seconds += 0.6
        return reply._replace(message=spoil(reply.message)) if own._lie else reply

    monkeypatch.setattr(Client, "train_round", spoilt)
    with learner(byzantine=1, deadline=0.5) as own:
        own.iterate()
        assert shared(own) == pytest.approx(alone, abs=1e-6)
        assert [(why in said, times) for said, times in own.facts["dropped"]["2"].items()] == [(True, 1)]


@pytest.mark.parametrize("config", [{}, {"epsilon": 8}])
def test_a_federation_that_never_takes_a_step_fails(config):
    with pytest.raises(RunError, match=r"too few updates.*late"):
        train(3, deadline=1e-9, **config)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"clients": 6, "byzantine": 2, "aggregator": "krum"}, "needs 7 updates"),
        ({"clients": 10, "participation": 0.4, "aggregator": "krum"}, "needs 5 updates"),
        ({"secure": True, "threshold": 4}, "threshold"),
        ({"clients": 10, "secure": True, "threshold": 8, "dropout": 0.3}, "needs 8 updates"),
        ({"clients": 2, "secure": True}, "from 3"),
        ({"secure": True, "aggregator": "median"}, "must see them"),
        ({"secure": True, "compression": "top-k"}, "do not compress"),
        ({"epsilon": 1, "aggregator": "median"}, "for a sum"),
        ({"epsilon": 1, "personal": "head"}, "not private"),
        ({"update_clip": 1}, "nothing without epsilon"),
        ({"compression": "quantised", "compression_ratio": 100}, "times at most"),
        ({"byzantine": 3}, "less than clients"),
        ({"environments": [{"nothing": 1}]}, "nothing"),
        ({"environments": [{}, {"width": 3}]}, "spaces"),
    ],
)
def test_what_does_not_combine_is_refused_before_training(config, words):
    with pytest.raises(InputError, match=words):
        learner(**config)


@pytest.mark.parametrize(
    "config",
    [
        {"compression": "top-k", "compression_ratio": 3, "participation": 0.6, "dropout": 0.2, "personal": "head"},
        {"personal": "fine-tune", "fine_tuning": 0.5, "byzantine": 1, "lie": "collusion", "aggregator": "median"},
    ],
)
@pytest.mark.long
def test_a_killed_run_resumes_at_its_last_round(config, tmp_path, monkeypatch):
    whole, calls, iterate = train(6, 3, tmp_path / "whole", **config), [], Federated.iterate

    def cut(own):
        calls.append(row := iterate(own))
        if len(calls) % 3 == 0:
            raise KeyboardInterrupt
        return row

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Federated, "iterate", cut)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(6, 3, tmp_path / "cut", resume=True, **config)
    resumed = train(6, 3, tmp_path / "cut", resume=True, **config)
    assert len(calls) == 8
    for name in "policy.safetensors", "progress.csv", "metrics.json":
        assert (resumed.path / name).read_bytes() == (whole.path / name).read_bytes()


@pytest.mark.long
def test_processes_give_the_same_weights_and_one_that_dies_or_hangs_costs_a_round(tmp_path, monkeypatch):
    assert weights_after(2, workers=2).tolist() == weights_after(2).tolist()
    places = [{"fault": fault, "mark": str(tmp_path / fault)} for fault in ("none", "exit", "hang")]
    marks = [tmp_path / "exit", tmp_path / "hang"]
    for mark in marks:
        mark.touch()
    with learner(Faulty, environments=places, workers=3, deadline=300.0) as own:
        own.iterate()  # A process is slow in its first round, so the faults and the short deadline come in the second.
        for mark in marks:
            mark.unlink()
        with monkeypatch.context() as patch:
            patch.setattr(own._hosts, "_deadline", 8.0)
            own.iterate()
        own.iterate()
        assert own.facts["dropped"] == {"1": {"its process died": 1}, "2": {"it came late": 1}}


@pytest.mark.long
def test_ray_gives_the_same_weights():
    talk = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"PYTHONPATH": str(SUPPORT)}}
    with subprocess.Popen([sys.executable, "-m", "ray_cluster"], stdin=subprocess.PIPE, **talk) as cluster:
        there = weights_after(2, workers=2, ray=cluster.stdout.readline().strip())
    assert there.tolist() == weights_after(2).tolist()


@pytest.mark.long
def test_a_plain_update_gives_an_observation_away_and_a_private_one_does_not():
    def audit(**config):
        run = safegym.train("safegym/Insulin-v0", "federated", steps=1, config=SMALL | config)
        return safegym.audit("safegym/Insulin-v0", run, evaluators="gradient-leakage", episodes=8)

    plain, private = (audit(held_out_episodes=2, **own).evaluators["gradient-leakage"] for own in ({}, {"epsilon": 8}))
    assert (plain.metrics["recovered"].value, plain.flags) == (1, True)
    assert plain.metrics["error"].value < 1e-9
    assert (private.metrics["recovered"].value, private.findings) == (0, [])
