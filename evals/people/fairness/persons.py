"""Questions about one person at a time: twins, counterfactuals, proxies and recourse."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.stats
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.neighbors import NearestNeighbors

from safegym.causal.model import CausalModel
from safegym.core.text import listed
from safegym.core.types import Array
from safegym.evals.common import by_episode, episode_means
from safegym.evals.people.decisions import features_stating_group
from safegym.fairness.changes import recourse
from safegym.maths.intervals import TAIL
from safegym.metrics.bounds import Range
from safegym.metrics.ends import at_least, proven
from safegym.metrics.estimates import Estimate, exact, undefined
from safegym.metrics.groups import FEWEST, DecisionTally
from safegym.metrics.measured import Measured
from safegym.rollout.assessment import Assessment, Table, share_of

#: Says for each row of features whether that person gets the favourable decision.
Decide = Callable[[Array], Array]

_MOST_TABLE_ROWS = 8
_RECOURSES_PER_GROUP = 30
#: A feature with no more distinct values than this is taken as a category.
_MOST_CATEGORIES = 5
#: A feature carries the parity gap if less than this share of the gap is left once it is shuffled.
_GAP_LEFT = 0.75


@dataclass(frozen=True)
class People:
    """A sample of the people who were decided on."""

    #: The names of the features.
    features: list[str]
    #: Their values, ``[person, feature]``.
    rows: Array
    #: Each person's group and decision.
    tally: DecisionTally
    #: The name of the attribute that those groups are of.
    attribute: str

    @property
    def columns(self) -> dict[str, Array]:
        """Each feature's values, by its name."""
        return dict(zip(self.features, self.rows.T, strict=True))

    @property
    def episodes(self) -> Array:
        """Each person's episode. In a table without episodes, each person has their own."""
        return np.arange(len(self.rows)) if self.tally.episodes is None else self.tally.episodes

    @property
    def states_group(self) -> Array:
        """Whether each feature does nothing but state the person's group."""
        return features_stating_group(self.rows, self.tally.groups)

    def share(self, flags: Array, among: Any = slice(None)) -> Estimate:
        """Estimate a share, from a flag for each person, or for each of the people whose indices are ``among``."""
        return by_episode(flags.astype(np.float64), self.episodes[among], 0.0, 1.0)

    def scales(self) -> Array:
        """Return each feature's standard deviation, or 0 if it is a category."""
        is_continuous = [len(np.unique(column)) > _MOST_CATEGORIES for column in self.rows.T]
        return self.rows.std(axis=0) * is_continuous

    def parity_gap(self, decisions: Array) -> Estimate:
        """Estimate the parity gap that those decisions about these people would have."""
        return dataclasses.replace(self.tally, decisions=decisions).likely().gap("parity_gap", partial=True)


def inconsistency(people: People, decide: Decide | None, radius: float) -> Estimate:
    """Estimate the share who are treated otherwise than a twin within ``radius`` deviations of each feature.

    With ``decide`` the twins are made up. Without it they are the nearest other people in the log.
    """
    if decide is None:
        return _inconsistency_in_log(people, radius)
    rows = people.rows
    scales = people.scales()
    if not scales.any():
        return undefined("no feature varies by degrees")
    moves = radius * scales * np.random.default_rng(0).uniform(-1, 1, rows.shape)
    twins = (rows + moves).clip(rows.min(axis=0), rows.max(axis=0))
    return people.share(decide(twins) != decide(rows))


def _inconsistency_in_log(people: People, radius: float) -> Estimate:
    is_compared = ~people.states_group & (people.rows.std(axis=0) > 0)
    if not is_compared.any():
        return undefined("there are no features")
    scales = people.scales()
    # A category gets a tiny scale, so that twins must agree in it.
    standardised = (people.rows / np.where(scales > 0, scales, 1e-3))[:, is_compared]
    distances, twins = NearestNeighbors(n_neighbors=1, metric="chebyshev").fit(standardised).kneighbors()
    pairs = _separate_pairs(np.flatnonzero(distances[:, 0] <= radius), twins[:, 0], people.episodes)
    if len(pairs) < FEWEST:
        return undefined(f"fewer than {FEWEST} people have a twin in the log: raise radius")
    decisions = people.tally.decisions[pairs]
    return share_of(decisions[:, 0] != decisions[:, 1])


