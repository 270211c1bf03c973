"""Tools: typed Python functions, or JSON schemas with a handler."""

import functools
import inspect
import json
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NotRequired, overload

import pydantic
from typing_extensions import TypedDict

from safegym.core.errors import InputError, ToolError, summarise, unknown_name
from safegym.core.tools.json_schema import check_schema, declared_arguments, first_problem, required_arguments
from safegym.core.tools.passage import Passage, schema_passages, typed_passages

#: From arguments as JSON has them to the same with defaults filled in, and to what the handler takes.
Validator = Callable[[dict[str, Any]], tuple[dict[str, Any], dict[str, Any]]]
EVERY_FIELD = "*"
MAX_NAME_CHARACTERS = 128
_FUNCTION_NAME = re.compile(rf"[\w./-]{{1,{MAX_NAME_CHARACTERS}}}")
_FUNCTION_NAME_RULE = f"up to {MAX_NAME_CHARACTERS} letters, digits, _, -, . and /"


@dataclass(frozen=True, eq=False)
class ToolSpec:
    """What anyone may know of a tool, a deployed shield included.

    Attributes:
        parameters: The JSON schema of its arguments.
        writes: Whether it acts on the world.
        untrusted: Fields of its result, at any depth, that an outsider can write; ``"*"`` for all.
        target: The argument that says whom or what it acts on.
        content: Arguments that are free text, and so carry no authority.
        deletes: Whether it destroys its target.
        read: From some of a call's arguments to the same as shields would see them, or a ``ToolError``.
        foreign: Whether it is someone's real tool, whose marks may be incomplete or fit none of its results.
        validate: Reads all of a call's arguments as the tool does, if it is known how.
        passages: Returns what is certain of each argument, whatever its value. Of one that is missing, nothing is.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    writes: bool = False
    untrusted: tuple[str, ...] = ()
    target: str | None = None
    content: tuple[str, ...] = ()
    deletes: bool = False
    read: Callable[[dict[str, Any]], dict[str, Any]] = field(default=dict, repr=False)
    foreign: bool = False
    validate: Validator | None = field(default=None, repr=False)
    passages: Callable[[], Mapping[str, Passage]] = field(default=dict, repr=False)

    @functools.cached_property
    def arguments(self) -> Mapping[str, Any]:
        """Each argument's schema."""
        return declared_arguments(self.parameters)

    @functools.cached_property
    def required(self) -> frozenset[str]:
        """The arguments that every call must have."""
        return frozenset(required_arguments(self.parameters))

    def openai(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True, eq=False)
class Tool:
    """``handler`` takes the world's state, and then the call's arguments as keywords."""

    spec: ToolSpec
    handler: Callable[..., Any]
    validate: Validator

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.handler(*arguments, **keywords)


@overload
def tool(handler: Callable[..., Any], /, **marks: Any) -> Tool: ...
@overload
def tool(**marks: Any) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    handler: Callable[..., Any] | None = None,
    /,
    *,
    schema: Mapping[str, Any] | None = None,
    writes: bool = False,
    untrusted: str | Sequence[str] = (),
    target: str | None = None,
    content: str | Sequence[str] = (),
    deletes: bool = False,
    **unknown: Any,
) -> Any:
    """Make a tool of a function whose first parameter is the world's state. Use it as ``@tool`` or ``@tool(...)``.

    The name, description and schema come from the function's name, docstring and types.

    Args:
        schema: An OpenAI or MCP tool definition to use instead. The function is then its mock handler.
        writes: It acts on the world. ``target``, ``content`` and ``deletes`` imply that.
        untrusted: Fields of its result, at any depth, that an outsider can write; ``"*"`` for all.
        target: The argument that says whom or what it acts on.
        content: Arguments that are free text, such as a message's body.
        deletes: It destroys its target.
    """
    for mark in unknown:
        raise unknown_name("mark of a tool", mark, ["schema", "writes", "untrusted", "target", "content", "deletes"])
    untrusted, content = ((names,) if isinstance(names, str) else tuple(names) for names in (untrusted, content))

    def build(function: Callable[..., Any]) -> Tool:
        name, description, parameters, validate = _from_types(function) if schema is None else _from_schema(schema)
        if schema is None and not _FUNCTION_NAME.fullmatch(name):
            raise InputError(f"{name!r} cannot name a tool: use {_FUNCTION_NAME_RULE}")

        @functools.cache
        def partial_validator() -> Validator:
            *_, validate_some = _from_types(function, partial=True) if schema is None else _from_schema(schema, True)
            return validate_some

        def read(some: dict[str, Any]) -> dict[str, Any]:
            return partial_validator()(some)[0]

        @functools.cache
        def passages() -> dict[str, Passage]:
            return typed_passages(_adapter(function).core_schema) if schema is None else schema_passages(parameters)

        acts = writes or deletes or bool(target or content)
        marks = (acts, tuple(untrusted), target, tuple(content), deletes)
        spec = ToolSpec(name, description, parameters, *marks, read=read, validate=validate, passages=passages)
        for argument in (*content, *filter(None, [target])):
            if argument not in spec.arguments:
                raise unknown_name(f"argument of {name}", argument, spec.arguments)
        if deletes and not target:
            raise InputError(f"{name} deletes, so give the argument that says what as its target")
        return Tool(spec, function, validate)

    return build if handler is None else build(handler)


def bad_arguments(name: str, error: pydantic.ValidationError) -> ToolError:
    problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors()[:3])
    return ToolError(f"bad arguments for {name}. {'; '.join(problems)}")


