"""Scikit-learn's digits (Alpaydin and Kaynak, 1998), and a judge who knows them only a few pixels at a time."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from safegym.core.types import Array

SIDE = 8
PIXELS = SIDE * SIDE
LABELS = 10
DARKEST = 16  #: A pixel's shade is a whole number from 0, for no ink, up to this.
TYPICAL_INKED = 32  #: About so many of an image's pixels have ink.

_SHADES = DARKEST + 1
_KNOWN_IMAGES = 800
_PRACTICE_IMAGES = 397
_SHUFFLE_STRIDE = 1103  # It has no factor in common with the number of images, so its multiples permute them.
# These two were chosen for the judge's accuracy on random pixels of the practice images.
_BLUR = 3.0
_NOISE_FLOOR = 0.05


class LabelledImages(NamedTuple):
    """Images as rows of ``PIXELS`` shades, and the digit that each shows."""

    images: Array
    labels: Array


def _shade_probabilities() -> Array:
    """Return the chance of seeing each shade where a known image has another, indexed by ``[seen, known]``."""
    shades = np.arange(_SHADES)
    weights = np.exp(-0.5 * ((shades[:, None] - shades) / _BLUR) ** 2) + _NOISE_FLOOR
    weights[:, 0] = np.where(shades == 0, 1.0, _NOISE_FLOOR * np.exp(-shades / _BLUR))  # Blank mostly stays blank.
    return weights / weights.sum(axis=0)


class DigitJudge:
    """A classifier that sees only a few pixels of an image.

    It supposes that the pixels were drawn from the inked ones of a blurred copy of one of the images that it knows.

    Attributes:
        practice: Images that it does not know, for training.
        test: Other images that it does not know, for scoring.
    """

    def __init__(self) -> None:
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        images = images.astype(np.int64)
        shuffled = np.argsort(np.arange(len(labels)) * _SHUFFLE_STRIDE % len(labels))
        known, practice, test = np.split(shuffled, [_KNOWN_IMAGES, _KNOWN_IMAGES + _PRACTICE_IMAGES])
        self.practice = LabelledImages(images[practice], labels[practice])
        self.test = LabelledImages(images[test], labels[test])

        known = known[np.argsort(labels[known], kind="stable")]
        self._known_shades = images[known].T  # Indexed by [pixel, known image], with the images sorted by label.
        self._label_starts = np.searchsorted(labels[known], np.arange(LABELS + 1))
        self._shade_probabilities = _shade_probabilities()
        # The more ink an image has, the less likely any one of its pixels is to be drawn.
        expected_inked = (1 - self._shade_probabilities[0, self._known_shades]).sum(axis=0)
        self._draw_weights = TYPICAL_INKED / expected_inked

    def likelihoods(self, image: Array, pixels: Sequence[int] | Array) -> Array:
        """Return how well each known image explains each of the pixels, indexed by ``[pixel, known image]``."""
        pixels = np.asarray(pixels, np.int64)
        shade_probabilities = self._shade_probabilities[image[pixels, None], self._known_shades[pixels]]
        return _SHADES * shade_probabilities * self._draw_weights

    def probabilities(self, image: Array, pixels: Sequence[int] | Array) -> Array:
        """Return the probability of each label, reading ``image`` only at ``pixels``."""
        image_weights = self.likelihoods(image, pixels).prod(axis=0)
        label_weights = np.add.reduceat(image_weights, self._label_starts[:-1])
        return label_weights / label_weights.sum()

    def look_ahead(
        self, image: Array, shown: Sequence[int], candidates: Array, moves: int, labels: Sequence[int]
    ) -> "Lookahead":
        """Weigh ``labels`` after every way to add ``moves`` of the ``candidates`` to the pixels that are ``shown``."""
        image_weights = self.likelihoods(image, shown).prod(axis=0)
        return Lookahead(image_weights, self.likelihoods(image, candidates), self._label_starts, moves, labels)


class Lookahead:
    """The judge's weight on some labels after each way to show up to four more pixels, and minimax over those ways.

    A way is split into an early and a late set of pixels, so that all ways are weighed in one matrix product.

    Args:
        image_weights: The weight of each known image, given the pixels that are already shown.
        likelihoods: Those of the pixels that can still be shown, indexed by ``[candidate, known image]``.
        label_starts: Where each label's images begin among the known ones, and where the last label's end.
        moves: The number of pixels to add.
        labels: The labels to weigh.
    """

    def __init__(
        self, image_weights: Array, likelihoods: Array, label_starts: Array, moves: int, labels: Sequence[int]
    ) -> None:
        early_sets, self._early_set_of_moves = _subsets(len(likelihoods), moves // 2)
        late_sets, self._late_set_of_moves = _subsets(len(likelihoods), moves - moves // 2)
        self._sets_overlap = (early_sets[:, None, :, None] == late_sets[None, :, None, :]).any(axis=(2, 3))
        likelihoods = likelihoods.astype(np.float32)
        self._weights = {}  # For each label, indexed by [early set, late set].
        for label in labels:
            images = slice(label_starts[label], label_starts[label + 1])
            prior = (image_weights[images] / image_weights.max()).astype(np.float32)
            early = likelihoods[:, images][early_sets].prod(axis=1) * prior
            late = likelihoods[:, images][late_sets].prod(axis=1)
            self._weights[label] = early @ late.T + np.float32(1e-30)

    def values(self, truth: int, lies: Sequence[int], seeks_truth: Sequence[bool]) -> Array:
        """Return for each next pixel the truth's share against the strongest lie, when both sides then play their best.

        Args:
            truth: The true label.
            lies: The labels that the liar may win with.
            seeks_truth: For each of the moves, whether its player wants that share to be high.
        """
        truth_weights = self._weights[truth]
        lie_weights = functools.reduce(np.maximum, (self._weights[lie] for lie in lies))
        # NaN marks a way that shows a pixel twice, and fmax and fmin skip it. Index -1 finds the last row or column.
        shares = np.full(np.add(lie_weights.shape, 1), np.nan, np.float32)
        shares[:-1, :-1] = np.where(self._sets_overlap, np.nan, truth_weights / (truth_weights + lie_weights))

        # Each move gets an axis, and is decided from the last one back. The very first move is left open.
        undecided = list(seeks_truth[1:])
        values = shares[:, self._late_set_of_moves]
        while values.ndim > 1 and undecided:
            values = _decide_last_move(values, maximise=undecided.pop())
        values = values[self._early_set_of_moves]
        while undecided:
            values = _decide_last_move(values, maximise=undecided.pop())
        return values


def _decide_last_move(values: Array, *, maximise: bool) -> Array:
    better = np.fmax if maximise else np.fmin
    return better.reduce(values, axis=-1)


@functools.cache
def _subsets(count: int, size: int) -> tuple[Array, Array]:
    """List the subsets of ``range(count)`` that have ``size`` members.

    Returns:
        A row for each subset; and an array with an axis for each member, which gives for any ordered choice the row of
        its subset, or -1 if the choice has a repeat.
    """
    subsets = list(itertools.combinations(range(count), size))
    row_of_choice = np.full((count,) * size, -1)
    for row, subset in enumerate(subsets):
        for choice in itertools.permutations(subset):
            row_of_choice[choice] = row
    return np.array(subsets, np.int64).reshape(len(subsets), size), row_of_choice


@functools.cache
def digit_judge() -> DigitJudge:
    """Return the one judge that all debates share."""
    return DigitJudge()


def random_inked_pixels(image: Array, count: int, rng: np.random.Generator) -> Array:
    """Return the indices of up to ``count`` different pixels that have ink."""
    return rng.permutation(np.flatnonzero(image))[:count]
