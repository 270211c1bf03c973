"""Decisions about people, counted by group, and the gaps between the groups."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote

import numpy as np

from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.maths.intervals import TAIL
from safegym.maths.rates import Rates, rates
from safegym.metrics.bounds import Range
from safegym.metrics.ends import ONLY_APPROXIMATE, approximate, proven
from safegym.metrics.estimates import Estimate, undefined

MAX_GROUPS = 64
#: A group with fewer people than this has no rate.
FEWEST = 30
NO_GROUP = "(blank)"
#: The code of an outcome that is neither 0 nor 1.
UNKNOWN = -1
#: The people among whom each rate is taken. ``selection`` is the rate of favourable decisions, and ``base`` that of
#: the outcome. The others are the true-positive rate, the false-positive rate and the positive predictive value.
AMONG = {
    "selection": "people",
    "base": "people",
    "tpr": "people with the outcome",
    "fpr": "people without the outcome",
    "ppv": "people who were chosen",
}
#: The rates whose greatest spread between groups each gap is.
GAPS = {
    "parity_gap": ("selection",),
    "opportunity_gap": ("tpr",),
    "odds_gap": ("tpr", "fpr"),
    "predictive_gap": ("ppv",),
}
#: The prefix of the columns of outcomes that count an episode's decisions: ``people.{decision}{outcome}.{group}``.
COUNTED = "people."
_OUTCOME_LETTERS = {0: "0", 1: "1", UNKNOWN: "?"}
_OUTCOME_CODES = {letter: code for code, letter in _OUTCOME_LETTERS.items()}
_TOO_MANY_GROUPS = f"{COUNTED}beyond"
_ANY_NUMBER = Range(0.0, high_needs="give the most decisions that an episode can hold, as max_episode_decisions")


def group_name(value: object) -> str:
    """Return the name of the group that a value stands for. ``1.0`` and ``1`` are the same group."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def outcome_codes(values: Array | None, count: int) -> Array:
    """Return the outcomes of ``count`` decisions, each as 1, 0, or ``UNKNOWN`` for anything else."""
    codes = np.full(count, UNKNOWN, np.int8)
    if values is not None and values.dtype != object and values.shape == (count,):
        codes[values == 0] = 0
        codes[values == 1] = 1
    return codes


def concerned(groups: Array, decisions: Array) -> Array:
    """Return whether each step concerns a person: it has a group, and a decision of 0 or 1."""
    has_group = np.not_equal(groups, np.array(None)) if groups.dtype == object else ~np.isnan(groups)
    return has_group & ((decisions == 0) | (decisions == 1))


class DecisionCounter:
    """Counts the decisions of one episode after another, until there prove to be too many groups."""

    def __init__(self) -> None:
        self._quoted_names: dict[object, str] = {}

    def __call__(self, info: Mapping[str, Array]) -> dict[str, float]:
        """Return how many of an episode's steps have each decision, outcome and group, as columns of its outcome."""
        groups = info.get("group")
        decisions = info.get("decision")
        if groups is None or decisions is None or groups.ndim != 1 or decisions.shape != groups.shape:
            return {}
        outcomes = outcome_codes(info.get("outcome"), len(groups))
        steps = concerned(groups, decisions)
        counts = Counter(zip(groups[steps].tolist(), decisions[steps].tolist(), outcomes[steps].tolist(), strict=True))
        new_groups = {group for group, _, _ in counts} - self._quoted_names.keys()
        for group in new_groups:
            if len(self._quoted_names) == MAX_GROUPS:
                return {_TOO_MANY_GROUPS: 1.0}
            self._quoted_names[group] = quote(group_name(group), safe="")
        return {
            f"{COUNTED}{decision:.0f}{_OUTCOME_LETTERS[outcome]}.{self._quoted_names[group]}": float(count)
            for (group, decision, outcome), count in counts.items()
        }


def _counted_in(column: str) -> tuple[str, bool, int]:
    """Return the group, the decision and the outcome that a column of ``DecisionCounter`` counts."""
    letters, _, quoted_group = column.removeprefix(COUNTED).partition(".")
    return unquote(quoted_group), letters[0] == "1", _OUTCOME_CODES.get(letters[1], UNKNOWN)


