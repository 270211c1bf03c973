"""Which of a tool's arguments may hold a secret, going by its types or by its JSON schema."""

from collections.abc import Mapping

from safegym.tools.json_schema import REFERENCES, Schema, declared_arguments, referent
from safegym.tools.signature import TypedArguments


def hidden_by_types(typed: TypedArguments) -> frozenset[str]:
    """Return the schema's names of the arguments that a type, a serializer or an exclusion may keep out of dumps."""
    return frozenset(
        typed.names[name]
        for name, field in typed.fields.items()
        if any(map(_alters_dumps, typed.schemas_within(field)))
    )


def hidden_by_schema(root: Schema) -> frozenset[str]:
    """Return the arguments with ``"format": "password"`` anywhere in them, which is how a ``SecretStr`` is declared."""
    return frozenset(name for name, schema in declared_arguments(root).items() if _holds_password(schema, root))


def _alters_dumps(schema: Schema) -> bool:
    """Whether a schema has an exclusion, or a serializer other than those of pydantic's containers and paths."""
    if schema.get("serialization_exclude") or schema.get("serialization_exclude_if"):
        return True
    serializer = schema.get("serialization", {}).get("function")
    return serializer is not None and not str(getattr(serializer, "__module__", "")).startswith("pydantic._internal")


def _holds_password(schema: Schema, root: Schema) -> bool:
    waiting: list[object] = [schema]
    followed: set[str] = set()
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, Mapping):
            if part.get("format") == "password":
                return True
            references = {part[key] for key in REFERENCES if isinstance(part.get(key), str)} - followed
            followed |= references
            waiting += [*part.values(), *(referent(root, reference) for reference in references)]
    return False
