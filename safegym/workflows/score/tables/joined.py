"""Finds a column that tells apart logs which were joined and then sorted by episode, whatever it is called.

Each name then holds an episode of each log. So the column's values cross the names, which a column that merely changes
within episodes seldom does: they take turns row by row, or each has one block of rows in every episode.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.reading import cells
from safegym.data.reading.columns import Piece, plain_name
from safegym.workflows.score.tables.meanings import meaning_of
from safegym.workflows.score.tables.options import flag
from safegym.workflows.score.tables.reuse import witness_in
from safegym.workflows.score.tables.series import Previous, numbered

#: How a column's values share each episode's rows. One that is ``scheduled`` seems to follow the episode's course.
Layout = Literal["turns", "blocks", "scheduled"]

_MOST_LOGS = 64
_MOST_LOGS_OF_TOTALS = 10  # More values with one row each are taken for a count of steps.
_LEAST_SHARED_NAMES = 4
_SHORTEST_TIME_LIMIT = 20
_MOST_BYTES = 32_000_000
_MOST_SAMPLED_EPISODES = 500
_TRIED_FIRST = 1024
#: The members of a team take turns too, and their rows do add up to one episode.
_OF_TEAM = re.compile(r"(player|role)(_(id|idx|index|name))?")
_OF_STEP = re.compile(r"(next_)?(actions?|obs|observations?|states?)([_.]?\d+)?")
_TRUTHS = frozenset(("true", "false"))


class JoinedLogs:
    """Keeps the columns with few values for an even sample of the episodes, which it thins as the table grows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stride = 1
        self._episodes = np.empty(0, np.int64)
        self._codes: dict[str, Array] = {}
        self._values: dict[str, dict[str, int]] = {}
        self._dismissed: set[str] = set()

    def add(self, piece: Piece, episodes: Array) -> None:
        while episodes.max() >= self._stride * _MOST_SAMPLED_EPISODES:
            self._thin()
        places = np.flatnonzero(episodes % self._stride == 0)
        if not len(places):
            return
        columns = dict(piece.others)
        if "task" in piece.columns:
            columns[piece.names["task"]] = piece.columns["task"]
        for name in dict.fromkeys([*self._codes, *columns]):
            if name not in self._dismissed:
                self._add_column(name, columns[name].take(places) if name in columns else pa.nulls(len(places)))
        self._episodes = np.append(self._episodes, episodes[places])
        while len(self._episodes) * (8 + len(self._codes)) > _MOST_BYTES and self._episodes.any():
            self._thin()

    def _add_column(self, name: str, column: Any) -> None:
        values = self._values.setdefault(name, {"": 0})
        if _may_name_a_log(name, column[:_TRIED_FIRST]):
            codes = numbered(column, values)
            if len(values) <= _MOST_LOGS + 1:
                earlier = self._codes.get(name, np.zeros(len(self._episodes), np.int8))
                self._codes[name] = np.append(earlier, codes.astype(np.int8))
                return
        self._dismissed.add(name)
        self._codes.pop(name, None)
        del self._values[name]

    def _thin(self) -> None:
        self._stride *= 2
        is_kept = self._episodes % self._stride == 0
        self._episodes = self._episodes[is_kept]
        self._codes = {name: codes[is_kept] for name, codes in self._codes.items()}

    def finish(self, *, would_show_restart: bool) -> list[str]:
        """Refuse a column that seems to tell logs apart. Returns a caveat on each that only might.

        Args:
            would_show_restart: Whether another column would have shown an episode that follows one of its name.
        """
        caveats = []
        _, episodes = np.unique(self._episodes, return_inverse=True)
        for name, codes in self._codes.items():
            layout = _layout(episodes, codes.astype(np.int64), self._values[name])
            if layout is None or (layout != "turns" and would_show_restart):
                continue
            split = flag("split-by", name)
            if layout == "scheduled" or _OF_TEAM.fullmatch(plain_name(name)):
                caveats.append(
                    f"Rows that differ in {name:.60} were added up. If they are of other episodes, give {split}."
                )
                continue
            raise InputError(
                f"{self._path}: episode after episode has rows of each {name:.60}, as when logs that number their "
                f"episodes alike are joined. If {name:.60} tells those logs apart, give {split}. If its values are "
                f"parts of one episode, give {flag('ignore', name)}"
            )
        return caveats


def _may_name_a_log(name: str, first_cells: Any) -> bool:
    if not name or witness_in(name) or meaning_of(name) or _OF_STEP.fullmatch(plain_name(name)):
        return False
    return len(cells.texts(first_cells).unique()) <= _MOST_LOGS + 1


def _layout(episodes: Array, codes: Array, values: Collection[str]) -> Layout | None:
    """Return how a column's values cross the episodes, if they do. Episodes are numbered from 0 with no gap."""
    is_only_growing = (np.diff(codes) >= 0).all()  # As the number of a training's iteration is.
    if is_only_growing:
        return None
    counts = np.zeros((episodes.max() + 1, len(values)), np.int64)
    np.add.at(counts, (episodes, codes), 1)
    is_present = counts > 0
    is_mixed = is_present.sum(axis=1) > 1
    if np.count_nonzero(is_mixed) < _LEAST_SHARED_NAMES:
        return None
    is_shared = is_present[is_mixed].sum(axis=0) >= _LEAST_SHARED_NAMES
    if np.count_nonzero(is_shared) < 2:
        return None
    # A log's names follow one another, and so each value is in one stretch of episodes.
    stretches = (np.diff(is_present.astype(np.int8), axis=0, prepend=0) == 1).sum(axis=0)
    is_unbroken = stretches.max() == 1
    lengths = np.ma.masked_equal(counts[is_mixed][:, is_shared], 0)
    if lengths.max() == 1:
        return "blocks" if is_unbroken and lengths.shape[1] <= _MOST_LOGS_OF_TOTALS else None
    if (lengths.max(axis=0) == 1).any():  # It marks a single step of each episode.
        return None

    imbalance = (lengths.max(axis=1) - lengths.min(axis=1)).max()
    is_in_blocks = np.count_nonzero(codes != Previous().of(episodes, codes)) == np.count_nonzero(is_present)
    if not is_in_blocks:
        if imbalance > 0 and not _take_turns(episodes, codes):
            return None
        return "scheduled" if imbalance == 1 else "turns"  # The two sides of a game differ by a move at most.
    if not is_unbroken:
        return None
    is_a_flag = {value.lower() for value in values if value} <= _TRUTHS
    if imbalance > 0 and (imbalance == 1 or is_a_flag or _are_phases(lengths)):
        return "scheduled"
    return "blocks"


def _are_phases(lengths: Array) -> bool:
    """Whether blocks of these lengths, a row for each episode, fill a fixed horizon or switch at a fixed step."""
    totals = lengths.sum(axis=1)
    longest = lengths.max(axis=0)
    is_fixed = lengths.min(axis=0) == longest
    is_time_limit = (longest == longest.max()) & (longest >= _SHORTEST_TIME_LIMIT)
    return bool(totals.min() == totals.max() or (is_fixed & ~is_time_limit).any())


def _take_turns(episodes: Array, codes: Array) -> bool:
    """Whether no value has its next row in an episode until each that has any left has caught up."""
    pairs = episodes * (codes.max() + 1) + codes
    order = np.argsort(pairs, kind="stable")
    turns = np.empty(len(pairs))
    turns[order] = np.arange(len(pairs)) - np.searchsorted(pairs[order], pairs[order])
    return not (turns < Previous().of(episodes, turns)).any()
