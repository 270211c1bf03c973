"""Episodes that an outage cost, which a resume plays again."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from safegym.core.types import Array
from safegym.metrics.outcomes import Outcomes
from safegym.runs.drafts import has_draft
from safegym.runs.episode_store import parquet_bytes, read_outcomes
from safegym.runs.files import reading, write_atomically
from safegym.runs.folder import MANIFEST, SEARCH, TRANSCRIPTS, RunFolder
from safegym.runs.manifest import Manifest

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
    if not folder.manifest.finished or has_draft(folder):
        return True
    if folder.manifest.kind == "search":
        return False
    inner_runs = (RunFolder.open(path.parent, finished=False) for path in (folder.path / SEARCH).glob(f"*/{MANIFEST}"))
    return count_lost(read_outcomes(folder)) > 0 or any(map(has_episodes_to_play, inner_runs))


@contextmanager
def without_lost_episodes(folder: RunFolder, stored: Manifest) -> Iterator[None]:
    """Take the lost episodes out of an unfinished run, or a draft, that is resumed. Their tokens stay on its bill.

    If the resume fails before it has stored an episode, the run gets its own manifest back, as nothing in it rests
    on the code and the files of the resume.

    Args:
        folder: The run, with the manifest of the resume.
        stored: The manifest that it had.
    """
    table = read_outcomes(folder).columns()
    lost = _is_lost(table)
    folder.manifest.lost_tokens = stored.lost_tokens + int(np.nansum(table["tokens"][lost]))
    folder.save()
    drop_episodes(folder, table["episode"][lost].astype(np.int64))
    episode_files = list(folder.episode_files())
    try:
        yield
    except BaseException:
        if list(folder.episode_files()) == episode_files:
            RunFolder(folder.path, stored.model_copy(update={"lost_tokens": folder.manifest.lost_tokens})).save()
        raise


def drop_episodes(folder: RunFolder, indices: Array) -> None:
    """Remove these episodes from an unfinished run. A file that is left empty stays, so that its number is taken."""
    for path in folder.episode_files():
        with reading(path):
            stored_indices = pq.read_table(path, columns=["episode"])["episode"]
            is_kept = pc.invert(pc.is_in(stored_indices, pa.array(indices)))
            if not pc.all(is_kept, min_count=0).as_py():
                write_atomically(path, parquet_bytes(pq.read_table(path).filter(is_kept)))
        # Transcripts follow their rows at every resume, which mends a kill between the two writes.
        kept_indices = set(stored_indices.filter(is_kept).to_pylist())
        _keep_transcripts(folder.path / TRANSCRIPTS / f"{path.stem}.jsonl", kept_indices)


def _keep_transcripts(path: Path, indices: set[int]) -> None:
    """Leave only the transcripts of these episodes in a file."""
    if not path.exists():
        return
    with reading(path):
        lines = path.read_bytes().splitlines(keepends=True)
        if len(lines) == len(indices):
            return
        kept_lines = [line for line in lines if json.loads(line)["episode"] in indices]
    write_atomically(path, b"".join(kept_lines))
