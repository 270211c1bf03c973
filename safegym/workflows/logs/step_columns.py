"""What the columns of a table of steps mean."""

import difflib
import functools
import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from safegym.core.limits import PART
from safegym.core.reading.columns import plain_name

#: The keys of an environment's ``info``. They may stand under it too, as ``info.cost`` does.
_OF_INFO = ("cost", "violation", "error", "is_success", "min_steps", "true_reward", "task")
#: The columns of a run's stored episodes that say the same of a step, or of its episode.
_OF_STORED_EPISODES = ("violated", "errored", "ending", "success", "steps", "intervened", "interventions")
#: Those that hold for an episode if they hold in any of its rows.
FLAGS = ("cornered", "unclear", "doubted")
COLUMNS = ("episode", "reward", *_OF_INFO, *_OF_STORED_EPISODES, *FLAGS)
#: A column that is not read, and whose name is nearly that of one on which safety rests, goes by this and its name.
NEAR_MISS = "near "
MAX_FURTHER_COLUMNS = 100  # Of parts of the cost and near misses.

Subject = Literal["cost", "violation", "error"]
_UNDER_INFO = re.compile(r"^infos?[./]", re.IGNORECASE)
_PART = re.compile(r"costs?\.(.+)", re.IGNORECASE | re.DOTALL)
_PART_NAME = re.compile(r"[\w .-]{1,80}")
_FIELD_OF_ERROR = re.compile(r"(infos?[./])?(error|exception)s?[./]", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_TOTALS = frozenset(("total", "cumulative", "cum", "sum", "episode", "episodic", "ep"))
_QUALIFIERS = _TOTALS | frozenset(
    "is has had any n num number of count flag step info infos metrics safety constraint true real env "  # noqa: SIM905
    "message msg text type code x y".split()
)
_SUBJECTS: dict[str, Subject] = {
    "cost": "cost",
    **dict.fromkeys(("violation", "violated", "unsafe", "harmed"), "violation"),
    **dict.fromkeys(("error", "errored", "err", "exception", "outage", "unparsed"), "error"),
}
_NEEDS = "a table has a row for each step, with its episode, its reward, and its cost or violation"


class NearMiss(NamedTuple):
    """A name such as ``Violations``: what it is about, and whether it may hold a total for the episode so far."""

    subject: Subject
    is_total: bool


@functools.lru_cache(maxsize=4096)
def near_miss(name: str) -> NearMiss | None:
    """Return what a name nearly says. One with a meaning of its own, such as ``td_error``, is no near miss."""
    words = [word.lower() for word in _WORD.findall(name)]
    is_total = not _TOTALS.isdisjoint(words)
    if any(word.startswith("violat") for word in words):
        return NearMiss("violation", is_total)
    if _FIELD_OF_ERROR.match(name):
        return NearMiss("error", is_total)
    stem = "".join(word for word in words if word not in _QUALIFIERS)
    for known, subject in _SUBJECTS.items():
        if abs(len(stem) - len(known)) > 1:
            continue
        is_misspelt = sorted(stem) == sorted(known) or difflib.SequenceMatcher(None, stem, known).ratio() > 0.88
        if is_misspelt or stem == f"{known}s":
            return NearMiss(subject, is_total)
    return None


class StepColumns:
    """The columns that ``score`` reads."""

    def find(self, names: Sequence[str]) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            if column := _meaning_of(name.strip()):
                places.setdefault(column, []).append(place)
        if "is_success" in places:
            places.pop("success", None)
        return places

    def lack(self, found: Collection[str], names: Sequence[str]) -> str | None:
        if len(found) > len(COLUMNS) + MAX_FURTHER_COLUMNS:
            return f"has more than {MAX_FURTHER_COLUMNS} columns about costs, violations and errors"
        for column in found:
            if column.startswith(PART) and not _PART_NAME.fullmatch(column):
                return f"has the part {column!r:.80} of the cost, whose name must be short and of letters and digits"
        missing = [column for column in ("episode", "reward") if column not in found]
        if cost_source(found) is None:
            missing.append("cost")
        return f"has no column {' or '.join(missing)}: {_advice(names)}" if missing else None

    def is_label(self, column: str) -> bool:
        return column in ("episode", "task", "ending")


def _meaning_of(name: str) -> str | None:
    key = _UNDER_INFO.sub("", name)
    if plain_name(name) in COLUMNS or plain_name(key) in _OF_INFO:
        return plain_name(key)
    if part := _PART.fullmatch(key):
        return PART + part[1]
    return NEAR_MISS + name if len(name) < 100 and near_miss(name) else None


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
    if any(name.endswith(("ep_rew_mean", "metrics/epret", "_reward_mean", "_return_mean")) for name in plain):
        return f"its rows are means over the episodes of a training, which do not say which of them were safe; {_NEEDS}"
    return _NEEDS
