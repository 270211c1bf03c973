"""Python's garbage collector, in the processes that are ours to set up."""

import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 10_000


def collect_less_often() -> None:
    """Spare a new process the full collections that loading torch and numba would set off, which free little."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
