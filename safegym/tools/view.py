"""What shields see of a typed tool's arguments: the values that the tool receives, under the schema's names.

The values themselves are read. No serializer has a part in it, since a serializer may write anything. Pydantic's core
schema gives only the names of fields.
"""

import dataclasses
import enum
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import pydantic

from safegym.tools.json_schema import Schema
from safegym.tools.scalars import (
    MASK,
    NUMPY_TYPES,
    SECRET_TYPES,
    Unshowable,
    from_numpy,
    key_text,
    set_order,
    shown_number,
    shown_scalar,
)

LIST_TYPES = (list, tuple, set, frozenset, deque)
#: The keys under which a core schema holds other schemas for the same value.
_SAME_VALUE = ("schema", "choices", "steps", "lax_schema", "strict_schema", "json_schema")
_RECORDS = ("model", "dataclass")


def fields_of(table: Schema) -> dict[str, Schema]:
    """Return the fields of a core schema by their names in Python. Most kinds of schema have none."""
    fields = table.get("fields", {})
    return {field["name"]: field for field in fields} if isinstance(fields, list) else fields


def schema_name(name: str, field: Schema) -> str:
    """Return the name that the JSON schema gives a field: its first alias that is no path, or else its own."""
    alias = field.get("validation_alias", name)
    if isinstance(alias, str):
        return alias
    paths = alias if isinstance(alias[0], list) else [alias]
    return next((path[0] for path in paths if len(path) == 1), name)


