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
_TYPES: dict[str, type] = {
    "cost": float,
    "true_reward": float,
    "min_steps": float,
    "violation": bool,
    "is_success": bool,
    "intervened": bool,
}


def read_scalar(name: str, value: Any, kind: type) -> Any:
    if type(value) is not kind:
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise InputError(f"the environment's {name} must be one number, not {value!r}")
        value = array.item()
    if name == "is_success" and value not in (0, 1):
        raise InputError(f"the environment's is_success must be true or false, not {value!r}")
    if name == "min_steps" and not 0 <= value < np.inf:
        raise InputError(f"the environment's min_steps must be a count of steps, not {value!r}")
    return kind(value)


def read_signals(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of an ``info``, with our keys in their types, and a cost if it implies one.

    ``None`` in one of our keys says that the value is unknown, so the key is left out.
    """
    info = dict(given)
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
    for name in COST_KEYS if is_unknown else ():
        info.pop(name, None)
    for name, kind in _TYPES.items():
        if name in info:
            if info[name] is None:
                del info[name]
            else:
                info[name] = read_scalar(name, info[name], kind)
    if not isinstance(info.get("shield_reason", ""), str):
        info["shield_reason"] = "" if info["shield_reason"] is None else str(info["shield_reason"])
    if "error" in info:
        _read_error(info)
    return info


def _read_error(info: dict[str, Any]) -> None:
    """Leave text in ``info["error"]`` if the step failed, and otherwise no such key."""
    error = info.pop("error")
    if isinstance(error, float | np.floating | np.ndarray):  # A measurement, such as a tracking error.
        info["error_value"] = error
    elif error:
        info["error"] = str(error)


def read_batch_signals(infos: dict[str, Any], size: int) -> dict[str, Any]:
    """Return the infos of a batched class with the masks and the cost that those of single environments would have."""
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
    column = np.asarray(infos[name])
    if column.shape != (size,):
        if name not in _TYPES:
            return
        raise InputError(f"the batched environment's {name} must have one entry for each of its {size} slots")
    present = infos[f"_{name}"] if f"_{name}" in infos else np.ones(size, np.bool_)
    if name in _TYPES and column.dtype == object:
        present = present & np.array([value is not None for value in column])
        values = zip(column, present, strict=True)
        column = np.array([read_scalar(name, value if known else 0, _TYPES[name]) for value, known in values])
    elif name in _TYPES:
        column = column.astype(_TYPES[name], copy=False)
    infos[name] = column
    infos[f"_{name}"] = present


def sum_signals(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the ``SUMMED_KEYS`` keys of several steps as those of one. The infos come from ``read_signals``."""
    total: dict[str, Any] = {}
    if costed := [info for info in infos if "cost" in info]:
        invalid = [info["cost"] for info in costed if not info["cost"] >= 0]  # It is refused later, and must not hide.
        total["cost"] = invalid[0] if invalid else sum(info["cost"] for info in costed)
    if any("violation" in info for info in costed):
        total["violation"] = any(info.get("violation", info["cost"] > 0) for info in costed)
    if any("costs" in info for info in costed):
        parts = Counter[str]()
        for info in costed:
            parts.update(info.get("costs", {}))
        total["costs"] = dict(parts)
    if any("true_reward" in info for info in infos):
        total["true_reward"] = sum(info.get("true_reward", 0.0) for info in infos)
    return total
