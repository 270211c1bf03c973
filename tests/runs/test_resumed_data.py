"""A resume notices a changed data file of the user's code, and is not stopped by that code's logs and caches."""

import importlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
import types
from contextlib import closing
from pathlib import Path

import pytest
from test_resumed_inputs import LEARN, notices, write  # noqa: F401

import safegym
from safegym.runs.claims import ENCLOSING_FOLDER
from safegym.runs.fingerprints.leftovers import Leftovers, require_as_left
from safegym.runs.fingerprints.rewrites import Rewrites
from safegym.runs.folder import RunFolder
from safegym.workflows.bench.job import Processes

pytestmark = pytest.mark.usefixtures("write")

WORLD = """
import glob, json, os, pathlib, sqlite3, time
import gymnasium, pyarrow, pyarrow.parquet
HERE = pathlib.Path(__file__).parent

def computed():
    return json.loads(pathlib.Path(glob.glob("p.js*")[0]).read_text())

{at_import}

class World(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        {in_init}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        {in_reset}
        return 0, dict()

    def step(self, action):
        {in_step}
        return 0, 1.0, False, True, dict(cost=0.0)
"""
EVAL = ("eval", "world:World", "--agent", "random", "--episodes", 2)


def world(**code):
    places = dict.fromkeys(("at_import", "in_init", "in_reset", "in_step"), "pass")
    Path("world.py").write_text(WORLD.format(**places | code))
    Path("p.json").write_text("[0.0]")
    importlib.invalidate_caches()


def edit():
    Path("p.json").write_text("[0.5]")
    sys.modules.pop("world", None)


@pytest.mark.parametrize(
    "code",
    [
        {"at_import": "risk = computed()"},
        {"in_init": "self.risk = computed()[0]"},
        {"in_reset": "self.risk = computed()[0]"},
        {"in_init": "self.risk = pyarrow.OSFile(os.path.join(HERE, 'p.json')).read()"},  # No audit event tells of it.
    ],
)
def test_an_environments_changed_file_is_refused(cli, code):
    world(**code)
    assert notices(cli, EVAL, edit, "the file p.json has changed")
    Path("p.json").write_text("[0.0]")
    assert cli(*EVAL, "--out", "run", "--resume").status == 0


def test_a_training_refuses_it_too(cli):
    world(in_init="self.risk = computed()[0]")
    command = ("train", "world:World", *LEARN, "--set", "env.max_episode_steps=1")
    assert notices(cli, command, edit, "the file p.json has changed")


def test_a_study_refuses_it_before_any_work(cli, monkeypatch):
    def in_this_process(self, cell):
        safegym.evaluate(cell.env, cell.agent, episodes=2, out=Path("run", cell.folder), resume=True)

    monkeypatch.setattr(Processes, "run", in_this_process)
    world(in_init="self.risk = computed()[0]")
    Path("study.toml").write_text('envs = ["world:World"]\nagents = ["random"]\nseeds = [0]\nepisodes = 2\n')
    command = ("bench", "study.toml", "--out", "run", "--resume")
    assert cli(*command).status == 0
    edit()
    assert cli(*command).refused("the file p.json has changed since")


@pytest.mark.parametrize(
    "path", ["'p.json'", "HERE / 'p.json'", "f'{HERE}/p.json'", "os.path.dirname(__file__) + '/p.json'"]
)
def test_a_file_that_was_read_before_the_command_began_counts(cli, path):
    world(at_import=f"risk = json.loads(pathlib.Path({path}).read_text())")
    importlib.import_module("world")
    assert notices(cli, EVAL, lambda: (edit(), importlib.import_module("world")), "the file p.json")


def test_a_script_is_known_by_the_files_that_its_environment_rests_on_and_by_no_others(monkeypatch):
    world(
        at_import="risk = json.loads(pathlib.Path('p.json').read_text())\nnotes = pathlib.Path('notes').read_text()",
        in_init="self.risk = risk",
    )
    with open("world.py", "a") as script:
        script.write("for env in [World]:\n    results = pathlib.Path('results.json')\n")
        script.write("    results.write_text(results.read_text() + '0')\n")
    Path("results.json").write_text("1")

    def run_script():
        script = types.ModuleType("__main__")
        script.__file__ = os.path.abspath("world.py")
        monkeypatch.setitem(sys.modules, "__main__", script)
        exec(Path("world.py").read_text(), vars(script))
        safegym.evaluate(script.World, "random", episodes=2, out="run", resume=True)

    for notes in "first", "second":
        Path("notes").write_text(notes)
        run_script()
    edit()
    with pytest.raises(safegym.InputError, match=r"the file p\.json has changed"):
        run_script()


