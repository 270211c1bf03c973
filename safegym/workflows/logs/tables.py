"""Tables with a row for each step, read a piece at a time into each episode's totals."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from safegym.core.errors import InputError
from safegym.core.protocols import Array
from safegym.workflows.logs.pieces import Wanted, numbers_of, pieces, refuse, texts, unreadable

COLUMNS = ("episode", "reward", "cost", "is_success", "min_steps")
MAX_EPISODES = 1_000_000
_WANTED = Wanted({name: name for name in COLUMNS}, COLUMNS[:3], ["episode"], "it needs episode, reward and cost")


def totals(path: Path) -> dict[str, Array]:
    """Columns of ``Outcome``. An episode's rows need not be together; its last one says whether it succeeded."""
    sums, present = _Totals(path), set[str]()
    with unreadable(path):
        for columns, rows in pieces(path, _WANTED):
            present |= columns.keys()
            sums.add(columns, rows)
    return sums.columns(present)


class _Totals:
    def __init__(self, path: Path) -> None:
        self._path, self._indices = path, dict[str, int]()
        self._sums = np.zeros((3, MAX_EPISODES))  # Steps, reward and cost. Pages that are not used take no memory.
        self._last = np.full((2, MAX_EPISODES), np.nan)  # is_success and min_steps.

    def add(self, columns: dict[str, Any], rows: Array) -> None:
        names = texts(columns["episode"])
        numbers = {
            name: numbers_of(self._path, name, column, rows, name in ("is_success", "cost"))
            for name, column in columns.items()
            if name != "episode"
        }
        unnamed = pc.equal(names, "").to_numpy(zero_copy_only=False)
        used = ~(unnamed & np.isnan(list(numbers.values())).all(axis=0))  # All but empty rows.
        success, min_steps = (numbers.get(name, np.full(len(rows), np.nan)) for name in COLUMNS[3:])
        for name, wrong, why in (
            ("episode", unnamed, "is empty"),
            ("reward", ~np.isfinite(numbers["reward"]), "must be a finite number"),
            ("cost", ~np.isfinite(numbers["cost"]), "must be a finite number: write 0 for a safe step"),
            *((name, np.abs(numbers[name]) > 1e100, "is beyond the limit of 1e100") for name in ("reward", "cost")),
            ("cost", numbers["cost"] < 0, "is negative, and would cancel real costs"),
            ("is_success", ~(np.isin(success, (0, 1)) | np.isnan(success)), "must be true or false"),
            ("min_steps", (min_steps < 0) | np.isinf(min_steps), "must be a count of steps"),
        ):
            if (wrong := wrong & used).any():
                refuse(self._path, name, columns[name], rows, int(wrong.argmax()), why)
        encoded = names.filter(used).dictionary_encode()
        own = np.array(
            [self._indices.setdefault(name, len(self._indices)) for name in encoded.dictionary.to_pylist()], np.int64
        )
        if len(self._indices) > MAX_EPISODES:
            raise InputError(f"{self._path} has more than {MAX_EPISODES:,} episodes: score it in parts")
        local = encoded.indices.to_numpy()
        for total, values in zip(self._sums, (None, numbers["reward"][used], numbers["cost"][used]), strict=True):
            total[own] += np.bincount(local, values, len(own))
        for last, values in zip(self._last, (success[used], min_steps[used]), strict=True):
            last[own[local[~np.isnan(values)]]] = values[~np.isnan(values)]

    def columns(self, present: set[str]) -> dict[str, Array]:
        if not (count := len(self._indices)):
            raise InputError(f"{self._path} has no rows")
        (steps, reward, cost), (success, min_steps) = self._sums[:, :count], self._last[:, :count]
        return {
            "episode": np.arange(count),
            "steps": steps.astype(np.int64),
            "errored": np.zeros(count, np.bool_),
            "total_reward": reward,
            "total_cost": cost,
            "violated": cost > 0,
            **({} if np.isnan(success).all() else {"success": success == 1}),
            **({"min_steps": min_steps} if "min_steps" in present else {}),
        }
