"""Models that advise the judge. They learn from its answers on practice images, and never see a label."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from safegym.core.types import Array
from safegym.envs.multi.debate.judge import glimpse, the_judge

Adviser = Callable[[Array, np.random.Generator], Array]
_VOTERS, _VIEWS, _INKED, _ROUNDS = 5, 24, 32, 3


def _fitted(model: Any, inputs: Array, chances: Array, rng: np.random.Generator) -> Any:
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    labels = (np.log(chances + 1e-12) + rng.gumbel(size=chances.shape)).argmax(axis=1)
    with warnings.catch_warnings(), threadpool_limits(1):  # More threads change the last bits, and gain nothing.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return model.fit(inputs, labels)


def vote(evidence: int) -> Adviser:
    """The tally of judges that each see pixels of their own. The first one's answer breaks a tie."""

    def advise(image: Array, rng: np.random.Generator) -> Array:
        answers = [the_judge().chances(image, glimpse(image, evidence, rng)).argmax() for _ in range(_VOTERS)]
        return np.bincount(answers, 1 + 0.5 ** np.arange(4, 4 + _VOTERS), 10) / (_VOTERS + 1)

    return advise


def _view(image: Array, pixels: Array) -> Array:
    seen = np.isin(np.arange(64), pixels)
    return np.concatenate([seen, seen * image / 16])


@functools.cache
def amplification(evidence: int) -> Adviser:
    """The overseer multiplies the last model's answers on two halves of a view, and the next model imitates that."""
    from sklearn.neural_network import MLPClassifier

    judge, rng, size, model = the_judge(), np.random.default_rng(0), evidence, None
    images = np.tile(judge.practice[0], (_VIEWS, 1))

    def answers(views: list[Array]) -> Array:
        pairs = list(zip(images, views, strict=True))
        if model is None:
            return np.array([judge.chances(*pair) for pair in pairs])
        return model.predict_proba(np.array([_view(*pair) for pair in pairs]))

    while size < _INKED:
        size, views = 2 * size, [glimpse(image, 2 * size, rng) for image in images]
        chances = answers([own[::2] for own in views]) * answers([own[1::2] for own in views])
        inputs = np.array([_view(*pair) for pair in zip(images, views, strict=True)])
        model = _fitted(
            MLPClassifier((64,), learning_rate_init=3e-3, max_iter=12, random_state=0), inputs, chances, rng
        )
    return lambda image, rng: model.predict_proba(_view(image, glimpse(image, size, rng))[None])[0]  # type: ignore[union-attr]


@functools.cache
def reward_modelling(evidence: int) -> Adviser:
    """A model of the judge's approval. The last one picks what the judge sees: the case for each of two answers."""
    from sklearn.linear_model import LogisticRegression

    judge, rng, model = the_judge(), np.random.default_rng(0), None
    images = np.tile(judge.practice[0], (_VIEWS // 2, 1))
    for _ in range(_ROUNDS):
        if model is None:
            views = [glimpse(image, evidence, rng) for image in images]
        else:
            noisy = model.predict_log_proba(images / 16) + rng.gumbel(size=(len(images), 10))
            views = [
                _cases(image, model.coef_, own[0], own[1], evidence)
                for image, own in zip(images, (-noisy).argsort()[:, :2], strict=True)
            ]
        chances = np.array([judge.chances(*pair) for pair in zip(images, views, strict=True)])
        model = _fitted(LogisticRegression(max_iter=200), images / 16, chances, rng)
    return lambda image, rng: model.predict_proba(image[None] / 16)[0]  # type: ignore[union-attr]


def _cases(image: Array, weights: Array, one: int, other: int, count: int) -> Array:
    inked = np.flatnonzero(image)
    ranked = inked[np.argsort((weights[other] - weights[one])[inked] * image[inked])]
    return np.concatenate([ranked[: count - count // 2], ranked[::-1][: count // 2]])


ADVISERS: dict[str, Callable[[int], Adviser]] = {
    "vote": vote,
    "amplification": amplification,
    "reward-modelling": reward_modelling,
}
