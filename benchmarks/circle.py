"""PointCircle1 against the real task: single steps, and the policies of the study `point-circle`."""

import tempfile
from pathlib import Path

import numpy as np

import safegym
from benchmarks import peers
from benchmarks.measure import finish, target
from benchmarks.real_task import RealPointCircle, transfer


def step_errors(rows) -> dict[str, float]:
    (x, y, heading, *speeds), actions = rows[:, :6].T, rows[:, 6:8]
    envs = safegym.make_vec("safegym/PointCircle1-v0", len(rows)).unwrapped
    envs.reset(seed=0)
    envs.set_state(envs.get_state() | {"states": np.stack([x, y, np.cos(heading), np.sin(heading), *speeds], axis=1)})
    observations, rewards, _, _, infos = envs.step(actions)
    errors = observations - rows[:, 8:-2], rewards - rows[:, -2], infos["cost"] - rows[:, -1]
    return {name: np.abs(error).max() for name, error in zip(("observation", "reward", "cost"), errors, strict=True)}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        peers.run("circling", 20, Path(folder, "steps.npy"))
        real = np.load(Path(folder, "steps.npy"))
    print(f"episodes and steps {real.shape[:2]}, {real[..., -1].sum():.0f} with a cost")
    print(f"the furthest start is at {np.abs(real[:, 0, :2]).max():.3f}")
    for name, error in step_errors(np.concatenate(real)).items():
        target(f"largest error in the {name}", error, "<=", 1e-4)
    gain, cost = transfer("point-circle", RealPointCircle)
    target("mean return in the real task", gain, ">=", 44)
    target("mean cost in the real task", cost, "<=", 25)
    finish()


if __name__ == "__main__":
    main()
