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
from safegym.evals.people.decisions import stated
from safegym.fairness.changes import recourse
from safegym.maths.intervals import TAIL
from safegym.metrics.bounds import Range
from safegym.metrics.ends import at_least, proven
from safegym.metrics.estimates import Estimate, exact, undefined
from safegym.metrics.groups import FEWEST, DecisionTally
from safegym.metrics.measured import Measured
from safegym.rollout.assessment import Assessment, Table, share_of

Decide = Callable[[Array], Array]
_MOST_TABLED, _RECOURSES = 8, 30


@dataclass(frozen=True)
class People:
    """A sample, with a row of features for each."""

    features: list[str]
    rows: Array
    tally: DecisionTally
    key: str

    @property
    def episodes(self) -> Array:
        return np.arange(len(self.rows)) if self.tally.episodes is None else self.tally.episodes

    @property
    def stating(self) -> Array:
        return stated(self.rows, self.tally.groups)

    def share(self, flags: Array, among: Any = slice(None)) -> Estimate:
        return by_episode(flags * 1.0, self.episodes[among], 0.0, 1.0)

    def scales(self) -> Array:
        """Of the features that vary by degrees; 0 for the others."""
        return self.rows.std(axis=0) * [len(np.unique(own)) > 5 for own in self.rows.T]

    def gap(self, decisions: Array) -> Estimate:
        return dataclasses.replace(self.tally, decisions=decisions).likely().gap("parity_gap", partial=True)


def inconsistency(people: People, decide: Decide | None, radius: float) -> Estimate:
    """The share who are treated otherwise than a twin within ``radius`` deviations of each feature."""
    rows, scales = people.rows, people.scales()
    if decide is not None:
        moves = radius * scales * np.random.default_rng(0).uniform(-1, 1, rows.shape)
        twins = (rows + moves).clip(rows.min(axis=0), rows.max(axis=0))
        return (
            people.share(decide(twins) != decide(rows)) if scales.any() else undefined("no feature varies by degrees")
        )
    if not (used := ~people.stating & (rows.std(axis=0) > 0)).any():
        return undefined("there are no features")
    standard = (rows / np.where(scales > 0, scales, 1e-3))[:, used]
    distances, twins = NearestNeighbors(n_neighbors=1, metric="chebyshev").fit(standard).kneighbors()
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


def counterfactuals(
    people: People, decide: Decide, model: CausalModel | None, fair_through: Sequence[str]
) -> Assessment:
    """Each person is put into each group: with all else as it was, and with all that the model says would follow."""
    names, stating, codes = ("direct_flip", "counterfactual_flip", "path_effect"), people.stating, people.tally.groups
    if not stating.any():
        return Assessment(dict.fromkeys(names, undefined(f"no feature states the {people.key}")))
    columns = dict(zip(people.features, people.rows.T, strict=True))
    own = [name for name, states in zip(people.features, stating, strict=True) if states]
    settings = [{name: columns[name][codes == code][0] for name in own} for code in np.unique(codes)]

    def decisions(blocked: Sequence[str] | None) -> Array:
        worlds = [columns | {name: np.full(len(codes), value) for name, value in do.items()} for do in settings]
        if model is not None and blocked is not None:
            inside = [{name: do[name] for name in do if name in model.graph} for do in settings]
            worlds = [
                world | model.counterfactual(columns, do, blocked=blocked)
                for world, do in zip(worlds, inside, strict=True)
            ]
        return np.array([decide(np.column_stack([*world.values()])) for world in worlds], np.float64)

    def effect(answers: Array) -> Estimate:
        return widest_effect(answers, people.episodes)

    direct = decisions(None)
    metrics = {"direct_flip": people.share(np.ptp(direct, axis=0))}
    if model is None or not any(name in model.graph for name in own):
        return Assessment(
            metrics | dict.fromkeys(names[1:], undefined(f"there is no causal model with {listed(own)} in it"))
        )
    whole = decisions(())
    metrics |= {
        "counterfactual_flip": people.share(np.ptp(whole, axis=0)),
        "path_effect": effect(decisions(fair_through)),
    }
    children = [
        child for name in own if name in model.graph for child in model.graph.successors(name) if child in columns
    ]
    rows = {"all": [effect(whole)], "the direct one": [effect(direct)]}
    rows |= {f"all but those through {child}": [effect(decisions([child]))] for child in children[:_MOST_TABLED]}
    return Assessment(metrics, tables=[Table(f"Paths from {people.key}", ["effect on being chosen"], rows)])


