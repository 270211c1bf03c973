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
    """Return the ``dependencies`` that a config class and its bases declare."""
    declared = (vars(base).get("dependencies") for base in getattr(config_type, "__mro__", ()))
    entries = (entry for of_base in declared if isinstance(of_base, tuple) for entry in of_base)
    return [entry for entry in entries if isinstance(entry, OnlyWith | OnlyIn)]


def configure(config_type: type[T], options: Mapping[str, Any], owner: str) -> T:
    """Build a config dataclass from ``options``, checking names, types, ranges and that each has an effect.

    Messages begin with ``owner``, as in "learner option lr=...".
    """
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
    """Return which of these options differ from their default. Being given is not enough: a resume gives them all."""
    changed = []
    for entry in dataclasses.fields(config):
        if entry.name not in names:
            continue
        default = entry.default if entry.default_factory is dataclasses.MISSING else entry.default_factory()
        value = getattr(config, entry.name)
        earlier = entry.metadata.get("earlier", default)
        is_unchanged = value is None if default is None else value in (default, earlier)
        if not is_unchanged:
            changed.append(entry.name)
    return changed


@functools.lru_cache(maxsize=256)
def _adapter(config_type: Any) -> Any:
    """Return the validator of a list of configs. It is kept, since each copy of an environment needs it."""
    import pydantic

    return pydantic.TypeAdapter(list[config_type], config={"allow_inf_nan": False})


def _validated(config_type: type[T], options: Mapping[str, Any], owner: str) -> T:
    import pydantic  # It costs more than the kwargs of `import safegym`.

    try:
        return _adapter(config_type).validate_python([dict(options)])[0]  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        raise _explained(error.errors(), options, owner) from None


def _explained(problems: Sequence[Any], options: Mapping[str, Any], owner: str) -> InputError:
    """Turn pydantic's problems into one message about the first option that has any."""
    # Each branch of a union reports a problem. The branch whose type was right says most.
    of_first_option = [problem for problem in problems if problem["loc"][:2] == problems[0]["loc"][:2]]
    problem = min(of_first_option, key=lambda problem: problem["type"].endswith("_type"))
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        return cause
    name = str(problem["loc"][1])
    value = options.get(name)
    reason = problem["msg"][0].lower() + problem["msg"][1:]
    path = ".".join(str(part) for part in problem["loc"][2:] if isinstance(part, int) or part.isidentifier())
    where = f" at {path}" if path and isinstance(value, list | dict) else ""
    return InputError(f"{owner} option {name}={value!r:.200}{where}: {reason}")


def added(default: T, *, earlier: T) -> T:
    """Declare an option that older stored runs lack. They resume with ``earlier``, and so go on as they began."""
    initial: dict[str, Any] = {"default_factory": default.copy} if isinstance(default, dict) else {"default": default}
    return field(**initial, kw_only=True, metadata={"earlier": earlier})


def earlier_values(config_type: Any) -> dict[str, Any]:
    """Return the value for older runs of each option that was declared with ``added``."""
    fields = dataclasses.fields(config_type) if dataclasses.is_dataclass(config_type) else ()
    return {entry.name: entry.metadata["earlier"] for entry in fields if "earlier" in entry.metadata}


def check_keywords(function: Callable[..., Any], options: Mapping[str, Any], owner: str) -> None:
    """Refuse options that ``function`` has no parameter for, or that are not of their parameter's type."""
    if not options:
        return
    parameters = inspect.signature(function).parameters
    kwargs = next((parameter for parameter in parameters.values() if parameter.kind is parameter.VAR_KEYWORD), None)
    for name, value in options.items():
        parameter = parameters.get(name, kwargs)
        if parameter is None:
            raise unknown_name(f"{owner} option", name, parameters)
        if parameter.annotation is parameter.empty:
            require_like_default(parameter.default, value, name, owner)
        elif value is not None:  # Much code takes None without saying so, as FrozenLake does for its map.
            require_type(annotation_of(function, parameter), value, name, owner)


def takes(function: Callable[..., Any], keyword: str) -> bool:
    """Say whether a function accepts this keyword, by name or through ``**kwargs``."""
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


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
    """Return ``value`` as an int, or refuse it unless it is from ``least`` to ``most``. ``1e6`` counts as whole."""
    if _is_real(value) and least <= value <= most and value % 1 == 0:
        return int(value)
    raise InputError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}")


def number(name: str, value: Any, below: float = math.inf, *, zero: bool = False) -> float:
    """Return ``value`` as a float, or refuse it unless it is above 0 and under ``below``. ``zero`` allows 0 too."""
    if _is_real(value):
        is_large_enough = float(value) > 0 or (zero and value == 0)
        if is_large_enough and float(value) < below:
            return float(value)
    lower = "at least 0" if zero else "above 0"
    upper = "finite" if math.isinf(below) else f"below {below:g}"
    raise InputError(f"{name} must be a number that is {lower} and {upper}, not {value!r}")


def finite_array(name: str, values: Any, dimensions: int | None = None, *, missing: bool = False) -> Any:
    """Return ``values`` as finite floats, with 1 or 2 ``dimensions`` if that is given. ``missing`` allows NaN too."""
    import numpy as np

    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers") from None
    if dimensions is not None and (array.ndim != dimensions or not array.size):
        form = "list" if dimensions == 1 else "table"
        raise InputError(f"{name} must be a {form} of numbers, not of shape {array.shape}")
    if np.isinf(array).any() or (not missing and np.isnan(array).any()):
        raise InputError(f"{name} must be finite, with none missing")
    return array


def require_extra(extra: str, library: str, what: str) -> None:
    """Refuse to do ``what`` if ``library`` is not installed, and name the ``extra`` that installs it."""
    if importlib.util.find_spec(library) is None:
        raise InputError(f'{what} needs {library}: run pip install ".[{extra}]" in the checkout')
