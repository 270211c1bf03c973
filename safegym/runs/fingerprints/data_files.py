"""The record of the data files that a user's code reads, and what a resume makes of it."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safegym.runs.fingerprints import contents
from safegym.runs.fingerprints.paths import NamedPaths
from safegym.runs.fingerprints.rewrites import name_of
from safegym.runs.fingerprints.watching import Watch, current_watch
from safegym.runs.folder import MANIFEST, RunFolder
from safegym.runs.manifest import DataFile

#: Each file that is first read or written during the episodes rewrites the manifest, so only so many are recorded.
MOST_LATER_FILES = 500
_MEMORY = DataFile(kind="memory")


def recorded(named: NamedPaths, *, by_time: bool) -> dict[str, DataFile]:
    """Return the files that the user's code has read so far, with those that its source names."""
    watch = current_watch()
    if watch is None:
        return {}
    watch.rewrites.by_time = by_time
    for path in named.read:
        watch.note_read(path)
    for path in named.written_silently & (named.read | watch.read):
        watch.expect_updates(path)
    files = {name_of(path): _entry(path, watch, by_time=by_time) for path in sorted(watch.read) if path.is_file()}
    watch.forget_writes()  # What was written only this once may be a default that the user goes on to edit.
    return files


@contextmanager
def following(folder: RunFolder | None, stored: RunFolder | None, *, by_time: bool = False) -> Iterator[None]:
    """Keep a run's record up to date as it plays. A write is stored before it happens, as a kill may come next.

    Args:
        folder: The run, whose manifest has the record of this command.
        stored: The run that is being resumed, whose record is carried on.
        by_time: Whether files are known by the time of their last change, as in a private run.
    """
    watch = current_watch()
    if folder is None or watch is None or folder.manifest.data_files is None:
        yield
        return
    files = (stored.manifest.data_files or {}) if stored and stored.has_work() else {}
    files = files | folder.manifest.data_files | {name: file for name, file in files.items() if file == _MEMORY}
    most_files = len(files) + MOST_LATER_FILES
    lock = threading.RLock()

    def enter(path: Path) -> bool:
        name = name_of(path)
        if name not in files and len(files) >= most_files:
            return False
        if name not in files and path not in watch.written and not path.is_file():
            return False  # The code has deleted it again, as it does a temporary file.
        before = files.get(name)
        files[name] = _MEMORY if path in watch.written else before or _entry(path, watch, by_time=by_time)
        return files[name] != before

    def store() -> None:
        assert folder is not None
        if folder.manifest.finished:
            return
        folder.manifest.data_files = dict(sorted(files.items()))
        folder.save()

    def note(path: Path) -> None:
        with lock:
            if enter(path):
                store()

    for path in sorted(watch.read | watch.written):  # A pilot may have played since the record was made.
        enter(path)
    if files != ((stored or folder).manifest.data_files or {}):
        store()
    folder.manifest.data_files = dict(sorted(files.items()))
    outer_listener = watch.listener
    watch.listener = note
    try:
        yield
    finally:
        watch.note_updates()
        watch.listener = outer_listener


def changed_file(stored: RunFolder, asked: Mapping[str, DataFile] | None) -> str | None:
    """Return the name of a data file that has changed, gone or appeared since the run began.

    Args:
        stored: The run as it is on disk.
        asked: The record that the command would give a new run, or ``None`` if it has not loaded the user's code.
    """
    old = stored.manifest.data_files
    if old is None:
        return None
    for name, file in old.items():
        if _has_changed(name, file, asked):
            return name
    last_stored = (stored.path / MANIFEST).stat().st_mtime_ns
    known = {file.fingerprint for file in old.values()}
    for name, file in (asked or {}).items():
        is_new = name not in old and file.kind == "given" and file.fingerprint not in known
        if is_new and os.stat(name).st_mtime_ns > last_stored:
            return name
    return None


def _has_changed(name: str, file: DataFile, asked: Mapping[str, DataFile] | None) -> bool:
    if file.kind == "memory":
        return False  # If the code reads it too, it has been compared with how the run left it.
    now = asked.get(name) if asked else None
    if file.kind == "made" and (now is None or now.kind == "made"):
        return False  # The code makes it anew each time.
    if now is not None:
        return now.fingerprint != file.fingerprint
    if os.path.isfile(name):
        return contents.of_file(Path(name), by_time=file.by_time) != file.fingerprint
    # With the same content under another name, the project has only been moved.
    return asked is not None and all(other.fingerprint != file.fingerprint for other in asked.values())


def _entry(path: Path, watch: Watch, *, by_time: bool) -> DataFile:
    fingerprint = contents.of_file(path, by_time=by_time)
    return DataFile(kind="made" if path in watch.written else "given", fingerprint=fingerprint, by_time=by_time)