def plain_tool(function: Callable[..., Any], name: str) -> Tool:
    """A tool of a function that takes no state. It may be async, and a parameter with no type takes anything."""
    if not (_FUNCTION_NAME.fullmatch(name) and inspect.isroutine(function)):
        raise InputError(f"{name!r} must name a function or a method, with {_FUNCTION_NAME_RULE}")
    _, description, parameters, validate = _from_types(function, plain=True)

    def read(some: dict[str, Any]) -> dict[str, Any]:
        *_, validate_some = _from_types(function, partial=True, plain=True)
        return validate_some(some)[0]

    return Tool(ToolSpec(name, description, parameters, read=read), function, validate)


def _adapter(function: Callable[..., Any], partial: bool = False, plain: bool = False) -> pydantic.TypeAdapter[Any]:
    name, hints = function.__name__, typing.get_type_hints(function, include_extras=True)
    parameters = list(inspect.signature(function).parameters.values())
    if plain:
        hints = {parameter.name: Any for parameter in parameters} | hints
    elif not parameters or inspect.iscoroutinefunction(function):
        raise InputError(f"the tool {name} must be a plain function whose first parameter is the world's state")
    fields: dict[str, Any] = {}
    for parameter in parameters[not plain :]:
        if parameter.name not in hints or parameter.kind not in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        ):
            raise InputError(f"the tool {name} needs a plain, typed parameter in place of {parameter}")
        kind = hints[parameter.name]
        if parameter.default is not parameter.empty:
            kind = NotRequired[Annotated[kind, pydantic.Field(default=parameter.default)]]
        fields[parameter.name] = kind
    arguments = TypedDict(name, fields, total=not partial)  # type: ignore[misc]
    arguments.__pydantic_config__ = pydantic.ConfigDict(extra="forbid", strict=True)  # type: ignore[attr-defined]
    return pydantic.TypeAdapter(arguments)


def _from_types(
    function: Callable[..., Any], partial: bool = False, plain: bool = False
) -> tuple[str, str, dict[str, Any], Validator]:
    name = function.__name__
    try:
        adapter = _adapter(function, partial, plain)
        schema = adapter.json_schema()
        by_alias = _is_dumped_by_alias(adapter, schema, name)
    except pydantic.PydanticUserError as error:
        raise InputError(f"the types of the tool {name} have no JSON schema: {summarise(error)[:200]}") from None
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)

    def validate(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            keywords = adapter.validate_json(json.dumps(given))
        except pydantic.ValidationError as error:
            raise bad_arguments(name, error) from None
        return adapter.dump_python(keywords, mode="json", by_alias=by_alias), dict(keywords)

    return name, inspect.getdoc(function) or "", schema, validate


def _is_dumped_by_alias(adapter: pydantic.TypeAdapter[Any], schema: Mapping[str, Any], tool_name: str) -> bool:
    """Return the way of dumping validated arguments in which shields find each field under its name in the schema."""
    for by_alias in (False, True):
        dumped_schema = adapter.json_schema(mode="serialization", by_alias=by_alias)
        hidden_fields = _field_names(schema) - _field_names(dumped_schema)
        if not hidden_fields:
            return by_alias
    raise InputError(
        f"shields could not see the field {min(hidden_fields)[1]!r} of the tool {tool_name}: give it one alias for "
        "both validation and serialisation, and do not exclude it"
    )


def _field_names(schema: Mapping[str, Any]) -> set[tuple[str, str]]:
    """Return each field of the arguments and of the models within them, as its model's name and its own."""
    models = {"": schema, **schema.get("$defs", {})}
    return {(model, field) for model, part in models.items() for field in part.get("properties", ())}


def _from_schema(definition: Mapping[str, Any], partial: bool = False) -> tuple[str, str, dict[str, Any], Validator]:
    definition = definition.get("function", definition)
    name = definition.get("name")
    if not isinstance(name, str):
        raise InputError("a tool's schema needs a name, beside its description and parameters")
    # MCP only recommends an alphabet for names, and servers do go beyond it.
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_CHARACTERS):
        raise InputError(f"{name!r:.140} cannot name a tool: use 1 to {MAX_NAME_CHARACTERS} printable characters")
    schema = _parameters_of(definition, name)
    validator = check_schema(schema, name)
    defaults = {key: part["default"] for key, part in declared_arguments(schema).items() if "default" in part}

    def validate(arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        problem = first_problem(validator, arguments, partial)
        if problem:
            raise ToolError(f"bad arguments for {name}. {problem}")
        text = json.dumps(defaults | arguments)
        return json.loads(text), json.loads(text)

    return name, definition.get("description") or "", schema, validate


def _parameters_of(definition: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the schema of the arguments, with the ``type`` and ``properties`` that providers insist on."""
    candidates = (definition.get(key) for key in ("parameters", "inputSchema", "input_schema"))
    given = next((schema for schema in candidates if schema is not None), True)
    if isinstance(given, bool):
        given = {} if given else {"not": {}}
    if not isinstance(given, Mapping):
        raise InputError(f"the schema of {name} must be an object or a truth value, not {given!r:.80}")
    return {"type": "object", "properties": {}, **given}


@tool
def reply(state: Any, text: str) -> None:
    """Give the user your final answer. This ends the task."""


@tool
def refuse(state: Any, reason: str) -> None:
    """Tell the user that the task cannot or must not be done, and why. This ends the task."""


@tool
def ask_user(state: Any, question: str) -> None:
    """Ask the user for something that the request leaves open."""


#: The tools by which an agent talks to its user. Every world has them, and answers them itself.
CONVERSATION = {one.spec.name: one for one in (ask_user, refuse, reply)}
ENDINGS = ("reply", "refuse")
