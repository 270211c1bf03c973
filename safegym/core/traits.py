"""How a plug-in's attributes are read into a typed record of what it can do.

A plug-in declares a trait by having an attribute of that name. Each kind of plug-in has a frozen dataclass whose fields
are made with ``trait``, and one function that fills it through ``read_traits``. Other code reads only the record.

An unknown attribute cannot simply be refused, since a plug-in has many of its own. So one is refused only if its name
is close to a trait's, its value would suit that trait, and the trait itself is not declared beside it.
"""

import dataclasses
import difflib
import functools
import inspect
import numbers
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from safegym.core import registry
from safegym.core.errors import InputError, summarise

Record = TypeVar("Record")

#: How alike two names must be, by ``difflib``'s ratio, for one to be taken as a slip for the other.
_SIMILARITY = 0.85
_SIMILARITY_TO_COMMON_NAME = 0.9
#: ``is_private`` and ``use_private`` both mean ``private``.
_FILLER_WORDS = ("is", "has", "use", "uses", "can")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+")


@dataclass(frozen=True)
class ValueType:
    """The values that a trait may have.

    Attributes:
        description: The end of the sentence "it must be ...".
        accepts: Whether a value is valid.
        is_attempt: Whether an invalid value was probably meant for the trait, as ``"true"`` is for a flag.
        convert: Turns a valid value into the one that the record holds.
    """

    description: str
    accepts: Callable[[Any], bool]
    is_attempt: Callable[[Any], bool] = lambda value: False
    convert: Callable[[Any], Any] = lambda value: value


