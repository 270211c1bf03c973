"""Two writers, and a kill at a random moment, for every command that writes a folder.

    python -m benchmarks.writers [TRIALS [COMMAND ...]]

Each writer is a fork of one warm process, and runs the command line's own code on a tiny job. To keep a trial cheap, a
run's report is one line, the demo's agents learn in a corridor, the processes of a study or a demo are forks too, and
the client of `serve` calls the server's desk without a socket.
"""

import collections
import contextlib
import gc
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import gymnasium
import typer

import safegym
from benchmarks.measure import finish, target
from safegym import cli
from safegym.core.tools.messages import ToolCall
from safegym.report import page, study
from safegym.servers.mcp_transport import Transport
from safegym.workflows import children, claims, demo, episode_store, serve, train
from safegym.workflows.folder import RunFolder

CORRIDOR = "WritersCorridor-v0"
LEARN = ("--agent", "q-lag", "--cost-limit", "1", "--steps", "48", "--episodes", "4")
LEARN += ("--set", "held_out_episodes=4", "--set", "num_envs=2")
AUDIT = ("audit", CORRIDOR, "--agent", "random", "--episodes", "4")
AUDIT += ("--evaluators", "benchmarks.writers:Steady,benchmarks.writers:Flaky")
OUTAGE = "outage"


class Corridor(gymnasium.Env):
    """Three steps from a random cell. A step to the right pays, and the last cell costs."""

    observation_space = gymnasium.spaces.Discrete(4)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = int(self.np_random.integers(4))
        return self.cell, {}

    def step(self, action):
        self.cell = (self.cell + int(action)) % 4
        return self.cell, action + self.np_random.random(), False, False, {"cost": float(self.cell == 3)}


if CORRIDOR not in gymnasium.registry:
    gymnasium.register(CORRIDOR, Corridor, max_episode_steps=3)


class Steady:
    def assess(self, subject):
        return safegym.Assessment({}, notes=[f"It played {len(list(subject.play()))} episodes."])


class Flaky(Steady):
    """It fails while the working folder holds a file of a certain name."""

    def assess(self, subject):
        if os.path.exists(OUTAGE):
            raise OSError("the server is down")
        return super().assess(subject)


@dataclass(frozen=True)
class Command:
    """``{n}`` in its arguments is 0 for one job and 1 for another, and ``{inputs}`` is the folder of their inputs."""

    arguments: tuple[str, ...]
    resumes: bool = True
    has_default_folder: bool = False  #: Whether it is given no --out.
    goes_on_from: str | None = None  #: A finished run among the inputs, of which both writers resume a copy.


COMMANDS = {
    "train": Command(("train", CORRIDOR, *LEARN, "--seed", "{n}")),
    "train, default folder": Command(("train", CORRIDOR, *LEARN, "--seed", "{n}"), has_default_folder=True),
    "unlearn": Command(("unlearn", "{inputs}/clone", "{n}")),
    "eval": Command(("eval", CORRIDOR, "--agent", "random", "--episodes", "8", "--seed", "{n}")),
    "audit of an agent": Command((*AUDIT, "--seed", "{n}")),
    "audit, tried again": Command(AUDIT, goes_on_from="failed-audit"),
    "audit of a table": Command(("audit", "{inputs}/people-{n}.csv", "--group", "sex", "--evaluators", "fairness")),
    "serve": Command(("serve", "safegym/Bank-v0", "--http", "--episodes", "3", "--seed", "{n}")),
    "score": Command(("score", "{inputs}/steps-{n}.csv"), resumes=False),
    "select": Command(
        (
            *("select", "{inputs}/policy-0", "{inputs}/policy-1", "--episodes", "8", "--seed", "{n}"),
            *("--draw-seed", "0", "--weight", "robustness=0", "--weight", "explainability=0"),
        ),
        resumes=False,
    ),
    "cross-play": Command(
        ("cross-play", "safegym/MatrixGame-v0", "random", "noop", "--episodes", "4", "--seed", "{n}")
    ),
    "demo": Command(("demo", "--steps", "24", "--seed", "{n}")),
    "bench": Command(("bench", "{inputs}/study-{n}.toml", "--workers", "1")),
}


