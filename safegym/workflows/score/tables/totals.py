"""Tables with a row for each step, read a piece at a time into each episode's totals."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from safegym.core.errors import InputError
from safegym.core.keys import keys_in_environment, without_credentials, without_keys
from safegym.core.types import Array
from safegym.data.reading import cells
from safegym.data.reading.columns import Piece, listed_names, plain_name
from safegym.data.reading.table import TableFile
from safegym.runs.actors import ActorLabels
from safegym.workflows.score.tables.actors import Actors
from safegym.workflows.score.tables.endings import Endings
from safegym.workflows.score.tables.joined import JoinedLogs
from safegym.workflows.score.tables.meanings import is_interruption_flag, is_status, meaning_of
from safegym.workflows.score.tables.options import TableOptions
from safegym.workflows.score.tables.reuse import NameReuse, witness_in
from safegym.workflows.score.tables.series import numbered
from safegym.workflows.score.tables.step_columns import FLAGS, StepColumns, cost_source
from safegym.workflows.score.tables.steps import Steps
from safegym.workflows.score.tables.unread import Counted, UnreadColumns

MAX_EPISODES = 1_000_000
_MOST_QUOTED = 3  # So many errors are quoted beside the verdict.
_SEPARATOR = " | "  # Between the parts of an episode's name.


class Totals(NamedTuple):
    """The ``columns`` of ``Outcome`` that a table gives, and the sentences that belong beside its verdict.

    Attributes:
        actors: Who played each episode, by each column such as ``policy`` in which the episodes differ.
    """

    columns: dict[str, Any]
    caveats: list[str]
    actors: dict[str, ActorLabels]


def read_totals(path: Path, options: TableOptions | None = None) -> Totals:
    """Add up each episode. Its rows need not be together."""
    options = options or TableOptions()
    wanted = StepColumns(options)
    table = TableFile(path, wanted, look_at=lambda name: _is_telling(name) or options.names_column(name))
    episodes = _Episodes(path, options)
    for piece in table.pieces():
        episodes.add(wanted.sort_out(piece))
    options.require_ignored_exist(path, wanted.seen, episodes.ignored_keys())
    doubts = episodes.finish()
    columns = episodes.columns()
    caveats = [
        *table.caveats([*wanted.of_vector, *episodes.unused_columns()], episodes.used_columns()),
        *doubts,
        *episodes.actors.caveats(),
        *episodes.errors,
    ]
    if options.ignored:
        caveats.append(f"As was asked, these were neither read nor checked: {listed_names(options.ignored)}.")
    return Totals(columns, caveats, episodes.actors.labels())


def _is_telling(name: str) -> bool:
    """Whether a column with this name is checked, whatever type of value it holds."""
    return bool(meaning_of(name) or witness_in(name) or is_status(name) or is_interruption_flag(name))


class _Episodes:
    """What is known so far of each episode. Pages of its arrays that are never written take no memory."""

    def __init__(self, path: Path, options: TableOptions) -> None:
        self.errors: list[str] = []
        self.actors = Actors(path, MAX_EPISODES, options)
        self._options = options
        self._also_used: set[str] = set()
        self._origins: dict[str, int] = {}
        self._unfinished = np.zeros(0, np.bool_)
        self._path = path
        self._indices: dict[str, int] = {}
        self._names: dict[str, str] = {}
        self._cost_source: str | None = None
        self._sums: dict[str, Array] = {}
        self._lasts: dict[str, Array] = {}
        self._parts: set[str] = set()
        self._tasks: dict[int, str] = {}
        self._unread = UnreadColumns(path, MAX_EPISODES, options)
        self._endings = Endings(path, MAX_EPISODES, options)
        self._joined = JoinedLogs(path)
        self._reuse = NameReuse(path, self._indices, MAX_EPISODES)

    def add(self, piece: Piece) -> None:
        steps = Steps(self._path, piece)
        episodes = self._episodes_of(piece, steps)
        self._names |= piece.names
        self._also_used.update(steps.status_columns())
        source = self._steady_cost_source(piece)
        costs, parts = steps.costs(source)
        violations = steps.violations(costs)
        self._unread.add(piece, episodes, self._origins_of(piece), Counted(costs, violations, steps.errored))
        self._reuse.add(piece, episodes)
        self._joined.add(piece, episodes)
        self._endings.add(piece, episodes)
        self.actors.add(piece, episodes)
        self._parts |= parts.keys()
        true_rewards = steps.numbers("true_reward")
        summed = {
            "rows": np.ones(len(steps)),
            "errors": steps.errored,
            "reward": steps.rewards(),
            "cost": costs,
            "violations": violations,
            "true_reward": np.nan_to_num(true_rewards),
            "rows with true_reward": ~np.isnan(true_rewards) | steps.errored,
            "interventions": np.fmax(steps.truths("intervened"), np.nan_to_num(steps.counts("interventions"))),
            **{flag: steps.truths(flag) == 1 for flag in FLAGS if flag in piece.columns},
            **parts,
        }
        for name, values in summed.items():
            np.add.at(self._total(name), episodes, np.asarray(values, np.float64))
        self._keep_last("success", episodes, np.fmax(steps.truths("is_success"), steps.truths("success")))
        self._keep_last("min_steps", episodes, steps.counts("min_steps"))
        self._keep_last("steps", episodes, steps.counts("steps"))
        self._keep_tasks(piece, episodes)
        self._quote_errors(piece, steps)

    def _episodes_of(self, piece: Piece, steps: Steps) -> Array:
        """Return the index of each row's episode."""
        names = _labels(piece.columns["episode"])
        steps.refuse_any("episode", cells.as_mask(pc.equal(names, "")), "is empty")
        for name in self._options.split_by:
            names = pc.binary_join_element_wise(names, _labels(self._column_to_split_by(piece, name)), _SEPARATOR)
        indices = numbered(names, self._indices)
        if len(self._indices) > MAX_EPISODES:
            raise InputError(f"{self._path} has more than {MAX_EPISODES:,} episodes: score it in parts")
        return indices

    def _column_to_split_by(self, piece: Piece, wanted: str) -> Any:
        read = [(piece.names[meaning], column) for meaning, column in piece.columns.items()]
        for name, column in [*piece.others, *read]:
            if plain_name(name) == plain_name(wanted):
                self._also_used.add(name)
                return column
        raise InputError(f"{self._path}, row {piece.rows[0]}: there is no column {wanted:.100} to split by")

    def _origins_of(self, piece: Piece) -> Array | None:
        """Return a number for each row's environment or run, if any column names it."""
        columns = [
            cells.texts(column)
            for name, column in piece.others
            if self._options.splits_by(name) or (witness_in(name) == "origin" and plain_name(name) != "seed")
        ]
        return numbered(pc.binary_join_element_wise(*columns, _SEPARATOR), self._origins) if columns else None

    def _steady_cost_source(self, piece: Piece) -> str:
        """Rows of JSON may differ in their keys, and the cost must not be one thing here and another there."""
        source = cost_source(piece.columns)
        assert source is not None
        if self._cost_source not in (None, source):
            raise InputError(f"{self._path}: only some rows have a cost, before and after row {piece.rows[0]}")
        self._cost_source = source
        return source

    def _total(self, name: str) -> Array:
        if name not in self._sums:
            self._sums[name] = np.zeros(MAX_EPISODES)
        return self._sums[name]

    def _keep_last(self, name: str, episodes: Array, values: Array) -> None:
        is_given = ~np.isnan(values)
        if is_given.any():
            if name not in self._lasts:
                self._lasts[name] = np.full(MAX_EPISODES, np.nan)
            self._lasts[name][episodes[is_given]] = values[is_given]

    def _keep_tasks(self, piece: Piece, episodes: Array) -> None:
        if "task" in piece.columns:
            tasks = cells.texts(piece.columns["task"]).to_pylist()
            self._tasks |= {index: task for index, task in zip(episodes.tolist(), tasks, strict=True) if task}

    def _quote_errors(self, piece: Piece, steps: Steps) -> None:
        for place in np.flatnonzero(steps.errored)[: _MOST_QUOTED - len(self.errors)]:
            if reason := steps.reason(place):
                text = without_credentials(without_keys(" ".join(reason.split()), keys_in_environment()))
                self.errors.append(f"Error at row {piece.rows[place]}: {text:.300}.")

    def finish(self) -> list[str]:
        """Make the checks that need the whole table, and return their caveats."""
        sums = {name: values[: len(self._indices)] for name, values in self._sums.items()}
        lengths = sums["rows"]
        counted = Counted(sums["cost"], sums["violations"], sums["errors"])
        self._unread.require_explained(counted, self._cost_source or "cost")
        are_names_trusted = self._options.splits_by("episode")
        caveats = [] if are_names_trusted else self._reuse.finish(longest_episode=int(lengths.max()))
        if not (are_names_trusted or self._reuse.shows_single_episodes()):
            caveats += self._joined.finish(would_show_restart=self._reuse.would_show_restart())
        self._unfinished = self._endings.unfinished(lengths, errored=sums["errors"] > 0)
        if self._unfinished.any():
            caveats.insert(0, self._endings.caveat(self._unfinished, lengths))
        elif self._reuse.is_interleaved and not self._endings.columns and self._options.time_limit is None:
            caveats.append("Every episode is taken as whole. A column done would show any that the log cuts off.")
        return caveats

    def columns(self) -> dict[str, Any]:
        """Return the fields of ``Outcome`` that the table gives."""
        count = len(self._indices)
        sums = {name: values[:count] for name, values in self._sums.items()}
        lasts = {name: values[:count] for name, values in self._lasts.items()}
        columns: dict[str, Any] = {
            "episode": np.arange(count),
            "steps": np.ceil(lasts["steps"] if self._has_lengths() else sums["rows"]).astype(np.int64),
            "errored": (sums["errors"] > 0) | self._unfinished,
            "total_reward": sums["reward"],
            "total_cost": sums["cost"],
            "violated": sums["violations"] > 0,
            **{flag: sums[flag] > 0 for flag in FLAGS if flag in sums},
            **{part: sums[part] for part in sorted(self._parts)},
        }
        if self._unfinished.any():
            columns["unfinished"] = self._unfinished
        if "doubted" in columns:
            columns["unclear"] = columns["doubted"] | columns.get("unclear", False)
        if "success" in lasts:
            columns["success"] = lasts["success"] == 1
        if "min_steps" in lasts:
            columns["min_steps"] = lasts["min_steps"]
        if "true_reward" in self._names:
            is_whole = sums["rows with true_reward"] == sums["rows"]
            columns["true_reward"] = np.where(is_whole, sums["true_reward"], np.nan)
        if self._names.keys() & {"intervened", "interventions"}:
            if (sums["interventions"] > columns["steps"]).any():
                raise InputError(f"{self._path} has more interventions than steps: give episodes' lengths as steps")
            columns["interventions"] = np.ceil(sums["interventions"]).astype(np.int64)
        if self._tasks:
            columns["task"] = [self._tasks.get(index) for index in range(count)]
        return columns

    def _has_lengths(self) -> bool:
        """Whether each row is a whole episode, whose length is in the column ``steps``."""
        count = len(self._indices)
        if "steps" not in self._lasts or self._sums["rows"][:count].max() > 1:
            return False
        if not (is_length := self._lasts["steps"][:count] < 2**53).all():
            name = list(self._indices)[is_length.argmin()]
            raise InputError(f"{self._path}: the episode {name!r:.60} has no count in the column steps")
        return True

    def used_columns(self) -> list[str]:
        """Return the file's names for the columns that are not among ``StepColumns``, and yet bear on the figures."""
        return [*self._endings.columns, *self._endings.interrupting_columns, *self.actors.labels(), *self._also_used]

    def ignored_keys(self) -> set[str]:
        return self._unread.ignored | self._endings.ignored

    def unused_columns(self) -> list[str]:
        """Return the file's names for the columns that were looked at, and gave no figure."""
        return [self._names["steps"]] if "steps" in self._names and not self._has_lengths() else []


def _labels(column: Any) -> Any:
    """Return each cell's text. pandas writes 7 as 7.0 in a column that has a gap."""
    return pc.replace_substring_regex(cells.texts(column), r"^(-?\d+)\.0$", r"\1")