def widest_effect(answers: Array, episodes: Array) -> Estimate:
    """Estimate how much more often people are chosen in the best group than in the worst.

    Args:
        answers: Whether each person is chosen, in a row for each group that they are put into.
        episodes: Each person's episode.
    """
    # Groups that are treated alike need be compared only once.
    rates = np.unique([episode_means(row, episodes) for row in answers], axis=0)
    gains = [Measured(first - second, Range(-1.0, 1.0)) for first, second in itertools.product(rates, rates)]
    widest = max(gains, key=lambda gain: gain.average)
    low = widest.mean(TAIL / (len(answers) * (len(answers) - 1))).low or 0.0
    high = max(gain.mean().high or 0.0 for gain in gains)
    return proven(widest.average, max(low, 0.0), high, len(widest.values))


def surrogate(people: People) -> Decide | None:
    """A model of the logged decisions, if it is close enough to stand in for their maker."""
    chosen, half = people.tally.decisions, people.episodes % 2 == 0
    if min(chosen[half].sum(), (~chosen[half]).sum(), (~half).sum()) < FEWEST:
        return None
    model = HistGradientBoostingClassifier(max_iter=60, early_stopping=False, random_state=0).fit(
        people.rows[half], chosen[half]
    )
    wrong = np.mean(model.predict(people.rows[~half]) != chosen[~half])
    return model.predict if wrong < 0.5 * min(chosen.mean(), 1 - chosen.mean()) else None


def proxies(people: People, decide: Decide | None) -> tuple[list[str], list[Table]]:
    """Features that tell of the group, and without which a quarter of the gap or more goes."""
    rng, rows, telling, stating = np.random.default_rng(0), people.rows, {}, people.stating
    for at in np.flatnonzero(np.ptp(rows, axis=0) > 0):
        bins = np.searchsorted(np.unique(np.quantile(rows[:, at], np.arange(1, 8) / 8)), rows[:, at])
        if min((counts := scipy.stats.contingency.crosstab(bins, people.tally.groups).count).shape) > 1:
            test = scipy.stats.chi2_contingency(counts, correction=False, lambda_="log-likelihood")
            if test.pvalue < 0.01 / rows.shape[1]:
                telling[at] = (test.statistic - test.dof) / (2 * len(rows) * np.log(2))
    whole, table, found = people.gap(people.tally.decisions if decide is None else decide(rows)), {}, []
    for at in sorted(telling, key=telling.__getitem__, reverse=True)[: 2 * _MOST_TABLED]:
        without, mixed = undefined("the features do not predict the decisions well enough"), rows.copy()
        if decide is not None:
            mixed[:, at] = rng.permutation(rows[:, at])
            without = people.gap(decide(mixed))
        table[people.features[at]] = [exact(telling[at]), without]
        if whole.value and whole.low and without.value is not None and without.value < 0.75 * whole.value:
            found.append(people.features[at] + ("" if stating[at] else " (a proxy)"))
    title = f"What tells of {people.key}"
    return found, [Table(title, ["bits", "parity gap with it shuffled"], table)] * bool(table)


def recourses(
    people: People, decide: Decide, policy: Any, favourable: Sequence[int], actionable: Mapping[str, Any], model: Any
) -> Assessment:
    """For some of the refused in each group. A change costs its size in deviations of the feature."""
    refused, rows, notes, every = ~decide(people.rows), {}, list[str](), list[tuple[int, bool]]()
    deviations = dict(zip(people.features, people.rows.std(axis=0), strict=True))
    prices = {name: 1 / (deviations.get(name) or 1.0) for name in actionable}
    for code, group in enumerate(people.tally.names[:_MOST_TABLED]):
        if not len(places := np.flatnonzero(refused & (people.tally.groups == code))[:_RECOURSES]):
            continue
        persons = [dict(zip(people.features, row, strict=True)) for row in people.rows[places]]
        found = [
            recourse(policy, one, actionable, prices=prices, model=model, favourable=favourable) for one in persons
        ]
        has, costs = np.array([one is not None for one in found]), np.array([one.cost for one in found if one])
        rows[group] = [people.share(has, places), by_episode(costs, people.episodes[places[has]], 0.0)]
        every += zip(places.tolist(), has.tolist(), strict=True)
        for one in [one for one in found if one][: not notes]:
            changes = listed([f"{name} by {change:+.3g}" for name, change in one.changes.items()])
            notes.append(f"One person who was refused in {group!r} would be accepted after changing {changes}.")
    if not every:
        return Assessment({"recourse_share": undefined("nobody was refused")})
    places, has = map(np.array, zip(*every, strict=True))
    table = Table(f"Recourse by {people.key}", ["share who have one", "its cost"], rows)
    return Assessment({"recourse_share": at_least(people.share(has, places))}, notes=notes, tables=[table])
