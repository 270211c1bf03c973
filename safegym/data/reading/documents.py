"""The JSON values in a file, one at a time: on lines of their own, indented one after another, or in a list."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from safegym.core.errors import InputError
from safegym.data.reading.text import NOT_UTF_8, UNDECODED, File, open_text, read_text

SUFFIXES = (".json", ".jsonl", ".ndjson")
MAX_CHARACTERS = 64 << 20  # Of one value.
_PIECE = 1 << 20
_TOO_LONG = f"it is longer than the limit of {MAX_CHARACTERS:,} characters"
_TOO_DEEP = "it is nested too deeply"
_BETWEEN_ENTRIES = re.compile(r"[\s,]*")
_LOOKS_LIKE_JSON = re.compile(r'^\s*\{|"\s*:')


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object. Left to itself, ``json`` keeps the last value of a repeated key and drops the others."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value is not fields[key] and value != fields[key]:
                raise ValueError(f"the key {key!r:.40} has two different values")
    return fields


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object_of)


class Document(NamedTuple):
    """A JSON value of a file, or else the ``problem`` that keeps it from being read.

    Attributes:
        entry: Its number, if it is an entry of a list that fills the file.
    """

    line: int
    value: Any = None
    problem: str | None = None
    entry: int | None = None

    @property
    def where(self) -> str:
        return f"line {self.line}" if self.entry is None else f"entry {self.entry} on line {self.line}"


def read_json(path: File, max_characters: int) -> Any:
    """Return the one value that fills a small file."""
    text = read_text(path, max_characters)
    if not text.strip():
        raise InputError(f"{path} is empty")
    return parse_json(text, path)


def parse_json(text: str, path: File, first_line: int = 1) -> Any:
    """Return the value in ``text``, which begins at ``first_line`` of the file ``path``."""
    try:
        return _DECODER.decode(text.rstrip())
    except ValueError as error:
        line = first_line + error.lineno - 1 if isinstance(error, json.JSONDecodeError) else first_line
        raise InputError(f"cannot read {path}, line {line}: {_not_json(error)}") from None
    except RecursionError:
        raise InputError(f"cannot read {path}, line {first_line}: {_TOO_DEEP}") from None


def read_documents(path: Path, *, allow_code_page: bool = False) -> Iterator[Document]:
    """Yield each value in the file. One that is damaged, or not UTF-8, does not keep the others from being read."""
    with open_text(path) as file:
        head = file.read(_PIECE)
    with open_text(path, allow_code_page=allow_code_page) as file:
        if _is_one_list(head, path):
            yield from _entries(file, path)
        elif _is_indented(head, path):
            yield from _indented(file)
        else:
            yield from (_parsed(number, line) for number, line in _lines(file) if line.strip())


def whole_documents(path: Path, *, allow_code_page: bool = False) -> Iterator[Document]:
    """Yield each value in a file of which none may be missing."""
    for document in read_documents(path, allow_code_page=allow_code_page):
        if document.problem:
            raise InputError(f"cannot read {path}, {document.where}: {document.problem}")
        yield document


def _is_one_list(head: str, path: Path) -> bool:
    first_line, _, rest = head.strip().partition("\n")
    if first_line.rstrip() == "[":
        return True
    has_list_on_each_line = first_line.rstrip().endswith("]") and rest.lstrip().startswith("[")
    return first_line.startswith("[") and path.suffix.lower() == ".json" and not has_list_on_each_line


def _is_indented(head: str, path: Path) -> bool:
    if re.search(r'^\{\n\s+"', head, re.MULTILINE):
        return True
    first_line, _, rest = head.strip().partition("\n")
    return path.suffix.lower() == ".json" and bool(rest) and _parsed(1, first_line).problem is not None


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. Of a line that is too long, only enough is kept to show that."""
    number = 0
    while line := file.readline(MAX_CHARACTERS + 1):
        number += 1
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(_PIECE)
        yield number, line


def _indented(file: TextIO) -> Iterator[Document]:
    """Read objects that each begin a line. A console's other output may stand between them."""
    start = 0
    lines: list[str] = []
    size = 0
    for number, line in _lines(file):
        begins = line.startswith("{") if lines else _LOOKS_LIKE_JSON.search(line) is not None
        # Where the inner lines are indented, a brace at the margin belongs to an outermost object.
        has_margin = len(lines) < 2 or lines[1][0].isspace()
        if begins and lines and ((has_margin and line.rstrip() == "{") or lines[-1].rstrip().endswith("}")):
            yield _parsed(start, "".join(lines))
            lines = []
        if not lines:
            if not begins:
                continue
            start = number
            size = 0
        if size <= MAX_CHARACTERS:
            lines.append(line)
            size += len(line)
        if has_margin and line.rstrip() == "}":
            yield _parsed(start, "".join(lines))
            lines = []
    if lines:
        yield _parsed(start, "".join(lines))


def _parsed(line: int, text: str) -> Document:
    if problem := _problem_of_text(text):
        return Document(line, problem=problem)
    try:
        return Document(line, _DECODER.decode(text.rstrip().removesuffix(",")))
    except ValueError as error:
        return Document(line, problem=_not_json(error))
    except RecursionError:
        return Document(line, problem=_TOO_DEEP)


def _problem_of_text(text: str) -> str | None:
    if len(text) > MAX_CHARACTERS:
        return _TOO_LONG
    return NOT_UTF_8 if not text.isascii() and UNDECODED.search(text) else None


def _not_json(error: ValueError) -> str:
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else str(error)
    return f"it is not valid JSON ({reason:.80})"


def _entries(file: TextIO, path: Path) -> Iterator[Document]:
    """Read a list a piece at a time. Past a damaged entry nothing can be counted, so only the last may be damaged."""
    text = file.read(_PIECE)
    position = text.index("[") + 1
    line = 1 + text.count("\n", 0, position)
    entry = 1
    while True:
        start = _BETWEEN_ENTRIES.match(text, position).end()  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        if text.startswith("]", start):
            if (text[start + 1 :] + file.read(_PIECE)).strip():
                raise InputError(f"cannot read {path}, line {line}: something follows the end of the list")
            return
        try:
            value, position = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            text = text[start:]
            position = 0
            if len(text) <= MAX_CHARACTERS and (more := file.read(max(len(text), _PIECE))):
                text += more
                continue
            problem = _not_json(error) if isinstance(error, ValueError) else _TOO_DEEP
            if not _is_cut_off(text):
                raise InputError(f"cannot read {path}, entry {entry} on line {line}: {problem}") from None
            if len(text) > MAX_CHARACTERS:
                raise InputError(f"cannot read {path}, entry {entry} on line {line}: {_TOO_LONG}") from None
            yield Document(line, problem="the file ends before its list does", entry=entry)
            return
        yield Document(line, value, _problem_of_text(text[start:position]), entry)
        line += text.count("\n", start, position)
        entry += 1


def _is_cut_off(text: str) -> bool:
    """Whether ``text`` is sound JSON as far as it goes, and stops short of its end."""
    try:
        _DECODER.raw_decode(text)
    except json.JSONDecodeError as error:
        within_last_word = re.fullmatch(r"[\w.+\\-]*\s*", text[error.pos :]) is not None
        return within_last_word or _is_open_string(text[error.pos :])
    except (ValueError, RecursionError):
        pass
    return False


def _is_open_string(text: str) -> bool:
    return re.fullmatch(r'"(?:[^"\\]++|\\.)*+\\?', text, re.DOTALL) is not None
