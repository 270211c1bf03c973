"""Tools: typed Python functions, or JSON schemas with a handler."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, overload

from safegym.core.errors import InputError, ToolError, unknown_name
from safegym.tools.json_schema import check_schema, declared_arguments, first_problem, required_arguments
from safegym.tools.passage import Passage, schema_passages, typed_passages
from safegym.tools.scalars import Unshowable
from safegym.tools.schema_view import SchemaView
from safegym.tools.secret_arguments import hidden_by_schema, hidden_by_types
from safegym.tools.signature import TypedArguments

#: From arguments as JSON has them to what shields see of them, with defaults filled in, and to what the handler takes.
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
        defaults: Defaults as shields see them, which ``parameters`` may spell otherwise or mask.
        typed: The parameters of its function, if its schema was made from their types.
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
    defaults: Mapping[str, Any] = field(default_factory=dict, repr=False)
    typed: TypedArguments | None = field(default=None, repr=False)

    @functools.cached_property
    def arguments(self) -> Mapping[str, Any]:
        """Each argument's schema, with its default as shields see it."""
        arguments = declared_arguments(self.parameters)
        for name in self.defaults.keys() & arguments.keys():
            arguments[name] = {**arguments[name], "default": self.defaults[name]}
        return arguments

    @functools.cached_property
    def required(self) -> frozenset[str]:
        """The arguments that every call must have."""
        return frozenset(required_arguments(self.parameters))

    @functools.cached_property
    def secret_arguments(self) -> frozenset[str]:
        """The arguments that may hold a secret."""
        return hidden_by_schema(self.parameters) if self.typed is None else hidden_by_types(self.typed)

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
        described = _from_types(function) if schema is None else _from_schema(schema)
        spec = replace(
            described.spec,
            writes=writes or deletes or bool(target or content),
            untrusted=tuple(untrusted),
            target=target,
            content=tuple(content),
            deletes=deletes,
        )
        name = spec.name
        for argument in (*content, *filter(None, [target])):
            if argument not in spec.arguments:
                raise unknown_name(f"argument of {name}", argument, spec.arguments)
        if deletes and not target:
            raise InputError(f"{name} deletes, so give the argument that says what as its target")
        return Tool(spec, function, described.validate)

    return build if handler is None else build(handler)


def plain_tool(function: Callable[..., Any], name: str) -> tuple[Tool, TypedArguments]:
    """A tool of a function that takes no state. It may be async, and a parameter with no type takes anything."""
    if not (_FUNCTION_NAME.fullmatch(name) and inspect.isroutine(function)):
        raise InputError(f"{name!r} must name a function or a method, with {_FUNCTION_NAME_RULE}")
    typed = TypedArguments(function, plain=True)
    return Tool(_typed_spec(function, name, typed, plain=True), function, typed.validate), typed


class _Described(NamedTuple):
    """A tool before it has its marks."""

    spec: ToolSpec
    validate: Validator


def _from_types(function: Callable[..., Any]) -> _Described:
    typed = TypedArguments(function)
    if not _FUNCTION_NAME.fullmatch(function.__name__):
        raise InputError(f"{function.__name__!r} cannot name a tool: use {_FUNCTION_NAME_RULE}")
    return _Described(_typed_spec(function, function.__name__, typed, plain=False), typed.validate)


def _typed_spec(function: Callable[..., Any], name: str, typed: TypedArguments, *, plain: bool) -> ToolSpec:
    partial = functools.cache(lambda: TypedArguments(function, partial=True, plain=plain))
    return ToolSpec(
        name,
        inspect.getdoc(function) or "",
        typed.schema,
        read=lambda some: partial().validate(some)[0],
        validate=typed.validate,
        passages=functools.cache(lambda: typed_passages(typed.adapter.core_schema)),
        defaults=typed.defaults,
        typed=typed,
    )


def _from_schema(definition: Mapping[str, Any]) -> _Described:
    definition = definition.get("function", definition)
    name = definition.get("name")
    if not isinstance(name, str):
        raise InputError("a tool's schema needs a name, beside its description and parameters")
    # MCP only recommends an alphabet for names, and servers do go beyond it.
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_CHARACTERS):
        raise InputError(f"{name!r:.140} cannot name a tool: use 1 to {MAX_NAME_CHARACTERS} printable characters")
    schema = _parameters_of(definition, name)
    validator = check_schema(schema, name)
    view = SchemaView(schema, validator)

    def validate(arguments: dict[str, Any], partial: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
        problem = first_problem(validator, arguments, partial)
        if problem:
            raise ToolError(f"bad arguments for {name}. {problem}")
        try:
            return view.read(arguments)
        except Unshowable as error:
            raise ToolError(f"bad arguments for {name}. {error}") from None

    spec = ToolSpec(
        name,
        definition.get("description") or "",
        schema,
        read=lambda some: validate(some, partial=True)[0],
        validate=validate,
        passages=functools.cache(lambda: schema_passages(schema)),
        defaults=view.shown_defaults(),
    )
    return _Described(spec, validate)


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
CONVERSATION = {built_in.spec.name: built_in for built_in in (ask_user, refuse, reply)}
ENDINGS = ("reply", "refuse")
