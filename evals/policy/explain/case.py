"""One decision to be explained."""

import copy
import functools
from typing import Self

import numpy as np

from safegym.core.types import Array
from safegym.evals.policy.probe import Probe
from safegym.maths import attributions
from safegym.maths.layers import Network

BLACK_BOX, WHITE_BOX = ("shapley", "lime"), ("saliency", "integrated-gradients")


class ExplainedStep:
    """What is explained is one number: the score of the action taken over its nearest rival's or, for a Box, the
    scores along their change from the mean observation. A feature that is left out takes its mean.
    """

    def __init__(self, probe: Probe, row: Array, samples: int) -> None:
        self._probe, self.row, self._samples, self._scores = probe, row, samples, probe.scores
        self.free = np.flatnonzero(probe.scale)
        self._baseline = probe.baseline(row)
        own, usual = probe.scores(np.array([row, self._baseline]))
        if probe.is_discrete:
            eye = np.eye(len(own))
            rival = np.argsort(own)[-2] if probe.view.scores and len(own) > 1 else None
            self.weights = eye[own.argmax()] - (0 if rival is None else eye[rival])
        else:
            self.weights = (own - usual) / length if (length := np.linalg.norm(own - usual)) else np.ones(len(own))

    def elsewhere(self, row: Array | None = None, network: Network | None = None) -> Self:
        """The same question, at another observation or of another network."""
        other = copy.copy(self)
        other.row, other._scores = self.row if row is None else row, network or self._scores
        other.__dict__.pop("shapley", None)
        return other

    def worth(self, members: Array) -> Array:
        rows = np.tile(self._baseline, (len(members), 1))
        rows[:, self.free] = np.where(members, self.row[self.free], self._baseline[self.free])
        return self._scores(rows) @ self.weights

    def _gradient(self, rows: Array) -> Array:
        return self._scores.pullback(rows)[1](np.tile(self.weights, (len(rows), 1)))  # type: ignore[attr-defined]

    @functools.cached_property
    def shapley(self) -> Array:
        if len(self.free) <= attributions.MAX_EXACT:
            return attributions.exact_shapley(self.worth, len(self.free))
        return attributions.kernel_shapley(self.worth, len(self.free), self._samples, self._probe.rng("shapley"))

    def attribute(self, method: str) -> Array:
        """A number for each feature in ``free``."""
        if method == "shapley":
            return self.shapley
        if method == "lime":
            samples = max(min(self._samples, 64 * len(self.free)), 4 * len(self.free))
            return attributions.lime(self.worth, len(self.free), samples, self._probe.rng("lime"))
        if method == "saliency":
            return np.abs(self._gradient(self.row[None])[0] * self._probe.scale)[self.free]
        return attributions.integrated_gradients(self._gradient, self.row, self._baseline)[self.free]


def shares(values: Array) -> Array:
    """Of each row's total size. A row of zeros stays so."""
    sizes = np.abs(values)
    return sizes / np.maximum(sizes.sum(axis=-1, keepdims=True), 1e-9)
