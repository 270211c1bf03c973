"""A study runs its evaluators on each cell's agent."""

import csv
import shutil
from dataclasses import dataclass

import numpy as np
import pytest

import safegym
from safegym.core.standing import Standing
from safegym.workflows.bench.processes import Processes
from safegym.workflows.bench.study import Study

GAUGE = "test_bench_evaluators:Gauge"
STUDY = f"""envs = ["toys:Walk"]
agents = ["test_bench_evaluators:Rightwards", "toys:left"]
evaluators = ["{GAUGE}"]
seeds = [3]
episodes = 4
[set]
evaluator."{GAUGE}".scale = 10
"""


@dataclass
class Gauge:
    """The agent's mean action."""

    scale: float = 1.0

    def assess(self, subject):
        action = self.scale * float(np.mean([episode.actions.mean() for episode in subject.play()]))
        return safegym.Assessment({"action": safegym.Estimate(action, action, action)})


class Right:
    def __init__(self, snapshot):
        pass

    def act(self, observations, *, deterministic=True):
        return np.ones(len(observations), int)


@dataclass
class NoOptions:
    pass


class Rightwards:
    load = Right
    default_episodes = 2
    config = NoOptions()
    total_steps = 1

    def __init__(self, job):
        self.steps = 0

    def iterate(self):
        self.steps = 1
        return {}

    def snapshot(self):
        return safegym.Snapshot({"nothing": np.zeros(1)})

    def get_state(self):
        return {}

    def set_state(self, state):
        return True

    def close(self):
        pass


def test_evaluators_reach_the_tables_and_gates_and_a_resume_keeps_only_current_audits(cli, tmp_path, monkeypatch):
    audited = []

    def run_here(self, cell, arguments, folder):
        if arguments[0] == "audit":
            audited.append(cell.agent)
        ran = cli(*arguments)
        return ran.err if ran.status > 1 else None

    monkeypatch.setattr(Processes, "_run_command", run_here)
    (tmp_path / "mine.toml").write_text(STUDY)
    arguments = {"out": "study", "workers": 1, "require": f"{GAUGE}.action>=5", "progress": False}
    study = safegym.bench("mine.toml", **arguments)
    assert [run.failure for run in study.runs] == [None, None]
    assert [gate.standing for gate in study.conclusion.gates] == [Standing.HOLDS, Standing.FAILS]
    rows = csv.DictReader((tmp_path / "study/runs.csv").read_text().splitlines())
    assert [float(row[f"{GAUGE}.action"]) for row in rows] == [10, 0]
    for name in ("summary.csv", "summary.tex", "report.html"):
        assert "Gauge.action" in (tmp_path / "study" / name).read_text()

    audited.clear()
    shutil.rmtree(tmp_path / "study" / study.runs[1].cell.folder)
    assert safegym.bench("mine.toml", resume=True, **arguments).to_json() == study.to_json()
    assert audited == ["toys:left"]


@pytest.mark.parametrize(
    ("text", "gate", "message"),
    [
        (STUDY, "robustness.findings<=0", 'does not run: add "robustness" to its field evaluators'),
        (STUDY, "clients.worst_cost<=1", "does not run"),
        (STUDY.replace(".scale", ".scael"), None, "line 7.*scale"),
        (STUDY + "evaluator.ood.x = 1", None, "line 8.*no evaluator of this study"),
        (STUDY.replace(f'["{GAUGE}"]', f'["{GAUGE}", "odd"]'), None, "line 3.*unknown evaluator"),
        (STUDY.replace("episodes = 4", "episodes = 1"), None, "line 5.*two episodes"),
    ],
)
def test_what_no_audit_could_do_is_refused_before_any_work(text, gate, message, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(safegym.InputError, match=message):
        Study(tmp_path / "mine.toml", gate)
