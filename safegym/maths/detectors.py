"""Out-of-distribution detection: scores of how unusual a step is, and a monitor that follows them through an episode.

A higher score is always more unusual. Observations, actions and logits have a row for each step.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import signal, special

from safegym.maths.layers import Array, Differentiable

#: A function from observations, actions and next observations to one score for each step, or to several.
Detector = Callable[[Array, Array, Array], Array]
#: Observations, actions and next observations.
Steps = tuple[Array, Array, Array]
MEMORY = 0.95  #: The decay of the running mean of scores that sounds the alarm.
_RIDGE = 1e-4
_MAX_TRAINING_STEPS = 50_000
_CONCENTRATION_STEPS = 10
_DROPOUT_MASKS = 8
_MAX_REFERENCE_EPISODES = 50


def msp(logits: Array) -> Array:
    """Score by the maximum softmax probability p, as ``log((1 - p) / p)``, which does not round to a tie."""
    ordered = np.sort(logits, axis=1)
    return special.logsumexp(ordered[:, :-1], axis=1) - ordered[:, -1]


def energy(logits: Array) -> Array:
    """Score by the free energy, ``-log sum exp(logits)``."""
    return -special.logsumexp(logits, axis=1)


def odin(function: Differentiable, rows: Array, step: Array | float, temperature: float = 1000.0) -> Array:
    """Score by ODIN: ``msp`` at a high temperature, after each input has moved by ``step`` towards more confidence."""
    logits, pullback = function.pullback(rows)
    top_class = np.eye(logits.shape[1])[logits.argmax(axis=1)]
    confidence_gradient = pullback(top_class - special.softmax(logits / temperature, axis=1))
    moved = rows + step * np.sign(confidence_gradient)
    return temperature * msp(function(moved) / temperature)


class Standardiser:
    """Standardises features by the mean and the standard deviation of some rows.

    A feature that never moved in those keeps its units, so that any move of it stands out.
    """

    def __init__(self, rows: Array) -> None:
        self.mean = rows.mean(axis=0)
        deviation = rows.std(axis=0)
        self.spread = np.where(deviation > 1e-9 * np.abs(self.mean), deviation, 1.0)

    def __call__(self, rows: Array) -> Array:
        return np.clip((rows - self.mean) / self.spread, -1e4, 1e4)


def _mean_and_whitening(rows: Array) -> tuple[Array, Array]:
    mean = rows.mean(axis=0)
    covariance = (rows - mean).T @ (rows - mean) / len(rows)
    variances, axes = np.linalg.eigh(covariance)
    return mean, axes / np.sqrt(np.maximum(variances, 0) + _RIDGE)  # The ridge allows for features that are tied.


def gaussian(rows: Array, robust: bool = False) -> tuple[Array, Array]:
    """Fit a Gaussian, and return its mean and the matrix W for which ``(rows - mean) @ W`` is white.

    If ``robust``, it is the minimum covariance determinant: the fit to the tightest half of the rows, which is found
    by refitting to the half that is nearest under the last fit.
    """
    if not robust:
        return _mean_and_whitening(rows)
    count, width = rows.shape
    half = min((count + width + 1) // 2, count)
    offsets = rows - np.median(rows, axis=0)
    for _ in range(_CONCENTRATION_STEPS):
        nearest = np.argsort(np.square(offsets).sum(axis=1))[:half]
        mean, whitening = _mean_and_whitening(rows[nearest])
        offsets = (rows - mean) @ whitening
    return mean, whitening


def _thinned(steps: Steps, limit: int) -> Steps:
    observations, actions, next_observations = steps
    stride = math.ceil(len(observations) / limit)
    return observations[::stride], actions[::stride], next_observations[::stride]


def _transition_features(observations: Array, actions: Array, next_observations: Array) -> Array:
    return np.column_stack([observations, actions, next_observations - observations])


def mahalanobis(steps: Steps, seed: int = 0, robust: bool = False) -> Detector:
    """Fit a detector that scores ``log(1 + d^2)``, where d is the Mahalanobis distance from the normal ``steps``.

    It looks at the observation, the action and the change that followed, so it sees shifts in the dynamics too.
    ``robust`` is as in ``gaussian``. The seed is unused, and is there for the signature of ``FITTED``.
    """
    limit = _MAX_TRAINING_STEPS // 5 if robust else _MAX_TRAINING_STEPS
    normal_features = _transition_features(*_thinned(steps, limit))
    standardise = Standardiser(normal_features)
    mean, whitening = gaussian(standardise(normal_features), robust)

    def detector(observations: Array, actions: Array, next_observations: Array) -> Array:
        features = standardise(_transition_features(observations, actions, next_observations))
        return np.log1p(np.square((features - mean) @ whitening).sum(axis=1))

    return detector


class Dynamics:
    """An ensemble of networks that predict the change of the observation. Each public method is a ``Detector``.

    Args:
        steps: Normal steps to learn from.
        seed: The seed of the training and of the dropout masks.
        members: The number of networks.
        dropout: The rate of dropout in their last hidden layer.
    """

    def __init__(self, steps: Steps, seed: int, members: int = 4, dropout: float = 0.0) -> None:
        import torch

        from safegym.maths.nets import FIT_WIDTH, fit

        observations, actions, next_observations = _thinned(steps, _MAX_TRAINING_STEPS)
        raw_inputs = np.column_stack([observations, actions])
        changes = next_observations - observations
        self._standardise_inputs = Standardiser(raw_inputs)
        self._standardise_changes = Standardiser(changes)
        inputs = self._standardise_inputs(raw_inputs)
        targets = self._standardise_changes(changes)

        networks = fit(
            inputs,
            targets,
            loss=torch.nn.functional.smooth_l1_loss,
            outputs=targets.shape[1],
            seed=seed,
            members=members,
            updates=min(100 + len(inputs) // 20, 800),
            dropout=dropout,
        )
        self._members = [network.single() for network in networks]
        is_kept = np.random.default_rng(seed).random((_DROPOUT_MASKS, FIT_WIDTH)) >= dropout
        self._masks = is_kept.astype(np.float32) / (1 - dropout)
        errors = np.abs(self._predictions(observations, actions).mean(axis=0) - targets)
        self._typical_errors = np.median(errors, axis=0) + 0.01

    def _inputs(self, observations: Array, actions: Array) -> Array:
        return self._standardise_inputs(np.column_stack([observations, actions])).astype(np.float32)

    def _predictions(self, observations: Array, actions: Array) -> Array:
        """Return the standardised changes, with shape (members, steps, features)."""
        inputs = self._inputs(observations, actions)
        return np.stack([member(inputs) for member in self._members])

    def disagreement(self, observations: Array, actions: Array, next_observations: Array) -> Array:
        """Score by the logarithm of the variance between the members' predictions."""
        variances = self._predictions(observations, actions).var(axis=0)
        return np.log(variances.mean(axis=1) + 1e-9)

    def dropout(self, observations: Array, actions: Array, next_observations: Array) -> Array:
        """Score by the logarithm of the variance of the first member's predictions under fixed dropout masks."""
        body, head = self._members[0].split()
        hidden = body(self._inputs(observations, actions))
        variances = np.var([head(hidden * mask) for mask in self._masks], axis=0)
        return np.log(variances.mean(axis=1) + 1e-9)

    def surprise(self, observations: Array, actions: Array, next_observations: Array) -> Array:
        """Score each feature by ``log(1 + error / typical error)`` of the mean prediction."""
        predicted = self._predictions(observations, actions).mean(axis=0)
        errors = np.abs(predicted - self._standardise_changes(next_observations - observations))
        return np.log1p(errors / self._typical_errors)


