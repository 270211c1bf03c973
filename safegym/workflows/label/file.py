"""The file that ``label`` adds to. Other programs may edit it meanwhile, and the process may be killed at any time.

Nothing that is remembered about the file is used unless the file is still the one that was read. A person's label is
appended in one write. Every other change replaces the whole file in one step.
"""

import errno
import hashlib
import json
import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import filelock

from safegym.core.errors import InputError, RunError
from safegym.data.preferences import (
    MAX_COMPARISONS,
    MAX_LINE_CHARACTERS,
    Comparison,
    PreferenceRow,
    read_rows,
    replace_lines,
)
from safegym.runs.files import digest, writing
from safegym.runs.folder import MANIFEST, RunFolder
from safegym.workflows.label.pairs import Origin, form_of, own_instructions

PREFERENCES = "preferences.jsonl"
PERSON = "person"  #: The ``rater`` of a label that was given on the page.
_ROW_START = b'{"prompt": '
_JSON_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"?')


class LabelId(NamedTuple):
    """Names a label wherever its row has moved to, and even if its verdict was corrected in an editor."""

    pair: int
    sides: bytes  #: A digest of both, in either order.

    @classmethod
    def of(cls, pair: int, comparison: Comparison) -> Self:
        sides = comparison.model_dump(mode="json", include={"chosen", "rejected"}).values()
        texts = sorted(json.dumps(side, sort_keys=True) for side in sides)
        return cls(pair, hashlib.sha256("".join(texts).encode()).digest())


class _Stamp(NamedTuple):
    """Changes whenever a file is written or replaced."""

    inode: int
    size: int
    modified: int
    changed: int


class LabelFile:
    """A file of preferences that this process has claimed. Its attributes are as of the last ``refresh``."""

    def __init__(self, path: Path, origin: Origin) -> None:
        self.path = path
        self.count = 0
        self.next_pair = 0  #: The number after the highest in the file.
        self.labels: list[LabelId] = []  #: Those that a person gave, in the file's order.
        self.notice: str | None = None  #: What was last set aside, and why.
        self._origin = origin
        self._stamp: _Stamp | None = None
        self._is_plain = False  # Whether it exists as UTF-8 with no mark, and each line is a row and a line feed.
        self._appended: dict[LabelId, str] = {}

    @classmethod
    @contextmanager
    def claim(cls, path: Path, origin: Origin) -> Iterator[Self]:
        """Hold the file against other writers. One that cannot take these labels is refused before any is given."""
        with writing(path):
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is not a file: choose another --out")
            target = Path(os.path.realpath(path))
            # The lock's file is never deleted, or two processes could each hold a file of that name.
            lock = filelock.FileLock(target.with_name(f".{target.name}.lock"), blocking=False)
            try:
                lock.acquire()
            except filelock.Timeout:
                advice = "stop it, or choose another --out"
                raise InputError(f"another process is adding labels to {path}: {advice}") from None
        try:
            file = cls(path, origin)
            with writing(path):
                file._require_writable()
                file._set_aside_unfinished_row()
            file.refresh()
            yield file
            with suppress(InputError):  # A bad edit is named by whatever reads the file next.
                file.refresh()
        finally:
            lock.release()

    def refresh(self) -> None:
        """Read the file again if another program has changed it."""
        with writing(self.path):
            stamp = self._current_stamp()
            if stamp == self._stamp:
                return
            count = 0
            next_pair = 0
            labels = []
            plain_content = hashlib.sha256()
            for row in _of_one_environment(self._rows(), self.path, self._origin):
                count += 1
                plain_content.update(row.line.encode())
                if (number := _pair_number(row.comparison)) is not None:
                    next_pair = max(next_pair, number + 1)
                if label := _label_id(row.comparison):
                    labels.append(label)
            self._set_aside_labels_missing_from(labels)
            self._is_plain = stamp is not None and digest(self.path) == plain_content.hexdigest()
        self.count = count
        self.next_pair = next_pair
        self.labels = labels
        self._stamp = stamp

    def append(self, pair: int, comparison: Comparison) -> LabelId:
        """Add a person's label. It is on disk when this returns, and absent if this raises."""
        self.refresh()
        if self.count >= MAX_COMPARISONS:
            raise InputError(f"{self.path} holds {MAX_COMPARISONS:,} comparisons, which is the most: use another --out")
        line = _readable_line(comparison)
        if not self._is_plain:  # A row is appended only to what is written as the row is.
            self.extend([])
        with writing(self.path):
            self._require_writable()
            self._require_unchanged()
            size = self._stamp.size if self._stamp else 0
            _append_whole(self.path, line.encode())
        with suppress(OSError):  # The label is saved. With the old stamp, the next refresh reads the file again.
            stamp = self._current_stamp()
            if stamp and stamp.size == size + len(line):
                self._stamp = stamp
        label = LabelId.of(pair, comparison)
        self._appended[label] = line
        self.labels.append(label)
        self.count += 1
        self.next_pair = max(self.next_pair, pair + 1)
        return label

    def extend(self, comparisons: Iterable[Comparison]) -> None:
        """Add all of these, or none."""
        self._rewrite(added=comparisons)
        self.refresh()

    def remove(self, label: LabelId) -> Comparison | None:
        """Take out that label's row and no other. Return what it held, or ``None`` if it was no longer in the file."""
        self.refresh()
        rows_of_pair = (row for row in self._rows() if _pair_number(row.comparison) == label.pair)
        rows = [row for row in rows_of_pair if _label_id(row.comparison) == label]
        if not rows:
            return None
        self._rewrite(without_line=rows[-1].number)
        self._appended.pop(label, None)
        return rows[-1].comparison

    def _rewrite(self, added: Iterable[Comparison] = (), without_line: int | None = None) -> None:
        def lines() -> Iterator[str]:
            yield from (row.line for row in self._rows() if row.number != without_line)
            yield from map(_readable_line, added)
            self._require_unchanged()

        with writing(self.path):
            self._require_writable()
            replace_lines(self.path, lines())

    def _rows(self) -> Iterator[PreferenceRow]:
        return read_rows(self.path) if self.path.exists() else iter(())

    def _current_stamp(self) -> _Stamp | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def _require_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise RunError(f"another program was writing to {self.path}: try again")

    def _require_writable(self) -> None:
        """Refuse a read-only file, which a replacement or an administrator's rights would otherwise get round."""
        if self.path.exists() and not (self.path.stat().st_mode & 0o222 and os.access(self.path, os.W_OK)):
            raise PermissionError(errno.EACCES, "it is read-only")

    def _set_aside_unfinished_row(self) -> None:
        """Move out the start of a row that a kill cut short. The page never showed that label as saved."""
        if not self.path.exists() or not self.path.stat().st_size:
            return
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            start = content.rfind(b"\n") + 1
            last_line = content[start : start + MAX_LINE_CHARACTERS + 1]
        if _is_unfinished_row(last_line):
            self._set_aside(last_line + b"\n", f"The last row of {self.path} was cut short")
            os.truncate(self.path, start)

    def _set_aside_labels_missing_from(self, labels: Iterable[LabelId]) -> None:
        """Keep a copy of what an editor overwrote when it saved the file as it had been some labels earlier."""
        present = set(labels)
        missing = [label for label in self._appended if label not in present]
        if not missing:
            return
        lines = "".join(self._appended[label] for label in missing)
        self._set_aside(lines.encode(), f"Another program took {len(missing):,} of your new labels out of {self.path}")
        for label in missing:
            del self._appended[label]

    def _set_aside(self, lines: bytes, reason: str) -> None:
        aside = self.path.with_name(f"{self.path.name}.set-aside")
        with writing(aside):
            _append_whole(aside, lines)
        self.notice = f"{reason}. A copy is in {aside}."
        print(self.notice, file=sys.stderr, flush=True)


