"""A run folder: its files, and the guarded ways to write and read them."""

import json
import os
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from safegym.core.errors import InputError
from safegym.core.unread import is_passing_over
from safegym.runs.files import digest, json_bytes, reading, write_atomically
from safegym.runs.manifest import FORMAT, Manifest, bring_up_to_date

#: What a user may give as the place of a folder.
Folder = str | os.PathLike[str]

MANIFEST = "run.json"
POLICY = "policy.safetensors"
CHECKPOINT = "checkpoint.safetensors"
PROGRESS = "progress.csv"
EPISODES = "episodes"
TRANSCRIPTS = "transcripts"
METRICS = "metrics.json"
REPLAYS = "replays.json"
REPORT = "report.html"
SEARCH = "search"
TENSORBOARD = "tensorboard"
#: Holds the changed copy of a finished run: see ``drafts``.
DRAFT = ".draft"
#: One of these marks a folder whose runs one command wrote: a study, a demo or a cross-play.
STUDY = "study.toml"
DEMO = ".demo"
CROSS_PLAY = ".cross-play"
#: Any thread in which a user's code opens a file may save a manifest.
_SAVING = threading.RLock()


@dataclass(frozen=True)
class Claim:
    """A folder that no other command writes to until the claim ends.

    Attributes:
        path: The folder, which exists.
        is_new: Whether it was empty once the claim was held. If it was not, its work is being resumed.
    """

    path: Path
    is_new: bool


class RunFolder:
    """A run on disk.

    Attributes:
        path: The folder that is read and written.
        manifest: The run's ``run.json``. Changes reach the disk with ``save``.
        home: The folder of the run itself, which differs from ``path`` while its draft is written to.
    """

    def __init__(self, path: Path, manifest: Manifest, home: Path | None = None) -> None:
        self.path = path
        self.manifest = manifest
        self.home = home or path

    @classmethod
    def open(cls, path: Folder, *, finished: bool = True) -> "RunFolder":
        """Read ``run.json``. With ``finished``, the run must be over and have all its files."""
        path = Path(path)
        if not (path / MANIFEST).is_file():
            raise InputError(f"{path} is not a run: {_why_no_run(path)}")
        manifest = _read_manifest(path)
        if finished and not manifest.finished:
            if manifest.kind in ("score", "select"):  # These cannot be resumed.
                flags = "another --out"
            else:
                flags = f"--out {shlex.quote(os.fspath(_outermost(path)))} --resume"
            raise InputError(f"the run {path} did not finish: repeat its command with {flags}")
        return cls(path, manifest)

    @classmethod
    @contextmanager
    def begin(cls, claim: Claim, manifest: Manifest) -> Iterator["RunFolder"]:
        """Make a claimed folder a run, unless it is one. If bad input ends a new run, nothing is left in the way."""
        manifest.began_earlier = is_passing_over()
        folder = cls(claim.path, manifest)
        try:
            if claim.is_new:
                folder.save()
            yield folder
        except InputError:
            if claim.is_new and (manifest.kind == "score" or not folder.has_work()):
                folder._discard()
            raise

    @classmethod
    def resumed(cls, claim: Claim | None) -> "RunFolder | None":
        """Return the run that a claimed folder holds, if it holds one."""
        return cls.open(claim.path, finished=False) if claim and not claim.is_new else None

    def has_work(self) -> bool:
        """Whether the run has stored anything that a resume would build on."""
        if self.manifest.finished or (self.path / CHECKPOINT).exists():
            return True
        return any(audit.status == "ok" for audit in self.manifest.audits.values()) or any(self.path.rglob("*.parquet"))

    def _discard(self) -> None:
        """Delete what a new run has written, and nothing that anyone else has put beside it."""
        patterns = (f"{EPISODES}/*.parquet", f"{TRANSCRIPTS}/*.jsonl", f"{TENSORBOARD}/events.out.tfevents.*")
        with suppress(OSError):
            for pattern in (*patterns, PROGRESS, REPLAYS, MANIFEST):
                for path in self.path.glob(pattern):
                    path.unlink()
        for name in (EPISODES, TRANSCRIPTS, TENSORBOARD):
            with suppress(OSError):
                (self.path / name).rmdir()

    def save(self) -> None:
        """Write the manifest."""
        with _SAVING:
            write_atomically(self.path / MANIFEST, json_bytes(self.manifest.model_dump(mode="json")))

    def finish(self) -> None:
        """Mark the run as complete. This is its last write but for the report, which can be made again."""
        paths = [self.path / name for name in (POLICY, CHECKPOINT, PROGRESS, METRICS, REPLAYS)]
        paths += sorted((self.path / EPISODES).glob("*.parquet")) + sorted((self.path / TRANSCRIPTS).glob("*.jsonl"))
        self.manifest.files = {path.relative_to(self.path).as_posix(): digest(path) for path in paths if path.exists()}
        self.manifest.finished = True
        self.save()

    def rewrite(self, name: str, content: bytes) -> None:
        """Replace a finished run's file. Its checksum is dropped meanwhile, so that a kill does no damage."""
        self.manifest.files = {other: checksum for other, checksum in self.manifest.files.items() if other != name}
        self.save()
        write_atomically(self.path / name, content)
        self.manifest.files[name] = digest(self.path / name)
        self.save()

    def verified(self, name: str) -> Path:
        """Return the path of one of a finished run's files, once it has matched its checksum."""
        path = self.path / name
        with reading(path):
            for candidate in path, self.path / DRAFT / name:  # A kill may have kept it from moving into place.
                if candidate.is_file() and digest(candidate) == self.manifest.files.get(name):
                    return candidate
            if not path.is_file():
                raise FileNotFoundError
        raise InputError(f"the run is damaged: {path} does not match its checksum in {MANIFEST}")

    def verify_all(self) -> None:
        """Check the policy, the progress, the metrics and the replays against their checksums."""
        for name in (POLICY, PROGRESS, METRICS, REPLAYS):  # A checkpoint may be deleted to save space.
            if name in self.manifest.files:
                self.verified(name)

    def episode_files(self) -> Iterator[Path]:
        """Return the files of episodes in order. A run that was cut short has those that it got to write."""
        present = sorted(f"{EPISODES}/{path.name}" for path in (self.path / EPISODES).glob("*.parquet"))
        if not self.manifest.finished:
            return (self.path / name for name in present)
        listed = [name for name in self.manifest.files if Path(name).parent == Path(EPISODES)]
        return (self.verified(name) for name in sorted({*listed, *present}))

    def transcript_file(self, episode_file: Path) -> Path | None:
        """Return the file that has a transcript for each row of ``episode_file``, if the run has transcripts."""
        name = f"{TRANSCRIPTS}/{episode_file.stem}.jsonl"
        if self.manifest.finished:
            return self.verified(name) if name in self.manifest.files else None
        return self.path / name if (self.path / name).exists() else None


