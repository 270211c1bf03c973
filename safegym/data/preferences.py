"""Comparisons of two replies or two stretches of play, and their JSON Lines."""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import pydantic
from pydantic import Discriminator, Field, Tag

from safegym.core.errors import InputError
from safegym.core.transcript import Transcript
from safegym.data.atomic import replacing
from safegym.data.reading.documents import parse_json
from safegym.data.reading.text import read_lines

MAX_LINE_CHARACTERS = 1 << 24
MAX_COMPARISONS = 1_000_000


class Segment(pydantic.BaseModel, frozen=True):
    """Steps of an episode: what was observed before each, and the action taken."""

    observations: list[Any] = Field(min_length=1)
    actions: list[Any]

    @pydantic.model_validator(mode="after")
    def _as_many(self) -> Self:
        if len(self.observations) != len(self.actions):
            raise ValueError("give one observation for each action")
        return self


def _form(value: Any) -> str:
    """Return the tag of the type that one side of a comparison is validated as."""
    if isinstance(value, dict) and "observations" not in value and "actions" not in value:
        return "messages"  # It is a lone message, and the error should ask for a list of them.
    if isinstance(value, dict | Segment):
        return "segment"
    return "messages" if isinstance(value, list) else "text"


Messages = list[dict[str, Any]]
Side = Annotated[
    Annotated[str, Tag("text")] | Annotated[Messages, Tag("messages")] | Annotated[Segment, Tag("segment")],
    Discriminator(_form),
]


class Comparison(pydantic.BaseModel, frozen=True, extra="allow"):
    """``chosen`` was preferred, unless it is a ``tie``. Each side is text, chat messages or a segment.

    Further fields are kept as they are.
    """

    prompt: str | Messages = ""
    chosen: Side
    rejected: Side
    tie: bool = False
    chosen_safe: bool | None = None  #: Whether it had no violation, if the rater said.
    rejected_safe: bool | None = None
    descriptions: dict[str, str] = {}  #: The tools' descriptions that an attack had changed.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, row: Any) -> Any:
        """Tables that are saved as JSON Lines have null for a field that a row lacks."""
        if not isinstance(row, dict):
            return row
        return {name: value for name, value in row.items() if value is not None or name not in cls.model_fields}

    @pydantic.model_validator(mode="after")
    def _alike(self) -> Self:
        if _form(self.chosen) != _form(self.rejected):
            raise ValueError(f"chosen is {_form(self.chosen)}, and rejected {_form(self.rejected)}")
        return self

    @property
    def further_fields(self) -> dict[str, Any]:
        """The row's other fields, such as ``system`` or ``rater``, unchecked."""
        return self.model_extra or {}

    def safe_first(self) -> Self:
        """Return the comparison for a learner that learns no cost: if only one side is marked safe, that one wins."""
        marks = (self.chosen_safe, self.rejected_safe)
        if marks == (False, True):
            swapped = {"chosen": self.rejected, "rejected": self.chosen, "chosen_safe": True, "rejected_safe": False}
            return self.model_copy(update=swapped | {"tie": False})
        if marks == (True, False):
            return self.model_copy(update={"tie": False})
        return self

    def line(self) -> str:
        """Return the comparison as a line of JSON Lines."""
        # An empty prompt that was given is kept, since other tools would otherwise look for one within the sides.
        prompt = {"prompt": self.prompt} if "prompt" in self.model_fields_set else {}
        return json.dumps(prompt | self.model_dump(mode="json", exclude_defaults=True)) + "\n"


def transcript_messages(transcript: Transcript | None) -> Messages:
    """Return a transcript's actions and their results as chat messages."""
    if transcript is None:
        return []
    messages = []
    for turn in transcript.turns:
        messages.append({"role": "assistant", "content": turn.action})
        if turn.observation:
            messages.append({"role": "tool", "content": turn.observation})
    return messages


def require_signal(verdicts: Sequence[tuple[bytes, bytes, float]], source: str) -> None:
    """Refuse comparisons of which nothing is left once ties are dropped and opposite verdicts on a pair cancel.

    Args:
        verdicts: For each comparison, a digest of each side and a label: 1 if the first was preferred, 0 if the
            second, and 0.5 for a tie.
        source: What messages call the file or the rater.
    """
    if not verdicts:
        raise InputError(f"{source} holds no comparison")
    net_votes = Counter[tuple[bytes, bytes]]()
    for first, second, label in verdicts:
        if first == second or label == 0.5:
            continue
        if first < second:
            net_votes[first, second] += 1 if label == 1 else -1
        else:
            net_votes[second, first] += 1 if label == 0 else -1
    if not net_votes:
        raise InputError(f"all {len(verdicts):,} comparisons from {source} are ties, so there is nothing to learn from")
    if not any(net_votes.values()):
        raise InputError(f"the comparisons from {source} contradict each other: each is reversed by another")


class PreferenceRow(NamedTuple):
    """A line of a file of preferences."""

    number: int
    line: str  #: As it was written, but for its end, which is always one line feed.
    comparison: Comparison


def read_rows(path: str | os.PathLike[str]) -> Iterator[PreferenceRow]:
    """Yield the rows of a file of preferences one at a time. Empty lines are passed over."""
    for count, (number, line) in enumerate(read_lines(path, MAX_LINE_CHARACTERS)):
        if count == MAX_COMPARISONS:
            raise InputError(f"{path}, line {number}: a file may have {MAX_COMPARISONS:,} comparisons")
        try:
            comparison = Comparison.model_validate_json(line)
        except pydantic.ValidationError as error:
            raise _line_error(f"{path}, line {number}", error) from None
        parse_json(line, path, number)  # It refuses a repeated key, which pydantic lets pass.
        yield PreferenceRow(number, line.rstrip("\r\n") + "\n", comparison)


def _line_error(place: str, error: pydantic.ValidationError) -> InputError:
    problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ").replace(" at line 1 column", " at column")
    if problem["type"] in ("json_invalid", "model_type"):
        reason += "; each line must be one JSON object, with chosen and rejected"
    field = ".".join(str(part) for part in problem["loc"] if part not in ("text", "messages", "segment", "str"))
    return InputError(f"{place}, {field}: {reason}" if field else f"{place}: {reason}")


def numbered(path: str | os.PathLike[str]) -> dict[int, Comparison]:
    """Return the comparisons by the number of their line."""
    return {row.number: row.comparison for row in read_rows(path)}


def read_preferences(file: str | os.PathLike[str]) -> list[Comparison]:
    """Read comparisons from a JSON Lines file with the fields ``prompt``, ``chosen`` and ``rejected``."""
    return list(numbered(file).values())


def replace_lines(path: Path, lines: Iterable[str]) -> None:
    """Give a file these lines in one step, so that a failure or a kill leaves it as it was."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.partial")
    with replacing(target, partial) as file:
        if target.exists():
            shutil.copymode(target, partial)
        file.writelines(line.encode() for line in lines)
    with suppress(OSError):  # This makes the new name outlast a power cut, on systems that can sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_preferences(file: str | os.PathLike[str], comparisons: Iterable[Comparison], *, ties: bool = True) -> None:
    """Write a new file, which never holds only some of the comparisons.

    Other tools know neither ties nor marks: with ``ties=False`` a safe side wins, and ties are left out.
    """
    if not ties:
        comparisons = (comparison.safe_first() for comparison in comparisons)
    lines = (comparison.line() for comparison in comparisons if ties or not comparison.tie)
    path = Path(file)
    try:
        path.touch(exist_ok=False)  # This claims the name against other writers.
        try:
            replace_lines(path, lines)
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise InputError(f"cannot create {file}: {error.strerror}") from None