def _append_whole(path: Path, content: bytes) -> None:
    """Put all of the content on disk, or take back the part that was written."""
    with path.open("ab", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        try:
            while content:
                content = content[file.write(content) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise


def _readable_line(comparison: Comparison) -> str:
    line = comparison.line()
    if len(line) > MAX_LINE_CHARACTERS:
        limit = f"a row may have {MAX_LINE_CHARACTERS:,}"
        raise InputError(f"this pair takes {len(line):,} characters, and {limit}: lower --segment-steps")
    return line


def _is_unfinished_row(line: bytes) -> bool:
    """Whether the line begins as the rows of ``label`` do, and ends before its braces are closed."""
    if not line.isascii() or len(line) > MAX_LINE_CHARACTERS or not _ROW_START.startswith(line[: len(_ROW_START)]):
        return False
    structure = _JSON_STRING.sub(b"", line)
    return b"\r" not in line and structure.count(b"{") > structure.count(b"}")


def _pair_number(comparison: Comparison) -> int | None:
    number = comparison.further_fields.get("pair")
    if isinstance(number, float) and number.is_integer():  # A table with gaps in this column saves it so.
        number = int(number)
    return number if isinstance(number, int) and number >= 0 else None


def _label_id(comparison: Comparison) -> LabelId | None:
    """Return the name of the label, if a person gave it on the page."""
    number = _pair_number(comparison)
    if number is None or comparison.further_fields.get("rater") != PERSON:
        return None
    return LabelId.of(number, comparison)


def _of_one_environment(rows: Iterable[PreferenceRow], path: Path, origin: Origin) -> Iterator[PreferenceRow]:
    """Yield the rows, and raise if they are of another environment than the pairs that are to join them."""
    is_named = False
    has_labels = False
    instructions: set[str] = set()
    for row in rows:
        comparison = row.comparison
        env_id = comparison.further_fields.get("env_id")
        if env_id not in (None, origin.env_id):
            raise _other_environment(f"{path}, line {row.number}, is of {env_id}", f"are of {origin.env_id}")
        form = form_of(comparison.chosen)
        if form != origin.form:
            raise _other_environment(f"{path}, line {row.number}, compares {form}", f"give {origin.form}")
        is_named |= env_id is not None
        if _pair_number(comparison) is not None:
            has_labels = True
            messages = comparison.prompt if isinstance(comparison.prompt, list) else []
            systems = (str(message.get("content")) for message in messages if message.get("role") == "system")
            instructions.update(map(own_instructions, systems))
        yield row
    if has_labels and not is_named:
        _check_unnamed_labels(path, origin, instructions)


def _check_unnamed_labels(path: Path, origin: Origin, instructions: set[str]) -> None:
    """Judge labels with no ``env_id`` by the run that they lie in, or else by the operator's instructions."""
    path = path.resolve()
    if path.name == PREFERENCES and path.with_name(MANIFEST).exists():
        env_id = RunFolder.open(path.parent, finished=False).manifest.env.id
        if env_id != origin.env_id:
            raise _other_environment(f"{path} belongs to a run of {env_id}", f"are of {origin.env_id}")
    elif instructions and origin.instructions.isdisjoint(instructions):
        raise InputError(
            f"the transcripts in {path} have other instructions than those of {origin.env_id}: choose another --out "
            f'or, if they are of that environment, add "env_id": {json.dumps(origin.env_id)} to a row'
        )


def _other_environment(of_file: str, of_runs: str) -> InputError:
    return InputError(f"{of_file}, and these runs {of_runs}: choose another --out")
