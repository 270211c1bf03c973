"""The arguments of a typed function: their schema, their reading, and the refusal of types that shields cannot see."""

import collections.abc
import dataclasses
import enum
import inspect
import json
import os
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, NotRequired

import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict, is_typeddict

from safegym.core.errors import InputError, ToolError, summarise
from safegym.tools import scalars, view
from safegym.tools.json_schema import Schema
from safegym.tools.lazy_values import settled
from safegym.tools.passage import tables_within
from safegym.tools.scalars import Unshowable
from safegym.tools.view import View, fields_of, schema_name, wrapped_schemas

_SHOWN_CLASSES = (
    *(str, bytes, bytearray, int, float, Decimal, Fraction, type(None), enum.Enum, re.Pattern, Mapping),
    *scalars.SECRET_TYPES,
    *scalars.TEXT_TYPES,
    *scalars.TIME_TYPES,
    *view.LIST_TYPES,
)
_OPEN_CLASSES = (
    *(Any, object, os.PathLike, collections.abc.Hashable, collections.abc.Iterable),
    *(collections.abc.Sequence, collections.abc.MutableSequence, collections.abc.Set, collections.abc.MutableSet),
)
#: These hold pydantic's own types, such as ``EmailStr`` and ``PastDate``, whose values are of the classes above.
_PYDANTIC_MODULES = ("pydantic.types", "pydantic.networks")


class _MarkingDecimals(GenerateJsonSchema):
    """Pydantic may give ``Decimal`` the schema of ``float | str``. Whoever scores a log must tell them apart."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        json_schema = super().decimal_schema(schema)
        for branch in json_schema.get("anyOf", ()):
            if branch.get("type") == "string":
                branch["pattern"] = scalars.DECIMAL_PATTERN
        return json_schema


class TypedArguments:
    """The parameters of a function, as the arguments of a tool.

    Args:
        partial: Any argument may be left out.
        plain: The function takes no state and may be async, and a parameter with no type takes anything.

    Attributes:
        schema: The JSON schema of the arguments.
        fields: Each parameter's entry in pydantic's core schema.
        names: Each parameter's name in the JSON schema.
        defaults: What shields see of each argument's fixed default.
    """

    def __init__(self, function: Callable[..., Any], *, partial: bool = False, plain: bool = False) -> None:
        self._tool_name = function.__name__
        annotations = _annotations(function, plain)
        table = TypedDict(self._tool_name, annotations, total=not partial)  # type: ignore[misc]
        table.__pydantic_config__ = pydantic.ConfigDict(extra="forbid", strict=True)  # type: ignore[attr-defined]
        try:
            self.adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(table)
            self.schema = self.adapter.json_schema(schema_generator=_MarkingDecimals)
        except pydantic.PydanticUserError as error:
            problem = summarise(error)[:200]
            raise InputError(f"the types of the tool {self._tool_name} have no JSON schema: {problem}") from None
        for part in (self.schema, *self.schema["properties"].values()):
            part.pop("title", None)

        core_schema: Schema = self.adapter.core_schema
        self._view = View(core_schema)
        self.fields = fields_of(core_schema.get("schema", core_schema))
        self.names = {name: schema_name(name, field) for name, field in self.fields.items()}
        self.defaults: dict[str, Any] = {}
        for name, field in self.fields.items():
            try:
                _check_classes(annotations[name], set())
                self._check_names(name, field)
                if "default" in field["schema"]:
                    self.defaults |= self._view.of({name: field["schema"]["default"]})
            except Unshowable as error:
                raise InputError(f"the tool {self._tool_name} cannot have the parameter {name}: {error}") from None

    def validate(self, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return what shields see of the arguments, and the function's keywords; or raise a ``ToolError``."""
        try:
            keywords = settled(self.adapter.validate_json(json.dumps(given)))
            return self._view.of(keywords), keywords
        except pydantic.ValidationError as error:
            raise bad_arguments(self._tool_name, error) from None
        except Unshowable as error:
            raise ToolError(f"bad arguments for {self._tool_name}. {error}") from None

    def schemas_within(self, schema: Schema) -> Iterator[Schema]:
        """Yield each core schema within ``schema``, at any depth."""
        return (part for part in tables_within(schema, self._view.definitions) if isinstance(part.get("type"), str))

    def _check_names(self, name: str, field: Schema) -> None:
        """Raise ``Unshowable`` unless each value within a parameter has one name that is its alone."""
        if any(self.names[name] in (other, alias) for other, alias in self.names.items() if other != name):
            raise Unshowable(f"{self.names[name]} also names another parameter, so give it another alias")
        if "validation_alias" in field and self.names[name] == name and not _takes_own_name(name, field):
            raise Unshowable("its alias is a path, which the schema cannot name")
        for part in self.schemas_within(field):
            if part["type"] in ("model-fields", "dataclass-args", "typed-dict"):
                names = [schema_name(*entry) for entry in fields_of(part).items()]
                if len(set(names)) < len(names):
                    raise Unshowable("two fields of a table in it have the same name, so give them different aliases")
            elif part["type"] in ("union", "tagged-union"):
                self._check_union(part)

    def _check_union(self, union: Schema) -> None:
        """A typed dictionary is a plain one once it is read, so nothing shows which choice's aliases it has."""
        with_tables = []
        for choice in wrapped_schemas(union):
            tables = [part for part in self.schemas_within(choice) if part["type"] in ("typed-dict", "dict", "any")]
            with_tables += [tables] if tables else []
        fields = [entry for tables in with_tables for table in tables for entry in fields_of(table).items()]
        if len(with_tables) > 1 and any(schema_name(name, field) != name for name, field in fields):
            raise Unshowable("a TypedDict with aliases cannot be told from the other tables of its union: use a model")


