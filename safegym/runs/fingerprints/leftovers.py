"""How a run left the files that its code both reads and writes, and whether they are still so."""

import os
from pathlib import Path

import pydantic

from safegym.core.errors import InputError
from safegym.runs.files import reading
from safegym.runs.fingerprints import contents
from safegym.runs.folder import MANIFEST, RunFolder

LEFTOVERS = ".leftovers.json"
#: A killed run may have written a file for so long after its last sign of life.
_GRACE_NANOSECONDS = 300_000_000


class Leftover(pydantic.BaseModel):
    """A file as the run last knew it. While the code keeps changing it, it is known only by when that happened."""

    path: str  #: The absolute one, for a resume from another folder.
    is_changing: bool
    fingerprint: str | None
    by_time: bool
    modified_at: int
    is_new: bool  #: Whether the run began without it, so that deleting it brings nothing new into the run.

    def place(self, name: str) -> Path:
        return Path(os.path.abspath(name) if os.path.isfile(name) else self.path)

    def is_as_left(self, name: str, alive_at: int) -> bool:
        path = self.place(name)
        if not path.is_file():
            return self.is_new
        if self.is_changing:
            return self.modified_at <= path.stat().st_mtime_ns <= alive_at + _GRACE_NANOSECONDS
        return contents.of_file(path, by_time=self.by_time) == self.fingerprint


class Leftovers(pydantic.BaseModel):
    """The record of the files that a run's code both writes and reads, by their paths."""

    alive_at: int = 0  #: When this was stored, in nanoseconds.
    files: dict[str, Leftover] = {}

    @classmethod
    def of(cls, folder: Path) -> "Leftovers":
        path = folder / LEFTOVERS
        if not path.is_file():
            return cls()
        with reading(path):
            return cls.model_validate_json(path.read_bytes())


def require_as_left(folder: Path) -> None:
    """Refuse to resume the runs in a folder if such a file has changed since they stopped.

    This must come before the user's code runs, which would write over the evidence. The runs of one command share
    their files, so it is enough that one of them left a file as it is.
    """
    needed: set[str] = set()
    as_left: set[str] = set()
    for run in (path.parent for path in folder.rglob(LEFTOVERS)):
        leftovers = Leftovers.of(run)
        if (run / MANIFEST).is_file() and RunFolder.open(run, finished=False).has_work():
            needed |= leftovers.files.keys()
        for name, file in leftovers.files.items():
            if name not in as_left and file.is_as_left(name, leftovers.alive_at):
                as_left.add(name)
    if changed := needed - as_left:
        raise InputError(
            f"cannot resume {folder}: the file {min(changed)} has changed since it stopped; "
            "put that back, or choose another --out"
        )
