"""What can be told of a value before any call is made: its kinds, its fields and its members."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from safegym.shields.tools.expressions import Values, exact
from safegym.tools.json_schema import Schema, referent
from safegym.tools.schema import ToolSpec

#: What expressions call each type of JSON Schema.
_KINDS = {
    "number": "number",
    "integer": "number",
    "string": "text",
    "boolean": "truth value",
    "array": "list",
    "object": "table",
    "null": "null",
}
_JSON_TYPES = {kind: json_type for json_type, kind in _KINDS.items()}
EVERY_KIND = frozenset(_KINDS.values())
_FURTHER_FIELDS = ("additionalProperties", "unevaluatedProperties", "patternProperties")
_EXAMPLE_TEXTS = {
    "date": "2000-01-01",
    "date-time": "2000-01-01T00:00:00Z",
    "time": "00:00:00",
    "duration": "PT1S",
    "uri": "https://example.com/",
    "email": "name@example.com",
    "uuid": "00000000-0000-4000-8000-000000000000",
}
_MOST_EXAMPLE_PARTS = 1000


class _Part(NamedTuple):
    """A schema, with the document in which its references are looked up."""

    schema: Any
    root: Schema


@dataclass(frozen=True)
class ValueShape:
    """A value that fits one of these schemas. Where a schema is not understood, the value may be anything."""

    alternatives: tuple[_Part, ...]

    @staticmethod
    def of_schema(schema: Any, root: Schema | None = None) -> "ValueShape":
        """Return the shape of a schema's values. A default is not validated, so it counts beside those."""
        shape = ValueShape((_Part(schema, root or {}),))
        if isinstance(schema, Mapping) and "default" in schema:
            return shape | ValueShape.of_value(schema["default"])
        return shape

    @staticmethod
    def of_kind(kind: str) -> "ValueShape":
        """Return the shape of all values of one kind, such as ``"number"``."""
        return ValueShape.of_schema({"type": _JSON_TYPES[kind]})

    @staticmethod
    def of_value(value: Any) -> "ValueShape":
        """Return the shape of all values that are built like this one."""
        return ValueShape.of_schema(_schema_of(value))

    @staticmethod
    def any_of(shapes: Iterable["ValueShape"]) -> "ValueShape":
        """Return the shape of a value that has any of these shapes."""
        parts = {id(part.schema): part for shape in shapes for part in shape.alternatives}
        return ValueShape(tuple(parts.values()))

    def __or__(self, other: "ValueShape") -> "ValueShape":
        return ValueShape.any_of([self, other])

    @property
    def kinds(self) -> frozenset[str]:
        """The kinds that the value may have."""
        return frozenset().union(*(_kinds(schema, root, {}) for schema, root in self.alternatives))

    def fields(self) -> dict[str, "ValueShape"] | None:
        """Return the shape of each field that it may have as a table, or ``None`` if it may have any.

        As with a tool's arguments, a schema that names some fields has no others, unless it says that it has.
        """
        fields: dict[str, ValueShape] = {}
        required_names: list[str] = []
        for schema, root in self._being("table"):
            if not _describes("table", schema, root, {}):
                return None
            for part in _parts_within(schema, root):
                if part is None or any(part.get(keyword, False) is not False for keyword in _FURTHER_FIELDS):
                    return None
                for name, field_schema in part.get("properties", {}).items():
                    fields[name] = fields.get(name, _NOTHING) | ValueShape.of_schema(field_schema, root)
                required_names += [name for name in _branches(part, "required") if isinstance(name, str)]
        return dict.fromkeys(required_names, ANYTHING) | fields

    def members(self) -> "ValueShape":
        """Return the shape of what it may hold as a list."""
        shapes = []
        for schema, root in self._being("list"):
            parts = list(_parts_within(schema, root))
            if not _describes("list", schema, root, {}) or any(part is None or "prefixItems" in part for part in parts):
                return ANYTHING
            shapes += [ValueShape.of_schema(part["items"], root) for part in parts if part and "items" in part]
        return ValueShape.any_of(shapes)

    def _being(self, kind: str) -> list[_Part]:
        return [part for part in self.alternatives if kind in _kinds(part.schema, part.root, {})]


ANYTHING = ValueShape.of_schema(True)
_NOTHING = ValueShape(())


def declared_shape(spec: ToolSpec, argument: str) -> ValueShape:
    """Return the shape that a tool's schema gives one of its arguments."""
    return ValueShape.of_schema(spec.arguments[argument], spec.parameters)


def tried_shape(spec: ToolSpec, argument: str) -> ValueShape:
    """Return the declared shape, with what the tool makes of an example. It may convert a value, or add a field."""
    shape = declared_shape(spec, argument)
    with suppress(Exception):  # A validator of the tool's own may refuse the example in any way.
        example = _example(spec.arguments[argument], spec.parameters, iter(range(_MOST_EXAMPLE_PARTS)))
        shape |= ValueShape.of_value(spec.read({argument: example})[argument])
    return shape


