"""Rows that sum up other rows, such as a spreadsheet's totals. They are told by their numbers, in any language."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safegym.core.types import Array
from safegym.data.reading.cells import as_mask, texts

_MOST_SUSPECTS = 64  # A table with more labels that stand out is judged by its first ones.
_MOST_WORDS = 100_000
_MEDIAN_ROWS = 1 << 16
_MANY_TERMS = 5  # A sum of so many numbers is no coincidence, whatever its label.
_NUMBER = r"^[-+]?\d[-+.,\deE]*$"


class _Statistics:
    """What a summary of some rows could say of each column. Blank cells are left out."""

    def __init__(self, columns: int) -> None:
        self.rows = 0
        self.runs = 0
        self.nonzero = np.zeros(columns)
        self.sum = np.zeros(columns)
        self.least = np.full(columns, np.nan)
        self.most = np.full(columns, np.nan)
        self._count = np.zeros(columns)
        self._squares = np.zeros(columns)
        self._first_rows = np.zeros((columns, 0))

    def add(self, numbers: Array, runs: int) -> None:
        """Take in ``numbers[column, row]``, in which the label changes ``runs`` times."""
        filled = np.nan_to_num(numbers)
        self.rows += numbers.shape[1]
        self.runs += runs
        self.nonzero += np.count_nonzero(filled, axis=1)
        self.sum += filled.sum(axis=1)
        self.least = np.fmin(self.least, np.fmin.reduce(numbers, axis=1, initial=np.nan))
        self.most = np.fmax(self.most, np.fmax.reduce(numbers, axis=1, initial=np.nan))
        self._count += np.count_nonzero(~np.isnan(numbers), axis=1)
        self._squares += np.square(filled).sum(axis=1)
        if self.rows <= _MEDIAN_ROWS:
            self._first_rows = np.hstack([self._first_rows, numbers])

    def sums_and_means(self) -> Array:
        """Return the sum, the mean of a row, and the mean of an episode."""
        return np.array([self.sum, self.sum / self._count, self.sum / self.runs])

    def others(self) -> Array:
        """Return the count, the extremes, the median, and both kinds of variance and deviation."""
        scatter = np.maximum(self._squares - np.square(self.sum) / self._count, 0.0)
        variances = np.array([scatter / self._count, scatter / (self._count - 1)])
        medians = np.ma.median(np.ma.masked_invalid(self._first_rows), axis=1).filled(np.nan)
        return np.array([self._count, self.least, self.most, medians, *variances, *np.sqrt(variances)])


class SummaryRow(NamedTuple):
    """A row that seems to sum up the others, with its label, such as ``Total``."""

    row: int
    label: str


@dataclass
class _Suspect:
    """A row whose label stands out.

    Attributes:
        above: The ordinary rows between it and the suspects before it.
        is_stark: Whether the label is so unlike the others that numbers which could agree by chance suffice.
    """

    summary: SummaryRow
    numbers: Array
    above: _Statistics
    is_stark: bool


class SummaryFinder:
    """Follows one column of labels, and finds a row whose label stands out and whose numbers sum up other rows.

    A label stands out if it has no digit where most have, a capital where most have none, or the words of the label
    above it and more, as ``7 Total`` has. So does a new word in the last row.
    """

    def __init__(self, columns: int) -> None:
        self._all = _Statistics(columns)
        self._ordinary = _Statistics(columns)  # All but the suspects.
        self._block = _Statistics(columns)  # The latest stretch of ordinary rows.
        self._is_block_over = False
        self._suspects: list[_Suspect] = []
        self._words: set[str] = set()
        self._usual_forms: dict[str, bool] = {}
        self._previous_label = ""
        #: The latest row is held back, since the last one is judged by all the others.
        self._held: tuple[Any, Array, Array] = pa.array([], pa.string()), np.zeros((columns, 0)), np.zeros(0, np.int64)

    def add(self, column: Any, numbers: Array, rows: Array) -> None:
        """Take in some rows' labels, and their ``numbers[column, row]``."""
        held_label, held_numbers, held_row = self._held
        labels = pa.concat_arrays([held_label, texts(column)])
        numbers = np.hstack([held_numbers, numbers])
        rows = np.concatenate([held_row, rows])
        self._held = labels[-1:], numbers[:, -1:], rows[-1:]
        if len(rows) > 1:
            with np.errstate(all="ignore"):
                self._sort_rows(labels[:-1], numbers[:, :-1], rows[:-1])

    def find(self) -> SummaryRow | None:
        """Return a row that sums up others, once the whole table has been added."""
        labels, numbers, rows = self._held
        with np.errstate(all="ignore"):
            if self._all.rows and self._last_row_sums_up(labels[0].as_py(), numbers[:, 0]):
                return SummaryRow(int(rows[0]), labels[0].as_py())
            self._sort_rows(labels, numbers, rows)
            return next((suspect.summary for suspect in self._suspects if self._sums_up(suspect)), None)

    def _sort_rows(self, labels: Any, numbers: Array, rows: Array) -> None:
        """Note the suspects, and add all other rows to the statistics."""
        above = pa.concat_arrays([pa.array([self._previous_label]), labels[:-1]])
        self._previous_label = labels[-1].as_py()
        starts = np.flatnonzero(as_mask(pc.not_equal(labels, above)))
        is_odd, is_stark = self._standing_out(labels.take(starts), above.take(starts))
        is_alone = np.diff(starts, append=len(rows)) == 1
        self._all.add(numbers, len(starts))
        done = 0
        for run in np.flatnonzero(is_odd & is_alone)[: _MOST_SUSPECTS - len(self._suspects)]:
            place = starts[run]
            self._add_ordinary(numbers[:, done:place], run - np.searchsorted(starts, done))
            summary = SummaryRow(int(rows[place]), labels[place].as_py())
            self._suspects.append(_Suspect(summary, numbers[:, place].copy(), self._block, is_stark[run]))
            self._is_block_over = True
            done = place + 1
        self._add_ordinary(numbers[:, done:], len(starts) - np.searchsorted(starts, done))

    def _standing_out(self, labels: Any, above: Any) -> tuple[Array, Array]:
        """Return which labels stand out, and which of them starkly."""
        forms = {
            "digit": as_mask(pc.match_substring_regex(labels, r"\d")),
            "number": as_mask(pc.match_substring_regex(labels, _NUMBER)),
            "capital": as_mask(pc.match_substring_regex(labels, r"^\p{Lu}")),
        }
        if not self._usual_forms and len(labels):
            self._usual_forms = {name: 2 * has_form.sum() >= len(labels) for name, has_form in forms.items()}
        usual = self._usual_forms.get
        is_word = ~forms["digit"] & ~as_mask(pc.match_substring_regex(labels, r"^[A-Za-z]?$"))
        if len(self._words) < _MOST_WORDS:
            self._words.update(labels.filter(is_word).to_pylist())
        is_stark = is_word & (usual("number", False) | (forms["capital"] & (not usual("capital"))))
        is_odd = is_stark | (is_word & usual("digit", False))
        has_more_words = as_mask(pc.greater(pc.count_substring(labels, " "), pc.count_substring(above, " ")))
        for place in np.flatnonzero(has_more_words):
            if f" {above[place].as_py()} " in f" {labels[place].as_py()} ":
                is_odd[place] = True
                is_stark[place] = True
        return is_odd, is_stark

    def _add_ordinary(self, numbers: Array, runs: Any) -> None:
        if numbers.shape[1]:
            if self._is_block_over:
                self._block = _Statistics(len(numbers))
                self._is_block_over = False
            self._block.add(numbers, runs)
            self._ordinary.add(numbers, runs)

    def _last_row_sums_up(self, label: str, numbers: Array) -> bool:
        if label == self._previous_label or label in self._words:
            return False
        rest = self._all
        is_word = not (any(map(str.isdigit, label)) or (label.isascii() and len(label) < 2))
        if is_word:
            return _is_sum_or_mean(numbers, rest)
        towers = (rest.nonzero >= _MANY_TERMS) & (np.abs(numbers) > np.fmax(rest.most, -rest.least))
        return bool(towers.any()) and _agrees(numbers, rest.sum[None])

    def _sums_up(self, suspect: _Suspect) -> bool:
        is_at_end = self._is_block_over and suspect.above is self._block
        for rest in (suspect.above, self._ordinary):
            if rest.rows and _is_sum_or_mean(suspect.numbers, rest):
                return True
            is_in_doubt = rest.rows and suspect.is_stark and is_at_end
            if is_in_doubt and _agrees(suspect.numbers, np.vstack([rest.sums_and_means(), rest.others()])):
                return True
        return False


def _is_sum_or_mean(numbers: Array, rest: _Statistics) -> bool:
    """Whether the numbers are sums or means of the ``rest``, and not merely the same as the numbers of its rows."""
    is_telling = (np.abs(numbers) > 0) & (numbers != rest.least) & (numbers != rest.most)
    return bool(is_telling.any()) and _agrees(numbers, rest.sums_and_means())


def _agrees(numbers: Array, statistics: Array) -> bool:
    """Whether each number that is given is one of its column's ``statistics``, perhaps rounded to 2 places or more."""
    is_given = ~np.isnan(numbers)
    roundings = np.array([statistics.round(places) for places in range(2, 8)])
    is_match = np.isclose(roundings, numbers, rtol=1e-6, atol=0.0).any(axis=(0, 1))
    return bool(is_given.any() and is_match[is_given].all())
