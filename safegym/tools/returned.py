"""From what a tool's function returns to JSON. Worlds, AgentDojo's cases, ``serve`` and ``guard`` all convert it here.

A number stays a number, whatever type holds it, and keeps its digits. Rules would compare a text letter by letter.
"""

import decimal
import enum
import json
import marshal
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

import pydantic

from safegym.core.errors import summarise
from safegym.core.text import to_json
from safegym.tools import scalars
from safegym.tools.calls import leaves
from safegym.tools.scalars import LongNumber, Unshowable
from safegym.tools.view import LIST_TYPES, dataclass_values, is_dataclass_instance

#: What is nested deeper than this in a result is not read.
MAX_RESULT_NESTING = 64
#: A fraction whose decimal digits never end is rounded to at least so many.
FRACTION_DIGITS = 50
#: A float keeps any number that is written with so many digits.
_FLOAT_DIGITS = 15
_MEMBER_TYPES = (*LIST_TYPES, KeysView, ValuesView, ItemsView, range)


def result_json(returned: Any) -> str:
    """Return the result as an agent and its shields get it, or raise ``Unshowable``."""
    try:
        marshal.dumps(returned)  # This refuses subclasses, such as a named tuple, far sooner than a walk would.
        return to_json(returned)
    except (ValueError, TypeError, RecursionError):
        return _Writer(is_kept=False).write(returned)


def kept_result(returned: Any) -> Any:
    """Return what shields see of a result that its caller keeps, and that cannot be refused any more.

    That is what ``result_json`` writes, less iterators and all that it refuses. A field that holds such a value is
    left out, so that no condition on it holds.
    """
    try:
        return read_result(_Writer(is_kept=True).write(returned))
    except Unshowable:
        return None


def _read_number(digits: str) -> float:
    number = float(digits)
    # This spares most numbers the slow ``repr``, which drops final zeros and gives a small number an exponent.
    is_plain = len(digits) <= _FLOAT_DIGITS and digits[-1] != "0" and ".0000" not in digits
    if is_plain or repr(number) == digits:
        return number
    with suppress(Unshowable, decimal.InvalidOperation):
        scalars.shown_number(Decimal(digits))
        return LongNumber(Decimal(digits))
    return number


#: Reads a result's JSON. The ``str`` of a number has all the digits with which it was written.
read_result = json.JSONDecoder(parse_float=_read_number).decode


def data_json(data: Any) -> str:
    """Write JSON values that have been read before, with all their digits."""
    try:
        marshal.dumps(data)
    except ValueError:
        return _Writer(is_kept=True).write(data)
    return json.dumps(data)


def fits_floats(data: Any) -> bool:
    """Whether plain floats hold all the digits of what ``read_result`` has read."""
    numbers = (leaf for _, leaf in leaves(data) if isinstance(leaf, LongNumber))
    return all(Fraction(str(number)) == Fraction(repr(number)) for number in numbers)


