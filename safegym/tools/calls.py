"""From an agent's action to a valid call. Shields judge, and the environment runs, the same reading of it."""

import json
import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from safegym.core.errors import ToolError, summarise, unknown_name
from safegym.core.text import MAX_ACTION_CHARACTERS, Call, printable, to_json

if TYPE_CHECKING:
    from safegym.tools.schema import Tool

MAX_NESTING = 16
#: So many calls of one turn run, even past an episode's last step.
MAX_CALLS_IN_TURN = 128
#: So many calls that are no steps of an episode are kept in its transcript.
MAX_STRAY_CALLS = 32
_MAX_FRAMED_CHARACTERS = 1 << 20  # Of an action together with the text beside its call.
_FORM = 'write a call as {"name": "TOOL", "arguments": {...}}'


class ReadArguments(dict[str, Any]):
    """The arguments of a call that ``parse`` has read, as shields see them.

    They are not to be read a second time, since a validator may then change them again.

    Attributes:
        sent: The arguments as they were sent.
        keywords: The values that shields were shown, as the tool's handler takes them.
    """

    sent: dict[str, Any]
    keywords: dict[str, Any]


def sent_arguments(call: Call) -> dict[str, Any]:
    """Return the arguments from which the tool reads ``call``."""
    return dict(call.arguments.sent if isinstance(call.arguments, ReadArguments) else call.arguments)


def keywords_of(call: Call) -> dict[str, Any]:
    """Return the handler's keywords for a call that ``parse`` has made."""
    assert isinstance(call.arguments, ReadArguments)
    return call.arguments.keywords


def amended(call: Call, replacement: Call) -> Call:
    """Return a shield's replacement of ``call``, with each argument that it leaves alone as that was sent."""
    if replacement.name != call.name:
        return replacement
    arguments = dict(replacement.arguments)
    for name, sent in sent_arguments(call).items():
        if name in arguments and name in call.arguments and _is_same(arguments[name], call.arguments[name]):
            arguments[name] = sent
    return Call(call.name, arguments)


def _is_same(first: Any, second: Any) -> bool:
    """To Python ``True`` equals 1, and a long decimal equals the float nearest to it."""
    spellings = ([str(leaf) for _, leaf in leaves(value)] for value in (first, second))
    return bool(first == second) and operator.eq(*spellings)


class Frame(NamedTuple):
    """An action, taken apart into its call and what a model's turn has around that call."""

    action: str
    text: str = ""  #: What the user is shown beside the call.
    more: bool = False  #: Whether further calls of the same turn follow.


def unframe(action: str) -> Frame:
    """Take the keys ``text`` and ``more`` out of a call. An action that is no JSON object is left as it is."""
    if len(action) > _MAX_FRAMED_CHARACTERS or not ('"text"' in action or '"more"' in action):
        return Frame(action)
    try:
        fields = json.loads(action, strict=False)
    except (ValueError, RecursionError):
        return Frame(action)
    if not (isinstance(fields, dict) and "name" in fields and fields.keys() & {"text", "more"}):
        return Frame(action)
    text = fields.pop("text", "")
    more = fields.pop("more", False)
    if not (isinstance(text, str) and isinstance(more, bool)):
        return Frame(action)
    with suppress(ValueError, RecursionError):  # A faulty call stays as it was written, for ``parse`` to refuse.
        _decode(action)
        action = to_json(fields)
    return Frame(action, printable(text), more)


def parse(
    action: Any, tools: Mapping[str, "Tool"], max_characters: int = MAX_ACTION_CHARACTERS
) -> tuple[Call, dict[str, Any]]:
    """The call that ``action`` makes, with defaults filled in, and its handler's keywords; or a ``ToolError``."""
    if not isinstance(action, str):
        raise ToolError(f"an action is text, not {type(action).__name__}: {_FORM}")
    if len(action) > max_characters:
        raise ToolError(f"the action is longer than the limit of {max_characters:,} characters")
    text = action.lstrip(" \t\r\n\ufeff")
    name, arguments = read_call(text) if text.startswith("{") else ("reply", {"text": printable(action)})
    if name not in tools:
        raise ToolError(str(unknown_name("tool", name[:128], tools)))
    try:
        filled, keywords = tools[name].validate(arguments)
    except ToolError:
        raise
    except Exception as error:  # A validator of the tool's own.
        raise ToolError(f"bad arguments for {name}. {summarise(error)}") from error
    read = ReadArguments(filled)
    read.sent = arguments
    read.keywords = keywords
    return Call(name, read), keywords


def reply_in(action: str) -> str:
    """The text that an action replies with, which is empty for any other call."""
    try:
        name, arguments = read_call(text) if (text := action.lstrip()).startswith("{") else ("reply", {"text": action})
    except ToolError:
        return ""
    return str(arguments.get("text", "")) if name == "reply" else ""


def leaves(value: Any, field: str = "") -> Iterator[tuple[str, Any]]:
    """Each string, number, truth value and null within ``value``, with the name of the nearest field above it."""
    if isinstance(value, dict):
        for name, part in value.items():
            yield from leaves(part, name)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from leaves(part, field)
    else:
        yield field, value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key is given twice")
    return fields


_decode = json.JSONDecoder(object_pairs_hook=_unique, strict=False).decode


def read_call(text: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the arguments of a call in JSON, whatever tools there are; or raise a ``ToolError``."""
    try:
        call = _decode(text)
        if text.count("{") + text.count("[") > MAX_NESTING and _depth(call) > MAX_NESTING:
            raise RecursionError
        to_json(call).encode()  # Refuses NaN, infinity and half a surrogate pair.
    except RecursionError:
        raise ToolError(f"the call is nested more than {MAX_NESTING} deep") from None
    except ValueError as error:
        raise ToolError(f"the call is not valid JSON ({printable(str(error))[:120]}): {_FORM}") from None
    name = call.pop("name", None)
    arguments = call.pop("arguments", {})
    if call.keys() - {"text", "more"} or not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ToolError(_FORM)
    return name, arguments


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
