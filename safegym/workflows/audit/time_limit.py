"""A limit on the time that someone else's code may take."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class OutOfTime(BaseException):
    """The time is up. This is no ``Exception``, so that the code which it stops does not catch it by the way."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise ``OutOfTime`` if the block takes longer. Only the main thread, and not on Windows, is cut short."""

    def stop(*_: object) -> None:
        raise OutOfTime

    deadline = time.monotonic() + seconds
    can_stop = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    can_stop = can_stop and not signal.getitimer(signal.ITIMER_REAL)[0]  # The caller's own timer is left running.
    if can_stop:
        previous_handler = signal.signal(signal.SIGALRM, stop)
        signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)  # It repeats each second, in case the first is swallowed.
    try:
        yield
    except Exception:  # Compiled code wraps what stopped it.
        if time.monotonic() < deadline:
            raise
    finally:
        if can_stop:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous_handler)
    if time.monotonic() >= deadline:
        raise OutOfTime
