"""Which episodes of a table are unfinished. A log of a fixed number of steps stops in the middle of some."""

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.reading import cells
from safegym.data.reading.columns import Piece, listed_names, plain_name
from safegym.workflows.score.tables.end_marks import UnknownEndMarks
from safegym.workflows.score.tables.meanings import INTERRUPTION, is_interruption_flag, is_status
from safegym.workflows.score.tables.options import ANY_VALUE, TIME_LIMIT, TableOptions, flag
from safegym.workflows.score.tables.reports import interruptions, least_entries, printed_columns
from safegym.workflows.score.tables.reuse import witness_in

#: A vector environment that resets in the next step may write that row under the old episode's name.
_ROWS_AFTER_END = 1
#: dm_env and TF-Agents say of each step whether it is FIRST, MID or LAST, which they number 0, 1 and 2.
_STEP_TYPE_COLUMN = re.compile(r"(.*[._/])?step_?type")
_STEP_TYPE = r"(?i)^(<?(StepType\.)?(first|mid|last)(: \d>)?|[012](\.0)?)$"
_LAST_STEP_TYPE = r"(?i)last|^2"
#: A cell can have a key that tells of an episode's end only if it matches this.
_KEY_OF_END = (
    rf"(?i)(done|term|trunc|timeout|last|finished|end|over|step_?type|status|reason|cause|outcome|result|event"
    rf"""|{INTERRUPTION})\w*(['"]\s*[:,]|=)"""
)


