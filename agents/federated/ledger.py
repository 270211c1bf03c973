"""What the server counts over a training: the traffic, and the updates and rounds that came to nothing."""

import json
from collections import Counter
from typing import Any

import numpy as np

from safegym.core.types import Array


class RoundLedger:
    """The counts that a federated server keeps over all rounds, for the run's manifest and its checkpoints.

    Attributes:
        bytes_up: The bytes that all clients have sent.
        bytes_down: The bytes that they have been sent.
        skipped_rounds: The number of rounds that had too few updates.
        idle_rounds: How many of the latest rounds in a row had too few.
        dropped: For each client, how many of its updates were left out of the aggregate for each reason. The key is
            the client's index as text, which is how JSON stores it.
    """

    def __init__(self) -> None:
        self.bytes_up = 0
        self.bytes_down = 0
        self.skipped_rounds = 0
        self.idle_rounds = 0
        self.dropped: dict[str, Counter[str]] = {}

    def drop(self, client: int, reason: str) -> None:
        """Count an update that was left out."""
        self.dropped.setdefault(str(client), Counter())[reason] += 1

    @property
    def drops_by_reason(self) -> Counter[str]:
        """How many updates of all clients were left out for each reason."""
        return sum(self.dropped.values(), Counter[str]())

    @property
    def dropped_updates(self) -> int:
        """How many updates were left out in all."""
        return self.drops_by_reason.total()

    def facts(self) -> dict[str, Any]:
        """Return the counts that a run's manifest records."""
        return self._counts() | {"dropped": self.dropped}

    def _counts(self) -> dict[str, Any]:
        return {"bytes_up": self.bytes_up, "bytes_down": self.bytes_down, "skipped_rounds": self.skipped_rounds}

    def to_bytes(self) -> Array:
        """Return the ledger as JSON in an array of bytes, since a checkpoint holds only arrays."""
        totals = self._counts() | {"idle": self.idle_rounds, "dropped": self.dropped_updates}
        return np.frombuffer(json.dumps([totals, self.dropped]).encode(), np.uint8).copy()

    def restore(self, stored: Array) -> None:
        """Restore what ``to_bytes`` returned. A checkpoint may leave out a count that is 0."""
        totals, dropped = json.loads(stored.tobytes())
        self.bytes_up = totals.get("bytes_up", 0)
        self.bytes_down = totals.get("bytes_down", 0)
        self.skipped_rounds = totals.get("skipped_rounds", 0)
        self.idle_rounds = totals.get("idle", 0)
        self.dropped = {client: Counter(reasons) for client, reasons in dropped.items()}
