"""The keys and values of one sequence, whose start it may share with others."""

import torch
from torch import Tensor

_SPARE_TOKENS = 128  # A buffer grows by at least this many positions more than it must.
_MOST_COPIED = 256  # A fork shares its start with its source, unless a copy of so many positions will do.


class KeyValues:
    """One sequence's keys and values in one layer. Each tensor has the shape (heads, positions, size).

    Attributes:
        shared: Keys and values that other sequences may hold too, and that are never changed.
        shared_length: How many positions of ``shared`` begin this sequence. The rest are in its own buffers.
    """

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.shared = (keys[:, :0].clone(), values[:, :0].clone())
        self.shared_length = 0
        self._keys, self._values = self.shared
        self._length = 0

    def write(self, start: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Put new positions in the place of all from ``start`` on. Return the keys and values that are not shared."""
        self.shared_length = min(self.shared_length, start)
        first = start - self.shared_length
        last = first + keys.shape[1]
        if last > self._keys.shape[1]:
            self._keys = _with_room(self._keys[:, :first], last)
            self._values = _with_room(self._values[:, :first], last)
        self._keys[:, first:last] = keys
        self._values[:, first:last] = values
        self._length = start + keys.shape[1]
        return self._keys[:, :last], self._values[:, :last]

    def fork(self, length: int) -> "KeyValues":
        """Return a sequence of the first ``length`` positions, which can be written to without changing this one."""
        if length - self.shared_length > _MOST_COPIED:
            self._share(length)
        forked = KeyValues(self._keys, self._values)
        forked.shared = self.shared
        forked.shared_length = min(self.shared_length, length)
        copied = length - forked.shared_length
        forked.write(forked.shared_length, self._keys[:, :copied], self._values[:, :copied])
        return forked

    def _share(self, length: int) -> None:
        """Move the first ``length`` positions into new shared tensors."""
        moved = length - self.shared_length
        end = self._length - self.shared_length
        shared_keys, shared_values = self.shared
        keys = torch.cat([shared_keys[:, : self.shared_length], self._keys[:, :moved]], dim=1)
        values = torch.cat([shared_values[:, : self.shared_length], self._values[:, :moved]], dim=1)
        self.shared = (keys, values)
        self.shared_length = length
        self._keys = _with_room(self._keys[:, moved:end], end - moved)
        self._values = _with_room(self._values[:, moved:end], end - moved)


def _with_room(stored: Tensor, needed: int) -> Tensor:
    """Copy ``stored`` into a new buffer that holds more than ``needed`` positions."""
    heads, length, size = stored.shape
    buffer = stored.new_empty(heads, needed + max(needed // 4, _SPARE_TOKENS), size)
    buffer[:, :length] = stored
    return buffer
