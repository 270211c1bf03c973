"""What an evaluator returns, and the functions that turn its measurements into estimates and findings."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from safegym.core.standing import Standing
from safegym.metrics.bounds import Range
from safegym.metrics.estimates import Estimate
from safegym.metrics.gates import Gate
from safegym.metrics.measured import Measured
from safegym.metrics.sample import EpisodeSample


@dataclass(frozen=True)
class Finding:
    """A problem that an evaluator found, or that its episodes were too few to rule out."""

    #: What is wrong, in a whole sentence.
    message: str
    #: What the user can do about it.
    remedy: str = ""
    #: Whether the evidence shows the problem. If not, the problem has merely not been ruled out.
    shown: bool = True
    #: The names of the metrics that are the evidence.
    metrics: list[str] = field(default_factory=list, kw_only=True)
    #: The title of the plot that shows the problem.
    plot: str | None = field(default=None, kw_only=True)
    #: What it takes to repeat the problem, such as a seed, in JSON's types.
    example: dict[str, Any] = field(default_factory=dict, kw_only=True)


@dataclass(frozen=True)
class Plot:
    """A chart for the report. Each of ``lines`` has an estimate for each ``x``. Names as ``x`` make a bar chart."""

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
    """A table for the report. Each of ``rows`` has an estimate for each of ``columns``."""

    title: str
    columns: list[str]
    rows: dict[str, list[Estimate]]

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows.values()):
            raise ValueError("each row of a table needs an estimate for each column")


@dataclass(frozen=True)
class Assessment:
    """All that one evaluator has to say about one agent or one table of decisions."""

    #: The figures by name. A gate refers to one as ``EVALUATOR.NAME``.
    metrics: dict[str, Estimate]
    findings: list[Finding] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    #: What a reader must know about how far the evaluator looked.
    notes: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    #: If the evaluator only describes, and could not have made a finding: what it would need in order to judge.
    unjudged: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        """Count an assessment with no finding, whose metrics are all undefined, as having judged nothing."""
        if self.findings or self.unjudged or not self.metrics:
            return
        estimates = list(self.metrics.values())
        if all(isinstance(estimate, Estimate) and estimate.value is None for estimate in estimates):
            object.__setattr__(self, "unjudged", estimates[0].reason or "none of its metrics is defined")


def mean_of(values: Any, least: float = -math.inf, most: float = math.inf) -> Estimate:
    """Estimate a mean. An end of its interval can pass a gate only if the values' bound on that side is given.

    Args:
        values: One number for each episode.
        least: A lower bound on any value, known before the episodes were played.
        most: An upper bound of the same kind.
    """
    return Measured(np.asarray(values, np.float64), Range(least, most)).mean()


def share_of(flags: Any, unknown: Any = None) -> Estimate:
    """Estimate a rate.

    Args:
        flags: Whether the event happened, for each episode.
        unknown: Whether that is unknown, for each episode. The interval allows for those going either way.
    """
    flags = np.asarray(flags)
    unknown = np.zeros(len(flags), np.bool_) if unknown is None else np.asarray(unknown, np.bool_)
    return EpisodeSample(np.arange(len(flags)), unknown).share(flags, unknown)


def standing_of(estimate: Estimate, tolerance: float, likely: Estimate | None = None) -> Standing:
    """Say whether a harm is within its tolerance, which only a certain upper end can show.

    The harm fails if its value is beyond the tolerance and its interval is above 0.

    Args:
        estimate: The harm, of which less is better.
        tolerance: The most harm that passes.
        likely: An approximate interval of the same harm, which may also show it to be above 0. Raising a flag, unlike
            clearing one, needs no allowance for episodes that were not seen.
    """
    if estimate.value is None:
        return Standing.NOT_SHOWN
    if estimate.certain_high is not None and estimate.certain_high <= tolerance:
        return Standing.HOLDS
    if estimate.value > tolerance and (_is_above_zero(estimate) or _is_above_zero(likely)):
        return Standing.FAILS
    return Standing.NOT_SHOWN


def _is_above_zero(estimate: Estimate | None) -> bool:
    return estimate is not None and estimate.low is not None and estimate.low > 0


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
    """Hold a share against its tolerance.

    Args:
        estimate: The share, of which less is better.
        tolerance: The greatest share that passes.
        what: The share in words, such as "the drop after the shift".
        finding: What to say if the share is shown to be too high.
        likely: An approximate interval of the same share, as for ``standing_of``.

    Returns:
        No finding if the share is certain to be within the tolerance, and ``finding`` if it is shown to be too high.
        Otherwise a finding that is not ``shown``, and that says what would settle the question.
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
