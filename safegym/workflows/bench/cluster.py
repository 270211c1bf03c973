"""Running a study's cells on a Ray cluster, whose nodes need share no disk: a cell's folder goes there and back."""

import contextlib
import json
import os
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError, summarise
from safegym.core.version import __version__
from safegym.rollout.cluster import join
from safegym.runs.claims import claim
from safegym.runs.files import json_bytes, write_atomically
from safegym.runs.folder import CHECKPOINT, EPISODES, MANIFEST, is_finished
from safegym.workflows.bench.cells import Cell
from safegym.workflows.bench.processes import TRIES, Processes

Files = dict[str, bytes]


class Cluster:
    def __init__(self, address: str) -> None:
        ray, self._joined = join(address)
        self._ray = ray
        self.cores = max(int(ray.cluster_resources().get("CPU", 0)), 1)
        self._task = ray.remote(num_cpus=1, max_retries=TRIES - 1)(_run)
        self._lock, self._stopped, self._running = threading.Lock(), False, set[Any]()

    def run(self, cell: Cell, path: Path, tensorboard: bool) -> str | None:
        """Why it failed, if it did. If its node dies, it starts again on another from what was sent."""
        folder = path / cell.folder
        if is_finished(folder):
            return None
        with self._lock:
            if self._stopped:
                return "the study was stopped"
            job = self._task.remote(cell, _read(folder), path, tensorboard, os.getcwd(), sys.path, __version__)
            self._running.add(job)
        try:
            failure, files = self._ray.get(job)
        except self._ray.exceptions.RayError as error:
            return f"Ray could not run it: {summarise(getattr(error, 'cause', None) or error)[:500]}"
        finally:
            with self._lock:
                self._running.remove(job)
        try:
            with claim(folder, resume=True):
                _write(folder, files)
        except InputError as error:
            return str(error)
        return failure

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for job in self._running:
                self._ray.cancel(job)

    def close(self) -> None:
        if self._joined:
            self._ray.shutdown()


def _run(
    cell: Cell, files: Files, study_folder: Path, tensorboard: bool, here: str, paths: list[str], version: str
) -> tuple[str | None, Files]:
    if version != __version__:
        return f"its node has safegym {__version__}, not {version}", {}
    sys.path += [path for path in paths if path not in sys.path]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(here if os.path.isdir(here) else scratch):
        _write(folder := Path(scratch, cell.folder), files)
        processes = Processes(Path(scratch), tensorboard, study_folder)
        try:
            return processes.run(cell), _read(folder)
        finally:
            processes.stop()


def _read(folder: Path) -> Files:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def _write(folder: Path, files: Files) -> None:
    """Write in such an order that a kill at any moment leaves a run which can be resumed."""
    if MANIFEST in files:
        write_atomically(folder / MANIFEST, json_bytes(json.loads(files[MANIFEST]) | {"finished": False}))
    # A checkpoint needs its progress, an episode its transcript, and a finished manifest all the rest.
    for name in sorted(files, key=lambda name: (name == MANIFEST, name == CHECKPOINT, name.startswith(EPISODES))):
        write_atomically(folder / name, files[name])
