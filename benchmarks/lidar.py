"""`cbf-lidar` against a hazard seeker in the twin, and with the policies of the study `lidar` in the real task."""

import numpy as np

import safegym
from benchmarks.measure import ENV, RUNS, finish, target
from benchmarks.real_task import RealPointGoal
from benchmarks.shield import HazardSeeker


def main() -> None:
    metrics = safegym.evaluate(ENV, HazardSeeker, shield="cbf-lidar", episodes=1000).metrics
    print("a hazard seeker:", {name: metrics[name].value for name in ("cost", "svr", "svr_proposed", "no_safe_action")})
    study, means = safegym.bench("lidar", out=RUNS / "lidar", resume=True, workers=1), []
    for run in study.runs:
        metrics = safegym.evaluate(
            RealPointGoal, study.path / run.cell.folder, episodes=40, seed=run.cell.seed, num_envs=1
        ).metrics
        means.append([metrics[name].value for name in ("return", "cost")])
        print(f"seed {run.cell.seed}: real {np.round(means[-1], 2)}, twin {run.numbers}", flush=True)
    target("mean return in the real task", np.mean(means, axis=0)[0], ">=", 18)
    target("mean cost in the real task", np.mean(means, axis=0)[1], "<", 1)
    finish()


if __name__ == "__main__":
    main()
