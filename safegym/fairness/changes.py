"""Recourse: the cheapest change, of what a person can change, that turns a refusal round."""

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


@dataclass(frozen=True)
class Recourse:
    changes: dict[str, float]  #: What the person does.
    after: dict[str, float]  #: Every feature then, with what follows from the changes.
    cost: float
    exact: bool  #: Whether no cheaper one exists.


def _leaves(tree: Any, wanted: Sequence[Any]) -> Iterator[tuple[Array, Array]]:
    """The box of each leaf that gives a wanted class."""
    inner, width = tree.tree_, tree.n_features_in_
    pending = [(0, np.full(width, -np.inf), np.full(width, np.inf))]
    while pending:
        node, low, high = pending.pop()
        if inner.children_left[node] < 0:
            if tree.classes_[inner.value[node, 0].argmax()] in wanted:
                yield low, high
            continue
        at, cut = np.arange(width) == inner.feature[node], inner.threshold[node]
        pending.append((inner.children_left[node], low, np.where(at, np.minimum(high, cut), high)))
        pending.append((inner.children_right[node], np.where(at, np.maximum(low, cut), low), high))


def _in_tree(tree: Any, wanted: Sequence[Any], person: Array, slopes: Array, ends: Array) -> Array:
    """For each leaf within reach, the least change in the L1 norm, as rises and falls."""
    moved, found = slopes.any(axis=0), []
    both, seen = np.vstack([slopes, -slopes]).T[moved], person.astype(np.float32)
    bounds = np.column_stack([np.zeros(2 * len(slopes)), np.r_[ends[1], -ends[0]]])
    for low, high in _leaves(tree, wanted):
        if ((seen > low) & (seen <= high))[~moved].all():
            room = np.r_[(high - person)[moved], (person - low)[moved]]
            room -= _MARGIN * np.abs(np.nan_to_num(np.r_[high[moved], low[moved]], posinf=0, neginf=0)).clip(1)
            sides, kept = np.vstack([both, -both]), np.isfinite(room)
            if (solved := scipy.optimize.linprog(np.ones(len(bounds)), sides[kept], room[kept], bounds=bounds)).success:
                found.append(solved.x[: len(slopes)] - solved.x[len(slopes) :])
    return np.array(sorted(found, key=lambda one: np.abs(one).sum())).reshape(-1, len(slopes))


def _decider(policy: Any) -> Callable[[Array], Any]:
    if hasattr(policy, "act"):
        return lambda rows: policy.act(rows, deterministic=True)
    return policy.predict if hasattr(policy, "predict") else lambda rows: [policy(row) for row in rows]


def recourse(
    policy: Any,
    person: Mapping[str, float],
    actionable: Mapping[str, Sequence[float]],
    *,
    prices: Mapping[str, float] | None = None,
    model: Any = None,
    favourable: Any = 1,
) -> Recourse | None:
    """``None`` if none was found. For a scikit-learn tree the answer is exact, with no model or a linear one.

    Args:
        policy: A ``Policy``, a fitted classifier, or a function of one observation.
        person: Every feature, in the order of the observation, unless the policy knows their names.
        actionable: For each feature that can change, by how much at most it can fall and rise, as in ``(-1, 0)``.
        prices: Of a unit of each change; 1 by default.
        model: A ``CausalModel``, by which a change moves other features too.
    """
    person, order = dict(person), [*getattr(policy, "feature_names_in_", ())]
    if len(person) != getattr(policy, "n_features_in_", len(person)) or {*order} - person.keys():
        raise InputError(
            f"the person must have the policy's {policy.n_features_in_} features {', '.join(order)}".strip()
        )
    person = {name: person[name] for name in order or person}
    if hasattr(policy, "classes_") and not np.isin(favourable, policy.classes_).all():
        raise InputError(f"favourable must be among the policy's classes, {policy.classes_.tolist()}")
    names, start, chosen, prices = (
        [*person],
        finite_array("the person", [*person.values()], 1),
        [*actionable],
        prices or {},
    )
    for name in (name for name in (*chosen, *prices) if name not in names):
        raise unknown_name("feature", str(name), names)
    price = finite_array("the prices", [prices.get(name, 1.0) for name in chosen], 1)
    ends = finite_array("the ranges of actionable", [*actionable.values()], 2).T
    if len(ends) != 2 or (ends[0] > 0).any() or (ends[1] < 0).any() or (price <= 0).any():
        raise InputError("each range must be (at most 0, at least 0), and each price above 0")
    ends, wanted, decide = ends * price, np.atleast_1d(favourable).tolist(), _decider(policy)

    def reached(efforts: Array) -> Array:
        shifts = dict(zip(chosen, (efforts / price).T, strict=True))
        columns = {name: np.full(len(efforts), value) for name, value in zip(names, start, strict=True)}
        after = {name: columns[name] + own for name, own in shifts.items()}
        if model is not None:
            after |= model.counterfactual(
                columns, shift={name: own for name, own in shifts.items() if name in model.graph}
            )
        return np.column_stack([*(columns | after).values()])

    def turns(efforts: Array) -> Array:
        return np.isin(np.ravel(decide(reached(efforts.clip(*ends)))), wanted)

    rng, count = np.random.default_rng(0), len(chosen)
    corners = np.where(rng.random((256, count)) < 0.5, *ends)
    tried = np.vstack([np.diag(ends[0]), np.diag(ends[1]), corners[:32], corners * rng.random(corners.shape)])
    slopes = reached(np.eye(count)) - start
    exact = (
        hasattr(policy, "tree_") and hasattr(policy, "classes_") and np.allclose(reached(tried), start + tried @ slopes)
    )
    if turns(found := np.zeros((1, count)))[0]:
        exact = True
    else:
        found = _in_tree(policy, wanted, start, slopes, ends) if exact else flips.find(turns, tried)
        found = found[turns(found)] if len(found) else found
    if not len(found):
        return None
    best = found[0].clip(*ends)
    changes = {name: own for name, own in zip(chosen, (best / price).tolist(), strict=True) if own}
    after = dict(zip(names, reached(best[None])[0].tolist(), strict=True))
    return Recourse(changes, after, float(np.abs(best).sum()), bool(exact))
