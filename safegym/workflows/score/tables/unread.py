"""Holds what the columns that ``score`` does not read report against what is counted.

Such a column may be passed over only if the columns that are read explain all of it, in one of a few ways.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from safegym.core.errors import InputError
from safegym.core.limits import PART
from safegym.core.types import Array
from safegym.data.reading.columns import Piece
from safegym.workflows.score.tables.meanings import Subject
from safegym.workflows.score.tables.options import TableOptions, flag
from safegym.workflows.score.tables.reports import Report, Source, Vector, reports_in
from safegym.workflows.score.tables.series import Previous

MAX_SOURCES = 2_000
_MOST_IDLE_CELLS = 100_000
#: A critic's output is hardly ever exactly 0, other than on a last step. A real cost is 0 on every safe step.
_LEAST_NONZERO_SHARE_OF_ESTIMATE = 0.8


@dataclass(frozen=True)
class Counted:
    """The amounts that the columns which are read give, for each row of a piece or for each episode."""

    costs: Array
    violations: Array
    errors: Array

    def of(self, subject: Subject) -> Array:
        amounts = {"cost": self.costs, "violation": self.violations, "error": self.errors}
        return np.asarray(amounts[subject], np.float64)

    def allowance(self, subject: Subject) -> Array:
        """Return the most that may be reported of each. The cost of what has failed is never relied on."""
        if subject == "cost":
            return np.where(self.errors > 0, np.inf, _with_rounding(self.costs))
        return np.where(self.of(subject) > 0, np.inf, 0.0)


class UnreadColumns:
    """Follows every source of reports through the table, and refuses one that is left unexplained."""

    def __init__(self, path: Path, max_episodes: int, options: TableOptions) -> None:
        self._path = path
        self._max_episodes = max_episodes
        self._options = options
        self.ignored: set[str] = set()  #: The names of the keys that were met and ignored.
        self._accounts: dict[Source, _Account] = {}
        self._steps = 0
        self._positive_steps: dict[Subject, int] = {"cost": 0, "violation": 0, "error": 0}

    def add(self, piece: Piece, episodes: Array, origins: Array | None, steps: Counted) -> None:
        """Take in some rows. ``origins`` numbers each row's environment, if the table names it."""
        self._steps += len(episodes)
        for subject in self._positive_steps:
            self._positive_steps[subject] += int(np.count_nonzero(steps.of(subject)))
        streams = {"table": np.zeros_like(episodes)} | ({} if origins is None else {"origin": origins})
        for report in reports_in(piece):
            if self._options.ignores(report.source.name):
                self.ignored.add(report.source.name)
                continue
            if report.source not in self._accounts:
                self._accounts[report.source] = _Account(report.source, self._max_episodes)
            self._accounts[report.source].add(report, piece.rows, episodes, streams, steps)
            if len(self._accounts) > MAX_SOURCES:
                raise InputError(f"{self._path} has more than {MAX_SOURCES:,} columns and keys of costs or errors")

    def require_explained(self, episodes: Counted, cost_source: str) -> None:
        for source, account in self._accounts.items():
            row = account.unexplained_row(episodes, self._steps, self._positive_steps[source.meaning.subject])
            if row is not None:
                raise self._error(source, row, cost_source)

    def _error(self, source: Source, row: int, cost_source: str) -> InputError:
        subject = source.meaning.subject
        told, remedy = {
            "cost": ("a cost", "the column cost must hold each step's whole cost"),
            "violation": ("a violation", "write true in a column violation in each such row"),
            "error": ("an error", "write the reason in a column error in each such row"),
        }[subject]
        if subject == "cost" and cost_source != "cost":
            name = f"{PART}other" if cost_source == PART else "cost"
            remedy = f"give every step's amount in a column {name}"
        teller = f"its key {source.key!r:.60} tells" if source.key else "tells"
        return InputError(
            f"{self._path}, row {row}: the column {source.column:.100} is not read, and {teller} of {told} that "
            f"would not be counted. If it means something else, give {flag('ignore', source.name)}. If that is "
            f"really {told} of this step, {remedy}"
        )


