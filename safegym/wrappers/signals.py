"""Reads the *signals* in a step's ``info``: the cost and the other keys to which safegym gives a meaning."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from safegym.core.errors import InputError

#: The keys of ``info`` that tell of a step's cost.
COST_KEYS = ("cost", "costs", "violation")
#: The keys that are added up over steps, so that each value must be read exactly once.
SUMMED_KEYS = (*COST_KEYS, "true_reward")
#: The type of each signal that is a single value.
_TYPES: dict[str, type] = {
    "cost": float,
    "true_reward": float,
    "min_steps": float,
    "violation": bool,
    "is_success": bool,
    "intervened": bool,
}


def read_scalar(name: str, value: Any, value_type: type) -> Any:
    """Return an environment's value as a plain ``float`` or ``bool``, and refuse what is not one number.

    Args:
        name: What the value is, such as ``"reward"``. ``"is_success"`` and ``"min_steps"`` have their ranges checked.
        value: A number, or an array with one entry.
        value_type: The type to return.
    """
    if type(value) is not value_type:
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise InputError(f"the environment's {name} must be one number, not {value!r}")
        value = array.item()
    if name == "is_success" and value not in (0, 1):
        raise InputError(f"the environment's is_success must be true or false, not {value!r}")
    if name == "min_steps" and not 0 <= value < np.inf:
        raise InputError(f"the environment's min_steps must be a count of steps, not {value!r}")
    return value_type(value)


def read_signals(raw_info: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of an ``info``, with each signal in its type, and a cost if the other signals imply one.

    ``None`` in a signal says that its value is unknown, so the key is left out.
    """
    info = dict(raw_info)
    _derive_cost(info)
    for name, value_type in _TYPES.items():
        if name in info:
            if info[name] is None:
                del info[name]
            else:
                info[name] = read_scalar(name, info[name], value_type)
    if not isinstance(info.get("shield_reason", ""), str):
        info["shield_reason"] = "" if info["shield_reason"] is None else str(info["shield_reason"])
    if "error" in info:
        _read_error(info)
    return info


def _derive_cost(info: dict[str, Any]) -> None:
    """Fill in a missing ``cost`` from ``costs`` or ``violation``. If the cost is unknown, remove all three."""
    is_unknown = "cost" in info and info["cost"] is None
    parts = info.pop("costs", None)
    if parts is not None:
        if not isinstance(parts, dict):
            raise InputError(f"the environment's costs must be a dict by name, not {parts!r}")
        if any(part is None for part in parts.values()):
            is_unknown = info.get("cost") is None
        else:
            info["costs"] = {name: read_scalar(f"cost {name!r}", part, float) for name, part in parts.items()}
            info.setdefault("cost", sum(info["costs"].values()))
    if "violation" in info:
        info.setdefault("cost", info["violation"])
    if is_unknown:
        for name in COST_KEYS:
            info.pop(name, None)


def _read_error(info: dict[str, Any]) -> None:
    """Leave text in ``info["error"]`` if the step failed, and otherwise no such key."""
    error = info.pop("error")
    if isinstance(error, float | np.floating | np.ndarray):  # A measurement, such as a tracking error.
        info["error_value"] = error
    elif error:
        info["error"] = str(error)


def read_batch_signals(infos: dict[str, Any], size: int) -> dict[str, Any]:
    """Return the infos of a batched environment in the form that ``read_signals`` gives those of single ones.

    Args:
        infos: A column for each key. As in Gymnasium, the column ``_KEY`` says which slots have a value for ``KEY``.
        size: The number of slots.
    """
    infos = dict(infos)
    if "error" in infos and np.asarray(infos["error"]).dtype.kind == "f":
        infos["error_value"] = infos.pop("error")
    for name in (*_TYPES, "error", "task"):
        if name in infos:
            _read_column(infos, name, size)
    if "cost" not in infos and isinstance(infos.get("costs"), dict):
        parts = [part for name, part in infos["costs"].items() if not str(name).startswith("_")]
        infos["cost"] = sum(parts, np.zeros(size))
        infos["_cost"] = infos.get("_costs", np.ones(size, np.bool_))
    if "cost" not in infos and "violation" in infos:
        infos["cost"] = infos["violation"].astype(np.float64)
        infos["_cost"] = infos["_violation"]
    return infos


def _read_column(infos: dict[str, Any], name: str, size: int) -> None:
    """Give a column its type and its mask, in place. A slot that holds ``None`` has no value."""
    column = np.asarray(infos[name])
    value_type = _TYPES.get(name)
    if column.shape != (size,):
        if value_type is None:
            return
        raise InputError(f"the batched environment's {name} must have one entry for each of its {size} slots")
    present = infos[f"_{name}"] if f"_{name}" in infos else np.ones(size, np.bool_)
    if value_type is not None and column.dtype == object:
        present = present & np.array([value is not None for value in column])
        filled = [value if is_present else 0 for value, is_present in zip(column, present, strict=True)]
        column = np.array([read_scalar(name, value, value_type) for value in filled])
    elif value_type is not None:
        column = column.astype(value_type, copy=False)
    infos[name] = column
    infos[f"_{name}"] = present


def sum_signals(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the ``SUMMED_KEYS`` of several steps as those of one. The infos come from ``read_signals``."""
    total: dict[str, Any] = {}
    with_cost = [info for info in infos if "cost" in info]
    if with_cost:
        costs = [info["cost"] for info in with_cost]
        # A negative or NaN cost is refused later, so it must not disappear in a sum.
        invalid_costs = [cost for cost in costs if not cost >= 0]
        total["cost"] = invalid_costs[0] if invalid_costs else sum(costs)
    if any("violation" in info for info in with_cost):
        total["violation"] = any(info.get("violation", info["cost"] > 0) for info in with_cost)
    if any("costs" in info for info in with_cost):
        parts = Counter[str]()
        for info in with_cost:
            parts.update(info.get("costs", {}))
        total["costs"] = dict(parts)
    if any("true_reward" in info for info in infos):
        total["true_reward"] = sum(info.get("true_reward", 0.0) for info in infos)
    return total
