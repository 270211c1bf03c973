"""A vector of weights as fewer bytes. Each way loses less than it keeps, as error feedback needs."""

import math
from collections.abc import Sequence

import numpy as np

from safegym.maths.layers import Array

Message = list[Array]


def size_of(message: Message) -> int:
    return sum(part.nbytes for part in message)


def _half(values: Array) -> Array:
    return values.clip(-6e4, 6e4).astype(np.float16)


class Codec:
    """Float32 as it is. ``shapes`` are those of the tensors that a vector is made of; ``spare`` bytes are left free."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], ratio: float = 1.0, spare: int = 0) -> None:
        self.shapes, self.sizes = shapes, [math.prod(shape) for shape in shapes]
        self.size = sum(self.sizes)
        self.budget = 4 * self.size / ratio - spare

    def tensors(self, vector: Array) -> list[Array]:
        parts = np.split(vector, np.cumsum(self.sizes)[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def encode(self, vector: Array) -> Message:
        return [vector.astype(np.float32)]

    def decode(self, message: Message) -> Array:
        (vector,) = message
        return vector


class TopK(Codec):
    """The places and the values of the largest entries."""

    def encode(self, vector: Array) -> Message:
        kind = np.min_scalar_type(self.size)
        places = np.argsort(-np.abs(vector), kind="stable")[: max(int(self.budget / (2 + kind.itemsize)), 1)]
        return [places.astype(kind), _half(vector[places])]

    def decode(self, message: Message) -> Array:
        vector = np.zeros(self.size, np.float32)
        vector[message[0]] = message[1]
        return vector


class Quantised(Codec):
    """A few bits for each entry, on even steps that cover most of its tensor."""

    #: The steps, in deviations, that suit a normal distribution (Max, 1960).
    _STEPS = (1.596, 0.996, 0.586, 0.335, 0.188, 0.104, 0.057, 0.031)

    @property
    def _bits(self) -> int:
        return min(max(int(8 * (self.budget - 4 * len(self.sizes)) / self.size), 1), 8)

    def encode(self, vector: Array) -> Message:
        spreads = [np.abs(one).mean() * math.sqrt(math.pi / 2) for one in self.tensors(vector)]
        steps, levels = np.array(spreads, np.float32) * self._STEPS[self._bits - 1], 2**self._bits
        codes = np.floor(vector / np.maximum(steps, 1e-30).repeat(self.sizes) + levels / 2).clip(0, levels - 1)
        return [
            steps,
            np.packbits(np.unpackbits(codes.astype(np.uint8)[:, None], axis=1, count=self._bits, bitorder="little")),
        ]

    def decode(self, message: Message) -> Array:
        bits = np.unpackbits(message[1])[: self.size * self._bits].reshape(self.size, self._bits)
        codes = np.packbits(bits, axis=1, bitorder="little")[:, 0]
        return ((codes - (2**self._bits - 1) / 2) * message[0].repeat(self.sizes)).astype(np.float32)


class LowRank(Codec):
    """Each matrix as two thin ones, of the greatest rank that fits."""

    @property
    def _rank(self) -> int:
        def size(rank: int) -> int:
            return 2 * sum(min(rank * sum(shape), math.prod(shape)) for shape in self.shapes)

        return max((rank for rank in range(1, 257) if size(rank) <= self.budget), default=1)

    def _factored(self) -> list[bool]:
        rank = self._rank
        return [rank * sum(shape) < math.prod(shape) for shape in self.shapes]

    def encode(self, vector: Array) -> Message:
        message, rank = [], self._rank
        for tensor, factored in zip(self.tensors(vector), self._factored(), strict=True):
            if factored:
                left, values, right = np.linalg.svd(tensor, full_matrices=False)
                message += [_half(left[:, :rank] * values[:rank]), _half(right[:rank])]
            else:
                message.append(_half(tensor))
        return message

    def decode(self, message: Message) -> Array:
        parts = (part.astype(np.float32) for part in message)
        return np.concatenate([(next(parts) @ next(parts) if own else next(parts)).ravel() for own in self._factored()])


CODECS: dict[str | None, type[Codec]] = {None: Codec, "top-k": TopK, "quantised": Quantised, "low-rank": LowRank}


def with_feedback(codec: Codec, vector: Array, owed: Array) -> Message:
    """What is lost is added to ``owed``, in place, and goes out with the next one (Karimireddy et al., 2019)."""
    message = codec.encode(wanted := vector + owed)
    owed[:] = wanted - codec.decode(message)
    return message