def _kind_of(value: Any) -> str:
    return "number" if isinstance(value, float) else Values().kind(exact(value) if isinstance(value, int) else value)


def _schema_of(value: Any) -> Schema:
    """Return a schema for values of the same build."""
    if isinstance(value, dict):
        properties = {name: _schema_of(part) for name, part in value.items()}
        return {"type": "object", "properties": properties, "additionalProperties": False}
    if isinstance(value, list):
        return {"type": "array", "items": {"anyOf": [_schema_of(member) for member in value]}}
    return {"type": _JSON_TYPES[_kind_of(value)]}


def _branches(schema: Schema, keyword: str) -> list[Any]:
    branches = schema.get(keyword, [])
    return branches if isinstance(branches, list) else [branches]


def _kinds(schema: Any, root: Schema, known: dict[int, frozenset[str]]) -> frozenset[str]:
    if not isinstance(schema, Mapping):
        return EVERY_KIND
    if id(schema) in known:
        return known[id(schema)]
    kinds = known[id(schema)] = EVERY_KIND  # A schema that refers back to itself rules nothing out by that.
    if isinstance(schema.get("$ref"), str):  # Older drafts pass over the keywords beside a reference.
        kinds = _kinds(referent(root, schema["$ref"]), root, known)
    else:
        types = _branches(schema, "type")
        if types and all(isinstance(name, str) and name in _KINDS for name in types):
            kinds &= {_KINDS[name] for name in types}
        if "enum" in schema:
            kinds &= set(map(_kind_of, schema["enum"]))
        for branch in _branches(schema, "allOf"):
            kinds &= _kinds(branch, root, known)
        for keyword in schema.keys() & {"anyOf", "oneOf"}:
            kinds &= frozenset().union(*(_kinds(branch, root, known) for branch in _branches(schema, keyword)))
    known[id(schema)] = kinds
    return kinds


def _describes(kind: str, schema: Any, root: Schema, known: dict[int, bool]) -> bool:
    """Whether the schema says what is inside every table, or every list, that fits it."""
    if not isinstance(schema, Mapping):
        return False
    if id(schema) not in known:
        known[id(schema)] = False
        certain = _branches(schema, "allOf")
        if isinstance(schema.get("$ref"), str):
            certain = [*certain, referent(root, schema["$ref"])]
        choices = [_branches(schema, keyword) for keyword in schema.keys() & {"anyOf", "oneOf"}]
        names_fields = bool(schema.get("properties")) or schema.get("additionalProperties") is False
        known[id(schema)] = (
            (names_fields if kind == "table" else "items" in schema)
            or kind not in _kinds(schema, root, {})
            or any(_describes(kind, branch, root, known) for branch in certain)
            or any(all(_describes(kind, branch, root, known) for branch in branches) for branches in choices)
        )
    return known[id(schema)]


def _parts_within(schema: Any, root: Schema) -> Iterator[Schema | None]:
    """Yield each subschema that may describe the value itself, and ``None`` for one that cannot be looked up."""
    waiting = [schema]
    visited = set()
    while waiting:
        part = waiting.pop()
        if not isinstance(part, Mapping) or id(part) in visited:
            continue
        visited.add(id(part))
        yield part
        for keyword in part.keys() & {"$ref", "$dynamicRef", "$recursiveRef"}:
            target = referent(root, str(part[keyword]))
            if target is None:
                yield None
            waiting.append(target)
        for keyword in ("allOf", "anyOf", "oneOf", "extends", "if", "then", "else"):
            waiting += _branches(part, keyword)
        for keyword in ("dependentSchemas", "dependencies"):
            waiting += part.get(keyword, {}).values()


def _example(schema: Any, root: Schema, allowance: Iterator[int]) -> Any:
    """Return a plain value that is likely to fit. ``StopIteration`` says that it has used up its allowance of parts."""
    next(allowance)
    if "$ref" in schema:
        return _example(referent(root, schema["$ref"]), root, allowance)
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][0]
    branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if branches:
        return _example(branches[0], root, allowance)
    match schema.get("type"):
        case "object":
            return {name: _example(schema["properties"][name], root, allowance) for name in schema.get("required", ())}
        case "array":
            return [_example(schema["items"], root, allowance) for _ in range(schema.get("minItems") or 1)]
        case "number" | "integer":
            return min(schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1), schema.get("maximum", 2**53))
        case "boolean":
            return True
    return _EXAMPLE_TEXTS.get(schema.get("format"), "1" * (schema.get("minLength") or 1))