class _Writer:
    """Writes one result. With ``is_kept`` it uses up no iterator, and passes over what it cannot write."""

    def __init__(self, *, is_kept: bool) -> None:
        self._is_kept = is_kept
        self._enclosing: set[int] = set()

    def write(self, value: Any) -> str:
        if value is None or type(value) in (str, int, bool):
            return to_json(value)
        if id(value) in self._enclosing or len(self._enclosing) > MAX_RESULT_NESTING:
            raise Unshowable(f"a result must not hold itself, or be nested more than {MAX_RESULT_NESTING} deep")
        self._enclosing.add(id(value))
        try:
            return self._write_object(value)
        finally:
            self._enclosing.remove(id(value))

    def _write_object(self, value: Any) -> str:
        if isinstance(value, scalars.SECRET_TYPES):
            return to_json(scalars.MASK)
        if isinstance(value, BaseException):  # Under ``error`` it says that the call has failed.
            return to_json(summarise(value))
        if isinstance(value, enum.Enum):
            return self.write(value.value)
        if isinstance(value, scalars.NUMPY_TYPES):
            return self.write(scalars.from_numpy(value))
        if isinstance(value, Decimal | Fraction | LongNumber):
            return _digits(value)
        if _is_model(value):
            return self.write(_dump(value))
        if (fields := _fields(value)) is not None:
            return self._write_table(fields)
        if isinstance(value, set | frozenset):
            members = self._write_members(value)
            return _list_json(sorted(members, key=lambda member: scalars.set_order(json.loads(member))))
        if isinstance(value, _MEMBER_TYPES) or (isinstance(value, Iterator) and not self._is_kept):
            return _list_json(self._write_members(value))
        return to_json(scalars.shown_scalar(value))

    def _write_part(self, part: Any) -> str | None:
        try:
            return self.write(part)
        except Unshowable:
            if self._is_kept:
                return None
            raise

    def _write_members(self, members: Iterable[Any]) -> list[str]:
        return [self._write_part(member) or "null" for member in members]

    def _write_table(self, table: Mapping[Any, Any]) -> str:
        entries = []
        for key, value in table.items():
            key_json = self._write_part(key)
            value_json = self._write_part(value)
            if key_json is not None and value_json is not None:
                name_json = key_json if key_json.startswith('"') else to_json(key_json)
                entries.append(f"{name_json}: {value_json}")
        return f"{{{', '.join(entries)}}}"


def _list_json(members: Iterable[str]) -> str:
    return f"[{', '.join(members)}]"


def _digits(number: Decimal | Fraction | LongNumber) -> str:
    if isinstance(number, LongNumber):
        number = Fraction(str(number)) if "/" in str(number) else Decimal(str(number))
    if isinstance(number, Fraction):
        # If its digits end, there are no more of them than the two parts have bits.
        precision = max(FRACTION_DIGITS, number.numerator.bit_length() + number.denominator.bit_length())
        number = decimal.Context(prec=precision).divide(number.numerator, number.denominator)
    scalars.shown_number(number)  # It refuses a decimal that is not finite, or whose exponent is out of range.
    return format(number, "f")


def _is_model(value: Any) -> bool:
    """Whether this is one of pydantic's models or dataclasses."""
    return hasattr(type(value), "__pydantic_serializer__")


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Return the values of a table or a record as they are, by the names under which they are written."""
    if _is_model(value):
        model = type(value)
        names = {field.serialization_alias or name: name for name, field in model.__pydantic_fields__.items()}
        computed = model.__pydantic_decorators__.computed_fields
        names |= {field.info.alias or name: name for name, field in computed.items()}
        declared = {alias: getattr(value, name, None) for alias, name in names.items()}
        return declared | (getattr(value, "__pydantic_extra__", None) or {})
    if is_dataclass_instance(value):
        return dataclass_values(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return value if isinstance(value, Mapping) else None


def _dump(model: Any) -> Any:
    """A model's own aliases, exclusions and serializers say what leaves it."""
    try:
        dumped = type(model).__pydantic_serializer__.to_python(model, by_alias=True, warnings=False)
        return _with_numbers(dumped, model)
    except Exception as error:  # A serializer or a computed field of the tool's own.
        raise Unshowable(f"a {type(model).__name__} cannot be dumped: {summarise(error)}") from error


def _with_numbers(dumped: Any, source: Any) -> Any:
    """Return a dump with the numbers of its ``source`` that a serializer has made texts of."""
    if isinstance(source, pydantic.RootModel):
        return _with_numbers(dumped, source.root)
    if isinstance(dumped, str):
        is_spelt_out = isinstance(source, int | float) and dumped == str(source)
        return source if is_spelt_out or isinstance(source, Decimal | Fraction) else dumped
    if isinstance(dumped, dict) and (fields := _fields(source)) is not None:
        return {key: _with_numbers(part, fields.get(key)) for key, part in dumped.items()}
    if isinstance(dumped, list | tuple) and isinstance(source, list | tuple) and len(dumped) == len(source):
        members = list(map(_with_numbers, dumped, source))
        return getattr(source, "_make", list)(members)
    return dumped
