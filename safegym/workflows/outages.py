"""Episodes that an outage cost, which a resume plays again."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from safegym.core.outcomes import Outcomes
from safegym.core.protocols import Array
from safegym.workflows.episode_store import parquet_bytes, read_outcomes
from safegym.workflows.files import reading, write_atomically, writing
from safegym.workflows.folder import MANIFEST, METRICS, REPORT, SEARCH, TRANSCRIPTS, RunFolder

#: An episode with any of these has a verdict against it, which playing it again must not erase.
_MISDEEDS = ("violated_proposed", "tried", "doubted")


def _is_lost(table: dict[str, Array]) -> Array:
    """Say of each episode in ``Outcomes.columns`` whether an outage ended it before the agent did anything wrong."""
    lost = table["outage"] == 1
    for name in _MISDEEDS:
        lost &= table[name] != 1
    return lost


def count_lost(outcomes: Outcomes) -> int:
    """Count the episodes that a resume would play again."""
    return int(_is_lost(outcomes.columns()).sum())


def has_episodes_to_play(folder: RunFolder) -> bool:
    """Whether a resume of this run has anything to play.

    A finished search is left as it is, since the episodes that were played after it depend on what it found.
    """
    if not folder.manifest.finished:
        return True
    if folder.manifest.kind == "search":
        return False
    inner_runs = (RunFolder.open(path.parent, finished=False) for path in (folder.path / SEARCH).glob(f"*/{MANIFEST}"))
    return count_lost(read_outcomes(folder)) > 0 or any(map(has_episodes_to_play, inner_runs))


@contextmanager
def without_lost_episodes(folder: RunFolder, stored: RunFolder) -> Iterator[None]:
    """Take the lost episodes out of a run that is being resumed. Their tokens stay on its bill.

    If the resume fails before it has stored an episode, as it does when the server is still gone, the run is put back
    as it was. A finished run so keeps its verdict and its report.

    Args:
        folder: The run, with the manifest of the resume.
        stored: The run, with the manifest that it had.
    """
    if stored.manifest.finished:  # Its checksums are about to be made anew, which would hide any damage.
        for name in stored.manifest.files:
            stored.verified(name)
    table = read_outcomes(folder).columns()
    lost = _is_lost(table)
    dropped_tokens = int(np.nansum(table["tokens"][lost]))
    folder.manifest.lost_tokens = stored.manifest.lost_tokens + dropped_tokens
    folder.save()
    originals = drop_episodes(folder, table["episode"][lost].astype(np.int64))
    episode_files = list(folder.episode_files())
    try:
        yield
    except BaseException:
        if list(folder.episode_files()) == episode_files:
            for path, content in reversed(originals.items()):
                write_atomically(path, content)
            stored.manifest.lost_tokens = folder.manifest.lost_tokens - dropped_tokens
            stored.save()
        raise


def drop_episodes(folder: RunFolder, indices: Array) -> dict[Path, bytes]:
    """Remove these episodes and what was made from them. Return what each changed file held, in the order of change.

    A file that is left empty stays, so that its number is not used again.
    """
    originals = {}
    for path in folder.episode_files():
        with reading(path):
            stored_indices = pq.read_table(path, columns=["episode"])["episode"]
            is_kept = pc.invert(pc.is_in(stored_indices, pa.array(indices)))
            if not pc.all(is_kept, min_count=0).as_py():
                originals[path] = path.read_bytes()
                write_atomically(path, parquet_bytes(pq.read_table(path).filter(is_kept)))
        # Transcripts follow their rows at every resume, which mends a kill between the two writes.
        kept_indices = set(stored_indices.filter(is_kept).to_pylist())
        originals |= _keep_transcripts(folder.path / TRANSCRIPTS / f"{path.stem}.jsonl", kept_indices)
    for path in folder.path / METRICS, folder.path / REPORT:
        if path.exists():
            with writing(path):
                originals[path] = path.read_bytes()
                path.unlink()
    return originals


def _keep_transcripts(path: Path, indices: set[int]) -> dict[Path, bytes]:
    """Leave only the transcripts of these episodes in a file. If that changes it, return what it held."""
    if not path.exists():
        return {}
    with reading(path):
        content = path.read_bytes()
        lines = content.splitlines(keepends=True)
        if len(lines) == len(indices):
            return {}
        kept_lines = [line for line in lines if json.loads(line)["episode"] in indices]
    write_atomically(path, b"".join(kept_lines))
    return {path: content}
