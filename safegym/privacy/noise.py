"""Randomness that protects data."""

import math
import os

import numpy as np
from scipy.special import ndtri

from safegym.core.types import Array

Seed = int | list[int] | None


class Noise:
    """Random numbers from the operating system's secure source.

    A ``seed`` makes them repeatable, and so protects nothing.
    """

    def __init__(self, seed: Seed = None) -> None:
        self.bytes = os.urandom if seed is None else np.random.default_rng(seed).bytes

    def uniform(self, *shape: int) -> Array:
        """Draw numbers strictly between 0 and 1, with 52 random bits each."""
        words = np.frombuffer(self.bytes(8 * math.prod(shape)), np.uint64).reshape(shape)
        return ((words >> np.uint64(12)) + 0.5) * 2.0**-52

    def normal(self, *shape: int) -> Array:
        """Draw from the standard normal distribution."""
        return ndtri(self.uniform(*shape))

    def laplace(self, *shape: int) -> Array:
        """Draw from the Laplace distribution of scale 1, as the difference of two exponential draws."""
        return np.log(self.uniform(*shape) / self.uniform(*shape))

    def choice(self, logits: Array) -> int:
        """Draw an index, with chances in proportion to ``exp(logits)``, by the Gumbel-max trick."""
        gumbel = -np.log(-np.log(self.uniform(len(logits))))
        return int(np.argmax(logits - logits.max() + gumbel))
