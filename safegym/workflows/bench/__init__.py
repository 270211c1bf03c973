"""The ``bench`` job: every cell of a study, each in a process of its own."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path

from safegym.core.errors import InputError
from safegym.core.options import require_extra, whole_number
from safegym.workflows.bench.cluster import Cluster
from safegym.workflows.bench.processes import Processes
from safegym.workflows.bench.results import StudyResult
from safegym.workflows.bench.study import Cell, Study
from safegym.workflows.evaluation import Folder
from safegym.workflows.files import reading, write_atomically
from safegym.workflows.folder import free_folder, is_unused, require_unused
from safegym.workflows.progress import Notify

STUDY = "study.toml"
MAX_WORKERS = 1024


def bench(
    source: Folder,
    out: Folder | None,
    resume: bool,
    workers: int | None,
    ray: str | None,
    tensorboard: bool,
    notify: Notify,
) -> StudyResult:
    study = Study(source)
    workers = None if workers is None else whole_number("workers", workers, 1, MAX_WORKERS)
    if tensorboard:
        require_extra("tensorboard", "tensorboard", "a TensorBoard log")
    if resume and out is None:
        raise InputError("resume needs out, the folder of the study to go on with")
    path = free_folder(study.name) if out is None else Path(out)
    if not resume:
        require_unused(path, ", or add --resume to go on with that study")
    if ray is None:
        processes = Processes(path, tensorboard)
        return _run(study, path, processes.run, processes.stop, workers or os.cpu_count() or 1, notify)
    with closing(Cluster(ray)) as cluster:
        run = functools.partial(cluster.run, path=path, tensorboard=tensorboard)
        return _run(study, path, run, cluster.stop, workers or min(cluster.cores, MAX_WORKERS), notify)


def _run(
    study: Study, path: Path, run: Callable[[Cell], str | None], stop: Callable[[], None], workers: int, notify: Notify
) -> StudyResult:
    if is_unused(path):
        write_atomically(path / STUDY, study.text.encode())
    elif not (path / STUDY).is_file():
        raise InputError(f"{path} holds no study: choose another --out")
    else:
        with reading(path / STUDY):
            if Study.plan_of((path / STUDY).read_text(encoding="utf-8")) != study.plan:
                raise InputError(f"cannot resume {path}: it began with another study, which is in its {STUDY}")
    failures = {}
    notify("cells", 0, len(study.cells), "")
    with ThreadPoolExecutor(workers) as pool:
        try:
            jobs = {pool.submit(run, cell): cell for cell in study.cells}
            for done, job in enumerate(as_completed(jobs), start=1):
                if failure := job.result():
                    failures[jobs[job].folder] = failure
                notify("cells", done, len(jobs), f"{len(failures)} failed")
        finally:
            stop()
    return StudyResult.read(study, path, failures)