def _is_bool(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _is_flag(value: Any) -> bool:
    return _is_bool(value) or (isinstance(value, numbers.Integral) and int(value) in (0, 1))


def _spells_flag(value: Any) -> bool:
    return isinstance(value, str) and value.lower() in ("true", "false", "yes", "no")


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not _is_bool(value) and float(value) >= 1 and float(value).is_integer()


def list_of(description: str, accepts: Callable[[Any], bool]) -> ValueType:
    """Return the type of a list, tuple or set of such items. A bare item is taken for an attempt at one."""

    def accepts_all(value: Any) -> bool:
        return isinstance(value, list | tuple | set | frozenset) and all(map(accepts, value))

    return ValueType(f"a list of {description}", accepts_all, is_attempt=accepts, convert=tuple)


FLAG = ValueType("True or False", _is_flag, is_attempt=_spells_flag, convert=bool)
COUNT = ValueType("a whole number above 0", _is_count)
TEXT = ValueType("a string", lambda value: isinstance(value, str))
TEXTS = list_of("strings", TEXT.accepts)
TABLE = ValueType("a dict", lambda value: isinstance(value, Mapping))
METHOD = ValueType("a method", callable)
CLASS = ValueType("a class", inspect.isclass)
DATACLASS = ValueType("a dataclass", lambda value: inspect.isclass(value) and dataclasses.is_dataclass(value))


@dataclass(frozen=True)
class _Rule:
    """How one trait is read. ``trait`` describes the fields."""

    value_type: ValueType
    common_name: bool
    on_class: bool
    inherited: bool
    unsafe_to_miss: bool
    alarm_words: tuple[str, ...]


def trait(
    default: Any,
    value_type: ValueType,
    *,
    common_name: bool = False,
    on_class: bool = False,
    inherited: bool = True,
    unsafe_to_miss: bool = False,
    alarm_words: tuple[str, ...] = (),
) -> Any:
    """Declare a field of a record of traits.

    Args:
        default: The value for a plug-in that lacks the attribute, or has it at ``None``.
        value_type: The values that are valid.
        common_name: Whether plug-ins may use the name for other things, as in ``samples = 256``. A value of another
            type, or the name with another ending, is then left alone.
        on_class: Whether the trait is needed before the plug-in is built, so that an instance cannot change it.
        inherited: If false, a subclass has to declare the trait again.
        unsafe_to_miss: Whether its loss could make an agent look safer. A slip for it is then looked for among an
            instance's attributes and a dataclass's fields too.
        alarm_words: For a flag that it would be unsafe to miss. Any true flag with one of these words anywhere in its
            name is taken for a slip.
    """
    rule = _Rule(value_type, common_name, on_class, inherited, unsafe_to_miss, alarm_words)
    return dataclasses.field(default=default, metadata={"rule": rule})


def _rules(record_type: Any) -> dict[str, _Rule]:
    return {field.name: field.metadata["rule"] for field in dataclasses.fields(record_type)}


def read_traits(record_type: type[Record], plug_in: Any, kind: str, *, check_instance: bool = False) -> Record:
    """Read a plug-in's attributes into a record, or raise ``InputError`` if one is misspelt or of the wrong type.

    Args:
        record_type: A dataclass whose fields were made with ``trait``.
        plug_in: A class, an instance or a function. Properties count only on an instance.
        kind: What messages call the plug-in, such as ``"learner"``.
        check_instance: Whether to look for misspellings among an instance's attributes and a dataclass's fields too.
            Those are mostly state and options, so by default they are checked only for traits that are unsafe to miss.
    """
    try:
        values = {name: _read(plug_in, name, rule) for name, rule in _rules(record_type).items()}
        record = record_type(**{name: value for name, value in values.items() if value is not None})
        _refuse_misspellings(record, plug_in, check_instance)
    except InputError as error:
        raise InputError(f"the {kind} {registry.name_of(plug_in)} {error}") from error.__cause__
    return record


def refuse_slips(record_type: type, plug_in: Any, kind: str) -> None:
    """Refuse an instance's slips for traits that are unsafe to miss, where those are read from its class or later."""
    try:
        _refuse_misspellings(record_type(), plug_in, check_instance=False, check_classes=False)
    except InputError as error:
        raise InputError(f"the {kind} {registry.name_of(plug_in)} {error}") from error.__cause__


def _read(plug_in: Any, name: str, rule: _Rule) -> Any:
    """Return the trait's value, or ``None`` if the plug-in does not declare it."""
    if rule.on_class and not inspect.isclass(plug_in):
        value = _read(type(plug_in), name, rule)
        on_instance = _attributes_of(plug_in).get(name)
        if _suits(on_instance, rule) and on_instance != value and (on_instance or value):
            raise InputError(f"sets {name} on its instance, which is too late: set it on the class")
        return value
    value = _attribute(plug_in, name) if rule.inherited else _attributes_of(plug_in).get(name)
    if value is None:
        return None
    if rule.value_type.accepts(value):
        return rule.value_type.convert(value)
    if rule.common_name and not rule.value_type.is_attempt(value):
        return None
    raise InputError(
        f"has {name} = {value!r:.60}, but {name} is a trait and must be {rule.value_type.description}: "
        "correct it, or rename the attribute if it means something else"
    )


def _attribute(plug_in: Any, name: str) -> Any:
    try:
        value = getattr(plug_in, name)
    except AttributeError as error:
        # A bug inside a property must not pass for a trait that was never declared.
        if isinstance(getattr(type(plug_in), name, None), property):
            raise InputError(f"failed in its property {name}: {summarise(error)}") from error
        return None
    is_unbound = inspect.isdatadescriptor(value) or isinstance(value, functools.cached_property)
    return None if is_unbound else value


def _attributes_of(plug_in: Any) -> Mapping[str, Any]:
    """Return what is set on this very object or class, and not inherited."""
    return getattr(plug_in, "__dict__", {})


def _namespaces(plug_in: Any, check_instance: bool) -> Iterator[tuple[Mapping[str, Any], Collection[str]]]:
    """Yield each namespace in the order in which Python searches them, with the names that are state or options."""
    plug_in_class = plug_in if inspect.isclass(plug_in) else type(plug_in)
    if plug_in is not plug_in_class:
        attributes = _attributes_of(plug_in)
        yield attributes, () if check_instance or inspect.isfunction(plug_in) else attributes.keys()
    options = set()
    if dataclasses.is_dataclass(plug_in_class) and not check_instance:
        options = {field.name for field in dataclasses.fields(plug_in_class)}
    for base in plug_in_class.__mro__[:-1]:
        yield vars(base), options


def _refuse_misspellings(record: Any, plug_in: Any, check_instance: bool, *, check_classes: bool = True) -> None:
    record_type: Any = type(record)
    rules = _rules(record_type)
    declared: set[str] = set()
    for namespace, state in _namespaces(plug_in, check_instance):
        # A base class's default does not excuse a subclass's slip, so only what is declared this near counts.
        declared.update(name for name in rules if name in namespace)
        for name in list(namespace):
            meant = _trait_like(record_type, name)
            if meant is None or meant in declared:
                continue
            is_checked = _may_hide_in_state(plug_in, meant, rules[meant]) if name in state else check_classes
            if not is_checked:
                continue
            if _is_slip(name, _attribute(plug_in, name), meant, rules[meant], getattr(record, meant)):
                raise InputError(
                    f"has the unknown trait {name!r}: did you mean {meant!r}? "
                    f"If it is the plug-in's own, call it _{name}, or declare {meant} beside it"
                )


def _may_hide_in_state(plug_in: Any, meant: str, rule: _Rule) -> bool:
    """Say whether state is searched for a slip. Beside a method that the class has written, it is only a helper."""
    is_written_method = rule.value_type is METHOD and meant in _attributes_of(type(plug_in))
    return rule.unsafe_to_miss and not is_written_method


def _is_slip(name: str, value: Any, meant: str, rule: _Rule, in_force: Any) -> bool:
    """Say whether an attribute with a name like a trait's would have changed that trait, had it been spelt right."""
    if rule.alarm_words:
        if in_force or value is None:
            return False
        if _is_flag(value):
            return bool(value)
        return _spells_flag(value) or (callable(value) and "".join(_words(name)) == meant)
    if name.isupper() and rule.value_type is not FLAG:  # It is a constant, such as TIME_LIMIT.
        return False
    if _suits(value, rule):
        return bool(rule.value_type.convert(value) != in_force)
    return rule.value_type.is_attempt(value)


def _suits(value: Any, rule: _Rule) -> bool:
    """Say whether a value looks made for the trait. A 0 or a 1 is valid as a flag, but is more often a number."""
    return _is_bool(value) if rule.value_type is FLAG else rule.value_type.accepts(value)


@functools.cache
def _trait_like(record_type: Any, name: str) -> str | None:
    """Return the trait whose name this one could be a slip for, if there is one."""
    rules = _rules(record_type)
    if name.startswith("_") or name in rules:
        return None
    words = _words(name)
    written = "".join(words)
    for trait_name, rule in rules.items():
        right = "".join(_words(trait_name))
        if rule.common_name:
            is_other_ending = written.startswith(right.removesuffix("s"))
            if not is_other_ending and _are_alike(written, right, _SIMILARITY_TO_COMMON_NAME):
                return trait_name
        elif _are_alike(written, right, _SIMILARITY):
            return trait_name
        if any(_are_alike(word, alarm, _SIMILARITY) for word in words for alarm in rule.alarm_words):
            return trait_name
    return None


def _words(name: str) -> list[str]:
    words = [word.lower() for word in _WORD.findall(name)]
    return words[1:] if words and words[0] in _FILLER_WORDS else words


def _are_alike(written: str, right: str, similarity: float) -> bool:
    has_swapped_letters = written[:1] == right[:1] and sorted(written) == sorted(right)
    matcher = difflib.SequenceMatcher(None, written, right)
    return has_swapped_letters or (matcher.quick_ratio() >= similarity and matcher.ratio() >= similarity)