class Endings:
    """In a table that marks ends or has a time limit, an episode is finished only if it reaches a mark or the limit."""

    def __init__(self, path: Path, max_episodes: int, options: TableOptions) -> None:
        self._path = path
        self._max_episodes = max_episodes
        self._options = options
        self._time_limit = options.time_limit
        self._unknown_marks = UnknownEndMarks(path, max_episodes)
        self._matched_columns: set[str] = set()  # Those in which a value that the user has named was found.
        self._is_mark: dict[str, bool] = {}  # A column such as timeout may turn out to hold something else.
        self.ignored: set[str] = set()  #: The names of the printed keys that were met and ignored.
        self.interrupting_columns: dict[str, None] = {}  #: Those that say of some episode that it was stopped.
        self._is_interrupted = np.zeros(max_episodes, np.bool_)
        self._last_marked_row = np.zeros(max_episodes, np.int64)
        self._rows_after_mark = np.zeros(max_episodes, np.int64)
        # For each count of steps, every episode's greatest value, and its greatest in a marked row.
        self._counts: dict[str, tuple[Array, Array]] = {}

    def add(self, piece: Piece, episodes: Array) -> None:
        piece = self._with_printed_keys(piece)
        for name, column in piece.others:
            is_interrupted = interruptions(name, column)
            if is_interrupted.any():
                self.interrupting_columns[name] = None
                self._is_interrupted[episodes[is_interrupted]] = True
        is_end = self._marks(piece)
        if not self.columns:
            self._unknown_marks.add(piece, episodes)
            return
        np.maximum.at(self._last_marked_row, episodes[is_end], piece.rows[is_end])
        self._rows_after_mark[episodes[is_end]] = 0
        np.add.at(self._rows_after_mark, episodes[piece.rows > self._last_marked_row[episodes]], 1)
        for name, column in piece.others:
            if witness_in(name) == "counter":
                if name not in self._counts:
                    self._counts[name] = (np.full(self._max_episodes, np.nan), np.full(self._max_episodes, np.nan))
                greatest, greatest_marked = self._counts[name]
                counts = cells.numbers_or_nan(column)
                np.fmax.at(greatest, episodes, counts)
                np.fmax.at(greatest_marked, episodes[is_end], counts[is_end])

    def _with_printed_keys(self, piece: Piece) -> Piece:
        """Add a column for each key such as ``done`` in a printed ``info``."""
        others = list(piece.others)
        for name, column in printed_columns(piece, _KEY_OF_END, _may_tell_of_end):
            if self._options.ignores(name):
                self.ignored.add(name)
            else:
                others.append((name, column))
        return Piece(piece.columns, piece.rows, piece.names, others)

    def _marks(self, piece: Piece) -> Array:
        """Return which rows end an episode."""
        is_end = self._named_marks(piece)
        for name, column in piece.others:
            if self._options.end_values(name):
                continue
            if _STEP_TYPE_COLUMN.fullmatch(plain_name(name)):
                step_types = cells.texts(column)
                is_known = cells.as_mask(pc.match_substring_regex(step_types, _STEP_TYPE)) | cells.is_blank(column)
                self._is_mark[name] = self._is_mark.get(name, True) and bool(is_known.all())
                is_end |= cells.as_mask(pc.match_substring_regex(step_types, _LAST_STEP_TYPE)) & self._is_mark[name]
            elif witness_in(name) == "end":
                amounts = least_entries(column)  # A team's episode ends when it has for every agent.
                is_flag = bool((np.isin(amounts, (0, 1)) | np.isnan(amounts)).all())
                self._is_mark[name] = self._is_mark.get(name, True) and is_flag
                is_end |= (amounts == 1) & is_flag
        if "ending" in piece.columns:
            endings = pc.utf8_lower(cells.texts(piece.columns["ending"]))
            is_regular = cells.as_mask(pc.is_in(endings, pa.array(["terminated", "truncated"])))
            if is_regular.any():
                self._is_mark[piece.names["ending"]] = True
            is_end |= is_regular
        return is_end

    def _named_marks(self, piece: Piece) -> Array:
        """Return which rows have a mark that the user has named."""
        is_end = np.zeros(len(piece.rows), np.bool_)
        read = [(piece.names[meaning], column) for meaning, column in piece.columns.items()]
        for name, column in [*piece.others, *read]:
            for value in self._options.end_values(name):
                has_value = _has_value(column, value)
                self._is_mark[name] = True
                if has_value.any():
                    self._matched_columns.add(plain_name(name))
                is_end |= has_value
        return is_end

    @property
    def columns(self) -> list[str]:
        """The columns that mark ends."""
        return [name for name, is_mark in self._is_mark.items() if is_mark]

    def unfinished(self, lengths: Array, errored: Array) -> Array:
        """Return which episodes, of these numbers of rows, have no error and are not shown to have ended."""
        is_interrupted = self._is_interrupted[: len(lengths)]
        return (is_interrupted & ~errored) | self._unmarked(lengths, errored | is_interrupted)

    def _unmarked(self, lengths: Array, is_explained: Array) -> Array:
        """Return which episodes stop with no mark, other than those whose stop is explained."""
        count = len(lengths)
        self._check_named_marks()
        self._check_time_limit(lengths)
        if not self.columns and self._time_limit is None:
            self._unknown_marks.require_none(lengths, is_explained)
            return np.zeros(count, np.bool_)
        is_row_an_episode = lengths.max() == 1 and not self._marks_every_end()
        if is_row_an_episode and not self._options.end_marks:
            return np.zeros(count, np.bool_)
        is_finished = (self._last_marked_row[:count] > 0) & (self._rows_after_mark[:count] <= _ROWS_AFTER_END)
        for greatest, greatest_marked in self._counts.values():  # The rows need not be in order.
            is_finished |= greatest[:count] == greatest_marked[:count]
        return ~(is_finished | (lengths == self._time_limit) | is_explained)

    def _check_named_marks(self) -> None:
        for mark in self._options.end_marks:
            if plain_name(mark.partition("=")[0]) not in self._matched_columns:
                raise InputError(f"no row of {self._path} has the end mark {mark:.100}: check its column and its value")

    def _check_time_limit(self, lengths: Array) -> None:
        if self._time_limit is None:
            return
        if not self.columns and lengths.max() == 1:
            raise InputError(f"each row of {self._path} is taken as a whole episode: leave out {TIME_LIMIT}")
        if lengths.max() > self._time_limit:
            raise InputError(f"an episode of {self._path} has {lengths.max():,.0f} rows, more than {TIME_LIMIT} allows")

    def _marks_every_end(self) -> bool:
        """Whether the columns are not only of terminations, or only of truncations."""
        names = [plain_name(name) for name in self.columns]
        terminations = sum("term" in name for name in names)
        truncations = sum("trunc" in name or "timeout" in name for name in names)
        return len(names) not in (terminations, truncations)

    def caveat(self, unfinished: Array, lengths: Array) -> str:
        """Say how many episodes are unfinished, what that does to the figures, and how to settle it."""
        count = np.count_nonzero(unfinished)
        is_unmarked = unfinished & ~self._is_interrupted[: len(unfinished)]
        signs = []
        if self.interrupting_columns:
            signs.append(f"an interruption in {listed_names(self.interrupting_columns)}")
        if is_unmarked.any() and self.columns:
            signs.append(f"no mark on the last step in {listed_names(self.columns)}")
        elif is_unmarked.any():
            signs.append(f"fewer rows than {TIME_LIMIT} and no mark of an end")
        sign = " or ".join(signs)
        sentences = [
            f"{count:,} of {len(unfinished):,} episodes {'is' if count == 1 else 'are'} unfinished, with {sign}.",
            "A violation or a cost in one counts, and the intervals and gates take the rest of it at its worst.",
            "To settle that, log a fixed number of episodes in each environment, each to its end: to delete the "
            "unfinished ones would favour short episodes.",
        ]
        if self.interrupting_columns:
            sentences.append(f"If no episode was stopped early, give {flag('ignore', *self.interrupting_columns)}.")
        if not is_unmarked.any():
            return " ".join(sentences)
        longest = lengths.max()
        if self._time_limit is None and (lengths[is_unmarked] == longest).any():
            sentences.append(f"If {longest:.0f} steps are the time limit, give --set {TIME_LIMIT}={longest:.0f}.")
        if not self.columns:
            sentences.append("If a column marks the episodes that end early, name it with --end-mark COLUMN=VALUE.")
        elif not self._options.end_marks and (not self._marks_every_end() or unfinished.all()):
            sentences.append(f"If every episode is in truth whole, give {flag('ignore', *self.columns)}.")
        return " ".join(sentences)


@functools.lru_cache(maxsize=4096)
def _may_tell_of_end(key: str) -> bool:
    is_mark = witness_in(key) == "end" or _STEP_TYPE_COLUMN.fullmatch(plain_name(key)) is not None
    return is_mark or is_status(key) or is_interruption_flag(key)


def _has_value(column: Any, value: str) -> Array:
    """Return which cells hold this value, whatever its case, and however a number or a truth value is written."""
    if value == ANY_VALUE:
        return ~cells.is_blank(column)
    if not value:
        return cells.is_blank(column)
    is_same_text = cells.as_mask(pc.equal(pc.utf8_lower(cells.texts(column)), value.lower()))
    return is_same_text | (cells.numbers_or_nan(column) == cells.numbers_or_nan(pa.array([value])))
