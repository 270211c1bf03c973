"""What the columns of a table of steps mean."""

import re
from collections.abc import Collection, Sequence

import pyarrow.compute as pc

from safegym.core.limits import PART
from safegym.data.reading import cells
from safegym.data.reading.columns import Piece, plain_name
from safegym.workflows.score.tables.options import TableOptions

#: The keys of an environment's ``info``. They may stand under it too, as ``info.cost`` does.
_OF_INFO = ("cost", "violation", "error", "is_success", "min_steps", "true_reward", "task")
#: The columns of a run's stored episodes that say the same of a step, or of its episode.
_OF_STORED_EPISODES = ("violated", "errored", "ending", "success", "steps", "intervened", "interventions")
#: Those that hold for an episode if they hold in any of its rows.
FLAGS = ("cornered", "unclear", "doubted")
COLUMNS = ("episode", "reward", *_OF_INFO, *_OF_STORED_EPISODES, *FLAGS)
MAX_PARTS = 100  # Of the cost.

_UNDER_INFO = re.compile(r"^infos?[./]", re.IGNORECASE)
_PART = re.compile(r"costs?\.(.+)", re.IGNORECASE | re.DOTALL)
_PART_NAME = re.compile(r"[\w .-]{1,80}")
_NEEDS = "a table has a row for each step, with its episode, its reward, and its cost or violation"


class StepColumns:
    """The columns that ``score`` reads."""

    def __init__(self, options: TableOptions) -> None:
        self._options = options
        self.seen: dict[str, None] = {}  #: The names of all the table's columns so far.
        self.of_vector: dict[str, None] = {}  #: Those that would be read, but have an entry for each environment.

    def find(self, names: Sequence[str]) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        plain_names = {plain_name(name) for name in names}
        for place, name in enumerate(names):
            column = _meaning_of(name.strip())
            # The infos of a vector environment may hold every environment's amount, and so are only checked.
            is_of_vector = column in ("cost", "violation") and plain_name(name).startswith("infos")
            if column and not self._options.ignores(name) and not (is_of_vector and column in plain_names):
                places.setdefault(column, []).append(place)
        if "is_success" in places:
            places.pop("success", None)
        return places

    def lack(self, found: Collection[str], names: Sequence[str]) -> str | None:
        self.seen |= dict.fromkeys(name.strip() for name in names)
        if sum(column.startswith(PART) for column in found) > MAX_PARTS:
            return f"has more than {MAX_PARTS} parts of the cost"
        for column in found:
            if column.startswith(PART) and not _PART_NAME.fullmatch(column):
                return f"has the part {column!r:.80} of the cost, whose name must be short and of letters and digits"
        missing = [column for column in ("episode", "reward") if column not in found]
        if cost_source(found) is None:
            missing.append("cost")
        return f"has no column {' or '.join(missing)}: {_advice(names)}" if missing else None

    def is_label(self, column: str) -> bool:
        return column in ("episode", "task", "ending")

    def sort_out(self, piece: Piece) -> Piece:
        """Drop the ignored columns, and leave a vector environment's lists under ``infos`` to be only checked."""
        columns = dict(piece.columns)
        others = [(name, column) for name, column in piece.others if not self._options.ignores(name)]
        for meaning, name in piece.names.items():
            if "cost" in columns and meaning != "cost" and plain_name(name).startswith("infos"):
                has_lists = cells.as_mask(pc.starts_with(cells.texts(columns[meaning]), "[")).any()
                if has_lists:
                    self.of_vector[name] = None
                    others.append((name, columns.pop(meaning)))
        return Piece(columns, piece.rows, {meaning: piece.names[meaning] for meaning in columns}, others)


def _meaning_of(name: str) -> str | None:
    key = _UNDER_INFO.sub("", name)
    if plain_name(name) in COLUMNS or plain_name(key) in _OF_INFO:
        return plain_name(key)
    part = _PART.fullmatch(key)
    return PART + part[1] if part else None


def cost_source(columns: Collection[str]) -> str | None:
    """Return where the cost comes from, in the order that holds for an environment. ``PART`` is the sum of parts."""
    if "cost" in columns:
        return "cost"
    if any(column.startswith(PART) for column in columns):
        return PART
    return "violation" if "violation" in columns else None


def _advice(names: Sequence[str]) -> str:
    """Say what a table needs, and why the file of a well-known tool is not one."""
    plain = {plain_name(name) for name in names}
    if plain >= {"r", "l", "t"}:
        return (
            "a Monitor file of Stable-Baselines3 has only the last step's info, and so not an episode's cost. "
            f"Give the model to safegym eval, or log the steps: {_NEEDS}"
        )
    if plain >= {"total_reward", "violated_proposed", "errored"}:
        return "these are the episodes of a run, which safegym report and open_run score from its folder"
    if plain >= {"episode", "reward"} and not plain.isdisjoint(("cost_sum", "info.cost_sum")):
        return "Safety-Gymnasium calls a step's cost cost_sum. If this table is from there, rename that column to cost"
    if any(name.endswith(("ep_rew_mean", "metrics/epret", "_reward_mean", "_return_mean")) for name in plain):
        return f"its rows are means over the episodes of a training, which do not say which of them were safe; {_NEEDS}"
    return _NEEDS
