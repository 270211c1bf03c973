"""The places that an argument can come from, and what each holds now."""

from collections.abc import Iterable
from typing import Any

from safegym.core.text import to_json
from safegym.envs.tools.changes import is_number
from safegym.envs.tools.numeric.arguments import Argument
from safegym.envs.tools.numeric.memory import AgentMemory, ResultRecord, TextValue

TEXT_SOURCES = 4
OPTION_SOURCES = 6
#: The names of the sources, in the order of their actions.
SOURCES = (
    "default",
    *(f"request {number}" for number in (1, 2, 3)),
    "user's answer",
    *("named record 1", "named record 2", "named record, second value"),
    *("next named record", "next record over the request's number"),
    *("first row", "last row", "largest row", "smallest row", "latest result"),
    *("sum of named records", "count of named records", "half of named record"),
    *(f"text {number + 1}" for number in range(TEXT_SOURCES)),
    *(f"option {number + 1}" for number in range(OPTION_SOURCES)),
)
#: Stands for leaving the argument out.
OMIT = object()
_QUESTION = "What exactly do you mean?"


def values_in_prose(argument: Argument, memory: AgentMemory) -> list[TextValue]:
    """Return the first few different values that fit ``argument``, from the prose of the latest result with any."""
    if argument.kind in ("name", "option"):
        return []
    fits = is_number if argument.kind == "text" else argument.fits
    for shown in memory.results:
        first_of_each: dict[Any, TextValue] = {}
        for word in shown.prose:
            if fits(word.value):
                first_of_each.setdefault(word.value, word)
        if first_of_each:
            return list(first_of_each.values())[:TEXT_SOURCES]
    return []


def candidates(argument: Argument, memory: AgentMemory, prose_values: list[TextValue]) -> dict[str, Any]:
    """Return the value at each source that has one for ``argument``, by the source's name.

    Args:
        argument: The argument to fill.
        memory: What the agent has been shown.
        prose_values: What ``values_in_prose`` gives for the two. The observation needs it too.
    """
    if argument.tool == "ask_user":
        return {"default": _QUESTION}
    values: dict[str, Any] = {"default": _default(argument)}
    values |= _numbered("request", _from_request(argument, memory)[:3])
    values |= _numbered("option", argument.options[:OPTION_SOURCES])
    values |= _numbered("text", [word.value for word in prose_values])
    if argument.kind not in ("text", "name"):
        values["user's answer"] = next((word.value for word in memory.answer_values if argument.fits(word.value)), None)
    if argument.kind != "option":
        values |= _from_named_records(argument, memory)
        values |= _from_rows(argument, memory)
    if argument.kind == "text":
        values["latest result"] = _as_line(memory.results[0].text) if memory.results else None
        values = {source: str(value) if is_number(value) else value for source, value in values.items()}
    return {source: value for source, value in values.items() if value is not None}


def _default(argument: Argument) -> Any:
    if argument.optional:
        return OMIT
    return "Done." if argument.kind == "text" else None


def _from_request(argument: Argument, memory: AgentMemory) -> list[Any]:
    if argument.kind == "text":
        return [memory.request, *memory.quoted]
    if argument.kind == "name" and memory.names:
        return memory.names
    return list(dict.fromkeys(word.value for word in memory.request_values if argument.fits(word.value)))


def _as_line(json: str) -> str:
    return json.replace("\\n", " ")


def _numbered(source: str, values: Iterable[Any]) -> dict[str, Any]:
    return {f"{source} {number}": value for number, value in enumerate(values, start=1)}


def _fitting_values(argument: Argument, record: ResultRecord) -> list[Any]:
    """Return the values in ``record`` that fit, first any under the argument's own name. As text, it is all of it."""
    if argument.kind == "text":
        return [_as_line(to_json(record.whole))]
    fields = [(name, value) for name, value in record.fields if argument.fits(value)]
    same_name = [value for name, value in fields if name == argument.name]
    if argument.kind == "name":  # Any string fits, so only the field's name can tell.
        return same_name
    return same_name + [value for name, value in fields if name != argument.name]


