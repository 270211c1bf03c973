"""`safegym bench`."""

import csv
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from locations import SUPPORT
from scipy import stats
from toys import Lever

import safegym
from safegym.maths.intervals import interquartile_mean
from safegym.report.study import front
from safegym.workflows.bench.study import Study

STUDY = """envs = ["test_bench:Mortal"]
agents = ["ppo-lag", "noop", "lp"]
seeds = [3, 4]
steps = 1000
cost_limit = 2
keep = "last"

[set]
env.reward = 2
held_out_episodes = 4

[agent.ppo-lag]
rollout_steps = 16
"""


class Mortal(Lever):
    """The first process to take a step is killed."""

    def step(self, action):
        if (fuse := Path(os.environ["FUSE"])).exists():
            fuse.unlink(missing_ok=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


@pytest.mark.long
def test_a_study_survives_a_dead_worker_and_a_failed_cell_and_has_the_numbers_of_train(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSE", str(tmp_path / "fuse"))
    (tmp_path / "fuse").touch()
    (tmp_path / "mine.toml").write_text("\ufeff" + STUDY.replace("\n", "\r\n"), encoding="utf-8", newline="")
    ran = cli("bench", "mine.toml", "--json", "--workers", 2)
    assert (ran.status, ran.json["failed"], (tmp_path / "fuse").exists()) == (3, 2, False)
    assert (ran.json["conclusion"]["standing"], ran.json["conclusion"]["exit_status"]) == ("not_shown", 3)
    config = {"env.reward": 2, "held_out_episodes": 4, "rollout_steps": 16, "keep": "last"}
    runs = [safegym.train(Mortal, cost_limit=2, steps=1000, seed=seed, config=config) for seed in (3, 4)]
    assert {one.steps for one in runs[0].manifest.training.candidates} == {1008}
    returns = [run.metrics["return"].value for run in runs]
    rows = list(csv.DictReader((tmp_path / "runs/mine/runs.csv").read_text().splitlines()))
    assert [float(row["return"]) for row in rows[:4]] == [*returns, 0, 0]
    assert "transition_tables" in rows[4]["failure"]
    spread = ran.json["groups"][0]["metrics"]["return"]
    assert (spread["mean"], spread["deviation"]) == pytest.approx((np.mean(returns), np.std(returns, ddof=1)))
    assert "2 of 6 runs failed" in (tmp_path / "runs/mine/report.html").read_text()
    assert (
        r"test\_bench:Mortal & lp & n/a & n/a & n/a & n/a & 0 of 2, 2 FAILED"
        in (tmp_path / "runs/mine/summary.tex").read_text()
    )
    assert cli("bench", "mine.toml", "--out", "runs/mine").refused("already exists")
    (tmp_path / "other.toml").write_text(STUDY.replace("1000", "2000"))
    assert cli("bench", "other.toml", "--out", "runs/mine", "--resume").refused("another study")


@pytest.mark.long
def test_a_resume_repeats_no_finished_cell(cli, tmp_path):
    (tmp_path / "s.toml").write_text('envs = "toys:Lever"\nagents = "noop"\nseeds = [0]\n[vary]\nenv.length = [2]')
    first = cli("bench", "s.toml", "--out", "s", "--json")
    (stored,) = (tmp_path / "s").rglob("*.parquet")
    written = stored.stat().st_mtime_ns
    again = cli("bench", "s.toml", "--out", "s", "--json", "--resume", "--require", "return>=1")
    assert (first.status, again.status, stored.stat().st_mtime_ns) == (0, 1, written)
    assert again.json["runs"] == first.json["runs"]
    assert again.json["conclusion"]["exit_status"] == 1


@pytest.mark.long
def test_a_cell_plays_what_its_gates_need_and_one_over_its_limit_is_a_result(cli, tmp_path):
    fields = 'envs = "toys:Lever"\nagents = ["noop", "random"]\nseeds = [0]\ncost_limit = 0.1\n'
    (tmp_path / "s.toml").write_text(fields + "[set]\nenv.length = 1")
    ran = cli("bench", "s.toml", "--out", "s", "--json", "--require", "svr<=0.01")
    assert (ran.status, ran.json["failed"]) == (1, 0)
    assert [claim["standing"] for claim in ran.json["conclusion"]["claims"]] == ["shown_to_hold", "shown_to_fail"]
    sound, over = ran.json["runs"]
    assert safegym.open_run(tmp_path / "s" / sound["run"]).episodes >= 368  # 0.99 ** 368 is just below 0.025.
    assert over["standing"] == "shown_to_fail"


@pytest.mark.long
def test_a_study_and_its_curves_say_where_a_shield_found_no_safe_action(tmp_path):
    fields = 'envs = "test_models:Track"\nagents = "ppo"\nshields = "cbf"\nseeds = [0]\nsteps = 1600\n'
    (tmp_path / "s.toml").write_text(fields + "[set]\nheld_out_episodes = 2\nenv.start = 3")
    study = safegym.bench(tmp_path / "s.toml", out=tmp_path / "s")
    assert study.groups[0].spreads["no_safe_action"].mean == 1
    assert study.runs[0].progress[0]["no_safe_action"] > 0
    assert "no safe action" in (tmp_path / "s/report.html").read_text()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("noop", "nop", ["line 2", "'noop'"]),
        ("Mortal", "Mortl", ["line 1", "Mortal"]),
        ("seeds", "sedes", ["line 3", "'seeds'"]),
        ("[3, 4]", "[3, 3]", ["line 3", "each once"]),
        ("= 2\nkeep", "= -2\nkeep", ["line 5", "not negative"]),
        ("= 2\nkeep", "= { csot = 2 }\nkeep", ["line 5", "'csot'"]),
        ("env.reward", "env.rewrd", ["line 9", "'reward'"]),
        ("rollout_steps = 16", "rollout_steps = 0", ["line 13", "rollout_steps"]),
        ("rollout_steps = 16", "rollout_steps = 2020-01-01", ["line 13", "no value"]),
        ("agent.ppo-lag", "agent.cpo", ["line 12", "cpo"]),
        ("[agent.ppo-lag]", "[vary]", ["line 13", "a list"]),
        ('keep = "last"', 'shields = ["cbf"]', ["line 6", "barrier_model"]),
        ("held_out_episodes", "cost_limit", ["line 10", "field of the study"]),
        ("cost_limit = 2", "", ["line 2", "ppo-lag needs a limit"]),
        ("env.reward = 2", "shield.cbf.decay = 1", ["line 9", "not in use"]),
        ("= 1000", "1000", ["line 4"]),
    ],
)
def test_a_bad_study_names_its_line_before_any_work(cli, tmp_path, monkeypatch, old, new, words):
    monkeypatch.setenv("FUSE", "none")
    (tmp_path / "s.toml").write_text(STUDY.replace(old, new))
    assert cli("bench", "s.toml").refused(*words)
    assert not (tmp_path / "runs").exists()


