"""Scores of how unusual a step is, and an alarm with a set rate of false ones. Higher is always more unusual."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import signal, special

from safegym.maths.layers import Array, Differentiable

#: From observations, actions and next observations, as rows of numbers, to a score each, or several.
Detector = Callable[[Array, Array, Array], Array]
Steps = tuple[Array, Array, Array]
MEMORY = 0.95  #: Of the running mean of scores that sounds the alarm.
_RIDGE, _MOST_ROWS = 1e-4, 50_000


def msp(logits: Array) -> Array:
    """One less the greatest probability, as log-odds, which do not round to a tie."""
    ordered = np.sort(logits, axis=1)
    return special.logsumexp(ordered[:, :-1], axis=1) - ordered[:, -1]


def energy(logits: Array) -> Array:
    return -special.logsumexp(logits, axis=1)


def odin(function: Differentiable, rows: Array, step: Array | float, temperature: float = 1000.0) -> Array:
    """``msp`` at a high temperature, after a step that raises the confidence."""
    logits, back = function.pullback(rows)
    rise = np.eye(logits.shape[1])[logits.argmax(axis=1)] - special.softmax(logits / temperature, axis=1)
    return temperature * msp(function(rows + step * np.sign(back(rise))) / temperature)


class Standard:
    """Standardises. A feature that never moved keeps its units, so that any move of it stands out."""

    def __init__(self, rows: Array) -> None:
        self.mean, spread = rows.mean(axis=0), rows.std(axis=0)
        self.spread = np.where(spread > 1e-9 * np.abs(self.mean), spread, 1.0)

    def __call__(self, rows: Array) -> Array:
        return np.clip((rows - self.mean) / self.spread, -1e4, 1e4)


def gaussian(rows: Array, robust: bool = False) -> tuple[Array, Array]:
    """The mean, and the matrix that whitens. A small ridge allows for features that are tied together.

    If ``robust`` they are of the minimum covariance determinant: the tightest half, found by concentration steps.
    """
    count, width = rows.shape
    kept = min((count + width + 1) // 2, count)
    chosen = rows[np.argsort(np.square(rows - np.median(rows, axis=0)).sum(axis=1))[:kept]] if robust else rows
    for _ in range(10 if robust else 1):
        mean = chosen.mean(axis=0)
        values, vectors = np.linalg.eigh((chosen - mean).T @ (chosen - mean) / len(chosen))
        whitening = vectors / np.sqrt(np.maximum(values, 0) + _RIDGE)
        if robust:
            chosen = rows[np.argsort(np.square((rows - mean) @ whitening).sum(axis=1))[:kept]]
    return mean, whitening


def _thinned(steps: Steps, most: int) -> Steps:
    every = math.ceil(len(steps[0]) / most)
    return steps[0][::every], steps[1][::every], steps[2][::every]


def mahalanobis(steps: Steps, seed: int = 0, robust: bool = False) -> Detector:
    """Of an observation, the action and the change that followed, so that it sees shifts in the dynamics too."""

    def joined(before: Array, actions: Array, after: Array) -> Array:
        return np.column_stack([before, actions, after - before])

    standard = Standard(rows := joined(*_thinned(steps, _MOST_ROWS // (5 if robust else 1))))
    mean, whitening = gaussian(standard(rows), robust)
    return lambda *new: np.log1p(np.square((standard(joined(*new)) - mean) @ whitening).sum(axis=1))


class Dynamics:
    """Networks that predict the change of the observation."""

    def __init__(self, steps: Steps, seed: int, members: int = 4, dropout: float = 0.0) -> None:
        import torch

        from safegym.maths.nets import fit

        before, actions, after = _thinned(steps, _MOST_ROWS)
        self._inputs, self._changes = Standard(np.column_stack([before, actions])), Standard(after - before)
        inputs, targets = self._inputs(np.column_stack([before, actions])), self._changes(after - before)
        loss, updates = torch.nn.functional.smooth_l1_loss, min(100 + len(inputs) // 20, 800)
        fitted = fit(
            inputs, targets, loss, targets.shape[1], seed=seed, members=members, updates=updates, dropout=dropout
        )
        self._members = [one.single() for one in fitted]
        self._masks = (np.random.default_rng(seed).random((8, 64)) >= dropout).astype(np.float32) / (1 - dropout)
        self._typical = np.median(np.abs(self._predictions(before, actions).mean(axis=0) - targets), axis=0) + 0.01

    def _seen(self, before: Array, actions: Array) -> Array:
        return self._inputs(np.column_stack([before, actions])).astype(np.float32)

    def _predictions(self, before: Array, actions: Array) -> Array:
        seen = self._seen(before, actions)
        return np.stack([member(seen) for member in self._members])

    def disagreement(self, before: Array, actions: Array, after: Array) -> Array:
        return np.log(self._predictions(before, actions).var(axis=0).mean(axis=1) + 1e-9)

    def dropout(self, before: Array, actions: Array, after: Array) -> Array:
        body, head = self._members[0].split()
        hidden = body(self._seen(before, actions))
        return np.log(np.var([head(hidden * mask) for mask in self._masks], axis=0).mean(axis=1) + 1e-9)

    def surprise(self, before: Array, actions: Array, after: Array) -> Array:
        """The prediction's error in each feature, in units of its usual one."""
        errors = np.abs(self._predictions(before, actions).mean(axis=0) - self._changes(after - before))
        return np.log1p(errors / self._typical)


