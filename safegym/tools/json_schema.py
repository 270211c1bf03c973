"""The arguments of a tool that is defined by a JSON Schema, of any draft. No ``$ref`` is ever fetched."""

import functools
import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from safegym.core.errors import InputError

Schema = Mapping[str, Any]
_BY_PROPERTY_NAME = ("patternProperties", "additionalProperties", "unevaluatedProperties")
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


def declared_arguments(schema: Schema) -> dict[str, Schema]:
    """Return the schema of each argument that ``schema`` names, through references and combinations.

    An argument that only some alternatives name has the empty schema, since nothing holds of it for certain.
    """
    arguments: dict[str, Schema] = {}
    for part, always_applies in _parts_on_arguments(schema):
        for name, argument in part.get("properties", {}).items():
            known = argument if always_applies and isinstance(argument, Mapping) else {}
            arguments[name] = {**known, **arguments.get(name, {})}
    return arguments


def required_arguments(schema: Schema) -> set[str]:
    """Return the arguments that every valid call has."""
    lists = (part.get("required") for part, always_applies in _parts_on_arguments(schema) if always_applies)
    return {name for names in lists if isinstance(names, list) for name in names}


def listed_values(root: Schema, path: Sequence[str | None]) -> list[Any] | None:
    """Return all the values that a part of the arguments can have, or ``None`` if the schema does not list them.

    In ``path``, a text is a field of a table, and ``None`` stands for the members of a list.
    """
    known: dict[tuple[int, int], list[Any] | None] = {}

    def values_in(part: Any, depth: int) -> list[Any] | None:
        if not isinstance(part, Mapping):
            return None
        if (id(part), depth) not in known:
            known[id(part), depth] = None  # A schema that refers back to itself lists nothing by that.
            values = next((found for found in limits_in(part, depth) if found is not None), None)
            if values is not None and part.get("default") is not None:
                values = _with_default(values, part["default"], path[depth:])
            known[id(part), depth] = values and list({repr(value): value for value in values}.values())
        return known[id(part), depth]

    def limits_in(part: Schema, depth: int) -> Iterator[list[Any] | None]:
        """Each keyword holds by itself, so any one that lists values lists all that are possible."""
        if isinstance(part.get("$ref"), str):
            yield values_in(referent(root, part["$ref"]), depth)
            return  # Older drafts pass over the keywords beside a reference.
        if part.get("type") == "null":
            yield []
        elif depth == len(path):
            yield [part["const"]] if "const" in part else part.get("enum")
        elif path[depth] is not None:
            yield values_in(part.get("properties", {}).get(path[depth]), depth + 1)
        elif part.get("type") == "array" and "prefixItems" not in part:
            yield values_in(part.get("items"), depth + 1)
        yield from (values_in(branch, depth) for branch in as_list(part.get("allOf")))
        for keyword in ("anyOf", "oneOf"):
            branches = [values_in(branch, depth) for branch in as_list(part.get(keyword))]
            if None not in branches:
                yield [value for values in branches for value in values or ()]

    return values_in(root, 0)


def _with_default(values: list[Any], default: Any, path: Sequence[str | None]) -> list[Any]:
    """A default is not validated, so it may hold a value that its schema does not list."""
    if not path:
        return [*values, default]
    if isinstance(default, dict) and path[0] in default:
        return _with_default(values, default[path[0]], path[1:])
    for member in default if isinstance(default, list) and path[0] is None else ():
        values = _with_default(values, member, path[1:])
    return values


def _parts_on_arguments(root: Schema) -> Iterator[tuple[Schema, bool]]:
    """Yield each subschema that describes the table of arguments itself, and whether it applies to every call."""
    waiting: list[tuple[Any, bool]] = [(root, True)]
    visited = set()
    while waiting:
        part, always_applies = waiting.pop(0)
        if not isinstance(part, Mapping) or (id(part), always_applies) in visited:
            continue
        visited.add((id(part), always_applies))
        yield part, always_applies
        certain = [referent(root, part[keyword]) for keyword in REFERENCES if isinstance(part.get(keyword), str)]
        certain += as_list(part.get("allOf")) + as_list(part.get("extends"))
        possible = [branch for key in ("anyOf", "oneOf", "if", "then", "else") for branch in as_list(part.get(key))]
        for keyword in ("dependentSchemas", "dependencies"):
            if isinstance(part.get(keyword), Mapping):
                possible += part[keyword].values()
        waiting += [(branch, always_applies) for branch in certain]
        waiting += [(branch, False) for branch in possible]


def as_list(value: Any) -> list[Any]:
    """Return the values of a keyword that may hold one value or a list, as ``type`` does."""
    return value if isinstance(value, list) else [value]


def referent(root: Schema, reference: str) -> Any:
    """Return what a reference points to within ``root``, or ``None`` if that lies elsewhere."""
    import referencing.exceptions
    import referencing.jsonschema

    dialect = referencing.jsonschema.specification_with(
        str(root.get("$schema", "")), default=referencing.jsonschema.DRAFT202012
    )
    try:
        return referencing.Registry().resolver_with_root(dialect.create_resource(root)).lookup(reference).contents
    except (referencing.exceptions.Unresolvable, AttributeError, TypeError):  # The last two: it is of an older draft.
        return None