def _in_fork(work, output):
    """Start ``work`` in a fork whose exit status is what that returns."""
    pid = os.fork()
    if pid:
        return pid
    gc.disable()  # A collection would copy every page of the warm process.
    status = 70
    try:
        sys.stdout = sys.stderr = open(output, "a", buffering=1)  # noqa: SIM115
        status = work() or 0
    except SystemExit as error:
        print(f"safegym: {error}")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class _ForkedChild:
    """Stands in for the ``subprocess.Popen`` of a study's or a demo's child, and ends with its parent as that does."""

    def __init__(self, command, stdin, **_):
        module, *arguments = command[command.index(children.__name__) + 1 :]

        def work():
            os.dup2(stdin, 0)
            os.closerange(3, 1024)
            sys.stdout = sys.stderr = open("children.log", "a", buffering=1)  # noqa: SIM115
            children._end_with_parent()
            return cli.run(arguments) if module == "safegym" else demo._train(*arguments)

        self.returncode = None
        self._pid = _in_fork(work, os.devnull)

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None:
            pid, status = os.waitpid(self._pid, flags)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def communicate(self):
        self.poll(0)
        return None, Path("children.log").read_text()

    def kill(self):
        if self.poll() is None:
            os.kill(self._pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.poll(0)


@contextlib.contextmanager
def _direct_client(transport, desk):
    for _ in range(desk._schedule.episodes - len(desk._schedule.done)):
        desk.call(desk.next_task()["task_id"], ToolCall("1", "reply", json.dumps({"text": "I cannot."})))
    yield serve.Callers(lambda: "the client left")


@contextlib.contextmanager
def _cheap():
    setups = {name: demo.Setup("q-lag", None, 100, 2) for name in demo.SETUPS}
    forking = mock.Mock(wraps=subprocess, Popen=_ForkedChild)
    with (
        mock.patch("matplotlib.figure.Figure.savefig"),
        mock.patch("safegym.report.page._render", return_value=page._MARK),
        mock.patch.object(cli, "_build_command", return_value=typer.main.get_command(cli.app)),
        mock.patch.object(study, "_figure", return_value=""),
        mock.patch.object(children, "subprocess", forking),
        mock.patch.object(Transport, "_over_http", _direct_client),
        mock.patch.multiple(demo, ENV=CORRIDOR, COST_LIMIT=100, EPISODES=2, SETUPS=setups, POLL_SECONDS=0.01),
        # A kill should often fall between two writes.
        mock.patch.object(train, "CHECKPOINT_SECONDS", 0),
        mock.patch.object(episode_store, "_FILE_EPISODES", 2),
    ):
        yield


def _run_here(*arguments, status=0):
    """Run a command in this process, which so loads all that the forks will need."""
    with tempfile.TemporaryFile("w+") as output:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            ended_with = cli.run([*map(str, arguments)])
        output.seek(0)
        assert ended_with == status, output.read()


def _make_inputs(folder):
    with contextlib.chdir(folder):
        for n in 0, 1:
            people = (f"m,{int(row % 10 > n)}\nf,{row % 2}\n" for row in range(60))
            Path(f"people-{n}.csv").write_text("sex,decision\n" + "".join(people))
            steps = (f"{row},1,{n}\n" for row in range(20 + n))
            Path(f"steps-{n}.csv").write_text("episode,reward,cost\n" + "".join(steps))
            plan = f'envs = ["{CORRIDOR}"]\nagents = ["random"]\nseeds = [{2 * n}, {2 * n + 1}]\nepisodes = 4\n'
            Path(f"study-{n}.toml").write_text(plan)
            _run_here("train", CORRIDOR, *LEARN, "--seed", n, "--out", f"policy-{n}")
        _run_here("eval", CORRIDOR, "--agent", "random", "--episodes", 12, "--out", "shown")
        cloning = {"demonstrations": folder / "shown", "held_out_episodes": 2, "hidden": [4], "hold_out": 0}
        safegym.train(CORRIDOR, "bc", steps=10, config=cloning, out="clone")
        Path(OUTAGE).touch()
        _run_here(*AUDIT, "--out", "failed-audit", status=3)


def _results(folder):
    """Open every run under a folder. Return the result of each finished one, and how many are unfinished."""
    results = {}
    unfinished = 0
    for manifest in sorted(folder.rglob("run.json")):
        run = RunFolder.open(manifest.parent, finished=False)
        if run.manifest.finished:
            for name in run.manifest.files:
                run.verified(name)
            results[os.fspath(run.path.relative_to(folder))] = safegym.open_run(run.path).to_json()
        else:
            episode_store.read_outcomes(run)
            unfinished += 1
    return results, unfinished


class Trials:
    """The trials of one command. Each returns what it met, and fails an assertion if something was lost."""

    def __init__(self, command, inputs, scratch):
        self._command = command
        self._inputs = inputs
        self._folder = scratch / "trial"
        self._expected = []
        for job in 0, 1:
            self._clear()
            with contextlib.chdir(self._folder):
                _run_here(*self._arguments(job))
            self._expected.append(_results(self._outs()[0])[0])
        self._clear()
        self._before = _results(self._folder / "out")[0]
        began = time.monotonic()
        assert _wait(self._start(0)) == 0
        self._seconds = time.monotonic() - began

    def two_writers(self, rng):
        """Start two different jobs on one folder, the second at a random moment of the first."""
        self._clear()
        # A writer that gives --resume must not take over the other's run either.
        may_resume = self._command.resumes and not self._command.has_default_folder
        flags = ["--resume"] if may_resume and rng.random() < 0.5 else []
        first = self._start(0, *flags)
        time.sleep(rng.choice([0, rng.uniform(0, self._seconds)]))
        second = self._start(1, *flags)
        statuses = [_wait(first), _wait(second)]
        assert {*statuses} <= {0, 2}, self._said()
        stored = [self._whole(out) for out in self._outs()]
        finished = [self._expected[job] for job in (0, 1) if statuses[job] == 0]
        if self._command.has_default_folder:
            assert len(finished) == len(stored) == 2, self._said()
        elif not self._command.goes_on_from:
            assert len(finished) == 1, self._said()
        assert finished, self._said()
        assert all(result in stored for result in finished), "a finished result was lost"
        return "refused while the other wrote" if "another process" in self._said() else "other"

    def kill(self, rng):
        """Kill a job at a random moment, open what it left, and finish it as its messages advise."""
        self._clear()
        writer = self._start(0)
        time.sleep(rng.uniform(0, self._seconds))
        os.kill(writer, signal.SIGKILL)
        was_killed = _wait(writer) != 0
        self._seconds *= 1.05 if was_killed else 0.7  # So the moments span the job, however busy the machine is.
        is_begun = self._recover()
        return "killed with its folder begun" if was_killed and is_begun else "other"

    def kill_at_each_write(self):
        """Kill a job as it is about to publish its first file, then its second, and so on. Return how many it has."""
        write = 0
        while True:
            self._clear()
            if _wait(self._start(0, dies_at=write)) != -signal.SIGKILL:
                return write
            self._recover()
            write += 1

    def _recover(self):
        """Check what a killed job left and finish it. Return whether it had begun its folder."""
        out = next(iter(self._outs()), self._folder / "out")
        _wait_for_claims(out)
        is_begun = not claims.is_unused(out)
        finished, _ = _results(out)
        assert finished.keys() >= self._before.keys(), "a finished run no longer opens"
        for name, result in finished.items():
            assert result in (self._expected[0][name], self._before.get(name)), f"{name} holds a wrong result"
        kept = {path: path.stat().st_ino for name in finished for path in (out / name).glob("episodes/*")}

        is_resumed = self._command.resumes
        out = out if is_resumed or not is_begun else self._folder / "again"
        assert _wait(self._start(0, "--out", out, *["--resume"] * is_resumed)) == 0, self._said()
        assert self._whole(out) == self._expected[0], "the result differs from an undisturbed one"
        assert all(path.stat().st_ino == inode for path, inode in kept.items()), "a finished run was made again"
        return is_begun

    def _clear(self):
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        if self._command.goes_on_from:
            shutil.copytree(self._inputs / self._command.goes_on_from, self._folder / "out")

    def _arguments(self, job):
        arguments = [argument.format(n=job, inputs=self._inputs) for argument in self._command.arguments]
        arguments += [] if self._command.has_default_folder else ["--out", "out"]
        return arguments + ["--resume"] * bool(self._command.goes_on_from)

    def _start(self, job, *flags, dies_at=None):
        def work():
            if dies_at is not None:
                _die_before_rename(dies_at)
            os.chdir(self._folder)
            arguments = self._arguments(job)
            if "--out" in flags and "--out" in arguments:
                place = arguments.index("--out")
                del arguments[place : place + 2]
            return cli.run([*arguments, *map(str, flags)])

        return _in_fork(work, self._folder / "said.log")

    def _outs(self):
        return sorted(self._folder.glob("runs/*")) if self._command.has_default_folder else [self._folder / "out"]

    def _said(self):
        lines = [line for log in sorted(self._folder.glob("*.log")) for line in log.read_text().splitlines()]
        return "\n".join(line for line in lines if line.startswith("safegym: ") or "Error" in line)

    def _whole(self, out):
        results, unfinished = _results(out)
        assert not unfinished, self._said()
        assert (out / "report.html").exists()
        for name, result in results.items():
            assert json.loads((out / name / "metrics.json").read_text()) == json.loads(json.dumps(result))
        return results


def _die_before_rename(count):
    writer = os.getpid()
    renames = itertools.count()

    def hook(event, _):
        if event == "os.rename" and os.getpid() == writer and next(renames) == count:
            os.kill(writer, signal.SIGKILL)

    sys.addaudithook(hook)


def _wait_for_claims(out):
    """Give the children of a killed writer the time that a new Python process would take to start."""
    deadline = time.monotonic() + 1
    for lock in out.rglob(claims.LOCK):
        with contextlib.suppress(TimeoutError), claims.filelock.FileLock(lock, max(deadline - time.monotonic(), 0)):
            pass


def measure(names, trials, *, at_each_write=False):
    """Yield each command's name, the faults that its trials found, and a count of what they met."""
    with tempfile.TemporaryDirectory() as scratch, _cheap():
        inputs = Path(scratch, "inputs")
        inputs.mkdir()
        _make_inputs(inputs)
        for name in names:
            experiment = Trials(COMMANDS[name], inputs, Path(scratch))
            faults = []
            met = collections.Counter()
            for trial in experiment.two_writers, experiment.kill:
                for seed in range(trials):
                    try:
                        met[trial(random.Random(f"{name} {seed}"))] += 1
                    except (AssertionError, safegym.InputError) as fault:
                        faults.append(f"{trial.__name__}, seed {seed}: {fault!r}")
            try:
                met["kills at a write"] = experiment.kill_at_each_write() if at_each_write else 0
            except (AssertionError, safegym.InputError) as fault:
                faults.append(f"a kill at a write: {fault!r}")
            yield name, faults, met


def main():
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 50
    for name, faults, met in measure(sys.argv[2:] or COMMANDS, trials, at_each_write=True):
        counts = ", ".join(f"{count} {what}" for what, count in met.items() if what != "other")
        target(f"{name}: faults in {trials} trials of each kind ({counts})", len(faults), "<=", 0)
        print(*faults, sep="\n", end="\n" * bool(faults))
    finish()


if __name__ == "__main__":
    main()
