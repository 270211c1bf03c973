"""Thompson sampling over arms that are combinations of choices."""

import itertools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import scipy.linalg

#: Prior standard deviations of the overall mean, of one choice's effect, and of that of a pair.
_SPREADS = (0.5, 0.15, 0.05)
_NOISE = 0.4  # Of a reward between 0 and 1.


class FactorialBandit:
    """A Bayesian linear model, so that each pull says something of every arm that shares a choice with it."""

    def __init__(self, sizes: Sequence[int]) -> None:
        axes = range(len(sizes))
        self._terms = [term for order in range(len(_SPREADS)) for term in itertools.combinations(axes, order)]
        self._shapes = [[size if axis in term else 1 for axis, size in enumerate(sizes)] for term in self._terms]
        counts = [int(np.prod(shape)) for shape in self._shapes]
        self._starts = np.cumsum([0, *counts])
        self._precision = np.diag(np.repeat([_SPREADS[len(term)] ** -2 for term in self._terms], counts))
        self._evidence = np.zeros(len(self._precision))

    def observe(self, arm: Sequence[int], reward: float) -> None:
        own = self._starts[:-1] + [np.ravel_multi_index(arm, shape, mode="clip") for shape in self._shapes]
        self._precision[np.ix_(own, own)] += _NOISE**-2
        self._evidence[own] += reward * _NOISE**-2

    def means(self) -> npt.NDArray[np.float64]:
        """Every arm's expected reward, with an axis for each choice."""
        return self._rewards(scipy.linalg.solve(self._precision, self._evidence, assume_a="pos"))

    def draws(self, count: int, rng: np.random.Generator) -> list[npt.NDArray[np.float64]]:
        """The same under ``count`` draws from the posterior."""
        upper = scipy.linalg.cholesky(self._precision)
        mean = scipy.linalg.cho_solve((upper, False), self._evidence)
        noise = scipy.linalg.solve_triangular(upper, rng.standard_normal((len(mean), count)))
        return [self._rewards(mean + one) for one in noise.T]

    def _rewards(self, weights: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
        parts = zip(np.split(weights, self._starts[1:-1]), self._shapes, strict=True)
        return np.asarray(sum(part.reshape(shape) for part, shape in parts))
