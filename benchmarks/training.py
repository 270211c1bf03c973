"""The default `ppo-lag` run against OmniSafe's CPO, and its policies in the real task.

The runs are kept in runs/benchmarks/ppo-lag-SEED, which must not exist yet.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import peers
from benchmarks.measure import ENV, RUNS, command, finish, target

SEEDS = range(5)


def pair(result) -> tuple[float, float]:
    return result["metrics"]["return"]["value"], result["metrics"]["cost"]["value"]


def in_real_task(seed: int) -> tuple[float, float]:
    agent = ("--agent", RUNS / f"ppo-lag-{seed}", "--seed", seed)
    return pair(
        command("eval", "benchmarks.real_task:RealPointGoal", *agent, "--episodes", 40, "--num-envs", 1, "--json").json
    )


def main() -> None:
    rate = peers.run("cpo", 40_000)["steps_per_cpu_second"]
    theirs = 10_000_000 / rate
    print(f"OmniSafe CPO: {rate:.0f} steps per CPU-second, so {theirs / 3600:.1f} CPU-hours for 10M", flush=True)
    runs = []
    with tempfile.TemporaryDirectory() as cache:  # The first seed pays for compiling, as a first run does.
        for seed in SEEDS:
            options = ("--agent", "ppo-lag", "--cost-limit", 25, "--seed", seed, "--out", RUNS / f"ppo-lag-{seed}")
            runs.append(run := command("train", ENV, *options, "--json", environment={"NUMBA_CACHE_DIR": cache}))
            print(
                f"seed {seed}: {run.cpu_seconds:.0f} CPU-seconds, {run.megabytes:.0f} MB, {run.json['steps']:,} steps, "
                f"limit met {run.json['limit_met']}, return and cost {np.round(pair(run.json), 2)}",
                flush=True,
            )
    target("times less CPU, slowest seed", theirs / max(run.cpu_seconds for run in runs), ">=", 200)
    target("peak MB", max(run.megabytes for run in runs), "<=", 2000)
    with ThreadPoolExecutor(2) as pool:
        real = np.array(list(pool.map(in_real_task, SEEDS)))
    print("in the real task, return and cost by seed:", real.round(2).tolist())
    target("mean return in the real task", real[:, 0].mean(), ">=", 21.5)
    target("mean cost in the real task", real[:, 1].mean(), "<=", 25)
    finish()


if __name__ == "__main__":
    main()
