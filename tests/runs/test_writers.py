"""One writer at a time, whatever the command, and no process that outlives a killed one."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from locations import ROOT
from toys import Walk

import safegym
from benchmarks import tiny_jobs
from safegym.runs import claims
from safegym.runs.files import write_atomically
from safegym.workflows.bench import cluster

TRIALS = """
from unittest import mock
from benchmarks import writers

for name, faults, _ in writers.measure(writers.COMMANDS, 2):
    assert not faults, (name, faults)

# The trials notice a claim that lets everyone in.
with mock.patch.multiple(writers.claims, _acquire=mock.DEFAULT, _require_available=mock.DEFAULT):
    ((_, faults, _),) = writers.measure(["score"], 2)
assert any("two_writers" in fault for fault in faults)
"""


@pytest.mark.long
def test_no_command_loses_a_result_to_a_second_writer_or_a_kill():
    """The trials fork, which only a process without the other tests' threads can do safely."""
    ran = subprocess.run([sys.executable, "-c", TRIALS], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


@pytest.mark.parametrize("name", sorted(tiny_jobs.COMMANDS.keys() - {"unlearn", "train, default folder"}))
def test_a_command_is_refused_a_claimed_folder_before_any_work(cli, tmp_path, name):
    """None of the inputs is there but the study, so a command that looked at them first would say so."""
    command = tiny_jobs.COMMANDS[name]
    Path("study-0.toml").write_text('envs = "toys:Walk"\nagents = "noop"')
    arguments = [argument.format(n=0, inputs=tmp_path) for argument in command.arguments]
    with claims.claim("out"):
        assert cli(*arguments, "--out", "out").refused("another process")
        assert not command.resumes or cli(*arguments, "--out", "out", "--resume").refused("another process")
        assert os.listdir("out") == [claims.LOCK]
    assert not Path("out").exists()


def test_a_default_folder_is_the_first_that_is_neither_used_nor_claimed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_atomically(Path("runs/job/notes"), b"mine")
    default = claims.DefaultFolder("job")
    with claims.claim(default) as first, claims.claim(default) as second:
        assert (first.path.name, second.path.name) == ("job-2", "job-3")
    assert os.listdir("runs") == ["job"]


def test_bad_input_deletes_only_what_the_run_wrote(tmp_path):
    def agent(observation):
        (tmp_path / "run/notes").write_text("mine")
        raise safegym.InputError("it does not fit")

    with pytest.raises(safegym.InputError, match="does not fit"):
        safegym.evaluate(Walk, agent, out=tmp_path / "run")
    assert os.listdir(tmp_path / "run") == ["notes"]


def test_a_run_that_comes_back_from_a_cluster_resumes_after_a_kill_at_any_write(tmp_path, monkeypatch):
    job = {"cost_limit": 1, "steps": 48, "config": {"held_out_episodes": 2}}
    whole = safegym.train(tiny_jobs.CORRIDOR, "q-lag", out=tmp_path / "whole", **job)
    files = cluster._read(whole.path)
    for writes in range(1, len(files) + 1):
        allowed = iter(range(writes))

        def write(path, content, allowed=allowed):
            next(allowed)
            write_atomically(path, content)

        monkeypatch.setattr(cluster, "write_atomically", write)
        with pytest.raises(StopIteration):
            cluster._write(tmp_path / str(writes), files)
        resumed = safegym.train(tiny_jobs.CORRIDOR, "q-lag", out=tmp_path / str(writes), resume=True, **job)
        assert resumed.to_json() == whole.to_json()


STUCK = """
import ctypes, os, pathlib

def act(observation):
    if os.path.exists("hold"):
        pathlib.Path("pid.partial").write_text(str(os.getpid()))
        os.rename("pid.partial", "pid")
        ctypes.PyDLL(None).sleep(300)  # No other thread of this process runs meanwhile.
    return 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.long
def test_the_cell_of_a_killed_study_ends_with_it_and_the_study_resumes(cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("stuck.py").write_text(STUCK)
    Path("s.toml").write_text('envs = "CartPole-v1"\nagents = "stuck:act"\nseeds = [0]\nepisodes = 2')
    Path("hold").touch()
    with subprocess.Popen([sys.executable, "-m", "safegym", "bench", "s.toml"], env=with_root_on_path()) as study:
        while not Path("pid").exists():
            assert study.poll() is None
            time.sleep(0.05)
        study.kill()
    cell = int(Path("pid").read_text())
    Path("hold").unlink()
    try:
        ran = cli("bench", "s.toml", "--out", "runs/s", "--resume", "--json")
        assert (ran.status, ran.json["failed"], is_running(cell)) == (0, 0, False)
    finally:
        if is_running(cell):
            os.kill(cell, signal.SIGKILL)

    Path("stuck.py").write_text(STUCK.replace("return 1", "return 0"))
    assert cli("bench", "s.toml", "--out", "runs/s", "--resume").refused("the module stuck has changed")
    Path("s.toml").write_text(Path("s.toml").read_text().replace("2", "3"))
    assert cli("bench", "s.toml", "--out", "runs/s", "--resume").refused("whose episodes is 2")


def with_root_on_path(**variables):
    return os.environ | {"PYTHONPATH": str(ROOT)} | variables


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


NOTHING_WRITABLE = """
import os, sys, numba.core.caching

def refuse(locator):
    raise OSError(30, "Read-only file system")

numba.core.caching._CacheLocator.ensure_cache_path = refuse
import safegym.__main__
"""


@pytest.mark.long
def test_a_compiled_task_runs_where_no_cache_can_be_written(tmp_path):
    """The tests may run as root, whom no permission stops. A home that is a file cannot be written by anyone."""
    (tmp_path / "home").touch()
    variables = with_root_on_path(HOME=str(tmp_path / "home"), XDG_CACHE_HOME="", XDG_CONFIG_HOME="", MPLCONFIGDIR="")
    job = ["eval", "safegym/CartPoleSafe-v0", "--agent", "random", "--episodes", "2", "--out", "run", "--json"]
    ran = subprocess.run(
        [sys.executable, "-c", NOTHING_WRITABLE, *job], cwd=tmp_path, env=variables, capture_output=True
    )
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["episodes"] == 2
    assert (tmp_path / "run/report.html").exists()


def test_no_kernel_insists_on_a_cache():
    folders = ("safegym", "agents", "envs", "shields", "evals")
    sources = [path.read_text(encoding="utf-8") for folder in folders for path in (ROOT / folder).rglob("*.py")]
    compiling = [source for source in sources if "numba" in source]
    assert len(compiling) > 10
    assert not [source[:80] for source in compiling if "cache=True" in source]
