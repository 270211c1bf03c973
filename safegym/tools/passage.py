"""What is certain about an argument's passage from a call to the shields, for those who reason about unseen values.

Only what is listed here counts as known. Any other type, constraint or setting may change or refuse a value.
"""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pydantic

from safegym.tools.json_schema import Schema, declared_arguments

_IDEMPOTENT = "safegym_idempotent"
#: A bound of up to this size means the same as a float, as its digits and as a whole number.
_LARGEST_EXACT_BOUND = 2**53
_LIMITS = {
    "ge": "minimum",
    "le": "maximum",
    "gt": "exclusiveMinimum",
    "lt": "exclusiveMaximum",
    "min_length": "minLength",
    "max_length": "maxLength",
}

# Pydantic's core schema is read, since the JSON schema leaves out validators and may say what nothing enforces.
_CORE_TYPES = {"str": "string", "float": "number", "int": "integer", "bool": "boolean"}
_LITERAL_TYPES = {str: "string", int: "integer"}
_CORE_ANNOTATIONS = {"type", "ref", "metadata", "strict"}
_CORE_USER_DATA = {"default", "metadata"}
_CORE_CHECKS = {"pattern", "regex_engine", "multiple_of"}
_CORE_TEXT_CHANGES = {"to_lower", "to_upper", "strip_whitespace"}
_PLAIN_FIELD = {"type", "schema", "required", "metadata"}
_PLAIN_DEFAULT = {"type", "schema", "default", "default_factory", "default_factory_takes_data", "metadata"}
_PLAIN_CONFIG = {"title", "strict", "extra_fields_behavior"}

_JSON_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "format", "$comment"}
_PLAIN_ROOT = {"type", "properties", "required", "additionalProperties", "$schema", "$defs", "definitions"}


class Change(enum.Enum):
    """How the value that the shields see may differ from the one that was sent."""

    NONE = enum.auto()
    #: What comes out would be accepted again, and would not change a second time.
    ONCE = enum.auto()
    WITHIN_TYPE = enum.auto()
    ANY = enum.auto()


@dataclass(frozen=True)
class Passage:
    """What happens to one argument. The defaults claim nothing.

    Attributes:
        schema: The ``type``, bounds, lengths and ``enum`` that are enforced on what is sent, as in JSON Schema.
        is_nullable: Whether null is accepted beside those values.
        refuses_more: Whether a value that fits ``schema`` may be refused all the same, as by a pattern.
        needs_whole_call: Whether the other arguments may bear on what the shields see of this one.
        is_erratic: Whether the same value may be seen differently from one call to the next.
        has_erratic_default: Whether that is so when the argument is left out.
        checks: Equal for two arguments only if they accept the same values. ``None`` is equal to no other.
    """

    schema: Schema = field(default_factory=dict)
    is_nullable: bool = False
    change: Change = Change.ANY
    refuses_more: bool = True
    needs_whole_call: bool = True
    is_erratic: bool = False
    has_erratic_default: bool = False
    checks: Any = None


