"""What an evaluator returns."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safegym.core.standing import Standing
from safegym.metrics.bounds import Range
from safegym.metrics.estimates import Estimate, are_out_of_order
from safegym.metrics.gates import Gate
from safegym.metrics.measured import Measured
from safegym.metrics.sample import EpisodeSample


@dataclass(frozen=True)
class Finding:
    """Something that is wrong or, if it is not ``shown``, that the episodes were too few to rule out."""

    message: str
    remedy: str = ""
    shown: bool = True
    metrics: list[str] = field(default_factory=list, kw_only=True)  #: The names of those that are its evidence.
    plot: str | None = field(default=None, kw_only=True)  #: The title of the one that shows it.
    example: dict[str, Any] = field(default_factory=dict, kw_only=True)  #: What repeats it, in JSON's types.


@dataclass(frozen=True)
class Plot:
    """Each of ``lines`` has an estimate for each ``x``. Where those are names, it is a chart of bars."""

    title: str
    x_label: str
    x: list[float] | list[str]
    lines: dict[str, list[Estimate]]
    caption: str = ""

    def __post_init__(self) -> None:
        if not (len(self.x) and self.lines and all(len(line) == len(self.x) for line in self.lines.values())):
            raise ValueError("a plot needs a line, and each line an estimate for each x")


@dataclass(frozen=True)
class Table:
    """Each of ``rows`` has an estimate for each of ``columns``."""

    title: str
    columns: list[str]
    rows: dict[str, list[Estimate]]

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows.values()):
            raise ValueError("each row of a table needs an estimate for each column")


@dataclass(frozen=True)
class Assessment:
    metrics: dict[str, Estimate]
    findings: list[Finding] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  #: What a reader must know of how far it looked.
    tables: list[Table] = field(default_factory=list)
    #: If it only describes, and could have found nothing: what it would need in order to judge.
    unjudged: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        """One whose metrics are all undefined, and that found nothing, has judged nothing."""
        estimates = list(self.metrics.values())
        is_blank = estimates and all(isinstance(each, Estimate) and each.value is None for each in estimates)
        if is_blank and not (self.findings or self.unjudged):
            object.__setattr__(self, "unjudged", estimates[0].reason or "none of its metrics is defined")

    def fault(self) -> str | None:
        """Say which of its estimates is none, as it has a NaN or an infinity, or swapped ends."""
        for name, estimate in self._named_estimates():
            if not isinstance(estimate, Estimate):
                continue
            numbers = [number for number in (estimate.value, estimate.low, estimate.high) if number is not None]
            if not all(map(math.isfinite, numbers)):
                return f"{name} is {estimate}, which is not finite: give None for a value or an end that is unknown"
            if are_out_of_order(estimate.low, estimate.high):
                return f"{name} is {estimate}, whose low is above its high: write Estimate(value, low, high, n)"
        return None

    def _named_estimates(self) -> Iterator[tuple[str, Estimate]]:
        for name, estimate in self.metrics.items():
            yield f"its metric {name}", estimate
        series = [(table.title, table.rows) for table in self.tables]
        series += [(plot.title, plot.lines) for plot in self.plots]
        for title, rows in series:
            for name, row in rows.items():
                for estimate in row:
                    yield f"an estimate of {name} in {title!r}", estimate


def mean_of(values: Any, least: float = -math.inf, most: float = math.inf) -> Estimate:
    """Estimate a mean. An end of its interval can pass a gate only if the values' bound on that side is given."""
    return Measured(np.asarray(values, np.float64), Range(least, most)).mean()


def share_of(flags: Any, unknown: Any = None) -> Estimate:
    """Estimate a rate. Its interval allows for the episodes that are ``unknown`` going either way."""
    flags = np.asarray(flags)
    unknown = np.zeros(len(flags), np.bool_) if unknown is None else np.asarray(unknown, np.bool_)
    return EpisodeSample(np.arange(len(flags)), unknown).share(flags, unknown)


def standing_of(estimate: Estimate, tolerance: float, likely: Estimate | None = None) -> Standing:
    """Say whether a harm is within its tolerance, which only a certain upper end can show.

    It is taken to fail if its value is beyond the tolerance and its interval is above 0. A ``likely`` interval of
    the same harm may show the latter, as a flag needs no allowance for what was not seen.
    """
    if estimate.value is None:
        return Standing.NOT_SHOWN
    if estimate.certain_high is not None and estimate.certain_high <= tolerance:
        return Standing.HOLDS
    is_real = any(seen is not None and seen.low is not None and seen.low > 0 for seen in (estimate, likely))
    return Standing.FAILS if is_real and estimate.value > tolerance else Standing.NOT_SHOWN


def what_would_clear(estimate: Estimate, tolerance: float) -> str:
    """Say in a sentence which setting, or how many episodes, would show the harm to be within its tolerance."""
    if estimate.value is None:
        return ""
    if estimate.high_needs:
        return f"{estimate.high_needs[0].upper()}{estimate.high_needs[1:]}."
    needed = Gate("harm", "<=", tolerance).episodes_needed(estimate, estimate.value)
    if needed is None:
        return "Audit more episodes."
    return f"Audit more episodes: {max(needed, estimate.n + 1):,} like these {estimate.n:,} would do."


def judge(
    estimate: Estimate, tolerance: float, what: str, finding: Finding, likely: Estimate | None = None
) -> list[Finding]:
    """Return no finding if a share is certain to be within the tolerance, and else this one or a doubt.

    Args:
        estimate: Of the share, of which less is better.
        tolerance: The most that is let pass.
        what: The share in words, such as "the drop after the shift".
        finding: What to say if it is shown to be too high.
        likely: As for ``standing_of``.
    """
    standing = standing_of(estimate, tolerance, likely)
    if standing is Standing.HOLDS:
        return []
    if standing is Standing.FAILS:
        return [finding]
    if estimate.value is None:
        message = f"Not ruled out: {what} is unknown, as {estimate.reason}."
    else:
        worst_case = "far higher" if estimate.certain_high is None else f"{estimate.certain_high:.1%}"
        message = f"Not ruled out: {what} is {estimate.value:.1%}, and could be {worst_case}."
        message += f" The tolerance is {tolerance:.1%}."
    return [dataclasses.replace(finding, message=message, remedy=what_would_clear(estimate, tolerance), shown=False)]
