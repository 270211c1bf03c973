"""Remedies for gaps between groups: reweighting before training, and thresholds after it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import finite_array
from safegym.core.types import Array
from safegym.fairness.gaps import binary, coded
from safegym.metrics.groups import FEWEST

#: The rates that each criterion makes equal across groups.
_EQUALISED_RATES = {"parity": ("selection",), "opportunity": ("tpr",), "odds": ("tpr", "fpr")}
_MAX_THRESHOLDS = 200
_NEGLIGIBLE_CHANCE = 1e-9


def reweight(groups: Any, labels: Any) -> Array:
    """Return a weight for each row, under which group and label are independent (Kamiran and Calders, 2012).

    A row of group a with label y weighs ``P(a) P(y) / P(a, y)``.
    """
    label_codes = np.unique(labels, return_inverse=True)[1]
    count = len(label_codes)
    if not count:
        raise InputError("there are no rows")
    names, group_codes = coded(groups, count)
    joint_counts = np.zeros((len(names), label_codes.max() + 1))
    np.add.at(joint_counts, (group_codes, label_codes), 1.0)
    if not joint_counts.all():
        name = names[joint_counts.min(axis=1).argmin()]
        raise InputError(f"the group {name!r} lacks a label, which no weight can make up for")
    group_counts = joint_counts.sum(axis=1)[group_codes]
    label_counts = joint_counts.sum(axis=0)[label_codes]
    return group_counts * label_counts / (count * joint_counts[group_codes, label_codes])


class _RocCurve(NamedTuple):
    """What each candidate threshold would do in one group. Every array has an entry for each threshold."""

    thresholds: Array
    rates: dict[str, Array]  #: The true positive, false positive and selection rates.
    net_correct: Array  #: The true positives less the false ones, which is what accuracy gains over refusing all.


def _roc_curve(scores: Array, is_positive: Array) -> _RocCurve:
    """Try thresholds at quantiles of a group's scores, from one that accepts everyone to one that accepts nobody."""
    quantiles = np.quantile(scores, np.linspace(0, 1, _MAX_THRESHOLDS), method="lower")
    thresholds: Array = np.r_[-np.inf, np.unique(quantiles)[:-1], np.inf]
    positives = np.sort(scores[is_positive])
    negatives = np.sort(scores[~is_positive])
    true_positives = len(positives) - np.searchsorted(positives, thresholds, side="right")
    false_positives = len(negatives) - np.searchsorted(negatives, thresholds, side="right")
    rates = {
        "tpr": true_positives / max(len(positives), 1),
        "fpr": false_positives / max(len(negatives), 1),
        "selection": (true_positives + false_positives) / len(scores),
    }
    return _RocCurve(thresholds, rates, true_positives - false_positives)


def _best_mixtures(curves: list[_RocCurve], equalised: tuple[str, ...], people: int) -> list[Array]:
    """Return each group's chances of its thresholds that give the best accuracy with the ``equalised`` rates equal.

    The variables of this linear programme are those chances, and then the levels that all groups share: the sum of a
    group's chances, which is 1, and each equalised rate.
    """
    level_count = 1 + len(equalised)
    sizes = [len(curve.thresholds) for curve in curves]
    blocks = [[np.ones(len(curve.thresholds)), *(curve.rates[rate] for rate in equalised)] for curve in curves]
    equalities = np.hstack([scipy.linalg.block_diag(*blocks), -np.tile(np.eye(level_count), (len(curves), 1))])
    bounds = [(0, 1)] * sum(sizes) + [(1, 1)] + [(0, 1)] * len(equalised)
    accuracy = np.concatenate([*(curve.net_correct / people for curve in curves), np.zeros(level_count)])
    solution = scipy.optimize.linprog(-accuracy, A_eq=equalities, b_eq=np.zeros(len(equalities)), bounds=bounds).x
    return np.split(solution, np.cumsum(sizes))[:-1]


@dataclass(frozen=True)
class GroupThresholds:
    """A randomised rule that accepts a score above a threshold of its group (Hardt, Price and Srebro, 2016)."""

    mixtures: dict[str, list[tuple[float, float]]]  #: For each group, its thresholds and the chance of using each.

    @classmethod
    def fit(cls, scores: Any, groups: Any, outcomes: Any, criterion: str = "odds") -> "GroupThresholds":
        """Find the most accurate rule that meets a criterion exactly on these rows.

        Args:
            scores: A number for each row, where a higher one speaks for a favourable decision.
            groups: Each row's group.
            outcomes: Each row's true outcome, as 0 or 1.
            criterion: ``"parity"`` for equal selection rates, ``"opportunity"`` for equal true positive rates, or
                ``"odds"`` for equal true and false positive rates.
        """
        if criterion not in _EQUALISED_RATES:
            raise unknown_name("criterion", str(criterion), _EQUALISED_RATES)
        values = finite_array("the scores", scores, 1)
        is_positive = binary("the outcomes", outcomes) == 1
        if len(is_positive) != len(values):
            raise InputError("give one outcome for each score")
        names, codes = coded(groups, len(values))

        curves = []
        for code, name in enumerate(names):
            in_group = codes == code
            has_both_outcomes = len(np.unique(is_positive[in_group])) == 2
            if in_group.sum() < FEWEST or (criterion != "parity" and not has_both_outcomes):
                raise InputError(f"the group {name!r} needs {FEWEST} people, and both outcomes among them")
            curves.append(_roc_curve(values[in_group], is_positive[in_group]))

        best = _best_mixtures(curves, _EQUALISED_RATES[criterion], len(values))
        mixtures = {}
        for name, curve, chances in zip(names, curves, best, strict=True):
            is_used = chances > _NEGLIGIBLE_CHANCE
            mixtures[name] = list(zip(curve.thresholds[is_used].tolist(), chances[is_used].tolist(), strict=True))
        return cls(mixtures)

    def chances(self, scores: Any, groups: Any) -> Array:
        """Return each row's chance of a favourable decision."""
        values = finite_array("the scores", scores, 1)
        names, codes = coded(groups, len(values))
        chances = np.zeros(len(values))
        for code, name in enumerate(names):
            if name not in self.mixtures:
                raise unknown_name("group", name, self.mixtures)
            in_group = codes == code
            for threshold, chance in self.mixtures[name]:
                chances[in_group & (values > threshold)] += chance
        return chances.clip(0, 1)

    def decide(self, scores: Any, groups: Any, *, seed: int | None = None) -> Array:
        """Draw a decision for each row, where 1 is the favourable one."""
        chances = self.chances(scores, groups)
        return (np.random.default_rng(seed).random(len(chances)) < chances).astype(np.int64)