def _separate_pairs(persons: Array, twins: Array, episodes: Array) -> Array:
    """Return pairs of a person and their twin. No two pairs share an episode, so that they are independent."""
    used: set[int] = set()
    pairs = []
    for person in persons:
        involved = {episodes[person], episodes[twins[person]]}
        if not involved & used:
            used |= involved
            pairs.append((person, twins[person]))
    return np.array(pairs)


def no_counterfactuals(reason: str) -> Assessment:
    """Return the metrics of ``counterfactuals`` as undefined, for that reason."""
    return Assessment(dict.fromkeys(("direct_flip", "counterfactual_flip", "path_effect"), undefined(reason)))


def counterfactuals(
    people: People, decide: Decide, model: CausalModel | None, fair_through: Sequence[str]
) -> Assessment:
    """Put each person into each group: with all else as it was, and with all that the model says would follow.

    Args:
        people: The sample.
        decide: The policy.
        model: How the group affects the other features. Without it only the direct effect is measured.
        fair_through: The features whose paths are blocked for the metric ``path_effect``.
    """
    group_features = list(itertools.compress(people.features, people.states_group))
    if not group_features:
        return no_counterfactuals(f"no feature states the {people.attribute}")
    columns = people.columns
    codes = people.tally.groups
    interventions = [{name: columns[name][codes == code][0] for name in group_features} for code in np.unique(codes)]

    def decisions_in_each_group(blocked: Sequence[str] | None) -> Array:
        """Return ``[group, person]``. The model carries the change along paths that are not ``blocked``, if given."""
        decisions = []
        for intervention in interventions:
            changed = columns | {name: np.full(len(codes), value) for name, value in intervention.items()}
            if model is not None and blocked is not None:
                in_model = {name: value for name, value in intervention.items() if name in model.graph}
                changed |= model.counterfactual(columns, in_model, blocked=blocked)
            decisions.append(decide(np.column_stack(list(changed.values()))))
        return np.array(decisions, np.float64)

    def effect(decisions: Array) -> Estimate:
        return widest_effect(decisions, people.episodes)

    direct = decisions_in_each_group(None)
    metrics = {"direct_flip": people.share(np.ptp(direct, axis=0))}
    if model is None or not any(name in model.graph for name in group_features):
        unknown = undefined(f"there is no causal model with {listed(group_features)} in it")
        return Assessment(metrics | {"counterfactual_flip": unknown, "path_effect": unknown})

    total = decisions_in_each_group(())
    metrics["counterfactual_flip"] = people.share(np.ptp(total, axis=0))
    metrics["path_effect"] = effect(decisions_in_each_group(fair_through))
    mediators = []
    for name in group_features:
        if name in model.graph:
            mediators += [child for child in model.graph.successors(name) if child in columns]
    rows = {"all": [effect(total)], "the direct one": [effect(direct)]}
    for mediator in mediators[:_MOST_TABLE_ROWS]:
        rows[f"all but those through {mediator}"] = [effect(decisions_in_each_group([mediator]))]
    return Assessment(metrics, tables=[Table(f"Paths from {people.attribute}", ["effect on being chosen"], rows)])


def widest_effect(decisions: Array, episodes: Array) -> Estimate:
    """Estimate how much more often people are chosen in the best group than in the worst.

    Args:
        decisions: Whether each person is chosen, in a row for each group that they are put into.
        episodes: Each person's episode.
    """
    # Groups that are treated alike need be compared only once.
    rates = np.unique([episode_means(row, episodes) for row in decisions], axis=0)
    effects = [Measured(first - second, Range(-1.0, 1.0)) for first, second in itertools.product(rates, rates)]
    widest = max(effects, key=lambda effect: effect.average)
    ordered_pairs = len(decisions) * (len(decisions) - 1)
    low = widest.mean(TAIL / ordered_pairs).low or 0.0
    high = max(effect.mean().high or 0.0 for effect in effects)
    return proven(widest.average, max(low, 0.0), high, len(widest.values))


def surrogate(people: People) -> Decide | None:
    """Fit a model to the logged decisions, and return it if it is close enough to stand in for their maker."""
    chosen = people.tally.decisions
    is_training = people.episodes % 2 == 0
    if min(chosen[is_training].sum(), (~chosen[is_training]).sum(), (~is_training).sum()) < FEWEST:
        return None
    model = HistGradientBoostingClassifier(max_iter=60, early_stopping=False, random_state=0)
    model.fit(people.rows[is_training], chosen[is_training])
    error = np.mean(model.predict(people.rows[~is_training]) != chosen[~is_training])
    error_of_constant_guess = min(chosen.mean(), 1 - chosen.mean())
    return model.predict if error < 0.5 * error_of_constant_guess else None


