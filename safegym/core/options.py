"""Options: checked against a config dataclass, or against the parameters of a function."""

import dataclasses
import functools
import importlib.util
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from safegym.core.errors import InputError, unknown_name
from safegym.core.option_types import annotation_of, field_types, require_like_default, require_type
from safegym.core.unread import refuse_unread

T = TypeVar("T")


@dataclass(frozen=True)
class OnlyWith:
    """Some options that have an effect only while ``holds(config)``, which ``needed`` puts in words.

    A config dataclass lists these in its class attribute ``dependencies``, and inherits those of its bases.
    """

    needed: str
    holds: Callable[[Any], Any]
    options: Sequence[str]


@dataclass(frozen=True)
class OnlyIn:
    """Some options that have an effect only where ``holds(situation)``, which ``needed`` puts in words.

    These stand among the ``dependencies`` of a learner's ``Config`` or an environment's ``Options``. They are checked
    on what the user gives a new run, and not on the values that a learner fills in, that a stored run brings along,
    or that an evaluator shifts.
    """

    needed: str
    holds: Callable[[Any], Any]  #: It is given the learner's ``Situation``.
    options: Sequence[str]


Dependencies = tuple[OnlyWith | OnlyIn, ...]


def dependencies_of(config_type: Any) -> list[OnlyWith | OnlyIn]:
    """Return those that a config class and its bases declare."""
    declared = (vars(base).get("dependencies") for base in getattr(config_type, "__mro__", ()))
    entries = (entry for of_base in declared if isinstance(of_base, tuple) for entry in of_base)
    return [entry for entry in entries if isinstance(entry, OnlyWith | OnlyIn)]


def configure(config_type: type[T], options: Mapping[str, Any], owner: str) -> T:
    """Build a config dataclass from ``options``, checking names, types, ranges and that each has an effect."""
    fields = [entry.name for entry in dataclasses.fields(config_type)]  # type: ignore[arg-type]
    types = field_types(config_type) if options else {}
    for name, value in options.items():
        if name not in fields:
            raise unknown_name(f"{owner} option", name, fields)
        require_type(types[name], value, name, owner)
    config = _validated(config_type, options, owner)
    for dependency in dependencies_of(config_type):
        if isinstance(dependency, OnlyWith) and not dependency.holds(config):
            for name in changed_options(config, dependency.options):
                refuse_unread(f"{owner} option {name} does nothing without {dependency.needed}")
    return config


def changed_options(config: Any, names: Collection[str]) -> list[str]:
    """Return those of these options that are not at their default. A stored run names all its options again."""
    changed = []
    for entry in dataclasses.fields(config):
        if entry.name not in names:
            continue
        default = entry.default if entry.default_factory is dataclasses.MISSING else entry.default_factory()
        value = getattr(config, entry.name)
        is_unchanged = value is None if default is None else value in (default, entry.metadata.get("earlier", default))
        if not is_unchanged:
            changed.append(entry.name)
    return changed


@functools.lru_cache(maxsize=256)
def _adapter(config_type: Any) -> Any:
    """Return the validator of a list of configs. It is kept, since each copy of an environment needs it."""
    import pydantic

    return pydantic.TypeAdapter(list[config_type], config={"allow_inf_nan": False})


def _validated(config_type: type[T], options: Mapping[str, Any], owner: str) -> T:
    import pydantic  # Costs more than the rest of `import safegym`.

    try:
        return _adapter(config_type).validate_python([dict(options)])[0]  # type: ignore[arg-type]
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
    """Refuse options that ``function`` has no parameter for, or that are not of their parameter's type."""
    if not options:
        return
    parameters = inspect.signature(function).parameters
    rest = next((parameter for parameter in parameters.values() if parameter.kind is parameter.VAR_KEYWORD), None)
    for name, value in options.items():
        parameter = parameters.get(name, rest)
        if parameter is None:
            raise unknown_name(f"{owner} option", name, parameters)
        if parameter.annotation is parameter.empty:
            require_like_default(parameter.default, value, name, owner)
        elif value is not None:  # Much code takes None without saying so, as FrozenLake does for its map.
            require_type(annotation_of(function, parameter), value, name, owner)


def takes(function: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def refuse_both(**arguments: Any) -> None:
    """Refuse two arguments of which only one can count, if both are given."""
    if all(value is not None for value in arguments.values()):
        raise InputError(f"give {' or '.join(arguments)}, and not both")


def refuse_given(why: str, **arguments: Any) -> None:
    """Refuse any of these arguments that is given. ``why`` says what it would be for."""
    for name, value in arguments.items():
        if value is not None:
            refuse_unread(f"{name} {why}")


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """``value`` as an int within ``[least, most]``. A float such as ``1e6`` counts."""
    if _is_real(value) and least <= value <= most and value % 1 == 0:
        return int(value)
    raise InputError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}")


def number(name: str, value: Any, below: float = math.inf, *, zero: bool = False) -> float:
    """``value`` as a float above 0, or 0 too."""
    if _is_real(value) and (float(value) > 0 or (zero and value == 0)) and float(value) < below:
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
