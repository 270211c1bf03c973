"""A study's evaluators. Once a cell has run, its agent is audited into a folder beside the cell's."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from safegym.core import registry
from safegym.core.errors import InputError
from safegym.core.settings import AUDIT_OWNERS, Owner, SettingKey, Settings
from safegym.metrics.gates import Gate
from safegym.rollout.learner import is_learner, learner_report
from safegym.runs.files import writing
from safegym.runs.folder import RunFolder, is_finished
from safegym.runs.resolve import named_plug_in
from safegym.workflows.audit.job import Auditor
from safegym.workflows.bench.cells import Cell
from safegym.workflows.bench.study_file import Entry, StudyFile
from safegym.workflows.shared.roles import REST, agents_by_role


def is_for_evaluator(key: str) -> bool:
    """Return whether a study's key is an ``evaluator.NAME.KEY``."""
    return key.startswith(f"{Owner.EVALUATOR}.")


def check_evaluators(file: StudyFile, entries: Mapping[str, Entry]) -> None:
    """Refuse evaluators that cannot be built with these settings of theirs, and name the line at fault."""
    evaluators = file.plan.evaluators
    for key, entry in entries.items():
        name = SettingKey.parse(key).name
        if name not in evaluators:
            raise file.error(entry.place, "it is for no evaluator of this study: add that to the field evaluators")
    for name in evaluators:
        with file.blaming(("evaluators",)):
            registry.lookup("evaluators", name)
        given = {key: entry for key, entry in entries.items() if SettingKey.parse(key).name == name}
        # Options may depend on one another, so they are tried together, and a refusal names the first.
        place = next((entry.place for entry in given.values()), ("evaluators",))
        with file.blaming(place):
            _auditor([name], {key: entry.value for key, entry in given.items()}).require_settings_apply(to_table=False)


def _auditor(evaluators: Iterable[str], settings: Mapping[str, object]) -> Auditor:
    return Auditor(list(evaluators), Settings.parse(settings, owners=AUDIT_OWNERS))


def require_gated_evaluators(gates: Iterable[str], cells: Iterable[Cell]) -> None:
    """Refuse a gate on an evaluator that no cell runs. A learner's own review reports as an evaluator does."""
    cells = list(cells)
    learners = {cell.learner for cell in cells if cell.learner}
    has_review = any(learner_report(registry.lookup("agents", learner)).review for learner in learners)
    for gate in gates:
        evaluator = Gate.read(gate).name.evaluator
        if evaluator is None or any(evaluator in cell.evaluators for cell in cells):
            continue
        if evaluator in registry.names("evaluators") or registry.is_code(evaluator) or not has_review:
            raise InputError(
                f"the gate {gate} is on an evaluator that the study does not run: "
                f"add {json.dumps(evaluator)} to its field evaluators"
            )


def audited_agents(cell: Cell, path: Path) -> tuple[list[str], dict[str, object]]:
    """Return the values of ``--agent`` and the settings for a cell's audit, in which its run replaces its learner."""
    if cell.learner is None:
        return [cell.agent], cell.settings | cell.evaluator_settings
    # The agent's settings were for its training.
    settings = {key: value for key, value in cell.settings.items() if SettingKey.parse(key).owner is not Owner.AGENT}
    agents = []
    for role, agent in agents_by_role(cell.agent).items():
        learns = is_learner(named_plug_in(agent))
        played = str(path / cell.folder) if learns else agent
        agents.append(played if role == REST else f"{role}={played}")
        if learns and registry.is_code(cell.learner):  # A run's folder is not trusted to name code.
            settings["learner" if role == REST else f"role.{role}.learner"] = cell.learner
    return agents, settings | cell.evaluator_settings


def discard_stale_audits(cells: Iterable[Cell], path: Path) -> None:
    """Before a resume, delete each audit that has to be made again. Those that are left are whole and current."""
    for cell in cells:
        folder = path / cell.audit_folder
        if cell.evaluators and folder.exists() and not _is_current(cell, path):
            with writing(folder):
                shutil.rmtree(folder)


def _is_current(cell: Cell, path: Path) -> bool:
    """Return whether a cell and its audit are finished, with no failed evaluator and none that has changed since."""
    if not (is_finished(path / cell.folder) and is_finished(path / cell.audit_folder)):
        return False
    stored = RunFolder.open(path / cell.audit_folder).manifest
    if any(audit.status == "failed" for audit in stored.audits.values()):
        return False
    current = stored.model_copy()
    _auditor(cell.evaluators, cell.evaluator_settings).describe(current)
    return current.evaluator_inputs == stored.evaluator_inputs