def check_schema(schema: Schema, tool_name: str) -> Any:
    """Return a ``jsonschema`` validator for ``schema``, or raise ``InputError`` if it is valid in no draft."""
    import jsonschema

    try:
        return _validator(json.dumps(schema))
    except jsonschema.SchemaError as error:
        raise InputError(f"the schema of {tool_name} is not valid at {error.json_path}: {error.message}") from None
    except RecursionError:
        raise InputError(f"the schema of {tool_name} is nested too deeply: use $ref for its inner parts") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"the schema of {tool_name} is not JSON: {error}") from None


def first_problem(validator: Any, arguments: dict[str, Any], partial: bool = False) -> str | None:
    """Say what is wrong with ``arguments``, if anything is. With ``partial`` some of them may be left out."""
    import jsonschema

    errors = validator.iter_errors(arguments)
    if partial:
        errors = (error for error in errors if error.validator != "required" or error.absolute_path)
    error = jsonschema.exceptions.best_match(errors)
    if error is None:
        return None
    return f"{error.absolute_path[0]}: {error.message}" if error.absolute_path else str(error.message)


@functools.lru_cache(maxsize=4096)  # A log repeats its tools in every transcript.
def _validator(schema_text: str) -> Any:
    import referencing

    schema = json.loads(schema_text)
    draft = _draft_of(schema)
    schema.pop("$schema", None)  # Or jsonschema would go back to its own keywords at every reference to the root.
    return _extended(draft)(schema, registry=referencing.Registry())  # An empty registry fetches nothing.


def _draft_of(schema: dict[str, Any]) -> Any:
    """Return the validator class of the draft that ``schema`` names, or else of the newest in which it is valid."""
    import jsonschema

    drafts: list[Any] = [
        jsonschema.Draft202012Validator,
        jsonschema.Draft201909Validator,
        jsonschema.Draft7Validator,
        jsonschema.Draft4Validator,
    ]
    if isinstance(schema.get("$schema"), str):
        named = jsonschema.validators.validator_for(schema, default=None)  # type: ignore[arg-type]
        drafts = drafts if named is None else [named]
    formats = jsonschema.FormatChecker(())
    formats.checks("regex")(lambda pattern: not isinstance(pattern, str) or _matcher(pattern) is not None)
    errors = []
    for draft in drafts:
        try:
            draft.check_schema(schema, format_checker=formats)
        except jsonschema.SchemaError as error:
            errors.append(error)
        else:
            return draft
    raise errors[0]


@functools.cache
def _extended(draft: Any) -> Any:
    """Return ``draft`` with keywords that read ECMAScript patterns and pass over references to other documents."""
    import jsonschema

    keywords: dict[str, Any] = {"pattern": _check_pattern}
    for keyword in draft.VALIDATORS.keys() & _BY_PROPERTY_NAME:
        keywords[keyword] = _with_matched_names(keyword, draft.VALIDATORS[keyword])
    for keyword in draft.VALIDATORS.keys() & {*REFERENCES, "unevaluatedProperties", "unevaluatedItems"}:
        keywords[keyword] = _unless_unresolvable(keywords.get(keyword, draft.VALIDATORS[keyword]))
    return jsonschema.validators.extend(draft, keywords)


def _unless_unresolvable(check: Callable[..., Any]) -> Callable[..., Any]:
    """What a schema leaves to another document may be anything. Shields judge the value all the same."""
    import referencing.exceptions

    def lenient_check(validator: Any, value: Any, instance: Any, schema: Schema) -> list[Any]:
        try:
            return list(check(validator, value, instance, schema) or ())
        except referencing.exceptions.Unresolvable:
            return []

    return lenient_check


def _check_pattern(validator: Any, pattern: str, instance: Any, schema: Schema) -> Iterator[Any]:
    import jsonschema

    if isinstance(instance, str) and not matches(pattern, instance):
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")


def _with_matched_names(keyword: str, check: Callable[..., Any]) -> Callable[..., Any]:
    """jsonschema gives ``patternProperties`` to ``re``, so it is handed the very names that match instead."""

    def check_by_name(validator: Any, value: Any, instance: Any, schema: Schema) -> Any:
        if isinstance(instance, dict) and schema.get("patternProperties"):
            by_name: dict[str, Any] = {}
            for name in instance:
                parts = [part for pattern, part in schema["patternProperties"].items() if matches(pattern, name)]
                if parts:
                    by_name[rf"\A{re.escape(name)}\Z"] = {"allOf": parts}
            schema = {**schema, "patternProperties": by_name}
        return check(validator, schema[keyword], instance, schema)

    return check_by_name


def matches(pattern: str, text: str) -> bool:
    """Whether a schema's ``pattern`` is found in ``text``."""
    search = _matcher(pattern)
    return search is not None and search(text) is not None


@functools.lru_cache(maxsize=4096)
def _matcher(pattern: str) -> Callable[[str], Any] | None:
    """Compile a pattern as Python's, or else as ECMAScript's, which has ``\\p{L}``. It may be neither."""
    import regress

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        try:
            return re.compile(pattern).search
        except (re.error, OverflowError):
            pass
    for flags in ("u", ""):
        try:
            return regress.Regex(pattern, flags).find
        except regress.RegressError:
            continue
    return None
