"""Child processes that end with their parent, however that ends. An orphan would hold on to its run's folder.

A child is started as ``python -m safegym.workflows.shared.children MODULE ARGUMENT...``.
"""

import ctypes
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from safegym.workflows.shared.collector import collect_less_often

_PR_SET_PDEATHSIG = 1


@contextmanager
def child_process(module: str, arguments: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """Run a module as ``python -m`` would, until the block is left or this thread is gone.

    The child's standard input is a pipe to which nothing is written. It closes when this process dies.
    """
    # -P: a file in the user's folder must not stand in for a module of ours.
    command = [sys.executable, "-P", "-m", __name__, module, *arguments]
    read_end, write_end = os.pipe()
    try:
        with subprocess.Popen(command, stdin=read_end, text=True, errors="replace", **options) as process:
            try:
                yield process
            finally:
                process.kill()
    finally:
        os.close(read_end)
        os.close(write_end)


def _end_with_parent() -> None:
    """Exit as soon as the pipe on standard input closes. The module that is run gets an empty input instead."""
    if sys.platform == "linux":  # The kernel also ends a child that is in compiled code, where no other thread runs.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    lifeline = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    """In the child, tie this process to its parent, and then run the module that the first argument names."""
    _end_with_parent()
    collect_less_often()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
