"""Changing the episodes of a finished run, which stays finished and whole at every moment.

The work is done in a draft: a copy of the run inside its folder, which is resumed like any unfinished run. Once the
draft is finished, one write of ``run.json`` makes it the run. Its files then move into place, and until they have,
``RunFolder.verified`` finds them in the draft.
"""

import shutil
from pathlib import Path

from safegym.runs.files import reading, write_atomically, writing
from safegym.runs.folder import DRAFT, EPISODES, MANIFEST, REPORT, TRANSCRIPTS, RunFolder


def has_draft(run: RunFolder) -> bool:
    """Whether a change to the run has been begun and not yet adopted."""
    return (run.path / DRAFT / MANIFEST).is_file()


def draft_of(run: RunFolder) -> RunFolder:
    """Return the unfinished draft of a finished and claimed run, which is begun if there is none."""
    path = run.path / DRAFT
    if has_draft(run):
        return RunFolder.open(path, finished=False)
    _delete(path)  # A kill may have cut a copy short.
    for name in run.manifest.files:
        source = run.verified(name)  # The draft's checksums are made anew, which would hide any damage.
        if Path(name).parent in (Path(EPISODES), Path(TRANSCRIPTS)):
            with reading(source):
                write_atomically(path / name, source.read_bytes())
    draft = RunFolder(path, run.manifest.model_copy(update={"finished": False, "files": {}}))
    draft.save()
    return draft


def adopt_finished_draft(run: RunFolder) -> RunFolder:
    """Put the draft of a claimed run in its place, if it has a finished one. Return the run as it then is."""
    if not has_draft(run):
        return run
    draft = RunFolder.open(run.path / DRAFT, finished=False)
    if not draft.manifest.finished:
        return run
    adopted = RunFolder(run.path, draft.manifest)
    sources = {name: adopted.verified(name) for name in draft.manifest.files}
    adopted.save()
    with writing(run.path):
        (run.path / REPORT).unlink(missing_ok=True)
        for source in sorted(draft.path.rglob("*")):
            name = source.relative_to(draft.path).as_posix()
            if sources.get(name) == source:
                (run.path / name).parent.mkdir(exist_ok=True)
                source.replace(run.path / name)
    _delete(draft.path)
    return adopted


def _delete(draft: Path) -> None:
    """Delete a draft. Its manifest goes first, so that what a kill leaves is never taken for one."""
    with writing(draft):
        if draft.exists():
            (draft / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(draft)
