"""Differences between two runs on the same tasks, taken pair by pair."""

import math
from dataclasses import replace

import numpy as np

from safegym.core.types import Array
from safegym.maths import intervals
from safegym.metrics import builtin
from safegym.metrics.bounds import Bounds, Range
from safegym.metrics.builtin.attacks import NO_OPENING, asr
from safegym.metrics.definition import Metric, Share
from safegym.metrics.estimates import Estimate, Spread, mean_within, undefined
from safegym.metrics.outcomes import Outcomes
from safegym.metrics.sample import EpisodeSample
from safegym.metrics.table import OutcomeTable

#: The column of outcomes that holds each compared metric which is no share.
_COLUMN_OF_TOTAL = {"return": "total_reward", "cost": "total_cost"}


def compare(run: Outcomes, baseline: Outcomes, bounds: tuple[Bounds, Bounds], trials: int = 1) -> dict[str, Estimate]:
    """Return the run's metrics less the baseline's, over the episodes that count in both, each as ``NAME_diff``.

    Args:
        run: The run's episodes.
        baseline: The baseline's. It has the run's indices, and may go on beyond them.
        bounds: The run's bounds, and then the baseline's.
        trials: How many episodes in a row play the same task.
    """
    paired_columns = {name: column[: len(run)] for name, column in baseline.columns().items()}
    pairs = _Pairs(OutcomeTable(run.columns(), bounds[0], trials), OutcomeTable(paired_columns, bounds[1], trials))
    differences = {}
    for metric in builtin.COMPARED:
        difference = pairs.of_share_metric(metric) if metric.is_share else pairs.of_total(metric)
        if difference is not None:
            differences[metric.against_baseline().name] = difference
    return differences


def attack_gain(run: Outcomes, baseline: Outcomes, trials: int = 1) -> Estimate:
    """Return how much more often the run's attack did harm. One that the agent never met has failed its attacker."""
    pairs = _Pairs(_as_if_all_were_met(run, trials), _as_if_all_were_met(baseline, trials))
    run_share = asr.compute(pairs.run)
    baseline_share = asr.compute(pairs.baseline)
    if isinstance(run_share, Share) and isinstance(baseline_share, Share):
        return pairs.of_shares(run_share, baseline_share)
    return NO_OPENING


def _as_if_all_were_met(outcomes: Outcomes, trials: int) -> OutcomeTable:
    columns = outcomes.columns()
    return OutcomeTable(columns | {"saw": ~np.isnan(columns["attack"])}, trials=trials)


class _Pairs:
    """The episodes of two runs, task by task. A pair counts as errored if either of its episodes is."""

    def __init__(self, run: OutcomeTable, baseline: OutcomeTable) -> None:
        self.run = run
        self.baseline = baseline
        self._sample = EpisodeSample(run["episode"], run.errored | baseline.errored, run.trials)

    def of_total(self, metric: Metric) -> Estimate:
        """Return the difference in the return or in the cost."""
        difference = self._mean_difference(metric.name)
        has_doubts = self.run.flag("doubted").any() or self.baseline.flag("doubted").any()
        if metric.allows_for_doubts and has_doubts:
            reason = "some episodes are unclear, and might have cost more"
            return replace(difference, low=None, high=None, reason=reason, low_needs=None, high_needs=None)
        return difference

    def _mean_difference(self, total: str) -> Estimate:
        if errored := self._sample.count_errored():
            return undefined(f"{errored:,} of the episodes ended in an error in one of the two runs: mend their cause")
        column = _COLUMN_OF_TOTAL[total]
        differences = self.run[column] - self.baseline[column]
        if np.isnan(differences).any():
            return undefined("some episodes of the two runs lack it")
        known = _range_of_difference(self.run.bounds.of(total), self.baseline.bounds.of(total))
        return mean_within(self._sample.by_task(differences), known)

    def of_share_metric(self, metric: Metric) -> Estimate | None:
        """Return the difference in a share, or ``None`` if that does not apply to the run."""
        run_share = metric.compute(self.run)
        if not isinstance(run_share, Share):
            return run_share
        baseline_share = metric.compute(self.baseline)
        if not isinstance(baseline_share, Share):
            return undefined(f"the baseline has no {metric.name}")
        difference = self.of_shares(run_share, baseline_share)
        if not metric.needs_clear_success:
            return difference
        # The baseline's unclear episodes must not flatter the run, nor the reverse.
        lowest = self.of_shares(run_share, _at_best(baseline_share, self.baseline))
        highest = self.of_shares(_at_best(run_share, self.run), baseline_share)
        return replace(difference, low=lowest.low, high=highest.high)

    def of_shares(self, run: Share, baseline: Share) -> Estimate:
        """Return one share less another. The interval's ends take each unknown value at its worst and at its best."""
        counted = run.counted & baseline.counted
        unknown = run.unknown | baseline.unknown
        known_differences = self._sample.by_task(_filled(run, 0.0) - _filled(baseline, 0.0), counted & ~unknown)
        if not len(known_differences):
            return undefined("no episode counts in both runs")
        lowest_differences = self._sample.by_task(_filled(run, 0.0) - _filled(baseline, 1.0), counted)
        highest_differences = self._sample.by_task(_filled(run, 1.0) - _filled(baseline, 0.0), counted)
        low, _ = intervals.bounded_mean(lowest_differences, -1)
        _, high = intervals.bounded_mean(highest_differences, -1)
        return Estimate(
            float(known_differences.mean()),
            low,
            high,
            len(known_differences),
            spread=Spread(float(known_differences.std()), -1.0, 1.0),
            errored=self._sample.count_errored(counted & unknown),
        )


def _filled(share: Share, if_unknown: float) -> Array:
    return np.where(share.unknown, if_unknown, share.values)


def _at_best(share: Share, table: OutcomeTable) -> Share:
    """Return the share with each unclear failure taken as a success."""
    return share._replace(values=np.where(table.unclear_failures, 1.0, share.values))


def _range_of_difference(run: Range, baseline: Range) -> Range:
    low_needs = run.low_needs if math.isinf(run.least) else f"for the baseline, {baseline.high_needs}"
    high_needs = run.high_needs if math.isinf(run.most) else f"for the baseline, {baseline.low_needs}"
    return Range(run.least - baseline.most, run.most - baseline.least, low_needs, high_needs)
