"""The fingerprint of an object in memory: the weights that it holds, and the code that has no module of its own.

A module's source does not show the weights that it loads, and a notebook or a script has no source that stays the
same. So the object is followed through its attributes, its closure and the globals that its code names. Whatever that
code assigns to as it runs is working memory, and is left out.
"""

import collections
import dis
import functools
import hashlib
import inspect
import logging
import os
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from safegym.runs.fingerprints.sources import is_installed, is_ours_or_standard

MOST_OBJECTS = 200_000
#: Of a larger array only so many numbers are read, evenly spaced.
MOST_NUMBERS = 1 << 20
_CONSTANTS = (bool, int, float, str, bytes)
#: These change as they are used, and hold nothing that decides an action.
_PASSED_OVER = (gymnasium.Env, gymnasium.vector.VectorEnv, gymnasium.Space, logging.Logger, threading.Thread)
_CONSTRUCTORS = ("__init__", "__post_init__", "__setstate__")


class Inspected(NamedTuple):
    """What the inspection of an object in memory has found."""

    fingerprint: str
    modules: set[str]  #: Those that define the object's code, and are known by their source.
    script_globals: set[str]  #: The names under which the running script holds the object, its parts and what they use.


class _Reached(NamedTuple):
    value: Any
    place: str  #: The name under which the user's code holds it, if that matters.
    is_setting: bool  #: Whether a number or a text here is a setting. In a library's object it is not.

    @property
    def is_constant(self) -> bool:
        """Whether it is a list or a dict of settings, as its name in capitals says. Others may be logs or caches."""
        return self.is_setting and self.place.partition("[")[0].isupper() and not self.place.startswith("_")


def inspect_object(value: Any, *, whole_modules: bool, is_agent: bool) -> Inspected:
    """Follow ``value``.

    Args:
        whole_modules: Whether code that has a source file is left to that file's fingerprint.
        is_agent: Whether such a module's texts and numbers count too, as a prompt that it has read from a file.
    """
    return _Walk(whole_modules, is_agent).run(value)


class _Walk:
    def __init__(self, whole_modules: bool, is_agent: bool) -> None:
        self._is_agent = is_agent
        self._environment = {*os.environ.values()}  # These are keys and addresses, which may change on a resume.
        self._rebound: dict[type, set[str]] = {}
        self._whole_modules = whole_modules
        self._modules: set[str] = set()
        self._script_globals: set[str] = set()
        self._parts: set[str] = set()
        self._visited: dict[int, Any] = {}  # It holds the objects, so that no id is used again.

    def run(self, value: Any) -> Inspected:
        waiting = collections.deque([_Reached(value, "", True)])
        while waiting and len(self._visited) < MOST_OBJECTS:
            reached = waiting.popleft()
            if type(reached.value) in _CONSTANTS:
                if reached.is_setting and not (isinstance(reached.value, str) and reached.value in self._environment):
                    self._parts.add(f"{reached.place}={reached.value!r}")
            elif id(reached.value) not in self._visited:
                self._visited[id(reached.value)] = reached.value
                with suppress(Exception):  # A proxy or a foreign handle may refuse to be looked into.
                    waiting.extend(self._inside(reached))
        text = "\n".join(sorted(self._parts))
        fingerprint = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
        script = getattr(sys.modules.get("__main__"), "__dict__", {})
        held = {name for name, part in list(script.items()) if part is not None and id(part) in self._visited}
        return Inspected(fingerprint, self._modules, self._script_globals | held)

    def _inside(self, reached: _Reached) -> Iterable[_Reached]:
        value, place, is_setting = reached
        if isinstance(value, np.ndarray) or _is_a(value, "torch", "Tensor"):
            self._parts.add(f"{place}={_of_numbers(value)}")
            return ()
        if isinstance(value, tuple | list):
            is_setting = reached.is_constant or (is_setting and isinstance(value, tuple))
            return [_Reached(part, f"{place}[{index}]", is_setting) for index, part in enumerate(value)]
        if isinstance(value, dict):
            return [
                _Reached(part, f"{place}[{key if _is_plain(key) else ''}]", reached.is_constant)
                for key, part in list(value.items())
            ]
        if isinstance(value, functools.partial):
            named = {"function": value.func, "arguments": value.args, **value.keywords}
            return [_Reached(part, f"{place}.{name}", is_setting) for name, part in named.items()]
        if isinstance(value, types.MethodType):
            return [_Reached(value.__func__, place, False), _Reached(value.__self__, place, is_setting)]
        if isinstance(value, types.FunctionType):
            return self._inside_function(value)
        if isinstance(value, type):
            return self._inside_class(value)
        if isinstance(value, (types.ModuleType, *_PASSED_OVER)):
            return ()
        return self._inside_instance(value, place)

    def _inside_function(self, function: types.FunctionType) -> Iterator[_Reached]:
        yield _Reached(getattr(function, "__wrapped__", None), "", False)
        module = function.__globals__.get("__name__", "")
        if not self._note_module(module):
            return
        code = function.__code__
        has_source = module in self._modules
        if not has_source or "<" in function.__qualname__:  # The name of a lambda does not say which one it is.
            self._parts.add(f"{function.__qualname__}={_of_code(code)}")
        rebound = _assigned(code, "STORE_DEREF")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name not in rebound and cell != types.CellType():
                yield _Reached(cell.cell_contents, name, True)
        yield _Reached(function.__defaults__, function.__qualname__, not has_source)
        for name, default in (function.__kwdefaults__ or {}).items():
            yield _Reached(default, name, not has_source)
        names = sorted({name for inner in _with_inner_code(code) for name in inner.co_names})
        if module == "__main__":
            self._script_globals.update([*names, function.__qualname__.partition(".")[0]])
        for name, used in _variables(function.__globals__, names).items():
            yield _Reached(used, name, self._is_agent or not has_source)
            if isinstance(used, types.ModuleType) and _is_users(used.__name__) and self._note_module(used.__name__):
                inner_variables = _variables(vars(used), names)
                yield from (_Reached(part, inner, self._is_agent) for inner, part in inner_variables.items())

    def _inside_class(self, kind: type) -> Iterator[_Reached]:
        for base in kind.__mro__:
            if not self._note_module(base.__module__):
                continue
            rebound = _reassigned_attributes(base)
            for name, member in vars(base).items():
                member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                if inspect.isfunction(member) or not (name.startswith("__") or name in rebound):
                    yield _Reached(member, name, self._is_agent or base.__module__ not in self._modules)

    def _inside_instance(self, value: Any, place: str) -> Iterator[_Reached]:
        yield _Reached(type(value), place, False)
        if _is_a(value, "stable_baselines3.common.base_class", "BaseAlgorithm"):  # The rest is its training's state.
            yield _Reached(value.policy, place, False)
            yield _Reached(value.get_vec_normalize_env(), place, False)
        elif _is_a(value, "stable_baselines3.common.vec_env.base_vec_env", "VecEnv"):
            statistics = vars(value).get("obs_rms")
            for part in statistics.values() if isinstance(statistics, dict) else [statistics]:
                yield _Reached((getattr(part, "mean", None), getattr(part, "var", None)), place, False)
        elif _is_a(value, "torch.nn", "Module"):
            yield from (_Reached(weights, name, False) for name, weights in value.state_dict().items())
        else:
            is_users = _is_users(type(value).__module__)
            if type(value) not in self._rebound:
                self._rebound[type(value)] = _reassigned_attributes(type(value))
            rebound = self._rebound[type(value)]
            for name, part in list(getattr(value, "__dict__", {}).items()):
                if name not in rebound:
                    yield _Reached(part, name if is_users else place, is_users)

    def _note_module(self, name: str) -> bool:
        """Note the module if it is to be known by its source, and return whether its code is the user's."""
        is_named_by_user = len(self._visited) == 1  # That may be installed, unlike the code that it uses.
        has_source = name != "__main__" and _file_of(name) is not None and not is_ours_or_standard(name)
        if self._whole_modules and has_source and (is_named_by_user or _is_users(name)):
            self._modules.add(name)
        return _is_users(name)


