"""Keeps the process's standard output for a protocol."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import TextIO

_STDOUT = 1
_STDERR = 2


@dataclass
class Wire:
    """The only way to the real standard output.

    Attributes:
        in_use: Whether a client is served on it.
    """

    stream: TextIO
    in_use: bool = False


@contextmanager
def reserved_stdout() -> Iterator[Wire]:
    """Send whatever Python, compiled code or a child process prints to stderr, and yield the real stdout.

    Once the wire has been in use, stdout is not given back: buffers and exit handlers may still write to it, and the
    client would read that.
    """
    wire = Wire(open(os.dup(_STDOUT), "w", encoding="utf-8", newline="\n"))  # noqa: SIM115
    os.dup2(_STDERR, _STDOUT)
    try:
        with redirect_stdout(sys.stderr):
            yield wire
    finally:
        sys.stdout.flush()
        if not wire.in_use:
            os.dup2(wire.stream.fileno(), _STDOUT)
            wire.stream.close()