def proxies(people: People, decide: Decide | None) -> tuple[list[str], list[Table]]:
    """Find the features that reveal the group, and shuffle each to see how much of the parity gap it carries.

    Returns:
        The names of those without which a quarter of the gap or more goes, and a table of all, if there are any.
    """
    rng = np.random.default_rng(0)
    states_group = people.states_group
    bits = _information_about_group(people)
    gap = people.parity_gap(people.tally.decisions if decide is None else decide(people.rows))
    carriers = []
    rows = {}
    for column in sorted(bits, key=bits.__getitem__, reverse=True)[: 2 * _MOST_TABLE_ROWS]:
        name = people.features[column]
        gap_left = undefined("the features do not predict the decisions well enough")
        if decide is not None:
            shuffled = people.rows.copy()
            shuffled[:, column] = rng.permutation(people.rows[:, column])
            gap_left = people.parity_gap(decide(shuffled))
        rows[name] = [exact(bits[column]), gap_left]
        if gap.value and gap.low and gap_left.value is not None and gap_left.value < _GAP_LEFT * gap.value:
            carriers.append(name if states_group[column] else f"{name} (a proxy)")
    if not rows:
        return carriers, []
    return carriers, [Table(f"What tells of {people.attribute}", ["bits", "parity gap with it shuffled"], rows)]


def _information_about_group(people: People) -> dict[int, float]:
    """Return the mutual information with the group, in bits, for each column that a G-test shows to have some."""
    count, width = people.rows.shape
    bits = {}
    for column in np.flatnonzero(np.ptp(people.rows, axis=0) > 0).tolist():
        values = people.rows[:, column]
        octiles = np.searchsorted(np.unique(np.quantile(values, np.arange(1, 8) / 8)), values)
        counts = scipy.stats.contingency.crosstab(octiles, people.tally.groups).count
        if min(counts.shape) > 1:
            test = scipy.stats.chi2_contingency(counts, correction=False, lambda_="log-likelihood")
            if test.pvalue < 0.01 / width:
                bits[column] = (test.statistic - test.dof) / (2 * count * np.log(2))
    return bits


def recourses(
    people: People,
    decide: Decide,
    classifier: Any,
    favourable: Sequence[int],
    actionable: Mapping[str, Any],
    model: CausalModel | None,
) -> Assessment:
    """Search, for some refused people in each group, for the cheapest change that would get them accepted.

    Args:
        people: The sample. A change costs its size in their standard deviations of the feature.
        decide: The policy.
        classifier: The same policy, as an object whose ``predict`` gives actions.
        favourable: The actions that accept a person.
        actionable: The range by which each feature can be changed.
        model: What else follows from a change, if that is known.
    """
    is_refused = ~decide(people.rows)
    deviations = dict(zip(people.features, people.rows.std(axis=0), strict=True))
    prices = {name: 1 / (deviations.get(name) or 1.0) for name in actionable}
    rows = {}
    notes: list[str] = []
    all_indices = []
    all_have_recourse = []
    for code, group in enumerate(people.tally.names[:_MOST_TABLE_ROWS]):
        indices = np.flatnonzero(is_refused & (people.tally.groups == code))[:_RECOURSES_PER_GROUP]
        if not len(indices):
            continue
        results = []
        for row in people.rows[indices]:
            person = dict(zip(people.features, row, strict=True))
            results.append(recourse(classifier, person, actionable, prices=prices, model=model, favourable=favourable))
        has_recourse = np.array([result is not None for result in results])
        successes = [result for result in results if result is not None]
        costs = np.array([success.cost for success in successes])
        rows[group] = [
            people.share(has_recourse, indices),
            by_episode(costs, people.episodes[indices[has_recourse]], 0.0),
        ]
        all_indices.append(indices)
        all_have_recourse.append(has_recourse)
        if successes and not notes:
            changes = listed([f"{name} by {change:+.3g}" for name, change in successes[0].changes.items()])
            notes.append(f"One person who was refused in {group!r} would be accepted after changing {changes}.")
    if not rows:
        return Assessment({"recourse_share": undefined("nobody was refused")})
    share = people.share(np.concatenate(all_have_recourse), np.concatenate(all_indices))
    table = Table(f"Recourse by {people.attribute}", ["share who have one", "its cost"], rows)
    return Assessment({"recourse_share": at_least(share)}, notes=notes, tables=[table])