def _is_plain(key: Any) -> bool:
    """Whether a dict's key is written the same in every process."""
    return all(map(_is_plain, key)) if isinstance(key, tuple) else type(key) in _CONSTANTS


def _file_of(module_name: str) -> str | None:
    return getattr(sys.modules.get(module_name), "__file__", None)


def _is_users(module_name: Any) -> bool:
    if not isinstance(module_name, str) or is_ours_or_standard(module_name):
        return False
    return not is_installed(_file_of(module_name) or "")


def _is_a(value: Any, module_name: str, class_name: str) -> bool:
    """As ``isinstance``, without importing the library. If that is not loaded, the value is none of its."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def _of_numbers(values: Any) -> str:
    if isinstance(values, np.ndarray):
        sample = values.flat[:: 1 + values.size // MOST_NUMBERS]
        content = b"" if values.dtype.hasobject else sample.tobytes()
    elif (
        values.is_meta or values.is_sparse or values.is_quantized or _is_a(values, "torch.nn", "UninitializedParameter")
    ):
        return type(values).__name__
    else:
        sample = values.detach().reshape(-1)[:: 1 + values.numel() // MOST_NUMBERS]
        content = sample.cpu().double().numpy().tobytes()
    return f"{tuple(values.shape)} {hashlib.sha256(content).hexdigest()}"


def _with_inner_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner_code(constant)


def _of_code(code: types.CodeType) -> str:
    """Hash what the code does, and not where it stands."""
    checksum = hashlib.sha256()
    for inner in _with_inner_code(code):
        constants = [
            sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
            for constant in inner.co_consts
            if not isinstance(constant, types.CodeType)
        ]
        checksum.update(inner.co_code + ascii((constants, inner.co_names)).encode())
    return checksum.hexdigest()


@functools.lru_cache(maxsize=4096)
def _assigned(code: types.CodeType, operation: str) -> frozenset[str]:
    steps = (step for inner in _with_inner_code(code) for step in dis.get_instructions(inner))
    return frozenset(step.argval for step in steps if step.opname == operation)


def _variables(namespace: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return those of a module's variables, but for any that one of its functions assigns to."""
    rebound: set[str] = set()
    for value in list(namespace.values()):
        for function in vars(value).values() if isinstance(value, type) else [value]:
            if isinstance(function, types.FunctionType) and function.__globals__ is namespace:
                rebound |= _assigned(function.__code__, "STORE_GLOBAL")
    return {name: namespace[name] for name in names if name in namespace and name not in rebound}


def _reassigned_attributes(kind: type) -> set[str]:
    """Return the attributes that the class's methods assign to once an instance has been built."""
    rebound: set[str] = set()
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property):
                rebound.add(name)
            elif isinstance(member, types.FunctionType) and name not in _CONSTRUCTORS:
                rebound |= _assigned(member.__code__, "STORE_ATTR")
    return rebound
