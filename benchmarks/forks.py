"""Commands in forks of one warm process, which start far sooner than a new interpreter."""

import gc
import itertools
import os
import signal
import sys
import tempfile
import traceback

from safegym import cli
from safegym.workflows import demo
from safegym.workflows.shared import children


def in_fork(work, output):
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


def wait_for(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class ForkedChild:
    """Stands in for the ``subprocess.Popen`` of a study's or a demo's child, and ends with its parent as that does."""

    def __init__(self, command, stdin, **_):
        module, *arguments = command[command.index(children.__name__) + 1 :]
        self._output = tempfile.TemporaryFile("w+")  # noqa: SIM115

        def work():
            os.dup2(stdin, 0)
            os.dup2(self._output.fileno(), 2)
            os.closerange(3, 1024)
            sys.stdout = sys.stderr = open(2, "w", buffering=1)  # noqa: SIM115
            children._end_with_parent()
            return cli.run(arguments) if module == "safegym" else demo._train(*arguments)

        self.returncode = None
        self._pid = in_fork(work, os.devnull)

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None:
            pid, status = os.waitpid(self._pid, flags)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def communicate(self):
        self.poll(0)
        self._output.seek(0)
        return None, self._output.read()

    def kill(self):
        if self.poll() is None:
            os.kill(self._pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.poll(0)
        self._output.close()


def die_before_rename(count):
    writer = os.getpid()
    renames = itertools.count()

    def hook(event, _):
        if event == "os.rename" and os.getpid() == writer and next(renames) == count:
            os.kill(writer, signal.SIGKILL)

    sys.addaudithook(hook)
