"""Whether an option's value is of its annotated type.

Python and pydantic both take ``True`` for 1, and one takes ``"no"`` for true while the other takes it for false. So the
values that a command line or a file can hold are checked here, before anything converts them. Any other object, and
any annotation of another class, is left to the code that takes it.
"""

import collections.abc
import contextlib
import dataclasses
import inspect
import numbers
import os
import sys
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Union

from safegym.core.errors import InputError

_LISTS = (list, tuple, set, frozenset, collections.abc.Sequence, collections.abc.Set)
_TABLES = (dict, collections.abc.Mapping)
_TRUTH_WORDS = ("yes", "no", "on", "off", "true", "false")


def require_type(annotation: Any, value: Any, name: str, owner: str) -> None:
    """Refuse ``value`` for the option ``name`` unless it is of that type."""
    if not _fits(annotation, value):
        raise InputError(f"{owner} option {name}={value!r:.200}: give {_in_words(annotation)}")


def require_like_default(default: Any, value: Any, name: str, owner: str) -> None:
    """For a parameter with no annotation. Its default says less, so only a sure slip is refused."""
    if _is_truth(default) and isinstance(value, str) and value.lower() in _TRUTH_WORDS:
        require_type(bool, value, name, owner)
    if isinstance(default, float) and isinstance(value, bool | float):
        require_type(float, value, name, owner)


def annotation_of(plugin: Any, parameter: inspect.Parameter) -> Any:
    """Return the type of one of a callable's parameters. One that is written as text, and is not found, is ``Any``."""
    function = plugin.__init__ if inspect.isclass(plugin) else plugin
    module = inspect.getmodule(function) or inspect.getmodule(plugin)
    holder = types.SimpleNamespace(__annotations__={"option": parameter.annotation})
    with contextlib.suppress(Exception):  # As when the name is imported for type checkers only.
        return typing.get_type_hints(holder, vars(module) if module else {}, include_extras=True)["option"]
    return Any


def field_types(config_type: Any) -> dict[str, Any]:
    """Return the type of each field of a dataclass."""
    with contextlib.suppress(NameError):
        return typing.get_type_hints(config_type, include_extras=True)
    return {field.name: field.type for field in dataclasses.fields(config_type)}


def _is_truth(value: Any) -> bool:
    numpy = sys.modules.get("numpy")  # If it is not loaded, the value is none of its.
    return isinstance(value, bool) or (numpy is not None and isinstance(value, numpy.bool_))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not _is_truth(value) and bool(value == value)  # NaN differs from itself.


def _fits(annotation: Any, value: Any) -> bool:
    if not (_is_truth(value) or isinstance(value, numbers.Real | str | list | tuple | Mapping | None)):
        return True
    kind = typing.get_origin(annotation) or annotation
    parts = typing.get_args(annotation)
    if kind is Annotated:
        return _converts_first(parts[1:]) or _fits(parts[0], value)
    if kind in (Union, types.UnionType):
        return any(_fits(part, value) for part in parts)
    if kind is Literal:
        return any(value == part and _is_truth(value) == _is_truth(part) for part in parts)
    if kind in (None, types.NoneType):
        return value is None
    if kind is bool:
        return _is_truth(value)
    if kind is int:
        return _is_number(value) and abs(value) != float("inf") and value % 1 == 0
    if kind is float:
        return _is_number(value)
    if kind is str or kind is collections.abc.Callable or _is_path(kind):  # A function may be named as text.
        return isinstance(value, str)
    if kind in _LISTS:
        return isinstance(value, list | tuple) and _members_fit(kind, parts, value)
    if kind in _TABLES:
        return isinstance(value, Mapping) and (not parts or all(_fits(parts[-1], part) for part in value.values()))
    if dataclasses.is_dataclass(kind) and isinstance(value, Mapping):
        return all(_fits(part, value[name]) for name, part in field_types(kind).items() if name in value)
    return True


def _members_fit(kind: Any, parts: tuple[Any, ...], members: Any) -> bool:
    """A list is often said to hold ints where any numbers will do, as FrozenLake's rewards are."""
    parts = tuple(float if part is int else part for part in parts)
    if kind is tuple and len(parts) > 1 and parts[-1] is not Ellipsis:
        return len(parts) == len(members) and all(map(_fits, parts, members))
    return not parts or all(_fits(parts[0], member) for member in members)


def _is_path(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, os.PathLike)


def _converts_first(metadata: tuple[Any, ...]) -> bool:
    """Whether the annotation holds a pydantic validator that is given the value before its type is checked."""
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and any(
        isinstance(entry, pydantic.BeforeValidator | pydantic.WrapValidator | pydantic.PlainValidator)
        for entry in metadata
    )


def _in_words(annotation: Any) -> str:
    kind = typing.get_origin(annotation) or annotation
    parts = typing.get_args(annotation)
    if kind is Annotated:
        return _in_words(parts[0])
    if kind in (Union, types.UnionType):
        return " or ".join(dict.fromkeys(_in_words(part) for part in parts if part is not types.NoneType))
    if kind is Literal:
        return " or ".join(map(repr, parts))
    if kind in _LISTS:
        is_fixed = kind is tuple and len(parts) > 1 and parts[-1] is not Ellipsis
        length = f"of {len(parts)} " if is_fixed else ""
        members = " or ".join(dict.fromkeys(_in_words(part) for part in parts if part is not Ellipsis))
        return f"a list {length}in [brackets]" + (f" in which each is {members}" if members else "")
    if kind in _TABLES or dataclasses.is_dataclass(kind):
        return "a table in {braces}" + (f" in which each value is {_in_words(parts[-1])}" if parts else "")
    if _is_path(kind):
        return "a path"
    words = {bool: "true or false", int: "a whole number", float: "a number", str: "a text", Any: "any value"}
    return words.get(kind, "a function" if kind is collections.abc.Callable else getattr(kind, "__name__", "null"))
