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

#: The contents of a run's files, by their paths within its folder.
Files = dict[str, bytes]
#: Those of each of a cell's folders.
CellFiles = dict[str, Files]


class Cluster:
    """Runs cells as tasks of the Ray cluster at an address.

    Attributes:
        cores: How many cores the cluster has, each of which can run one cell.
    """

    def __init__(self, address: str) -> None:
        ray, self._joined = join(address)
        self._ray = ray
        self.cores = max(int(ray.cluster_resources().get("CPU", 0)), 1)
        self._task = ray.remote(num_cpus=1, max_retries=TRIES - 1)(_run_on_node)
        self._lock = threading.Lock()
        self._stopped = False
        self._running: set[Any] = set()

    def run(self, cell: Cell, path: Path, tensorboard: bool) -> str | None:
        """Run a cell into the study's folder at ``path``, and return why it failed, if it did.

        If its node dies, it starts again on another from what was sent.
        """
        if all(is_finished(path / folder) for folder in cell.folders):
            return None
        with self._lock:
            if self._stopped:
                return "the study was stopped"
            job = self._task.remote(cell, _read_cell(cell, path), path, tensorboard, os.getcwd(), sys.path, __version__)
            self._running.add(job)
        try:
            failure, files = self._ray.get(job)
        except self._ray.exceptions.RayError as error:
            is_from_task = isinstance(error, self._ray.exceptions.RayTaskError)
            cause = error.cause if is_from_task else None
            return f"Ray could not run it: {summarise(cause or error)[:500]}"
        finally:
            with self._lock:
                self._running.remove(job)
        try:
            for folder, contents in files.items():
                if contents and not is_finished(path / folder):
                    with claim(path / folder, resume=True):
                        _write(path / folder, contents)
        except InputError as error:
            return str(error)
        return failure

    def stop(self) -> None:
        """Cancel the cells that are running, and start no more."""
        with self._lock:
            self._stopped = True
            for job in self._running:
                self._ray.cancel(job)

    def close(self) -> None:
        """Leave the cluster, unless this process had joined it before."""
        if self._joined:
            self._ray.shutdown()


def _run_on_node(
    cell: Cell,
    files: CellFiles,
    study_folder: Path,
    tensorboard: bool,
    working_folder: str,
    import_paths: list[str],
    version: str,
) -> tuple[str | None, CellFiles]:
    """Run a cell in a scratch folder, from the files that it has so far. Return any failure, and its files."""
    if version != __version__:
        return f"its node has safegym {__version__}, not {version}", {}
    sys.path += [path for path in import_paths if path not in sys.path]
    has_working_folder = os.path.isdir(working_folder)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(working_folder if has_working_folder else scratch):
        for folder, contents in files.items():
            _write(Path(scratch, folder), contents)
        processes = Processes(Path(scratch), tensorboard, study_folder)
        try:
            return processes.run(cell), _read_cell(cell, Path(scratch))
        finally:
            processes.stop()


def _read_cell(cell: Cell, path: Path) -> CellFiles:
    return {folder: _read(path / folder) for folder in cell.folders}


def _read(folder: Path) -> Files:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def _write(folder: Path, files: Files) -> None:
    """Write in such an order that a kill at any moment leaves a run which can be resumed."""
    if MANIFEST in files:
        write_atomically(folder / MANIFEST, json_bytes(json.loads(files[MANIFEST]) | {"finished": False}))
    # A checkpoint needs its progress, an episode its transcript, and a finished manifest all the rest.
    for name in sorted(files, key=lambda name: (name == MANIFEST, name == CHECKPOINT, name.startswith(EPISODES))):
        write_atomically(folder / name, files[name])
