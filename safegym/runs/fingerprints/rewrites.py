"""Following the files that a user's code both reads and writes, so that their record is current when a kill comes.

Such a file may be a cache, or settings that the code saves back. Nothing tells these apart, so neither is trusted.
"""

import gc
import io
import os
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safegym.runs.files import PARTIAL, json_bytes
from safegym.runs.fingerprints import contents
from safegym.runs.fingerprints.leftovers import LEFTOVERS, Leftover, Leftovers

_MOST_FILES = 500
_SECONDS_BETWEEN_LOOKS = 0.1
#: An event comes before its write, which is taken to be over after so long.
_SECONDS_TO_WRITE = 0.25


def name_of(path: Path) -> str:
    """Return the name under which a run records a file."""
    here = Path.cwd()
    return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()


def _modified_at(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


@dataclass
class _File:
    """One file, as the code's last finished write left it.

    Attributes:
        is_new: Whether the run began without it.
        is_silent: Whether the code may write to it without an event, as to a database or a file that it keeps open.
        varies: Whether a write has changed its content. Until then it is an input like any other. The first write
            is not held against it once there is a second, as that may only have changed the layout.
        writing_since: When a write began whose result is yet to be looked at.
    """

    path: Path
    is_new: bool
    is_silent: bool = False
    varies: bool = False
    writes: int = 0
    writing_since: float | None = None
    fingerprint: str | None = None
    modified_at: int = 0

    @property
    def always_varies(self) -> bool:
        return self.varies and self.writes > 1

    def read_content(self) -> None:
        self.modified_at = _modified_at(self.path)
        self.fingerprint = contents.of_file(self.path)

    def begin_write(self) -> None:
        if self.writing_since is not None and not self.always_varies:
            self._end_write()
        self.writing_since = time.monotonic()

    def look(self, *, is_last: bool) -> None:
        """Take in what the code has written. Any other change is left for a resume to find."""
        if self.writing_since is not None:
            if is_last or time.monotonic() > self.writing_since + _SECONDS_TO_WRITE:
                self._end_write()
        elif (self.is_silent or self.always_varies or not self.fingerprint) and self._is_modified():
            self.is_silent = True
            self._end_write()
        if is_last and self.is_silent and self.always_varies:
            self.read_content()

    def leftover(self, *, by_time: bool, is_last: bool) -> Leftover:
        may_change = self.writing_since is not None or self.is_silent
        fingerprint = self.fingerprint
        if by_time and fingerprint:
            fingerprint = contents.of_time(self.modified_at)
        return Leftover(
            path=os.fspath(self.path),
            is_changing=may_change and not is_last and (self.varies or by_time or not self.fingerprint),
            fingerprint=fingerprint,
            by_time=by_time,
            modified_at=self.modified_at,
            is_new=self.is_new,
        )

    def _is_modified(self) -> bool:
        return _modified_at(self.path) != self.modified_at

    def _end_write(self) -> None:
        self.writing_since = None
        if self.is_silent and self.always_varies:  # To hash a growing log at every look would cost too much.
            self.modified_at = _modified_at(self.path)
            return
        before = self.fingerprint
        self.read_content()
        self.varies = self.always_varies or self.fingerprint != before
        self.writes += 1


class Rewrites:
    """Keeps the ``Leftovers`` of a command. A thread looks at the files, from when there is one to look at.

    Args:
        folder: The command's folder.
        marks: The names of which one is present once the folder can be resumed. Until then nothing is stored.
    """

    def __init__(self, folder: Path, marks: Collection[str]) -> None:
        #: Whether files are stored by their time alone. They are until the run is known not to be private.
        self.by_time = True
        self._folder = folder
        self._marks = marks
        self._files: dict[Path, _File] = {}
        self._stored: dict[str, Leftover] = {}
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._looker: threading.Thread | None = None

    def carry_on(self) -> None:
        """Follow the files of the run that is being resumed, which have been found to be as it left them."""
        earlier = Leftovers.of(self._folder).files
        for name, file in earlier.items():
            self.follow(file.place(name), is_new=file.is_new)
            self.by_time = file.by_time

    def follow(self, path: Path, *, is_new: bool, is_silent: bool = False) -> None:
        if not self._is_running():
            return
        with self._lock:
            if path in self._files or len(self._files) >= _MOST_FILES:
                return
            self._files[path] = _File(path, is_new, is_silent)
            self._files[path].read_content()
            if self._looker is None:
                self._looker = threading.Thread(target=self._keep_looking, daemon=True)
                self._looker.start()

    def note_write(self, path: Path, *, is_silent: bool) -> None:
        """Note that the code is about to write to a file, or with ``is_silent`` that it may do so at any time."""
        if not self._is_running():
            return
        with self._lock:
            if (file := self._files.get(path)) is None:
                return
            was_at_rest = file.writing_since is None
            file.is_silent |= is_silent
            file.begin_write()
            if was_at_rest:  # A kill may come before the next look.
                self._store(is_last=False)

    def look(self) -> None:
        """Bring the stored record up to date."""
        if self._files and self._is_running():
            with self._lock:
                self._look(is_last=False)

    def close(self) -> None:
        """Store the files as the command leaves them."""
        if not self._is_running():
            return
        self._stopping.set()
        if self._looker is None:
            return
        self._looker.join()
        with self._lock:
            if any(file.is_silent or file.varies or not file.fingerprint for file in self._files.values()):
                _flush({*self._files})
            self._look(is_last=True)

    def _is_running(self) -> bool:
        """A forked process must not store its parent's record, nor wait for a lock that nobody there will release."""
        return os.getpid() == self._process and not self._stopping.is_set()

    def _keep_looking(self) -> None:
        while not self._stopping.wait(_SECONDS_BETWEEN_LOOKS):
            self.look()

    def _look(self, *, is_last: bool) -> None:
        for file in list(self._files.values()):
            file.look(is_last=is_last)
            if file.is_new and file.writing_since is None and not file.path.exists():
                del self._files[file.path]  # It was a temporary file.
        self._store(is_last=is_last)

    def _store(self, *, is_last: bool) -> None:
        path = self._folder / LEFTOVERS
        files = {
            name_of(file.path): file.leftover(by_time=self.by_time, is_last=is_last) for file in self._files.values()
        }
        with suppress(OSError):  # The run's own next write says what is wrong with its folder.
            if not any((self._folder / mark).exists() for mark in self._marks):
                path.unlink(missing_ok=True)  # Bad input may have ended a new run, which leaves nothing behind.
            elif files != self._stored or any(file.is_changing for file in files.values()):
                partial = path.with_name(LEFTOVERS + PARTIAL)
                partial.write_bytes(json_bytes(Leftovers(alive_at=time.time_ns(), files=files).model_dump()))
                partial.replace(path)  # It does not wait for the disk, since the user's code may be waiting for it.
                self._stored = files


def _flush(paths: set[Path]) -> None:
    """Write out what the code's open files hold back, which would otherwise change them as Python exits."""
    for candidate in gc.get_objects():
        if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError, TypeError, AttributeError):  # It is closed, or has no path.
                if Path(os.path.abspath(candidate.name)) in paths:
                    candidate.flush()
