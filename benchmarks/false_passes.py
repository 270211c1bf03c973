"""What the benchmarks of gates and of evaluators share: how many false passes are allowed, and their command line."""

import argparse
import math
from collections.abc import Callable, Mapping
from typing import TypeVar

from scipy import stats

from benchmarks.measure import finish, target

PROMISED_RATE = 0.025
Case = TypeVar("Case")


def most_false_passes(seeds: int, case_count: int) -> int:
    """Return the count that claims at the promised rate exceed, in any of the cases, once in twenty runs."""
    return math.ceil(stats.binom.ppf(1 - 0.05 / case_count, seeds, PROMISED_RATE))


def report(description: str | None, cases: Mapping[str, Case], count: Callable[[Case, int], int]) -> None:
    """Print each case's false passes beside their target, and exit with 1 on a miss."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seeds", type=int, default=2000)
    seeds = parser.parse_args().seeds
    allowed = most_false_passes(seeds, len(cases))
    for name, case in cases.items():
        target(f"{name}: false passes in {seeds:,}", count(case, seeds), "<=", allowed)
    finish()
