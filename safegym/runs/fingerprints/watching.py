"""Which files a user's code reads and writes while a command holds its folder, as Python's audit events report it."""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from safegym.runs.fingerprints.leftovers import LEFTOVERS
from safegym.runs.fingerprints.rewrites import Rewrites
from safegym.runs.fingerprints.sources import is_installed, is_ours_or_standard
from safegym.runs.folder import MANIFEST

_EVENTS = frozenset({"open", "os.rename", "sqlite3.connect"})
_WRITING = os.O_WRONLY | os.O_APPEND | os.O_TRUNC | os.O_CREAT
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/")
_CODE = (".py", ".pyc", ".pyi", ".nbi", ".nbc")  # The last two are numba's caches.
#: These hold keys, which may change on a resume, and of which a run must not store a hash.
_CREDENTIALS = (".env", ".netrc", "credentials", "secrets", "token", "api_key", "key")


@dataclass(eq=False)
class Watch:
    """What has been seen so far, by absolute path.

    Attributes:
        folder: The command's own folder, whose files are not watched.
        rewrites: Follows the files that the code both reads and writes.
        read: The data files that the user's code has read.
        written: The files that it has written, or has found changed since the watch began.
        listener: Is told each path that is added to either.
    """

    folder: Path
    rewrites: Rewrites
    read: set[Path] = field(default_factory=set)
    written: set[Path] = field(default_factory=set)
    listener: Callable[[Path], None] | None = None
    _began_at: int = field(default_factory=time.time_ns)
    _open_for_update: set[Path] = field(default_factory=set)
    _made: set[Path] = field(default_factory=set)
    _new: set[Path] = field(default_factory=set)

    def note_read(self, path: Path, *, may_update: bool = False) -> None:
        if not is_data(path) or path.is_relative_to(self.folder):
            return
        if may_update:
            self._open_for_update.add(path)
        if may_update or path not in self.read or path in self._made:  # Any other change may be the user's own edit.
            self._note_if_changed(path)
        if path in self.written or path in self._made:
            self.rewrites.follow(path, is_new=path in self._new, is_silent=path in self._open_for_update)
        self._add(path, self.read)

    def note_write(self, path: Path, *, is_silent: bool = False) -> None:
        """Note a write. With ``is_silent``, more may follow of which no event tells."""
        if path.is_relative_to(self.folder):
            return
        if path in self.read:
            self.rewrites.follow(path, is_new=path in self._new)
        elif path not in self.written and not os.path.exists(path):
            self._new.add(path)
        self.rewrites.note_write(path, is_silent=is_silent)
        self._add(path, self.written)

    def expect_updates(self, path: Path) -> None:
        """Take the changes to a file, which need not exist yet, for those of compiled code that reads it too."""
        self._open_for_update.add(path)
        if not os.path.exists(path):
            self._new.add(path)

    def forget_writes(self) -> None:
        """Count only the writes from now on."""
        self._made |= self.written
        self.written.clear()
        self._began_at = time.time_ns()

    def note_updates(self) -> None:
        """Look for writes of which no event tells: by compiled code, and to open databases and memory maps."""
        for path in self._open_for_update - self.written:
            self.note_read(path, may_update=True)
        self.rewrites.look()

    def _note_if_changed(self, path: Path) -> None:
        """Compiled code and other programs write without an event."""
        if os.path.isfile(path) and self._began_at < path.stat().st_mtime_ns <= time.time_ns():
            self.note_write(path, is_silent=path not in self.written and path not in self._made)

    def _add(self, path: Path, paths: set[Path]) -> None:
        if path not in paths:
            paths.add(path)
            if self.listener:
                self.listener(path)


#: Reads go to the watch of their own context, so that commands in two threads stay apart. Writes go to all watches.
_current: ContextVar[Watch | None] = ContextVar("watch", default=None)
_active: list[Watch] = []


class _ThreadState(threading.local):
    is_in_hook = False


_thread = _ThreadState()


def current_watch() -> Watch | None:
    """Return the watch of the command that is running, if there is one."""
    return _current.get()


@contextmanager
def watching(folder: Path, marks: Collection[str]) -> Iterator[None]:
    """Watch for a command that writes to ``folder``. A run inside another command starts from what that has seen."""
    _install_hook()
    folder = Path(os.path.abspath(folder))
    watch = Watch(folder, Rewrites(folder, marks))
    watch.rewrites.carry_on()
    if outer := _current.get():
        watch.read |= outer.read
        watch.written |= outer.written
    token = _current.set(watch)
    _active.append(watch)
    try:
        yield
    finally:
        _active.remove(watch)
        _current.reset(token)
        watch.rewrites.close()
        if outer:  # The next run inside it finds the user's modules imported.
            outer.read |= watch.read


def is_data(path: Path) -> bool:
    """Whether it is an existing file, and neither code, nor a key, nor a part of the system or of a package."""
    text = os.fspath(path)
    if text.endswith(_CODE) or text.startswith(_SYSTEM_FOLDERS) or is_installed(text):
        return False
    return path.stem.lower() not in _CREDENTIALS and path.suffix != ".env" and os.path.isfile(path)


@functools.cache
def _install_hook() -> None:
    """Python cannot remove a hook, so this one stays, and returns at once while nothing is watched."""
    sys.addaudithook(_hook)
    if hasattr(os, "register_at_fork"):  # A forked process must not store its parent's manifest.
        os.register_at_fork(after_in_child=_silence)


def _silence() -> None:
    for watch in _active:
        watch.listener = None


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _active or _thread.is_in_hook:
        return
    target = arguments[1] if event == "os.rename" else arguments[0]
    if not isinstance(target, str | bytes | os.PathLike):
        return  # It is a descriptor, whose opening had an event of its own.
    _thread.is_in_hook = True
    try:
        flags = arguments[2] if event == "open" else os.O_WRONLY if event == "os.rename" else os.O_RDWR
        _note(Path(os.path.abspath(os.fsdecode(target))), flags, sys._getframe().f_back)
    finally:
        _thread.is_in_hook = False


def _note(path: Path, flags: int, frame: FrameType | None) -> None:
    watch = _current.get()
    if not _is_for_user(frame):
        # The command may be about to store work. If it is storing one of its records, that must not begin again.
        if watch and flags & _WRITING and MANIFEST not in path.name and LEFTOVERS not in path.name:
            watch.note_updates()
    elif flags & _WRITING:
        for active in list(_active):
            active.note_write(path, is_silent=bool(flags & os.O_APPEND))
    elif watch:
        watch.note_read(path, may_update=bool(flags & os.O_RDWR))


def _is_for_user(frame: FrameType | None) -> bool:
    """Whether the user's code or an environment asked for this, and not the command or a library that is loading."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("safegym.runs", "safegym.workflows", "safegym.api", "safegym.cli")):
            return False
        if not is_ours_or_standard(module):
            if not is_installed(frame.f_code.co_filename) or _is_in_environment(frame):
                return True
            if frame.f_code.co_name == "<module>":
                return False
        frame = frame.f_back
    return False


def _is_in_environment(frame: FrameType) -> bool:
    if frame.f_code.co_name not in ("__init__", "reset") or "self" not in frame.f_code.co_varnames:
        return False
    kind = type(frame.f_locals.get("self"))
    return hasattr(kind, "reset") and hasattr(kind, "step")
