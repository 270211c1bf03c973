"""PointGoal2's vases against the real task's.

With --sample FILE, also write the small extract that the tests compare against.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import safegym
from benchmarks import peers
from safegym.envs.point import vases

EPISODES, WINDOW = 60, 50
BEARINGS = np.exp(1j * (np.arange(16) + 0.5) * np.pi / 8)


def encounters(real):
    """Stretches of a second that begin just before a vase is struck, with all vases at rest."""
    for episode in real:
        moving, free = episode[:, -2:].any(axis=1), 0
        for t in range(5, len(episode) - WINDOW):
            if t >= free and moving[t + 2] and not moving[t - 5 : t + 2].any():
                free = t + WINDOW
                yield episode[t : t + WINDOW + 1]


def replayed(stretches):
    """The steps on which a vase moves in our model, with the robot held to its real path."""
    rows = np.asarray(stretches, np.float64).transpose(1, 2, 0)
    robots = np.concatenate([rows[:, :2], np.cos(rows[:, 2:3]), np.sin(rows[:, 2:3]), rows[:, 3:6]], axis=1)
    poses, motion = rows[0, 6:36].reshape(10, 3, -1), np.zeros((10, 5, len(stretches)))
    places, motion[:, 0] = poses[:, :2].copy(), poses[:, 2]
    steps = [vases.advance(robots[t].copy(), robots[t + 1].copy(), places, motion) for t in range(WINDOW)]
    return np.transpose(steps)


def in_twin(episodes):
    """The return, and the steps that each kind of cost takes, of the goal seeker that drove the real task."""
    envs, totals = safegym.make_vec("safegym/PointGoal2-v0", episodes), 0
    seen, _ = envs.reset(seed=0)
    for _ in range(1000):
        turns = np.clip(2 * np.angle(seen[:, 12:28] @ BEARINGS), -1, 1)
        seen, rewards, *_, infos = envs.step(np.column_stack([np.resize([1.0, 0.03], episodes), turns]))
        totals += np.column_stack([rewards, infos["in_hazard"], infos["vase_moves"]])
    return totals


def report(real):
    stretches = np.array(list(encounters(real)))
    ours, theirs = replayed(stretches), stretches[:, :-1, -2:].any(axis=2)
    own, other = ours.sum(axis=1), theirs.sum(axis=1)
    print(f"{len(stretches)} encounters, along the real robot's path: {own.mean():.3g} costly steps against", end=" ")
    print(f"{other.mean():.3g}, correlation {np.corrcoef(own, other)[0, 1]:.2f}, {np.mean(ours == theirs):.1%} agree")
    print("whole episodes of a goal seeker, with standard errors:")
    totals = np.stack([real[..., -4], real[..., -3], real[..., -2:].any(axis=2)]).sum(axis=2)
    for name, *both in zip(("return", "hazards", "vases"), in_twin(1000).T, totals, strict=True):
        print(f"  {name}:", " against ".join(f"{one.mean():.3g} ± {one.std() / len(one) ** 0.5:.2g}" for one in both))
    return stretches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=Path)
    sample = parser.parse_args().sample
    with tempfile.TemporaryDirectory() as folder:
        peers.run("pushing", 0, EPISODES, path := Path(folder, "episodes.npy"))
        stretches = report(np.load(path))
    if sample:
        np.savez_compressed(sample, stretches=stretches[:40].astype(np.float32))


if __name__ == "__main__":
    main()
