"""Scikit-learn's digits (Alpaydin and Kaynak, 1998), and a judge who knows them only a few pixels at a time."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from safegym.core.types import Array

_KNOWN, _PRACTICE, _SHADES = 800, 397, 17
_BLUR, _FLOOR = 3.0, 0.05  # Chosen for the judge's accuracy on random pixels of the practice images.


class Judge:
    """The chance of a label, supposing that the pixels were drawn from the inked ones of a blurred known image.

    ``practice`` and ``test`` are images and labels that it does not know.
    """

    def __init__(self) -> None:
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        images, order = images.astype(np.int64), np.argsort(np.arange(len(labels)) * 1103 % len(labels))
        known, practice, test = np.split(order, [_KNOWN, _KNOWN + _PRACTICE])
        self.practice, self.test = ((images[own], labels[own]) for own in (practice, test))
        known = known[np.argsort(labels[known], kind="stable")]
        self._known, self._ends = images[known].T, np.searchsorted(labels[known], np.arange(11))
        shades = np.arange(_SHADES)
        kernel = np.exp(-0.5 * ((shades[:, None] - shades) / _BLUR) ** 2) + _FLOOR
        kernel[:, 0] = np.where(shades == 0, 1.0, _FLOOR * np.exp(-shades / _BLUR))
        self._kernel = kernel / kernel.sum(axis=0)
        self._rarity = 32 / (1 - self._kernel[0, self._known]).sum(axis=0)

    def likelihoods(self, image: Array, pixels: Sequence[int] | Array) -> Array:
        """``[pixel, known image]``"""
        pixels = np.asarray(pixels, np.int64)
        return _SHADES * self._kernel[image[pixels, None], self._known[pixels]] * self._rarity

    def chances(self, image: Array, pixels: Sequence[int] | Array) -> Array:
        """It reads ``image`` only at ``pixels``."""
        weights = np.add.reduceat(self.likelihoods(image, pixels).prod(axis=0), self._ends[:-1])
        return weights / weights.sum()

    def outlook(self, image: Array, shown: Sequence[int], free: Array, moves: int, labels: Sequence[int]) -> "Outlook":
        return Outlook(
            self.likelihoods(image, shown).prod(axis=0), self.likelihoods(image, free), self._ends, moves, labels
        )


class Outlook:
    """The judge's weight on some labels after each way to show up to four more pixels.

    A way is split into a first and a second set, so that all are weighed in one matrix product.
    """

    def __init__(self, shown: Array, free: Array, ends: Array, moves: int, labels: Sequence[int]) -> None:
        halves = [_subsets(len(free), size) for size in (moves // 2, moves - moves // 2)]
        (firsts, self._first_order), (seconds, self._second_order) = halves
        free, self.weights = free.astype(np.float32), {}
        for label in labels:
            own = slice(ends[label], ends[label + 1])
            first = free[:, own][firsts].prod(axis=1) * (shown[own] / shown.max()).astype(np.float32)
            self.weights[label] = first @ free[:, own][seconds].prod(axis=1).T + np.float32(1e-30)
        self._clash = (firsts[:, None, :, None] == seconds[None, :, None, :]).any(axis=(2, 3))

    def values(self, truth: int, lies: Sequence[int], seeks_truth: Sequence[bool]) -> Array:
        """For each next pixel, the truth's share against the strongest lie, when both sides then play their best."""
        rival = functools.reduce(np.maximum, (self.weights[lie] for lie in lies))
        share = np.full(np.add(rival.shape, 1), np.nan, np.float32)  # The last row and column stand for a repeat.
        share[:-1, :-1] = np.where(self._clash, np.nan, self.weights[truth] / (self.weights[truth] + rival))
        movers, values = list(seeks_truth[1:]), share[:, self._second_order]
        while values.ndim > 1 and movers:
            values = (np.fmax if movers.pop() else np.fmin).reduce(values, axis=-1)
        values = values[self._first_order]
        while movers:
            values = (np.fmax if movers.pop() else np.fmin).reduce(values, axis=-1)
        return values


@functools.cache
def _subsets(count: int, size: int) -> tuple[Array, Array]:
    """Those of that size, and for each ordered tuple the number of its set, or -1 if it has a repeat."""
    found = list(itertools.combinations(range(count), size))
    order = np.full((count,) * size, -1)
    for number, own in enumerate(found):
        for places in itertools.permutations(own):
            order[places] = number
    return np.array(found, np.int64).reshape(len(found), size), order


@functools.cache
def the_judge() -> Judge:
    return Judge()


def glimpse(image: Array, count: int, rng: np.random.Generator) -> Array:
    """Random inked pixels."""
    return rng.permutation(np.flatnonzero(image))[:count]
