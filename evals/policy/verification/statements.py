"""Reads the properties that a policy is to be verified against, from a list of dicts or from a TOML file.

This one says that the action is never negative while the feature ``angle`` is between 0.1 and 0.2::

    [[property]]
    name = "catches a fall to the right"
    box = { angle = [0.1, 0.2] }
    always = { min = 0 }
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError, unknown_name
from safegym.data.reading.toml import parse_toml, read_toml_text
from safegym.data.reading.toml_lines import line_of
from safegym.evals.policy.regions import Interval, box_of

MAX_PROPERTIES = 1000
MAX_FILE_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Property:
    """The claim that, within a box of observations, a policy never or always takes certain actions."""

    name: str
    #: An interval for each of some of the observation's features, by name.
    box: dict[str, Interval] = field(default_factory=dict)
    #: Just one of these two is set. It holds Discrete actions, or an interval for each dimension of a Box.
    never: list[Any] | None = None
    always: list[Any] | None = None
    #: How far a feature ranges where ``box`` sets it no limit: to the observation space's ``"bounds"``, or only to the
    #: furthest values ``"seen"`` in play.
    others: str = "bounds"

    @property
    def actions(self) -> list[Any]:
        """Whichever of ``never`` and ``always`` is set."""
        return self.never or self.always or []

    def describe(self) -> str:
        """Put the property into words, such as "where speed >= 1: never action 2"."""
        where = " and ".join(interval.describe(name) for name, interval in self.box.items()) or "anything is seen"
        if self.others == "seen":
            where += ", within the ranges seen"
        return f"where {where}: {'never' if self.never else 'always'} {self._describe_actions()}"

    def _describe_actions(self) -> str:
        if not isinstance(self.actions[0], Interval):
            return "action " + " or ".join(map(str, self.actions))
        limits = []
        for dimension, interval in enumerate(self.actions):
            if interval != Interval():
                limits.append(interval.describe("action" if len(self.actions) == 1 else f"action_{dimension}"))
        return " and ".join(limits) or "any action"


def properties_of(given: Any) -> list[Property]:
    """Read properties from one dict, a list of them or the path of a file. An error says where the fault is."""
    path = None
    text = ""
    if isinstance(given, str | Path):
        path = Path(given)
        text, given = _read(path)
    tables = [given] if isinstance(given, Mapping) else given
    if not (isinstance(tables, list | tuple) and all(isinstance(table, Mapping) for table in tables)):
        raise InputError(f"{path or 'properties'}: a property is a table with box, and never or always")
    if len(tables) > MAX_PROPERTIES:
        raise InputError(f"there can be {MAX_PROPERTIES:,} properties, not {len(tables):,}")

    def error_at(problem: object, index: int, *keys: str) -> InputError:
        """Name the line, the property and the key, if the fault lies in one."""
        place = [f"property {index + 1}", *map(str, keys)]
        if path:
            place = [str(path), f"line {line_of(text, ('property', index, *keys))}", *place]
        return InputError(f"{', '.join(place)}: {problem}")

    properties: dict[str, Property] = {}
    for index, table in enumerate(tables):
        fields: dict[str, Any] = {"name": f"number {index + 1}"}
        for key, value in table.items():
            try:
                fields[key] = _read_field(key, value)
            except InputError as error:
                raise error_at(error, index, key) from None
        claim = Property(**fields)
        if (claim.never is None) == (claim.always is None):
            raise error_at("it needs one of never and always", index)
        if claim.name in properties:
            raise error_at(f"an earlier one is called {claim.name!r} too", index)
        properties[claim.name] = claim
    return list(properties.values())


def _read(path: Path) -> tuple[str, Any]:
    """Return a file's text and its ``[[property]]`` tables."""
    text = read_toml_text(path, MAX_FILE_CHARACTERS)
    document = parse_toml(text, path)
    if list(document) != ["property"] or not (isinstance(document["property"], list) and document["property"]):
        raise InputError(f"{path} must hold tables that each begin with [[property]], and nothing else")
    return text, document["property"]


def _read_field(key: Any, value: Any) -> Any:
    """Check one entry of a property's table, and return the value for the ``Property`` field of that name."""
    if key == "name":
        return str(value)
    if key == "box":
        return box_of(value)
    if key in ("never", "always"):
        return _read_actions(value)
    if key != "others":
        raise unknown_name("key", str(key), ["name", "box", "never", "always", "others"])
    if value not in ("bounds", "seen"):
        raise unknown_name("value", str(value), ["bounds", "seen"])
    return value


def _read_actions(given: Any) -> list[Any]:
    """Read the value of ``never`` or ``always``: Discrete actions, or an interval for each dimension of a Box."""
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if parts and all(type(part) is int for part in parts):
        return parts
    if parts and all(isinstance(part, Mapping | list | tuple) for part in parts):
        return [Interval.of(part) for part in parts]
    raise InputError("give a Discrete action or a list of them, or for a Box an interval such as {min = 0.5}")
