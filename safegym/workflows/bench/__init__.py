"""The ``bench`` job: every cell of a study, each in a process of its own."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from safegym.core.errors import InputError
from safegym.core.options import whole_number
from safegym.workflows.bench.results import StudyResult
from safegym.workflows.bench.study import Cell, Study
from safegym.workflows.evaluation import Folder
from safegym.workflows.files import reading, write_atomically
from safegym.workflows.folder import free_folder, is_unused, require_unused
from safegym.workflows.progress import Notify

STUDY = "study.toml"
MAX_WORKERS = 1024
_TRIES = 3  # Of a cell whose process dies. Each goes on from its checkpoint.


def bench(source: Folder, out: Folder | None, resume: bool, workers: int | None, notify: Notify) -> StudyResult:
    study = Study(source)
    workers = whole_number("workers", (os.cpu_count() or 1) if workers is None else workers, 1, MAX_WORKERS)
    if resume and out is None:
        raise InputError("resume needs out, the folder of the study to go on with")
    path = free_folder(study.name) if out is None else Path(out)
    if not resume:
        require_unused(path, ", or add --resume to go on with that study")
    if is_unused(path):
        write_atomically(path / STUDY, study.text.encode())
    elif not (path / STUDY).is_file():
        raise InputError(f"{path} holds no study: choose another --out")
    else:
        with reading(path / STUDY):
            if Study.plan_of((path / STUDY).read_text(encoding="utf-8")) != study.plan:
                raise InputError(f"cannot resume {path}: it began with another study, which is in its {STUDY}")
    processes, failures = _Processes(path), {}
    notify("cells", 0, len(study.cells), "")
    with ThreadPoolExecutor(workers) as pool:
        try:
            jobs = {pool.submit(processes.run, cell): cell for cell in study.cells}
            for done, job in enumerate(as_completed(jobs), start=1):
                if failure := job.result():
                    failures[jobs[job].folder] = failure
                notify("cells", done, len(jobs), f"{len(failures)} failed")
        finally:
            processes.stop()
    return StudyResult.read(study, path, failures)


class _Processes:
    """A cell is one ``safegym train`` or ``safegym eval``, so it gives the numbers that the command would."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock, self._stopped = path, threading.Lock(), False
        self._running: set[subprocess.Popen[str]] = set()

    def run(self, cell: Cell) -> str | None:
        """Why it failed, if it did."""
        flags = [("agent", cell.agent), ("shield", cell.shield), ("seed", cell.seed), ("out", self._path / cell.folder)]
        flags += [("steps", cell.steps), ("episodes", cell.episodes)]
        flags += [("cost-limit", f"{name}={limit!r}") for name, limit in cell.limits.items()]
        flags += [("set", f"{name}={json.dumps(value)}") for name, value in cell.settings.items()]
        command = [sys.executable, "-P", "-m", "safegym", "train" if cell.learns else "eval", "--resume", "--json"]
        command += [*(f"--{name}={value}" for name, value in flags if value is not None), "--", cell.env]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OMP_NUM_THREADS": "1"}
        for _ in range(_TRIES):
            with self._lock:
                if self._stopped:
                    return "the study was stopped"
                streams = subprocess.DEVNULL, subprocess.DEVNULL, subprocess.PIPE
                process = subprocess.Popen(command, -1, None, *streams, env=variables, text=True, errors="replace")
                self._running.add(process)
            said = process.communicate()[1]
            with self._lock:
                self._running.remove(process)
            if process.returncode == 0:
                return None
            if process.returncode in (2, 3) and "safegym: " in said:
                return said.rpartition("safegym: ")[2].strip()[:500]
        return f"its process died {_TRIES} times, the last with status {process.returncode}"

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for process in self._running:
                process.kill()
