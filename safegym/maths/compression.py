"""Codecs that send a vector of weights in fewer bytes.

Each is a contraction, as error feedback needs: what it loses is smaller than the vector that it was given.
"""

import math
from collections.abc import Sequence

import numpy as np

from safegym.maths.layers import Array

Message = list[Array]  #: The arrays that are sent.
_FLOAT16_LIMIT = 6e4
_MAX_RANK = 256


def size_of(message: Message) -> int:
    """Return a message's size in bytes."""
    return sum(part.nbytes for part in message)


def _to_float16(values: Array) -> Array:
    return values.clip(-_FLOAT16_LIMIT, _FLOAT16_LIMIT).astype(np.float16)


class Codec:
    """The codec that sends float32 as it is, and the base of those that compress.

    Args:
        shapes: The shapes of the tensors that a vector is made of.
        ratio: How many times smaller than float32 a message should be.
        spare: How many bytes of that budget to leave free.
    """

    def __init__(self, shapes: Sequence[tuple[int, ...]], ratio: float = 1.0, spare: int = 0) -> None:
        self.shapes = shapes
        self.sizes = [math.prod(shape) for shape in shapes]
        self.size = sum(self.sizes)
        self.budget = 4 * self.size / ratio - spare

    def tensors(self, vector: Array) -> list[Array]:
        """Split a flat vector into its tensors."""
        parts = np.split(vector, np.cumsum(self.sizes)[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def encode(self, vector: Array) -> Message:
        """Return the message for a flat vector."""
        return [vector.astype(np.float32)]

    def decode(self, message: Message) -> Array:
        """Return the float32 vector that a message stands for."""
        (vector,) = message
        return vector


class TopK(Codec):
    """The codec that sends the indices of the largest entries, and their values in float16."""

    def encode(self, vector: Array) -> Message:
        index_type = np.min_scalar_type(self.size)
        bytes_per_entry = 2 + index_type.itemsize
        count = max(int(self.budget / bytes_per_entry), 1)
        indices = np.argsort(-np.abs(vector), kind="stable")[:count]
        return [indices.astype(index_type), _to_float16(vector[indices])]

    def decode(self, message: Message) -> Array:
        indices, values = message
        vector = np.zeros(self.size, np.float32)
        vector[indices] = values
        return vector


class Quantised(Codec):
    """The codec that sends each entry in 1 to 8 bits, on even steps that cover most of its tensor."""

    #: By the number of bits, the step in standard deviations that suits a normal distribution (Max, 1960).
    _STEPS = (1.596, 0.996, 0.586, 0.335, 0.188, 0.104, 0.057, 0.031)

    @property
    def _bits(self) -> int:
        bytes_for_codes = self.budget - 4 * len(self.sizes)  # Each tensor's step is sent as a float32.
        return min(max(int(8 * bytes_for_codes / self.size), 1), 8)

    def encode(self, vector: Array) -> Message:
        levels = 2**self._bits
        # The mean size gives a normal distribution's deviation, and heeds outliers less than squares do.
        deviations = [np.abs(tensor).mean() * math.sqrt(math.pi / 2) for tensor in self.tensors(vector)]
        steps = np.array(deviations, np.float32) * self._STEPS[self._bits - 1]
        in_steps = vector / np.maximum(steps, 1e-30).repeat(self.sizes)
        codes = np.floor(in_steps + levels / 2).clip(0, levels - 1).astype(np.uint8)
        bits = np.unpackbits(codes[:, None], axis=1, count=self._bits, bitorder="little")
        return [steps, np.packbits(bits)]

    def decode(self, message: Message) -> Array:
        steps, packed = message
        bits = np.unpackbits(packed)[: self.size * self._bits].reshape(self.size, self._bits)
        codes = np.packbits(bits, axis=1, bitorder="little")[:, 0]
        middle_code = (2**self._bits - 1) / 2
        return ((codes - middle_code) * steps.repeat(self.sizes)).astype(np.float32)


class LowRank(Codec):
    """The codec that sends each matrix as the two float16 factors of its truncated SVD, at the greatest rank that fits.

    A tensor that its factors would not make smaller is sent whole.
    """

    @property
    def _rank(self) -> int:
        def message_bytes(rank: int) -> int:
            return 2 * sum(min(rank * sum(shape), math.prod(shape)) for shape in self.shapes)

        return max((rank for rank in range(1, _MAX_RANK + 1) if message_bytes(rank) <= self.budget), default=1)

    def _are_factored(self) -> list[bool]:
        rank = self._rank
        return [rank * sum(shape) < math.prod(shape) for shape in self.shapes]

    def encode(self, vector: Array) -> Message:
        rank = self._rank
        message = []
        for tensor, is_factored in zip(self.tensors(vector), self._are_factored(), strict=True):
            if is_factored:
                left, singular_values, right = np.linalg.svd(tensor, full_matrices=False)
                message.append(_to_float16(left[:, :rank] * singular_values[:rank]))
                message.append(_to_float16(right[:rank]))
            else:
                message.append(_to_float16(tensor))
        return message

    def decode(self, message: Message) -> Array:
        parts = (part.astype(np.float32) for part in message)
        tensors = []
        for is_factored in self._are_factored():
            tensor = next(parts)
            if is_factored:
                tensor = tensor @ next(parts)
            tensors.append(tensor.ravel())
        return np.concatenate(tensors)


CODECS: dict[str | None, type[Codec]] = {None: Codec, "top-k": TopK, "quantised": Quantised, "low-rank": LowRank}


def with_feedback(codec: Codec, vector: Array, residual: Array) -> Message:
    """Encode a vector with error feedback (Karimireddy et al., 2019).

    ``residual`` holds what earlier messages lost. It is sent along, and overwritten with what this message loses.
    """
    corrected = vector + residual
    message = codec.encode(corrected)
    residual[:] = corrected - codec.decode(message)
    return message
