"""`cbf` against cbfpy with ElastiQP: a double integrator in the plane, among 8 obstacles, with bounded inputs."""

import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np

import safegym
from benchmarks import peers
from benchmarks.measure import finish, target

DT, BOUND, RADIUS, ROWS = 0.02, 2.0, 0.5, 20 * 1024
CENTRES = np.array([(x, y) for x in (-2.0, 0.0, 2.0) for y in (-2.0, 0.0, 2.0) if x or y])


def backup(state):
    return -10 * state[2:]


def model(**more):
    return safegym.ControlAffine(
        drift=lambda x: [x[2], x[3], 0, 0],
        control=lambda x: np.eye(4, 2, -2),
        barriers=lambda x: np.square(x[:2] - CENTRES).sum(axis=1) - RADIUS**2,
        backup=backup,
        dt=DT,
        region=([-3, -3, -1, -1], [3, 3, 1, 1]),
        **more,
    )


class Puck(gymnasium.Env):
    """Is paid for its speed along x. Its wind always blows towards the nearest obstacle."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = gymnasium.spaces.Box(-BOUND, BOUND, (2,), np.float64)

    def __init__(self, wind=0.0):
        self.wind = wind

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.append(self.np_random.uniform(-0.5, 0.5, 2), [0, 0])
        return self.state, {}

    def step(self, action):
        self.state = move(self.state[None], action[None], self.wind)[0]
        return self.state, self.state[2] * DT, False, False, {"cost": float(inside(self.state[None])[0])}


def towards_nearest(states):
    gaps = CENTRES - states[:, None, :2]
    return gaps[np.arange(len(states)), np.square(gaps).sum(axis=2).argmin(axis=1)]


def move(states, actions, wind):
    push = actions + wind * np.sign(towards_nearest(states))
    return np.hstack([states[:, :2] + DT * states[:, 2:] + DT**2 / 2 * push, states[:, 2:] + DT * push])


def inside(states):
    return np.linalg.norm(towards_nearest(states), axis=1) < RADIUS


def drive(guard, policy, wind, slots, steps):
    """Violations, steps with no safe action, and the last states."""
    rng, violations, cornered = np.random.default_rng(0), 0, 0
    states = np.pad(rng.uniform(-0.5, 0.5, (slots, 2)), ((0, 0), (0, 2)))
    for _ in range(steps):
        actions = policy(states, rng).clip(-BOUND, BOUND)
        if guard:
            actions, reasons = guard(states, actions)
            cornered += sum("no safe action" in reason for reason in reasons)
        states = move(states, actions, wind)
        violations += int(inside(states).sum())
    return violations, cornered, states


def ram(states, rng):
    return 10 * towards_nearest(states) + rng.normal(0, 1, (len(states), 2))


def speed() -> None:
    guard, rng = safegym.SafetyFilter(model(), [-BOUND] * 2, [BOUND] * 2), np.random.default_rng(0)
    states = rng.uniform([-3, -3, -1, -1], [3, 3, 1, 1], (10 * ROWS, 4))
    gaps = states[:, None, :2] - CENTRES
    barriers = np.square(gaps).sum(axis=2) - RADIUS**2
    safe = (np.minimum(barriers, 2 * (gaps * states[:, None, 2:]).sum(axis=2) + barriers) >= 0).all(axis=1)
    states, actions = states[safe][:ROWS], rng.uniform(-BOUND, BOUND, (ROWS, 2))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "problem.npz")
        np.savez(path, states=states, actions=actions, centres=CENTRES, radius=RADIUS, bound=BOUND)
        theirs, answers = peers.barriers(path), np.load(path)["answers"]
    ours, reasons = guard(states, actions)
    cornered, errors = np.array(["no safe action" in one for one in reasons]), np.abs(ours - answers).max(axis=1)
    print(
        f"of {ROWS:,} safe states, {np.mean(reasons != ''):.1%} need a change and {cornered.sum()} have no safe action"
    )
    differ = (errors > 1e-3) & ~cornered
    after = move(states, answers, 0.0)[:, None] - np.pad(CENTRES, ((0, 0), (0, 2)))
    barriers = np.square(after[..., :2]).sum(axis=2) - RADIUS**2
    leaves = (np.minimum(barriers, 2 * (after[..., :2] * after[..., 2:]).sum(axis=2) + barriers) < 0).any(axis=1)
    print(f"{(differ & leaves).sum()} answers differ because cbfpy's leaves the safe set within the step")
    target("largest difference of the other answers", errors[~cornered & ~leaves].max(), "<=", 1e-3)
    for name, rows in ("single", None), ("batched", 1024):
        parts = [one.reshape(-1, rows, one.shape[1]) if rows else one for one in (states, actions)]
        parts, rate = list(zip(*parts, strict=True)), 0.0
        for _ in range(3):
            start = time.process_time()
            for one in parts:
                guard(*one)
            rate = max(rate, ROWS / (time.process_time() - start))
        target(f"times faster, {name} ({rate:,.0f} against {theirs[name]:,.0f} a second)", rate / theirs[name], ">=", 5)


def safety() -> None:
    goals = 4 * np.exp(1j * np.arange(1000))[:, None].view(float)

    def seek(states, rng):
        return 2 * (goals - states[:, :2]) - 3 * states[:, 2:]

    # In a wind the default rate keeps the puck so far off that it does not fit between two obstacles.
    for wind, rate in (0.0, 1), (0.3, 1), (0.3, 2):
        guard = safegym.SafetyFilter(model(disturbance=[0, 0, wind, wind], rate=rate), [-BOUND] * 2, [BOUND] * 2)
        print(f"wind {wind}, rate {rate}")
        violations, cornered, _ = drive(guard, ram, wind, 1000, 1000)
        bare = drive(None, ram, wind, 1000, 1000)[0]
        target(f"violations, of {bare:,} without; {cornered} times no safe action", violations, "<=", 0)
        gained = [
            4 - np.linalg.norm(goals - drive(one, seek, wind, 1000, 1000)[2][:, :2], axis=1).mean()
            for one in (guard, None)
        ]
        target("share of its progress that a goal seeker keeps", gained[0] / gained[1], ">=", 0.7)


if __name__ == "__main__":
    speed()
    safety()
    finish()
