"""The one way in which a command takes the folder that it writes to."""

import itertools
import os
import shlex
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from safegym.core.errors import InputError, Interrupted, Resumable, was_interrupt
from safegym.core.unread import passing_over_unread
from safegym.runs.files import PARTIAL, writing
from safegym.runs.fingerprints.leftovers import require_as_left
from safegym.runs.fingerprints.watching import current_watch, watching
from safegym.runs.folder import MANIFEST, Claim, began_earlier

LOCK = ".lock"
#: In the process of a study's cell, this variable holds the study's folder, which is the one to resume.
ENCLOSING_FOLDER = "SAFEGYM_ENCLOSING_FOLDER"
#: This one is set there if an earlier version began the study, of which a cell that is yet to begin has no record.
OF_EARLIER_STUDY = "SAFEGYM_OF_EARLIER_STUDY"
_TRIES = 5


@dataclass(frozen=True)
class DefaultFolder:
    """Stands for the first of ``runs/NAME``, ``runs/NAME-2``, ... that is free when it is claimed."""

    name: str

    def candidates(self) -> Iterator[Path]:
        yield Path("runs", self.name)
        for number in itertools.count(2):
            yield Path("runs", f"{self.name}-{number}")


Destination = str | os.PathLike[str] | DefaultFolder


class _Taken(InputError):
    """The folder is in use, or holds something."""


@contextmanager
def claim(out: Destination, *, resume: bool | None = None, marks: Collection[str] = (MANIFEST,)) -> Iterator[Claim]:
    """Hold a folder against other writers, or refuse it. A kill ends the claim too.

    A folder that the claim made is taken away again if it is left empty. Nothing else is ever deleted here. While
    the claim resumes what an earlier version began, settings that have no effect are passed over: see ``unread``.

    Args:
        out: The folder, which is made if need be.
        resume: Whether to go on with what it holds, or ``None`` for a command that cannot.
        marks: The names of which one is present in a folder that this command has written.
    """
    with ExitStack() as stack:
        if not isinstance(out, DefaultFolder):
            held = stack.enter_context(_take(Path(out), resume, marks))
        elif resume:
            raise InputError(f"--resume needs --out, the folder to go on with, such as {next(out.candidates())}")
        else:
            held = _take_first_free(out, stack)
        if resume and (os.environ.get(OF_EARLIER_STUDY) or began_earlier(held.path)):
            stack.enter_context(passing_over_unread())
        is_outermost = current_watch() is None and ENCLOSING_FOLDER not in os.environ
        if is_outermost and not held.is_new:  # Once its first run has gone on, the others find their files changed.
            require_as_left(held.path)
        stack.enter_context(watching(held.path, marks))
        try:
            yield held
        except BaseException as error:
            if resume is not None and _has_any(held.path, marks):
                _advise_resuming(error, held.path)
            raise


@contextmanager
def claim_if_named(
    out: Destination | None, *, resume: bool | None = None, marks: Collection[str] = (MANIFEST,)
) -> Iterator[Claim | None]:
    """As ``claim``, for a command that may also store nothing."""
    if out is not None:
        with claim(out, resume=resume, marks=marks) as held:
            yield held
    elif resume:
        raise InputError("--resume needs --out, the folder to go on with")
    else:
        yield None


def how_to_resume(path: Path) -> str:
    """Return advice that works as written, also where the command chose its folder by itself."""
    folder = os.environ.get(ENCLOSING_FOLDER) or os.fspath(path)
    return f"repeat the command with --out {shlex.quote(folder)} --resume"


def is_unused(path: Path) -> bool:
    """Whether nothing is there, or only what a command leaves that is killed before its first write."""
    with writing(path):
        try:
            names = os.listdir(path)
        except (FileNotFoundError, NotADirectoryError):
            return not os.path.lexists(path) or path.is_dir()  # Another writer may have made it just now.
    return all(name == LOCK or (name.startswith(".") and name.endswith(PARTIAL)) for name in names)


def _advise_resuming(error: BaseException, path: Path) -> None:
    if isinstance(error, Resumable):
        error.advice = how_to_resume(path)
    elif isinstance(error, KeyboardInterrupt) or was_interrupt(error):
        raise Interrupted(f"interrupted: to go on, {how_to_resume(path)}") from error


def _take_first_free(default: DefaultFolder, stack: ExitStack) -> Claim:
    candidates = filter(is_unused, default.candidates())
    while True:
        with suppress(_Taken):
            return stack.enter_context(_take(next(candidates), None, ()))


@contextmanager
def _take(path: Path, resume: bool | None, marks: Collection[str]) -> Iterator[Claim]:
    if not os.path.lexists(path / LOCK):  # A folder that is none of ours is refused without being touched.
        _require_available(path, resume, marks)
    with _locked(path):
        _require_available(path, resume, marks)
        yield Claim(path, is_unused(path))


def _require_available(path: Path, resume: bool | None, marks: Collection[str]) -> None:
    if is_unused(path):
        return
    can_resume = resume is not None and _has_any(path, marks)
    if resume and not can_resume:
        raise _Taken(f"{path} is not a run of this command, as it has no {min(marks)}: choose another --out")
    if not resume:
        advice = ", or add --resume if this same command began it" if can_resume else ""
        raise _Taken(f"{path} already exists: choose another --out{advice}")


def _has_any(path: Path, names: Collection[str]) -> bool:
    return any(os.path.exists(path / name) for name in names)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    missing_folders = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
    lock = _acquire(path)
    try:
        yield
    finally:
        # The file goes while it is still locked. Whoever has opened it meanwhile sees that it is gone, and gives up.
        with suppress(OSError):
            (path / LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for folder in missing_folders:
                folder.rmdir()


def _acquire(path: Path) -> filelock.BaseFileLock:
    for _ in range(_TRIES):
        lock = filelock.FileLock(path / LOCK, blocking=False)
        with writing(path):
            try:
                path.mkdir(parents=True, exist_ok=True)
                lock.acquire()
                return lock
            except filelock.Timeout:
                raise _Taken(f"another process is writing to {path}: wait for it, or choose another --out") from None
            except (FileNotFoundError, FileExistsError) as error:  # Another claim may just have taken its folder away.
                reason = error.strerror
            except (NotADirectoryError, PermissionError) as error:
                reason = error.strerror
                break
    raise InputError(f"cannot create {path}: {reason}; choose another --out")