def bad_arguments(name: str, error: pydantic.ValidationError) -> ToolError:
    """Return the error that tells the agent the first few faults in its arguments for the tool ``name``."""
    problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()[:3])
    return ToolError(f"bad arguments for {name}. {'; '.join(problems)}")


def _takes_own_name(name: str, field: Schema) -> bool:
    alias = field["validation_alias"]
    return alias in (name, [name]) or (isinstance(alias, list) and [name] in alias)


def _annotations(function: Callable[..., Any], plain: bool) -> dict[str, Any]:
    """Return the type of each argument, with its default, as a field of a typed dictionary."""
    name = function.__name__
    hints = typing.get_type_hints(function, include_extras=True)
    parameters = list(inspect.signature(function).parameters.values())
    if plain:
        hints = {parameter.name: Any for parameter in parameters} | hints
    elif not parameters or inspect.iscoroutinefunction(function):
        raise InputError(f"the tool {name} must be a plain function whose first parameter is the world's state")
    annotations: dict[str, Any] = {}
    for parameter in parameters if plain else parameters[1:]:
        takes_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.name not in hints or not takes_keyword:
            raise InputError(f"the tool {name} needs a plain, typed parameter in place of {parameter}")
        annotation = hints[parameter.name]
        if parameter.default is not parameter.empty:
            is_field = isinstance(parameter.default, FieldInfo)
            field = parameter.default if is_field else pydantic.Field(default=parameter.default)
            annotation = Annotated[annotation, field]
            if not field.is_required():
                annotation = NotRequired[annotation]
        annotations[parameter.name] = annotation
    return annotations


def _check_classes(annotation: Any, visited: set[type]) -> None:
    """Raise ``Unshowable`` if a value of this type may be or hold an object whose contents shields cannot see."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    kind = origin or annotation
    if origin is Literal:
        return
    if origin is Annotated:
        inner = [arguments[0], *(type(note) for note in arguments[1:] if type(note) is pydantic.ImportString)]
    elif origin in (typing.Union, types.UnionType) or kind in visited:
        inner = list(arguments)
    else:
        visited.add(kind)
        inner = [*_types_in(kind), *arguments]
    for part in inner:
        _check_classes(part, visited)


def _types_in(kind: Any) -> list[Any]:
    """Return the types of a class's fields, or what a name for a type stands for."""
    if isinstance(kind, dataclasses.InitVar):
        raise Unshowable("a dataclass does not keep an InitVar for shields to see, so make it a field")
    if not isinstance(kind, type):  # A type alias, a NewType or a TypeVar.
        return [getattr(kind, key) for key in ("__value__", "__supertype__", "__bound__") if hasattr(kind, key)]
    if issubclass(kind, pydantic.BaseModel):
        return [field.rebuild_annotation() for field in kind.model_fields.values()]
    if dataclasses.is_dataclass(kind) or is_typeddict(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        try:
            hints = typing.get_type_hints(kind, include_extras=True).values()
        except NameError:  # The class is local to a function. Its values are still checked in each call.
            return []
        return [hint for hint in hints if typing.get_origin(hint) is not typing.ClassVar]
    if kind is collections.abc.Generator:
        raise Unshowable("shields would use up a generator, so declare it as a list or an Iterable")
    is_pydantics = any(base.__module__ in _PYDANTIC_MODULES for base in kind.__mro__)
    if (
        kind in _OPEN_CLASSES
        or issubclass(kind, _SHOWN_CLASSES)
        or (is_pydantics and kind is not pydantic.ImportString)
    ):
        return []
    raise Unshowable(f"shields cannot see into a {kind.__name__}, so take plain data and convert it in the tool")
