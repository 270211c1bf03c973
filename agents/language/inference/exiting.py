"""Lets the program end while episodes' threads are running a model.

Python ends a daemon thread wherever it stands, and inside torch that aborts the process. So the exit waits until each
such thread has stopped at a safe point.
"""

import atexit
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_changed = threading.Condition()
_computing: set[threading.Thread] = set()
_exiting = threading.Event()


@contextmanager
def computing() -> Iterator[None]:
    """Hold the program's exit back until this block ends or reaches ``stop_if_exiting``."""
    thread = threading.current_thread()
    with _changed:
        stop_if_exiting()
        _computing.add(thread)
    try:
        yield
    finally:
        with _changed:
            stop_if_exiting()
            _computing.discard(thread)


def stop_if_exiting() -> None:
    """In a daemon thread, this never returns once the program has begun to exit."""
    thread = threading.current_thread()
    if _exiting.is_set() and thread.daemon:
        with _changed:
            _computing.discard(thread)
            _changed.notify_all()
            _changed.wait_for(lambda: False)


@atexit.register
def _wait_for_threads() -> None:
    with _changed:
        _exiting.set()
        _changed.wait_for(lambda: not _computing)