class View:
    """Turns the values of one core schema into JSON values."""

    def __init__(self, core_schema: Schema) -> None:
        self.definitions: dict[str, Schema] = {part["ref"]: part for part in core_schema.get("definitions", ())}
        self._root = core_schema

    def of(self, value: Any) -> Any:
        """Return what shields see of ``value``, or raise ``Unshowable``."""
        return self._show(value, [self._root])

    def _show(self, value: Any, schemas: Sequence[Schema]) -> Any:
        """``schemas`` are those from which ``value`` may have come."""
        if value is None or type(value) in (str, int, bool):
            return value
        if isinstance(value, NUMPY_TYPES):
            return self._show(from_numpy(value), schemas)
        if isinstance(value, SECRET_TYPES):
            return self._secret(self._show(value.get_secret_value(), schemas))
        if isinstance(value, enum.Enum):
            return self._show(value.value, [])
        if isinstance(value, pydantic.BaseModel) or is_dataclass_instance(value):
            return self._record(value, schemas)
        if isinstance(value, Mapping):
            return self._table(value, self._unwrapped(schemas))
        if isinstance(value, LIST_TYPES):
            return self._list(value, self._unwrapped(schemas))
        if isinstance(value, Decimal | Fraction):
            return self._number(value)
        return shown_scalar(value)

    def _secret(self, shown: Any) -> Any:
        return shown

    def _number(self, number: Decimal | Fraction) -> Any:
        return shown_number(number)

    def _list(self, members: Any, schemas: Sequence[Schema]) -> list[Any]:
        shown = [self._show(member, _member_schemas(schemas, index)) for index, member in enumerate(members)]
        return sorted(shown, key=set_order) if isinstance(members, set | frozenset) else shown

    def _record(self, record: Any, schemas: Sequence[Schema]) -> Any:
        described = [part for part in self._unwrapped(schemas) if part.get("cls") is type(record)]
        if not described and hasattr(record, "__pydantic_core_schema__"):  # It is a default, or a validator made it.
            core_schema = record.__pydantic_core_schema__
            self.definitions |= {part["ref"]: part for part in core_schema.get("definitions", ())}
            described = [part for part in self._unwrapped([core_schema]) if part["type"] in _RECORDS]
        inner = [part["schema"] for part in described]
        if isinstance(record, pydantic.RootModel):
            return self._show(record.root, inner)
        by_alias = all(part.get("config", {}).get("validate_by_alias", True) for part in described)
        if isinstance(record, pydantic.BaseModel):
            values = {name: getattr(record, name) for name in type(record).model_fields if name in record.__dict__}
            others = {**(record.model_extra or {}), **self._computed(record)}
        else:
            values = dataclass_values(record)
            others = {}
            if any(part.get("config", {}).get("extra_fields_behavior") == "allow" for part in described):
                others = {name: value for name, value in vars(record).items() if name not in values}
        shown = self._table(values, self._unwrapped(inner), by_alias)
        return self._joined([*shown.items(), *self._table(others, []).items()])

    def _computed(self, model: pydantic.BaseModel) -> dict[str, Any]:
        return {name: getattr(model, name) for name in model.__pydantic_decorators__.computed_fields}

    def _table(self, table: Mapping[Any, Any], schemas: Sequence[Schema], by_alias: bool = True) -> dict[str, Any]:
        value_schemas = [part["values_schema"] for part in schemas if "values_schema" in part]
        by_alias = by_alias and all(part.get("config", {}).get("validate_by_alias", True) for part in schemas)
        field_tables = [fields_of(part) for part in schemas]
        pairs = []
        for key, value in table.items():
            fields = [field_table[key] for field_table in field_tables if key in field_table]
            name = schema_name(key, fields[0]) if fields and by_alias else self._show(key, [])
            shown = self._show(value, [*value_schemas, *(field["schema"] for field in fields)])
            pairs.append((key_text(name), shown))
        return self._joined(pairs)

    def _joined(self, pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            raise Unshowable("two fields of a table have the same name")
        return table

    def _unwrapped(self, schemas: Iterable[Schema]) -> list[Schema]:
        """Return the schemas with all that they wrap, refer to or choose from, but not the insides of records."""
        waiting = list(schemas)
        found: dict[int, Schema] = {}
        while waiting:
            part = waiting.pop()
            if id(part) in found:
                continue
            found[id(part)] = part
            if part["type"] == "definition-ref":
                waiting.append(self.definitions[part["schema_ref"]])
            elif part["type"] not in _RECORDS:
                waiting += wrapped_schemas(part)
        return list(found.values())


class MaskedView(View):
    """A view in which a mask stands for each secret. It collects what it has masked in ``secrets``."""

    def __init__(self, core_schema: Schema) -> None:
        super().__init__(core_schema)
        self.secrets: list[Any] = []

    def _secret(self, shown: Any) -> Any:
        self.secrets.append(shown)
        return MASK

    def _joined(self, pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
        return dict(pairs)  # Keys that are secrets all have the same mask.


def wrapped_schemas(schema: Schema) -> Iterator[Schema]:
    """Yield the schemas that ``schema`` applies to the same value, such as the choices of a union."""
    for key in _SAME_VALUE:
        inner = schema.get(key, [])
        if isinstance(inner, Mapping):
            inner = inner.values() if key == "choices" else [inner]
        # A choice may come with a label, or be only the tag of another choice.
        yield from (part[0] if isinstance(part, tuple) else part for part in inner if isinstance(part, dict | tuple))


def _member_schemas(schemas: Sequence[Schema], index: int) -> list[Schema]:
    found = []
    for part in schemas:
        members = part.get("items_schema", [])
        if part["type"] == "call":  # A named tuple, in older versions of pydantic.
            members = [argument["schema"] for argument in part["arguments_schema"].get("arguments_schema", ())]
        elif part["type"] == "named-tuple":
            members = [field["schema"] for field in part["fields"]]
        found += (members[index : index + 1] or members[-1:]) if isinstance(members, list) else [members]
    return found


def is_dataclass_instance(value: Any) -> bool:
    """Say whether a value is an instance of a dataclass, and not the class itself."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def dataclass_values(record: Any) -> dict[str, Any]:
    """Return the fields that are set on a dataclass instance. Unlike ``asdict``, this copies nothing."""
    names = (field.name for field in dataclasses.fields(record))
    return {name: getattr(record, name) for name in names if hasattr(record, name)}