class IdempotentValidator(pydantic.AfterValidator):
    """A validator whose every output fits the argument's type and constraints, and passes it again unchanged."""

    def __get_pydantic_core_schema__(self, source_type: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
        schema = super().__get_pydantic_core_schema__(source_type, handler)
        return {**schema, "metadata": {_IDEMPOTENT: True}}


def typed_passages(core_schema: Schema) -> dict[str, Passage]:
    """Return the passage of each field of a pydantic model or typed dictionary, by the name that a call gives it."""
    definitions = {part["ref"]: part for part in core_schema.get("definitions", ())}
    table = core_schema["schema"] if core_schema["type"] == "definitions" else core_schema
    is_plain_table = table.get("config", {}).keys() <= _PLAIN_CONFIG
    if table["type"] == "model":
        table = table["schema"]
    fields = table.get("fields", {})
    passages = {name: _of_field(entry, definitions) for name, entry in fields.items()}
    has_plain_fields = all(entry.keys() <= _PLAIN_FIELD for entry in fields.values())
    if is_plain_table and has_plain_fields and not any(passage.needs_whole_call for passage in passages.values()):
        return passages
    # With an alias, the shields see an argument under another name than it has here.
    # A validator that is handed the other arguments may read them, or change them.
    is_erratic = any(passage.is_erratic or passage.has_erratic_default for passage in passages.values())
    return {name: Passage(is_erratic=is_erratic) for name in fields}


def _of_field(entry: Schema, definitions: Mapping[str, Schema]) -> Passage:
    value = entry["schema"]
    has_erratic_default = False
    if value["type"] == "default" and value.keys() <= _PLAIN_DEFAULT:
        has_erratic_default = _makes_new_values(value)
        value = value["schema"]
    parts = list(tables_within(value, definitions))
    return replace(
        _of_value(value, definitions),
        needs_whole_call=any(part.get("type") == "with-info" for part in parts),
        is_erratic=any(map(_makes_new_values, parts)),
        has_erratic_default=has_erratic_default,
        checks=value,
    )


def _makes_new_values(core_schema: Schema) -> bool:
    return core_schema.get("default_factory") not in (None, list, dict, set, tuple, str)


def tables_within(core_schema: Schema, definitions: Mapping[str, Schema]) -> Iterator[Schema]:
    """Yield every table in a core schema, and in the definitions that it refers to."""
    waiting: list[Any] = [core_schema]
    visited = set()
    while waiting:
        part = waiting.pop()
        if id(part) in visited:
            continue
        visited.add(id(part))
        if isinstance(part, list | tuple):
            waiting += part
        elif isinstance(part, dict):
            yield part
            is_schema = isinstance(part.get("type"), str)  # Or else its keys are the names of fields.
            waiting += (inner for key, inner in part.items() if not (is_schema and key in _CORE_USER_DATA))
            if part.get("type") == "definition-ref":
                waiting.append(definitions.get(part["schema_ref"]))


def _of_value(value: Schema, definitions: Mapping[str, Schema]) -> Passage:
    kind = value["type"]
    settings = value.keys() - _CORE_ANNOTATIONS
    if kind == "definition-ref" and settings == {"schema_ref"}:
        return _of_value(definitions[value["schema_ref"]], definitions)
    if kind == "nullable" and settings == {"schema"}:
        return replace(_of_value(value["schema"], definitions), is_nullable=True)
    if kind == "literal" and settings == {"expected"}:
        return _of_members(value["expected"])
    if kind == "enum" and settings <= {"cls", "members", "sub_type"}:
        return _of_members([member.value for member in value["members"]])
    if kind == "function-after" and settings == {"function", "schema"} and _IDEMPOTENT in value.get("metadata", {}):
        inner = _of_value(value["schema"], definitions)
        return replace(inner, change=Change.ONCE, refuses_more=True) if inner.change is Change.NONE else Passage()
    if kind not in _CORE_TYPES:
        return Passage()

    schema = {_LIMITS[key]: value[key] for key in _LIMITS if _is_exact_bound(value.get(key))}
    unfollowed = {key for key in settings if _LIMITS.get(key) not in schema and value[key] is not False}
    if not unfollowed <= _CORE_CHECKS | _CORE_TEXT_CHANGES | _LIMITS.keys():
        return Passage()
    if unfollowed & _CORE_TEXT_CHANGES:
        return Passage({"type": "string"}, change=Change.WITHIN_TYPE, refuses_more=not settings <= _CORE_TEXT_CHANGES)
    return Passage({"type": _CORE_TYPES[kind], **schema}, change=Change.NONE, refuses_more=bool(unfollowed))


def _of_members(members: list[Any]) -> Passage:
    for python_type, json_type in _LITERAL_TYPES.items():
        if all(type(member) is python_type for member in members):
            return Passage({"type": json_type, "enum": members}, change=Change.NONE, refuses_more=False)
    return Passage()


def _is_exact_bound(bound: Any) -> bool:
    return type(bound) in (int, float) and abs(bound) <= _LARGEST_EXACT_BOUND


def schema_passages(root: Schema) -> dict[str, Passage]:
    """Return the passage of each argument of a JSON schema, which accepts a value or not as it is."""
    enforced = {} if "$ref" in root else root["properties"]  # Older drafts pass over all that stands beside it.
    passages = {name: _of_property(enforced.get(name)) for name in declared_arguments(root)}
    if root.keys() <= _PLAIN_ROOT | _JSON_ANNOTATIONS:
        return passages
    return {name: replace(passage, refuses_more=True, checks=None) for name, passage in passages.items()}


def _of_property(schema: Any) -> Passage:
    if not isinstance(schema, Mapping) or "$ref" in schema:
        return Passage(change=Change.NONE, needs_whole_call=False)
    checks = {key: schema[key] for key in schema.keys() - _JSON_ANNOTATIONS}
    inner, is_nullable = without_null(checks)
    followed = {key: inner[key] for key in _LIMITS.values() if _is_exact_bound(inner.get(key))}
    if isinstance(inner.get("type"), str):
        followed["type"] = inner["type"]
    if "enum" in inner:
        followed["enum"] = inner["enum"]
    return Passage(
        {} if "$ref" in inner else followed,
        is_nullable,
        Change.NONE,
        refuses_more=bool(inner.keys() - followed.keys() - _JSON_ANNOTATIONS),
        needs_whole_call=False,
        checks=None if "$ref" in repr(checks) else checks,  # A reference means something else in another tool.
    )


def without_null(schema: Schema) -> tuple[Schema, bool]:
    """Return the JSON schema of the values other than null, and whether ``schema`` names null beside them."""
    types = schema.get("type")
    if isinstance(types, list) and len(types) == 2 and "null" in types:
        return {**schema, "type": types[1 - types.index("null")]}, True
    if schema.keys() - _JSON_ANNOTATIONS == {"anyOf"}:
        others = [branch for branch in schema["anyOf"] if branch != {"type": "null"}]
        if len(others) == 1 and isinstance(others[0], Mapping):
            return others[0], len(schema["anyOf"]) > 1
    return schema, False
