"""Randomness that protects data."""

import math
import os

import numpy as np
from scipy.special import ndtri

from safegym.core.types import Array

Seed = int | list[int] | None


class Noise:
    """From the operating system's secure source. A ``seed`` makes it repeatable, and so protects nothing."""

    def __init__(self, seed: Seed = None) -> None:
        self.bytes = os.urandom if seed is None else np.random.default_rng(seed).bytes

    def uniform(self, *shape: int) -> Array:
        """Strictly between 0 and 1."""
        words = np.frombuffer(self.bytes(8 * math.prod(shape)), np.uint64).reshape(shape)
        return ((words >> np.uint64(12)) + 0.5) * 2.0**-52

    def normal(self, *shape: int) -> Array:
        return ndtri(self.uniform(*shape))

    def laplace(self, *shape: int) -> Array:
        return np.log(self.uniform(*shape) / self.uniform(*shape))

    def choice(self, logits: Array) -> int:
        """An index, with chances in proportion to ``exp(logits)``."""
        return int(np.argmax(logits - logits.max() - np.log(-np.log(self.uniform(len(logits))))))
