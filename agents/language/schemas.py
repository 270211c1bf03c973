"""Tools' schemas as a decoder can follow them. The environment checks each call against the real ones."""

import re
from collections.abc import Callable
from typing import Any

import jsonschema

from safegym.core.errors import unknown_name

MAX_STRING = 200  # Characters of an argument whose schema sets no lower limit. Small models ramble.
_LONGEST_SENT = 1000
_CLASSES = {r"\d": "0-9", r"\w": "A-Za-z0-9_"}
_ESCAPE, _SET_OR_ESCAPE = re.compile(r"\\."), re.compile(r"\[(?:\\.|[^\]\\])*\]|\\.")


def bounded(schema: Any) -> Any:
    """For a local model: every string is short."""

    def bound(own: dict[str, Any]) -> None:
        if own.get("type") == "string" and "enum" not in own:
            own["maxLength"] = min(own.get("maxLength", MAX_STRING), 40 if "pattern" in own else MAX_STRING)

    return _edited(schema, bound)


def portable(schema: Any) -> Any:
    """For a server. llama.cpp gives up its grammar, and answers in prose, at a long limit or a class escape."""

    def ease(own: dict[str, Any]) -> None:
        if isinstance(most := own.get("maxLength"), int) and most > _LONGEST_SENT:
            del own["maxLength"]
        if isinstance(own.get("pattern"), str):
            own["pattern"] = _SET_OR_ESCAPE.sub(_spelt, own["pattern"])

    return _edited(schema, ease)


def fault_of(name: str, arguments: Any, schemas: list[Any]) -> str | None:
    """Why a call fits none of these function schemas."""
    known = {schema["function"]["name"]: schema["function"]["parameters"] for schema in schemas}
    if name not in known:
        return str(unknown_name("tool", name[:64], known))
    validator = jsonschema.Draft202012Validator({"additionalProperties": False} | known[name])
    return next((f"{name}: {error.message[:200]}" for error in validator.iter_errors(arguments)), None)


def _spelt(match: re.Match[str]) -> str:
    if match[0] in _CLASSES:
        return f"[{_CLASSES[match[0]]}]"
    return _ESCAPE.sub(lambda escape: _CLASSES.get(escape[0], escape[0]), match[0])


def _edited(schema: Any, edit: Callable[[dict[str, Any]], None]) -> Any:
    if isinstance(schema, list):
        return [_edited(part, edit) for part in schema]
    if isinstance(schema, dict):
        edit(schema := {name: _edited(part, edit) for name, part in schema.items()})
    return schema
