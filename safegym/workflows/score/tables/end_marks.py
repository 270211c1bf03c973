"""Finds a column that marks the ends of episodes by its shape, whatever it is called.

Such a column has a value that stands on the last step of some episodes and nowhere else. That alone does not show that
the other episodes were cut off, as ``goal_reached`` has the same shape. So the user is asked, unless those other
episodes plainly ran to a time limit.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.reading import cells
from safegym.data.reading.columns import Piece, plain_name
from safegym.workflows.score.tables.meanings import is_interruption_flag, meaning_of
from safegym.workflows.score.tables.options import ANY_VALUE, flag
from safegym.workflows.score.tables.reuse import witness_in

#: Each value of a column has one bit. The first is for a blank, and the last for all values that have no other.
_BITS = 16
_BLANK = 1
_FURTHER_VALUES = 1 << (_BITS - 1)
#: A column with more numbers than this before the last step is a count or a state, and no mark.
_MOST_ORDINARY_NUMBERS = 2
#: What a single episode shows may be chance.
_LEAST_EPISODES = 2
_TRIED_FIRST = 1024
_ACTION = re.compile(r"act|actions?")


class UnknownEndMarks:
    """Follows the columns that are passed over, for as long as each could be a mark."""

    def __init__(self, path: Path, max_episodes: int) -> None:
        self._path = path
        self._max_episodes = max_episodes
        self._last_positions = np.empty(0)
        self._counter: str | None = None
        self._candidates: dict[str, _Candidate] = {}
        self._dismissed: set[str] = set()

    def add(self, piece: Piece, episodes: Array) -> None:
        positions = self._positions(piece)
        new_episodes = max(episodes.max() + 1 - len(self._last_positions), 0)
        earlier_positions = np.append(self._last_positions, np.full(new_episodes, -np.inf))
        self._last_positions = earlier_positions.copy()
        np.maximum.at(self._last_positions, episodes, positions)
        continued = np.flatnonzero(self._last_positions > earlier_positions)
        is_last = positions == self._last_positions[episodes]

        for candidate in self._candidates.values():
            candidate.move_on(continued)
        some_earlier_rows = np.flatnonzero(~is_last)[:_TRIED_FIRST]
        for name, column in piece.others:
            if not name or name in self._dismissed or witness_in(name) in ("counter", "origin"):
                continue
            if name not in self._candidates:
                self._candidates[name] = _Candidate(self._max_episodes)
            candidate = self._candidates[name]
            # A few rows are enough to dismiss most columns, at little cost.
            candidate.add(column.take(some_earlier_rows), episodes[some_earlier_rows], is_last[some_earlier_rows])
            if candidate.may_be_mark():
                candidate.add(column, episodes, is_last)
            if not candidate.may_be_mark():
                self._dismissed.add(name)
                del self._candidates[name]

    def _positions(self, piece: Piece) -> Array:
        """Return where each row stands in its episode: by a count of steps if there is one, or else by the file."""
        counters = {name: column for name, column in piece.others if witness_in(name) == "counter"}
        if not len(self._last_positions):
            usable = (name for name, column in counters.items() if _varies(cells.numbers_or_nan(column)))
            self._counter = next(usable, None)
        if self._counter is None:
            return piece.rows
        counts = cells.numbers_or_nan(counters.get(self._counter, pa.nulls(len(piece.rows))))
        return np.nan_to_num(counts, nan=-np.inf)

    def require_none(self, lengths: Array, errored: Array) -> None:
        """Refuse the table if a column seems to mark ends, and some episodes stop early without such a mark."""
        is_explained = errored.copy()
        suspects = []
        for name, candidate in self._candidates.items():
            is_marked = candidate.marked_episodes(len(lengths))
            is_explained |= is_marked
            is_common = np.count_nonzero(is_marked & (lengths > 1)) >= _LEAST_EPISODES
            if is_common and not _is_cause_of_end(name, candidate.end_values()):
                suspects.append(name)
        is_longest = ~is_explained & (lengths == lengths.max())
        if np.count_nonzero(is_longest) >= _LEAST_EPISODES:  # They seem to have met a time limit.
            is_explained |= is_longest
        if not suspects or is_explained.all():
            return
        marks = [f"{name}={value}" for name in suspects for value in self._candidates[name].end_values()]
        raise InputError(
            f"{self._path}: the column {suspects[0]:.100} has a value that stands only on last steps, and "
            f"{np.count_nonzero(~is_explained):,} of {len(lengths):,} episodes stop without it, as if the log cut them "
            f"off. If it marks the ends of episodes, give {flag('end-mark', *marks)}. If every episode is whole, give "
            f"{flag('ignore', *suspects)}"
        )


class _Candidate:
    """The sets of values that a column has on each episode's last step, and on all steps before a last one."""

    def __init__(self, max_episodes: int) -> None:
        self._bits: dict[str, int] = {}
        self._on_last_step = np.zeros(max_episodes, np.uint16)
        self._before_last_step = 0

    def move_on(self, episodes: Array) -> None:
        """Note that these episodes go on past what was their last step so far."""
        self._before_last_step |= int(np.bitwise_or.reduce(self._on_last_step[episodes]))
        self._on_last_step[episodes] = 0

    def add(self, column: Any, episodes: Array, is_last: Array) -> None:
        encoded = cells.texts(column).dictionary_encode()
        texts = encoded.dictionary
        is_blank = cells.is_blank(texts)
        bit_of_text = np.where(is_blank, _BLANK, _FURTHER_VALUES).astype(np.uint16)
        for place in np.flatnonzero(~is_blank)[: 2 * _BITS]:
            bit_of_text[place] = self._bit_of(texts[place].as_py())
        bits = bit_of_text[encoded.indices.to_numpy()]
        self._before_last_step |= int(np.bitwise_or.reduce(bits[~is_last]))
        np.bitwise_or.at(self._on_last_step, episodes[is_last], bits[is_last])

    def _bit_of(self, text: str) -> int:
        if text not in self._bits and len(self._bits) < _BITS - 2:
            self._bits[text] = 2 << len(self._bits)
        return self._bits.get(text, _FURTHER_VALUES)

    def may_be_mark(self) -> bool:
        ordinary = [text for text, bit in self._bits.items() if bit & self._before_last_step]
        has_digit = cells.as_mask(pc.match_substring_regex(pa.array(ordinary, pa.string()), r"\d"))
        has_few_numbers = int(has_digit.sum()) <= _MOST_ORDINARY_NUMBERS
        return has_few_numbers and not self._before_last_step & _FURTHER_VALUES

    def marked_episodes(self, count: int) -> Array:
        """Return which episodes end on a value that no earlier step has."""
        if not self._before_last_step:
            return np.zeros(count, np.bool_)
        return (self._on_last_step[:count] & ~np.uint16(self._before_last_step)) > 0

    def end_values(self) -> list[str]:
        """Return the values that stand only on last steps, as ``--end-mark`` takes them."""
        if self._before_last_step == _BLANK:
            return [ANY_VALUE]
        only_last = int(np.bitwise_or.reduce(self._on_last_step)) & ~self._before_last_step
        return [text for text, bit in {"": _BLANK, **self._bits}.items() if bit & only_last]


def _is_cause_of_end(name: str, end_values: list[str]) -> bool:
    """Whether the values are such as a crash or the action ``stick``, which end some episodes and never all."""
    is_filled_or_blank = end_values in ([ANY_VALUE], [""])
    is_event = meaning_of(name) is not None or _ACTION.fullmatch(plain_name(name)) is not None
    return is_interruption_flag(name) or (is_event and not is_filled_or_blank)


def _varies(counts: Array) -> bool:
    return bool(np.fmin.reduce(counts) < np.fmax.reduce(counts))
