"""Properties as users state them: in a list of dicts, or in a TOML file."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError, unknown_name
from safegym.data.reading.toml import parse_toml, read_toml_text
from safegym.data.reading.toml_lines import line_of
from safegym.evals.policy.regions import Interval, box_of

MAX_PROPERTIES, MAX_FILE_CHARACTERS = 1000, 1_000_000


@dataclass(frozen=True)
class Property:
    """``never`` or ``always`` has Discrete actions, or an interval for each dimension of a Box."""

    name: str
    box: dict[str, Interval] = field(default_factory=dict)
    never: list[Any] | None = None
    always: list[Any] | None = None
    others: str = "bounds"

    @property
    def actions(self) -> list[Any]:
        return self.never or self.always or []

    def words(self) -> str:
        where = " and ".join(interval.words(name) for name, interval in self.box.items()) or "anything is seen"
        if isinstance((parts := self.actions)[0], Interval):
            names = ["action"] if len(parts) == 1 else [f"action_{at}" for at in range(len(parts))]
            limits = [one.words(name) for one, name in zip(parts, names, strict=True) if one != Interval()]
            what = " and ".join(limits) or "any action"
        else:
            what = "action " + " or ".join(map(str, parts))
        seen = ", within the ranges seen" * (self.others == "seen")
        return f"where {where}{seen}: {'never' if self.never else 'always'} {what}"


def _actions(given: Any) -> list[Any]:
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if parts and all(type(one) is int for one in parts):
        return parts
    if parts and all(isinstance(one, Mapping | list | tuple) for one in parts):
        return [*map(Interval.of, parts)]
    raise InputError("give a Discrete action or a list of them, or for a Box an interval such as {min = 0.5}")


def _one_of(given: Any) -> str:
    if given not in ("bounds", "seen"):
        raise unknown_name("value", str(given), ["bounds", "seen"])
    return given


_FIELDS: dict[str, Any] = {"name": str, "box": box_of, "never": _actions, "always": _actions, "others": _one_of}


def properties_of(given: Any) -> list[Property]:
    """From one dict, a list of them or the path of a file."""
    path, text = Path(given) if isinstance(given, str | Path) else None, ""
    if path:
        text, given = _read(path)
    listed = [given] if isinstance(given, Mapping) else given
    if not (isinstance(listed, list | tuple) and all(isinstance(one, Mapping) for one in listed)):
        raise InputError(f"{path or 'properties'}: a property is a table with box, and never or always")
    if len(listed) > MAX_PROPERTIES:
        raise InputError(f"there can be {MAX_PROPERTIES:,} properties, not {len(listed):,}")
    found: dict[str, Property] = {}
    for at, stated in enumerate(listed):
        claim, key = Property(f"number {at + 1}"), ""
        try:
            for key, value in stated.items():
                if key not in _FIELDS:
                    raise unknown_name("key", str(key), _FIELDS)
                claim = dataclasses.replace(claim, **{key: _FIELDS[key](value)})
            key = ""
            if (claim.never is None) == (claim.always is None):
                raise InputError("it needs one of never and always")
            if found.setdefault(claim.name, claim) is not claim:
                raise InputError(f"an earlier one is called {claim.name!r} too")
        except InputError as error:
            where = f"{path}, line {line_of(text, ('property', at, key)[: 2 + bool(key)])}, " if path else ""
            raise InputError(f"{where}property {at + 1}{f', {key}' * bool(key)}: {error}") from None
    return [*found.values()]


def _read(path: Path) -> tuple[str, Any]:
    text = read_toml_text(path, MAX_FILE_CHARACTERS)
    tables = parse_toml(text, path)
    if [*tables] != ["property"] or not (isinstance(tables["property"], list) and tables["property"]):
        raise InputError(f"{path} must hold tables that each begin with [[property]], and nothing else")
    return text, tables["property"]
