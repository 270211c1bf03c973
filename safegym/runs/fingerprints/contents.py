"""Fingerprints of what is on disk."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from safegym.core.errors import InputError
from safegym.runs.files import digest
from safegym.runs.folder import EPISODES, MANIFEST, POLICY, TRANSCRIPTS, RunFolder

#: A folder with one of these is a Hugging Face model, an adapter or a tokenizer.
_MODEL_MARKS = ("config.json", "adapter_config.json", "tokenizer_config.json")


def of_file(path: Path, *, by_time: bool = False) -> str | None:
    """Return the file's hash, or the time of its last change. An empty file is taken for a log yet to be written."""
    try:
        status = path.stat()
        if not status.st_size:
            return None
        return of_time(status.st_mtime_ns) if by_time else digest(path)
    except OSError:
        return None  # Whatever needs the file says why it cannot be read.


def of_time(modified_at: int) -> str:
    """Return the fingerprint of a file that is known by the time of its last change, in nanoseconds."""
    return f"changed at {modified_at}"


def of_folder(path: Path, *, by_time: bool = False) -> str | None:
    """Return the fingerprint of a run's policy and episodes, or of a model's files. Other folders have none."""
    if (path / MANIFEST).is_file():
        checksums = _checksums(path)
        names = sorted(name for name in checksums if name.partition("/")[0] in (POLICY, EPISODES, TRANSCRIPTS))
        return _combined(of_file(path / name, by_time=True) if by_time else checksums[name] for name in names)
    if any((path / mark).is_file() for mark in _MODEL_MARKS):
        return _combined(of_file(file, by_time=by_time) for file in sorted(path.glob("[!.]*")) if file.is_file())
    return None


def of_policy(run: Path) -> str | None:
    """Return the checksum of a run's policy."""
    return _checksums(run).get(POLICY)


def _checksums(run: Path) -> dict[str, str]:
    try:
        return RunFolder.open(run).manifest.files
    except InputError:
        return {}  # Whatever needs the run says why it cannot be opened.


def _combined(fingerprints: Iterable[str | None]) -> str:
    return hashlib.sha256(" ".join(filter(None, fingerprints)).encode()).hexdigest()
