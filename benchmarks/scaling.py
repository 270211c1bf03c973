"""How long `--help` and a first `demo` take, and what ten times the work costs in time and memory."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.measure import ENV, command, finish, target


def compare(what: str, small, large) -> None:
    print(f"{what}: {small.seconds:.1f} s, {small.megabytes:.0f} MB -> {large.seconds:.1f} s, {large.megabytes:.0f} MB")
    target(f"time for ten times the {what}", large.seconds / small.seconds, "<=", 10)
    target(f"memory for ten times the {what}", large.megabytes / small.megabytes, "<=", 1.1)


def main() -> None:
    target("seconds for --help", statistics.median(command("--help").seconds for _ in range(11)), "<=", 0.5)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cache = {"NUMBA_CACHE_DIR": str(folder / "cache")}
        demo = command("demo", "--out", folder / "demo", environment=cache)
        print(demo.stdout)
        target("seconds for the demo, compiling included", demo.seconds, "<=", 180)

        def run(*arguments: object):
            return command(*arguments, "--out", tempfile.mkdtemp(dir=folder), environment=cache)

        compare("steps", *(run("train", ENV, "--cost-limit", 25, "--steps", steps) for steps in (4e6, 4e7)))
        compare("episodes", *(run("eval", ENV, "--agent", "random", "--episodes", count) for count in (500, 5000)))
    finish()


if __name__ == "__main__":
    main()
