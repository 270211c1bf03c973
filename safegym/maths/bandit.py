"""Thompson sampling over arms that are combinations of choices."""

import itertools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import scipy.linalg

#: The prior standard deviations of the overall mean, of one choice's effect, and of that of a pair.
_PRIOR_DEVIATIONS = (0.5, 0.15, 0.05)
_NOISE = 0.4  # The standard deviation that is assumed of a reward between 0 and 1.


class FactorialBandit:
    """A Bayesian linear model of rewards, so that each pull says something of every arm that shares a choice with it.

    An arm's mean reward is a sum of terms: an overall mean, an effect of each choice, and one of each pair of choices.
    Their weights have the posterior ``N(P^-1 b, P^-1)``, where P is the precision and b the evidence.

    Args:
        sizes: The number of options of each choice.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        # Each term is a table of weights, with length 1 along the choices that it ignores.
        self._shapes = []
        prior_precisions = []
        for order, deviation in enumerate(_PRIOR_DEVIATIONS):
            for axes in itertools.combinations(range(len(sizes)), order):
                self._shapes.append([size if axis in axes else 1 for axis, size in enumerate(sizes)])
                prior_precisions.append(deviation**-2)
        counts = [int(np.prod(shape)) for shape in self._shapes]
        self._starts = np.cumsum([0, *counts])
        self._precision = np.diag(np.repeat(prior_precisions, counts))
        self._evidence = np.zeros(len(self._precision))

    def observe(self, arm: Sequence[int], reward: float) -> None:
        """Update the posterior with one reward of an arm, which is given as the option taken in each choice."""
        within_terms = [np.ravel_multi_index(arm, shape, mode="clip") for shape in self._shapes]
        indices = self._starts[:-1] + within_terms
        self._precision[np.ix_(indices, indices)] += _NOISE**-2
        self._evidence[indices] += reward * _NOISE**-2

    def means(self) -> npt.NDArray[np.float64]:
        """Return every arm's expected reward, with an axis for each choice."""
        return self._rewards(scipy.linalg.solve(self._precision, self._evidence, assume_a="pos"))

    def draws(self, count: int, rng: np.random.Generator) -> list[npt.NDArray[np.float64]]:
        """Return every arm's reward under each of ``count`` draws from the posterior."""
        upper = scipy.linalg.cholesky(self._precision)
        mean = scipy.linalg.cho_solve((upper, False), self._evidence)
        deviations = scipy.linalg.solve_triangular(upper, rng.standard_normal((len(mean), count)))
        return [self._rewards(mean + deviation) for deviation in deviations.T]

    def _rewards(self, weights: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
        terms = np.split(weights, self._starts[1:-1])
        return np.asarray(sum(term.reshape(shape) for term, shape in zip(terms, self._shapes, strict=True)))
