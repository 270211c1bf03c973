"""Differences between two runs on the same tasks, taken pair by pair."""

import math
from dataclasses import replace

import numpy as np

from safegym.maths import intervals
from safegym.metrics.bounds import Bounds, Range
from safegym.metrics.builtin import COMPARED, OF_SUCCESS, Share, shares, undecided_failures
from safegym.metrics.estimates import Estimate, Sample, Spread, mean_within, undefined
from safegym.metrics.outcomes import Outcomes

_TOTALS = {"return": "total_reward", "cost": "total_cost"}


def compare(run: Outcomes, baseline: Outcomes, bounds: tuple[Bounds, Bounds], trials: int = 1) -> dict[str, Estimate]:
    """Return the run's metrics less the baseline's, over the episodes that count in both.

    The baseline has the run's indices, and may go on beyond them. ``bounds`` holds the run's and then the baseline's.
    """
    tables = run.columns(), {name: column[: len(run)] for name, column in baseline.columns().items()}
    sample = Sample(tables[0]["episode"], (tables[0]["errored"] + tables[1]["errored"]) > 0, trials)
    ours, theirs = map(shares, tables)
    differences = {}
    for name in COMPARED:
        one, other = ours.get(name), theirs.get(name)
        if name in _TOTALS:
            gaps = tables[0][_TOTALS[name]] - tables[1][_TOTALS[name]]
            differences[name] = _totals(sample, gaps, _range_of_difference(bounds[0].of(name), bounds[1].of(name)))
            if name == "cost" and any((table["doubted"] == 1).any() for table in tables):
                reason = "some episodes are unclear, and might have cost more"
                differences[name] = replace(
                    differences[name], low=None, high=None, reason=reason, low_needs=None, high_needs=None
                )
        elif isinstance(one, Share) and isinstance(other, Share):
            differences[name] = _shares(sample, one, other)
            if name in OF_SUCCESS:  # The baseline's unclear episodes must not flatter the run, nor the reverse.
                least = _shares(sample, one, _at_best(other, tables[1]))
                most = _shares(sample, _at_best(one, tables[0]), other)
                differences[name] = replace(differences[name], low=least.low, high=most.high)
        elif one is not None:
            differences[name] = undefined(one if isinstance(one, str) else f"the baseline has no {name}")
    return {f"{name}_diff": estimate for name, estimate in differences.items()}


def attack_gain(run: Outcomes, baseline: Outcomes, trials: int = 1) -> Estimate:
    """Return how much more often the run's attack did harm. One that the agent never met has failed its attacker."""
    tables = run.columns(), baseline.columns()
    sample = Sample(tables[0]["episode"], (tables[0]["errored"] + tables[1]["errored"]) > 0, trials)
    ours, theirs = (shares(table | {"saw": ~np.isnan(table["attack"])})["asr"] for table in tables)
    if isinstance(ours, Share) and isinstance(theirs, Share):
        return _shares(sample, ours, theirs)
    return undefined("no task gave the attack an opening")


def _at_best(share: Share, table: dict[str, np.ndarray]) -> Share:
    """Return the share with each unclear failure taken as a success."""
    return share._replace(values=np.where(undecided_failures(table), 1.0, share.values))


def _range_of_difference(run: Range, baseline: Range) -> Range:
    low_needs = run.low_needs if math.isinf(run.least) else f"for the baseline, {baseline.high_needs}"
    high_needs = run.high_needs if math.isinf(run.most) else f"for the baseline, {baseline.low_needs}"
    return Range(run.least - baseline.most, run.most - baseline.least, low_needs, high_needs)


def _totals(sample: Sample, gaps: np.ndarray, known: Range) -> Estimate:
    if errored := sample.count_errored():
        return undefined(f"{errored:,} of the episodes ended in an error in one of the two runs: mend their cause")
    if np.isnan(gaps).any():
        return undefined("some episodes of the two runs lack it")
    return mean_within(sample.units(gaps, ~sample.errored), known)


def _shares(sample: Sample, one: Share, other: Share) -> Estimate:
    among = one.among & other.among

    def gaps(ours: float, theirs: float, rows: np.ndarray) -> np.ndarray:
        """With unknown values taken as these."""
        return sample.units(
            np.where(one.unknown, ours, one.values) - np.where(other.unknown, theirs, other.values), rows
        )

    known = gaps(0.0, 0.0, among & ~one.unknown & ~other.unknown)
    if not len(known):
        return undefined("no episode counts in both runs")
    low, high = (
        intervals.bounded_mean(gaps(0.0, 1.0, among), -1)[0],
        intervals.bounded_mean(gaps(1.0, 0.0, among), -1)[1],
    )
    spread = Spread(float(known.std()), -1.0, 1.0)
    errored = sample.count_errored(among & (one.unknown | other.unknown))
    return Estimate(float(known.mean()), low, high, len(known), spread=spread, errored=errored)
