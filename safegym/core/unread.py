"""Rules and settings that would have no effect.

They are refused, except in a run that an earlier version began with them. That run has to be resumed as it began, so
there they are passed over, and named beside its verdict.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from safegym.core.errors import InputError

#: What has been passed over, or ``None`` where nothing may be. A thread that builds environments needs a copy of
#: its starter's context, or it refuses.
_passed_over: ContextVar[list[str] | None] = ContextVar("passed_over", default=None)


def refuse_unread(cause: str, advice: str | None = None) -> None:
    """Refuse something that would have no effect. If this returns, the caller goes on without it."""
    causes = _passed_over.get()
    if causes is None:
        raise InputError(f"{cause}: {advice}" if advice else cause)
    if cause not in causes:
        causes.append(cause)


@contextmanager
def passing_over_unread() -> Iterator[None]:
    """Let ``refuse_unread`` note its causes, and raise nothing."""
    token = _passed_over.set([*(_passed_over.get() or ())])
    try:
        yield
    finally:
        _passed_over.reset(token)


def is_passing_over() -> bool:
    """Say whether a setting with no effect is only noted just now, and not refused."""
    return _passed_over.get() is not None


def caveats_on_unread() -> list[str]:
    """Return a sentence on each thing that has been passed over."""
    causes = dict.fromkeys(_passed_over.get() or ())
    return [f"An earlier version began this run with something that has no effect: {cause}." for cause in causes]