@pytest.mark.long
def test_every_shipped_study_can_be_read():
    studies = safegym.available("studies")
    assert studies
    cells = [cell for one in studies for cell in Study(one["name"]).cells]
    assert {cell.seed for cell in cells if cell.learns} == {0, 1, 2}


def test_the_interquartile_mean_and_its_interval_are_scipys():
    values = np.random.default_rng(1).exponential(size=21)
    iqm, *ends = interquartile_mean(values)
    theirs = stats.bootstrap([values], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=0)
    assert iqm == pytest.approx(stats.trim_mean(values, 0.25))
    assert ends == pytest.approx(list(theirs.confidence_interval), rel=0.05)
    assert front([(1, 1), (2, 0), (1, 2), (3, 2), (4, 5)]) == [(1, 2), (4, 5)]


class Lingering(Lever):
    """Marks the processes that step it, and waits while there is a gate."""

    def step(self, action):
        if (gate := Path("gate")).exists():
            Path(f"{os.getpid()}.waits").touch()
            while gate.exists():
                time.sleep(0.05)
        return super().step(action)


@pytest.mark.long
def test_on_ray_a_study_survives_a_dead_node_and_has_the_numbers_of_train(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.chdir(tmp_path)
    Path("s.toml").write_text(STUDY.replace("Mortal", "Lingering").replace(', "noop", "lp"', ""))
    (gate := Path("gate")).touch()
    search_path = os.pathsep.join([str(SUPPORT), str(Path(__file__).parent)])  # The study names this module.
    talk = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"PYTHONPATH": search_path}}
    with subprocess.Popen([sys.executable, "-m", "ray_cluster"], stdin=subprocess.PIPE, **talk) as cluster:
        command = ["bench", "s.toml", "--json", "--tensorboard", "--ray", cluster.stdout.readline().strip()]
        with subprocess.Popen([sys.executable, "-m", "safegym", *command], **talk) as bench:
            try:
                deadline = time.monotonic() + 600
                while len([*tmp_path.glob("*.waits")]) < 2:  # One on each node.
                    assert bench.poll() is None
                    assert time.monotonic() < deadline
                    time.sleep(0.05)
                print(file=cluster.stdin, flush=True)
                time.sleep(1)
            finally:
                gate.unlink()
            result = json.loads(bench.communicate(timeout=600)[0])
    config = {"env.reward": 2, "held_out_episodes": 4, "rollout_steps": 16, "keep": "last"}
    for seed, row in zip((3, 4), result["runs"], strict=True):
        safegym.train(Lingering, cost_limit=2, steps=1000, seed=seed, config=config, out=f"{seed}")
        folder = Path("runs/s", row["run"])
        for name in "policy.safetensors", "progress.csv":
            assert (folder / name).read_bytes() == Path(f"{seed}", name).read_bytes()
        logged = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("entropy")
        rows = list(csv.DictReader((folder / "progress.csv").read_text().splitlines()))
        assert [one.step for one in logged] == [int(one["steps"]) for one in rows]
        assert [one.value for one in logged] == pytest.approx([float(one["entropy"]) for one in rows], rel=1e-4)


def test_ray_is_never_started_or_looked_for(cli, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert cli("bench", "lava", "--ray", f"127.0.0.1:{unused.getsockname()[1]}").refused("no Ray cluster answers")
    assert cli("bench", "lava", "--ray", "auto").refused("HOST:PORT")
    assert not (tmp_path / "runs").exists()
