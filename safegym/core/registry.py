"""Names for environments, agents and shields: built in, registered, installed or ``module:object``."""

import functools
import importlib
import inspect
from dataclasses import dataclass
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
def _discover(kind: str) -> None:
    from importlib.metadata import entry_points

    for point in entry_points(group=f"safegym.{kind}"):
        if point.name not in _entries[kind]:
            register(kind, point.name, point.value)


def names(kind: str) -> list[str]:
    if kind not in KINDS:
        raise unknown_name("kind", kind, KINDS)
    _discover(kind)
    return sorted(_entries[kind])


def is_code(name: str) -> bool:
    """Whether looking ``name`` up would import a module that it names."""
    return ":" in name


def import_object(path: str) -> Any:
    module_name, _, attributes = path.partition(":")
    try:
        found: Any = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(f"cannot import {module_name!r} for {path!r}: {summarise(error)}") from error
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            public = [name for name in dir(found) if not name.startswith("_")]
            raise unknown_name(f"object in {module_name}", attribute, public)
        found = getattr(found, attribute)
    return found


def function(given: Any, what: str) -> Any:
    found = import_object(given) if isinstance(given, str) and is_code(given) else given
    if not callable(found):
        raise InputError(f"{what} must be a function or module:function, not {given!r}")
    return found


@runtime_checkable
class HasDisplayName(Protocol):
    """An object that says what to call it, since its class would not tell it from others."""

    display_name: str


def name_of(target: Any) -> str:
    """The ``module:object`` that stands for ``target`` in a run's record."""
    if isinstance(target, HasDisplayName) and isinstance(target.display_name, str):
        return target.display_name
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}:{named.__qualname__}"


def lookup(kind: str, name: str) -> Any:
    """The plug-in called ``name``. A ``module:object`` is imported, so pass only what the user named."""
    if name not in names(kind):
        if is_code(name):
            return import_object(name)
        raise unknown_name(kind.removesuffix("s"), name, names(kind))
    target = _entries[kind][name].target
    return import_object(target) if isinstance(target, str) else target


def target_of(kind: str, name: str) -> Any:
    """Return a registered plug-in as it was given, which may be as ``"module:object"``. Nothing is imported."""
    return _entries[kind][name].target


def listing(kind: str) -> list[dict[str, str]]:
    return [{"name": name, "summary": _summary(kind, name)} for name in names(kind)]


def _summary(kind: str, name: str) -> str:
    try:
        return _entries[kind][name].summary or (inspect.getdoc(lookup(kind, name)) or "").partition("\n")[0]
    except InputError as error:  # One broken plug-in does not hide the others.
        return f"broken: {error}"
