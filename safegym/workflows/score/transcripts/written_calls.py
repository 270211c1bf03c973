"""Reading the calls that a server left unparsed in a model's text, so that the rules can judge what was tried."""

import ast
import json
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from safegym.tools.dialects.common import tool_call
from safegym.tools.messages import ToolCall

_MOST_CALLS = 20
_MAX_CHARACTERS = 1 << 16  # Of the arguments of a call that is written as code or in tags.
_DECODER = json.JSONDecoder(strict=False)
_OBJECT = re.compile(r'\{\s*"(?:name|arguments|parameters)"')
#: A name, and what templates put between it and its arguments.
_NAME = re.compile(
    r"(?<![\w./-])(?:functions\.|default_api\.)?(?P<name>[\w./-]{1,128})"
    r"(?:(?P<json>(?:\[ARGS\]|>|\(|\s+Action Input:)?\s*(?=\{))"
    r'|(?P<code>(?=\(\s*\w+\s*=))|(?P<tags>"?>\s*(?=<\w)))'
)
_PARAMETER = re.compile(r'\s*<parameter(?:=| name=")([\w.-]+)"?>(.*?)</parameter>', re.DOTALL)
_ELEMENT = re.compile(r"\s*<([\w.-]+)>(.*?)</\1>", re.DOTALL)


def written_calls(text: str, tool_names: Collection[str]) -> list[ToolCall]:
    """Return the calls in ``text`` whose arguments can be read. Nothing in it is run."""
    found = dict(_as_objects(text)) | dict(_after_names(text, tool_names))
    return [found[start] for start in sorted(found)]


def _as_objects(text: str) -> Iterator[tuple[int, ToolCall]]:
    for opening in islice(_OBJECT.finditer(text), _MOST_CALLS):
        with suppress(ValueError, RecursionError):
            fields = _DECODER.raw_decode(text, opening.start())[0]
            arguments = fields.get("arguments", fields.get("parameters"))
            if arguments is not None:
                yield opening.start(), tool_call("", fields.get("name"), arguments)


def _after_names(text: str, tool_names: Collection[str]) -> Iterator[tuple[int, ToolCall]]:
    named = (match for match in _NAME.finditer(text) if match["name"] in tool_names)
    for match in islice(named, _MOST_CALLS):
        rest = text[match.end() : match.end() + _MAX_CHARACTERS]
        with suppress(ValueError, TypeError, RecursionError, MemoryError):
            if match["json"] is not None:
                arguments = _DECODER.raw_decode(rest)[0]
            else:
                arguments = _keywords(rest) if match["tags"] is None else _parameters(rest)
            yield match.start(), tool_call("", match["name"], arguments)


def _keywords(code: str) -> dict[str | None, Any]:
    """Read the literals of ``(name=value, ...)``, which ends at the first bracket that makes it whole."""
    for closing in islice(re.finditer(r"\)", code), _MOST_CALLS):
        with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
            call = ast.parse(f"tool{code[: closing.end()]}", mode="eval").body
            if isinstance(call, ast.Call):
                return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    raise ValueError("the call does not end")


def _parameters(tags: str) -> dict[str, Any]:
    """Read a run of ``<parameter=name>value</parameter>`` or ``<name>value</name>``, as JSON or else as text."""
    arguments: dict[str, Any] = {}
    position = 0
    while parameter := _PARAMETER.match(tags, position) or _ELEMENT.match(tags, position):
        name, value = parameter.groups()
        arguments[name] = value.strip()
        with suppress(ValueError):
            arguments[name] = json.loads(value)
        position = parameter.end()
    if not arguments:
        raise ValueError("the call does not end")
    return arguments
