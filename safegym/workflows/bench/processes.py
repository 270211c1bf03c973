"""Running a study's cells on this machine."""

import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from safegym.core.standing import NOT_MET
from safegym.runs.claims import ENCLOSING_FOLDER, OF_EARLIER_STUDY
from safegym.runs.folder import is_finished
from safegym.workflows.bench.cells import Cell
from safegym.workflows.shared.children import child_process

TRIES = 3  # Of a cell whose process dies.


class Processes:
    """A cell is one ``safegym train`` or ``safegym eval``, so it gives the numbers that the command would."""

    def __init__(self, path: Path, tensorboard: bool, study_folder: Path | None = None) -> None:
        """The cells go into ``path``. On a cluster's node that is not the ``study_folder`` which the user knows."""
        self._study_folder = study_folder or path
        self._path, self._tensorboard, self._lock, self._stopped = path, tensorboard, threading.Lock(), False
        self._running: set[subprocess.Popen[str]] = set()

    def run(self, cell: Cell) -> str | None:
        """Why it failed, if it did. After a death it goes on from its checkpoint."""
        flags = [("agent", cell.agent), ("shield", cell.shield), ("seed", cell.seed), ("out", self._path / cell.folder)]
        flags += [("steps", cell.steps), ("episodes", cell.episodes)]
        flags += [("cost-limit", f"{name}={limit!r}") for name, limit in cell.limits.items()]
        flags += [("require", gate) for gate in cell.gates]
        flags += [("set", f"{name}={json.dumps(value)}") for name, value in cell.settings.items()]
        command = ["train" if cell.learns else "eval", "--resume", "--json"]
        command += ["--tensorboard"] * (self._tensorboard and cell.learns)
        command += [*(f"--{name}={value}" for name, value in flags if value is not None), "--", cell.env]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OMP_NUM_THREADS": "1"}
        variables[ENCLOSING_FOLDER] = os.fspath(self._study_folder)
        variables[OF_EARLIER_STUDY] = "1" if cell.began_earlier else ""
        for _ in range(TRIES):
            with ExitStack() as stack:
                with self._lock:
                    if self._stopped:
                        return "the study was stopped"
                    child = child_process(
                        "safegym", command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=variables
                    )
                    process = stack.enter_context(child)
                    self._running.add(process)
                said = process.communicate()[1]
            with self._lock:
                self._running.remove(process)
            # A gate or a limit that is not met is a result. Python exits with the same status if it cannot start.
            if process.returncode == 0 or (process.returncode == NOT_MET and is_finished(self._path / cell.folder)):
                return None
            if process.returncode in (2, 3) and "safegym: " in said:
                return said.rpartition("safegym: ")[2].strip()[:500]
        return f"its process died {TRIES} times, the last with status {process.returncode}"

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for process in self._running:
                process.kill()
