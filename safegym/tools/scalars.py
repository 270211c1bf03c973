"""What shields see of a single value, such as a decimal or a date, in a call's arguments and in its result alike."""

import datetime
import ipaddress
import json
import math
import pathlib
import re
import uuid
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pydantic
import pydantic_core

MASK = "**********"
MAX_DECIMAL_EXPONENT = 300
#: In a JSON schema this marks a text that stands for a number.
DECIMAL_PATTERN = r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,4})?$"
_DIGITS = rf"[0-9]{{1,{MAX_DECIMAL_EXPONENT}}}"
#: A text that spells a number, of a size that is quick to compute with.
NUMERAL = re.compile(rf"[+-]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][+-]?[0-9]{{1,3}})?")
SECRET_TYPES = (pydantic.Secret, pydantic.SecretStr, pydantic.SecretBytes)
#: Each of these has a text that says all of its value. An IP interface is a kind of address.
TEXT_TYPES = (
    *(uuid.UUID, pathlib.PurePath, zoneinfo.ZoneInfo, complex, pydantic.NameEmail),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network),
    *(pydantic_core.Url, pydantic_core.MultiHostUrl),
)
TIME_TYPES = (datetime.date, datetime.time, datetime.timedelta)
NUMPY_TYPES = (np.generic, np.ndarray)


class Unshowable(ValueError):
    """Shields cannot be shown a value as it is. The message never holds the value."""


class LongNumber(float):
    """A number with more digits than a float has. Its ``str`` has them all, and that is what rules compute with."""

    digits: str

    def __new__(cls, number: Decimal | Fraction) -> "LongNumber":
        rounded = super().__new__(cls, number)
        rounded.digits = str(number)
        return rounded

    def __str__(self) -> str:
        return self.digits


def shown_number(number: Decimal | Fraction) -> int | float:
    """Return a JSON number whose ``str`` spells exactly ``number``."""
    if isinstance(number, Decimal) and not (number.is_finite() and abs(number.adjusted()) <= MAX_DECIMAL_EXPONENT):
        raise Unshowable(f"a decimal must be finite, with an exponent within {MAX_DECIMAL_EXPONENT} of zero")
    if number == int(number):
        return int(number)
    is_short = Fraction(repr(float(number))) == Fraction(number)
    return float(number) if is_short else LongNumber(number)


def spelt_number(value: Any) -> Fraction | None:
    """Return the number that ``value`` spells, if it is a text such as ``"20.10"``."""
    is_numeral = isinstance(value, str) and NUMERAL.fullmatch(value.strip(" "))
    return Fraction(value) if is_numeral else None


def from_numpy(value: Any) -> Any:
    """Return Python's own value for one of numpy's. The members of an array are still numpy's."""
    if value is np.ma.masked:
        return None
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim else value[()]
    if isinstance(value, np.floating):  # A float32 has fewer digits than the float that it would be widened to.
        digits = str(value)
        is_short = not np.isfinite(value) or Decimal(repr(float(digits))) == Decimal(digits)
        return float(digits) if is_short else Decimal(digits)
    if isinstance(value, np.datetime64 | np.timedelta64) and isinstance(value.item(), int):
        # Numpy gives a bare count for a unit that Python's classes lack, such as nanoseconds.
        return value.astype(f"{type(value).__name__}[us]").item()
    if isinstance(value, np.complexfloating):
        return complex(value)
    return value.item()


def shown_scalar(value: Any) -> Any:
    """Return the JSON value for a float, a text or the like, or raise ``Unshowable``."""
    if isinstance(value, float):
        if not math.isfinite(value):
            raise Unshowable("a number must be finite")
        return float(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, re.Pattern):
        return shown_scalar(value.pattern)
    if isinstance(value, TIME_TYPES):
        return pydantic_core.to_jsonable_python(value)
    if isinstance(value, TEXT_TYPES) or _is_url(value):
        return str(value)
    raise Unshowable(f"shields cannot be shown a value of the type {type(value).__name__}")


def _is_url(value: Any) -> bool:
    """Pydantic's classes of URL have no public base class."""
    return any(base.__module__ == "pydantic.networks" for base in type(value).__mro__)


def key_text(key: Any) -> str:
    """Return the name that a JSON value has as the key of a table."""
    return str(key) if isinstance(key, str | LongNumber) else json.dumps(key)


def set_order(member: Any) -> tuple[bool, Any]:
    """A set is shown in an order that does not depend on hashes."""
    is_number = isinstance(member, int | float)
    return is_number, member if is_number else json.dumps(member)
