"""The names of plug-ins, and the import of ``module:object``.

A plug-in gets its name from ``register``, as the built-in ones do in ``safegym.plugins``, or from an entry point of an
installed package. One that is registered as ``"module:object"`` is imported on first use.
"""

import functools
import importlib
import inspect
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import wrapt

from safegym.core.errors import InputError, summarise, unknown_name

#: Each kind's entry points are in the group ``safegym.<kind>``.
KINDS = ("envs", "multi", "agents", "sources", "transforms", "shields", "attacks", "evaluators", "metrics", "studies")


@dataclass(frozen=True)
class _Entry:
    target: Any
    summary: str | None


_entries: dict[str, dict[str, _Entry]] = {kind: {} for kind in KINDS}


def register(kind: str, name: str, target: Any, *, summary: str | None = None, **gymnasium_spec: Any) -> None:
    """Give a plug-in a name.

    Args:
        kind: As in ``safegym list``: ``"envs"``, ``"multi"``, ``"agents"``, ``"shields"`` and so on.
        name: What users call it. A name is given once.
        target: The class or function, or ``"module:object"`` to import it on first use.
        summary: One line for ``safegym list``; the first line of the docstring by default.
        gymnasium_spec: For an environment, further arguments of ``gymnasium.register``.
    """
    if kind not in KINDS:
        raise unknown_name("kind of plug-in", kind, KINDS)
    if name in _entries[kind]:
        raise InputError(f"{name!r} is already among the {kind}: choose another name")
    if kind == "envs":
        # Now if Gymnasium is loaded, or else as soon as it is: loading it is most of our start-up time.
        wrapt.register_post_import_hook(lambda gym: gym.register(name, target, **gymnasium_spec), "gymnasium")
    elif gymnasium_spec:
        raise unknown_name("argument of register", next(iter(gymnasium_spec)), ["summary"])
    _entries[kind][name] = _Entry(target, summary)


@functools.cache
def _register_entry_points(kind: str) -> None:
    from importlib.metadata import entry_points  # It is slow to import, and `--help` does without.

    for point in entry_points(group=f"safegym.{kind}"):
        if point.name not in _entries[kind]:
            register(kind, point.name, point.value)


def names(kind: str) -> list[str]:
    """Return the sorted names of all plug-ins of a kind, with those of installed packages."""
    if kind not in KINDS:
        raise unknown_name("kind", kind, KINDS)
    _register_entry_points(kind)
    return sorted(_entries[kind])


def lookup(kind: str, name: str) -> Any:
    """Return the plug-in of that name. A ``module:object`` is imported, so pass only what the user has named."""
    if name in names(kind):
        target = _entries[kind][name].target
        return import_object(target) if isinstance(target, str) else target
    if is_code(name):
        return import_object(name)
    raise unknown_name(kind.removesuffix("s"), name, names(kind))


def target_of(kind: str, name: str) -> Any:
    """Return a registered plug-in as it was given, which may be as ``"module:object"``. Nothing is imported."""
    return _entries[kind][name].target


def listing(kind: str) -> list[dict[str, str]]:
    """Return the ``name`` and the ``summary`` of each plug-in of a kind."""
    return [{"name": name, "summary": _summary(kind, name)} for name in names(kind)]


def _summary(kind: str, name: str) -> str:
    given = _entries[kind][name].summary
    if given:
        return given
    try:
        docstring = inspect.getdoc(lookup(kind, name)) or ""
    except InputError as error:  # One broken plug-in does not hide the others.
        return f"broken: {error}"
    return docstring.partition("\n")[0]


def is_code(name: str) -> bool:
    """Whether a name has the form ``module:object``, so that looking it up would run that module."""
    return ":" in name


def import_module(module_name: str, wanted: str) -> ModuleType:
    """Import a module that the user has named as part of ``wanted``, or raise ``InputError``."""
    try:
        return importlib.import_module(module_name)
    except Exception as error:
        raise InputError(f"cannot import {module_name!r} for {wanted!r}: {summarise(error)}") from error


def import_object(path: str) -> Any:
    """Return the object at ``module:object`` or ``module:object.attribute``, or raise ``InputError``."""
    module_name, _, attributes = path.partition(":")
    target: Any = import_module(module_name, path)
    for attribute in attributes.split("."):
        if not hasattr(target, attribute):
            public_names = [name for name in dir(target) if not name.startswith("_")]
            raise unknown_name(f"object in {module_name}", attribute, public_names)
        target = getattr(target, attribute)
    return target


def import_if_named(given: Any) -> Any:
    """Return the object that a ``"module:object"`` names, and any other value as it is."""
    return import_object(given) if isinstance(given, str) and is_code(given) else given


def function(given: Any, what: str) -> Any:
    """Return a function that is given as itself or as ``"module:function"``. An error calls it ``what``."""
    imported = import_if_named(given)
    if not callable(imported):
        raise InputError(f"{what} must be a function or module:function, not {given!r}")
    return imported


@runtime_checkable
class HasDisplayName(Protocol):
    """An object that says what to call it, since its class would not tell it from others."""

    display_name: str


def name_of(target: Any) -> str:
    """Return the ``module:object`` that stands for ``target`` in a run's record."""
    if isinstance(target, HasDisplayName) and isinstance(target.display_name, str):
        return target.display_name
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}"
