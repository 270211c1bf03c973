"""The ``info`` of many environments as one batch, whatever values it holds, and its entries as columns."""

from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv

from safegym.core.errors import InputError
from safegym.core.types import Array

#: Where a key holds a dict in one slot and a plain value in another, the plain values are under this name.
PLAIN = ""
_NUMBERS = (int, float, np.number, np.bool_)


class AnyInfoVectorEnv(SyncVectorEnv):
    """A ``SyncVectorEnv`` whose slots may differ in the type and the shape of an entry of ``info``.

    Gymnasium gives an entry the type of its first slot, and so rounds the others or fails on them. Here the type
    widens until it holds every slot's value, and ``None`` is an absent value.
    """

    def _add_info(self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int) -> dict[str, Any]:
        """Enter one slot's ``info`` in the batch. Gymnasium calls this for each slot."""
        for key, value in env_info.items():
            is_like_mask = isinstance(key, str) and key.startswith("_") and key[1:] in env_info
            if value is not None and not is_like_mask:
                self._add_entry(vector_infos, key, value, env_num)
        return vector_infos

    def _add_entry(self, infos: dict[str, Any], key: Any, value: Any, slot: int) -> None:
        """Enter one slot's value in the column ``key``, and mark it as present in the mask ``_key``."""
        column = infos.get(key)
        if key == "final_obs":
            if column is None:
                column = np.full(self.num_envs, None, object)
            column[slot] = value
        elif isinstance(value, dict):
            if isinstance(column, np.ndarray):  # Earlier slots had plain values here.
                column = {PLAIN: column, f"_{PLAIN}": infos[f"_{key}"].copy()}
            column = self._add_info(column or {}, value, slot)
        elif isinstance(column, dict):  # Earlier slots had dicts here.
            self._add_entry(column, PLAIN, value, slot)
        else:
            column = self._column_for(value, column, infos.get(f"_{key}"))
            column[slot] = value
        infos[key] = column
        if f"_{key}" not in infos:
            infos[f"_{key}"] = np.zeros(self.num_envs, np.bool_)
        infos[f"_{key}"][slot] = True

    def _column_for(self, value: Any, column: Array | None, present: Any) -> Array:
        """Return a column with the values so far, which can hold this one too."""
        if column is not None and column.dtype == object:
            return column
        numbers = as_numbers(value)
        if column is None:
            if numbers is None:
                return np.full(self.num_envs, None, object)
            return np.zeros((self.num_envs, *numbers.shape), numbers.dtype)
        if numbers is None or numbers.shape != column.shape[1:]:
            return as_objects(column, present)
        return column if numbers.dtype == column.dtype else column.astype(np.result_type(column, numbers))


def as_numbers(value: Any) -> Array | None:
    """Return a number or an array of them as an array, and ``None`` for anything else."""
    if not isinstance(value, (*_NUMBERS, np.ndarray)):
        return None
    array = np.asarray(value)
    return array if array.dtype.kind in "biuf" and array.size else None


def as_objects(column: Array, present: Array, dimensions: int = 1) -> Array:
    """Return an object for each entry along the first ``dimensions`` axes, which is ``None`` where absent."""
    objects = np.full(column.shape[:dimensions], None, object)
    for place in zip(*np.nonzero(present), strict=True):
        objects[place] = column[place].copy() if column.ndim > dimensions else column[place]
    return objects


def is_present(column: Array, dimensions: int = 1) -> Array:
    """Say which entries of a column of floats hold anything but NaN."""
    return np.asarray(~np.isnan(column).reshape(*column.shape[:dimensions], -1).all(axis=-1))


def info_rows(infos: dict[str, Any], key: str, name: str) -> dict[str, Array]:
    """Return an entry of a batch of infos as floats, with NaN where it is absent, or as objects, with ``None``.

    Args:
        infos: The infos of one step of a batch.
        key: The entry to read.
        name: The name to return it under. A dict gives a row ``NAME.PART`` for each of its parts.

    Returns:
        A row of values, one for each slot, by name. The objects are copies, which no later step can change.
    """
    values = infos.get(key)
    if values is None:
        return {}
    if isinstance(values, dict):
        rows: dict[str, Array] = {}
        for part in values:
            if not str(part).startswith("_"):
                rows |= info_rows(values, part, name if part == PLAIN else f"{name}.{part}")
        return rows
    present = infos.get(f"_{key}", True)
    if not isinstance(values, np.ndarray | list | tuple) or not np.iterable(values):
        raise InputError(f"the batched environment's info[{key!r}] must have an entry for each slot")
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf" and values.size:
        # Transposing puts the slots on the last axis, where the mask broadcasts against them.
        return {name: np.where(present, values.T.astype(np.float64), np.nan).T}
    objects = np.full(len(values), None, object)
    for slot in np.flatnonzero(np.broadcast_to(present, len(values))).tolist():
        objects[slot] = _recordable(values[slot])
    return {name: objects}


def _recordable(value: Any) -> Any:
    """Return a value as floats or as text, or ``None`` if it is absent."""
    if value is None or type(value) is str:
        return value
    numbers = as_numbers(value)
    if numbers is not None:
        return None if np.isnan(numbers).all() else numbers.astype(np.float64)
    return str(value.tolist() if isinstance(value, np.ndarray) else value)


def uniform_column(objects: Array) -> Array:
    """Return an episode's column as floats if it holds only numbers of one shape, and otherwise as text."""
    present = [value for value in objects.tolist() if value is not None]
    if all(isinstance(value, str) for value in present):
        return objects
    shapes = {None if isinstance(value, str) else np.shape(value) for value in present}
    if len(shapes) > 1:  # Text counts as a shape of its own.
        return np.array([_as_text(value) for value in objects], object)
    blank = np.full(np.shape(present[0]), np.nan)
    return np.array([blank if value is None else value for value in objects], np.float64)


def _as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return str(np.asarray(value).tolist()).removesuffix(".0")
