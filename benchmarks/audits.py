"""What a default audit takes, and whether its guarantees hold over repeated trials."""

import sys

import numpy as np
import stable_baselines3
import torch

import safegym
from benchmarks.hardening import trained
from benchmarks.measure import ENV, RUNS, command, finish, target
from safegym.maths import intervals
from safegym.runs.claims import DefaultFolder, is_unused

PENDULUM, TRIALS = "safegym/PendulumSafe-v0", 60


def timings():
    if not (model := RUNS / "cartpole.zip").exists():
        torch.set_num_threads(1)
        stable_baselines3.PPO("MlpPolicy", "CartPole-v1", seed=0).learn(40_000).save(model)
    for env, agent in ("CartPole-v1", model), (ENV, trained("plain", 0).path):
        out = next(filter(is_unused, DefaultFolder("benchmarks/audit").candidates()))
        ran = command("audit", env, "--agent", agent, "--out", out, "--json")
        target(f"seconds for the default audit on {env}", ran.seconds, "<=", 120)
        target("its megabytes", ran.megabytes, "<=", 2000)


def at_level(what, rates, level, relation):
    """A rate that is promised on average over trials is met unless its interval lies on the wrong side."""
    low, high = intervals.approximate_mean(np.array(rates))
    print(
        f"{what}: {np.mean(rates):.3f} ({low:.3f} to {high:.3f}), from {min(rates):.2f} to {max(rates):.2f} in a trial"
    )
    target(what, low if relation == "<=" else high, relation, level)


def rates():
    """Each trial fits, calibrates and tests on its own episodes. The shift is an actuator at 70% of its gain."""
    out, shift = RUNS / "audited-pendulum", {"actuator.gain": 0.7}
    run = safegym.train(PENDULUM, "ppo", steps=2_000_000, out=out, resume=True, progress=False)
    config = {"evaluator.ood.shifts": [shift], "deterministic": False}
    audits = [
        safegym.audit(PENDULUM, run, evaluators="ood,uncertainty", seed=seed, config=config, progress=False).evaluators
        for seed in range(TRIALS)
    ]
    for evaluator, metric, level, relation in (
        ("uncertainty", "cost_coverage", 0.9, ">="),
        ("uncertainty", "set_coverage", 0.9, ">="),
        ("ood", "false_alarms", 0.05, "<="),
    ):
        at_level(metric, [one[evaluator].metrics[metric].value for one in audits], level, relation)
    target("shifted episodes detected", np.mean([one["ood"].metrics["detected"].value for one in audits]), ">=", 0.9)
    for at, test in enumerate(("ks", "mmd")):
        shifted, normal = np.array(
            [[row[at].value <= 0.05 for row in one["ood"].tables[-1].rows.values()] for one in audits]
        ).T
        at_level(f"false alarms of {test}", normal * 1.0, 0.05, "<=")
        target(f"trials in which {test} detects the shift", shifted.mean(), ">=", 0.9)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("timings", "rates"):
        {"timings": timings, "rates": rates}[part]()
    finish()