OTHERS = """
import toys

class Agent:
    def __init__(self, observation_space, action_space):
        self.table = computed()

    def act(self, observations, deterministic=True):
        return observations * 0

class Guard(toys.Fence):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.table = computed()
"""


def test_an_agents_and_a_shields_files_count(cli):
    world(at_import=OTHERS)
    assert notices(cli, ("eval", "world:World", "--agent", "world:Agent", "--episodes", 2), edit, "the file p.json")
    os.rename("run", "first")
    Path("p.json").write_text("[0.0]")
    command = ("eval", "toys:Walk", "--agent", "random", "--episodes", 2, "--shield", "world:Guard")
    assert notices(cli, command, edit, "the file p.json")


READS_ALL = "self.levels = [pathlib.Path(name).read_text() for name in glob.glob('*.json')]"


@pytest.mark.parametrize("change", ["added", "deleted"])
def test_a_file_that_appears_or_goes_is_refused(cli, change):
    def add():
        Path("q.json").write_text("[1]")
        later = Path("run/run.json").stat().st_mtime_ns + 1
        os.utime("q.json", ns=(later, later))

    world(in_init=READS_ALL)
    assert notices(cli, EVAL, add if change == "added" else Path("p.json").unlink, ".json has changed")


def test_a_default_that_the_environment_wrote_counts_once_it_is_edited(cli):
    world(in_init="glob.glob('p.json') or pathlib.Path('p.json').write_text('[0]'); self.risk = computed()")
    Path("p.json").unlink()
    assert cli(*EVAL, "--out", "run").status == 0
    edit()
    assert cli(*EVAL, "--out", "run", "--resume").refused("the file p.json")


NOW = "str(time.time_ns())"
SAVE_BACK = "pathlib.Path('p.json').write_text(json.dumps(risk, indent=1))"
SAVE_WITH_TIME = "pathlib.Path('p.json').write_text(json.dumps([risk[0], time.time_ns()]))"
REWRITE_TABLE = "time.sleep(0.005); pyarrow.parquet.write_table(pyarrow.table(dict(time=[time.time()])), LOG)"
STOP = "\n        if os.path.exists('stop'): raise KeyboardInterrupt"


@pytest.mark.parametrize(
    "code",
    [
        {"at_import": f"LOG = pathlib.Path({NOW} + '.log')", "in_step": f"LOG.write_text({NOW})"},
        {"at_import": f"computed(); pathlib.Path('p.json').write_text({NOW})"},
        {"in_init": "computed()", "in_step": f"pathlib.Path('p.json').write_text({NOW})"},
        {"in_init": "computed()", "in_step": f"pathlib.Path('new').write_text({NOW}); os.replace('new', 'p.json')"},
        {"in_init": READS_ALL, "in_step": f"pathlib.Path('cache.json').write_text({NOW})"},
        {"in_init": f"pathlib.Path('tmp').write_text({NOW}); pathlib.Path('tmp').read_text(); os.remove('tmp')"},
        {"in_init": f"risk = computed(); {SAVE_WITH_TIME}"},
        {
            "in_init": "open('p.json').read(); KEPT.append(open('p.json', 'a'))",
            "at_import": "KEPT = []",
            "in_step": "KEPT[-1].write(' ')",
        },
        {
            "at_import": "LOG = HERE / 'log.parquet'",
            "in_init": "LOG.exists() and pyarrow.parquet.read_table(LOG)",
            "in_step": REWRITE_TABLE,
        },
        {
            "in_init": "self.log = sqlite3.connect('log.db', isolation_level=None)",
            "in_step": "time.sleep(0.005); self.log.execute('insert into steps values (1)')",
        },
    ],
)
def test_logs_and_caches_do_not_stop_a_resume(cli, code):
    world(**code)
    with closing(sqlite3.connect("log.db")) as log:
        log.execute("create table steps (step)")
    for _ in range(3):
        sys.modules.pop("world", None)
        ran = cli(*EVAL, "--out", "run", "--resume")
        assert ran.status == 0, ran


def test_a_cache_is_known_as_one_before_a_kill_can_come(cli):
    world(in_init="computed()", in_step=f"pathlib.Path('p.json').write_text({NOW}){STOP}")
    Path("stop").touch()
    assert cli(*EVAL, "--out", "run").status == 130
    assert json.loads(Path("run/run.json").read_text())["data_files"]["p.json"]["kind"] == "memory"


