"""A study's TOML file: its fields, its settings, and errors that name a line of it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import Field

from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.seeds import MAX_SEED
from safegym.core.settings import is_key_prefix
from safegym.data.reading.toml import parse_toml, read_toml_text
from safegym.data.reading.toml_lines import Place, line_of

MAX_CHARACTERS = 1 << 17
_Names = Annotated[list[str], pydantic.BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class StudyPlan(pydantic.BaseModel, extra="forbid", strict=True):
    """The fields of a study's file, which docs/studies.md describes."""

    format: Literal[1] = 1
    envs: _Names = Field(min_length=1)
    agents: _Names = Field(min_length=1)
    shields: _Names = Field(["none"], min_length=1)
    evaluators: _Names = []
    seeds: list[Annotated[int, Field(ge=0, le=MAX_SEED)]] = Field([0, 1, 2], min_length=1)
    steps: float | None = None
    episodes: float | None = None
    cost_limit: Any = None
    keep: Literal["best", "last"] = "best"
    set: dict[str, Any] = {}
    vary: dict[str, Any] = {}
    agent: dict[str, dict[str, Any]] = {}


def read_plan(text: str, path: str | os.PathLike[str] = "the stored study") -> StudyPlan:
    """Return the plan in a study's text. ``path`` names the file in an error."""
    return StudyPlan.model_validate(parse_toml(text, path))


class Entry(NamedTuple):
    """A value in a study's file, and where it stands."""

    place: Place
    value: Any


def flat_entries(table: Mapping[str, Any], place: Place, prefix: str = "") -> dict[str, Entry]:
    """Return a table's settings by their flat keys. To TOML, ``env.slip = 0`` is a table ``env`` with one key."""
    entries: dict[str, Entry] = {}
    for name, value in table.items():
        key = prefix + name
        if isinstance(value, dict) and is_key_prefix(key):
            entries |= flat_entries(value, (*place, name), f"{key}.")
        else:
            entries[key] = Entry((*place, name), value)
    return entries


class StudyFile:
    """A study's text and plan, read from a path or from the name of a shipped study."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        shipped = registry.names("studies")
        is_shipped = isinstance(source, str) and source in shipped
        self.path = Path(registry.lookup("studies", str(source)) if is_shipped else source)
        if not self.path.is_file():
            raise InputError(f"there is no file {source}, and {unknown_name('study', str(source), shipped)}")
        self.text = read_toml_text(self.path, MAX_CHARACTERS)
        try:
            self.plan = read_plan(self.text, self.path)
        except pydantic.ValidationError as error:
            raise self._first_fault(error) from None

    def error(self, place: Place, cause: object) -> InputError:
        """Return an error that names the line and the field at ``place``."""
        field = ".".join(part for part in place if isinstance(part, str))
        return InputError(f"{self.path.name}, line {line_of(self.text, place)}, {field}: {cause}")

    @contextmanager
    def blaming(self, place: Place) -> Iterator[None]:
        """Put any ``InputError`` in the block down to the line at ``place``."""
        try:
            yield
        except InputError as error:
            raise self.error(place, error) from None

    def _first_fault(self, error: pydantic.ValidationError) -> InputError:
        faults = error.errors()
        for fault in faults:  # A misspelt field comes first, since it explains why another is missing.
            if fault["type"] == "extra_forbidden":
                return self.error(fault["loc"], unknown_name("field", str(fault["loc"][0]), StudyPlan.model_fields))
        return self.error(faults[0]["loc"], faults[0]["msg"])
