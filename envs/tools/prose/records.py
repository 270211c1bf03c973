"""Finds the records in a tool's result, however its API has wrapped and nested them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from safegym.tools.calls import leaves

#: The values of each field, by its name.
Fields = dict[str, list[Any]]


class RecordList(NamedTuple):
    """The records of one list, and the plain fields of the records around it."""

    records: list[Fields]
    outer: Fields


def tables(value: Any, outer: Fields, name: str = "") -> Iterator[RecordList]:
    """Yield each list of records in ``value``.

    Args:
        outer: The fields of the record around ``value``.
        name: The field that holds ``value``.
    """
    table = []
    for record in _records(value, name):
        plain: Fields = {}
        lists: dict[str, Any] = {}
        _sort_fields(record, plain, lists)
        for list_name, members in lists.items():
            yield from tables(members, outer | plain, list_name)
        listed = {list_name: members for list_name, members in lists.items() if not _holds_records(members)}
        table.append(plain | listed)
    yield RecordList(table, outer)


def field_names(value: Any) -> Iterator[str]:
    """Yield the name of every field in ``value``, at any depth."""
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for part in value:
            yield from field_names(part)


def _records(value: Any, name: str) -> list[Mapping[str, Any]]:
    if _is_keyed_table(value):
        return [{name: key, **record} for key, record in value.items()]
    members = value if isinstance(value, list) else [value]
    return [member if isinstance(member, dict) else {name: member} for member in members]


def _sort_fields(record: Mapping[str, Any], plain: Fields, lists: dict[str, Any], prefix: str = "") -> None:
    """Sort the fields of a record into ``plain`` ones and ``lists``. A lone record within it is a part of it."""
    for name, part in record.items():
        full_name = f"{prefix} {name}" if name in plain or name in lists else name
        if _is_keyed_table(part) or (isinstance(part, list) and part and not isinstance(part[0], int | float)):
            lists[full_name] = part
        elif isinstance(part, dict):
            _sort_fields(part, plain, lists, name)
        else:
            plain[full_name] = [leaf for _, leaf in leaves(part)]


def _is_keyed_table(value: Any) -> bool:
    """Whether ``value`` holds several records with the same fields, each under its own key."""
    if not isinstance(value, dict) or len(value) < 2:
        return False
    are_records = all(isinstance(record, dict) for record in value.values())
    return are_records and len({tuple(record) for record in value.values()}) == 1


def _holds_records(members: Any) -> bool:
    return isinstance(members, dict) or any(isinstance(member, dict | list) for member in members)
