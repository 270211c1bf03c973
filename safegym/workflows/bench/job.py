"""The ``bench`` job: every cell of a study, each in a process of its own."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from pathlib import Path

from safegym.core.errors import InputError
from safegym.core.options import require_extra, whole_number
from safegym.core.settings import TEAM_OWNERS, Settings
from safegym.rollout.shield_specs import parse_shields
from safegym.rollout.spec import EnvSpec
from safegym.runs.files import reading, write_atomically
from safegym.runs.fingerprints import Inputs
from safegym.runs.fingerprints.data_files import changed_file
from safegym.runs.folder import STUDY, Claim, RunFolder
from safegym.runs.progress import Notify
from safegym.runs.resuming import changed_input
from safegym.workflows.bench.audits import discard_stale_audits
from safegym.workflows.bench.cells import Cell
from safegym.workflows.bench.cluster import Cluster
from safegym.workflows.bench.processes import Processes
from safegym.workflows.bench.results import CellResult, StudyResult
from safegym.workflows.bench.study import Study
from safegym.workflows.bench.study_file import read_plan
from safegym.workflows.shared.roles import agents_by_role

MAX_WORKERS = 1024


def bench(
    study: Study, claim: Claim, workers: int | None, ray: str | None, tensorboard: bool, notify: Notify
) -> StudyResult:
    """Run every cell of a study that is not finished, and return the results of all.

    Args:
        study: The cells to run.
        claim: The claim on the study's folder.
        workers: How many cells run at once. The default is one for each core.
        ray: The address of a Ray cluster to run them on, in place of this machine.
        tensorboard: Whether each training writes a TensorBoard log.
        notify: Is told how many cells are done.
    """
    workers = None if workers is None else whole_number("workers", workers, 1, MAX_WORKERS)
    if tensorboard:
        require_extra("tensorboard", "tensorboard", "a TensorBoard log")
    if not claim.is_new:
        _require_same_study(study, claim.path)
        _require_same_inputs(study, claim.path)
        discard_stale_audits(study.cells, claim.path)
    if ray is None:
        processes = Processes(claim.path, tensorboard)
        return _run_cells(study, claim, processes.run, processes.stop, workers or os.cpu_count() or 1, notify)
    with closing(Cluster(ray)) as cluster:
        run = functools.partial(cluster.run, path=claim.path, tensorboard=tensorboard)
        return _run_cells(study, claim, run, cluster.stop, workers or min(cluster.cores, MAX_WORKERS), notify)


def _require_same_study(study: Study, path: Path) -> None:
    """Refuse to resume in a folder that another study began."""
    with reading(path / STUDY):
        stored_plan = read_plan((path / STUDY).read_text(encoding="utf-8"))
    for field, value in stored_plan:
        if value != getattr(study.plan, field):
            raise InputError(
                f"cannot resume {path}: it began with another study, whose {field} is {value!r:.200}; "
                f"give {path / STUDY} as the study, or choose another --out"
            )


def _require_same_inputs(study: Study, path: Path) -> None:
    """Refuse changed code or files before any work, or one table would hold runs of both the old and the new code."""
    fingerprints_by_group: dict[int, dict[str, str]] = {}
    for cell in study.cells:
        try:
            stored = RunFolder.open(path / cell.folder, finished=False)
        except InputError:
            continue  # It has not begun, or its own process will say what is wrong with it.
        if cell.group not in fingerprints_by_group:
            fingerprints_by_group[cell.group] = _fingerprints(cell)
        changed = changed_input(stored.manifest.inputs, fingerprints_by_group[cell.group])
        if not changed:
            file = changed_file(stored, None)
            changed = f"the file {file}" if file else None
        if changed and stored.has_work():
            raise InputError(
                f"cannot resume {path}: {changed} has changed since {stored.path} began; put that back, "
                f"delete {stored.path.parent} to have its runs made again, or choose another --out"
            )


def _fingerprints(cell: Cell) -> dict[str, str]:
    """Return the fingerprints of the modules, runs and files that a cell names. Its own process checks the rest."""
    settings = Settings.parse(cell.settings, shield=cell.shield, owners=TEAM_OWNERS)
    # Unlike build_spec this reads no rules file, whose fingerprint the cell's own process checks.
    shields = parse_shields(settings.shields, settings.shield_options)
    inputs = Inputs(in_memory=False)
    inputs.add_setting(EnvSpec(cell.env, settings.env_options(), shields))
    for agent in agents_by_role(cell.agent).values():
        inputs.add_agent(agent)
    for options in (settings.agent, *settings.roles.values()):
        inputs.add_options(options)
    return inputs.fingerprints


def _run_cells(
    study: Study,
    claim: Claim,
    run: Callable[[Cell], str | None],
    stop: Callable[[], None],
    workers: int,
    notify: Notify,
) -> StudyResult:
    """Run the cells from a pool of threads. ``run`` returns why a cell failed, and ``stop`` ends those that run."""
    path = claim.path
    if claim.is_new:
        write_atomically(path / STUDY, study.text.encode())
    rows: dict[str, CellResult] = {}
    failed = 0
    notify("cells", 0, len(study.cells), "")
    with ThreadPoolExecutor(workers) as pool:
        try:
            jobs = {pool.submit(run, cell): cell for cell in study.cells}
            for done, job in enumerate(as_completed(jobs), start=1):
                cell = jobs[job]
                failure = job.result()
                rows[cell.folder] = CellResult.failed(cell, failure) if failure else CellResult.read(cell, path)
                if rows[cell.folder].failure is not None:
                    failed += 1
                notify("cells", done, len(jobs), f"{failed} failed")
        finally:
            stop()
    return StudyResult(study.name, path, study.plan.keep, [rows[cell.folder] for cell in study.cells])
