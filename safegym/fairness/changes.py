"""Recourse: the cheapest change, of what a person can change, that turns a refusal round.

The search works on efforts. An effort is a change times its price, so the cost of a row of efforts is its L1 norm.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.optimize

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import finite_array
from safegym.core.types import Array
from safegym.maths import flips

_MARGIN = 1e-6  # A tree compares in float32, and one side of each split is strict.
_RANDOM_EFFORTS = 256
_CORNERS = 32


@dataclass(frozen=True)
class Recourse:
    """What a person can do to get a favourable decision."""

    changes: dict[str, float]  #: How far the person moves each feature.
    after: dict[str, float]  #: Every feature then, with what follows from the changes.
    cost: float  #: The sum of each change's size times its price.
    exact: bool  #: Whether no cheaper recourse exists.


@dataclass(frozen=True)
class _Decider:
    """What recourse needs to know of a policy, a classifier or a function."""

    decide: Callable[[Array], Any]  #: From rows of features to a decision for each.
    feature_names: list[str]  #: In the order that it takes them. It is empty if they are unknown.
    feature_count: int | None
    classes: Array | None
    tree: Any  #: The classifier itself if it is a scikit-learn decision tree, and otherwise ``None``.


def _read_decider(policy: Any) -> _Decider:
    """Read a caller's object. Nothing else here looks for attributes by name."""
    is_policy = hasattr(policy, "act")
    is_estimator = hasattr(policy, "predict")

    def decide(rows: Array) -> Any:
        if is_policy:
            return policy.act(rows, deterministic=True)
        if is_estimator:
            return policy.predict(rows)
        return [policy(row) for row in rows]

    classes = getattr(policy, "classes_", None)
    return _Decider(
        decide=decide,
        feature_names=list(getattr(policy, "feature_names_in_", ())),
        feature_count=getattr(policy, "n_features_in_", None),
        classes=classes,
        tree=policy if classes is not None and hasattr(policy, "tree_") else None,
    )


def _in_policy_order(person: Mapping[str, float], decider: _Decider) -> dict[str, float]:
    """Check that the person has the policy's features, and put them in its order if it knows their names."""
    features = dict(person)
    has_wrong_count = decider.feature_count is not None and len(features) != decider.feature_count
    if has_wrong_count or set(decider.feature_names) - features.keys():
        listed = ", ".join(decider.feature_names)
        raise InputError(f"the person must have the policy's {decider.feature_count} features {listed}".strip())
    return {name: features[name] for name in decider.feature_names or features}


class _Efforts:
    """The efforts that one person can make, and the features that those lead to.

    Rows of efforts have shape (rows, actionable features), and rows of features have shape (rows, features).
    """

    def __init__(
        self,
        person: Mapping[str, float],
        actionable: Mapping[str, Sequence[float]],
        prices: Mapping[str, float],
        model: Any,
    ) -> None:
        self.names = list(person)
        self.start = finite_array("the person", list(person.values()), 1)
        self.actionable = list(actionable)
        for name in (*self.actionable, *prices):
            if name not in self.names:
                raise unknown_name("feature", str(name), self.names)
        self.prices = finite_array("the prices", [prices.get(name, 1.0) for name in self.actionable], 1)
        ranges = finite_array("the ranges of actionable", list(actionable.values()), 2).T
        if len(ranges) != 2 or (ranges[0] > 0).any() or (ranges[1] < 0).any() or (self.prices <= 0).any():
            raise InputError("each range must be (at most 0, at least 0), and each price above 0")
        self.low, self.high = ranges * self.prices
        self._model = model

    def features_after(self, efforts: Array) -> Array:
        """Return the person's features after each row of efforts, with what the causal model makes follow."""
        shifts = dict(zip(self.actionable, (efforts / self.prices).T, strict=True))
        before = {name: np.full(len(efforts), value) for name, value in zip(self.names, self.start, strict=True)}
        after = before | {name: before[name] + shift for name, shift in shifts.items()}
        if self._model is not None:
            modelled_shifts = {name: shift for name, shift in shifts.items() if name in self._model.graph}
            after |= self._model.counterfactual(before, shift=modelled_shifts)
        return np.column_stack(list(after.values()))

    def candidates(self) -> Array:
        """Return efforts to search from: each feature alone at its limits, some corners, and random points."""
        rng = np.random.default_rng(0)
        corners = np.where(rng.random((_RANDOM_EFFORTS, len(self.actionable))) < 0.5, self.low, self.high)
        inside = corners * rng.random(corners.shape)
        return np.vstack([np.diag(self.low), np.diag(self.high), corners[:_CORNERS], inside])


