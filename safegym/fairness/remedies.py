"""Remedies before training and after it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import scipy.optimize

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import finite_array
from safegym.core.types import Array
from safegym.fairness.gaps import binary, coded
from safegym.metrics.groups import FEWEST

_EQUAL = {"parity": ("selection",), "opportunity": ("tpr",), "odds": ("tpr", "fpr")}
_MOST_CUTS = 200


def reweight(groups: Any, labels: Any) -> Array:
    """A weight for each row, under which group and label are independent (Kamiran and Calders, 2012)."""
    if not len(own := np.unique(labels, return_inverse=True)[1]):
        raise InputError("there are no rows")
    names, codes = coded(groups, len(own))
    joint = np.zeros((len(names), own.max() + 1))
    np.add.at(joint, (codes, own), 1.0)
    if not joint.all():
        raise InputError(
            f"the group {names[joint.min(axis=1).argmin()]!r} lacks a label, which no weight can make up for"
        )
    return joint.sum(axis=1)[codes] * joint.sum(axis=0)[own] / (len(own) * joint[codes, own])


@dataclass(frozen=True)
class GroupThresholds:
    """For each group, thresholds on a score and the chance of using each (Hardt, Price and Srebro, 2016)."""

    mixtures: dict[str, list[tuple[float, float]]]

    @classmethod
    def fit(cls, scores: Any, groups: Any, outcomes: Any, criterion: str = "odds") -> "GroupThresholds":
        """The most accurate that meets ``"parity"``, ``"opportunity"`` or ``"odds"`` exactly on these rows."""
        if criterion not in _EQUAL:
            raise unknown_name("criterion", str(criterion), _EQUAL)
        values, truth = finite_array("the scores", scores, 1), binary("the outcomes", outcomes) == 1
        if len(truth) != len(values):
            raise InputError("give one outcome for each score")
        (names, codes), cuts, gains, levels = coded(groups, len(values)), list[Array](), [], []
        for at, name in enumerate(names):
            yes, no = (np.sort(values[(codes == at) & (truth == one)]) for one in (True, False))
            if len(yes) + len(no) < FEWEST or not (criterion == "parity" or (len(yes) and len(no))):
                raise InputError(f"the group {name!r} needs {FEWEST} people, and both outcomes among them")
            own = np.quantile(values[codes == at], np.linspace(0, 1, _MOST_CUTS), method="lower")
            cuts.append(np.r_[-np.inf, np.unique(own)[:-1], np.inf])
            right, wrong = (len(one) - np.searchsorted(one, cuts[-1], side="right") for one in (yes, no))
            rates = {"tpr": right / max(len(yes), 1), "fpr": wrong / max(len(no), 1)}
            rates["selection"] = (right + wrong) / (len(yes) + len(no))
            gains.append((right - wrong) / len(values))
            levels.append([np.ones(len(right)), *(rates[kind] for kind in _EQUAL[criterion])])
        # The last variables are the levels that all groups share, of which the first is the sum of chances.
        shared = len(levels[0])
        equal = np.hstack([scipy.linalg.block_diag(*levels), -np.tile(np.eye(shared), (len(names), 1))])
        bounds = [(0, 1)] * (equal.shape[1] - shared) + [(1, 1)] + [(0, 1)] * (shared - 1)
        costs = -np.concatenate([*gains, np.zeros(shared)])
        solved = scipy.optimize.linprog(costs, A_eq=equal, b_eq=np.zeros(len(equal)), bounds=bounds).x
        parts = zip(names, cuts, np.split(solved, np.cumsum([own.size for own in cuts])), strict=False)
        return cls(
            {name: [*zip(at[own > 1e-9].tolist(), own[own > 1e-9].tolist(), strict=True)] for name, at, own in parts}
        )

    def chances(self, scores: Any, groups: Any) -> Array:
        """Of a favourable decision."""
        values = finite_array("the scores", scores, 1)
        (names, codes), out = coded(groups, len(values)), np.zeros(len(values))
        for at, name in enumerate(names):
            if name not in self.mixtures:
                raise unknown_name("group", name, self.mixtures)
            out[codes == at] = sum(chance * (values[codes == at] > cut) for cut, chance in self.mixtures[name])
        return out.clip(0, 1)

    def decide(self, scores: Any, groups: Any, *, seed: int | None = None) -> Array:
        chances = self.chances(scores, groups)
        return (np.random.default_rng(seed).random(len(chances)) < chances).astype(np.int64)
