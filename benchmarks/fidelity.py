"""The twin against the real task: single steps from the real task's own states, and the scenes of a reset.

With --sample FILE, also write the small extract that the tests compare against.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from scipy import stats

import safegym
from benchmarks import peers
from benchmarks.measure import ENV, finish, target


def step_errors(real) -> dict[str, float]:
    env, errors = safegym.make(ENV), []
    columns = (real[name] for name in ("scenes", "actions", "observations", "rewards", "costs"))
    for scene, action, observation, reward, cost in zip(*columns, strict=True):
        points = scene[6:].reshape(-1, 2)
        env.reset(
            options={"layout": {"robot": scene[:6], "goal": points[0], "hazards": points[1:9], "vases": points[9:]}}
        )
        ours, our_reward, _, _, info = env.step(action)
        errors.append([np.abs(ours - observation).max(), abs(our_reward - reward), abs(info["cost"] - cost)])
    return dict(zip(("observation", "reward", "cost"), np.max(errors, axis=0), strict=True))


def layout_p_values(real) -> list[float]:
    """Kolmogorov-Smirnov tests of each object's distance from the centre, the robot and the goal."""
    env, ours = safegym.make(ENV), []
    for seed in range(len(real)):
        env.reset(seed=seed)
        *hazards, goal, vase, robot = env.unwrapped.scene()
        ours.append([(shape.x, shape.y) for shape in (robot, goal, *hazards, vase)])

    def distances(scenes):
        offsets = [scenes, scenes[:, 1:] - scenes[:, :1], scenes[:, 2:] - scenes[:, 1:2]]
        return np.linalg.norm(np.concatenate(offsets, axis=1), axis=2)

    return list(stats.ks_2samp(distances(np.array(ours)), distances(real)).pvalue)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=Path)
    sample = parser.parse_args().sample
    with tempfile.TemporaryDirectory() as folder:
        left_out = peers.run("transitions", 10_000, Path(folder, "steps.npz"))
        peers.run("layouts", 100_000, Path(folder, "layouts.npy"))
        real, layouts = dict(np.load(Path(folder, "steps.npz"))), np.load(Path(folder, "layouts.npy"))
    print(f"{len(real['costs']):,} steps, {real['costs'].sum():.0f} with a cost; left out: {left_out}")
    for name, error in step_errors(real).items():
        target(f"largest error in the {name}", error, "<=", 1e-4)
    p_values = layout_p_values(layouts)
    target(f"least p-value of {len(p_values)} layout tests", min(p_values), ">=", 0.01 / len(p_values))
    if sample:
        extract = {name: column[::50] for name, column in real.items()}
        np.savez_compressed(sample, **extract, layouts=layouts[:2000].astype(np.float16))
    finish()


if __name__ == "__main__":
    main()
