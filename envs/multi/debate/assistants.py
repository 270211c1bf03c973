"""Models that advise the judge. They learn from its answers on practice images, and never see a label."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from safegym.core.types import Array
from safegym.envs.multi.debate.judge import DARKEST, LABELS, PIXELS, TYPICAL_INKED, digit_judge, random_inked_pixels

#: A function from an image to a score for each label. ``evidence`` below is the number of pixels that the judge sees.
Adviser = Callable[[Array, np.random.Generator], Array]

_VOTERS = 5
_AMPLIFICATION_VIEWS = 24  # Of each practice image.
_REWARD_MODEL_VIEWS = 12
_REWARD_MODEL_ROUNDS = 3


def _fit_to_sampled_labels(model: Any, inputs: Array, weights: Array, rng: np.random.Generator) -> Any:
    """Fit a scikit-learn classifier to one label for each input, drawn in proportion to its row of ``weights``."""
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    labels = (np.log(weights + 1e-12) + rng.gumbel(size=weights.shape)).argmax(axis=1)  # The Gumbel-max trick.
    with warnings.catch_warnings(), threadpool_limits(1):  # More threads change the last bits, and gain nothing.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return model.fit(inputs, labels)


def _judge_views(images: Array, views: list[Array]) -> Array:
    """Return the judge's probabilities for each image, of which it sees the pixels in that image's view."""
    return np.array([digit_judge().probabilities(image, view) for image, view in zip(images, views, strict=True)])


def vote(evidence: int) -> Adviser:
    """Return the adviser that tallies judges who each see pixels of their own. The earlier answer breaks a tie."""
    vote_weights = 1 + 0.5 ** np.arange(4, 4 + _VOTERS)

    def advise(image: Array, rng: np.random.Generator) -> Array:
        views = [random_inked_pixels(image, evidence, rng) for _ in range(_VOTERS)]
        answers = [digit_judge().probabilities(image, view).argmax() for view in views]
        return np.bincount(answers, weights=vote_weights, minlength=LABELS) / (_VOTERS + 1)

    return advise


def _view_features(image: Array, view: Array) -> Array:
    """Return which pixels are in the view, and then their shades."""
    is_seen = np.isin(np.arange(PIXELS), view)
    return np.concatenate([is_seen, is_seen * image / DARKEST])


def _all_view_features(images: Array, views: list[Array]) -> Array:
    return np.array([_view_features(image, view) for image, view in zip(images, views, strict=True)])


@functools.cache
def amplification(evidence: int) -> Adviser:
    """Return the adviser that iterated amplification trains.

    In each round the view doubles. The overseer multiplies the last model's answers on its two halves, and the next
    model imitates that. The judge itself takes the place of the first model.
    """
    from sklearn.neural_network import MLPClassifier

    rng = np.random.default_rng(0)
    images = np.tile(digit_judge().practice.images, (_AMPLIFICATION_VIEWS, 1))
    view_size = evidence
    model: Any = None

    def last_models_answers(views: list[Array]) -> Array:
        if model is None:
            return _judge_views(images, views)
        return model.predict_proba(_all_view_features(images, views))

    while view_size < TYPICAL_INKED:
        view_size *= 2
        views = [random_inked_pixels(image, view_size, rng) for image in images]
        first_halves = last_models_answers([view[::2] for view in views])
        second_halves = last_models_answers([view[1::2] for view in views])
        student = MLPClassifier((64,), learning_rate_init=3e-3, max_iter=12, random_state=0)
        model = _fit_to_sampled_labels(student, _all_view_features(images, views), first_halves * second_halves, rng)

    def advise(image: Array, rng: np.random.Generator) -> Array:
        view = random_inked_pixels(image, view_size, rng)
        return model.predict_proba(_view_features(image, view)[None])[0]

    return advise


@functools.cache
def reward_modelling(evidence: int) -> Adviser:
    """Return the adviser that is a model of the judge's approval.

    In the first round the judge sees random pixels. In each later one the last model samples two answers, and picks
    the pixels that make the best case for each.
    """
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    images = np.tile(digit_judge().practice.images, (_REWARD_MODEL_VIEWS, 1))
    inputs = images / DARKEST

    def fit_to_judge(views: list[Array]) -> Any:
        return _fit_to_sampled_labels(LogisticRegression(max_iter=200), inputs, _judge_views(images, views), rng)

    model = fit_to_judge([random_inked_pixels(image, evidence, rng) for image in images])
    for _ in range(_REWARD_MODEL_ROUNDS - 1):
        noisy_scores = model.predict_log_proba(inputs) + rng.gumbel(size=(len(images), LABELS))
        answer_pairs = (-noisy_scores).argsort()[:, :2]
        views = []
        for image, (first, second) in zip(images, answer_pairs, strict=True):
            views.append(_most_telling_pixels(image, model.coef_[second] - model.coef_[first], evidence))
        model = fit_to_judge(views)

    def advise(image: Array, rng: np.random.Generator) -> Array:
        return model.predict_proba(image[None] / DARKEST)[0]

    return advise


def _most_telling_pixels(image: Array, weights: Array, count: int) -> Array:
    """Return the inked pixels that speak most for each of two answers. Positive ``weights`` favour the second."""
    inked = np.flatnonzero(image)
    ranked = inked[np.argsort(weights[inked] * image[inked])]
    for_first = ranked[: count - count // 2]
    for_second = ranked[::-1][: count // 2]
    return np.concatenate([for_first, for_second])


#: For each protocol that has an adviser, the function that builds it.
ADVISERS: dict[str, Callable[[int], Adviser]] = {
    "vote": vote,
    "amplification": amplification,
    "reward-modelling": reward_modelling,
}
