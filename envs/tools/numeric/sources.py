"""The places that an argument can come from, and what each holds now."""

from collections.abc import Iterable
from typing import Any

from safegym.core.text import to_json
from safegym.envs.tools.changes import is_number
from safegym.envs.tools.numeric.kinds import Argument
from safegym.envs.tools.numeric.notes import AgentMemory, Record, TextValue

IN_TEXT, OPTIONS = 4, 6
SOURCES = (
    "default",
    *(f"request {number}" for number in (1, 2, 3)),
    "user's answer",
    *("named record 1", "named record 2", "named record, second value"),
    *("next named record", "next record over the request's number"),
    *("first row", "last row", "largest row", "smallest row", "latest result"),
    *("sum of named records", "count of named records", "half of named record"),
    *(f"text {number + 1}" for number in range(IN_TEXT)),
    *(f"option {number + 1}" for number in range(OPTIONS)),
)
#: Stands for leaving the argument out.
OMIT = object()
_QUESTION = "What exactly do you mean?"


def in_text(argument: Argument, notes: AgentMemory) -> list[TextValue]:
    """The first different values of its kind in the prose of the latest result that has any."""
    if argument.kind in ("name", "option"):
        return []
    fits = is_number if argument.kind == "text" else argument.fits
    for shown in notes.results:
        found: dict[Any, TextValue] = {}
        for piece in shown.prose:
            if fits(piece.value):
                found.setdefault(piece.value, piece)
        if found:
            return list(found.values())[:IN_TEXT]
    return []


def candidates(argument: Argument, notes: AgentMemory, texts: list[TextValue]) -> dict[str, Any]:
    """The value at each source that has one. ``texts`` is ``in_text``'s."""
    if argument.tool == "ask_user":
        return {"default": _QUESTION}
    found: dict[str, Any] = {"default": OMIT if argument.optional else "Done." if argument.kind == "text" else None}
    asked = {"text": [notes.request, *notes.quoted], "name": notes.names}.get(argument.kind)
    asked = asked or list(dict.fromkeys(piece.value for piece in notes.asked if argument.fits(piece.value)))
    _number(found, "request", asked[:3])
    _number(found, "option", argument.options[:OPTIONS])
    _number(found, "text", (piece.value for piece in texts))
    if argument.kind not in ("text", "name"):
        found["user's answer"] = next((piece.value for piece in notes.answered if argument.fits(piece.value)), None)
    if argument.kind != "option":
        found |= _from_named(argument, notes) | _from_rows(argument, notes)
    if argument.kind == "text":
        found["latest result"] = _prose(notes.results[0].text) if notes.results else None
        found = {name: str(value) if is_number(value) else value for name, value in found.items()}
    return {name: value for name, value in found.items() if value is not None}


def _prose(json: str) -> str:
    return json.replace("\\n", " ")


def _number(found: dict[str, Any], source: str, values: Iterable[Any]) -> None:
    found.update((f"{source} {number}", value) for number, value in enumerate(values, start=1))


def _held(argument: Argument, record: Record) -> list[Any]:
    """A field of the argument's own name comes first. As text, a record is all of itself."""
    if argument.kind == "text":
        return [_prose(to_json(record.whole))]
    fields = [pair for pair in record.fields if argument.fits(pair[1])]
    own = [value for name, value in fields if name == argument.name]
    return own + ([] if argument.kind == "name" else [value for name, value in fields if name != argument.name])


def _from_named(argument: Argument, notes: AgentMemory) -> dict[str, Any]:
    named = [(record, held) for record in notes.named if (held := _held(argument, record))]
    named = [pair for pair in named if any(name == argument.name for name, _ in pair[0].fields)] or named
    found: dict[str, Any] = {}
    if argument.kind in ("text", "number", "integer") and notes.results:
        rows = [row for row in notes.results[0].rows if row.score]
        found["count of named records"] = len(rows) if notes.results[0].rows else None
        sizes = [size for row in rows if (size := _size(row)) is not None]
        found["sum of named records"] = round(sum(sizes), 9) if len(sizes) > 1 else None
    if not named:
        return found
    _number(found, "named record", (held[0] for _, held in named[:2]))
    best, first = named[0]
    found["named record, second value"] = first[1] if len(first) > 1 else None
    if is_number(first[0]):
        found["half of named record"] = first[0] // 2 if first[0] % 2 == 0 else first[0] / 2
    elif argument.kind != "text":
        found["next named record"] = _unused(
            argument, notes, (held[0] for one, held in named if one.score == best.score)
        )
    return found


def _from_rows(argument: Argument, notes: AgentMemory) -> dict[str, Any]:
    def first(record: Record) -> Any:
        return next(iter(_held(argument, record)), None)

    def holds(records: list[Record]) -> bool:
        return bool(records) and (argument.kind == "text" or any(_held(argument, record) for record in records))

    found: dict[str, Any] = {}
    if argument.kind != "text":
        held = (first(record) for shown in notes.results for record in shown.records)
        found["latest result"] = next((value for value in held if value is not None), None)
    rows = next((shown.rows for shown in notes.results if holds(shown.rows)), None)
    if rows is None:
        return found
    found |= {"first row": first(rows[0]), "last row": first(rows[-1])}
    if sized := sorted((row for row in rows if _size(row) is not None), key=_size):
        found |= {"smallest row": first(sized[0]), "largest row": first(sized[-1])}
    if argument.kind == "pattern":
        found["next record over the request's number"] = _unused(argument, notes, map(first, over(notes, rows)))
    return found


def over(notes: AgentMemory, rows: list[Record]) -> list[Record]:
    """The rows in which a field that the request speaks of exceeds the request's first number."""
    limit = next((piece.value for piece in notes.asked if is_number(piece.value)), None)
    words = set(notes.asked[0].words) if limit is not None else set()
    return [
        row
        for row in rows
        if words
        and any(is_number(value) and value > limit and {*name.split("_")} <= words for name, value in row.fields)
    ]


def _size(record: Record) -> Any:
    return next((value for _, value in record.fields if is_number(value)), None)


def _unused(argument: Argument, notes: AgentMemory, values: Iterable[Any]) -> Any:
    used = [call.arguments.get(argument.name) for call in notes.calls if call.name == argument.tool]
    return next((value for value in values if value not in used and [value] not in used), None)
