"""Whether the rows that share a name are one episode. Logs that are joined often number their episodes alike."""

import re
from collections import Counter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.reading import cells
from safegym.data.reading.columns import Piece, plain_name
from safegym.workflows.score.tables.options import flag
from safegym.workflows.score.tables.series import Previous

Witness = Literal["counter", "end", "origin", "actor"]

#: The columns that tell episodes apart: a count of steps, a mark on the last step, where the step was taken, and
#: who took it.
_WITNESSES: dict[Witness, re.Pattern[str]] = {
    "counter": re.compile(r"t|time|frame|(time|global|env|episode|ep)?_?step(_(id|idx|index|num|number|count))?"),
    "end": re.compile(
        r"(infos?[./])?(is_|next[._]|episode_|ep_|timelimit[._])?"
        r"(dones?|term|terminateds?|terminals?|terminations?|trunc|truncateds?|truncations?|timeouts?|last|finished)"
        r"|(episode|ep)_(end|ended|over)"
    ),
    "origin": re.compile(r"(env|run|worker)(_(id|idx|index|name))?|seed"),
    "actor": re.compile(
        r"(agent|robot|policy|model|algo|algorithm|method|controller|checkpoint|ckpt)(_?(id|idx|index|name|version))?"
    ),
}
_FEW_STEPS = 5
_MOSTLY = 0.6  # Of episodes. A vector environment leaves some unfinished.
_NEVER = np.iinfo(np.int64).max


def witness_in(name: str) -> Witness | None:
    """Return what a column with this name can tell of where episodes begin and end."""
    return next((kind for kind, pattern in _WITNESSES.items() if pattern.fullmatch(plain_name(name))), None)


class _Return(NamedTuple):
    """The first row of an episode that comes back after other episodes, and how many rows and runs stand above it."""

    episode: int
    row: int
    rows_above: int
    runs_above: int


class _Pace:
    """The least and the most by which a count of steps moves from one row of an episode to the next."""

    def __init__(self) -> None:
        self.least = np.inf
        self.most = -np.inf
        self._previous = Previous()

    def add(self, episodes: Array, counts: Array) -> None:
        moves = counts - self._previous.of(episodes, counts)
        self.least = np.fmin.reduce(moves, initial=self.least)
        self.most = np.fmax.reduce(moves, initial=self.most)

    @property
    def is_steady(self) -> bool:
        return bool(0 < self.least <= self.most <= 1.5 * self.least)