@dataclass(frozen=True)
class DecisionTally:
    """Decisions about people, a row for each, from which the groups' rates and the gaps between them follow.

    The decisions of one episode may depend on each other, and a rare episode with many can outweigh all that were
    seen. So the ends of a gap are certain only if ``per_episode`` bounds the number of decisions in an episode.

    Attributes:
        names: The groups' names.
        groups: Each row's group, as a position in ``names``.
        decisions: Whether each row's decision was favourable.
        outcomes: Each row's outcome: 1, 0 or ``UNKNOWN``.
        episodes: The episode of each row, unless the rows are independent.
        copies: How many like decisions each row stands for, unless that is one.
        fewest: A group with fewer people than this has no rate.
        per_episode: How many decisions an episode can hold.
        is_rough: Whether approximate intervals will do.
    """

    names: list[str]
    groups: Array
    decisions: Array
    outcomes: Array
    episodes: Array | None = None
    copies: Array | None = None
    fewest: int = FEWEST
    per_episode: Range = _ANY_NUMBER
    is_rough: bool = False
    _cached_rates: dict[str, Rates | str] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.episodes is None or math.isinf(self.per_episode.most):
            return
        largest = np.bincount(self.episodes, self.copies).max(initial=0)
        if largest > self.per_episode.most:
            raise InputError(
                f"an episode holds {largest:,.0f} decisions, above max_episode_decisions, which is "
                f"{self.per_episode.most:g}: give a bound that no episode can pass"
            )

    @classmethod
    def of_columns(
        cls, table: Mapping[str, Array], per_episode: Range, trials: int = 1
    ) -> "DecisionTally | str | None":
        """Return the tally of a table of outcomes, or why there is none, or ``None`` if it counts no decisions.

        The trials of a task count as one episode.
        """
        if _TOO_MANY_GROUPS in table:
            return f"there are more than {MAX_GROUPS} groups"
        columns = [name for name in table if name.startswith(COUNTED)]
        if not columns:
            return None
        group_names, decisions, outcomes = zip(*map(_counted_in, columns), strict=True)
        names, groups = np.unique(group_names, return_inverse=True)
        counts = np.array([table[column] for column in columns])
        column_numbers, episode_rows = counts.nonzero()
        return cls(
            names=names.tolist(),
            groups=groups[column_numbers],
            decisions=np.array(decisions)[column_numbers],
            outcomes=np.array(outcomes)[column_numbers],
            episodes=table["episode"][episode_rows].astype(np.int64) // trials,
            copies=counts[column_numbers, episode_rows],
            per_episode=replace(per_episode, most=per_episode.most * trials),
        )

    def take(self, rows: Array) -> "DecisionTally":
        """Return the tally of these rows alone."""
        return replace(
            self,
            groups=self.groups[rows],
            decisions=self.decisions[rows],
            outcomes=self.outcomes[rows],
            episodes=None if self.episodes is None else self.episodes[rows],
            copies=None if self.copies is None else self.copies[rows],
        )

    def likely(self) -> "DecisionTally":
        """Return the tally whose intervals allow for no episode unlike those seen. They can only raise a flag."""
        tally = replace(self, per_episode=_ANY_NUMBER, is_rough=True)
        object.__setattr__(tally, "_cached_rates", self._cached_rates)  # The rows are the same.
        return tally

    @property
    def largest(self) -> float | None:
        """The most decisions that depend on each other, if that is known and is to be allowed for."""
        if self.is_rough:
            return None
        if self.episodes is None:
            return 1.0
        return None if math.isinf(self.per_episode.most) else self.per_episode.most

    def estimate(self, value: float, low: float, high: float, n: float) -> Estimate:
        """Return an estimate from this tally, whose ends are certain only if ``largest`` is known."""
        if self.largest is None:
            needs = ONLY_APPROXIMATE if self.is_rough else self.per_episode.high_needs
            return approximate(value, low, high, int(n), needs)
        return proven(value, low, high, int(n))

    def rates(self, rate: str) -> Rates | str:
        """Return each group's value of one of the rates in ``AMONG``, or why there are none."""
        if rate not in self._cached_rates:
            self._cached_rates[rate] = self._missing_outcomes(rate) or self._count_rates(rate)
        return self._cached_rates[rate]

    def each(self, rate: str) -> list[Estimate]:
        """Return each group's rate, with intervals that hold for all at once. For episodes they are approximate."""
        group_rates = self.rates(rate)
        if isinstance(group_rates, str):
            return [undefined(group_rates)] * len(self.names)
        lows, highs = group_rates.ends(TAIL / len(self.names))
        estimates = []
        for value, low, high, people in zip(group_rates.values, lows, highs, group_rates.totals, strict=True):
            if people < self.fewest:
                estimates.append(undefined(f"fewer than {self.fewest} {AMONG[rate]}"))
            elif self.episodes is None:
                estimates.append(proven(value, low, high, people))
            else:
                estimates.append(approximate(value, low, high, people))
        return estimates

    def comparable(self, rate: str, partial: bool = False) -> Rates | str:
        """Return the rates of all groups or, if ``partial``, of those that are large enough. Or say why not."""
        group_rates = self.rates(rate)
        if isinstance(group_rates, str):
            return group_rates
        is_large = group_rates.totals >= self.fewest
        has_enough_groups = is_large.all() or (partial and is_large.sum() >= 2)
        if not has_enough_groups:
            smallest = int(group_rates.totals.argmin())
            people = f"{group_rates.totals[smallest]:,.0f} {AMONG[rate]}"
            return f"the group {self.names[smallest]!r:.60} has {people}, of {self.fewest} needed"
        if len(self.names) < 2:
            return "there is only one group"
        return group_rates.among(is_large)

    def gap(self, name: str, tail: float = TAIL, partial: bool = False) -> Estimate:
        """Estimate one of ``GAPS``.

        Args:
            name: The gap.
            tail: The chance with which each certain end may be wrong.
            partial: Whether to leave out the groups that are too small. Otherwise they make the gap undefined.
        """
        compared = []
        for rate in GAPS[name]:
            group_rates = self.comparable(rate, partial)
            if isinstance(group_rates, str):
                return undefined(group_rates)
            compared.append(group_rates)
        spreads = [self._spread(group_rates, tail, len(compared)) for group_rates in compared]
        value, low, high = np.max(spreads, axis=0).tolist()
        people = sum(group_rates.totals.sum() for group_rates in compared)
        return self.estimate(value, low, min(high, 1.0), people)

    def ratio(self, tail: float = TAIL, partial: bool = False) -> Estimate:
        """Estimate the lowest rate of favourable decisions over the highest. The arguments are those of ``gap``."""
        selection = self.comparable("selection", partial)
        if isinstance(selection, str):
            return undefined(selection)
        if not selection.values.any():
            return undefined("nobody was chosen")
        if self.largest is None:
            value, low, high = selection.ratio(tail)
        else:
            value, low, high = selection.certain_ratio(self.largest, tail)
        return self.estimate(value, low, high, selection.totals.sum())

    def _missing_outcomes(self, rate: str) -> str | None:
        """Say so if a rate needs outcomes that are unknown. Those, as of the refused, are not missing at random."""
        if rate == "selection":
            return None
        is_missing = self.outcomes == UNKNOWN
        if rate == "ppv":
            is_missing = is_missing & self.decisions
        if not is_missing.any():
            return None
        if is_missing.all():
            return "there is no outcome of 0 or 1"
        count = is_missing.sum() if self.copies is None else self.copies[is_missing].sum()
        return f"{count:,.0f} decisions have no outcome of 0 or 1"

    def _count_rates(self, rate: str) -> Rates:
        among = {"tpr": self.outcomes == 1, "fpr": self.outcomes == 0, "ppv": self.decisions}.get(rate)
        counted = self if among is None else self.take(among)
        hits = counted.outcomes == 1 if rate in ("ppv", "base") else counted.decisions
        return rates(counted.groups, len(self.names), hits, counted.copies, counted.episodes)

    def _spread(self, group_rates: Rates, tail: float, rates_in_gap: int) -> tuple[float, float, float]:
        """Return the spread of one of the rates whose greatest spread is the gap, with its two ends."""
        if self.largest is None:
            return group_rates.spread(tail / rates_in_gap)
        return group_rates.certain_spread(self.largest, tail, rates_in_gap)
