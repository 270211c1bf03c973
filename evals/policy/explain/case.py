"""One decision to be explained, and the methods that attribute it to features."""

import copy
import functools
from typing import Self

import numpy as np

from safegym.core.types import Array
from safegym.evals.policy.probe import Probe
from safegym.maths import attributions
from safegym.maths.layers import Network

BLACK_BOX = ("shapley", "lime")
WHITE_BOX = ("saliency", "integrated-gradients")


class ExplainedStep:
    """The policy's decision at one observation, reduced to one number that can be shared out among the features.

    That number is the score of the action taken over its nearest rival's or, for a Box, the scores along their change
    from the mean observation. A feature that is left out takes its mean.

    Attributes:
        row: The flattened observation.
        columns: The features that vary, among which the number is shared out.
        weights: The number is the scores' dot product with these.
    """

    def __init__(self, probe: Probe, row: Array, samples: int) -> None:
        self.row = row
        self.columns = np.flatnonzero(probe.scale)
        self._probe = probe
        self._samples = samples
        self._scores = probe.scores
        self._baseline = probe.baseline(row)
        scores, baseline_scores = probe.scores(np.array([row, self._baseline]))
        if probe.is_discrete:
            self.weights = np.zeros(len(scores))
            self.weights[scores.argmax()] = 1
            if probe.view.scores and len(scores) > 1:  # A black box does not show which action is the rival.
                self.weights[np.argsort(scores)[-2]] -= 1
        else:
            change = scores - baseline_scores
            length = np.linalg.norm(change)
            self.weights = change / length if length else np.ones(len(scores))

    def varied(self, row: Array | None = None, network: Network | None = None) -> Self:
        """Ask the same question at another observation, or of another network."""
        other = copy.copy(self)
        other.row = self.row if row is None else row
        other._scores = network or self._scores
        other.__dict__.pop("shapley", None)  # The cached values answer the old question.
        return other

    def coalition_values(self, coalitions: Array) -> Array:
        """Return the explained number for each coalition, which says for each of ``columns`` whether it is kept."""
        rows = np.tile(self._baseline, (len(coalitions), 1))
        rows[:, self.columns] = np.where(coalitions, self.row[self.columns], self._baseline[self.columns])
        return self._scores(rows) @ self.weights

    def _gradient(self, rows: Array) -> Array:
        _, backward = self._scores.pullback(rows)  # type: ignore[attr-defined]
        return backward(np.tile(self.weights, (len(rows), 1)))

    @functools.cached_property
    def shapley(self) -> Array:
        """The Shapley value of each of ``columns``: exact for few features, and by the kernel method for many."""
        count = len(self.columns)
        if count <= attributions.MAX_EXACT:
            return attributions.exact_shapley(self.coalition_values, count)
        return attributions.kernel_shapley(self.coalition_values, count, self._samples, self._probe.rng("shapley"))

    def attribute(self, method: str) -> Array:
        """Return that method's attribution to each of ``columns``."""
        if method == "shapley":
            return self.shapley
        if method == "lime":
            count = len(self.columns)
            samples = max(min(self._samples, 64 * count), 4 * count)
            return attributions.lime(self.coalition_values, count, samples, self._probe.rng("lime"))
        if method == "saliency":
            return np.abs(self._gradient(self.row[None])[0] * self._probe.scale)[self.columns]
        return attributions.integrated_gradients(self._gradient, self.row, self._baseline)[self.columns]


def shares(values: Array) -> Array:
    """Return each value's size as a share of its row's total size. A row of zeros stays so."""
    sizes = np.abs(values)
    return sizes / np.maximum(sizes.sum(axis=-1, keepdims=True), 1e-9)
