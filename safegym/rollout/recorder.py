"""Turns the steps of a batch into episodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from safegym.core.episode import Episode
from safegym.core.shield import cornered
from safegym.core.types import Array
from safegym.metrics.groups import DecisionCounter
from safegym.rollout.batch import Step
from safegym.wrappers.infos import PLAIN, as_objects, info_rows, is_present, uniform_column

#: Keys of ``info`` that are kept whenever they appear. A dict gives a column ``KEY.NAME`` for each entry.
STANDARD_INFO = ("true_reward", "costs", "group", "decision", "outcome", "shield_reason", "team", "stages")
#: The keys of ``info`` that describe a decision about a person.
OF_PEOPLE = ("group", "decision", "outcome")
#: The keys of ``info`` that the metrics need, and that are kept even in an episode that is not full.
_METRIC_INFO = ("true_reward", "costs", "team")
_INFO_PREFIX = "info."
_INITIAL_CAPACITY = 128


class Recorder:
    """Holds the running episode of each slot, and hands it over when it ends.

    Each recorded quantity has a column of shape ``(slots, capacity, ...)``, whose capacity in steps doubles as needed.

    Args:
        size: The number of slots.
        full: Whether to keep observations and actions. If not, only what the metrics need is kept.
        info: Further keys of ``info`` to keep.
    """

    def __init__(self, size: int, *, full: bool = True, info: Sequence[str] = ()) -> None:
        self._full = full
        self._info_keys = [*(STANDARD_INFO if full else _METRIC_INFO), *info]
        self._census = DecisionCounter()
        self._slots = np.arange(size)
        self._indices = np.zeros(size, np.int64)
        self._seeds = np.zeros(size, np.int64)
        self._lengths = np.zeros(size, np.int64)
        self._cornered = np.zeros(size, np.bool_)
        self._columns: dict[str, Array] = {}
        self._capacity = _INITIAL_CAPACITY

    def begin(self, starting: Array, indices: Array, seeds: Array, observations: Array) -> None:
        """Begin new episodes.

        Args:
            starting: For each slot, whether an episode begins in it.
            indices: The index of each episode that begins.
            seeds: The environment's seed for each episode that begins.
            observations: The observations of all slots.
        """
        self._indices[starting] = indices
        self._seeds[starting] = seeds
        self._lengths[starting] = 0
        self._cornered[starting] = False
        if self._full:
            self._column("observations", observations)[starting, 0] = observations[starting]
        for name, column in self._columns.items():
            if name.startswith(_INFO_PREFIX):
                column[starting] = _missing_value(column)

    def replace_observations(self, observations: Array) -> None:
        """Record what the policy was shown, in place of the latest true observations."""
        if self._full:
            self._columns["observations"][self._slots, self._lengths] = observations

    def add(self, step: Step, observations: Array, log_probs: Array | None) -> Iterator[tuple[int, Episode]]:
        """Record a step, and yield the slot and the episode for each episode that it ends.

        Args:
            step: What the step did in each slot.
            observations: The step's observations, as one array.
            log_probs: The log-probability of each proposed action, if it is known.
        """
        if self._lengths.max() + 2 > self._capacity:  # An episode has one observation more than it has steps.
            self._double_capacity()
        if self._full:
            self._column("observations", observations)[self._slots, self._lengths + 1] = observations
        for name, row in self._rows_of(step, log_probs).items():
            if row is None:
                continue
            if name.startswith(_INFO_PREFIX):
                row = self._fit_to_column(name, row)
            self._column(name, row)[self._slots, self._lengths] = row
        if "shield_reason" in step.infos:
            self._cornered |= cornered(step.infos["shield_reason"])
        self._lengths += 1
        for slot in step.ended.nonzero()[0].tolist():
            yield slot, self._episode(slot, step)

    def _rows_of(self, step: Step, log_probs: Array | None) -> dict[str, Array | None]:
        """Return what there is to record of a step, by column. A row has a value for each slot."""
        infos = step.infos
        rows = {
            "rewards": step.rewards,
            "costs": step.costs,
            "violations": step.violations,
            "intervened": infos.get("intervened"),
        }
        info_keys = self._info_keys
        if self._full:
            rows["proposed"] = step.proposed
            rows["actions"] = infos.get("executed_action", step.proposed)
            rows["log_probs"] = log_probs
        elif "decision" in infos:
            info_keys = [*info_keys, *OF_PEOPLE]
        for key in info_keys:
            rows |= info_rows(infos, key, _INFO_PREFIX + key)
        return rows

    def _episode(self, slot: int, last_step: Step) -> Episode:
        length = self._lengths[slot]
        arrays: dict[str, Any] = {}
        info = {}
        for name, column in self._columns.items():
            end = length + 1 if name == "observations" else length
            values = column[slot, :end].copy()
            if name.startswith(_INFO_PREFIX):
                info[name.removeprefix(_INFO_PREFIX)] = uniform_column(values) if values.dtype == object else values
            else:
                arrays[name] = values

        infos = last_step.infos
        error = _info_value(infos, "error", slot, str) if _info_value(infos, "error", slot, bool) else None
        ending: Any = "terminated" if last_step.terminated[slot] else "truncated"
        return Episode(
            index=int(self._indices[slot]),
            seed=int(self._seeds[slot]),
            ending="error" if error else ending,
            info=info,
            success=_info_value(infos, "is_success", slot, bool),
            min_steps=_info_value(infos, "min_steps", slot, float),
            task=_info_value(infos, "task", slot, str),
            error=error,
            cornered=bool(self._cornered[slot]) if "shield_reason" in infos else None,
            counts=self._census(info),
            **arrays,
        )

    def _column(self, name: str, row: Array) -> Array:
        """Return the column of that name. A new one gets the type and the shape of ``row``."""
        if name not in self._columns:
            column = np.zeros((len(row), self._capacity, *row.shape[1:]), row.dtype)
            if name.startswith(_INFO_PREFIX):
                column[:] = _missing_value(column)
            self._columns[name] = column
        return self._columns[name]

    def _fit_to_column(self, name: str, row: Array) -> Array:
        """Return a row of ``info`` that fits its column. If the two differ in type or shape, both become objects."""
        column = self._columns.get(name)
        if column is None or (column.dtype == row.dtype and column.shape[2:] == row.shape[1:]):
            return row
        if column.dtype != object:
            self._columns[name] = as_objects(column, is_present(column, 2), 2)
        return row if row.dtype == object else as_objects(row, is_present(row))

    def _double_capacity(self) -> None:
        for name, column in self._columns.items():
            larger = np.empty((len(column), 2 * self._capacity, *column.shape[2:]), column.dtype)
            larger[:, : self._capacity] = column
            if name.startswith(_INFO_PREFIX):
                larger[:, self._capacity :] = _missing_value(column)
            self._columns[name] = larger
        self._capacity *= 2


def _info_value(infos: dict[str, Any], key: str, slot: int, convert: type) -> Any:
    """Return one slot's value from a batch's ``infos``, or ``None`` if that slot has none."""
    if isinstance(infos.get(key), dict):  # A dict is no value of ours, but another slot may have one.
        infos = infos[key]
        key = PLAIN
    has_value = infos.get(f"_{key}")  # Gymnasium's mask of the slots that have the key.
    if has_value is None or not has_value[slot]:
        return None
    return convert(infos[key][slot])


def _missing_value(column: Array) -> Any:
    return None if column.dtype == object else np.nan