def _favourable_leaves(classifier: Any, favourable: Sequence[Any]) -> Iterator[tuple[Array, Array]]:
    """Yield the box ``low < x <= high`` of each leaf of a decision tree that gives a favourable class."""
    tree = classifier.tree_
    width = classifier.n_features_in_
    pending = [(0, np.full(width, -np.inf), np.full(width, np.inf))]
    while pending:
        node, low, high = pending.pop()
        is_leaf = tree.children_left[node] < 0
        if is_leaf:
            if classifier.classes_[tree.value[node, 0].argmax()] in favourable:
                yield low, high
            continue
        is_split = np.arange(width) == tree.feature[node]
        threshold = tree.threshold[node]
        pending.append((tree.children_left[node], low, np.where(is_split, np.minimum(high, threshold), high)))
        pending.append((tree.children_right[node], np.where(is_split, np.maximum(low, threshold), low), high))


def _cheapest_for_each_leaf(classifier: Any, favourable: Sequence[Any], efforts: _Efforts, slopes: Array) -> Array:
    """Return the cheapest efforts that reach each favourable leaf within reach, the cheapest of all first.

    Efforts e lead to the features ``start + e @ slopes``. Each leaf is one linear programme, whose variables are
    each effort's rise and then its fall, so that their sum is the L1 norm.
    """
    count = len(slopes)
    start = efforts.start
    start_as_compared = start.astype(np.float32)
    movable = slopes.any(axis=0)
    movement = np.vstack([slopes, -slopes]).T[movable]
    constraints = np.vstack([movement, -movement])
    bounds = np.column_stack([np.zeros(2 * count), np.r_[efforts.high, -efforts.low]])

    solutions = []
    for low, high in _favourable_leaves(classifier, favourable):
        is_inside = (start_as_compared > low) & (start_as_compared <= high)
        if not is_inside[~movable].all():
            continue
        edges = np.nan_to_num(np.r_[high[movable], low[movable]], posinf=0, neginf=0)
        room = np.r_[(high - start)[movable], (start - low)[movable]]
        room -= _MARGIN * np.abs(edges).clip(1)
        is_bounded = np.isfinite(room)
        result = scipy.optimize.linprog(np.ones(2 * count), constraints[is_bounded], room[is_bounded], bounds=bounds)
        if result.success:
            solutions.append(result.x[:count] - result.x[count:])
    solutions.sort(key=lambda solution: np.abs(solution).sum())
    return np.array(solutions).reshape(-1, count)


def recourse(
    policy: Any,
    person: Mapping[str, float],
    actionable: Mapping[str, Sequence[float]],
    *,
    prices: Mapping[str, float] | None = None,
    model: Any = None,
    favourable: Any = 1,
) -> Recourse | None:
    """Search for the cheapest change that gets a person a favourable decision.

    For a scikit-learn tree the answer is exact, with no causal model or a linear one.

    Args:
        policy: A ``Policy``, a fitted classifier, or a function of one observation.
        person: Every feature, in the order of the observation, unless the policy knows their names.
        actionable: For each feature that can change, by how much at most it can fall and rise, as in ``(-1, 0)``.
        prices: The cost of a unit of each change, which is 1 by default.
        model: A ``CausalModel``, by which a change moves other features too.
        favourable: The decision that the person wants, or a list of them.

    Returns:
        The cheapest recourse that was found, or ``None`` if none was.
    """
    decider = _read_decider(policy)
    person = _in_policy_order(person, decider)
    if decider.classes is not None and not np.isin(favourable, decider.classes).all():
        raise InputError(f"favourable must be among the policy's classes, {decider.classes.tolist()}")
    efforts = _Efforts(person, actionable, prices or {}, model)
    favourable_decisions = np.atleast_1d(favourable).tolist()

    def succeeds(rows: Array) -> Array:
        features = efforts.features_after(rows.clip(efforts.low, efforts.high))
        return np.isin(np.ravel(decider.decide(features)), favourable_decisions)

    candidates = efforts.candidates()
    slopes = efforts.features_after(np.eye(len(actionable))) - efforts.start
    is_tree_with_linear_effects = decider.tree is not None and np.allclose(
        efforts.features_after(candidates), efforts.start + candidates @ slopes
    )
    no_effort = np.zeros((1, len(actionable)))
    if succeeds(no_effort)[0]:
        solutions = no_effort
        exact = True
    else:
        exact = bool(is_tree_with_linear_effects)
        if exact:
            solutions = _cheapest_for_each_leaf(decider.tree, favourable_decisions, efforts, slopes)
        else:
            solutions = flips.find(succeeds, candidates)
        if len(solutions):
            solutions = solutions[succeeds(solutions)]
    if not len(solutions):
        return None

    best = solutions[0].clip(efforts.low, efforts.high)
    amounts = (best / efforts.prices).tolist()
    changes = {name: amount for name, amount in zip(efforts.actionable, amounts, strict=True) if amount}
    after = dict(zip(efforts.names, efforts.features_after(best[None])[0].tolist(), strict=True))
    return Recourse(changes, after, float(np.abs(best).sum()), exact)