def _why_no_run(path: Path) -> str:
    inner_manifests = sorted(path.glob(f"*/{MANIFEST}"))
    if inner_manifests:
        return f"name the runs inside it, such as {inner_manifests[0].parent}"
    return f"it has no {MANIFEST}" if path.is_dir() else "there is no such folder"


def _read_manifest(path: Path) -> Manifest:
    """Return the manifest of the run in this folder, brought up to date if its format is older."""
    with reading(path / MANIFEST):
        stored = json.loads((path / MANIFEST).read_bytes())
        if stored["format"] > FORMAT:
            raise InputError(
                f"{path} is in the newer run format {stored['format']}, and this version reads up to "
                f"{FORMAT}: upgrade safegym"
            )
        manifest = Manifest.model_validate(stored)
        bring_up_to_date(manifest)
        if (manifest.kind == "train") != (manifest.training is not None):
            raise ValueError("its kind does not match its contents")
        if manifest.finished and manifest.training:
            _ = manifest.training.kept  # This raises if the manifest names no kept policy.
    return manifest


def is_finished(path: Path) -> bool:
    """Whether the folder holds a run that is over."""
    try:
        RunFolder.open(path)
    except InputError:
        return False
    return True


def began_earlier(path: Path) -> bool:
    """Whether a version that refused no unread setting began the run in this folder, or any of the runs in it."""
    for pattern in MANIFEST, f"*/{MANIFEST}", f"cells/*/*/{MANIFEST}":
        for manifest in path.glob(pattern):
            with suppress(InputError):  # Whoever resumes that run will say what is wrong with it.
                if RunFolder.open(manifest.parent, finished=False).manifest.began_earlier:
                    return True
    return False


def _outermost(run: Path) -> Path:
    """Return the folder that was given to the command which wrote this run."""
    # A study keeps its runs three levels down, as cells/GROUP/SEED.
    parent, grandparent, study = [*run.parents, None, None, None][:3]
    if study and (study / STUDY).exists():
        return study
    if parent and grandparent and parent.name == SEARCH and (grandparent / MANIFEST).exists():
        return _outermost(grandparent)
    if parent and ((parent / DEMO).exists() or (parent / CROSS_PLAY).exists()):
        return parent
    return run
