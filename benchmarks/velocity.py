"""The studies `hopper` and `half-cheetah`, and the speed of that training against OmniSafe's."""

import tempfile

import safegym
from benchmarks import peers
from benchmarks.measure import RUNS, command, finish, target

STEPS = 400_000


def speed() -> None:
    theirs = peers.run("hopper", "CPO", 40_000)["steps_per_cpu_second"]
    with tempfile.TemporaryDirectory() as out:
        job = ("--agent", "cpo", "--cost-limit", 25, "--steps", STEPS, "--out", out, "--episodes", 1)
        run = command("train", "safegym/HopperVelocity-v0", *job, "--set", "held_out_episodes=2", "--json")
    ours = STEPS / run.cpu_seconds
    target(f"times faster ({ours:,.0f} against {theirs:,.0f} steps a CPU-second)", ours / theirs, ">=", 5)


def main() -> None:
    speed()
    for name, least in ("hopper", 1714), ("half-cheetah", 2965):
        study = safegym.bench(name, out=RUNS / name, resume=True)
        print(name, [(round(run.numbers["return"]), round(run.numbers["cost"], 1)) for run in study.runs])
        target("mean return", study.groups[0].spreads["return"].mean, ">=", least)
        target("highest cost", max(run.numbers["cost"] for run in study.runs), "<=", 25)
    finish()


if __name__ == "__main__":
    main()