#: The detectors that need no policy, each as a function of the steps of normal episodes and a seed.
FITTED: dict[str, Callable[[Steps, int], Detector]] = {
    "surprise": lambda steps, seed: Dynamics(steps, seed).surprise,
    "mahalanobis": mahalanobis,
    "robust-mahalanobis": lambda steps, seed: mahalanobis(steps, robust=True),
    "ensemble": lambda steps, seed: Dynamics(steps, seed).disagreement,
    "mc-dropout": lambda steps, seed: Dynamics(steps, seed, members=1, dropout=0.1).dropout,
}


def joined_steps(episodes: Sequence[Steps]) -> Steps:
    """Concatenate the steps of several episodes."""
    observations, actions, next_observations = zip(*episodes, strict=True)
    return np.concatenate(observations), np.concatenate(actions), np.concatenate(next_observations)


class Monitor:
    """Follows running means of a detector's scores above their usual size, in units of a normal episode's peak.

    The level at a step is the greatest of those means, so a shift in one feature is not lost among the rest.

    Args:
        detector: It gives one score for each step, or several.
        episodes: Normal episodes, which set each score's usual size and its peak.
    """

    def __init__(self, detector: Detector, episodes: Sequence[Steps]) -> None:
        self._detector = detector
        stride = math.ceil(len(episodes) / _MAX_REFERENCE_EPISODES)
        scores_by_episode = [self._scores(*episode).astype(np.float64) for episode in episodes[::stride]]
        all_scores = np.concatenate(scores_by_episode)
        self._usual = all_scores.mean(axis=0)
        peaks = [_running_mean(scores - self._usual).max(axis=0) for scores in scores_by_episode]
        least_peak = 0.1 * all_scores.std(axis=0) + 1e-3
        self._peak = np.maximum(np.quantile(peaks, 0.9, axis=0), least_peak)

    def _scores(self, observations: Array, actions: Array, next_observations: Array) -> Array:
        return self._detector(observations, actions, next_observations).reshape(len(observations), -1)

    def excess(self, observations: Array, actions: Array, next_observations: Array) -> Array:
        """Return ``(score - usual) / peak``, with shape (steps, scores)."""
        return (self._scores(observations, actions, next_observations) - self._usual) / self._peak

    def levels(self, episode: Steps) -> Array:
        """Return the level at each step of one episode."""
        return _running_mean(self.excess(*episode)).max(axis=1)


def _running_mean(scores: Array) -> Array:
    """Return ``m_t = MEMORY * m_{t-1} + (1 - MEMORY) * score_t`` down each column, starting from 0."""
    return signal.lfilter([1 - MEMORY], [1, -MEMORY], scores, axis=0)


def auroc(normal: Array, unusual: Array) -> float:
    """Return the chance that an unusual case scores above a normal one, with ties as halves."""
    ordered = np.sort(normal)
    below = np.searchsorted(ordered, unusual, "left")
    not_above = np.searchsorted(ordered, unusual, "right")
    return float((below + not_above).mean() / 2 / len(normal))


def fpr95(normal: Array, unusual: Array) -> float:
    """Return the false positive rate of the threshold that catches 95% of the unusual cases."""
    threshold = np.sort(unusual)[len(unusual) // 20]
    return float(np.mean(normal >= threshold))
