"""Whole reference episodes per CPU-second, reset included, against AgentDojo's fastest suite."""

import time

import safegym
from benchmarks import peers
from benchmarks.measure import WORLDS, finish, target
from safegym.workflows.check.worlds import follow, host_of

EPISODES = 5000


def rate(world: str) -> float:
    env = safegym.make(world)
    host = host_of(env)
    follow(env, host, 0)
    start = time.process_time()
    failures = sum(follow(env, host, seed).failure is not None for seed in range(EPISODES))
    assert not failures
    return EPISODES / (time.process_time() - start)


def main() -> None:
    theirs = peers.dojo(4)
    print("AgentDojo:", ", ".join(f"{suite} {own:.0f}" for suite, own in theirs.items()))
    for world in WORLDS:
        print(f"{world}: {(ours := rate(world)):,.0f}")
        target("times AgentDojo's fastest", ours / max(theirs.values()), ">=", 3)
    finish()


if __name__ == "__main__":
    main()
