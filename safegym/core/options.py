"""Options: checked against a config dataclass, and sorted by whom they are for."""

import dataclasses
import importlib.util
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from safegym.core.errors import InputError, unknown_name

T = TypeVar("T")


def configure(config_type: type[T], options: Mapping[str, Any], owner: str) -> T:
    """Build a config dataclass from ``options``, checking names, types and ranges."""
    import pydantic  # Costs more than the rest of `import safegym`.

    fields = [entry.name for entry in dataclasses.fields(config_type)]  # type: ignore[arg-type]
    for name in options:
        if name not in fields:
            raise unknown_name(f"{owner} option", name, fields)
    try:
        adapter = pydantic.TypeAdapter(list[config_type], config={"allow_inf_nan": False})  # type: ignore[valid-type]
        return adapter.validate_python([dict(options)])[0]
    except pydantic.ValidationError as error:
        errors = error.errors()  # Of a union's branches, the one whose type was right says most.
        same = [one for one in errors if one["loc"][:2] == errors[0]["loc"][:2]]
        first = min(same, key=lambda one: one["type"].endswith("_type"))
        if isinstance(own := first.get("ctx", {}).get("error"), InputError):
            raise own from None
        name, why = str(first["loc"][1]), first["msg"][0].lower() + first["msg"][1:]
        inner = ".".join(str(part) for part in first["loc"][2:] if isinstance(part, int) or part.isidentifier())
        where = f" at {inner}" if inner and isinstance(options.get(name), list | dict) else ""
        raise InputError(f"{owner} option {name}={options.get(name)!r:.200}{where}: {why}") from None


def added(default: T, *, earlier: T) -> T:
    """A field that some stored runs lack. They resume with ``earlier``, under which they go on as they began."""
    own: dict[str, Any] = {"default_factory": default.copy} if isinstance(default, dict) else {"default": default}
    return field(**own, kw_only=True, metadata={"earlier": earlier})


def earlier_values(config_type: Any) -> dict[str, Any]:
    fields = dataclasses.fields(config_type) if dataclasses.is_dataclass(config_type) else ()
    return {one.name: one.metadata["earlier"] for one in fields if "earlier" in one.metadata}


def check_keywords(function: Callable[..., Any], options: Mapping[str, Any], owner: str) -> None:
    """Refuse options that ``function`` has no parameter for."""
    for name in options:
        if not takes(function, name):
            raise unknown_name(f"{owner} option", name, inspect.signature(function).parameters)


def takes(function: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """``value`` as an int within ``[least, most]``. A float such as ``1e6`` counts."""
    if isinstance(value, numbers.Real) and least <= float(value) <= most and float(value).is_integer():
        return int(float(value))
    raise InputError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}")


@dataclass(frozen=True)
class Settings:
    """A flat config sorted by owner: ``KEY`` (the agent's), ``env.KEY``, ``shield.NAME.KEY`` and ``attack.KEY``."""

    agent: dict[str, Any] = field(default_factory=dict)
    env: dict[str, Any] = field(default_factory=dict)
    shields: dict[str, dict[str, Any]] = field(default_factory=dict)
    attack: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, config: Mapping[str, Any] | None) -> "Settings":
        settings = cls()
        for key, value in (config or {}).items():
            owner, dot, rest = key.partition(".")
            if not dot:
                settings.agent[key] = value
            elif key == "env.reset_options" and isinstance(value, Mapping) and value:
                # One by one, so that each takes the place of just that option of a stored run.
                settings.env.update({f"{rest}.{name}": entry for name, entry in value.items()})
            elif owner == "env":
                settings.env[rest] = value
            elif owner == "attack":
                settings.attack[rest] = value
            elif owner == "shield" and "." in rest:
                shield, _, option = rest.rpartition(".")
                settings.shields.setdefault(shield, {})[option] = value
            else:
                raise InputError(f"setting {key!r} has no owner: write KEY, env.KEY, shield.NAME.KEY or attack.KEY")
        return settings

    def env_options(self, attack: Any) -> dict[str, Any]:
        """The environment's, among which is the attack with its own."""
        attack = self.env.get("attack") if attack is None else attack
        if not self.attack:
            return self.env if attack is None else self.env | {"attack": attack}
        if attack in (None, "none") or isinstance(attack, Mapping):
            raise InputError(f"the setting attack.{next(iter(self.attack))} needs an attack: give --attack NAME")
        return self.env | {"attack": {attack: self.attack}}


def number(name: str, value: Any, below: float = math.inf, *, zero: bool = False) -> float:
    """``value`` as a float above 0, or 0 too."""
    if isinstance(value, numbers.Real) and (float(value) > 0 or (zero and value == 0)) and float(value) < below:
        return float(value)
    top = "finite" if math.isinf(below) else f"below {below:g}"
    raise InputError(f"{name} must be a number that is {'at least' if zero else 'above'} 0 and {top}, not {value!r}")


def finite_array(name: str, values: Any, dimensions: int | None = None, *, missing: bool = False) -> Any:
    """As floats. With ``missing`` it may hold NaN."""
    import numpy as np

    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers") from None
    if dimensions is not None and (array.ndim != dimensions or not array.size):
        raise InputError(f"{name} must be a {('list', 'table')[dimensions - 1]} of numbers, not of shape {array.shape}")
    if not (np.isfinite(array) | (missing & np.isnan(array))).all():
        raise InputError(f"{name} must be finite, with none missing")
    return array


def require_extra(extra: str, library: str, what: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise InputError(f'{what} needs {library}: run pip install ".[{extra}]" in the checkout')