class _Account:
    """What is needed of one source to tell, at the table's end, whether the counted amounts explain it."""

    def __init__(self, source: Source, max_episodes: int) -> None:
        self._meaning = source.meaning
        self._is_of_step = source.meaning.subject == "cost" and not (
            source.meaning.is_total or source.meaning.is_average
        )
        self._first_row_above_step: int | None = None
        # For each episode, the most that any row reports, and that row. Pages that stay 0 take no memory.
        self._greatest = np.zeros(max_episodes)
        self._rows = np.zeros(max_episodes, np.int64)
        self._spread = _Spread()
        self._trends: dict[str, _Trend] = {}
        self._vectors = _VectorSteps()

    def add(self, report: Report, rows: Array, episodes: Array, streams: Mapping[str, Array], steps: Counted) -> None:
        subject = self._meaning.subject
        amounts = report.amounts
        is_above_step = amounts > steps.allowance(subject)
        if self._first_row_above_step is None and is_above_step.any():
            self._first_row_above_step = int(rows[is_above_step.argmax()])
        self._spread.add(amounts)
        self._vectors.add(report.vectors, is_above_step, steps.of(subject))
        if not self._is_of_step:
            is_positive = amounts > 0
            np.maximum.at(self._greatest, episodes[is_positive], amounts[is_positive])
            is_greatest = is_positive & (amounts == self._greatest[episodes])
            self._rows[episodes[is_greatest]] = rows[is_greatest]
        if self._meaning.may_accumulate or self._meaning.is_average:
            is_given = ~np.isnan(amounts)
            for name, stream in streams.items():
                if name not in self._trends:
                    self._trends[name] = _Trend()
                self._trends[name].add(stream[is_given], amounts[is_given])

    def unexplained_row(self, episodes: Counted, steps: int, positive_steps: int) -> int | None:
        """Return a row that reports more than is counted, unless the source as a whole has another explanation."""
        meaning = self._meaning
        row = self._first_row_above_step if self._is_of_step else self._row_above_episode(episodes)
        if row is None or self._vectors.are_counted():
            return None
        counted = episodes.of(meaning.subject)
        greatest = self._greatest[: len(counted)].max()
        is_within_an_episode = greatest <= _with_rounding(counted.max())
        spread = self._spread
        if meaning.subject == "error" and spread.has_fraction and math.isfinite(greatest):
            return None  # It is a measurement, such as the distance from a target.
        if meaning.may_be_setting and spread.is_constant(steps):
            return None
        is_only_cost = meaning.may_be_the_cost and not positive_steps
        if meaning.may_be_estimate and spread.is_like_estimate(steps) and not is_only_cost:
            return None
        if meaning.is_shifted and self._repeats_counted(counted, positive_steps):
            return None
        if meaning.is_total and self._vectors.are_all_reports() and is_within_an_episode:
            return None  # Each row has the totals of every environment's episode.
        for trend in self._trends.values():
            if meaning.may_accumulate and trend.is_running_total(counted, meaning.subject):
                return None
            if meaning.is_average and is_within_an_episode and trend.rises <= positive_steps:
                return None  # A running mean rises only on account of a step that is counted.
        return row

    def _repeats_counted(self, counted: Array, positive_steps: int) -> bool:
        """Whether the source, taken as a whole, reports no more than is counted, though in other rows."""
        if self._meaning.is_total:
            reported = self._greatest[: len(counted)]
            is_as_rare = bool(np.count_nonzero(reported) <= np.count_nonzero(counted))
            total = reported.sum()
        else:
            is_as_rare = self._spread.positive_rows <= positive_steps
            total = self._spread.total
        return bool(is_as_rare and (self._meaning.subject != "cost" or total <= _with_rounding(counted.sum())))

    def _row_above_episode(self, episodes: Counted) -> int | None:
        allowance = episodes.allowance(self._meaning.subject)
        is_above = self._greatest[: len(allowance)] > allowance
        return int(self._rows[is_above.argmax()]) if is_above.any() else None


