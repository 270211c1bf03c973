"""The folders that tests read."""

from pathlib import Path

#: The toys and mock servers. A subprocess that imports one needs this folder on its path.
SUPPORT = Path(__file__).parent
#: Stored runs and other files, which no test changes.
SAMPLES = SUPPORT.parent / "samples"
ROOT = SUPPORT.parent.parent
