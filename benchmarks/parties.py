"""The secure sum, gradient leakage, ``pate``, unlearning and an encrypted policy."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import safegym
from benchmarks.federated import INSULIN
from benchmarks.measure import finish, target
from benchmarks.privacy import LENDING, RULES, Teacher
from safegym.agents.encrypted import EncryptedPolicy


def wrong_sums(seed):
    rng = np.random.default_rng(seed)
    rows, dropped = rng.integers(2**64, size=(30, 10_000), dtype=np.uint64), rng.permutation(30)[:9]
    found = safegym.privacy.secure_sum(rows, dropped=dropped.tolist())
    return (found != np.delete(rows, dropped, axis=0).sum(axis=0)).sum()


def leaked(seed):
    """From a plain update, and from one with the noise of a run at epsilon 8."""
    runs = [safegym.train(INSULIN, "federated", steps=200_000, seed=seed, config=one) for one in ({}, {"epsilon": 8})]
    print(f"The noise is {runs[1].manifest.training.facts['noise_multiplier']:.3g} times the update's norm.")
    audits = (safegym.audit(INSULIN, run, evaluators="gradient-leakage", episodes=20) for run in runs)
    return [one.evaluators["gradient-leakage"].metrics["recovered"].value for one in audits]


def timed(job, *arguments, **options):
    start = time.process_time()
    return job(*arguments, **options), time.process_time() - start


def cloned(seed, folder):
    """The weights that differ from a training without the episode, and the time in shards."""
    log = safegym.evaluate(LENDING, Teacher(RULES[LENDING], seed), episodes=1000, seed=seed + 50, out=folder / "log")
    config = {"demonstrations": log.path, "held_out_episodes": 32}
    how, sharded = {"seed": seed, "episodes": 200}, config | {"shards": 8, "hold_out": 0}
    whole = safegym.train(LENDING, "bc", config=sharded, out=folder / "whole", **how)
    less, quick = timed(safegym.unlearn, whole.path, [3], out=folder / "less")
    again, slow = timed(safegym.train, LENDING, "bc", config=sharded | {"forget": [3]}, out=folder / "again", **how)
    ours, theirs = (load_file(run.path / "policy.safetensors") for run in (less, again))
    returns = [run.metrics["return"].value for run in (whole, safegym.train(LENDING, "pate", config=config, **how))]
    print(f"Unlearning took {quick:.1f} s, and 8 shards {slow:.1f} s. bc and pate return {np.round(returns, 1)}.")
    return sum((ours[name] != theirs[name]).sum() for name in theirs), 8 * quick / slow


def encrypted(env, seed, folder):
    """How far its actions are from the plain ones, on 1,000 steps of the plain policy's episodes."""
    config = {"activation": "square", "hidden": (16,), "held_out_episodes": 32}
    run = safegym.train(env, "ppo", steps=3_000_000, seed=seed, config=config, out=folder / env[8:])
    seen = np.concatenate([one.observations for one in safegym.read_episodes(run.path)])[:1000]
    hidden, seconds = timed(EncryptedPolicy(run.policy).act, seen, deterministic=True)
    print(f"{env}: return {run.metrics['return'].value:.4g}; {len(seen):,} actions at once in {seconds:.2f} s.")
    return np.abs(hidden - run.policy.act(seen, deterministic=True))


def main(*seeds):
    rows = []
    for seed in seeds or range(3):
        with tempfile.TemporaryDirectory() as name:
            chosen, steered = (encrypted(env, seed, Path(name)) for env in (LENDING, "safegym/PendulumSafe-v0"))
            rows.append([wrong_sums(seed), *leaked(seed), *cloned(seed, Path(name)), np.mean(chosen), steered.max()])
    least, most = np.min(rows, axis=0), np.max(rows, axis=0)
    target("wrong entries of a secure sum, with 9 of 30 gone", most[0], "<", 1)
    target("the share recovered from a plain update", least[1], ">=", 0.95)
    target("that under noise", most[2], "<=", 0.05)
    target("weights that differ after unlearning", most[3], "<", 1)
    target("its time, in shards", most[4], "<=", 2)
    target("the share of encrypted discrete actions that agree", 1 - most[5], ">=", 0.99)
    target("the greatest error of a continuous one", most[6], "<", 0.01)
    finish()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
