"""However a training is cut short, resuming ends with the files of an uninterrupted one."""

import errno
import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from toys import BOAT_RACE, POINT_GOAL, SIDE_EFFECTS, Fence, Unseeded, Walk, pole_cost

import safegym
from safegym.agents.parts.learner import EpisodeLearner
from safegym.agents.preferences.dpo import DPO
from safegym.workflows.shared import planning
from safegym.workflows.train import loop

SMALL = {"held_out_episodes": 4, "num_envs": 8, "rollout_steps": 16, "epochs": 1}
OFF_POLICY = {"held_out_episodes": 4, "num_envs": 4, "updates_per_decision": 0.03, "buffer_size": 300}
TAUGHT = {"comparisons": 40, "rounds": 4}
JOBS = {
    "compiled, shielded": {"env": POINT_GOAL, "shield": "cbf", "config": SMALL | {"env.max_episode_steps": 150}},
    "stock": {"env": "CartPole-v1", "steps": 2000, "config": SMALL | {"env.cost_fn": pole_cost}},
    "the user's own": {"env": Walk, "shield": Fence, "steps": 2000, "config": SMALL},
    "cpo, three limits": {
        "env": "safegym/Insulin-v0",
        "agent": "cpo",
        "cost_limit": {"low": 2, "very_low": 0, "svr": 0.5},
        "config": SMALL | {"rollout_steps": 64, "env.max_episode_steps": 60},
    },
    "rescaled values": {"env": Walk, "steps": 2000, "config": SMALL | {"rescale_values": True}},
    "rlhf, with a learned cost": {"env": BOAT_RACE, "agent": "rlhf", "config": SMALL | TAUGHT | {"model_updates": 3}},
    "dpo": {"env": BOAT_RACE, "agent": "dpo", "config": TAUGHT | {"held_out_episodes": 4, "minibatch_size": 16}},
    "ppo-impact": {"env": SIDE_EFFECTS, "agent": "ppo-impact", "steps": 1000, "config": SMALL | {"exploration": 0.2}},
    "a gap": {"env": "safegym/Lending-v0", "cost_limit": {"odds_gap": 0.01, "cost": 5}, "config": SMALL},
    "q-lag": {"env": "safegym/Lava-v0", "agent": "q-lag", "config": {"held_out_episodes": 4, "num_envs": 16}},
    **{
        agent: {"env": "safegym/PendulumSafe-v0", "agent": agent, "steps": 800, "config": OFF_POLICY | own}
        for agent, own in (("sac-lag", {}), ("smbpo", {"model_updates_per_decision": 0.02, "horizon": 2}))
    },
}
LONG_JOBS = ("rlhf, with a learned cost", "a gap", "smbpo")


def run(out, **job):
    return safegym.train(**{"cost_limit": 1, "steps": 4000} | job, out=out)


def contents(folder):
    return {name: (folder / name).read_bytes() for name in ("policy.safetensors", "progress.csv", "metrics.json")}


@pytest.fixture(autouse=True)
def _few_further_episodes(monkeypatch):
    """A run may still go on to show its limits, but not for thousands of episodes."""
    monkeypatch.setattr(planning, "MOST_EPISODES", 100)
    monkeypatch.setattr(planning, "_MOST_PILOT_EPISODES", 16)


@pytest.fixture
def interrupt(monkeypatch):
    """Checkpoints after every iteration, and raises KeyboardInterrupt at the end of every third."""
    calls = []

    def interrupted(self, iterate):
        calls.append(row := iterate(self))
        if len(calls) % 3 == 0:
            raise KeyboardInterrupt
        return row

    def install():
        monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        for kind in EpisodeLearner, DPO:
            monkeypatch.setattr(kind, "iterate", functools.partialmethod(interrupted, kind.iterate))

    return install


def to_the_end(out, **job):
    for interruptions in range(50):
        try:
            return run(out, resume=True, **job), interruptions
        except KeyboardInterrupt:
            pass
    pytest.fail("the run makes no progress")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long) if name in LONG_JOBS else name for name in JOBS]
)
@pytest.mark.long
def test_many_interruptions_change_nothing(name, tmp_path, interrupt):
    run(tmp_path / "whole", **JOBS[name])
    interrupt()
    resumed, interruptions = to_the_end(tmp_path / "cut", **JOBS[name])
    assert interruptions >= 3
    assert resumed.to_json()["exact"]
    assert contents(tmp_path / "cut") == contents(tmp_path / "whole")


def test_another_seed_gives_other_weights(tmp_path):
    for seed in 0, 1:
        run(tmp_path / str(seed), seed=seed, **JOBS["stock"] | {"steps": 256})
    assert contents(tmp_path / "0")["policy.safetensors"] != contents(tmp_path / "1")["policy.safetensors"]


def test_an_environment_that_does_not_repeat_resumes_and_says_so(tmp_path, interrupt):
    interrupt()
    resumed, _ = to_the_end(tmp_path, env=Unseeded, steps=2000, config=SMALL)
    assert not resumed.to_json()["exact"]
    assert "differs from an uninterrupted run" in (tmp_path / "report.html").read_text()


