"""What shields see of arguments that a JSON schema describes: the same as of the types that it was made from."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from safegym.tools.json_schema import REFERENCES, Schema, as_list, declared_arguments, matches, referent
from safegym.tools.scalars import DECIMAL_PATTERN, Unshowable, shown_number

#: Some versions of pydantic give a decimal's text a pattern that begins so.
_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"


class SchemaView:
    """Fills in the defaults that a schema gives, at any depth. Nothing is filled in within a default."""

    def __init__(self, root: Schema, validator: Any) -> None:
        self._root = root
        self._validator = validator
        self._referent = functools.cache(functools.partial(referent, root))
        arguments = declared_arguments(root)
        self._defaults = {name: part["default"] for name, part in arguments.items() if "default" in part}
        self._has_defaults = '"default"' in json.dumps(root)
        self._has_decimals = _holds_decimal(root)

    def read(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return what shields see of valid ``arguments``, and the handler's keywords."""
        if self._has_defaults and any(isinstance(value, dict | list) for value in arguments.values()):
            arguments = self._fill_fields(arguments, self._applying([self._root], arguments))
        text = json.dumps(self._defaults | arguments)
        seen = json.loads(text)
        if self._has_decimals:
            seen = self._with_numbers(seen, [self._root])
        return seen, json.loads(text)

    def shown_defaults(self) -> dict[str, Any]:
        """Return the arguments' defaults as shields see them, if that may differ from how they are written."""
        with suppress(Unshowable):  # A call that relies on such a default is refused.
            return self.read({})[0] if self._has_decimals else {}
        return {}

    def _with_numbers(self, value: Any, schemas: Sequence[Any]) -> Any:
        """Return ``value`` with a number for each decimal that is written as text."""
        parts = self._applying(schemas, value)
        if isinstance(value, dict):
            return {
                name: self._with_numbers(field, [schema for part in parts for schema in _of_field(part, name)])
                for name, field in value.items()
            }
        if isinstance(value, list):
            return [
                self._with_numbers(member, [_of_member(part, index) for part in parts])
                for index, member in enumerate(value)
            ]
        if isinstance(value, str) and any(map(_is_decimal, parts)) and re.fullmatch(DECIMAL_PATTERN, value):
            return shown_number(Decimal(value))
        return value

    def _fill(self, value: Any, schemas: Sequence[Any]) -> Any:
        if not (schemas and isinstance(value, dict | list)):
            return value
        parts = self._applying(schemas, value)
        if isinstance(value, list):
            return [self._fill(member, [_of_member(part, at) for part in parts]) for at, member in enumerate(value)]
        filled = self._fill_fields(value, parts)
        for part in parts:
            for name, field in part.get("properties", {}).items():
                if isinstance(field, Mapping) and "default" in field:
                    filled.setdefault(name, field["default"])
        return filled

    def _fill_fields(self, table: dict[str, Any], parts: Sequence[Schema]) -> dict[str, Any]:
        return {
            name: self._fill(value, [field for part in parts for field in _of_field(part, name)])
            for name, value in table.items()
        }

    def _applying(self, schemas: Sequence[Any], value: Any) -> list[Schema]:
        """Return the subschemas that describe ``value`` itself, through references and alternatives that fit."""
        waiting = list(schemas)
        found: dict[int, Schema] = {}
        while waiting:
            part = waiting.pop(0)
            if not isinstance(part, Mapping) or id(part) in found:
                continue
            found[id(part)] = part
            waiting += [self._referent(part[key]) for key in REFERENCES if isinstance(part.get(key), str)]
            waiting += as_list(part.get("allOf"))
            for keyword in ("anyOf", "oneOf"):
                waiting.append(self._best_branch(as_list(part.get(keyword, [])), value))
            if isinstance(part.get("if"), Mapping | bool):
                waiting.append(part.get("then" if self._fits(part["if"], value) else "else"))
        return list(found.values())

    def _best_branch(self, branches: Sequence[Any], value: Any) -> Any:
        """Of several that fit, pydantic takes the first that knows most of the given fields, and so does this."""
        fitting = [branch for branch in branches if isinstance(branch, Mapping) and self._fits(branch, value)]

        def known_fields(branch: Schema) -> int:
            target = self._referent(branch["$ref"]) if isinstance(branch.get("$ref"), str) else branch
            is_table = isinstance(value, dict) and isinstance(target, Mapping)
            return len(value.keys() & target.get("properties", {}).keys()) if is_table else 0

        return max(fitting, key=known_fields, default=None)

    def _fits(self, schema: Any, value: Any) -> bool:
        return next(self._validator.descend(value, schema), None) is None


def _is_decimal(schema: Schema) -> bool:
    """Whether the schema takes a number, or a text that is marked as spelling one."""
    branches = [branch for branch in as_list(schema.get("anyOf")) if isinstance(branch, Mapping)]
    patterns = (str(branch.get("pattern")) for branch in branches if branch.get("type") == "string")
    takes_number = "type" not in schema and any(branch.get("type") == "number" for branch in branches)
    return takes_number and any(pattern.startswith((DECIMAL_PATTERN, _PYDANTIC_DECIMAL)) for pattern in patterns)


def _holds_decimal(part: Any) -> bool:
    if isinstance(part, Mapping):
        return _is_decimal(part) or any(map(_holds_decimal, part.values()))
    return isinstance(part, list) and any(map(_holds_decimal, part))


def _of_field(table: Schema, name: str) -> list[Any]:
    """Return the schemas that a table's schema applies to one of its fields."""
    schemas = [part for pattern, part in table.get("patternProperties", {}).items() if matches(pattern, name)]
    if name in table.get("properties", {}):
        schemas.insert(0, table["properties"][name])
    return schemas or [table.get("additionalProperties")]


def _of_member(array: Schema, index: int) -> Any:
    """Return the schema of a list's member. Older drafts have a list under ``items`` for ``prefixItems``."""
    items = array.get("items")
    first, rest = (
        (items, array.get("additionalItems")) if isinstance(items, list) else (array.get("prefixItems"), items)
    )
    return first[index] if isinstance(first, list) and index < len(first) else rest
