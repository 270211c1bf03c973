"""Lazy iterables among a call's arguments, which both the shields and the tool have to read."""

import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import pydantic

from safegym.tools.view import dataclass_values, is_dataclass_instance

_VALIDATOR_ITERATOR = type(pydantic.TypeAdapter(Iterable[int]).validate_python(()))
_LAZY_TYPES = (_VALIDATOR_ITERATOR, types.GeneratorType, map, filter, zip)


def settled(value: Any) -> Any:
    """Return ``value`` with a list for each lazy iterable in it, which the first look would otherwise use up.

    Only a container that holds such an iterable is changed.
    """
    if isinstance(value, _LAZY_TYPES):
        return [settled(member) for member in value]
    if isinstance(value, tuple):
        members = [settled(member) for member in value]
        if all(new is old for new, old in zip(members, value, strict=True)):
            return value
        return getattr(type(value), "_make", tuple)(members)
    if isinstance(value, dict | list | deque):
        for key, old in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := settled(old)) is not old:
                value[key] = new
    elif isinstance(value, pydantic.BaseModel):
        settled(value.__dict__)
        settled(value.model_extra)
    elif is_dataclass_instance(value):
        for name, old in dataclass_values(value).items():
            if (new := settled(old)) is not old:
                object.__setattr__(value, name, new)
    elif isinstance(value, pydantic.Secret):
        value._secret_value = settled(value.get_secret_value())
    return value