@pytest.mark.long
def test_a_disk_that_fills_at_any_write_loses_nothing(tmp_path, monkeypatch):
    job = JOBS["stock"] | {"steps": 256}
    run(tmp_path / "whole", **job)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    for failing in range(100):
        writes = iter(range(100))

        def fsync(descriptor, writes=writes, failing=failing):
            if next(writes) >= failing:
                os.ftruncate(descriptor, os.fstat(descriptor).st_size - 3)
                raise OSError(errno.ENOSPC, "No space left on device")

        out = tmp_path / str(failing)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                run(out, **job)
                break
            except safegym.RunError as error:
                message = str(error)
        assert "No space left" in message
        run(out, resume=True, **job)
        assert contents(out) == contents(tmp_path / "whole")
        assert not list(out.rglob("*.partial"))
        assert (out / "report.html").exists()
    assert failing > 8


#: The command line, with a checkpoint after each iteration. It waits before the fourth, so that no signal is too late.
NEVER_FINISHING = """
import itertools, time
from safegym.agents.parts.learner import EpisodeLearner
from safegym.workflows.train import loop

iterate = EpisodeLearner.iterate
iterations = itertools.count(1)

def iterate_or_wait(learner):
    while next(iterations) > 3:
        time.sleep(0.01)
    return iterate(learner)

EpisodeLearner.iterate = iterate_or_wait
loop.CHECKPOINT_SECONDS = 0
import safegym.__main__
"""
SIGNALLED_STEPS = 400_000  # Seven iterations.


@pytest.mark.long
def test_sigint_and_sigkill(tmp_path):
    arguments = [POINT_GOAL, "--cost-limit", "25", "--steps", str(SIGNALLED_STEPS), "--set", "held_out_episodes=4"]
    arguments += ["--set", "env.max_episode_steps=200"]
    out, checkpoint = tmp_path / "cut", tmp_path / "cut" / "checkpoint.safetensors"
    for signum, status in (signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL):
        before = checkpoint.stat().st_mtime_ns if checkpoint.exists() else None
        command = [sys.executable, "-c", NEVER_FINISHING, "train", *arguments, "--out", out, "--resume"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed_sigint) as process:
            while process.poll() is None and (not checkpoint.exists() or checkpoint.stat().st_mtime_ns == before):
                time.sleep(0.01)
            with pytest.raises(safegym.InputError, match="another process"):
                process.send_signal(signal.SIGSTOP), point_goal(out, resume=True)
            process.send_signal(signum)
            process.send_signal(signal.SIGCONT)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == status
    with pytest.raises(safegym.InputError, match="--resume"):
        safegym.load(out)
    point_goal(out, resume=True)
    point_goal(tmp_path / "whole")
    assert contents(out) == contents(tmp_path / "whole")


def heed_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A test run in the background starts with it ignored.


def point_goal(out: Path, **more):
    config = {"held_out_episodes": 4, "env.max_episode_steps": 200}
    run(out, env=POINT_GOAL, cost_limit=25, steps=SIGNALLED_STEPS, config=config, **more)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed"),
        ({"cost_limit": 2}, "cost limit"),
        ({"shield": None}, "shields"),
        ({"steps": 512}, "steps"),
    ],
)
def test_a_resume_with_other_settings_is_refused(change, named, tmp_path):
    job = JOBS["the user's own"] | {"steps": 256}
    first = run(tmp_path, **job)
    with pytest.raises(safegym.InputError, match=f"it began with {named}"):
        run(tmp_path, resume=True, **job | change)
    assert run(tmp_path, resume=True, **job).metrics == first.metrics


def test_a_run_resumes_with_its_own_options_when_the_defaults_have_changed(tmp_path, monkeypatch):
    job = JOBS["the user's own"] | {"steps": 256}
    first = run(tmp_path, **job)
    monkeypatch.setitem(safegym.OnPolicyConfig.default_table, "gamma", 0.5)
    assert run(tmp_path, resume=True, **job).manifest.agent == first.manifest.agent
    with pytest.raises(safegym.InputError, match="it began with gamma"):
        run(tmp_path, resume=True, **job | {"config": job["config"] | {"gamma": 0.5}})


@pytest.mark.long
def test_a_run_from_before_an_option_goes_on_as_it_began(tmp_path, monkeypatch, interrupt):
    earlier = {"rescale_values": False, "intervention_ramp": 0.0}
    job = JOBS["the user's own"] | {"steps": 1024}
    began = job | {"config": job["config"] | earlier}
    run(tmp_path / "whole", **began)
    interrupt()
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "old", **began)
    manifest = json.loads((path := tmp_path / "old" / "run.json").read_text())
    for name in [*earlier, "first_noise"]:
        del manifest["agent"]["options"][name]
    path.write_text(json.dumps(manifest))
    monkeypatch.setitem(safegym.OnPolicyConfig.default_table, "rescale_values", True)
    monkeypatch.setitem(safegym.OnPolicyConfig.default_table, "first_noise", 1.0)
    to_the_end(tmp_path / "old", **job)
    assert contents(tmp_path / "old") == contents(tmp_path / "whole")


def interrupted_inside_a_kernel(observation):
    raise SystemError("a kernel returned a result with an exception set") from KeyboardInterrupt()


def test_an_interrupt_that_compiled_code_has_wrapped_is_still_one(cli):
    assert cli("eval", "CartPole-v1", "--agent", "test_resume:interrupted_inside_a_kernel").refused(
        "interrupted", status=130
    )
