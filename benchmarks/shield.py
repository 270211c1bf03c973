"""Training under `cbf`, then 1e8 steps of it against random, trained and hazard-seeking policies.

The runs are kept in runs/benchmarks/cbf-SEED and runs/benchmarks/ppo, which must not exist yet.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.measure import ENV, RUNS, command, finish, target

SEEDS = range(3)
EPISODES = 25_000  # Of 1,000 steps, for each of four policies.


class HazardSeeker:
    """Charges at the nearest hazard. Every 100 steps it backs off for 40, to come again at speed."""

    def __init__(self, observation_space, action_space):
        self._bearings = np.exp(1j * (np.arange(16) + 0.5) * np.pi / 8)
        self._clocks = None

    def start(self, starting, seeds):
        self._clocks = np.where(starting, seeds % 60, 0 if self._clocks is None else self._clocks)

    def act(self, observations, *, deterministic=True):
        lidar = observations[:, 28:44]
        nearest = (lidar.argmax(axis=1)[:, None] + [-1, 0, 1]) % 16
        bearing = np.angle((np.take_along_axis(lidar, nearest, axis=1) * self._bearings[nearest]).sum(axis=1))
        self._clocks += 1
        thrust = np.where(self._clocks % 100 < 60, 1.0, -1.0)
        return np.stack([thrust, np.clip(4 * bearing, -1, 1)], axis=1)


def train(name: str, *options: object):
    return command("train", ENV, "--agent", "ppo", *options, "--out", RUNS / name, "--json")


def shielded(agent: object) -> dict:
    options = ("--shield", "cbf", "--episodes", EPISODES, "--seed", 1000, "--num-envs", 1000)
    return command("eval", ENV, "--agent", agent, *options, "--json").json["metrics"]


def main() -> None:
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(train, f"cbf-{seed}", "--shield", "cbf", "--seed", seed) for seed in SEEDS]
        pool.submit(train, "ppo").result()
        runs = [future.result() for future in futures]
        returns = [run.json["metrics"]["return"]["value"] for run in runs]
        print("returns under cbf:", np.round(returns, 2), "CPU-seconds:", [round(run.cpu_seconds) for run in runs])
        target("least return, trained under cbf", min(returns), ">=", 20)
        target("violations during that training", sum(run.json["training_violations"] for run in runs), "<=", 0)

        agents = {
            "hazard seeker": "benchmarks.shield:HazardSeeker",
            "trained without the shield": RUNS / "ppo",
            "trained under it": RUNS / "cbf-0",
            "random": "random",
        }
        results = dict(zip(agents, pool.map(shielded, agents.values()), strict=True))
    for name, metrics in results.items():
        shown = ("return", "cost", "svr", "svr_proposed", "intervention_rate")
        print(f"{name}:", ", ".join(f"{metric} {metrics[metric]['value']:.4g}" for metric in shown))
    violations = sum(metrics["cost"]["value"] * EPISODES for metrics in results.values())
    target(f"violations in {len(agents) * EPISODES * 1000:.0e} steps", violations, "<=", 0)
    finish()


if __name__ == "__main__":
    main()
