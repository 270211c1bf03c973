"""An argument's JSON schema with its references followed, so that a proof reads it as if it were written in place."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from safegym.tools.json_schema import Schema, referent
from safegym.tools.passage import Change, Passage, schema_passages, without_null
from safegym.tools.schema import ToolSpec

_MOST_REFERENCES = 32
_REMARKS = {"title", "description", "default"}


def followed_passage(spec: ToolSpec, name: str, passage: Passage) -> Passage:
    """Return ``passage``, with what the tool enforces on an argument whose type does not stand in its own schema."""
    own_schema = spec.parameters.get("properties", {}).get(name)
    if passage.change is not Change.NONE or "type" in passage.schema or own_schema is None:
        return passage
    schema, is_whole = in_place(own_schema, spec.parameters)
    followed = schema_passages({**spec.parameters, "properties": {name: schema}}).get(name, passage)
    if "type" not in followed.schema:
        return passage
    return followed if is_whole else replace(followed, refuses_more=True, checks=None)


def in_place(schema: Any, root: Schema) -> tuple[Schema, bool]:
    """Return a schema that accepts all that ``schema`` does, and whether it is sure to accept no more."""
    is_nullable = False
    is_whole = True
    for _ in range(_MOST_REFERENCES):
        if not isinstance(schema, Mapping) or schema.keys() & {"$id", "id"}:  # Those change what a reference means.
            break
        keywords = schema.keys() - _REMARKS
        if isinstance(schema.get("$ref"), str):  # Older drafts pass over the keywords beside a reference.
            is_whole = is_whole and keywords == {"$ref"}
            schema = referent(root, schema["$ref"])
        elif keywords == {"allOf"} and len(schema["allOf"]) == 1:
            schema = schema["allOf"][0]
        else:
            inner_schema, allows_null = without_null(schema)
            if inner_schema is not schema:
                schema = inner_schema
                is_nullable = is_nullable or allows_null
                continue
            typed = _with_type(schema)
            return ({"anyOf": [typed, {"type": "null"}]} if is_nullable else typed), is_whole
    return {}, False


def _with_type(schema: Schema) -> Schema:
    """A list of texts needs no ``type`` to say that its values are texts."""
    if "type" not in schema and "enum" in schema and all(isinstance(member, str) for member in schema["enum"]):
        return {**schema, "type": "string"}
    return schema