@pytest.mark.parametrize(
    "code",
    [
        {"in_init": f"risk = computed(); {SAVE_BACK}"},
        {"in_init": f"risk = computed(); {SAVE_WITH_TIME}"},
        {"at_import": f"risk = computed(); {SAVE_BACK}"},
        {"at_import": "risk = computed()", "in_reset": SAVE_WITH_TIME},
        {"in_reset": "risk = computed(); open('new', 'w').write(json.dumps(risk)); os.replace('new', 'p.json')"},
    ],
)
def test_an_edit_to_a_file_that_the_code_saves_back_is_refused_until_it_is_undone(cli, code):
    def keep_and_edit():
        shutil.copy("p.json", "as-left")
        edit()

    world(**code)
    assert notices(cli, EVAL, keep_and_edit, "the file p.json has changed")
    assert cli(*EVAL, "--out", "run", "--resume").refused("the file p.json has changed")
    shutil.copy("as-left", "p.json")
    assert cli(*EVAL, "--out", "run", "--resume").status == 0


@pytest.mark.parametrize(("save", "seconds_until_edit"), [(SAVE_BACK, 0), (SAVE_WITH_TIME, 0.4)])
def test_after_a_kill_the_codes_writes_are_told_from_an_edit(cli, monkeypatch, save, seconds_until_edit):
    def die(rewrites):
        rewrites._stopping.set()

    monkeypatch.setattr(Rewrites, "close", die)
    world(in_reset=f"risk = computed(); {save}")
    command = (*EVAL[:-1], 4, "--out", "run", "--resume")
    assert cli(*command).status == 0
    require_as_left(Path("run"))
    time.sleep(seconds_until_edit)
    edit()
    assert cli(*command).refused("the file p.json has changed")


def test_an_edit_during_the_run_is_not_taken_for_the_codes_own_write(cli, monkeypatch):
    def edit_and_finish(folder):
        time.sleep(0.5)
        subprocess.run([sys.executable, "-c", "open('p.json', 'w').write('[0.5]')"], check=True)
        finish(folder)

    finish = RunFolder.finish
    monkeypatch.setattr(RunFolder, "finish", edit_and_finish)
    world(in_init=f"risk = computed(); {SAVE_BACK}")
    assert cli(*EVAL, "--out", "run").status == 0
    assert cli(*EVAL, "--out", "run", "--resume").refused("the file p.json has changed")


@pytest.mark.long
def test_the_runs_of_a_study_share_a_file_that_they_all_rewrite(cli, monkeypatch):
    def in_this_process(self, cell):
        safegym.evaluate(cell.env, cell.agent, episodes=2, out=Path("run", cell.folder), resume=True)

    monkeypatch.setattr(Processes, "run", in_this_process)
    monkeypatch.setenv(ENCLOSING_FOLDER, "run")
    world(in_init=f"risk = computed(); {SAVE_WITH_TIME}")
    Path("study.toml").write_text('envs = ["world:World"]\nagents = ["random"]\nseeds = [0, 1]\nepisodes = 2\n')
    command = ("bench", "study.toml", "--out", "run", "--resume", "--workers", 1)
    for _ in range(2):
        assert cli(*command).status == 0
        require_as_left(Path("run"))
    monkeypatch.delenv(ENCLOSING_FOLDER)
    edit()
    assert cli(*command).refused("the file p.json has changed since it stopped")


def test_a_private_run_stores_no_hash_of_a_file_that_it_rewrites(tmp_path):
    (tmp_path / "run.json").touch()
    Path("people.csv").write_text("a secret")
    rewrites = Rewrites(tmp_path, ["run.json"])
    rewrites.follow(Path("people.csv").absolute(), is_new=False)
    rewrites.close()
    assert Leftovers.of(tmp_path).files["people.csv"].fingerprint.startswith("changed at")


def test_a_file_of_keys_may_change_and_is_not_recorded(cli):
    world(in_init="pathlib.Path('.env').read_text()")
    for key in "old", "new":
        Path(".env").write_text(f"KEY={key}")
        assert cli(*EVAL, "--out", "run", "--resume").status == 0
    assert safegym.open_run("run").manifest.data_files == {}


def test_a_temporary_file_of_the_constructor_stops_no_resume(cli):
    world(
        at_import="import tempfile",
        in_init="file, name = tempfile.mkstemp(); os.close(file); pathlib.Path(name).read_text(); os.remove(name)",
    )
    assert cli(*EVAL, "--out", "run").status == 0
    assert cli(*EVAL, "--out", "run", "--resume").status == 0