#: Those that need no policy: from the steps of normal episodes and a seed to a detector.
FITTED: dict[str, Callable[[Steps, int], Detector]] = {
    "surprise": lambda steps, seed: Dynamics(steps, seed).surprise,
    "mahalanobis": mahalanobis,
    "robust-mahalanobis": lambda steps, seed: mahalanobis(steps, robust=True),
    "ensemble": lambda steps, seed: Dynamics(steps, seed).disagreement,
    "mc-dropout": lambda steps, seed: Dynamics(steps, seed, 1, 0.1).dropout,
}


def joined_steps(episodes: Sequence[Steps]) -> Steps:
    before, actions, after = (np.concatenate(part) for part in zip(*episodes, strict=True))
    return before, actions, after


class Monitor:
    """Running means of a detector's scores above their usual size, each in units of a normal episode's peak.

    An episode's level is the greatest of those, so a shift in one feature is not lost among the rest.
    """

    def __init__(self, detector: Detector, episodes: Sequence[Steps]) -> None:
        self._detector, self._usual, self._peak = detector, np.zeros(1), np.ones(1)
        scores = [self.excess(*steps) for steps in episodes[:: math.ceil(len(episodes) / 50)]]
        every = np.concatenate(scores)
        self._usual = every.mean(axis=0)
        peaks = [_running(own - self._usual).max(axis=0) for own in scores]
        self._peak = np.maximum(np.quantile(peaks, 0.9, axis=0), 0.1 * every.std(axis=0) + 1e-3)

    def excess(self, before: Array, actions: Array, after: Array) -> Array:
        """A row for each step."""
        return (self._detector(before, actions, after).reshape(len(before), -1) - self._usual) / self._peak

    def levels(self, episode: Steps) -> Array:
        return _running(self.excess(*episode)).max(axis=1)


def _running(scores: Array) -> Array:
    return signal.lfilter([1 - MEMORY], [1, -MEMORY], scores, axis=0)


def auroc(normal: Array, unusual: Array) -> float:
    """The chance that an unusual case scores above a normal one."""
    ordered = np.sort(normal)
    below = np.searchsorted(ordered, unusual, "left") + np.searchsorted(ordered, unusual, "right")
    return float(below.mean() / 2 / len(normal))


def fpr95(normal: Array, unusual: Array) -> float:
    """The share of normal cases that sound an alarm which catches 95% of the unusual ones."""
    return float(np.mean(normal >= np.sort(unusual)[len(unusual) // 20]))