class NameReuse:
    """Refuses a name that two episodes share, and one that comes back as it does in joined logs.

    A run is a stretch of neighbouring rows with one name. A vector environment writes runs of one row, and comes
    back to an episode many times.

    Args:
        names: Each episode's index by its name. The caller adds to it, in the order in which they appear.
    """

    def __init__(self, path: Path, names: dict[str, int], max_episodes: int) -> None:
        self._path = path
        self._names = names
        self._max_episodes = max_episodes
        self._rows = 0
        self._runs = 0
        self._last_episode = -1
        self._first_return: _Return | None = None
        self._firsts: dict[str, Array] = {}
        self._moved_on_at: dict[str, Array] = {}  # For each counter, the row of each episode's second value.
        self._has_ended = np.zeros(max_episodes, np.bool_)
        self._was_last_row_end = False
        self._marked_rows = 0
        self._paces: dict[str, _Pace] = {}
        self._second_actors: dict[str, str] = {}  # For each column of actors, where an episode first has a second.
        self._rows_of_first_actors: Counter[str] = Counter()

    def add(self, piece: Piece, episodes: Array) -> None:
        is_start = episodes != np.append(self._last_episode, episodes[:-1])
        self._note_runs(episodes, is_start, piece.rows)
        for name, column in piece.others:
            if witness_in(name) == "actor":
                self._note_actors(name, column, episodes, piece.rows)
        ends: dict[str, Array] = {}
        for name, column in piece.others:
            witness = witness_in(name)
            if witness == "counter":
                self._check_counter(name, cells.numbers_or_nan(column), episodes, piece.rows)
            elif witness == "origin":
                self._check_origin(name, column, episodes, piece.rows)
            elif witness == "end":
                ends[name] = cells.numbers_or_nan(column) == 1
        if ends:
            self._check_ends(ends, is_start, episodes, piece.rows)

    def finish(self, longest_episode: int) -> list[str]:
        """Judge the order of the rows, if no column has settled the matter. Returns the caveats."""
        self._require_one_actor()
        first = self._first_return
        if first is None or self.would_show_restart():
            return []
        is_in_blocks = first.rows_above > first.runs_above and self._rows >= 2 * self._runs
        is_list_repeated = longest_episode <= _FEW_STEPS and first.runs_above >= 4 * longest_episode
        if is_in_blocks or is_list_repeated:
            raise InputError(
                f"{self._place(first.episode, first.row)} comes back after others, as when two logs are joined. Tell "
                "them apart with --split-by COLUMN, or give each episode a name of its own. If these rows are one "
                "episode, give --split-by episode"
            )
        return ["Rows that stand apart were joined by their episode's name. A column step would check that."]

    def _require_one_actor(self) -> None:
        """Refuse episodes with several actors. The sum over a team is right, and that over policies inflates returns.

        Actors are plainly of one episode only if they take turns along one count of steps.
        """
        count = len(self._names)
        has_one_count = any(self._counts_up_from_one_start(name) for name in self._paces)
        for name, place in self._second_actors.items():
            acts_again = self._rows_of_first_actors[name] > count
            if not (has_one_count and acts_again):
                raise InputError(
                    f"{place} has a second {name:.60}, so the table may be of several policies or of one team. If "
                    f"each {name:.60} played episodes of its own, give {flag('split-by', name)}. If they played "
                    f"together and their rows add up, give {flag('ignore', *self._second_actors)}"
                )

    def _counts_up_from_one_start(self, name: str) -> bool:
        """Whether this count of steps starts alike in every episode, and rises with each row."""
        pace = self._paces[name]
        firsts = self._firsts[name][: len(self._names)]
        return bool(pace.most >= pace.least > 0 and (firsts == firsts[0]).all())

    @property
    def is_interleaved(self) -> bool:
        return self._first_return is not None

    def shows_single_episodes(self) -> bool:
        """Whether a column shows each name to be one episode with one row for each step."""
        count = len(self._names)
        if any(pace.is_steady or self._counts_up_from_one_start(name) for name, pace in self._paces.items()):
            return True
        ended = np.count_nonzero(self._has_ended[:count])
        return bool(self._marked_rows == ended >= _MOSTLY * count)

    def would_show_restart(self) -> bool:
        """Whether a column would have shown two episodes under one name. A clock would not, nor a rare mark."""
        count = len(self._names)
        for name, moved_on_at in self._moved_on_at.items():
            firsts = self._firsts[name][:count]
            if (firsts == firsts[0]).all() and (moved_on_at[:count] < _NEVER).any():
                return True
        return bool(self._has_ended[:count].mean() >= _MOSTLY)

    def _note_runs(self, episodes: Array, is_start: Array, rows: Array) -> None:
        starts = np.flatnonzero(is_start)
        if self._first_return is None:
            # Until an episode comes back, each run is a new one, and so its index is the count of runs above it.
            returns = np.flatnonzero(episodes[starts] != self._runs + np.arange(len(starts)))
            if len(returns):
                place = starts[returns[0]]
                self._first_return = _Return(episodes[place], rows[place], self._rows + place, self._runs + returns[0])
        self._rows += len(episodes)
        self._runs += len(starts)
        self._last_episode = episodes[-1]

    def _differs_from_first(self, name: str, values: Array, episodes: Array) -> Array:
        """Return which values differ from the first of their episode."""
        if name not in self._firsts:
            self._firsts[name] = np.full(self._max_episodes, np.nan)
        firsts = self._firsts[name]
        is_new = np.isnan(firsts[episodes])
        new_episodes, places = np.unique(episodes[is_new], return_index=True)
        firsts[new_episodes] = values[is_new][places]
        return values != firsts[episodes]

    def _check_counter(self, name: str, counts: Array, episodes: Array, rows: Array) -> None:
        """Refuse a count that leaves its episode's first value and comes back to it. Each agent may have a row."""
        is_given = ~np.isnan(counts)
        episodes = episodes[is_given]
        rows = rows[is_given]
        self._paces.setdefault(name, _Pace()).add(episodes, counts[is_given])
        is_later = self._differs_from_first(name, counts[is_given], episodes)
        if name not in self._moved_on_at:
            self._moved_on_at[name] = np.full(self._max_episodes, _NEVER)
        moved_on_at = self._moved_on_at[name]
        np.minimum.at(moved_on_at, episodes[is_later], rows[is_later])
        starts_again = ~is_later & (rows > moved_on_at[episodes])
        self._refuse_any(starts_again, episodes, rows, f"starts again at its first {name}", [name])

    def _has_second_label(self, name: str, column: Any, episodes: Array) -> Array:
        """Return which cells are not blank, and differ from the first such cell of their episode."""
        is_given = ~cells.is_blank(column)
        encoded = cells.texts(column).filter(is_given).dictionary_encode()
        codes = np.array([hash(text) % 2**52 for text in encoded.dictionary.to_pylist()], np.float64)
        differs = np.zeros(len(episodes), np.bool_)
        differs[is_given] = self._differs_from_first(name, codes[encoded.indices.to_numpy()], episodes[is_given])
        return differs

    def _check_origin(self, name: str, column: Any, episodes: Array, rows: Array) -> None:
        differs = self._has_second_label(name, column, episodes)
        self._refuse_any(differs, episodes, rows, f"has a second {name}", [name], name)

    def _note_actors(self, name: str, column: Any, episodes: Array, rows: Array) -> None:
        differs = self._has_second_label(name, column, episodes)
        self._rows_of_first_actors[name] += int(np.count_nonzero(~differs))
        if differs.any() and name not in self._second_actors:
            place = differs.argmax()
            self._second_actors[name] = self._place(episodes[place], rows[place])

    def _check_ends(self, ends: dict[str, Array], is_start: Array, episodes: Array, rows: Array) -> None:
        """Refuse an episode's second end. Neighbouring rows may mark the same one, as a team's agents do."""
        is_end = np.any([*ends.values()], axis=0)
        follows_end = np.append(self._was_last_row_end, is_end[:-1]) & ~is_start
        self._was_last_row_end = is_end[-1]
        self._marked_rows += int(np.count_nonzero(is_end))
        places = np.flatnonzero(is_end & ~follows_end)
        ending, first_places = np.unique(episodes[places], return_index=True)
        is_second = np.ones(len(places), np.bool_)
        is_second[first_places] = self._has_ended[ending]
        self._has_ended[ending] = True
        self._refuse_any(is_second, episodes[places], rows[places], "ends a second time", [*ends])

    def _refuse_any(
        self, is_wrong: Array, episodes: Array, rows: Array, what: str, columns: list[str], origin: str | None = None
    ) -> None:
        if is_wrong.any():
            place = is_wrong.argmax()
            origin = origin or next(iter(self._second_actors), "COLUMN")
            raise InputError(
                f"{self._place(episodes[place], rows[place])} {what}, so two episodes seem to share that name. Tell "
                f"them apart with {flag('split-by', origin)}, or give each a name of its own. If they are one, give "
                f"{flag('ignore', *columns)}"
            )

    def _place(self, episode: int, row: int) -> str:
        return f"{self._path}, row {row}: the episode {list(self._names)[episode]!r:.60}"
