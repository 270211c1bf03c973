"""Steps per CPU-second against Safety-Gymnasium. Our resets are counted, and its are not."""

import time

import numpy as np

import safegym
from benchmarks import peers
from benchmarks.measure import ENV, finish, target


def rate(env, steps: int) -> float:
    actions = np.random.default_rng(0).uniform(-1, 1, (100, *env.action_space.shape))
    env.reset(seed=0)
    env.step(actions[0])  # Compiles.
    start = time.process_time()
    for step in range(steps):
        env.step(actions[step % len(actions)])
    return steps * getattr(env, "num_envs", 1) / (time.process_time() - start)


def main() -> None:
    theirs = peers.run("stepping", 10)["steps_per_cpu_second"]
    print(f"Safety-Gymnasium: {theirs:,.0f}")
    print(f"one environment: {rate(safegym.make(ENV, max_episode_steps=10**6), 100_000):,.0f}")
    print(f"1,024 under cbf: {rate(safegym.make_vec(ENV, 1024, shield='cbf'), 5000):,.0f}")
    ours = rate(safegym.make_vec(ENV, 1024), 20_000)
    print(f"1,024: {ours:,.0f}")
    target("times faster, batched", ours / theirs, ">=", 1000)
    finish()


if __name__ == "__main__":
    main()
