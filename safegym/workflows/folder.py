"""A run folder: its ``run.json``, and the guarded ways to create, resume and read it."""

import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from safegym.core.bounds import SETTINGS as BOUNDS
from safegym.core.errors import InputError
from safegym.workflows.files import PARTIAL, digest, json_bytes, reading, write_atomically, writing
from safegym.workflows.manifest import FORMAT, Manifest, bring_up_to_date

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
_LOCK = ".lock"


def _settings(manifest: Manifest) -> dict[str, Any]:
    training = manifest.training
    return {
        "kind of run": manifest.kind,
        "environment": manifest.env.id,
        "agent": manifest.agent.name,
        "cost limit": manifest.cost_limit,
        "limits": manifest.other_limits,
        "keep": training and training.keep,
        "seed": manifest.seed,
        "shields": [shield.model_dump() for shield in manifest.env.shields],
        **{f"env.{name}": value for name, value in manifest.env.options.items() if name not in BOUNDS},
        **manifest.agent.options,
        "steps": training and training.steps,
        "held_out_episodes": training and training.held_out_episodes,
        "episodes": manifest.usual_episodes * manifest.trials if manifest.usual_episodes else manifest.episodes,
        "trials": manifest.trials,
        "role": manifest.audited_role,
        "evaluators": [evaluator.model_dump() for evaluator in manifest.evaluators],
    }


def is_unused(path: Path) -> bool:
    """Whether nothing is there, or only what a run leaves that is killed before its first write."""
    with writing(path):
        if not path.is_dir():
            return not os.path.lexists(path)
        return all(name in (_LOCK, f".{MANIFEST}{PARTIAL}") for name in os.listdir(path))


def free_folder(name: str) -> Path:
    """The first of ``runs/NAME``, ``runs/NAME-2``, ... that is unused."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(filter(is_unused, (Path("runs", name) for name in names)))


def require_unused(path: Path, advice: str = "") -> None:
    if not is_unused(path):
        raise InputError(f"{path} already exists: choose another --out{advice}")


class RunFolder:
    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest = path, manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, finished: bool = True) -> "RunFolder":
        """Read ``run.json``. With ``finished``, the run must be over and have all its files."""
        path = Path(path)
        if not (path / MANIFEST).is_file():
            why = f"it has no {MANIFEST}" if path.is_dir() else "there is no such folder"
            if inner := sorted(path.glob(f"*/{MANIFEST}")):
                why = f"name the runs inside it, such as {inner[0].parent}"
            raise InputError(f"{path} is not a run: {why}")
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
                manifest.training.candidates[manifest.training.chosen]  # type: ignore[index]
        if finished and not manifest.finished:
            fix = "run it again" if manifest.kind in ("score", "log", "select") else "repeat its command with --resume"
            raise InputError(f"the run {path} did not finish: {fix}")
        return cls(path, manifest)

    @classmethod
    @contextmanager
    def claim(cls, path: Path, manifest: Manifest) -> Iterator["RunFolder"]:
        """Hold the folder against other writers. If bad input ends a new run, nothing is left in the way."""
        existed, is_new = path.is_dir(), is_unused(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
        except (NotADirectoryError, FileExistsError, PermissionError, FileNotFoundError) as error:
            raise InputError(f"cannot create {path}: {error.strerror}; choose another --out") from None
        except OSError:
            with writing(path):
                raise
        lock = filelock.FileLock(path / _LOCK, blocking=False)
        with writing(path):
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(f"another process is writing to {path}: wait for it, or stop it") from None
        folder = cls(path, manifest)
        try:
            if is_new:
                folder.save()
            yield folder
        except InputError:
            if is_new and not (path / CHECKPOINT).exists() and not any(path.rglob("*.parquet")):
                lock.release()
                shutil.rmtree(path)
                if existed:
                    path.mkdir()
            raise
        finally:
            lock.release()
            if folder.manifest.finished:
                (path / _LOCK).unlink(missing_ok=True)

    def require_same(self, asked: Manifest, free: Collection[str] = ()) -> None:
        """For a resume. The agent's options in ``free`` may differ, and may be newer than the run."""
        if self.manifest.env.simulated_error_rate is not None and asked.env.simulated_error_rate is None:
            raise InputError(
                f"cannot resume {self.path}: it began under the simulated overseer. To go on under that, repeat its "
                "command with --resume and --set shield.approval.overseer=simulated"
            )
        old, new = _settings(self.manifest), _settings(asked)
        if (old.get("form"), new.get("form")) == ("prompt", "native") and old["agent"] == new["agent"]:
            raise InputError(
                f"cannot resume {self.path}: its model began in the prompt form. To go on in that, repeat its "
                "command with --resume and --set form=prompt"
            )
        for name in old | new:
            option = name.rpartition(".")[2] if name.startswith("role.") else name
            if old.get(name) != new.get(name) and option not in free:
                raise InputError(
                    f"cannot resume {self.path}: it began with {name} {old.get(name)!r:.200}, "
                    f"not {new.get(name)!r:.200}; repeat its command unchanged, with --resume"
                )

    def save(self) -> None:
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
        """The path of one of a finished run's files, once it has matched its checksum."""
        path = self.path / name
        with reading(path):
            if not path.is_file():
                raise FileNotFoundError
            if digest(path) != self.manifest.files.get(name):
                raise InputError(f"the run is damaged: {path} does not match its checksum in {MANIFEST}")
        return path

    def verify_all(self) -> None:
        for name in (POLICY, PROGRESS, METRICS, REPLAYS):  # A checkpoint may be deleted to save space.
            if name in self.manifest.files:
                self.verified(name)

    def episode_files(self) -> Iterator[Path]:
        """In order. A run that was cut short has the ones that it got to write."""
        present = sorted(f"{EPISODES}/{path.name}" for path in (self.path / EPISODES).glob("*.parquet"))
        if not self.manifest.finished:
            return (self.path / name for name in present)
        listed = [name for name in self.manifest.files if Path(name).parent == Path(EPISODES)]
        return (self.verified(name) for name in sorted({*listed, *present}))

    def transcript_file(self, episode_file: Path) -> Path | None:
        """The one that goes with ``episode_file``, line for row, if the run has transcripts."""
        name = f"{TRANSCRIPTS}/{episode_file.stem}.jsonl"
        if self.manifest.finished:
            return self.verified(name) if name in self.manifest.files else None
        return self.path / name if (self.path / name).exists() else None
