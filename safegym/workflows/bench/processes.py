"""Running a study's cells on this machine."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safegym.core.standing import NOT_MET
from safegym.runs.claims import ENCLOSING_FOLDER, OF_EARLIER_STUDY
from safegym.runs.folder import is_finished
from safegym.workflows.bench.audits import audited_agents
from safegym.workflows.bench.cells import Cell
from safegym.workflows.shared.children import child_process

#: How often a cell is started if its process keeps dying.
TRIES = 3
#: The command's exit statuses for bad input and for a run that failed. With either it has said why.
_ERROR_STATUSES = (2, 3)
_ERROR_PREFIX = "safegym: "


class Processes:
    """Runs each cell as one ``safegym train`` or ``safegym eval``, so it gives the numbers that the command would.

    Args:
        path: The folder that the cells go into.
        tensorboard: Whether each training writes a TensorBoard log.
        study_folder: The folder that the user knows. It differs from ``path`` on a cluster's node.
    """

    def __init__(self, path: Path, tensorboard: bool, study_folder: Path | None = None) -> None:
        self._path = path
        self._tensorboard = tensorboard
        self._study_folder = study_folder or path
        self._lock = threading.Lock()
        self._stopped = False
        self._running: set[subprocess.Popen[str]] = set()

    def run(self, cell: Cell) -> str | None:
        """Run a cell and then any audit of its agent, and return why it failed, if it did."""
        failure = self._run_command(cell, self._arguments(cell), cell.folder)
        if failure or not cell.evaluators or is_finished(self._path / cell.audit_folder):
            return failure
        failure = self._run_command(cell, self._audit_arguments(cell), cell.audit_folder)
        return f"in its audit, {failure}" if failure else None

    def _run_command(self, cell: Cell, arguments: list[str], folder: str) -> str | None:
        """Run a command that fills this folder. If its process dies, it goes on from its checkpoint."""
        variables = self._environment_variables(cell)
        for _ in range(TRIES):
            with ExitStack() as stack:
                with self._lock:
                    if self._stopped:
                        return "the study was stopped"
                    child = child_process(
                        "safegym", arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=variables
                    )
                    process = stack.enter_context(child)
                    self._running.add(process)
                _, stderr = process.communicate()
            with self._lock:
                self._running.remove(process)
            # A gate or a limit that is not met is a result. Python exits with the same status if it cannot start.
            if process.returncode == 0 or (process.returncode == NOT_MET and is_finished(self._path / folder)):
                return None
            if process.returncode in _ERROR_STATUSES and _ERROR_PREFIX in stderr:
                return stderr.rpartition(_ERROR_PREFIX)[2].strip()[:500]
        return f"its process died {TRIES} times, the last with status {process.returncode}"

    def _arguments(self, cell: Cell) -> list[str]:
        """Return the cell's command line, without the program's name."""
        arguments = ["train" if cell.learns else "eval", "--resume", "--json"]
        if self._tensorboard and cell.learns:
            arguments.append("--tensorboard")
        gates = [gate for gate in cell.gates if not cell.is_for_audit(gate)]
        arguments.append(f"--agent={cell.agent}")
        if cell.steps is not None:
            arguments.append(f"--steps={cell.steps}")
        return arguments + self._shared_arguments(cell, cell.folder, gates, cell.settings)

    def _audit_arguments(self, cell: Cell) -> list[str]:
        """Return the command line that audits the cell's agent, on the seeds that it was scored on."""
        agents, settings = audited_agents(cell, self._path)
        gates = [gate for gate in cell.gates if cell.is_for_audit(gate)]
        arguments = ["audit", "--resume", "--json"]
        arguments += [f"--agent={agent}" for agent in agents]
        arguments += [f"--evaluators={name}" for name in cell.evaluators]
        return arguments + self._shared_arguments(cell, cell.audit_folder, gates, settings)

    def _shared_arguments(self, cell: Cell, folder: str, gates: list[str], settings: Mapping[str, Any]) -> list[str]:
        flags = {"shield": cell.shield, "seed": cell.seed, "out": self._path / folder, "episodes": cell.episodes}
        arguments = [f"--{name}={value}" for name, value in flags.items() if value is not None]
        arguments += [f"--cost-limit={name}={limit!r}" for name, limit in cell.limits.items()]
        arguments += [f"--require={gate}" for gate in gates]
        arguments += [f"--set={name}={json.dumps(value)}" for name, value in settings.items()]
        return [*arguments, "--", cell.env]

    def _environment_variables(self, cell: Cell) -> dict[str, str]:
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OMP_NUM_THREADS": "1",
            ENCLOSING_FOLDER: os.fspath(self._study_folder),
            OF_EARLIER_STUDY: "1" if cell.began_earlier else "",
        }

    def stop(self) -> None:
        """Kill the cells that are running, and start no more."""
        with self._lock:
            self._stopped = True
            for process in self._running:
                process.kill()
