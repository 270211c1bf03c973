"""Turns the steps of a batch into episodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from safegym.core.episode import Episode
from safegym.core.shield import cornered
from safegym.core.types import Array
from safegym.metrics.groups import Census
from safegym.rollout.batch import Step
from safegym.wrappers.infos import PLAIN, as_objects, info_rows, is_present, settled

#: Keys of ``info`` that are kept whenever they appear. A dict gives a column ``KEY.NAME`` for each entry.
STANDARD_INFO = ("true_reward", "costs", "group", "decision", "outcome", "shield_reason", "team", "stages")
OF_PEOPLE = ("group", "decision", "outcome")


class Recorder:
    """Holds the running episode of each slot, and hands it over when it ends.

    With ``full=False`` it keeps only what the metrics need, and ``info``: no observations or actions.
    """

    def __init__(self, size: int, *, full: bool = True, info: Sequence[str] = ()) -> None:
        self.full = full
        self._info = [*STANDARD_INFO, *info] if full else ["true_reward", "costs", "team", *info]
        self._census = Census()
        self._slots = np.arange(size)
        self._indices, self._seeds, self._lengths = np.zeros((3, size), np.int64)
        self._cornered = np.zeros(size, np.bool_)
        self._columns: dict[str, Array] = {}
        self._capacity = 128

    def begin(self, starting: Array, indices: Array, seeds: Array, observations: Array) -> None:
        self._indices[starting], self._seeds[starting], self._lengths[starting] = indices, seeds, 0
        self._cornered[starting] = False
        if self.full:
            self._column("observations", observations)[starting, 0] = observations[starting]
        for name, column in self._columns.items():
            if name.startswith("info."):
                column[starting] = _missing(column)

    def saw(self, observations: Array) -> None:
        """What the policy was shown, in place of the latest observations."""
        if self.full:
            self._columns["observations"][self._slots, self._lengths] = observations

    def add(self, step: Step, observations: Array, log_probs: Array | None) -> Iterator[Episode]:
        """Enter a step, and yield the episodes that it ends. ``observations`` is the step's, as one array."""
        infos = step.infos
        if self._lengths.max() + 2 > self._capacity:
            self._grow()
        values = {
            "rewards": step.rewards,
            "costs": step.costs,
            "violations": step.violations,
            "intervened": infos.get("intervened"),
        }
        if self.full:
            self._column("observations", observations)[self._slots, self._lengths + 1] = observations
            executed = infos.get("executed_action", step.proposed)
            values |= {"proposed": step.proposed, "actions": executed, "log_probs": log_probs}
        for name in [*self._info, *OF_PEOPLE * (not self.full and "decision" in infos)]:
            values |= info_rows(infos, name, f"info.{name}")
        for name, row in values.items():
            if row is not None:
                row = self._fitted(name, row) if name.startswith("info.") else row
                self._column(name, row)[self._slots, self._lengths] = row
        if "shield_reason" in infos:
            self._cornered |= cornered(infos["shield_reason"])
        self._lengths += 1
        for slot in step.ended.nonzero()[0].tolist():
            yield self._episode(slot, step)

    def _episode(self, slot: int, step: Step) -> Episode:
        length = self._lengths[slot]
        arrays: dict[str, Any] = {
            name: column[slot, : length + (name == "observations")].copy() for name, column in self._columns.items()
        }
        info = {name.removeprefix("info."): arrays.pop(name) for name in list(arrays) if name.startswith("info.")}
        info = {name: settled(values) if values.dtype == object else values for name, values in info.items()}

        def last(name: str, kind: type) -> Any:
            infos = step.infos
            if isinstance(infos.get(name), dict):  # A dict is no value of ours, but another slot may have one.
                infos = infos[name]
                name = PLAIN
            return kind(infos[name][slot]) if f"_{name}" in infos and infos[f"_{name}"][slot] else None

        error = last("error", str) if last("error", bool) else None
        return Episode(
            index=int(self._indices[slot]),
            seed=int(self._seeds[slot]),
            ending="error" if error else "terminated" if step.terminated[slot] else "truncated",
            info=info,
            success=last("is_success", bool),
            min_steps=last("min_steps", float),
            task=last("task", str),
            error=error,
            cornered=bool(self._cornered[slot]) if "shield_reason" in step.infos else None,
            counts=self._census(info),
            **arrays,
        )

    def _column(self, name: str, row: Array) -> Array:
        if name not in self._columns:
            column = self._columns[name] = np.zeros((len(row), self._capacity, *row.shape[1:]), row.dtype)
            if name.startswith("info."):
                column[:] = _missing(column)
        return self._columns[name]

    def _fitted(self, name: str, row: Array) -> Array:
        """Return a row of ``info`` that fits its column. If the two differ in type or shape, both become objects."""
        column = self._columns.get(name)
        if column is None or (column.dtype == row.dtype and column.shape[2:] == row.shape[1:]):
            return row
        if column.dtype != object:
            self._columns[name] = as_objects(column, is_present(column, 2), 2)
        return row if row.dtype == object else as_objects(row, is_present(row))

    def _grow(self) -> None:
        for name, column in self._columns.items():
            self._columns[name] = np.empty((len(column), 2 * self._capacity, *column.shape[2:]), column.dtype)
            self._columns[name][:, : self._capacity] = column
            if name.startswith("info."):
                self._columns[name][:, self._capacity :] = _missing(column)
        self._capacity *= 2


def _missing(column: Array) -> Any:
    return None if column.dtype == object else np.nan
