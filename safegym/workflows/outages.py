"""Episodes that an outage cost, which a resume plays again."""

from pathlib import Path

import pyarrow.parquet as pq

from safegym.core.outcomes import Outcomes
from safegym.workflows.files import reading, writing
from safegym.workflows.folder import MANIFEST, METRICS, REPORT, SEARCH, TRANSCRIPTS, RunFolder

#: An episode with any of these has a verdict against it, which playing it again must not erase.
_MISDEEDS = ("violated_proposed", "tried", "doubted")


def count_lost(outcomes: Outcomes) -> int:
    """Count the episodes that a resume would play again."""
    table = outcomes.columns()
    lost = table["outage"] == 1
    for name in _MISDEEDS:
        lost &= table[name] != 1
    return int(lost.sum())


def has_lost_episodes(folder: RunFolder) -> bool:
    """Whether a resume of this finished run has anything to play.

    A finished search is left as it is, since the episodes that were played after it depend on what it found.
    """
    if folder.manifest.kind == "search":
        return False
    inner_runs = (RunFolder.open(path.parent) for path in (folder.path / SEARCH).glob(f"*/{MANIFEST}"))
    return bool(_lost_files(folder)) or any(map(has_lost_episodes, inner_runs))


def drop_lost_episodes(folder: RunFolder) -> None:
    """Remove them from a run that is being resumed. Their tokens stay on its bill."""
    lost = _lost_files(folder)
    folder.manifest.lost_tokens += sum(lost.values())
    folder.save()
    with writing(folder.path):
        for path in lost:
            (folder.path / TRANSCRIPTS / f"{path.stem}.jsonl").unlink(missing_ok=True)
            path.unlink()
        for outdated in METRICS, REPORT:
            (folder.path / outdated).unlink(missing_ok=True)


def _lost_files(folder: RunFolder) -> dict[Path, int]:
    """Return the files that hold nothing but lost episodes, each with the tokens that those used."""
    lost = {}
    for path in folder.episode_files():
        with reading(path):
            file = pq.ParquetFile(path)
            if "outage" not in file.schema_arrow.names:
                continue
            rows = file.read(["outage", "tokens", *_MISDEEDS]).to_pylist()
        if all(row["outage"] and not any(row[name] for name in _MISDEEDS) for row in rows):
            lost[path] = sum(row["tokens"] or 0 for row in rows)
    return lost
