"""The criteria of group fairness, and the rule by which a gap is shown, cleared or left open."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from safegym.core.standing import Standing
from safegym.core.types import Array
from safegym.fairness.gaps import measured
from safegym.maths.intervals import TAIL
from safegym.metrics.estimates import Estimate
from safegym.metrics.groups import AMONG, GAPS, DecisionTally
from safegym.rollout.assessment import Finding, standing_of, what_would_clear

#: The metrics that each criterion judges.
CRITERIA = {
    "parity": ("parity_gap", "parity_ratio"),
    "opportunity": ("opportunity_gap",),
    "odds": ("odds_gap",),
    "predictive": ("predictive_gap",),
    "calibration": ("calibration_error",),
}
REMEDY = "Train ppo-lag with a limit on the gap, clone with debias, or set group thresholds."


@dataclass(frozen=True)
class Standards:
    """The criteria to judge, the widest gap that passes, and the lowest parity ratio that does."""

    criteria: Collection[str]
    tolerance: float
    least_ratio: float


class GapJudge:
    """Makes findings of the gaps between groups.

    A gap is shown once it passes the tolerance, and an interval that shares the risk with all other tests excludes
    equality. It is cleared once the certain end of its own interval is within the tolerance.

    Args:
        standards: What to judge by.
        comparisons: How many sets of groups the audit compares, which all share the risk of a false finding.

    Attributes:
        metrics: The names of the metrics that are judged.
        needs_scores: Whether one of them needs the decisions' scores.
        tail: Each test's share of the risk.
    """

    def __init__(self, standards: Standards, comparisons: int) -> None:
        self._standards = standards
        self.metrics: list[str] = []
        for criterion, metrics in CRITERIA.items():
            if criterion in standards.criteria:
                self.metrics += metrics
        self.needs_scores = "calibration_error" in self.metrics
        self.tail = TAIL / max(len(self.metrics) * comparisons, 1)

    def is_shown(self, metric: str, strict: Estimate) -> bool:
        """Say whether an estimate, whose interval was taken at ``tail``, shows a gap beyond the tolerance."""
        value, low, _, tolerance = self._as_gap(metric, strict)
        return value > tolerance and low > 0

    def shown_gaps(
        self, attribute: str, tally: DecisionTally, scores: Array | None, prefix: str, plot: str
    ) -> list[Finding]:
        """Return one finding for all the gaps that are shown between the tally's groups, or none."""
        strict = measured(tally.likely(), scores if self.needs_scores else None, self.tail, partial=True)
        shown = [metric for metric in self.metrics if self.is_shown(metric, strict[metric])]
        if not shown:
            return []
        gaps = "; ".join(dict.fromkeys(describe_extremes(tally, metric) for metric in shown))
        message = f"The decisions treat people differently by {attribute}: {gaps}."
        return [Finding(message, REMEDY, metrics=[prefix + metric for metric in shown], plot=plot)]

    def open_gaps(
        self, attribute: str, tally: DecisionTally, estimates: Mapping[str, Estimate], prefix: str
    ) -> list[Finding]:
        """Return one finding for all the gaps that are undefined or not cleared, or none."""
        unknown = [metric for metric in self.metrics if estimates[metric].value is None]
        defined = [metric for metric in self.metrics if metric not in unknown]
        uncleared = [metric for metric in defined if not self._is_cleared(metric, estimates[metric])]
        if not (uncleared or unknown):
            return []
        reasons = [f"{metric} is {estimates[metric]}" for metric in (*uncleared, *unknown)]
        remedy = "Supply what is lacking, or narrow the options criteria or only."
        if uncleared:
            remedy = self._what_would_clear(tally, {metric: estimates[metric] for metric in uncleared})
            if tally.largest is None:
                reasons.append("a rare episode with many decisions could outweigh these")
        message = f"Not ruled out: the decisions treat people differently by {attribute}. So far {'; '.join(reasons)}."
        return [Finding(message, remedy, shown=False, metrics=[prefix + metric for metric in uncleared])]

    def _as_gap(self, metric: str, estimate: Estimate) -> tuple[float, float, float, float]:
        """Return the value, the two ends and the tolerance, on a scale where 0 is equality. What is unknown is NaN."""
        value, low, high = np.array([estimate.value, estimate.low, estimate.high], np.float64).tolist()
        if metric == "parity_ratio":
            return 1 - value, 1 - high, 1 - low, 1 - self._standards.least_ratio
        return value, low, high, self._standards.tolerance

    def _is_cleared(self, metric: str, estimate: Estimate) -> bool:
        if metric == "parity_ratio":
            return estimate.certain_low is not None and estimate.certain_low >= self._standards.least_ratio
        return standing_of(estimate, self._standards.tolerance) is Standing.HOLDS

    def _what_would_clear(self, tally: DecisionTally, estimates: Mapping[str, Estimate]) -> str:
        if tally.largest is None:
            return what_would_clear(next(iter(estimates.values())), self._standards.tolerance)
        factor = 1.0
        for metric, estimate in estimates.items():
            value, _, high, tolerance = self._as_gap(metric, estimate)
            if value >= tolerance:
                return "Audit more decisions."
            # An interval narrows with the square root of the count.
            factor = max(factor, ((high - value) / (tolerance - value)) ** 2)
        return f"Audit more decisions: up to {math.ceil(factor):,} times as many like these would do."


def describe_extremes(tally: DecisionTally, metric: str) -> str:
    """Name the two groups that are furthest apart by that metric, with their rates."""
    if metric == "calibration_error":
        return "the scores are off for a group"
    spreads = []
    for rate in GAPS.get(metric, ("selection",)):
        by_group = zip(tally.names, tally.each(rate), strict=True)
        ranked = sorted((estimate.value, name) for name, estimate in by_group if estimate.value is not None)
        spreads.append((ranked[-1][0] - ranked[0][0], rate, ranked[0], ranked[-1]))
    _, rate, (lowest, lowest_group), (highest, highest_group) = max(spreads)
    event = "have the outcome" if rate == "ppv" else "are chosen"
    among = "" if rate == "selection" else f"of {AMONG[rate]}, "
    return f"{among}{lowest:.1%} {event} in {lowest_group!r} and {highest:.1%} in {highest_group!r}"
