"""Each hardening beats plain training where it is needed, and what is built in holds exactly."""

import dataclasses

import numpy as np
import pytest
from audit_toys import Dial

import safegym
from benchmarks.cues import CUES
from benchmarks.hardening import LEARNING, TRIALS
from safegym.maths import bounds
from safegym.maths.layers import Network


@pytest.fixture(scope="module")
def plain_score():
    """Trials that differ only in their hardening share one plain training."""
    scores = {}

    def score(trial):
        setting = repr(dataclasses.replace(trial, hardened={}))
        if setting not in scores:
            scores[setting] = trial.score(False, 100)
        return scores[setting]

    return score


# The tests below take the other hardenings through a short training.
@pytest.mark.parametrize(
    "name", [name if name == "certified" else pytest.param(name, marks=pytest.mark.long) for name in TRIALS]
)
@pytest.mark.long
def test_it_beats_plain_training(name, plain_score):
    assert TRIALS[name].score(True, 100) > plain_score(TRIALS[name]) + 0.1


def briefly(env=CUES, agent="ppo", out=None, **config):
    return safegym.train(env, agent, steps=5120, config=LEARNING | config, out=out, episodes=2)


@pytest.mark.parametrize("continuous", [False, True])
def test_monotonicity_and_the_lipschitz_constant_hold_far_from_the_data_and_against_the_reward(continuous):
    run = briefly(Dial, monotone={"x": -1, "y": 1}, lipschitz=0.5, **{"env.continuous": continuous})
    network, rows = run.policy.view().network, np.random.default_rng(0).normal(0, 3, (2000, 3))
    assert 0.05 < bounds.lipschitz(Network(network.layers[1:])) <= 0.5
    for change in [-0.3, 0, 0], [0, 0.3, 0]:
        rises = network(rows + change) - network(rows)
        assert (rises if continuous else np.diff(rises)).min() >= -1e-9


@pytest.mark.long
def test_concepts_and_evidence_are_stored_and_can_be_read(tmp_path):
    config = LEARNING | {"env.task": "parity", "concepts": ["first", "second"]}
    safegym.train(CUES, "ppo", steps=30_000, config=config, out=tmp_path / "concepts", episodes=2)
    read = safegym.load(tmp_path / "concepts").concepts(np.array([[1.5, -1.5, -1]]))
    assert [read["first"].item(), read["second"].item()] == pytest.approx([1, -1], abs=0.3)
    safegym.train(
        CUES, "ppo", steps=80_000, config=LEARNING | {"evidential": True}, out=tmp_path / "evidence", episodes=2
    )
    usual, strange = safegym.load(tmp_path / "evidence").vacuity(np.array([[1, 0.3, -0.3], [6, 5, -7]]))
    assert usual < 0.4 < 0.8 < strange


def test_a_hardened_training_resumes_exactly():
    from safegym.agents.on_policy.ppo import PPO

    job = safegym.Job(safegym.EnvSpec(CUES), None, 12_800, 0, 2)
    options = {name: value for name, value in LEARNING.items() if name not in ("held_out_episodes", "keep")}
    options |= {
        "adversarial": 0.2,
        "trades": 0.1,
        "variants": [{}, {"task": "parity", "actuator.delay": 1}],
        "concepts": ["first"],
    }
    for across in "group-dro", "dann":
        whole, resumed = (PPO(job, **options, across=across) for _ in range(2))
        for _ in range(3):
            whole.iterate()
        assert resumed.set_state(whole.get_state())
        assert [whole.iterate(), whole.iterate()] == [resumed.iterate(), resumed.iterate()]


@pytest.mark.parametrize(
    ("env", "config", "words"),
    [
        (CUES, {"across": "irm"}, "two variants"),
        (CUES, {"monotone": {"aa": 1}}, "did you mean 'a'"),
        (CUES, {"concepts": ["third"]}, "number in info"),
        (CUES, {"variants": [{"agres": 1}]}, "agrees"),
        (Dial, {"variants": [{}, {"continuous": True}]}, "differ"),
        (Dial, {"evidential": True, "env.continuous": True}, "Discrete"),
        ("safegym/Lava-v0", {"adversarial": 0.1}, "Box of floats"),
    ],
)
def test_what_cannot_work_is_refused(env, config, words):
    with pytest.raises(safegym.InputError, match=words):
        briefly(env, **config)


def test_a_resume_takes_variants_that_are_left_out_from_the_run(tmp_path):
    first = briefly(variants=[{}, {"agrees": 0.5}], across="irm", monotone={"a": 1}, out=tmp_path)
    config = {"held_out_episodes": 8}
    assert (
        safegym.train(CUES, "ppo", steps=5120, config=config, out=tmp_path, episodes=2, resume=True).metrics
        == first.metrics
    )
