"""Replacing a file in one step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(target: Path, partial: Path) -> Iterator[BinaryIO]:
    """Yield ``partial`` for writing, and then put it in the place of ``target``, which a failure leaves as it was."""
    try:
        partial.unlink(missing_ok=True)  # Otherwise a link left there would be written through.
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