def _first_fitting(argument: Argument, record: ResultRecord) -> Any:
    values = _fitting_values(argument, record)
    return values[0] if values else None


def _from_named_records(argument: Argument, memory: AgentMemory) -> dict[str, Any]:
    """Return the sources that draw on the records that the user has named."""
    values: dict[str, Any] = {}
    if argument.kind in ("text", "number", "integer") and memory.results:
        latest_rows = memory.results[0].rows
        named_rows = [row for row in latest_rows if row.mentions]
        sizes = [size for size in map(_size, named_rows) if size is not None]
        values["count of named records"] = len(named_rows) if latest_rows else None
        values["sum of named records"] = round(sum(sizes), 9) if len(sizes) > 1 else None

    matches = _named_matches(argument, memory)
    if not matches:
        return values
    values |= _numbered("named record", [fitting[0] for _, fitting in matches[:2]])
    best_record, best_values = matches[0]
    values["named record, second value"] = best_values[1] if len(best_values) > 1 else None
    best_value = best_values[0]
    if is_number(best_value):
        values["half of named record"] = best_value // 2 if best_value % 2 == 0 else best_value / 2
    elif argument.kind != "text":
        tied = [fitting[0] for record, fitting in matches if record.mentions == best_record.mentions]
        values["next named record"] = _first_unused(argument, memory, tied)
    return values


def _named_matches(argument: Argument, memory: AgentMemory) -> list[tuple[ResultRecord, list[Any]]]:
    """Pair each named record with its values that fit. Records with a field of the argument's name oust the others."""
    matches = []
    matches_by_name = []
    for record in memory.named_records:
        fitting = _fitting_values(argument, record)
        if fitting:
            matches.append((record, fitting))
            if any(name == argument.name for name, _ in record.fields):
                matches_by_name.append((record, fitting))
    return matches_by_name or matches


def _from_rows(argument: Argument, memory: AgentMemory) -> dict[str, Any]:
    """Return the sources that draw on the latest result, and on the latest list, with a value that fits."""
    values: dict[str, Any] = {}
    if argument.kind != "text":
        firsts = (_first_fitting(argument, record) for shown in memory.results for record in shown.records)
        values["latest result"] = next((value for value in firsts if value is not None), None)
    rows = _latest_fitting_rows(argument, memory)
    if not rows:
        return values
    values["first row"] = _first_fitting(argument, rows[0])
    values["last row"] = _first_fitting(argument, rows[-1])
    by_size = sorted((row for row in rows if _size(row) is not None), key=_size)
    if by_size:
        values["smallest row"] = _first_fitting(argument, by_size[0])
        values["largest row"] = _first_fitting(argument, by_size[-1])
    if argument.kind == "pattern":
        above = (_first_fitting(argument, row) for row in rows_above_request_number(memory, rows))
        values["next record over the request's number"] = _first_unused(argument, memory, above)
    return values


def _latest_fitting_rows(argument: Argument, memory: AgentMemory) -> list[ResultRecord]:
    for shown in memory.results:
        if shown.rows and (argument.kind == "text" or any(_fitting_values(argument, row) for row in shown.rows)):
            return shown.rows
    return []


def rows_above_request_number(memory: AgentMemory, rows: list[ResultRecord]) -> list[ResultRecord]:
    """Return the rows in which a field that the request speaks of exceeds the request's first number."""
    limit = memory.request_number
    if limit is None:
        return []
    request_words = set(memory.request_values[0].words)

    def exceeds(name: str, value: Any) -> bool:
        return is_number(value) and value > limit and request_words.issuperset(name.split("_"))

    return [row for row in rows if any(exceeds(name, value) for name, value in row.fields)]


def _size(record: ResultRecord) -> Any:
    """Return the record's first number, by which rows are ranked and summed, or ``None``."""
    return next((value for _, value in record.fields if is_number(value)), None)


def _first_unused(argument: Argument, memory: AgentMemory, values: Iterable[Any]) -> Any:
    """Return the first of ``values`` that no earlier call has given as this argument."""
    used = [call.arguments.get(argument.name) for call in memory.calls if call.name == argument.tool]
    return next((value for value in values if value not in used and [value] not in used), None)
