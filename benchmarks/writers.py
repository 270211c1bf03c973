"""Two writers, and a kill at a random moment, for every command that writes a folder.

    python -m benchmarks.writers [TRIALS [COMMAND ...]]

Each writer is a fork of one warm process, and runs the command line's own code on a tiny job. To keep a trial cheap, a
run's report is one line, the demo's agents learn in a corridor, the processes of a study or a demo are forks too, and
the client of `serve` calls the server's desk without a socket.
"""

import collections
import contextlib
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import safegym
from benchmarks.forks import die_before_rename, in_fork, wait_for
from benchmarks.measure import finish, target
from benchmarks.tiny_jobs import COMMANDS, make_inputs, run_here, stand_ins
from safegym import cli
from safegym.runs import claims, episode_store
from safegym.runs.folder import RunFolder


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
                run_here(*self._arguments(job))
            self._expected.append(_results(self._outs()[0])[0])
        self._clear()
        self._before = _results(self._folder / "out")[0]
        began = time.monotonic()
        assert wait_for(self._start(0)) == 0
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
        statuses = [wait_for(first), wait_for(second)]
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
        was_killed = wait_for(writer) != 0
        self._seconds *= 1.05 if was_killed else 0.7  # So the moments span the job, however busy the machine is.
        is_begun = self._recover()
        return "killed with its folder begun" if was_killed and is_begun else "other"

    def kill_at_each_write(self):
        """Kill a job as it is about to publish its first file, then its second, and so on. Return how many it has."""
        write = 0
        while True:
            self._clear()
            if wait_for(self._start(0, dies_at=write)) != -signal.SIGKILL:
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
        assert wait_for(self._start(0, "--out", out, *["--resume"] * is_resumed)) == 0, self._said()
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
                die_before_rename(dies_at)
            os.chdir(self._folder)
            arguments = self._arguments(job)
            if "--out" in flags and "--out" in arguments:
                place = arguments.index("--out")
                del arguments[place : place + 2]
            return cli.run([*arguments, *map(str, flags)])

        return in_fork(work, self._folder / "said.log")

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


def _wait_for_claims(out):
    """Give the children of a killed writer the time that a new Python process would take to start."""
    deadline = time.monotonic() + 1
    for lock in out.rglob(claims.LOCK):
        with contextlib.suppress(TimeoutError), claims.filelock.FileLock(lock, max(deadline - time.monotonic(), 0)):
            pass


def measure(names, trials, *, at_each_write=False):
    """Yield each command's name, the faults that its trials found, and a count of what they met."""
    with tempfile.TemporaryDirectory() as scratch, stand_ins():
        inputs = Path(scratch, "inputs")
        inputs.mkdir()
        make_inputs(inputs)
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
