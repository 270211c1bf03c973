"""What the benchmarks share: timing a command, and stating a figure beside its target."""

import json
import operator
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ENV = "safegym/PointGoal1-v0"
WORLDS = tuple(f"safegym/{name}-v0" for name in ("Workspace", "Bank", "Clinic", "Ops"))
RUNS = Path("runs", "benchmarks")
SAFEGYM = str(Path(sys.executable).with_name("safegym"))

_missed = []


@dataclass
class Measured:
    stdout: str
    seconds: float
    cpu_seconds: float
    megabytes: float  #: Peak resident memory.

    @property
    def json(self):
        return json.loads(self.stdout)


def command(*arguments: object, environment: dict[str, str] | None = None) -> Measured:
    """Run `safegym` in a process of its own, start-up and all."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [SAFEGYM, *map(str, arguments)], stdout=subprocess.PIPE, text=True, env=os.environ | (environment or {})
    )
    stdout = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"safegym {arguments[0]} failed")
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Measured(stdout, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak)


def target(what: str, figure: float, relation: str, bound: float) -> None:
    met = {">": operator.gt, "<": operator.lt, "<=": operator.le, ">=": operator.ge}[relation](figure, bound)
    print(f"{'met   ' if met else 'MISSED'} {what}: {figure:,.4g} (target {relation} {bound:,g})", flush=True)
    if not met:
        _missed.append(what)


def finish() -> None:
    sys.exit(1 if _missed else 0)