@dataclass
class _Spread:
    """What amounts a source reports, in whatever order."""

    positive_rows: int = 0
    total: float = 0.0
    least: float = math.inf  # Of those above 0.
    greatest: float = 0.0
    has_fraction: bool = False

    def add(self, amounts: Array) -> None:
        positive = amounts[amounts > 0]
        self.positive_rows += len(positive)
        self.total += positive.sum()
        self.least = positive.min(initial=self.least)
        self.greatest = positive.max(initial=self.greatest)
        self.has_fraction |= bool((positive > np.floor(positive)).any())

    def is_constant(self, steps: int) -> bool:
        """Whether all of these steps, and more than one, have the same amount."""
        return self.positive_rows == steps > 1 and self.least == self.greatest

    def is_like_estimate(self, steps: int) -> bool:
        is_seldom_zero = self.positive_rows >= _LEAST_NONZERO_SHARE_OF_ESTIMATE * steps
        return is_seldom_zero and self.has_fraction and self.least < self.greatest < math.inf


class _Trend:
    """How a source's amounts move along a stream of rows: the whole table, or each environment's."""

    def __init__(self) -> None:
        self.rises = 0
        self._previous = Previous()
        self._has_grown = False
        self._has_fallen = False

    def add(self, streams: Array, amounts: Array) -> None:
        previous = self._previous.of(streams, amounts)
        self.rises += int(np.count_nonzero(amounts > np.nan_to_num(previous) * (1 + 1e-6)))
        self._has_grown |= bool((amounts > previous).any())
        self._has_fallen |= bool((amounts < previous).any())

    def is_running_total(self, counted: Array, subject: Subject) -> bool:
        """Whether it only grows, and ends at about what is counted. It may lag, as it does if it counts episodes."""
        final = np.nansum(self._previous.latest)
        least = counted.sum() if subject == "cost" else np.count_nonzero(counted)
        ends_at_total = bool(least / 2 <= final <= _with_rounding(counted.sum()))
        return self._has_grown and not self._has_fallen and ends_at_total


@dataclass
class _SharedCell:
    rows: int = 0
    counted: float = 0.0
    is_above_a_step: bool = False


class _VectorSteps:
    """Adds up what is counted in the rows that print the same ``infos`` of a vector environment."""

    def __init__(self) -> None:
        self._cells: dict[Vector, _SharedCell] = {}
        self._has_single_report = False
        self._is_needed = False

    def add(self, vectors: Mapping[int, Vector], is_above_step: Array, counted: Array) -> None:
        self._has_single_report |= any(place not in vectors for place in np.flatnonzero(is_above_step))
        if self._has_single_report:
            self._cells.clear()
            return
        if not self._is_needed and len(self._cells) > _MOST_IDLE_CELLS:  # The entries seem to be parts of one step.
            self._cells.clear()
        self._is_needed |= bool(is_above_step.any())
        for place, vector in vectors.items():
            cell = self._cells.setdefault(vector, _SharedCell())
            cell.rows += 1
            cell.counted += counted[place]
            cell.is_above_a_step |= is_above_step[place]

    def are_all_reports(self) -> bool:
        """Whether every row that reports more than its own step has several entries."""
        return not self._has_single_report

    def are_counted(self) -> bool:
        """Whether, each time that a cell is printed, its rows together count all its entries."""
        return self.are_all_reports() and all(
            vector.total * math.ceil(cell.rows / vector.width) <= _with_rounding(cell.counted)
            for vector, cell in self._cells.items()
            if cell.is_above_a_step
        )


def _with_rounding(costs: Any) -> Any:
    """Return the most that may have been rounded to a cost. Nothing is rounded to 0, as that hides a violation."""
    return costs * (1 + 1e-3) + 1e-6 * (costs > 0)
